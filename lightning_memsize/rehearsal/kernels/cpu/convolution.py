"""CPU convolutions: which backend runs, the layout of its results, and the copies that it makes on the way.

A convolution runs either in oneDNN, whose backends torch names "Mkldnn...", or in one of torch's own kernels, such as
"Slow2d". oneDNN reorders tensors into the layouts that `onednn.py` works out. torch's own kernels unfold the input.

Follows Convolution.cpp, ConvolutionMM2d.cpp and mkldnn/Conv.cpp under aten/src/ATen/native/, and ideep's conv.hpp.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from lightning_memsize._compat.torch_cpu import convolution_backend
from lightning_memsize.rehearsal.kernels.cpu.instructions import note_other_processors
from lightning_memsize.rehearsal.kernels.cpu.onednn import ConvProblem, data_kernel, forward_kernel, weights_kernel
from lightning_memsize.rehearsal.kernels.layouts import CHANNELS_LAST, contiguous, suggested_format
from lightning_memsize.rehearsal.kernels.registry import OpCall, Output, ScratchStep, Temporary, outputs, scratch
from lightning_memsize.units import FP32_BYTES


@outputs("cpu", "convolution")
def convolution_output(call: OpCall) -> torch.Tensor:
    """The meta kernel cannot know which layout the backend will choose."""
    shape = torch.convolution(call["input"], call["weight"], call["bias"], *_geometry(call)).shape
    return torch.empty(shape, dtype=call["input"].dtype, device="meta", memory_format=_memory_format(call))


@outputs("cpu", "convolution_backward")
def convolution_gradients(call: OpCall) -> tuple[torch.Tensor | None, ...]:
    """Return the gradients of the input, the weight and the bias that are asked for, in the backend's layout."""
    memory_format = _memory_format(call)
    gradients = (
        torch.empty_like(call["input"], memory_format=memory_format),
        torch.empty_like(call["weight"], memory_format=memory_format),
        call["grad_output"].new_empty(call["grad_output"].size(1)),
    )
    return tuple(gradient if wanted else None for gradient, wanted in zip(gradients, call["output_mask"], strict=True))


@scratch("cpu", "convolution")
def convolution(call: OpCall) -> Iterator[ScratchStep]:
    """The input and the weight are made contiguous in the backend's layout, and then reordered or unfolded."""
    if call["input"].numel() == 0:
        return
    note_other_processors(call)
    problem = _problem(call, call.result)
    backend = _backend(call)
    memory_format = _memory_format(call)
    yield contiguous(call["input"], memory_format)
    yield contiguous(call["weight"], memory_format)

    if _is_onednn(backend):
        transposed = call["transposed"]
        adds_bias = transposed and call["bias"] is not None
        yield from _onednn_activation_pass(problem, Output(), is_forward=not transposed, adds_bias=adds_bias)
        return

    columns_bytes = _columns_bytes(problem, backend, is_backward=False)
    if _runs_group_by_group(problem, backend):
        yield Temporary(call.result.nbytes)  # The groups' results, until they are concatenated.
        yield from _allocate_and_free(call["input"].nbytes // problem.groups, columns_bytes)
        yield Output()
    else:
        yield Temporary(columns_bytes)


@scratch("cpu", "convolution_backward")
def convolution_backward(call: OpCall) -> Iterator[ScratchStep]:
    """The operands are prepared as in forward, and each gradient is computed by a pass of its own."""
    if call["input"].numel() == 0:
        return
    gradient = call["grad_output"]
    problem = _problem(call, gradient)
    backend = _backend(call)
    memory_format = _memory_format(call)
    yield contiguous(call["input"], memory_format)
    yield contiguous(call["weight"], memory_format)

    if _is_onednn(backend):
        yield contiguous(gradient, memory_format)
        yield from _onednn_backward(call, problem)
    elif _runs_group_by_group(problem, backend):
        yield from _backward_group_by_group(call, problem, backend)
    else:
        yield contiguous(gradient, memory_format)
        yield from _unfolding_backward(call, problem, backend)


def _geometry(call: OpCall) -> list[Any]:
    """Return the arguments that follow the tensors in `torch.convolution`."""
    return [call[name] for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")]


def _backend(call: OpCall) -> str:
    return convolution_backend(call["input"], call["weight"], _geometry(call))


def _is_onednn(backend: str) -> bool:
    return backend.startswith("Mkldnn")


def _runs_group_by_group(problem: ConvProblem, backend: str) -> bool:
    """Return whether torch calls its own kernel once for each group. Only "Slow3d" takes all the groups at once."""
    return problem.groups != 1 and backend != "Slow3d"


def _memory_format(call: OpCall) -> torch.memory_format:
    """Return channels last if the input or the weight is in that format. In 3-D, only oneDNN can use it."""
    formats = {suggested_format(call["input"]), suggested_format(call["weight"])}
    if formats == {torch.contiguous_format}:
        return torch.contiguous_format
    dims = call["input"].dim()
    if dims == 4 or _is_onednn(_backend(call)):
        return CHANNELS_LAST[dims]
    return torch.contiguous_format


def _per_spatial_dim(values: list[int], spatial_dims: int) -> tuple[int, ...]:
    """Return one value for each spatial dimension. torch lets a single value stand for all of them."""
    return tuple(values) * (spatial_dims // len(values))


def _problem(call: OpCall, output: torch.Tensor) -> ConvProblem:
    """Describe the call as an ordinary convolution. `output` is the forward op's result, or the gradient of that.

    A transposed convolution is the backward pass of the ordinary one from its output to its input.
    """
    if call["transposed"]:
        source = output
        result = call["input"]
    else:
        source = call["input"]
        result = output
    spatial_dims = call["input"].dim() - 2
    return ConvProblem(
        batch=source.size(0),
        groups=call["groups"],
        input_channels=source.size(1) // call["groups"],
        output_channels=result.size(1) // call["groups"],
        source_shape=tuple(source.shape[2:]),
        result_shape=tuple(result.shape[2:]),
        window=tuple(call["weight"].shape[2:]),
        stride=_per_spatial_dim(call["stride"], spatial_dims),
        padding=_per_spatial_dim(call["padding"], spatial_dims),
        dilation=_per_spatial_dim(call["dilation"], spatial_dims),
        itemsize=source.element_size(),
        channels_last=_memory_format(call) != torch.contiguous_format,
    )


def _allocate_and_free(*sizes: int) -> Iterator[ScratchStep]:
    """Yield the steps that allocate temporaries of all these sizes, and then free them."""
    temporaries = [Temporary(size_bytes) for size_bytes in sizes]
    yield from temporaries
    yield from temporaries


# oneDNN.


def _onednn_backward(call: OpCall, problem: ConvProblem) -> Iterator[ScratchStep]:
    """Yield the pass for the input's gradient, and then the one for those of the weight and the bias."""
    wants_input, wants_weight, wants_bias = call["output_mask"]
    if wants_input:
        yield from _onednn_activation_pass(problem, Output(0), is_forward=call["transposed"])
    if wants_weight or wants_bias:
        yield from _onednn_weights_pass(problem, Output(1 if wants_input else 0))


def _onednn_activation_pass(
    problem: ConvProblem, output: Output, *, is_forward: bool, adds_bias: bool = False
) -> Iterator[ScratchStep]:
    """Yield the steps of the problem's forward kernel, or else of the kernel for the gradient of its source.

    `adds_bias` says that the second of these serves as the forward of a transposed convolution with a bias.
    """
    if is_forward:
        kernel = forward_kernel(problem)
        read_bytes = problem.source_bytes(kernel.source_block)
        written_bytes = problem.result_bytes(kernel.result_block)
        reads_in_place = problem.channels_last or kernel.plain or kernel.plain_source
    else:
        kernel = data_kernel(problem)
        read_bytes = problem.result_bytes(kernel.result_block)
        written_bytes = problem.source_bytes(kernel.source_block)
        reads_in_place = problem.channels_last or kernel.plain

    working_sizes = []
    if not reads_in_place:
        working_sizes.append(read_bytes)
    if kernel.weight_bytes is not None:
        working_sizes.append(kernel.weight_bytes)
    working_sizes.append(kernel.scratch_bytes)
    if adds_bias:
        # The ordinary backward kernels know no bias, so it is added to an fp32 copy (ref_deconvolution.cpp).
        strides_divide = all(size % step == 0 for size, step in zip(problem.source_shape, problem.stride, strict=True))
        fuses_bias = strides_divide and (kernel.channels_last or problem.channels_last)
        if not fuses_bias:
            working_sizes.append(written_bytes * FP32_BYTES // problem.itemsize)

    if problem.channels_last:  # The kernel writes straight into torch's output.
        yield output
        yield from _allocate_and_free(*working_sizes)
    else:
        # A channels-last result is first copied as it is, and only then made contiguous.
        copy_bytes = written_bytes if kernel.channels_last else 0
        yield from _through_buffer(output, written_bytes, working_sizes, copy_bytes)


def _onednn_weights_pass(problem: ConvProblem, output: Output) -> Iterator[ScratchStep]:
    """Yield the steps of the kernel for the weight's gradient."""
    kernel = weights_kernel(problem)
    working_sizes = []
    if not (problem.channels_last or kernel.plain):
        if not kernel.plain_source:
            working_sizes.append(problem.source_bytes(kernel.source_block))
        working_sizes.append(problem.result_bytes(kernel.result_block))
    working_sizes.append(kernel.scratch_bytes)

    written_bytes = problem.weight_bytes() if kernel.weight_bytes is None else kernel.weight_bytes
    # With a 1x1 window, a weight is the same in both formats.
    changes_format = problem.channels_last and math.prod(problem.window) > 1
    copy_bytes = problem.weight_bytes() if changes_format else 0
    yield from _through_buffer(output, written_bytes, working_sizes, copy_bytes)


def _through_buffer(
    output: Output, buffer_bytes: int, working_sizes: list[int], copy_bytes: int
) -> Iterator[ScratchStep]:
    """Yield the steps of a oneDNN kernel that writes into a buffer, which is then reordered into torch's output.

    The reordered operands and the scratchpad, of `working_sizes`, live only while the kernel runs. `copy_bytes` is the
    size of any further copy between the buffer and the output.
    """
    buffer = Temporary(buffer_bytes)
    yield buffer
    yield from _allocate_and_free(*working_sizes)
    yield output
    yield from _allocate_and_free(copy_bytes)
    yield buffer


# torch's own kernels.


def _columns_bytes(problem: ConvProblem, backend: str, *, is_backward: bool) -> int:
    """Return the memory into which torch's own kernel unfolds every window: of the whole batch, or of one sample."""
    if backend in ("Slow2d", "Slow3d", "NnpackSpatial") and problem.is_pointwise:
        return 0
    if backend == "Slow3d":
        return problem.batch * problem.groups * problem.columns_bytes()
    is_transposed_backward = is_backward and "Transpose" in backend
    unfolds_one_sample = "Dilated" in backend or backend == "SlowTranspose3d" or is_transposed_backward
    if unfolds_one_sample:
        return problem.columns_bytes()
    return problem.batch * problem.columns_bytes()


def _unfolding_backward(call: OpCall, problem: ConvProblem, backend: str) -> Iterator[ScratchStep]:
    """Yield what one call of torch's own backward kernel takes for each gradient in turn."""
    wants_input, wants_weight, wants_bias = call["output_mask"]
    if wants_input and backend == "Slow3d":
        yield from _allocate_and_free(problem.batch * problem.groups * problem.columns_bytes())
    if wants_weight:
        yield from _allocate_and_free(_columns_bytes(problem, backend, is_backward=True))
    if wants_bias and problem.is_half:  # The bias's gradient is summed in fp32.
        yield from _allocate_and_free(call["grad_output"].numel() * FP32_BYTES)


def _backward_group_by_group(call: OpCall, problem: ConvProblem, backend: str) -> Iterator[ScratchStep]:
    """Yield the groups' gradients, the copies and columns of one group, and then the concatenated gradients."""
    gradients = [tensor for tensor in call.result if tensor is not None]
    yield Temporary(sum(gradient.nbytes for gradient in gradients))
    group_bytes = (call["input"].nbytes + call["grad_output"].nbytes) // problem.groups
    yield from _allocate_and_free(group_bytes, _columns_bytes(problem, backend, is_backward=True))
    for position in range(len(gradients)):
        yield Output(position)
