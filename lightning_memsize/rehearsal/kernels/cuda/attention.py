"""Which backend `scaled_dot_product_attention` picks on a GPU, and how it prepares the arguments.

Follows attention.cpp, sdp_utils_cpp.h and cuda/sdp_utils.cpp under aten/src/ATen/native/transformers/ (torch 2.6 to
2.14).
"""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from lightning_memsize._compat.torch_dispatch import attention_priority, call_aten
from lightning_memsize.rehearsal.kernels.cuda.platform import has_flash_attention, is_rocm, must_be_deterministic
from lightning_memsize.rehearsal.kernels.math_attention import additive_mask, math_attention
from lightning_memsize.rehearsal.kernels.registry import OpCall, composite

_HALVES = (torch.float16, torch.bfloat16)
_INPUTS = ("query", "key", "value")
_DEFAULT_ORDER = ["flash", "efficient", "math", "cudnn"]
_LARGEST_CUDNN_GRID = 65535


def _differ(tensors: tuple[torch.Tensor, ...], dim: int) -> bool:
    """Under `torch.compile` sizes may be symbols, which no set can hold."""
    return any(tensor.size(dim) != tensors[0].size(dim) for tensor in tensors)


def _why_none_is_fused(call: OpCall) -> str | None:
    tensors = call["query"], call["key"], call["value"]
    if any(tensor.dim() != 4 for tensor in tensors):
        return "its inputs are not 4-D"
    if any(tensor.stride(-1) != 1 and tensor.size(-1) != 1 for tensor in tensors):
        return "its inputs are not contiguous in their last dimension"
    if _differ(tensors, 0) or any(tensor.numel() == 0 for tensor in tensors):
        return "its inputs are broadcast or empty"
    one_key_head = call["key"].size(1) == call["value"].size(1) == 1 and call.target.torch_version >= (2, 14)
    if _differ(tensors, 1) and not (call["enable_gqa"] or one_key_head):
        return "its inputs are broadcast over heads"
    # AOTriton's kernels for Radeon cards have long been experimental, and older cards have none.
    major, experimental = call.gpu.capability[0], os.environ.get("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL") == "1"
    if is_rocm(call) and major != 9 and not (major >= 11 and experimental):
        return "ROCm is not known to have a fused kernel switched on for this card"
    return None


def _grouped(call: OpCall) -> bool:
    return bool(call["query"].size(1) != call["key"].size(1))


def _trains(call: OpCall) -> bool:
    return torch.is_grad_enabled() and any(call[name].requires_grad for name in ("query", "key", "value"))


def _flash_serves(call: OpCall) -> bool:
    query, key, width = call["query"], call["key"], call["query"].size(-1)
    capability = call.gpu.capability
    # Cards with little shared memory cannot run the backward kernel for the widest heads.
    cramped = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    too_wide = width > 192 and (width <= 224 or call["dropout_p"] > 0)
    return bool(
        torch.backends.cuda.flash_sdp_enabled()
        and has_flash_attention(call)
        and capability >= (8, 0)
        and query.dtype in _HALVES
        and call["attn_mask"] is None
        and width == key.size(-1) == call["value"].size(-1) <= 256
        and not (call["is_causal"] and query.size(2) != key.size(2))
        and not (cramped and too_wide and _trains(call))
    )


def _why_not_efficient(call: OpCall) -> str | None:
    query, capability, mask = call["query"], call.gpu.capability, call["attn_mask"]
    if not torch.backends.cuda.mem_efficient_sdp_enabled():
        return "the fused kernels that could serve it are switched off"
    if query.dtype is torch.float64 or (query.dtype is torch.bfloat16 and capability < (8, 0)):
        return f"this card has no fused kernel for {query.dtype}"
    alignment = (8 if capability >= (7, 0) else 1) if query.dtype in _HALVES else (4 if capability >= (8, 0) else 1)
    if query.size(-1) % alignment or call["value"].size(-1) % alignment:
        return f"the head size is not a multiple of {alignment}"
    if _grouped(call) and (call.target.torch_version < (2, 14) or is_rocm(call)):
        if not has_flash_attention(call):
            return "grouped queries need flash attention, which this build of torch lacks"
        return f"grouped queries need half precision and no mask {'on ROCm' if is_rocm(call) else 'before torch 2.14'}"
    if is_rocm(call) and not query.size(-1) == call["value"].size(-1) <= 256:
        return "ROCm's fused kernels need heads of one size, up to 256"
    if mask is not None and mask.dim() and mask.stride(-1) != 1:
        return "its mask is not contiguous in its last dimension"
    return None


def _cudnn_takes_heads(call: OpCall, widths: tuple[int, int]) -> bool:
    """Wider heads came with the cuDNN that each release bundles."""
    version, recent = call.target.torch_version, call.gpu.capability[0] in (9, 10)
    if recent and version >= (2, 14) and max(widths) <= 256 and (widths == (256, 256) or not _trains(call)):
        return True
    if call.gpu.capability == (9, 0) and (2, 11) <= version < (2, 14):
        return max(widths) <= 256
    return max(widths) <= 128 or (recent and widths == (192, 128) and version >= (2, 11))


def _cudnn_serves(call: OpCall) -> bool:
    query, mask = call["query"], call["attn_mask"]
    widths = query.size(-1), call["value"].size(-1)
    return bool(
        torch.backends.cuda.cudnn_sdp_enabled()
        and not is_rocm(call)
        and call.gpu.capability >= (8, 0)
        and query.dtype in _HALVES
        and all(width % 8 == 0 for width in widths)
        and _cudnn_takes_heads(call, widths)
        and max(query.shape[:2]) <= _LARGEST_CUDNN_GRID
        and call["key"].size(2) > 1
        and not (mask is not None and mask.requires_grad)
        and not must_be_deterministic()
        and (call.target.torch_version < (2, 14) or (call["dropout_p"] * 16).is_integer())
    )


def _priority(call: OpCall) -> list[str]:
    order = [name for name in dict.fromkeys(attention_priority()) if name in _DEFAULT_ORDER]
    version = call.target.torch_version
    # The wheels of 2.10 bundle a cuDNN that torch considers too old to put first.
    cudnn_first = call.gpu.capability[0] in (9, 10) and (version == (2, 9) or version >= (2, 11))
    if order == _DEFAULT_ORDER and cudnn_first and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1":
        return ["cudnn", *order]
    return order


def choose_backend(call: OpCall) -> tuple[str, str | None]:
    """The backend, and for "math" why no fused kernel serves."""
    if reason := _why_none_is_fused(call):
        return "math", reason
    reason = _why_not_efficient(call)
    serves = {
        "flash": _flash_serves(call),
        "efficient": reason is None,
        "math": torch.backends.cuda.math_sdp_enabled(),
        "cudnn": _cudnn_serves(call),
    }
    backend = next((name for name in _priority(call) if serves[name]), "math")
    return backend, (reason or "sdpa_kernel puts it first") if backend == "math" else None


@composite("cuda", "scaled_dot_product_attention")
def attention(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    if call.target.torch_version >= (2, 14) and all(call[name].dim() == 3 for name in _INPUTS):
        batched = {name: call[name].unsqueeze(0) for name in _INPUTS}
        return attention(dataclasses.replace(call, arguments=call.arguments | batched), proceed).squeeze(0)
    backend, reason = choose_backend(call)
    if backend == "math":
        return math_attention(call, f"{reason}")
    query, key, value, mask = call["query"], call["key"], call["value"], additive_mask(call)
    dropout, causal, scale = call["dropout_p"], call["is_causal"], call["scale"]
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
