"""Convolution and batch norm on a GPU: the layout that they choose, the copies that they make, cuDNN's workspace.

Follows aten/src/ATen/native/Convolution.cpp, ConvUtils.h, cudnn/ConvShared.cpp and Normalization.cpp.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import call_aten
from lightning_memsize.calibration import SMALLEST_CONVOLUTION_WORKSPACE_BYTES
from lightning_memsize.rehearsal.kernels.cuda.matmul import other_routines
from lightning_memsize.rehearsal.kernels.layouts import contiguous, suggested_format
from lightning_memsize.rehearsal.kernels.registry import (
    OpCall,
    Output,
    ScratchStep,
    Temporary,
    composite,
    outputs,
    scratch,
    spelled,
)
from lightning_memsize.units import MIB

# Tensor cores read eight 16-bit channels at a time.
_FEWEST_CHANNELS = 8


def _lacks_cudnn(call: OpCall) -> bool:
    """cuDNN convolves bf16 only from capability 8.0."""
    return not torch.backends.cudnn.enabled or (call["input"].dtype is torch.bfloat16 and call.gpu.capability < (8, 0))


def _unfolded(call: OpCall, output: torch.Tensor) -> Iterator[ScratchStep]:
    """Without cuDNN, one sample and group at a time is unfolded and given to cuBLAS (cuda/ConvolutionMM2d.cu)."""
    weight = call["weight"]
    if _lacks_cudnn(call) and call["groups"] != call["input"].size(1):  # A depthwise one has a direct kernel.
        places = (call["input"] if call["transposed"] else output).shape[2:].numel()
        columns = Temporary(weight.shape[1:].numel() * places * weight.element_size())
        yield from (columns, *other_routines(call), columns)


def _format(call: OpCall) -> torch.memory_format:
    """Channels last if either the input or the weight is."""
    if call["input"].dtype is torch.float64 or _lacks_cudnn(call):
        return torch.contiguous_format
    weight_format = suggested_format(call["weight"])
    return suggested_format(call["input"]) if weight_format is torch.contiguous_format else weight_format


def _has_tensor_cores(call: OpCall) -> bool:
    first = {torch.float16: (7, 0), torch.bfloat16: (8, 0), torch.float32: (8, 0)}.get(call["input"].dtype)
    return first is not None and call.gpu.capability >= first


def _workspace(call: OpCall, output: torch.Tensor) -> Temporary:
    """Only cuDNN knows the size, so this is the one large part that can be foreseen.

    Tensor cores need channels last, and the workspace holds transposed copies of the input and the output. Without
    room for it, torch moves on to a plan that needs none (cudnn/Conv_v8.cpp).
    """
    tensor = call["input"]
    transposes = (
        torch.backends.cudnn.enabled
        and _has_tensor_cores(call)
        and _format(call) is torch.contiguous_format
        and call["weight"].shape[2:].numel() > 1  # Otherwise it is a matrix product as it stands.
        and call["groups"] == 1  # Grouped convolutions, and those of an image's few channels, have direct kernels.
        and tensor.size(1) >= _FEWEST_CHANNELS
    )
    size_bytes = tensor.nbytes + output.nbytes
    if not transposes or size_bytes < SMALLEST_CONVOLUTION_WORKSPACE_BYTES:
        return Temporary(0)
    cap = os.environ.get("CUDNN_CONV_WSCAP_DBG", "").strip()
    return Temporary(0 if cap.isdecimal() and size_bytes > int(cap) * MIB else size_bytes, optional=True)


@outputs("cuda", "convolution")
def convolution_output(call: OpCall) -> torch.Tensor:
    return torch.empty_like(call_aten("convolution", **call.arguments), memory_format=_format(call))


@scratch("cuda", "convolution")
def convolution(call: OpCall) -> Iterator[ScratchStep]:
    yield from (contiguous(call[name], _format(call)) for name in ("input", "weight"))
    yield Output()
    yield _workspace(call, call.result)
    yield from _unfolded(call, call.result)


@outputs("cuda", "convolution_backward")
def convolution_gradients(call: OpCall) -> tuple[torch.Tensor | None, ...]:
    for_input, for_weight, for_bias = call["output_mask"]
    return (
        torch.empty_like(call["input"], memory_format=_format(call)) if for_input else None,
        torch.empty_like(call["weight"], memory_format=_format(call)) if for_weight else None,
        call["weight"].new_empty(call["grad_output"].size(1)) if for_bias else None,
    )


@scratch("cuda", "convolution_backward")
def convolution_backward(call: OpCall) -> Iterator[ScratchStep]:
    """The gradients of the input, the weight and the bias, one after another."""
    yield from (contiguous(call[name], _format(call)) for name in ("input", "grad_output", "weight"))
    wanted = [name for name, needed in zip(("input", "weight", "bias"), call["output_mask"], strict=True) if needed]
    for position, name in enumerate(wanted):
        yield Output(position)
        if name != "bias":
            yield from [_workspace(call, call["grad_output"])] * 2
            yield from _unfolded(call, call["grad_output"])


@spelled("cuda", "convolution_backward")
def bias_gradient(call: OpCall, proceed: Callable[[], Any]) -> Any:
    """It is a sum, which in channels last runs down columns."""
    result, gradient = proceed(), call["grad_output"]
    if result[2] is not None:
        torch.sum(gradient, [0, *range(2, gradient.dim())], out=result[2])
    return result


def _cudnn_normalises(tensor: torch.Tensor, weight: torch.Tensor | None) -> bool:
    suitable = tensor.dim() >= 3 and tensor.dtype is not torch.bfloat16 and torch.backends.cudnn.enabled
    return suitable and weight is not None and weight.dtype is not torch.float16


@composite("cuda", "batch_norm")
def batch_norm(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """cuDNN is given, and autograd saves, a dense copy of an input such as a transposed sequence."""
    tensor = call["input"]
    layout = suggested_format(tensor)
    if tensor.is_contiguous(memory_format=layout) or not _cudnn_normalises(tensor, call["weight"]):
        return proceed()
    return torch.batch_norm(**{**call.arguments, "input": tensor.contiguous(memory_format=layout)})


@spelled("cuda", "native_batch_norm")
def batch_statistics(call: OpCall, proceed: Callable[[], Any]) -> Any:
    """For other layouts than its two, torch's own kernel takes the variance of an fp32 copy (cuda/Normalization.cu)."""
    result, tensor = proceed(), call["input"]
    if call["training"] and not (
        tensor.is_contiguous() or tensor.is_contiguous(memory_format=suggested_format(tensor))
    ):
        wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        torch.var_mean(wide, [0, *range(2, tensor.dim())], correction=0)
    return result


@scratch("cuda", "native_batch_norm_backward")
def batch_norm_backward(call: OpCall) -> Iterator[ScratchStep]:
    if _cudnn_normalises(call["input"], call["weight"]):
        yield contiguous(call["grad_out"], suggested_format(call["input"]))
        yield Output()
