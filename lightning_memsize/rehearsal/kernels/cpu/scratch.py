"""Memory that torch's own CPU kernels take besides their outputs. Paths are under aten/src/ATen/native/."""

from collections.abc import Iterator
from itertools import pairwise

import torch

from lightning_memsize.rehearsal.kernels.dtypes import HALF_DTYPES
from lightning_memsize.rehearsal.kernels.layouts import CHANNELS_LAST, contiguous, suggested_format
from lightning_memsize.rehearsal.kernels.registry import (
    POINTWISE,
    OpCall,
    Output,
    ScratchStep,
    Temporary,
    outputs,
    scratch,
)

# Arguments of pointwise ops that are not promoted: those that choose between elements, and the result.
_UNPROMOTED_ARGUMENTS = ("condition", "mask", "out")
# The most that height and width add up to in a small image (cpu/UpSampleKernel.cpp, _use_vectorized_kernel_cond_2d).
_SMALL_IMAGE_SIDES = 128


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> Temporary:
    """Return the copy that `tensor.to(dtype)` makes, which is empty if none is needed."""
    if tensor.dtype is dtype:
        return Temporary(0)
    return Temporary(tensor.numel() * dtype.itemsize)


@scratch("cpu", POINTWISE)
def promotion(call: OpCall) -> Iterator[ScratchStep]:
    """A CPU kernel cannot cast as it reads, so operands are copied to their common dtype (../TensorIterator.cpp)."""
    result = call.result
    operands = []
    for name, value in call.arguments.items():
        if isinstance(value, torch.Tensor) and value.dim() > 0 and name not in _UNPROMOTED_ARGUMENTS:
            operands.append(value)
    if not operands or not isinstance(result, torch.Tensor):
        return

    common_dtype = result.dtype
    for operand in operands:
        common_dtype = torch.promote_types(common_dtype, operand.dtype)
    is_integral = not (common_dtype.is_floating_point or common_dtype.is_complex)
    if is_integral and isinstance(call.arguments.get("other"), float):
        common_dtype = torch.get_default_dtype()  # Integers are compared with a fraction.

    if result.dtype is not torch.bool and not common_dtype.is_complex:
        yield _cast(result, common_dtype)
    for operand in operands:
        yield _cast(operand, common_dtype)
    writes_into_argument = any(result is value for value in call.arguments.values())
    if not writes_into_argument:
        yield Output()


@scratch("cpu", "cat")
def concatenation(call: OpCall) -> Iterator[ScratchStep]:
    """Parts of another dtype are copied through TensorIterator, one at a time (TensorShape.cpp)."""
    copied_sizes = [part.nbytes for part in call["tensors"] if part.dtype is not call.result.dtype]
    if copied_sizes:
        yield Temporary(max(copied_sizes))


@scratch("cpu", "sum", "sum.dim_IntList", "mean", "mean.dim", "cumsum", "cumprod", "prod", "prod.dim_int")
def reduction(call: OpCall) -> Iterator[ScratchStep]:
    """The whole input is cast first: to the result's dtype, or to fp32 where 16 bits would lose too much."""
    if _reduces_in_fp32(call):
        yield _cast(call.result, torch.float32)
        yield _cast(call["self"], torch.float32)
    else:
        yield _cast(call["self"], call.result.dtype)


def _reduces_in_fp32(call: OpCall) -> bool:
    """Return whether a 16-bit result is computed in fp32, as every mean and some sums are."""
    tensor = call["self"]
    if call.result.dtype not in HALF_DTYPES or tensor.dim() == 0:
        return False
    if call.name.startswith("sum"):
        reduced_dims = call.arguments.get("dim") or range(tensor.dim())
        return not _can_merge(tensor, list(reduced_dims))
    return call.name.startswith("mean")


def _can_merge(tensor: torch.Tensor, dims: list[int]) -> bool:
    """Return whether these dimensions can be walked as one (ReduceOps.cpp, should_use_acc_buffer)."""
    strides_and_sizes = sorted((tensor.stride(dim), tensor.size(dim)) for dim in dims if tensor.size(dim) > 1)
    return all(stride * size == next_stride for (stride, size), (next_stride, _) in pairwise(strides_and_sizes))


@scratch(
    "cpu",
    "_softmax",
    "_softmax_backward_data",
    "_log_softmax",
    "_log_softmax_backward_data",
    "native_layer_norm",
    "native_layer_norm_backward",
    "embedding_dense_backward",
    "nll_loss_forward",
    "nll_loss2d_forward",
)
def contiguous_operands(call: OpCall) -> Iterator[ScratchStep]:
    """These kernels walk plain arrays, so they copy every tensor that is not contiguous."""
    for value in call.arguments.values():
        if isinstance(value, torch.Tensor):
            yield contiguous(value)


@scratch("cpu", "gelu_backward")
def gelu_backward(call: OpCall) -> Iterator[ScratchStep]:
    """Given operands of two layouts, oneDNN reorders one and computes into a buffer of its own (Activation.cpp)."""
    tensor = call["self"]
    gradient = call["grad_output"]
    uses_onednn = call["approximate"] == "none" and tensor.dtype is not torch.float64 and tensor.is_contiguous()
    if uses_onednn and not gradient.is_contiguous():
        yield Temporary(gradient.nbytes)  # The reordered gradient.
        yield Temporary(gradient.nbytes)  # The buffer for the result.


@scratch("cpu", "avg_pool2d", "avg_pool2d_backward", "avg_pool3d", "avg_pool3d_backward")
@scratch("cpu", "max_pool2d_with_indices", "max_pool2d_with_indices_backward")
@scratch("cpu", "max_pool3d_with_indices", "max_pool3d_with_indices_backward")
@scratch("cpu", "_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward")
@scratch("cpu", "_adaptive_avg_pool3d", "_adaptive_avg_pool3d_backward")
@scratch("cpu", "adaptive_max_pool2d", "adaptive_max_pool2d_backward")
@scratch("cpu", "adaptive_max_pool3d", "adaptive_max_pool3d_backward")
def pooling(call: OpCall) -> Iterator[ScratchStep]:
    """Forward copies a strided input, backward a strided gradient (cpu/MaxPoolKernel.cpp, cpu/AvgPoolKernel.cpp)."""
    operand = call.arguments.get("grad_output", call["self"])
    yield contiguous(operand, suggested_format(operand))


@outputs("cpu", "native_batch_norm", "native_batch_norm_backward")
def batch_norm_results(call: OpCall) -> tuple[torch.Tensor | None, ...]:
    """A transposed input gives a dense result, where the meta kernel keeps its strides (Normalization.cpp)."""
    result, *statistics = getattr(torch.ops.aten, call.name)(**call.arguments)
    if result is not None:
        result = result.contiguous(memory_format=suggested_format(call["input"]))
    return result, *statistics


@scratch("cpu", "native_batch_norm_backward")
def batch_norm_backward(call: OpCall) -> Iterator[ScratchStep]:
    """The fast path allocates the input's gradient a second time, and drops the first (Normalization.cpp)."""
    tensor = call["input"]
    gradient = call["grad_out"]
    wants_input_gradient = call["output_mask"][0]
    memory_format = suggested_format(tensor)
    if not wants_input_gradient or suggested_format(gradient) != memory_format:
        return
    if tensor.is_contiguous(memory_format=memory_format) and gradient.is_contiguous(memory_format=memory_format):
        yield Temporary(tensor.nbytes)


@scratch("cpu", "upsample_nearest2d", "_upsample_nearest_exact2d", "upsample_bilinear2d")
def upsampling(call: OpCall) -> Iterator[ScratchStep]:
    """Some images are copied to channels last for the vectorized kernel, and back (cpu/UpSampleKernel.cpp)."""
    images = call["self"]
    is_small = sum(call["output_size"]) <= _SMALL_IMAGE_SIDES
    is_rgb_on_one_thread = images.size(1) == 3 and torch.get_num_threads() == 1
    if is_small or (call.name == "upsample_bilinear2d" and is_rgb_on_one_thread):
        yield contiguous(images, torch.channels_last)
        yield contiguous(call.result, torch.channels_last)


@scratch(
    "cpu",
    "upsample_nearest1d_backward",
    "upsample_nearest2d_backward",
    "upsample_nearest3d_backward",
    "upsample_linear1d_backward",
    "upsample_bilinear2d_backward",
    "upsample_bicubic2d_backward",
    "upsample_trilinear3d_backward",
)
def upsampling_backward(call: OpCall) -> Iterator[ScratchStep]:
    """Unless the gradient is in channels last, the kernel works on contiguous tensors (cpu/UpSampleMoreKernel.cpp)."""
    gradient = call["grad_output"]
    memory_format = CHANNELS_LAST.get(gradient.dim(), torch.contiguous_format)
    if not gradient.is_contiguous(memory_format=memory_format):
        yield contiguous(gradient)
        yield contiguous(call.result)
