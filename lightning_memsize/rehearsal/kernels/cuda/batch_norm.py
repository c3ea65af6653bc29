"""The copies that batch norm makes on a GPU. Follows aten/src/ATen/native/Normalization.cpp."""

from collections.abc import Iterator
from typing import Any

import torch

from lightning_memsize.rehearsal.kernels.layouts import contiguous, suggested_format
from lightning_memsize.rehearsal.kernels.registry import (
    OpCall,
    Output,
    Proceed,
    ScratchStep,
    composite,
    decomposition,
    scratch,
)


def _uses_cudnn(tensor: torch.Tensor, weight: torch.Tensor | None) -> bool:
    if not torch.backends.cudnn.enabled:
        return False
    if tensor.dim() < 3 or tensor.dtype is torch.bfloat16:
        return False
    return weight is not None and weight.dtype is not torch.float16


@composite("cuda", "batch_norm")
def batch_norm(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """cuDNN is given, and autograd saves, a dense copy of an input such as a transposed sequence."""
    tensor = call["input"]
    memory_format = suggested_format(tensor)
    if tensor.is_contiguous(memory_format=memory_format) or not _uses_cudnn(tensor, call["weight"]):
        return proceed()
    return torch.batch_norm(**{**call.arguments, "input": tensor.contiguous(memory_format=memory_format)})


@decomposition("cuda", "native_batch_norm")
def batch_statistics(call: OpCall, proceed: Proceed) -> Any:
    """torch's own kernel takes the variance of an fp32 copy, unless the input is contiguous or in channels last.

    Follows cuda/Normalization.cu.
    """
    result = proceed()
    tensor = call["input"]
    has_direct_kernel = tensor.is_contiguous() or tensor.is_contiguous(memory_format=suggested_format(tensor))
    if call["training"] and not has_direct_kernel:
        widened = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        all_but_channels = [0, *range(2, tensor.dim())]
        torch.var_mean(widened, all_but_channels, correction=0)
    return result


@scratch("cuda", "native_batch_norm_backward")
def batch_norm_backward(call: OpCall) -> Iterator[ScratchStep]:
    """cuDNN needs the incoming gradient dense, in the layout of the input."""
    if _uses_cudnn(call["input"], call["weight"]):
        yield contiguous(call["grad_out"], suggested_format(call["input"]))
        yield Output()
