"""CPU convolutions: which backend runs, the layout of its results, and the copies that it makes on the way.

Follows Convolution.cpp, ConvolutionMM2d.cpp and mkldnn/Conv.cpp under aten/src/ATen/native/, and ideep's conv.hpp.
"""

import math
from collections.abc import Iterator

import torch

from lightning_memsize._compat.torch_cpu import convolution_backend
from lightning_memsize.rehearsal.kernels.cpu.instructions import note_other_processors
from lightning_memsize.rehearsal.kernels.cpu.onednn import Problem, data_kernel, forward_kernel, weights_kernel
from lightning_memsize.rehearsal.kernels.layouts import CHANNELS_LAST, contiguous, suggested_format
from lightning_memsize.rehearsal.kernels.registry import OpCall, Output, ScratchStep, Temporary, outputs, scratch

_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


def _each(call: OpCall, name: str) -> tuple[int, ...]:
    """One number may stand for every spatial dimension."""
    return tuple(call[name]) * ((call["input"].dim() - 2) // len(call[name]))


def _backend(call: OpCall) -> str:
    return convolution_backend(call["input"], call["weight"], [call[name] for name in _GEOMETRY])


def _format(call: OpCall) -> torch.memory_format:
    """Channels last if either the input or the weight is. In 3-D, only oneDNN can."""
    tensors = call["input"], call["weight"]
    wanted = any(suggested_format(tensor) != torch.contiguous_format for tensor in tensors)
    if wanted and (tensors[0].dim() == 4 or _backend(call).startswith("Mkldnn")):
        return CHANNELS_LAST[tensors[0].dim()]
    return torch.contiguous_format


def _problem(call: OpCall, output: torch.Tensor) -> Problem:
    """A transposed convolution is the backward pass of the ordinary one from its output to its input."""
    source, result = (output, call["input"]) if call["transposed"] else (call["input"], output)
    return Problem(
        batch=source.size(0),
        groups=call["groups"],
        inputs=source.size(1) // call["groups"],
        outputs=result.size(1) // call["groups"],
        source=tuple(source.shape[2:]),
        result=tuple(result.shape[2:]),
        window=tuple(call["weight"].shape[2:]),
        stride=_each(call, "stride"),
        padding=_each(call, "padding"),
        dilation=_each(call, "dilation"),
        itemsize=source.element_size(),
        channels_last=_format(call) != torch.contiguous_format,
    )


@outputs("cpu", "convolution")
def result(call: OpCall) -> torch.Tensor:
    """The meta kernel cannot know which layout the backend will choose."""
    shape = torch.convolution(call["input"], call["weight"], call["bias"], *(call[name] for name in _GEOMETRY)).shape
    return torch.empty(shape, dtype=call["input"].dtype, device="meta", memory_format=_format(call))


@outputs("cpu", "convolution_backward")
def gradients(call: OpCall) -> tuple[torch.Tensor | None, ...]:
    layout, output = _format(call), call["grad_output"]
    made = [torch.empty_like(call[name], memory_format=layout) for name in ("input", "weight")]
    made.append(output.new_empty(output.size(1)))
    return tuple(tensor if wanted else None for tensor, wanted in zip(made, call["output_mask"], strict=True))


def _briefly(*sizes: int) -> Iterator[ScratchStep]:
    held = [Temporary(size) for size in sizes]
    yield from (*held, *held)


def _through_onednn(operands: tuple[int, ...], made: int, copies: int, output: Output) -> Iterator[ScratchStep]:
    """oneDNN works on reordered `operands` and writes `made` bytes, which reach the output through more `copies`."""
    own = Temporary(made)
    yield own if made else output
    yield from _briefly(*operands)
    if made:
        yield output
        yield from _briefly(copies)
        yield own


def _pass(problem: Problem, towards_result: bool, output: Output, adds_bias: bool = False) -> Iterator[ScratchStep]:
    """The forward kernel, or the one for the gradient of the input."""
    kernel = forward_kernel(problem) if towards_result else data_kernel(problem)
    source, result = problem.source_bytes(kernel.source_block), problem.result_bytes(kernel.result_block)
    read, made = (source, result) if towards_result else (result, source)
    # The ordinary backward kernels know no bias, so it is added to a copy of the result (ref_deconvolution.cpp).
    even = not any(size % step for size, step in zip(problem.source, problem.stride, strict=True))
    fuses_bias = even and (kernel.channels_last or problem.channels_last)
    biased = made * 4 // problem.itemsize if adds_bias and not fuses_bias else 0
    if problem.channels_last:
        read = made = 0
    elif kernel.plain or (towards_result and kernel.plain_source):
        read = 0
    # A channels-last result is first copied as it is, and only then made contiguous.
    copies = made if kernel.channels_last else 0
    return _through_onednn((read, kernel.weight_bytes, kernel.scratch_bytes, biased), made, copies, output)


def _weights_pass(problem: Problem, output: Output) -> Iterator[ScratchStep]:
    kernel = weights_kernel(problem)
    reorders = not (problem.channels_last or kernel.plain)
    source = problem.source_bytes(kernel.source_block) if reorders and not kernel.plain_source else 0
    result = problem.result_bytes(kernel.result_block) if reorders else 0
    made = kernel.weight_bytes or problem.weight_bytes()
    copies = problem.weight_bytes() if problem.channels_last and math.prod(problem.window) > 1 else 0
    return _through_onednn((source, result, kernel.scratch_bytes), made, copies, output)


def _columns_bytes(problem: Problem, backend: str, backward: bool) -> int:
    """torch's own kernels unfold every window into a column: of the whole batch, or of one sample at a time."""
    if backend in ("Slow2d", "Slow3d", "NnpackSpatial") and problem.is_pointwise:
        return 0
    samples = (
        1
        if "Dilated" in backend or backend == "SlowTranspose3d" or (backward and "Transpose" in backend)
        else problem.batch
    )
    return samples * problem.columns_bytes() * (problem.groups if backend == "Slow3d" else 1)


@scratch("cpu", "convolution")
def convolution(call: OpCall) -> Iterator[ScratchStep]:
    if not call["input"].numel():
        return
    note_other_processors(call)
    problem, backend, layout = _problem(call, call.result), _backend(call), _format(call)
    yield from (contiguous(call[name], layout) for name in ("input", "weight"))
    if backend.startswith("Mkldnn"):
        yield from _pass(problem, not call["transposed"], Output(), call["transposed"] and call["bias"] is not None)
    elif problem.groups == 1 or backend == "Slow3d":
        yield Temporary(_columns_bytes(problem, backend, backward=False))
    else:  # Group by group, and then concatenated.
        yield Temporary(call.result.nbytes)
        yield from _briefly(call["input"].nbytes // problem.groups, _columns_bytes(problem, backend, backward=False))
        yield Output()


@scratch("cpu", "convolution_backward")
def convolution_backward(call: OpCall) -> Iterator[ScratchStep]:
    if not call["input"].numel():
        return
    gradient, (for_input, for_weight, for_bias) = call["grad_output"], call["output_mask"]
    problem, backend, layout = _problem(call, gradient), _backend(call), _format(call)
    yield from (contiguous(call[name], layout) for name in ("input", "weight"))
    if backend.startswith("Mkldnn"):
        yield contiguous(gradient, layout)
        if for_input:
            yield from _pass(problem, call["transposed"], Output(0))
        if for_weight or for_bias:
            yield from _weights_pass(problem, Output(int(for_input)))
        return
    columns = _columns_bytes(problem, backend, backward=True)
    if problem.groups == 1 or backend == "Slow3d":
        yield contiguous(gradient, layout)
        if for_input and backend == "Slow3d":
            yield from _briefly(problem.batch * problem.groups * problem.columns_bytes())
        yield from _briefly(columns if for_weight else 0)
        yield from _briefly(2 * gradient.nbytes if for_bias and problem.itemsize == 2 else 0)  # Summed in fp32.
    else:
        made = [tensor for tensor in call.result if tensor is not None]
        yield Temporary(sum(tensor.nbytes for tensor in made))
        yield from _briefly((call["input"].nbytes + gradient.nbytes) // problem.groups, columns)
        yield from map(Output, range(len(made)))
