"""Which backend `scaled_dot_product_attention` picks on a GPU, and what the fused kernels take during backward.

Follows attention.cpp, cuda/sdp_utils.cpp, cuda/flash_attn/flash_api.cpp, cuda/attention_backward.cu and
cuda/mem_eff_attention/kernel_backward.h under aten/src/ATen/native/transformers/ (torch 2.6 to 2.14).
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from lightning_memsize._compat.torch_dispatch import call_aten
from lightning_memsize.kernels.layouts import contiguous
from lightning_memsize.kernels.registry import OpCall, Output, ScratchStep, Temporary, composite, scratch
from lightning_memsize.units import round_up

_FLOAT_BYTES = 4
# The efficient kernel adds the query's gradient up in square tiles, each with a lock.
_TILE = 64
_TILE_BYTES = _TILE * _TILE * _FLOAT_BYTES + 16
_HALVES = (torch.float16, torch.bfloat16)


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


def _why_none_is_fused(call: OpCall) -> str | None:
    tensors = call["query"], call["key"], call["value"]
    if any(tensor.dim() != 4 for tensor in tensors):
        return "its inputs are not 4-D"
    if any(tensor.stride(-1) != 1 and tensor.size(-1) != 1 for tensor in tensors):
        return "its inputs are not contiguous in their last dimension"
    if len({tensor.size(0) for tensor in tensors}) > 1 or any(tensor.numel() == 0 for tensor in tensors):
        return "its inputs are broadcast or empty"
    if _grouped(call) and not call["enable_gqa"]:
        return "keys are broadcast over heads"
    return None


def _grouped(call: OpCall) -> bool:
    return bool(call["query"].size(1) != call["key"].size(1))


def _trains(call: OpCall) -> bool:
    return torch.is_grad_enabled() and any(call[name].requires_grad for name in ("query", "key", "value"))


def _flash_serves(call: OpCall) -> bool:
    query, key, width = call["query"], call["key"], call["query"].size(-1)
    capability = call.card.capability
    # Cards with little shared memory cannot run the backward kernel for the widest heads.
    cramped = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    too_wide = width > 192 and (width <= 224 or call["dropout_p"] > 0)
    return bool(
        torch.backends.cuda.flash_sdp_enabled()
        and capability >= (8, 0)
        and query.dtype in _HALVES
        and call["attn_mask"] is None
        and width == key.size(-1) == call["value"].size(-1) <= 256
        and not (call["is_causal"] and query.size(2) != key.size(2))
        and not (cramped and too_wide and _trains(call))
    )


def _why_not_efficient(call: OpCall) -> str | None:
    query, capability, mask = call["query"], call.card.capability, call["attn_mask"]
    if not torch.backends.cuda.mem_efficient_sdp_enabled():
        return "the fused kernels that could serve it are switched off"
    if query.dtype is torch.float64 or (query.dtype is torch.bfloat16 and capability < (8, 0)):
        return f"this card has no fused kernel for {query.dtype}"
    alignment = (8 if capability >= (7, 0) else 1) if query.dtype in _HALVES else (4 if capability >= (8, 0) else 1)
    if query.size(-1) % alignment or call["value"].size(-1) % alignment:
        return f"the head size is not a multiple of {alignment}"
    if _grouped(call) and call.target.torch_version < (2, 14):
        return "grouped queries need half precision and no mask before torch 2.14"
    if mask is not None and mask.dim() and mask.stride(-1) != 1:
        return "its mask is not contiguous in its last dimension"
    return None


def _cudnn_serves(call: OpCall) -> bool:
    query, mask = call["query"], call["attn_mask"]
    widths = query.size(-1), call["value"].size(-1)
    strict = torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    return bool(
        torch.backends.cuda.cudnn_sdp_enabled()
        and call.card.capability >= (8, 0)
        and query.dtype in _HALVES
        and all(width % 8 == 0 for width in widths)
        and (max(widths) <= 128 or (widths == (192, 128) and call.target.torch_version >= (2, 11)))
        and call["key"].size(2) > 1
        and not (mask is not None and mask.requires_grad)
        and not strict
        and (call.target.torch_version < (2, 14) or (call["dropout_p"] * 16).is_integer())
    )


def choose_backend(call: OpCall) -> tuple[str, str | None]:
    """The backend, and for "math" why no fused kernel serves."""
    if reason := _why_none_is_fused(call):
        return "math", reason
    version = call.target.torch_version
    # The wheels of 2.10 bundle a cuDNN that torch considers too old to put first.
    cudnn_first = call.card.capability[0] in (9, 10) and (version == (2, 9) or version >= (2, 11))
    if cudnn_first and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1" and _cudnn_serves(call):
        return "cudnn", None
    if _flash_serves(call):
        return "flash", None
    reason = _why_not_efficient(call)
    if reason is None:
        return "efficient", None
    # Elsewhere cuDNN comes after the math kernel.
    if not torch.backends.cuda.math_sdp_enabled() and _cudnn_serves(call):
        return "cudnn", None
    return "math", reason


@composite("cuda", "scaled_dot_product_attention")
def attention(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    backend, reason = choose_backend(call)
    query, key, value, mask = call["query"], call["key"], call["value"], call["attn_mask"]
    dropout, causal, scale = call["dropout_p"], call["is_causal"], call["scale"]
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, query.new_zeros(()), float("-inf"))

    if backend == "math":
        call.note(f"Attention takes the quadratic math kernel on this GPU, because {reason}.")
        options = {"scale": scale, "enable_gqa": call["enable_gqa"]}
        return call_aten("_scaled_dot_product_attention_math", query, key, value, mask, dropout, causal, **options)[0]
    if backend == "flash":
        width = query.size(-1)
        if width % 8:
            query, key, value = (F.pad(tensor, (0, -width % 8)) for tensor in (query, key, value))
        result = call_aten("_scaled_dot_product_flash_attention", query, key, value, dropout, causal, scale=scale)[0]
        return result[..., :width] if width % 8 else result
    if backend == "efficient" and mask is not None:
        if any(stride % 8 for stride in mask.stride()[:-1]):
            mask = F.pad(mask, (0, 8 - mask.size(-1) % 8))[..., : mask.size(-1)]
        mask = mask.expand(*query.shape[:3], key.size(2))
    name = f"_scaled_dot_product_{backend}_attention"
    return call_aten(name, query, key, value, mask, _trains(call), dropout, causal, scale=scale)[0]
