"""How `scaled_dot_product_attention` prepares its arguments on a GPU, and calls the backend that it has picked.

Follows aten/src/ATen/native/transformers/attention.cpp (torch 2.6 to 2.14). `attention_backends.py` picks the backend,
and `attention_kernels.py` has the scratch memory of each.
"""

import dataclasses

import torch
import torch.nn.functional as F

from lightning_memsize._compat.torch_dispatch import call_aten
from lightning_memsize.rehearsal.kernels.cuda.attention_backends import choose_backend, needs_gradients
from lightning_memsize.rehearsal.kernels.math_attention import additive_mask, math_attention
from lightning_memsize.rehearsal.kernels.registry import OpCall, Proceed, composite

_INPUTS = ("query", "key", "value")
# Flash attention needs head sizes, and the efficient kernel the strides of a mask, to be multiples of this.
_ALIGNMENT = 8


@composite("cuda", "scaled_dot_product_attention")
def attention(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Call the op of the backend that a GPU would pick. From torch 2.14, 3-D inputs count as a batch of one."""
    if call.target.torch_version >= (2, 14) and all(call[name].dim() == 3 for name in _INPUTS):
        batched_inputs = {name: call[name].unsqueeze(0) for name in _INPUTS}
        batched_call = dataclasses.replace(call, arguments=call.arguments | batched_inputs)
        return attention(batched_call, proceed).squeeze(0)

    backend, reason = choose_backend(call)
    if backend == "math":
        assert reason is not None
        return math_attention(call, reason)
    if backend == "flash":
        return _flash_attention(call)

    mask = additive_mask(call)
    if backend == "efficient" and mask is not None:
        mask = _aligned(mask).expand(*call["query"].shape[:3], call["key"].size(2))
    return call_aten(
        f"_scaled_dot_product_{backend}_attention",
        call["query"],
        call["key"],
        call["value"],
        mask,
        needs_gradients(call),  # Whether to keep the log-sum-exp.
        call["dropout_p"],
        call["is_causal"],
        scale=call["scale"],
    )[0]


def _flash_attention(call: OpCall) -> torch.Tensor:
    """Run flash attention, on padded copies if the head size is not aligned."""
    inputs = [call[name] for name in _INPUTS]
    head_size = call["query"].size(-1)
    needs_padding = head_size % _ALIGNMENT != 0
    if needs_padding:
        inputs = [F.pad(tensor, (0, -head_size % _ALIGNMENT)) for tensor in inputs]
    result = call_aten(
        "_scaled_dot_product_flash_attention", *inputs, call["dropout_p"], call["is_causal"], scale=call["scale"]
    )[0]
    if needs_padding:
        return result[..., :head_size]
    return result


def _aligned(mask: torch.Tensor) -> torch.Tensor:
    """Return the mask if its strides are aligned, and otherwise a slice of a copy with padded rows."""
    if all(stride % _ALIGNMENT == 0 for stride in mask.stride()[:-1]):
        return mask
    length = mask.size(-1)
    padding = _ALIGNMENT - length % _ALIGNMENT
    return F.pad(mask, (0, padding))[..., :length]
