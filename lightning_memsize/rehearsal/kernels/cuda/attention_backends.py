"""Which backend `scaled_dot_product_attention` picks on a GPU: "flash", "efficient", "cudnn" or "math".

Follows sdp_utils_cpp.h and cuda/sdp_utils.cpp under aten/src/ATen/native/transformers/ (torch 2.6 to 2.14). Queries,
keys and values have the shape (batch, heads, length, head size).
"""

import os

import torch

from lightning_memsize._compat.torch_dispatch import attention_priority
from lightning_memsize.rehearsal.kernels.cuda.platform import has_flash_attention, is_rocm, must_be_deterministic
from lightning_memsize.rehearsal.kernels.dtypes import HALF_DTYPES
from lightning_memsize.rehearsal.kernels.registry import OpCall

_DEFAULT_PRIORITY = ["flash", "efficient", "math", "cudnn"]
# The most samples, and the most heads, that cuDNN's kernel takes.
_LARGEST_CUDNN_GRID = 65535
# The major capabilities of Hopper and of the Blackwell GPUs for data centres.
_HOPPER_AND_BLACKWELL = (9, 10)


def choose_backend(call: OpCall) -> tuple[str, str | None]:
    """Return the first backend that serves the call, and for "math" the reason to give in the report."""
    if reason := _why_none_is_fused(call):
        return "math", reason
    # The efficient kernel takes the most cases, so its objection is the one that the report gives.
    why_not_efficient = _why_not_efficient(call)
    serves = {
        "flash": _flash_serves(call),
        "efficient": why_not_efficient is None,
        "math": torch.backends.cuda.math_sdp_enabled(),
        "cudnn": _cudnn_serves(call),
    }
    backend = next((name for name in _priority(call) if serves[name]), "math")
    if backend != "math":
        return backend, None
    if why_not_efficient is None:
        return "math", "sdpa_kernel puts it first"
    return "math", why_not_efficient


def needs_gradients(call: OpCall) -> bool:
    """Return whether autograd will ask for a gradient of the queries, the keys or the values."""
    return torch.is_grad_enabled() and any(call[name].requires_grad for name in ("query", "key", "value"))


def _priority(call: OpCall) -> list[str]:
    """Return the backends in the order in which torch tries them."""
    priority = [name for name in dict.fromkeys(attention_priority()) if name in _DEFAULT_PRIORITY]
    if priority == _DEFAULT_PRIORITY and _prefers_cudnn(call):
        return ["cudnn", *priority]
    return priority


def _prefers_cudnn(call: OpCall) -> bool:
    """Return whether torch puts cuDNN first, when the user has set no priority."""
    if os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1":
        return False
    if call.gpu.capability[0] not in _HOPPER_AND_BLACKWELL:
        return False
    # The wheels of 2.10 bundle a cuDNN that torch considers too old to put first.
    version = call.target.torch_version
    return version == (2, 9) or version >= (2, 11)


def _sizes_differ(tensors: tuple[torch.Tensor, ...], dim: int) -> bool:
    # Under `torch.compile` sizes may be symbols, which no set can hold.
    return any(tensor.size(dim) != tensors[0].size(dim) for tensor in tensors)


def _why_none_is_fused(call: OpCall) -> str | None:
    """Return what rules out all three fused backends, or None."""
    tensors = (call["query"], call["key"], call["value"])
    if any(tensor.dim() != 4 for tensor in tensors):
        return "its inputs are not 4-D"
    if any(tensor.stride(-1) != 1 and tensor.size(-1) != 1 for tensor in tensors):
        return "its inputs are not contiguous in their last dimension"
    if _sizes_differ(tensors, dim=0) or any(tensor.numel() == 0 for tensor in tensors):
        return "its inputs are broadcast or empty"

    has_one_key_head = call["key"].size(1) == call["value"].size(1) == 1
    broadcasts_key_head = has_one_key_head and call.target.torch_version >= (2, 14)
    if _sizes_differ(tensors, dim=1) and not (call["enable_gqa"] or broadcasts_key_head):
        return "its inputs are broadcast over heads"
    if is_rocm(call) and not _rocm_has_fused_kernels(call):
        return "ROCm is not known to have a fused kernel switched on for this card"
    return None


def _rocm_has_fused_kernels(call: OpCall) -> bool:
    """AOTriton serves gfx9. Its kernels for Radeon GPUs have long been experimental, and older ones have none."""
    architecture = call.gpu.capability[0]
    if architecture >= 11:
        return os.environ.get("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL") == "1"
    return architecture == 9


def _flash_serves(call: OpCall) -> bool:
    query = call["query"]
    key = call["key"]
    capability = call.gpu.capability
    if not (torch.backends.cuda.flash_sdp_enabled() and has_flash_attention(call)):
        return False
    if capability < (8, 0) or query.dtype not in HALF_DTYPES or call["attn_mask"] is not None:
        return False

    head_size = query.size(-1)
    heads_match = head_size == key.size(-1) == call["value"].size(-1)
    if not heads_match or head_size > 256:
        return False
    if call["is_causal"] and query.size(2) != key.size(2):
        return False

    # GPUs with little shared memory cannot run the backward kernel for the widest heads.
    has_little_shared_memory = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    if not has_little_shared_memory or not needs_gradients(call):
        return True
    return bool(head_size <= 192 or (head_size > 224 and call["dropout_p"] == 0))


def _why_not_efficient(call: OpCall) -> str | None:
    """Return what rules out the memory-efficient backend, or None if it serves the call."""
    query = call["query"]
    value = call["value"]
    if not torch.backends.cuda.mem_efficient_sdp_enabled():
        return "the fused kernels that could serve it are switched off"
    lacks_bfloat16 = query.dtype is torch.bfloat16 and call.gpu.capability < (8, 0)
    if query.dtype is torch.float64 or lacks_bfloat16:
        return f"this card has no fused kernel for {query.dtype}"
    alignment = _efficient_alignment(query.dtype, call.gpu.capability)
    if query.size(-1) % alignment != 0 or value.size(-1) % alignment != 0:
        return f"the head size is not a multiple of {alignment}"

    has_grouped_queries = query.size(1) != call["key"].size(1)
    if has_grouped_queries and (call.target.torch_version < (2, 14) or is_rocm(call)):
        if not has_flash_attention(call):
            return "grouped queries need flash attention, which this build of torch lacks"
        where = "on ROCm" if is_rocm(call) else "before torch 2.14"
        return f"grouped queries need half precision and no mask {where}"
    if is_rocm(call) and (query.size(-1) != value.size(-1) or value.size(-1) > 256):
        return "ROCm's fused kernels need heads of one size, up to 256"

    mask = call["attn_mask"]
    if mask is not None and mask.dim() > 0 and mask.stride(-1) != 1:
        return "its mask is not contiguous in its last dimension"
    return None


def _efficient_alignment(dtype: torch.dtype, capability: tuple[int, int]) -> int:
    """Return the number that must divide the head size. It is more than 1 where the kernel uses tensor cores."""
    if dtype in HALF_DTYPES:
        return 8 if capability >= (7, 0) else 1
    return 4 if capability >= (8, 0) else 1


def _cudnn_serves(call: OpCall) -> bool:
    query = call["query"]
    if not torch.backends.cuda.cudnn_sdp_enabled() or is_rocm(call):
        return False
    if call.gpu.capability < (8, 0) or query.dtype not in HALF_DTYPES:
        return False
    if not _cudnn_takes_head_sizes(call):
        return False
    if max(query.shape[:2]) > _LARGEST_CUDNN_GRID or call["key"].size(2) <= 1:
        return False
    mask = call["attn_mask"]
    if mask is not None and mask.requires_grad:
        return False
    if must_be_deterministic():
        return False
    # From torch 2.14, the probability of dropout must be a multiple of 1/16.
    return call.target.torch_version < (2, 14) or bool((call["dropout_p"] * 16).is_integer())


def _cudnn_takes_head_sizes(call: OpCall) -> bool:
    """cuDNN takes multiples of 8 up to 128. Wider heads came with the cuDNN that each release of torch bundles."""
    head_sizes = (call["query"].size(-1), call["value"].size(-1))
    if any(size % 8 != 0 for size in head_sizes):
        return False
    widest = max(head_sizes)
    if widest <= 128:
        return True

    version = call.target.torch_version
    if widest > 256 or version < (2, 11) or call.gpu.capability[0] not in _HOPPER_AND_BLACKWELL:
        return False
    if head_sizes == (192, 128):
        return True
    if version < (2, 14):
        return call.gpu.capability == (9, 0)
    return head_sizes == (256, 256) or not needs_gradients(call)
