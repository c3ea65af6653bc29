"""Convolution on a GPU: the layout that it chooses, the copies that it makes, and whether it uses cuDNN.

Follows Convolution.cpp, ConvUtils.h and cudnn/ConvShared.cpp under aten/src/ATen/native/.
"""

from collections.abc import Iterator
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import call_aten
from lightning_memsize.rehearsal.kernels.cuda.convolution_workspace import cudnn_workspace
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

_CUDNN_WITH_BROKEN_CONV3D = range(90800, 91500)
# Only this release of torch looks for those versions, and its wheels on PyPI come with one.
_RELEASE_THAT_AVOIDS_THEM = (2, 9)
# The first cuDNN with 64-bit indices, and the first release of torch whose wheels on PyPI come with such a one.
_FIRST_CUDNN_FOR_HUGE_SAMPLES = 90300
_FIRST_RELEASE_FOR_HUGE_SAMPLES = (2, 7)
_MOST_32_BIT_ELEMENTS = 2**31 - 1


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
    yield from _kernel_scratch(call, call.result, "output")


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
            yield from _kernel_scratch(call, call["grad_output"], name)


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
    """Return whether cuDNN is on and can run the call, as in `ConvParams::use_cudnn`."""
    lacks_bfloat16 = call["input"].dtype is torch.bfloat16 and call.gpu.capability < (8, 0)
    if not torch.backends.cudnn.enabled or lacks_bfloat16:
        return False
    return not _avoids_broken_conv3d(call) and not _has_too_large_a_sample(call)


def _has_too_large_a_sample(call: OpCall) -> bool:
    """An old cuDNN cannot index one sample of more than 2**31 elements, as in `needs_64bit_indexing_no_split`."""
    cudnn_version = _known_cudnn_version(call)
    if cudnn_version is None:
        can_index = call.target.torch_version >= _FIRST_RELEASE_FOR_HUGE_SAMPLES
    else:
        can_index = cudnn_version >= _FIRST_CUDNN_FOR_HUGE_SAMPLES
    if can_index:
        return False
    output = call.arguments.get("grad_output")
    if output is None:
        output = call_aten("convolution", **call.arguments)
    return bool(max(call["input"].shape[1:].numel(), output.shape[1:].numel()) > _MOST_32_BIT_ELEMENTS)


def _known_cudnn_version(call: OpCall) -> int | None:
    """Return the version of the target's cuDNN. That is the installed one, which says nothing of another release's."""
    major, minor = call.target.torch_version
    if not torch.__version__.startswith(f"{major}.{minor}."):
        return None
    return call.target.cudnn_version


def _avoids_broken_conv3d(call: OpCall) -> bool:
    """torch 2.9 keeps a 16-bit Conv3d from the versions of cuDNN that get it wrong, unless in channels last."""
    weight = call["weight"]
    if weight.dim() != 5 or weight.element_size() != 2 or weight.shape[2:].numel() == 1:
        return False
    if (
        call.target.torch_version != _RELEASE_THAT_AVOIDS_THEM
        or _format_of_operands(call) is not torch.contiguous_format
    ):
        return False
    cudnn_version = _known_cudnn_version(call)
    return cudnn_version is None or cudnn_version in _CUDNN_WITH_BROKEN_CONV3D


def _format_of_operands(call: OpCall) -> torch.memory_format:
    """Return channels last if the input or the weight is in that format."""
    weight_format = suggested_format(call["weight"])
    if weight_format is not torch.contiguous_format:
        return weight_format
    return suggested_format(call["input"])


def _memory_format(call: OpCall) -> torch.memory_format:
    """Return the format in which the kernel works. Only cuDNN keeps to channels last, and not in float64."""
    if call["input"].dtype is torch.float64 or not _uses_cudnn(call):
        return torch.contiguous_format
    return _format_of_operands(call)


def _kernel_scratch(call: OpCall, output: torch.Tensor, result: str) -> Iterator[ScratchStep]:
    """Yield what one pass takes and gives back.

    `output` is the forward op's result, or the gradient of that. `result` is what the pass computes: the "output", or
    the gradient of the "input" or of the "weight".
    """
    channels_last = _memory_format(call) is not torch.contiguous_format
    if output.numel() == 0:
        return
    if _is_depthwise(call) and not channels_last and not _prefers_cudnn_for_depthwise(call):
        return  # torch has a direct kernel.
    if not _uses_cudnn(call):
        yield from _group_by_group(call, output, result)
        return
    workspace = cudnn_workspace(call, output, result, channels_last=channels_last)
    yield workspace
    yield workspace


def _is_depthwise(call: OpCall) -> bool:
    return not call["transposed"] and call["groups"] > 1 and call["groups"] == call["input"].size(1)


def _prefers_cudnn_for_depthwise(call: OpCall) -> bool:
    """Return whether a contiguous depthwise convolution goes to cuDNN, as in `ConvParams::use_cudnn_depthwise`."""
    tensor = call["input"]
    if tensor.dtype is not torch.float16 or tensor.dim() == 5 or not _uses_cudnn(call):
        return False
    batch, channels = tensor.shape[:2]
    width = tensor.size(-1)
    stride = call["stride"][-1]
    if channels < 32 or set(call["dilation"]) != {1}:
        return False
    if tensor.dim() == 3 or tensor.size(2) == 1:
        return bool(stride == 1)

    kernel_height, kernel = call["weight"].shape[2:]
    is_square = kernel_height == kernel and call["stride"][0] == stride
    if not is_square or kernel not in (1, 3, 5) or width < 7 or stride > 2:
        return False
    if stride == 1:
        return True
    if kernel == 1:
        return bool(width <= 28 if batch == 1 else batch <= 16 and channels >= 128 and width == 7)
    return bool(batch == 1 or channels >= 512 or (channels >= 256 and width >= 28))


def _group_by_group(call: OpCall, output: torch.Tensor, result: str) -> Iterator[ScratchStep]:
    """Without cuDNN, each group is copied out and convolved by itself, and the groups' results are joined."""
    groups = call["groups"]
    if groups == 1:
        yield from _unfolded_sample(call, output)
        return
    result_bytes = {"output": output.nbytes, "input": call["input"].nbytes, "weight": call["weight"].nbytes}[result]
    copied_bytes = call["input"].nbytes if result == "output" else call["input"].nbytes + output.nbytes
    parts = Temporary(result_bytes + copied_bytes // groups)
    yield parts
    yield from _unfolded_sample(call, output)
    yield parts


def _unfolded_sample(call: OpCall, output: torch.Tensor) -> Iterator[ScratchStep]:
    """Without cuDNN, one sample and group at a time is unfolded and given to cuBLAS (cuda/ConvolutionMM2d.cu)."""
    weight = call["weight"]
    one_pixel_per_window = call["input"] if call["transposed"] else output
    windows = one_pixel_per_window.shape[2:].numel()
    columns = Temporary(weight.shape[1:].numel() * windows * weight.element_size())
    yield columns
    yield from blas_workspaces(call, uses_lt=False)
    yield columns
