"""Memory that torch's own CUDA kernels take besides their outputs. Paths are under aten/src/ATen/native/."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import call_aten, real_kernels
from lightning_memsize.rehearsal.kernels.layouts import contiguous
from lightning_memsize.rehearsal.kernels.registry import (
    OpCall,
    Output,
    ScratchStep,
    Temporary,
    outputs,
    scratch,
    spelled,
)

_LARGE_CTC_PROBLEM = 450


def accumulator_bytes(dtype: torch.dtype) -> int:
    """Kernels add 16-bit numbers up in 32 bits."""
    return max(dtype.itemsize, 4)


@scratch("cuda", "_softmax_backward_data")
def softmax_backward(call: OpCall) -> Iterator[ScratchStep]:
    """It first forms `grad * output`, which has the layout of a gradient that is not expanded (cuda/SoftMax.cu)."""
    product = call["grad_output"] * call["output"]
    yield Temporary(product.nbytes)
    yield contiguous(product)


@scratch("cuda", "native_layer_norm", "native_layer_norm_backward")
def layer_norm(call: OpCall) -> Iterator[ScratchStep]:
    """cuda/layer_norm_kernel.cu."""
    yield contiguous(call["input"])
    yield Output(0)
    if "grad_out" in call.arguments:
        yield contiguous(call["grad_out"])


@outputs("cuda", "native_group_norm")
def group_norm(call: OpCall) -> tuple[torch.Tensor, ...]:
    """The result is contiguous whatever the input is (group_norm.cpp)."""
    tensor = call["input"]
    return tensor.new_empty(tensor.shape), *(tensor.new_empty((call["N"], call["group"])) for _ in ("mean", "rstd"))


@spelled("cuda", "cumsum", "cumprod", "_logcumsumexp")
def scan(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """The input is cast to the result's dtype (ReduceOps.cpp), and then made dense (cuda/ScanKernels.cpp)."""
    result = proceed()
    _held = call["self"].to(result.dtype).contiguous()
    return result


@spelled("cuda", "roll")
def roll(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """One dimension at a time, each into a new tensor (TensorTransformations.h)."""
    tensor, shifts, dims = call["self"], call["shifts"], call["dims"]
    if len(dims) > 1:
        return tensor.roll(shifts[0], dims[0]).roll(shifts[1:], dims[1:])
    dense = tensor.contiguous()
    return torch.empty_like(dense)


@spelled("cuda", "col2im", "im2col")
def fold(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """The result starts at the size of the input, and keeps that storage if larger (cuda/Col2Im.cu, Im2Col.cu)."""
    with real_kernels():
        shape = call_aten(call.name, **call.arguments).shape
    result = call["self"].new_empty(call["self"].shape)
    _held = call["self"].contiguous()
    return result.resize_(shape)


@spelled("cuda", "_cdist_backward")
def distances_backward(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """Every pair of rows gets a gradient of its own, and those are added up (cuda/DistanceKernel.cu)."""
    gradient = next(iter(call.arguments.values()))  # Its name differs between releases.
    _held = [each.contiguous() for each in (call["x1"], call["x2"], call["cdist"], gradient)]
    result, (*batch, rows, others) = proceed(), call["cdist"].shape
    pairs = result.new_empty((math.prod(batch), others, rows, result.size(-1)))
    torch.sum(pairs, 1, out=result.view(pairs.size(0), rows, result.size(-1)))
    return result


@spelled("cuda", "_pdist_backward")
def pairwise_distances_backward(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """Likewise."""
    result = proceed()
    return torch.sum(result.new_empty((max(len(result) - 1, 0), *result.shape)), 0, out=result)


@spelled("cuda", "_ctc_loss_backward", "_ctc_loss_backward.Tensor")
def ctc_backward(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """It makes the betas, and for a large problem adds up the paths through blanks with ops (cuda/LossCTC.cu)."""
    (steps, batch, labels), alpha = call["log_probs"].shape, call["log_alpha"]
    beta = torch.empty_like(alpha)
    result = call["log_probs"].new_empty(call["log_probs"].shape)
    if 2 * steps + 24 * batch // 10 + 2 * labels // 10 > _LARGE_CTC_PROBLEM:
        (alpha[..., ::2] + beta[..., ::2]).logsumexp(2)
    return result


@outputs("cuda", "log_sigmoid_forward")
def log_sigmoid(call: OpCall) -> tuple[torch.Tensor, torch.Tensor]:
    """Only the CPU kernel fills the buffer that it returns (cuda/Activation.cpp)."""
    return torch.empty_like(call["self"]), call["self"].new_empty(0)


@scratch("cuda", "native_dropout")
def dropout(call: OpCall) -> Iterator[ScratchStep]:
    """The mask is allocated before the output (cuda/Dropout.cu), which decides where each lands."""
    yield from (Output(1), Output(0))
