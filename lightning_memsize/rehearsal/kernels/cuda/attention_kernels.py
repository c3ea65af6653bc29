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

_LOCK_BYTES = 16
# In half precision, the efficient kernels add heads up to this size up in registers.
_WIDEST_IN_REGISTERS = 128
# Where the efficient kernel needs memory for each split of the keys, batch x heads x splits stays within this.
_MOST_SPLIT_BLOCKS = 200
_MOST_FLASH_SPLITS = 128


def _ungrouped_gradients(call: OpCall) -> Iterator[Temporary]:
    """With grouped queries, each query head first gets key and value gradients of its own."""
    group = call["query"].size(1) // call["key"].size(1)
    if group > 1:
        yield from (Temporary(call[name].nbytes * group) for name in ("key", "value"))


def _flash_width(width: int) -> int:
    return round_up(width, 32 if width <= 128 else 64)


def _flash_splits(blocks: int, slots: int, key_blocks: int) -> int:
    """The fewest splits of the keys that fill the card nearly as well as any (`num_splits_heuristic`)."""
    if blocks >= 0.8 * slots:
        return 1
    counts = range(1, min(_MOST_FLASH_SPLITS, slots, key_blocks) + 1)
    distinct = [n for n in counts if n == 1 or math.ceil(key_blocks / n) != math.ceil(key_blocks / (n - 1))]
    filled = {n: blocks * n / slots / math.ceil(blocks * n / slots) for n in distinct}
    return next(n for n in distinct if filled[n] >= 0.85 * max(filled.values()))


@scratch("cuda", "_scaled_dot_product_flash_attention")
def flash(call: OpCall) -> Iterator[ScratchStep]:
    """With too few queries to fill the card the keys are split, and each part gets an fp32 output."""
    batch, heads, length, width = call["query"].shape
    key_blocks = math.ceil(call["key"].size(2) / (256 if width <= 64 else 128 if width <= 128 else 64))
    splits = _flash_splits(batch * heads * math.ceil(length / 64), 2 * call.gpu.multiprocessors, key_blocks)
    if splits > 1 and not call["dropout_p"]:
        yield from (Temporary(splits * batch * heads * length * n * FP32_BYTES) for n in (1, _flash_width(width)))


@scratch("cuda", "_scaled_dot_product_flash_attention_backward")
def flash_backward(call: OpCall) -> Iterator[ScratchStep]:
    batch, heads, length, width = call["query"].shape
    rows = batch * heads * round_up(length, 128)
    # To be deterministic, each multiprocessor that shares a head adds up a gradient of its own.
    copies = math.ceil(call.gpu.multiprocessors / (batch * heads)) if must_be_deterministic() else 1
    yield from (contiguous(call[name].transpose(1, 2)) for name in ("grad_out", "out"))
    yield from map(Output, range(3))
    yield Temporary(rows * FP32_BYTES)
    yield Temporary(copies * rows * _flash_width(width) * FP32_BYTES)
    yield from _ungrouped_gradients(call)


@scratch("cuda", "_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(call: OpCall) -> Iterator[ScratchStep]:
    """cuDNN's front end asks for an fp32 gradient of the queries and a sum for each row.

    What its engine adds is not documented. It runs flash attention's algorithm, so grouped queries are taken to cost
    what they do there.
    """
    query = call["query"]
    yield from map(Output, range(3))
    yield Temporary((query.numel() + query.shape[:-1].numel()) * FP32_BYTES)
    yield from _ungrouped_gradients(call)


@scratch("cuda", "_scaled_dot_product_efficient_attention")
def efficient(call: OpCall) -> Iterator[ScratchStep]:
    output = call.result[0]
    if output.element_size() < FP32_BYTES and output.size(-1) > _WIDEST_IN_REGISTERS:
        yield Temporary(output.numel() * FP32_BYTES)


def _efficient_workspace(call: OpCall) -> Temporary:
    """The query's gradient is added up in tiles, each with a lock, and those of wide keys and values beside it."""
    batch, heads, length, width = call["query"].shape
    widths, half = (width, call["value"].size(-1)), call["query"].element_size() < FP32_BYTES
    ampere = call.gpu.capability >= (8, 0)
    rows = 128 if max(widths) > 64 and (half or ampere) else 64
    columns = 128 if half and ampere and 64 < max(widths) <= _WIDEST_IN_REGISTERS else 64
    size_bytes = math.ceil(length / rows) * math.ceil(width / columns) * (rows * columns * FP32_BYTES + _LOCK_BYTES)
    if half and max(widths) > _WIDEST_IN_REGISTERS:
        splits = max(min(math.ceil(call["key"].size(2) / columns), _MOST_SPLIT_BLOCKS // (batch * heads)), 1)
        size_bytes += splits * columns * sum(round_up(size, rows) for size in widths) * FP32_BYTES
    return Temporary(batch * heads * size_bytes)


@scratch("cuda", "_scaled_dot_product_efficient_attention_backward")
def efficient_backward(call: OpCall) -> Iterator[ScratchStep]:
    batch, heads, length, _ = call["query"].shape
    yield contiguous(call["grad_out_"].transpose(1, 2))
    yield from map(Output, range(3))
    yield from _ungrouped_gradients(call)
    # Each row's sum of grad * output, which only the half-precision kernels work out for themselves.
    product = Temporary(call["out"].nbytes if call["out"].element_size() == FP32_BYTES else 0)
    yield from (product, Temporary(batch * heads * length * FP32_BYTES), product)
    yield _efficient_workspace(call)
