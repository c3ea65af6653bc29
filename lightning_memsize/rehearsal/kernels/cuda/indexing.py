"""Embeddings, and writing through indices and masks, on a GPU. Paths are under aten/src/ATen/native/."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_memsize.rehearsal.kernels.cuda.scratch import accumulator_bytes
from lightning_memsize.rehearsal.kernels.cuda.sorting import INDEX_BYTES, sort_with_positions
from lightning_memsize.rehearsal.kernels.layouts import contiguous
from lightning_memsize.rehearsal.kernels.registry import OpCall, ScratchStep, Temporary, scratch, spelled
from lightning_memsize.units import round_up

# cuda/Embedding.cu and cuda/EmbeddingBackwardKernel.cu.
_MOST_UNSORTED_INDICES = 3072
_ROWS_PER_PARTIAL_SUM = 10
_THREADS_PER_BLOCK, _WARP, _BUSY_BLOCKS = 1024, 32, 4
_MAX_MODE = 2
_MASKS = (torch.bool, torch.uint8)


def _adds_atomically(call: OpCall, runs: int, pieces: int, width: int) -> bool:
    """From torch 2.11, where too few rows would leave the card idle (pytorch/pytorch#172454)."""
    gpu, threads = call.target.gpu, round_up(width, _WARP)
    if gpu is None or call.target.torch_version < (2, 11) or torch.are_deterministic_algorithms_enabled():
        return False
    blocks = math.ceil(runs * threads / max(min(threads, _THREADS_PER_BLOCK), 1))
    return blocks < gpu.multiprocessors * _BUSY_BLOCKS and pieces > blocks * _BUSY_BLOCKS


def _add_up_rows(call: OpCall, gradient: torch.Tensor, proceed: Callable[[], Any], *, bags: bool) -> torch.Tensor:
    """The indices are sorted, and each run of equal ones is added up in pieces."""
    indices = call["indices"].contiguous()
    _sorted, count = sort_with_positions(indices), indices.numel()
    _frequencies = indices.new_empty(count if call["scale_grad_by_freq"] else 0)
    result, runs = proceed(), min(count, call["num_weights"])
    pieces = count // _ROWS_PER_PARTIAL_SUM + runs
    _offsets = [indices.new_empty(length) for length in (count, runs, runs, pieces)]
    rows, width, itemsize = pieces, gradient.size(-1), accumulator_bytes(gradient.dtype)
    if not bags and _adds_atomically(call, runs, pieces, width):
        _offsets.append(indices.new_empty(pieces))
        rows = call["num_weights"] if itemsize > gradient.itemsize else 0
    gradient.new_empty(rows * width * itemsize, dtype=torch.uint8)
    return result


@spelled("cuda", "embedding_dense_backward")
def embedding_backward(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    gradient = call["grad_output"].contiguous()
    if call["indices"].numel() <= _MOST_UNSORTED_INDICES and not call["scale_grad_by_freq"]:
        return proceed()
    return _add_up_rows(call, gradient, proceed, bags=False)


@spelled("cuda", "_embedding_bag_backward")
def embedding_bag_backward(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """Sums and means are sorted however few they are (cuda/EmbeddingBag.cu)."""
    gradient = call["grad"].contiguous()
    return proceed() if call["mode"] == _MAX_MODE else _add_up_rows(call, gradient, proceed, bags=True)


def _selected(tensor: torch.Tensor, mask: torch.Tensor, values: torch.Tensor, dim: int) -> int:
    """How many elements of a mask at `dim` are set: as many as there are values for, or else perhaps all."""
    place = tensor.dim() - dim - mask.dim() + 1
    return min(values.size(-place), mask.numel()) if values.dim() >= place and values.size(-place) > 1 else mask.numel()


@spelled("cuda", "_index_put_impl_")
def index_put(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """To accumulate, as the gradient of indexing does, it sorts one linear index (cuda/Indexing.cu)."""
    tensor, values = call["self"], call["values"]
    given = [index for index in call["indices"] if index is not None]
    if not call["accumulate"] and values.numel() == 1 and len(given) == 1 and given[0].dtype in _MASKS:
        return tensor  # It is a masked fill (TensorAdvancedIndexing.cpp).
    positions: list[torch.Tensor | None] = []
    for index in call["indices"]:
        if index is not None and index.dtype in _MASKS:
            count = _selected(tensor, index, values, len(positions)) if len(given) == 1 else 1
            positions += index.new_empty((index.dim(), count), dtype=torch.int64).unbind()
        else:
            positions.append(index)
    if not (call["accumulate"] or torch.are_deterministic_algorithms_enabled()):
        return tensor
    _dense = tensor.contiguous()
    count = math.prod(torch.broadcast_shapes(*(index.shape for index in positions if index is not None)))
    linear = tensor.new_empty(count, dtype=torch.int64)
    indexed = [dim for dim, index in enumerate(positions) if index is not None]
    total = count * math.prod(size for dim, size in enumerate(tensor.shape) if dim not in indexed)
    _values = values.contiguous() if values.numel() == total else values.new_empty(total)
    sort_with_positions(linear)
    return tensor


@scratch("cuda", "masked_scatter_")
def masked_scatter(call: OpCall) -> Iterator[ScratchStep]:
    """A running count of the mask says which value goes where (cuda/IndexKernel.cpp)."""
    yield contiguous(call["mask"].expand(call["self"].shape))
    yield Temporary(call["self"].numel() * INDEX_BYTES)
    yield contiguous(call["source"])


@spelled("cuda", "scatter_reduce.two", "scatter_reduce_.two", "index_reduce", "index_reduce_")
def scattered_mean(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """A mean counts what each element received (TensorAdvancedIndexing.cpp, cuda/Indexing.cu)."""
    result = proceed()
    if call["reduce"] == "mean":
        _ones = torch.ones_like(call["src" if "src" in call.arguments else "source"])
        torch.ones_like(result).eq(0)
    return result
