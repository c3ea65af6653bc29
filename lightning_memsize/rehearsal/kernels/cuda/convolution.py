"""Convolution on a GPU: the layout that it chooses, the copies that it makes, and cuDNN's workspace.

Follows Convolution.cpp, ConvUtils.h and cudnn/ConvShared.cpp under aten/src/ATen/native/.
"""

import os
from collections.abc import Iterator
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import call_aten
from lightning_memsize.calibration import SMALLEST_CONVOLUTION_WORKSPACE_BYTES
from lightning_memsize.rehearsal.kernels.cuda.matmul import blas_workspaces
from lightning_memsize.rehearsal.kernels.layouts import contiguous, suggested_format
from lightning_memsize.rehearsal.kernels.registry import (
    OpCall,
    Output,
    Proceed,
    ScratchStep,
    Temporary,
    decomposition,
    outputs,
    scratch,
)
from lightning_memsize.units import MIB

# For each dtype, the first compute capability whose tensor cores multiply it.
_FIRST_TENSOR_CORES = {torch.float16: (7, 0), torch.bfloat16: (8, 0), torch.float32: (8, 0)}
# Tensor cores read eight 16-bit channels at a time.
_FEWEST_TENSOR_CORE_CHANNELS = 8


@outputs("cuda", "convolution")
def convolution_output(call: OpCall) -> torch.Tensor:
    """The result has the shape that the meta kernel gives, in the layout that the GPU chooses."""
    result = call_aten("convolution", **call.arguments)
    return torch.empty_like(result, memory_format=_memory_format(call))


@scratch("cuda", "convolution")
def convolution(call: OpCall) -> Iterator[ScratchStep]:
    """The operands are made contiguous in the chosen layout. Then cuDNN takes a workspace, or torch unfolds them."""
    memory_format = _memory_format(call)
    yield contiguous(call["input"], memory_format)
    yield contiguous(call["weight"], memory_format)
    yield Output()
    yield from _kernel_scratch(call, call.result)


@outputs("cuda", "convolution_backward")
def convolution_gradients(call: OpCall) -> tuple[torch.Tensor | None, ...]:
    """Return the gradients of the input, the weight and the bias that are asked for, in the chosen layout."""
    memory_format = _memory_format(call)
    wants_input, wants_weight, wants_bias = call["output_mask"]
    input_gradient = None
    weight_gradient = None
    bias_gradient = None
    if wants_input:
        input_gradient = torch.empty_like(call["input"], memory_format=memory_format)
    if wants_weight:
        weight_gradient = torch.empty_like(call["weight"], memory_format=memory_format)
    if wants_bias:
        bias_gradient = call["weight"].new_empty(call["grad_output"].size(1))
    return input_gradient, weight_gradient, bias_gradient


@scratch("cuda", "convolution_backward")
def convolution_backward(call: OpCall) -> Iterator[ScratchStep]:
    """The gradients of the input, the weight and the bias are computed one after another."""
    memory_format = _memory_format(call)
    yield contiguous(call["input"], memory_format)
    yield contiguous(call["grad_output"], memory_format)
    yield contiguous(call["weight"], memory_format)
    gradients = zip(("input", "weight", "bias"), call["output_mask"], strict=True)
    wanted_gradients = [name for name, is_wanted in gradients if is_wanted]
    for position, name in enumerate(wanted_gradients):
        yield Output(position)
        if name != "bias":
            yield from _kernel_scratch(call, call["grad_output"])


@decomposition("cuda", "convolution_backward")
def sum_bias_gradient(call: OpCall, proceed: Proceed) -> Any:
    """The bias's gradient is a sum, which in channels last runs down columns and so needs a reduction's buffer."""
    gradients = proceed()
    bias_gradient = gradients[2]
    if bias_gradient is not None:
        output_gradient = call["grad_output"]
        all_but_channels = [0, *range(2, output_gradient.dim())]
        torch.sum(output_gradient, all_but_channels, out=bias_gradient)
    return gradients


def _uses_cudnn(call: OpCall) -> bool:
    """Return whether cuDNN is on and can run the call. It convolves bf16 only from capability 8.0."""
    lacks_bfloat16 = call["input"].dtype is torch.bfloat16 and call.gpu.capability < (8, 0)
    return torch.backends.cudnn.enabled and not lacks_bfloat16


def _memory_format(call: OpCall) -> torch.memory_format:
    """Return channels last if the input or the weight is in that format, and cuDNN will keep to it."""
    if call["input"].dtype is torch.float64 or not _uses_cudnn(call):
        return torch.contiguous_format
    weight_format = suggested_format(call["weight"])
    if weight_format is not torch.contiguous_format:
        return weight_format
    return suggested_format(call["input"])


def _kernel_scratch(call: OpCall, output: torch.Tensor) -> Iterator[ScratchStep]:
    """Yield what one pass takes and gives back. `output` is the forward op's result, or the gradient of that."""
    if _uses_cudnn(call):
        return _cudnn_workspace(call, output)
    return _unfolded_sample(call, output)


def _unfolded_sample(call: OpCall, output: torch.Tensor) -> Iterator[ScratchStep]:
    """Without cuDNN, one sample and group at a time is unfolded and given to cuBLAS (cuda/ConvolutionMM2d.cu)."""
    if call["groups"] == call["input"].size(1):
        return  # A depthwise convolution has a direct kernel.
    weight = call["weight"]
    one_pixel_per_window = call["input"] if call["transposed"] else output
    windows = one_pixel_per_window.shape[2:].numel()
    columns = Temporary(weight.shape[1:].numel() * windows * weight.element_size())
    yield columns
    yield from blas_workspaces(call, uses_lt=False)
    yield columns


def _cudnn_workspace(call: OpCall, output: torch.Tensor) -> Iterator[ScratchStep]:
    """Yield the one large part of cuDNN's workspace that can be foreseen. Only cuDNN knows the whole size.

    Tensor cores need channels last, and the workspace holds transposed copies of the input and the output. Without
    room for it, torch moves on to a plan that needs none (cudnn/Conv_v8.cpp).
    """
    size_bytes = call["input"].nbytes + output.nbytes
    if size_bytes < SMALLEST_CONVOLUTION_WORKSPACE_BYTES or not _transposes_for_tensor_cores(call):
        return
    cap_mib = os.environ.get("CUDNN_CONV_WSCAP_DBG", "").strip()
    if cap_mib.isdecimal() and size_bytes > int(cap_mib) * MIB:
        return
    workspace = Temporary(size_bytes, optional=True)
    yield workspace
    yield workspace


def _transposes_for_tensor_cores(call: OpCall) -> bool:
    tensor = call["input"]
    first_capability = _FIRST_TENSOR_CORES.get(tensor.dtype)
    if first_capability is None or call.gpu.capability < first_capability:
        return False
    if _memory_format(call) is not torch.contiguous_format:
        return False
    if call["weight"].shape[2:].numel() <= 1:
        return False  # A 1x1 convolution is a matrix product as it stands.
    # Grouped convolutions, and those of an image's few channels, have direct kernels.
    return call["groups"] == 1 and tensor.size(1) >= _FEWEST_TENSOR_CORE_CHANNELS
