"""What the fused attention kernels take besides their outputs.

Follows cuda/attention.cu, cuda/attention_backward.cu, cuda/flash_attn/flash_api.cpp and
cuda/mem_eff_attention/kernel_backward.h under aten/src/ATen/native/transformers/ (torch 2.6 to 2.14).
"""

import math
from collections.abc import Iterator

from lightning_memsize.rehearsal.kernels.cuda.platform import must_be_deterministic
from lightning_memsize.rehearsal.kernels.layouts import contiguous
from lightning_memsize.rehearsal.kernels.registry import OpCall, Output, ScratchStep, Temporary, scratch
from lightning_memsize.units import FP32_BYTES, round_up

# The gradients of the queries, the keys and the values, which are the first three outputs of each backward op.
_INPUT_GRADIENTS = (Output(0), Output(1), Output(2))
_FLASH_QUERY_BLOCK = 64
_MOST_FLASH_SPLITS = 128
_CUDNN_TILE = 128
# The size of the lock on each tile of the efficient kernel's workspace.
_LOCK_BYTES = 16
# In half precision, the efficient kernels keep their sums in registers for head sizes up to this.
_WIDEST_IN_REGISTERS = 128
# Where the efficient kernel needs memory for each split of the keys, batch x heads x splits stays within this.
_MOST_SPLIT_BLOCKS = 200


def _ungrouped_gradients(call: OpCall) -> Iterator[Temporary]:
    """With grouped queries, each query head first gets key and value gradients of its own."""
    group_size = call["query"].size(1) // call["key"].size(1)
    if group_size > 1:
        yield Temporary(call["key"].nbytes * group_size)
        yield Temporary(call["value"].nbytes * group_size)


@scratch("cuda", "_scaled_dot_product_flash_attention")
def flash(call: OpCall) -> Iterator[ScratchStep]:
    """With too few queries to fill the GPU the keys are split, and each split gets an fp32 output."""
    batch, heads, length, head_size = call["query"].shape
    splits = _flash_splits(
        query_blocks=batch * heads * math.ceil(length / _FLASH_QUERY_BLOCK),
        key_blocks=math.ceil(call["key"].size(2) / _flash_key_block(head_size)),
        blocks_per_wave=2 * call.gpu.multiprocessors,
    )
    if splits > 1 and call["dropout_p"] == 0:
        rows = splits * batch * heads * length
        yield Temporary(rows * FP32_BYTES)  # The log-sum-exp of each row.
        yield Temporary(rows * _flash_rounded_head_size(head_size) * FP32_BYTES)


def _flash_key_block(head_size: int) -> int:
    """Return the number of keys in one block of the kernel that splits them."""
    if head_size <= 64:
        return 256
    if head_size <= 128:
        return 128
    return 64


def _flash_rounded_head_size(head_size: int) -> int:
    return round_up(head_size, 32 if head_size <= 128 else 64)


def _flash_splits(query_blocks: int, key_blocks: int, blocks_per_wave: int) -> int:
    """Return the fewest splits of the keys that fill the GPU nearly as well as any number (`num_splits_heuristic`).

    A wave is as many thread blocks as the GPU runs at once.
    """
    if query_blocks >= 0.8 * blocks_per_wave:
        return 1
    efficiencies = {}
    for splits in range(1, min(_MOST_FLASH_SPLITS, blocks_per_wave, key_blocks) + 1):
        if splits > 1 and math.ceil(key_blocks / splits) == math.ceil(key_blocks / (splits - 1)):
            continue  # The splits would be no shorter than with one split fewer.
        waves = query_blocks * splits / blocks_per_wave
        efficiencies[splits] = waves / math.ceil(waves)
    good_enough = 0.85 * max(efficiencies.values())
    return min(splits for splits, efficiency in efficiencies.items() if efficiency >= good_enough)


@scratch("cuda", "_scaled_dot_product_flash_attention_backward")
def flash_backward(call: OpCall) -> Iterator[ScratchStep]:
    """The kernel keeps a sum for each row, and adds the gradient of the queries up in fp32."""
    batch, heads, length, head_size = call["query"].shape
    rows = batch * heads * round_up(length, 128)
    copies = 1
    if must_be_deterministic():
        # Each multiprocessor that shares a head then adds up a gradient of its own.
        copies = math.ceil(call.gpu.multiprocessors / (batch * heads))
    yield contiguous(call["grad_out"].transpose(1, 2))
    yield contiguous(call["out"].transpose(1, 2))
    yield from _INPUT_GRADIENTS
    yield Temporary(rows * FP32_BYTES)
    yield Temporary(copies * rows * _flash_rounded_head_size(head_size) * FP32_BYTES)
    yield from _ungrouped_gradients(call)


@scratch("cuda", "_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(call: OpCall) -> Iterator[ScratchStep]:
    """cuDNN's workspace holds a sum for each row, and adds the gradient of the queries up in fp32.

    cuDNN plans attention only where there is a driver, so it cannot be asked. The terms are read from its answers on
    the emulated GPU (tests/benchmarks/calls.py).
    """
    query = call["query"]
    rows = query.shape[:-1].numel()
    query_copies = 2 if _takes_ampere_engine(call) else 1
    ungrouped_bytes = sum(gradient.size_bytes for gradient in _ungrouped_gradients(call))
    yield from _INPUT_GRADIENTS
    yield Temporary((query_copies * query.numel() + rows) * FP32_BYTES + ungrouped_bytes)


def _takes_ampere_engine(call: OpCall) -> bool:
    """Hopper has a backward engine of its own. So has the B200, but not for a single tile of queries or keys."""
    major, _ = call.gpu.capability
    if major == 10:
        return bool(min(call["query"].size(2), call["key"].size(2)) <= _CUDNN_TILE)
    return major != 9


@scratch("cuda", "_scaled_dot_product_efficient_attention")
def efficient(call: OpCall) -> Iterator[ScratchStep]:
    """A half-precision output that is too wide for registers is added up in an fp32 buffer."""
    output = call.result[0]
    if output.element_size() < FP32_BYTES and output.size(-1) > _WIDEST_IN_REGISTERS:
        yield Temporary(output.numel() * FP32_BYTES)


@scratch("cuda", "_scaled_dot_product_efficient_attention_backward")
def efficient_backward(call: OpCall) -> Iterator[ScratchStep]:
    """The kernel needs each row's sum of `grad * output`, and a workspace."""
    output = call["out"]
    yield contiguous(call["grad_out_"].transpose(1, 2))
    yield from _INPUT_GRADIENTS
    yield from _ungrouped_gradients(call)

    row_sums = Temporary(call["query"].shape[:3].numel() * FP32_BYTES)
    if output.element_size() == FP32_BYTES:
        # Only the half-precision kernels work the sums out for themselves.
        product = Temporary(output.nbytes)
        yield product
        yield row_sums
        yield product
    else:
        yield row_sums
    yield Temporary(_efficient_workspace_bytes(call))


def _efficient_workspace_bytes(call: OpCall) -> int:
    """Return the size of the workspace in which the efficient backward kernel adds gradients up.

    The gradient of the queries is kept in tiles, each with a lock. The gradients of wide keys and values lie beside it.
    """
    batch, heads, length, head_size = call["query"].shape
    value_head_size = call["value"].size(-1)
    widest = max(head_size, value_head_size)
    is_half = call["query"].element_size() < FP32_BYTES
    is_ampere_or_later = call.gpu.capability >= (8, 0)

    has_tall_tiles = widest > 64 and (is_half or is_ampere_or_later)
    has_wide_tiles = is_half and is_ampere_or_later and 64 < widest <= _WIDEST_IN_REGISTERS
    tile_rows = 128 if has_tall_tiles else 64
    tile_columns = 128 if has_wide_tiles else 64
    tiles = math.ceil(length / tile_rows) * math.ceil(head_size / tile_columns)
    bytes_per_head = tiles * (tile_rows * tile_columns * FP32_BYTES + _LOCK_BYTES)

    if is_half and widest > _WIDEST_IN_REGISTERS:
        key_blocks = math.ceil(call["key"].size(2) / tile_columns)
        most_splits = _MOST_SPLIT_BLOCKS // (batch * heads)
        splits = max(min(key_blocks, most_splits), 1)
        padded_head_sizes = round_up(head_size, tile_rows) + round_up(value_head_size, tile_rows)
        bytes_per_head += splits * tile_columns * padded_head_sizes * FP32_BYTES
    return batch * heads * bytes_per_head
