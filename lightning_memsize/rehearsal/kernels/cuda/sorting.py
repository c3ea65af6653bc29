"""Sorting on a GPU, and the selections built on it. Paths are under aten/src/ATen/native/cuda/."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_memsize.gpus import threads_per_multiprocessor
from lightning_memsize.rehearsal.kernels.layouts import is_dense
from lightning_memsize.rehearsal.kernels.registry import OpCall, ScratchStep, Temporary, scratch, spelled

INDEX_BYTES = 8
_DIGITS = 256
# CUB's tiles hold a few thousand keys, by card and dtype. Its counters come to about 1% of the sort.
_KEYS_PER_TILE = 4096
# Sort.h and SortStable.cu.
_LONGEST_ROW_SORTED_IN_PLACE = 4096
_SHORTEST_ROW_SORTED_ALONE = 1_000_000
_FEWEST_ROWS_SORTED_APART = 128
# TensorTopK.cu: up to so many rows, the length from which several blocks share a row.
_LONG_ROWS = ((20, 20_000), (40, 10_000), (80, 8000), (199, 5000), (799, 3000), (4000, 800), (math.inf, 400))
_THREADS, _BLOCKS_PER_MULTIPROCESSOR = 256, 6


def radix_sort_bytes(count: int, item_bytes: int) -> int:
    """CUB's radix sort wants a second buffer of keys and values, and a counter for each digit in each tile."""
    return count * item_bytes + math.ceil(count / _KEYS_PER_TILE) * _DIGITS * 4


def sort_with_positions(indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For `spelled` rules: how kernels that add rows up bring equal indices together."""
    result = indices.new_empty(indices.numel()), indices.new_empty(indices.numel())
    _range = indices.new_empty(indices.numel())
    indices.new_empty(radix_sort_bytes(indices.numel(), 2 * indices.element_size()), dtype=torch.uint8)
    return result


@scratch("cuda", "sort", "sort.stable")
def sort(call: OpCall) -> Iterator[ScratchStep]:
    """Long rows go to CUB, in one of three ways (Sort.cpp, SortStable.cu)."""
    tensor, dim = call["self"], call["dim"]
    if not tensor.dim() or tensor.size(dim) <= _LONGEST_ROW_SORTED_IN_PLACE:
        return
    count, length, pair_bytes = tensor.numel(), tensor.size(dim), tensor.element_size() + INDEX_BYTES
    if tensor.stride(dim) != 1 or not is_dense(tensor):
        yield Temporary(tensor.nbytes)
    if call.result[0].stride(dim) != 1:
        yield from map(Temporary, (tensor.nbytes, count * INDEX_BYTES))
    if tensor.element_size() < 4 and call.gpu.capability < (9, 0):
        # Short keys take CUB's older sort there, with at most a counter for each thread of five full grids.
        yield Temporary(5 * call.gpu.multiprocessors * threads_per_multiprocessor(call.gpu) * 4)
    if count == length or length >= _SHORTEST_ROW_SORTED_ALONE:
        yield from map(Temporary, (length * INDEX_BYTES, radix_sort_bytes(length, pair_bytes)))
    elif count // length < _FEWEST_ROWS_SORTED_APART:
        # All rows as one, with each key's row and position, and then again by row.
        yield from map(Temporary, (count * INDEX_BYTES, count * INDEX_BYTES, tensor.nbytes))
        yield Temporary(radix_sort_bytes(count, pair_bytes))
    else:
        yield from map(Temporary, (count * INDEX_BYTES, count * pair_bytes))


@scratch("cuda", "topk")
def selection(call: OpCall) -> Iterator[ScratchStep]:
    """Where several blocks share a row, each counts the digits of its part (TensorTopK.cu, mbtopk)."""
    tensor = call["self"]
    yield Temporary(0 if tensor.is_contiguous() else tensor.nbytes)
    if not (tensor.dim() and tensor.numel() and call["k"]):
        return
    length = tensor.size(call["dim"])
    rows = tensor.numel() // length
    if length >= next(shortest for most, shortest in _LONG_ROWS if rows <= most):
        threads = call.gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR * _THREADS
        items_per_thread = min(max(math.ceil(tensor.numel() / threads), 4), 64)
        blocks = rows * math.ceil(length / (items_per_thread * _THREADS))
        yield from map(Temporary, (2 * rows * tensor.element_size(), 2 * rows * 4))
        yield from map(Temporary, (blocks * _DIGITS * 2, rows * _DIGITS * 4, blocks * 4, blocks * 4))


@spelled("cuda", "topk")
def largest(call: OpCall, proceed: Callable[[], Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """A long result is sorted into copies (TensorTopK.cpp)."""
    values, indices = proceed()
    if call["sorted"] and call["k"] > _LONGEST_ROW_SORTED_IN_PLACE:
        _sorted, order = values.sort(call["dim"])
        indices.gather(call["dim"], order)
    return values, indices


@spelled("cuda", "median", "nanmedian")
def median(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """That of a whole tensor sorts it (Sorting.cpp)."""
    _sorted = call["self"].flatten().sort().values
    return proceed()
