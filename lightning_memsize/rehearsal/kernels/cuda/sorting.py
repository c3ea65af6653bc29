"""Sorting on a GPU, and the selections built on it. Paths are under aten/src/ATen/native/cuda/.

A row here is one slice along the dimension that is sorted.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from lightning_memsize.gpus import threads_per_multiprocessor
from lightning_memsize.rehearsal.kernels.dtypes import INT32_BYTES, INT64_BYTES
from lightning_memsize.rehearsal.kernels.layouts import contiguous, is_dense
from lightning_memsize.rehearsal.kernels.registry import OpCall, Proceed, ScratchStep, Temporary, decomposition, scratch

_RADIX_DIGITS = 256
# CUB's tiles hold a few thousand keys, by GPU and dtype. Its counters come to about 1% of the sort.
_KEYS_PER_TILE = 4096
# Sort.h and SortStable.cu.
_LONGEST_ROW_SORTED_IN_PLACE = 4096
_SHORTEST_ROW_SORTED_ALONE = 1_000_000
_FEWEST_ROWS_FOR_SEGMENTED_SORT = 128
# TensorModeKernel.cpp.
_LONGEST_ROW_OF_FUSED_MODE = 2048
# TensorTopK.cu: pairs of a number of rows and, for up to so many, the length from which several blocks share a row.
_MULTIBLOCK_LENGTHS = ((20, 20_000), (40, 10_000), (80, 8000), (199, 5000), (799, 3000), (4000, 800), (math.inf, 400))
_TOPK_THREADS_PER_BLOCK = 256
_TOPK_BLOCKS_PER_MULTIPROCESSOR = 6
_TOPK_FEWEST_ITEMS_PER_THREAD = 4
_TOPK_MOST_ITEMS_PER_THREAD = 64


def _radix_sort_bytes(count: int, item_bytes: int) -> int:
    """CUB's radix sort wants a second buffer of keys and values, and a counter for each digit in each tile."""
    tiles = math.ceil(count / _KEYS_PER_TILE)
    return count * item_bytes + tiles * _RADIX_DIGITS * INT32_BYTES


def sort_with_positions(
    keys: torch.Tensor, position_dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Allocate as a sort of the keys does, and return tensors for the sorted keys and their original positions.

    Kernels that add rows up bring equal indices together in this way. The positions have the keys' dtype by default.
    The function is for use in decompositions.
    """
    count = keys.numel()
    sorted_keys = keys.new_empty(count)
    sorted_positions = keys.new_empty(count, dtype=position_dtype)
    _unsorted_positions = sorted_positions.new_empty(count)
    keys.new_empty(_radix_sort_bytes(count, keys.itemsize + sorted_positions.itemsize), dtype=torch.uint8)
    return sorted_keys, sorted_positions


@scratch("cuda", "sort", "sort.stable")
def sort(call: OpCall) -> Iterator[ScratchStep]:
    """Short rows are sorted in place. Long ones go to CUB, which needs each row contiguous (Sort.cpp)."""
    tensor = call["self"]
    dim = call["dim"]
    if tensor.dim() == 0 or tensor.size(dim) <= _LONGEST_ROW_SORTED_IN_PLACE:
        return
    if tensor.stride(dim) != 1 or not is_dense(tensor):
        yield Temporary(tensor.nbytes)
    if call.result[0].stride(dim) != 1:  # The values and the indices are sorted into buffers, and copied out.
        yield Temporary(tensor.nbytes)
        yield Temporary(tensor.numel() * INT64_BYTES)
    if tensor.element_size() < 4 and call.gpu.capability < (9, 0):
        # Short keys take CUB's older sort there, with at most a counter for each thread of five full grids.
        gpu_threads = call.gpu.multiprocessors * threads_per_multiprocessor(call.gpu)
        yield Temporary(5 * gpu_threads * INT32_BYTES)
    yield from _sort_long_rows(tensor, row_length=tensor.size(dim))


def _sort_long_rows(tensor: torch.Tensor, row_length: int) -> Iterator[Temporary]:
    """Yield the buffers of whichever of its three ways of sorting SortStable.cu picks."""
    count = tensor.numel()
    rows = count // row_length
    key_and_index_bytes = tensor.element_size() + INT64_BYTES
    if rows == 1 or row_length >= _SHORTEST_ROW_SORTED_ALONE:
        # One row at a time, with the positions in a row.
        yield Temporary(row_length * INT64_BYTES)
        yield Temporary(_radix_sort_bytes(row_length, key_and_index_bytes))
    elif rows < _FEWEST_ROWS_FOR_SEGMENTED_SORT:
        # All rows as one, with each key's row and position, and then again by row.
        yield Temporary(count * INT64_BYTES)
        yield Temporary(count * INT64_BYTES)
        yield Temporary(tensor.nbytes)
        yield Temporary(_radix_sort_bytes(count, key_and_index_bytes))
    else:
        # CUB's segmented sort, with each key's position and a second buffer of both.
        yield Temporary(count * INT64_BYTES)
        yield Temporary(count * key_and_index_bytes)


@scratch("cuda", "randperm", "randperm.generator")
def random_permutation(call: OpCall) -> Iterator[ScratchStep]:
    """The numbers are sorted by random keys (Randperm.cu). Those have 64 bits wherever the size matters."""
    count = call["n"]
    yield Temporary(call.result.nbytes)
    yield Temporary(count * INT64_BYTES)
    yield Temporary(count * INT64_BYTES)
    yield Temporary(_radix_sort_bytes(count, INT64_BYTES + call.result.element_size()))


@scratch("cuda", "topk")
def topk_selection(call: OpCall) -> Iterator[ScratchStep]:
    """Where several blocks share a row, each counts the digits of its part (TensorTopK.cu, mbtopk)."""
    tensor = call["self"]
    yield contiguous(tensor)
    if tensor.dim() == 0 or tensor.numel() == 0 or call["k"] == 0:
        return
    row_length = tensor.size(call["dim"])
    rows = tensor.numel() // row_length
    multiblock_length = next(length for most_rows, length in _MULTIBLOCK_LENGTHS if rows <= most_rows)
    if row_length < multiblock_length:
        return

    gpu_threads = call.gpu.multiprocessors * _TOPK_BLOCKS_PER_MULTIPROCESSOR * _TOPK_THREADS_PER_BLOCK
    items_per_thread = max(math.ceil(tensor.numel() / gpu_threads), _TOPK_FEWEST_ITEMS_PER_THREAD)
    items_per_thread = min(items_per_thread, _TOPK_MOST_ITEMS_PER_THREAD)
    blocks = rows * math.ceil(row_length / (items_per_thread * _TOPK_THREADS_PER_BLOCK))
    # The state of the search: two values and two counts for each row.
    yield Temporary(2 * rows * tensor.element_size())
    yield Temporary(2 * rows * INT32_BYTES)
    # A count of each digit: in 16 bits for each block, and in 32 for each row.
    yield Temporary(blocks * _RADIX_DIGITS * 2)
    yield Temporary(rows * _RADIX_DIGITS * INT32_BYTES)
    # Two more counts for each block.
    yield Temporary(blocks * INT32_BYTES)
    yield Temporary(blocks * INT32_BYTES)


@decomposition("cuda", "topk")
def topk(call: OpCall, proceed: Proceed) -> tuple[torch.Tensor, torch.Tensor]:
    """A long result is sorted into copies (TensorTopK.cpp)."""
    values, indices = proceed()
    if call["sorted"] and call["k"] > _LONGEST_ROW_SORTED_IN_PLACE:
        _sorted_values, order = values.sort(call["dim"])
        indices.gather(call["dim"], order)
    return values, indices


@scratch("cuda", "mode")
def mode(call: OpCall) -> Iterator[ScratchStep]:
    """Each row must be contiguous. Long rows are sorted in a copy, one at a time (TensorModeKernel.cpp)."""
    tensor = call["self"]
    row_length = tensor.size(call["dim"]) if tensor.dim() else 1
    if row_length <= 1:
        return
    if row_length <= _LONGEST_ROW_OF_FUSED_MODE:
        yield contiguous(tensor.transpose(call["dim"], -1))
        return
    yield Temporary(tensor.nbytes)
    yield Temporary(row_length * INT64_BYTES)
    yield Temporary(_radix_sort_bytes(row_length, tensor.element_size() + INT64_BYTES))


@decomposition("cuda", "median", "nanmedian")
def median(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """The median of a whole tensor is found by sorting the tensor (Sorting.cpp)."""
    _sorted_values = call["self"].flatten().sort().values
    return proceed()


def allocate_as_unique(name: str, arguments: dict[str, Any]) -> None:
    """Make and free the tensors of one of the `unique` ops, all of which are as long as its input (UniqueCub.cu).

    The shapes of these ops' results depend on values, so they have no rules, and `tracing.dynamic` calls this function.
    """
    tensor = arguments["self"]
    if arguments.get("dim") is not None:  # Unique.cu sorts the positions of the slices, and then selects from them.
        _dense_slices = tensor.movedim(arguments["dim"], 0).contiguous()
        _positions = tensor.new_empty(tensor.size(arguments["dim"]), dtype=torch.int64)
        tensor.new_empty(tensor.shape)
        return

    _dense_input = tensor.contiguous()
    is_sorted_first = name != "unique_consecutive"
    if is_sorted_first and tensor.dtype == torch.bool:  # The true elements are only counted.
        return

    count = tensor.numel()
    buffers: list[torch.Tensor] = []
    if is_sorted_first and arguments["return_inverse"]:
        buffers += sort_with_positions(tensor, torch.int64)
    elif is_sorted_first:
        buffers.append(tensor.new_empty(count))
        tensor.new_empty(_radix_sort_bytes(count, tensor.itemsize), dtype=torch.uint8)

    if arguments["return_inverse"]:
        buffers.append(tensor.new_empty(count, dtype=torch.int64))
        tensor.new_empty(count, dtype=torch.int64 if is_sorted_first else torch.int32)
    buffers.append(tensor.new_empty(count))
    if arguments.get("return_counts"):
        tensor.new_empty(count, dtype=torch.int64)
