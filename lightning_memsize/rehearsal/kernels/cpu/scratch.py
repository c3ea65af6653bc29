"""Memory that torch's own CPU kernels take besides their outputs. Paths are under aten/src/ATen/native/."""

import functools
from collections.abc import Iterator
from itertools import pairwise

import torch

from lightning_memsize.rehearsal.kernels.layouts import CHANNELS_LAST, contiguous, suggested_format
from lightning_memsize.rehearsal.kernels.registry import POINTWISE, OpCall, Output, ScratchStep, Temporary, scratch

_HALVES = (torch.float16, torch.bfloat16)
# Arguments of pointwise ops that choose between elements, and so are not promoted.
_SELECTORS = ("condition", "mask")
# cpu/UpSampleKernel.cpp, _use_vectorized_kernel_cond_2d.
_SMALL_IMAGE_SIDES = 128


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> Temporary:
    return Temporary(0 if tensor.dtype is dtype else tensor.numel() * dtype.itemsize)


@scratch("cpu", POINTWISE)
def promotion(call: OpCall) -> Iterator[ScratchStep]:
    """A CPU kernel cannot cast as it reads, so operands are copied to their common dtype (../TensorIterator.cpp)."""
    result = call.result
    operands = [
        value
        for name, value in call.arguments.items()
        if isinstance(value, torch.Tensor) and value.dim() and name not in (*_SELECTORS, "out")
    ]
    if not operands or not isinstance(result, torch.Tensor):
        return
    common = functools.reduce(torch.promote_types, (each.dtype for each in operands), result.dtype)
    if isinstance(call.arguments.get("other"), float) and not (common.is_floating_point or common.is_complex):
        common = torch.get_default_dtype()  # Integers compared with a fraction.
    if result.dtype is not torch.bool and not common.is_complex:
        yield _cast(result, common)
    yield from (_cast(each, common) for each in operands)
    if not any(result is value for value in call.arguments.values()):
        yield Output()


@scratch("cpu", "cat")
def concatenation(call: OpCall) -> Iterator[ScratchStep]:
    """A part of another dtype is copied through TensorIterator, one at a time (TensorShape.cpp)."""
    yield Temporary(max((each.nbytes for each in call["tensors"] if each.dtype is not call.result.dtype), default=0))


def _reduces_separate_runs(tensor: torch.Tensor, dims: list[int] | None) -> bool:
    """Whether the reduced dimensions cannot be walked as one (ReduceOps.cpp, should_use_acc_buffer)."""
    runs = sorted((tensor.stride(dim), tensor.size(dim)) for dim in dims or range(tensor.dim()) if tensor.size(dim) > 1)
    return any(stride * size != after for (stride, size), (after, _) in pairwise(runs))


@scratch("cpu", "sum", "sum.dim_IntList", "mean", "mean.dim", "cumsum", "cumprod", "prod", "prod.dim_int")
def reduction(call: OpCall) -> Iterator[ScratchStep]:
    """The whole input is cast first: to the result's dtype, or to fp32 where 16 bits would lose too much."""
    tensor, dtype = call["self"], call.result.dtype
    if dtype in _HALVES and tensor.dim():
        summed = call.name.startswith("sum") and _reduces_separate_runs(tensor, call.arguments.get("dim"))
        if summed or call.name.startswith("mean"):
            dtype = torch.float32
            yield _cast(call.result, dtype)
    yield _cast(tensor, dtype)


@scratch(
    "cpu",
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
    *("native_layer_norm", "native_layer_norm_backward", "embedding_dense_backward"),
    *("nll_loss_forward", "nll_loss2d_forward"),
)
def contiguous_operands(call: OpCall) -> Iterator[ScratchStep]:
    """These kernels walk plain arrays."""
    yield from (contiguous(value) for value in call.arguments.values() if isinstance(value, torch.Tensor))


@scratch("cpu", "gelu_backward")
def gelu_backward(call: OpCall) -> Iterator[ScratchStep]:
    """Given operands of two layouts, oneDNN reorders one and computes into a buffer of its own (Activation.cpp)."""
    gradient, tensor = call["grad_output"], call["self"]
    if call["approximate"] == "none" and tensor.dtype is not torch.float64 and tensor.is_contiguous():
        yield from (contiguous(gradient) for _ in ("reordered", "result"))


@scratch(
    "cpu",
    *(
        f"{name}{dims}d{suffix}"
        for name in ("avg_pool", "_adaptive_avg_pool")
        for dims in "23"
        for suffix in ("", "_backward")
    ),
    *(f"max_pool{dims}d_with_indices{suffix}" for dims in "23" for suffix in ("", "_backward")),
    *(f"adaptive_max_pool{dims}d{suffix}" for dims in "23" for suffix in ("", "_backward")),
)
def pooling(call: OpCall) -> Iterator[ScratchStep]:
    """Forward copies a strided input, backward a strided gradient (cpu/MaxPoolKernel.cpp, cpu/AvgPoolKernel.cpp)."""
    read = call.arguments.get("grad_output", call["self"])
    yield contiguous(read, suggested_format(read))


@scratch("cpu", "native_batch_norm_backward")
def batch_norm_backward(call: OpCall) -> Iterator[ScratchStep]:
    """The fast path allocates the input's gradient a second time, and drops the first (Normalization.cpp)."""
    tensor, gradient = call["input"], call["grad_out"]
    layout = suggested_format(tensor)
    if call["output_mask"][0] and suggested_format(gradient) == layout:
        alike = all(each.is_contiguous(memory_format=layout) for each in (tensor, gradient))
        yield Temporary(tensor.nbytes if alike else 0)


@scratch("cpu", "upsample_nearest2d", "_upsample_nearest_exact2d", "upsample_bilinear2d")
def upsampling(call: OpCall) -> Iterator[ScratchStep]:
    """Small images go through the channels-last kernel, there and back (cpu/UpSampleKernel.cpp)."""
    tensor, layout = call["self"], CHANNELS_LAST[4]
    colour = "bilinear" in call.name and tensor.size(1) == 3 and torch.get_num_threads() == 1
    if colour or sum(call["output_size"]) <= _SMALL_IMAGE_SIDES:
        yield from (contiguous(each, layout) for each in (tensor, call.result))


@scratch(
    "cpu",
    *(f"upsample_nearest{dims}d_backward" for dims in "123"),
    *(f"upsample_{mode}_backward" for mode in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
)
def upsampling_backward(call: OpCall) -> Iterator[ScratchStep]:
    """cpu/UpSampleMoreKernel.cpp."""
    gradient = call["grad_output"]
    layout = CHANNELS_LAST.get(gradient.dim(), torch.contiguous_format)
    if not gradient.is_contiguous(memory_format=layout):
        yield contiguous(gradient)
        yield contiguous(call.result)
