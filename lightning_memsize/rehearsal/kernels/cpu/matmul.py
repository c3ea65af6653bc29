"""Scratch memory of CPU matmuls and attention. MKL keeps its buffers to itself, but oneDNN takes them from torch."""

from collections.abc import Iterator

import torch

from lightning_memsize._compat.torch_cpu import onednn_computes_in
from lightning_memsize.rehearsal.kernels.cpu.instructions import multiplies_bf16
from lightning_memsize.rehearsal.kernels.layouts import blas_can_read, contiguous
from lightning_memsize.rehearsal.kernels.registry import OpCall, ScratchStep, Temporary, scratch
from lightning_memsize.units import round_up

# aten/src/ATen/native/mkldnn/Matmul.cpp: smaller products are not worth oneDNN's overhead.
_FEWEST_PRODUCTS = 16**3
# oneDNN 3.5 to 3.12, src/cpu/x64/matmul/brgemm_matmul_utils.cpp.
_COLUMN_BLOCK = 64
_CACHE_LINE_BYTES = 64
_MOST_COLUMN_BLOCKS = 16
# aten/src/ATen/native/cpu/FlashAttentionKernel.cpp: rows of a block of queries by the least length that gets it.
_QUERY_BLOCKS = {768: 256, 192: 64, 0: 32}
_KEY_BLOCK = 512


def _blocking(batch: int, rows: int, column_blocks: int, copies_left: bool) -> tuple[int, int]:
    """Rows and column blocks in one piece of work: the largest that leave the least idle."""
    threads = torch.get_num_threads()

    def waste(piece: tuple[int, int]) -> float:
        height, width = piece
        down, across = -(-rows // height), -(-column_blocks // width)
        pieces = batch * down * across
        spare = pieces % threads
        if spare and pieces < 3 * threads:
            return float("inf")
        return min(spare, threads - spare) / threads + down * height / rows + across * width / column_blocks

    lowest = min(rows, 16 if threads > batch * column_blocks else 32)
    widths = range(min(column_blocks, _MOST_COLUMN_BLOCKS) if copies_left else 1, 0, -1)
    best = min(((height, width) for width in widths for height in range(min(rows, 256), lowest - 1, -1)), key=waste)
    return (lowest, 1) if waste(best) == float("inf") else best


def onednn_matmul_bytes(batch: int, rows: int, depth: int, columns: int, transposed: bool, dtype: torch.dtype) -> int:
    """For 16-bit operands, of which the left may be `transposed`. AMX takes other blocks, which are not modelled."""
    threads = torch.get_num_threads()
    if not multiplies_bf16():
        # src/cpu/matmul/gemm_bf16_matmul.cpp keeps the whole product in fp32.
        return 4 * rows * columns * min(batch, threads)
    # Each thread repacks a block of the right operand, perhaps one of the left, and sums its block in fp32.
    is_widened = dtype is torch.float16  # AVX-512 multiplies copies in fp32.
    itemsize = 4 if is_widened else 2
    copies_left = is_widened or transposed or (rows >= 1024 and depth >= 4096 and depth.bit_count() == 1)
    height, width = _blocking(batch, rows, -(-columns // _COLUMN_BLOCK), copies_left)
    step = min(depth, 1024 if depth > 1024 and not transposed else 512)
    line = _CACHE_LINE_BYTES // itemsize
    padded = round_up(step, line)
    left = itemsize * height * (padded + line * (padded >= 512)) if copies_left else 0
    sums = 4 * height * min(columns, _COLUMN_BLOCK) * (width if depth > step else 1)
    return threads * (left + itemsize * _COLUMN_BLOCK * padded + sums)


def _is_dense(matrices: torch.Tensor) -> bool:
    return matrices.is_contiguous() or matrices.mT.is_contiguous()


@scratch("cpu", "mm", "addmm", "addmm_", "_addmm_activation", "bmm", "baddbmm", "baddbmm_")
def matmul(call: OpCall) -> Iterator[ScratchStep]:
    """aten/src/ATen/native/LinearAlgebra.cpp."""
    left, right = [value for value in call.arguments.values() if isinstance(value, torch.Tensor)][-2:]
    batch, (rows, depth), columns = left.shape[:-2].numel(), left.shape[-2:], right.size(-1)
    in_onednn = batch * rows * depth * columns > _FEWEST_PRODUCTS and onednn_computes_in(left.dtype)
    for operand in (left, right):
        if in_onednn and operand.dim() == 3:
            yield Temporary(0 if _is_dense(operand) else operand.nbytes)
        elif not blas_can_read(operand):  # One matrix of a batch at a time.
            yield Temporary(operand.shape[-2:].numel() * operand.element_size())
    if in_onednn:
        transposed = left.stride(-1) != 1 and (_is_dense(left) if left.dim() == 3 else blas_can_read(left))
        yield Temporary(onednn_matmul_bytes(batch, rows, depth, columns, transposed, left.dtype))


def _attention_block(call: OpCall) -> tuple[int, int]:
    length = call["query"].size(2)
    rows = next(rows for least, rows in _QUERY_BLOCKS.items() if length >= least)
    return min(rows, length), min(_KEY_BLOCK, call["key"].size(2))


def _per_thread(call: OpCall, sums: int, halves: int) -> Temporary:
    """So many accumulators, and so many more numbers if the inputs have 16 bits."""
    size = call["query"].element_size()
    return Temporary(torch.get_num_threads() * (sums * max(size, 4) + (halves * size if size == 2 else 0)))


@scratch("cpu", "_scaled_dot_product_flash_attention_for_cpu")
def attention(call: OpCall) -> Iterator[ScratchStep]:
    """A block of scores, its running maxima and sums, and its share of the result."""
    rows, columns = _attention_block(call)
    yield _per_thread(call, rows * (columns + 2 + call["query"].size(3)), rows * columns)


@scratch("cpu", "_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(call: OpCall) -> Iterator[ScratchStep]:
    """A block of scores and one of their gradients."""
    rows, columns = _attention_block(call)
    yield contiguous(call["grad_out"].transpose(1, 2))
    yield _per_thread(call, 2 * rows * columns, 2 * rows * columns)
