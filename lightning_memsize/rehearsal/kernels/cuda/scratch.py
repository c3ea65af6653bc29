"""Memory that torch's own CUDA kernels take besides their outputs. Paths are under aten/src/ATen/native/."""

import math
from collections.abc import Iterator

import torch

from lightning_memsize._compat.torch_dispatch import call_aten, real_kernels
from lightning_memsize.rehearsal.kernels.dtypes import accumulator_bytes
from lightning_memsize.rehearsal.kernels.layouts import contiguous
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

# cuda/LossCTC.cu: a problem is large if a weighted sum of its time steps, batch size and labels exceeds this.
_LARGE_CTC_PROBLEM = 450


@scratch("cuda", "_softmax_backward_data")
def softmax_backward(call: OpCall) -> Iterator[ScratchStep]:
    """The kernel first forms `grad * output`, and then makes that contiguous (cuda/SoftMax.cu).

    The product has the layout of the gradient, unless the gradient is expanded.
    """
    product = call["grad_output"] * call["output"]
    yield Temporary(product.nbytes)
    yield contiguous(product)


@scratch("cuda", "native_layer_norm")
def layer_norm(call: OpCall) -> Iterator[ScratchStep]:
    """The input is made contiguous before the result is allocated (cuda/layer_norm_kernel.cu)."""
    yield contiguous(call["input"])
    yield Output(0)


@scratch("cuda", "native_layer_norm_backward")
def layer_norm_backward(call: OpCall) -> Iterator[ScratchStep]:
    """The input is made contiguous first, and the incoming gradient last (cuda/layer_norm_kernel.cu)."""
    yield contiguous(call["input"])
    yield Output(0)
    yield contiguous(call["grad_out"])


@scratch("cuda", "renorm")
def renorm(call: OpCall) -> Iterator[ScratchStep]:
    """Each slice has a norm, and in half precision a factor of its own as well (Normalization.cpp)."""
    tensor = call["self"]
    slices = tensor.size(call["dim"])
    norm_itemsize = accumulator_bytes(tensor.dtype)
    yield Temporary(slices * norm_itemsize)
    if norm_itemsize != tensor.itemsize:
        yield Temporary(slices * tensor.itemsize)


@outputs("cuda", "native_group_norm")
def group_norm(call: OpCall) -> tuple[torch.Tensor, ...]:
    """The result is contiguous whatever the input is (group_norm.cpp)."""
    tensor = call["input"]
    result = tensor.new_empty(tensor.shape)
    mean = tensor.new_empty((call["N"], call["group"]))
    rstd = tensor.new_empty((call["N"], call["group"]))
    return result, mean, rstd


@decomposition("cuda", "cumsum", "cumprod", "logcumsumexp")
def scan(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """The input is cast to the result's dtype (ReduceOps.cpp), and then made dense (cuda/ScanKernels.cpp)."""
    result = proceed()
    _dense_input = call["self"].to(result.dtype).contiguous()
    return result


@decomposition("cuda", "roll")
def roll(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """The kernel rolls one dimension at a time, each into a new tensor (TensorTransformations.h)."""
    tensor = call["self"]
    shifts = call["shifts"]
    dims = call["dims"]
    if len(dims) > 1:
        return tensor.roll(shifts[0], dims[0]).roll(shifts[1:], dims[1:])
    return torch.empty_like(tensor.contiguous())


@decomposition("cuda", "col2im", "im2col")
def fold(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """The result starts at the size of the input, and keeps that storage if larger (cuda/Col2Im.cu, Im2Col.cu)."""
    with real_kernels():
        shape = call_aten(call.name, **call.arguments).shape
    result = call["self"].new_empty(call["self"].shape)
    _dense_input = call["self"].contiguous()
    return result.resize_(shape)


@decomposition("cuda", "_cdist_backward")
def distances_backward(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Every pair of rows gets a gradient of its own, and those are added up (cuda/DistanceKernel.cu)."""
    gradient = next(iter(call.arguments.values()))  # The name of this first argument differs between releases.
    _dense_inputs = [tensor.contiguous() for tensor in (call["x1"], call["x2"], call["cdist"], gradient)]
    result = proceed()
    *batch_shape, x1_rows, x2_rows = call["cdist"].shape
    batch = math.prod(batch_shape)
    width = result.size(-1)
    pair_gradients = result.new_empty((batch, x2_rows, x1_rows, width))
    torch.sum(pair_gradients, 1, out=result.view(batch, x1_rows, width))
    return result


@decomposition("cuda", "_pdist_backward")
def pairwise_distances_backward(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Each row gets a gradient from every other row, and those are added up (cuda/DistanceKernel.cu)."""
    result = proceed()
    other_rows = max(len(result) - 1, 0)
    pair_gradients = result.new_empty((other_rows, *result.shape))
    return torch.sum(pair_gradients, 0, out=result)


@decomposition("cuda", "_ctc_loss_backward", "_ctc_loss_backward.Tensor")
def ctc_backward(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """The kernel makes the betas, and for a large problem sums the paths through blanks with ops (cuda/LossCTC.cu)."""
    log_probs = call["log_probs"]
    log_alpha = call["log_alpha"]
    log_beta = torch.empty_like(log_alpha)
    result = log_probs.new_empty(log_probs.shape)
    steps, batch, labels = log_probs.shape
    problem_size = 2 * steps + (24 * batch) // 10 + (2 * labels) // 10
    if problem_size > _LARGE_CTC_PROBLEM:
        (log_alpha[..., ::2] + log_beta[..., ::2]).logsumexp(2)
    return result


@outputs("cuda", "log_sigmoid_forward")
def log_sigmoid(call: OpCall) -> tuple[torch.Tensor, torch.Tensor]:
    """The op's second result is a buffer that only the CPU kernel fills (cuda/Activation.cpp)."""
    return torch.empty_like(call["self"]), call["self"].new_empty(0)


@scratch("cuda", "native_dropout")
def dropout(call: OpCall) -> Iterator[ScratchStep]:
    """The mask is allocated before the output (cuda/Dropout.cu), which decides where each lands."""
    yield Output(1)
    yield Output(0)
