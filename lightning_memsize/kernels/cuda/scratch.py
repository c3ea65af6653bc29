"""Memory that torch's own CUDA kernels take besides their outputs. Paths are under aten/src/ATen/native/."""

from collections.abc import Iterator

import torch

from lightning_memsize.kernels.layouts import contiguous
from lightning_memsize.kernels.registry import OpCall, Output, ScratchStep, Temporary, outputs, scratch

_INDEX_BYTES = 8
# cuda/Embedding.cu and cuda/EmbeddingBackwardKernel.cu.
_MOST_UNSORTED_INDICES = 3072
_ROWS_PER_PARTIAL_SUM = 10
# cuda/Sort.h, should_use_small_sort.
_LONGEST_ROW_SORTED_IN_PLACE = 4096


def accumulator_bytes(dtype: torch.dtype) -> int:
    """Kernels add 16-bit numbers up in 32 bits."""
    return max(dtype.itemsize, 4)


@scratch("cuda", "_softmax", "_log_softmax")
def softmax(call: OpCall) -> Iterator[ScratchStep]:
    """cuda/SoftMax.cu."""
    yield contiguous(call["self"])


@scratch("cuda", "_softmax_backward_data")
def softmax_backward(call: OpCall) -> Iterator[ScratchStep]:
    """It first forms `grad * output`, which has the layout of a gradient that is not expanded (cuda/SoftMax.cu)."""
    product = call["grad_output"] * call["output"]
    yield Temporary(product.nbytes)
    yield contiguous(product)


@scratch("cuda", "_log_softmax_backward_data")
def log_softmax_backward(call: OpCall) -> Iterator[ScratchStep]:
    yield contiguous(call["grad_output"])


@scratch("cuda", "native_layer_norm", "native_layer_norm_backward")
def layer_norm(call: OpCall) -> Iterator[ScratchStep]:
    """cuda/layer_norm_kernel.cu."""
    yield contiguous(call["input"])
    yield Output(0)
    if "grad_out" in call.arguments:
        yield contiguous(call["grad_out"])


@scratch("cuda", "embedding_dense_backward")
def embedding_backward(call: OpCall) -> Iterator[ScratchStep]:
    """Many indices are sorted first, and each run of equal ones is added up in pieces."""
    gradient, count = call["grad_output"], call["indices"].numel()
    yield contiguous(gradient)
    if count <= _MOST_UNSORTED_INDICES and not call["scale_grad_by_freq"]:
        yield Output()
        return
    runs = min(count, call["num_weights"])
    pieces = count // _ROWS_PER_PARTIAL_SUM + runs
    yield from (Temporary(count * _INDEX_BYTES) for _ in ("sorted", "original"))
    yield Output()
    yield from (Temporary(length * _INDEX_BYTES) for length in (count, runs, runs, pieces))
    yield Temporary(pieces * gradient.size(-1) * accumulator_bytes(gradient.dtype))


@scratch("cuda", "sort", "sort.stable")
def sort(call: OpCall) -> Iterator[ScratchStep]:
    """Long rows go to CUB's radix sort, which wants a second buffer of keys and of positions (cuda/Sort.cpp)."""
    tensor, dim = call["self"], call["dim"]
    if not tensor.dim() or tensor.size(dim) <= _LONGEST_ROW_SORTED_IN_PLACE:
        return
    positions_bytes = tensor.numel() * _INDEX_BYTES
    if tensor.stride(dim) != 1:
        yield from map(Temporary, (tensor.nbytes, tensor.nbytes, positions_bytes))
    yield Temporary(positions_bytes)
    yield Temporary(tensor.nbytes + positions_bytes)


@scratch("cuda", "cumsum", "cumprod")
def scan(call: OpCall) -> Iterator[ScratchStep]:
    """The input is cast to the result's dtype first (ReduceOps.cpp)."""
    yield contiguous(call["self"]) if call["self"].dtype is call.result.dtype else Temporary(call.result.nbytes)


@outputs("cuda", "log_sigmoid_forward")
def log_sigmoid(call: OpCall) -> tuple[torch.Tensor, torch.Tensor]:
    """Only the CPU kernel fills the buffer that it returns (cuda/Activation.cpp)."""
    return torch.empty_like(call["self"]), call["self"].new_empty(0)
