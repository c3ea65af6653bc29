"""Attention's math kernel, which any device falls back to (aten/src/ATen/native/transformers/attention.cpp)."""

import torch

from lightning_memsize._compat.torch_dispatch import call_aten
from lightning_memsize.rehearsal.kernels.registry import OpCall, Proceed, composite


def additive_mask(call: OpCall) -> torch.Tensor | None:
    """Return the call's mask as numbers to add to the scores. A boolean mask becomes a new tensor of 0 and -inf."""
    mask = call["attn_mask"]
    if mask is None or mask.dtype is not torch.bool:
        return mask
    # Made from the mask alone, so that `torch.compile` can share one among the layers, as it does in the real run.
    zero = mask.new_zeros((), dtype=call["query"].dtype)
    return torch.where(mask, zero, float("-inf"))


def math_attention(call: OpCall, reason: str) -> torch.Tensor:
    """Run attention with the math kernel, and note the reason in the report, since the memory is then quadratic."""
    call.note(f"Attention takes the quadratic math kernel on this GPU, because {reason}.")
    arguments = {**call.arguments, "attn_mask": additive_mask(call)}
    return call_aten("_scaled_dot_product_attention_math", **arguments)[0]


@composite("mps", "scaled_dot_product_attention")
def attention_on_mps(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """MPS has no kernel for attention's backward. Its forward is fused only for some shapes, so that counts as math."""
    # Autocast calls this op again once it has cast the arguments.
    if torch.is_autocast_enabled("cpu"):
        return proceed()
    return math_attention(call, "MPS has no fused kernel that trains")
