"""What the fused attention kernels take during backward.

Follows flash_attn/flash_api.cpp, attention_backward.cu and mem_eff_attention/kernel_backward.h under
aten/src/ATen/native/transformers/cuda/.
"""

from collections.abc import Iterator

from lightning_memsize.kernels.layouts import contiguous
from lightning_memsize.kernels.registry import OpCall, Output, ScratchStep, Temporary, scratch
from lightning_memsize.units import round_up

_FLOAT_BYTES = 4
# The efficient kernel adds the query's gradient up in square tiles, each with a lock.
_TILE = 64
_TILE_BYTES = _TILE * _TILE * _FLOAT_BYTES + 16


def _ungrouped_gradients(call: OpCall) -> Iterator[Temporary]:
    """With grouped queries, each query head first gets key and value gradients of its own."""
    group = call["query"].size(1) // call["key"].size(1)
    if group > 1:
        yield from (Temporary(call[name].nbytes * group) for name in ("key", "value"))


@scratch("cuda", "_scaled_dot_product_flash_attention_backward", "_scaled_dot_product_cudnn_attention_backward")
def flash_backward(call: OpCall) -> Iterator[ScratchStep]:
    """cuDNN's workspace is not documented. It runs the same algorithm, so it is given the same buffers."""
    batch, heads, length, width = call["query"].shape
    rows = batch * heads * round_up(length, 128)
    if "flash" in call.name:
        yield from (contiguous(call[name].transpose(1, 2)) for name in ("grad_out", "out"))
    yield from map(Output, range(3))
    yield Temporary(rows * _FLOAT_BYTES)
    yield Temporary(rows * round_up(width, 32 if width <= 128 else 64) * _FLOAT_BYTES)
    yield from _ungrouped_gradients(call)


@scratch("cuda", "_scaled_dot_product_efficient_attention_backward")
def efficient_backward(call: OpCall) -> Iterator[ScratchStep]:
    batch, heads, length, width = call["query"].shape
    yield contiguous(call["grad_out_"].transpose(1, 2))
    yield from map(Output, range(3))
    yield from _ungrouped_gradients(call)
    # Each row's sum of grad * output, which only the half-precision kernels work out for themselves.
    product = Temporary(call["out"].nbytes if call["out"].element_size() == _FLOAT_BYTES else 0)
    yield from (product, Temporary(batch * heads * length * _FLOAT_BYTES), product)
    tiles = round_up(length, _TILE) * round_up(width, _TILE) // _TILE**2
    yield Temporary(batch * heads * tiles * _TILE_BYTES)
