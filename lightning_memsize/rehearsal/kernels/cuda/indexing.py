"""Reading and writing through indices and masks on a GPU. Paths are under aten/src/ATen/native/."""

import math
from collections.abc import Iterator

import torch

from lightning_memsize.rehearsal.kernels.cuda.sorting import sort_with_positions
from lightning_memsize.rehearsal.kernels.dtypes import INT64_BYTES
from lightning_memsize.rehearsal.kernels.layouts import contiguous
from lightning_memsize.rehearsal.kernels.registry import OpCall, Proceed, ScratchStep, Temporary, decomposition, scratch

_MASK_DTYPES = (torch.bool, torch.uint8)


@decomposition("cuda", "index.Tensor")
def index(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """The indices are prepared before the result is allocated. Any mask has become positions by now."""
    _indices = _as_the_kernel_reads(call["indices"])
    return proceed()


def _as_the_kernel_reads(indices: list[torch.Tensor | None]) -> list[torch.Tensor]:
    """Return the indices broadcast, in 64 bits, and with equal strides (TensorAdvancedIndexingUtils.h, `make_info`).

    So two short indices that broadcast to a grid each become as large as that grid.
    """
    broadcast = torch.broadcast_tensors(*(index for index in indices if index is not None))
    widened = [index.long() for index in broadcast]
    if len({index.stride() for index in widened}) == 1:
        return widened
    return [index.contiguous() for index in widened]


@decomposition("cuda", "_index_put_impl_")
def index_put(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """To accumulate, as the gradient of indexing does, the kernel sorts one linear index (cuda/Indexing.cu).

    It does the same to be deterministic.
    """
    tensor = call["self"]
    values = call["values"]
    given_indices = [index for index in call["indices"] if index is not None]
    is_lone_mask = len(given_indices) == 1 and given_indices[0].dtype in _MASK_DTYPES
    if is_lone_mask and values.numel() == 1 and not call["accumulate"]:
        return tensor  # The op is then a masked fill (TensorAdvancedIndexing.cpp).

    indices = _masks_as_positions(call, is_lone_mask)
    if not (call["accumulate"] or torch.are_deterministic_algorithms_enabled()):
        _as_the_kernel_reads(indices)
        return tensor

    dense_tensor = tensor.contiguous()
    index_shapes = {dim: index.shape for dim, index in enumerate(indices) if index is not None}
    index_count = math.prod(torch.broadcast_shapes(*index_shapes.values()))
    linear_index = tensor.new_empty(index_count, dtype=torch.int64)
    slice_numel = math.prod(size for dim, size in enumerate(tensor.shape) if dim not in index_shapes)
    if values.numel() == index_count * slice_numel:
        _dense_values = values.contiguous()
    else:  # The values are broadcast.
        _dense_values = values.new_empty(index_count * slice_numel)
    are_adjacent = max(index_shapes) - min(index_shapes) < len(index_shapes)
    if not are_adjacent:
        other_dims = [dim for dim in range(tensor.dim()) if dim not in index_shapes]
        _with_indexed_dims_first = dense_tensor.permute(*index_shapes, *other_dims).contiguous()
    sort_with_positions(linear_index)
    return tensor


def _masks_as_positions(call: OpCall, is_lone_mask: bool) -> list[torch.Tensor | None]:
    """Return the call's indices with each mask replaced by the positions that it selects, as `nonzero` gives them.

    A meta tensor has no values, so a mask beside other indices is taken to select one element.
    """
    indices: list[torch.Tensor | None] = []
    for index in call["indices"]:
        if index is None or index.dtype not in _MASK_DTYPES:
            indices.append(index)
            continue
        selected = 1
        if is_lone_mask:
            selected = _selected_count(call["self"], index, call["values"], first_dim=len(indices))
        indices += index.new_empty((index.dim(), selected), dtype=torch.int64).unbind()
    return indices


def _selected_count(tensor: torch.Tensor, mask: torch.Tensor, values: torch.Tensor, first_dim: int) -> int:
    """Return how many elements of a mask are set: as many as there are values for, or else perhaps all.

    The mask covers the tensor's dimensions from `first_dim` on, and they become one dimension of the values.
    """
    trailing_dims = tensor.dim() - first_dim - mask.dim()
    if values.dim() > trailing_dims:
        value_count = values.size(-trailing_dims - 1)
        if value_count > 1:
            return min(value_count, mask.numel())
    return mask.numel()


@scratch("cuda", "masked_scatter_")
def masked_scatter(call: OpCall) -> Iterator[ScratchStep]:
    """A running count of the mask says which value goes where (cuda/IndexKernel.cpp)."""
    yield contiguous(call["mask"].expand(call["self"].shape))
    yield Temporary(call["self"].numel() * INT64_BYTES)
    yield contiguous(call["source"])


@decomposition("cuda", "scatter_reduce.two", "scatter_reduce_.two", "index_reduce", "index_reduce_")
def scattered_mean(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """A mean counts what each element received (TensorAdvancedIndexing.cpp, cuda/Indexing.cu)."""
    result = proceed()
    if call["reduce"] == "mean":
        source = call["src"] if "src" in call.arguments else call["source"]
        _ones = torch.ones_like(source)
        torch.ones_like(result).eq(0)  # The counts, and the mask of those that are zero.
    return result
