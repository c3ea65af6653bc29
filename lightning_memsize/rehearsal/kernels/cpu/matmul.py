"""Scratch memory of CPU matmuls. MKL keeps its buffers to itself, but oneDNN takes them from torch.

A product is of a left operand of `rows` x `depth` and a right operand of `depth` x `columns`: M, K and N in BLAS.
"""

import math
from collections.abc import Iterator

import torch

from lightning_memsize._compat.torch_cpu import onednn_computes_in
from lightning_memsize.rehearsal.kernels.cpu.instructions import CACHE_LINE_BYTES, multiplies_bf16
from lightning_memsize.rehearsal.kernels.layouts import blas_can_read
from lightning_memsize.rehearsal.kernels.registry import OpCall, ScratchStep, Temporary, scratch
from lightning_memsize.units import FP32_BYTES, round_up

# aten/src/ATen/native/mkldnn/Matmul.cpp: up to this many multiplications are not worth oneDNN's overhead.
_MOST_MULTIPLICATIONS_WITHOUT_ONEDNN = 16**3
# oneDNN 3.5 to 3.12, src/cpu/x64/matmul/brgemm_matmul_utils.cpp.
_COLUMN_BLOCK = 64
_MOST_COLUMN_BLOCKS = 16
_MOST_CHUNK_ROWS = 256


@scratch("cpu", "mm", "addmm", "addmm_", "_addmm_activation", "bmm", "baddbmm", "baddbmm_")
def matmul(call: OpCall) -> Iterator[ScratchStep]:
    """Operands that the library cannot read are copied, and oneDNN adds its scratchpad.

    Follows aten/src/ATen/native/LinearAlgebra.cpp.
    """
    tensors = [value for value in call.arguments.values() if isinstance(value, torch.Tensor)]
    left, right = tensors[-2:]
    batch = left.shape[:-2].numel()
    rows, depth = left.shape[-2:]
    columns = right.size(-1)
    is_large = batch * rows * depth * columns > _MOST_MULTIPLICATIONS_WITHOUT_ONEDNN
    uses_onednn = is_large and onednn_computes_in(left.dtype)
    is_onednn_batch = uses_onednn and left.dim() == 3

    for operand in (left, right):
        if is_onednn_batch:
            if not _onednn_can_read(operand):
                yield Temporary(operand.nbytes)
        elif not blas_can_read(operand):  # One matrix of a batch is copied at a time.
            yield Temporary(operand.shape[-2:].numel() * operand.element_size())

    if uses_onednn:
        reads_left_in_place = _onednn_can_read(left) if is_onednn_batch else blas_can_read(left)
        is_left_transposed = reads_left_in_place and left.stride(-1) != 1
        yield Temporary(_scratchpad_bytes(batch, rows, depth, columns, is_left_transposed, left.dtype))


def _onednn_can_read(matrices: torch.Tensor) -> bool:
    """Return whether a batch of matrices is contiguous, as it is or transposed."""
    return matrices.is_contiguous() or matrices.mT.is_contiguous()


def _scratchpad_bytes(
    batch: int, rows: int, depth: int, columns: int, is_left_transposed: bool, dtype: torch.dtype
) -> int:
    """Return the size of oneDNN's scratchpad for 16-bit operands. AMX takes other blocks, which are not modelled.

    Each thread repacks a block of the right operand, perhaps one of the left, and sums its block in fp32.
    """
    threads = torch.get_num_threads()
    if not multiplies_bf16():
        # src/cpu/matmul/gemm_bf16_matmul.cpp keeps the whole product in fp32.
        return FP32_BYTES * rows * columns * min(batch, threads)

    is_widened = dtype is torch.float16  # AVX-512 multiplies copies in fp32.
    itemsize = FP32_BYTES if is_widened else 2
    is_large_power_of_two = rows >= 1024 and depth >= 4096 and depth.bit_count() == 1
    copies_left = is_widened or is_left_transposed or is_large_power_of_two
    chunk_rows, chunk_column_blocks = _chunk_size(batch, rows, math.ceil(columns / _COLUMN_BLOCK), copies_left)

    depth_block = min(depth, 512)
    if depth > 1024 and not is_left_transposed:
        depth_block = 1024
    cache_line = CACHE_LINE_BYTES // itemsize
    padded_depth = round_up(depth_block, cache_line)

    right_bytes = itemsize * _COLUMN_BLOCK * padded_depth
    left_bytes = 0
    if copies_left:
        left_row = padded_depth + cache_line if padded_depth >= 512 else padded_depth
        left_bytes = itemsize * chunk_rows * left_row
    sums_bytes = FP32_BYTES * chunk_rows * min(columns, _COLUMN_BLOCK)
    if depth > depth_block:  # The sums of the whole chunk then last from one block of the depth to the next.
        sums_bytes *= chunk_column_blocks
    return threads * (left_bytes + right_bytes + sums_bytes)


def _chunk_size(batch: int, rows: int, column_blocks: int, copies_left: bool) -> tuple[int, int]:
    """Return the rows and the column blocks in a thread's chunk of work: the largest chunk that wastes the least."""
    threads = torch.get_num_threads()
    has_spare_threads = threads > batch * column_blocks
    fewest_rows = min(rows, 16 if has_spare_threads else 32)
    most_rows = min(rows, _MOST_CHUNK_ROWS)
    most_blocks = min(column_blocks, _MOST_COLUMN_BLOCKS) if copies_left else 1

    best_size = (fewest_rows, 1)
    least_waste = math.inf
    for chunk_blocks in range(most_blocks, 0, -1):
        chunks_across = math.ceil(column_blocks / chunk_blocks)
        for chunk_rows in range(most_rows, fewest_rows - 1, -1):
            chunks_down = math.ceil(rows / chunk_rows)
            chunks = batch * chunks_down * chunks_across
            leftover_chunks = chunks % threads
            if leftover_chunks > 0 and chunks < 3 * threads:
                continue  # So few chunks must divide evenly among the threads.
            imbalance = min(leftover_chunks, threads - leftover_chunks) / threads
            row_padding = chunks_down * chunk_rows / rows
            column_padding = chunks_across * chunk_blocks / column_blocks
            waste = imbalance + row_padding + column_padding
            if waste < least_waste:
                least_waste = waste
                best_size = (chunk_rows, chunk_blocks)
    return best_size
