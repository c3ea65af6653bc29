"""Data that is too large to copy whole, handed out sample by sample as copies that may be changed in place."""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from lightning_memsize.batches import map_arrays
from lightning_memsize.units import MIB

# A larger piece is a part of the dataset, such as a split, and not a sample.
_LARGEST_SAMPLE_BYTES = 64 * MIB


def copy_of_array(value: Any, largest_bytes: float = _LARGEST_SAMPLE_BYTES) -> Any:
    """A copy of a plain array or CPU tensor up to this size. Anything else is returned as it is."""
    if isinstance(value, np.ndarray) and value.nbytes <= largest_bytes:
        return np.array(value) if isinstance(value, _Array) else value.copy()
    is_plain = type(value) is torch.Tensor and value.layout is torch.strided and value.is_cpu and not value.is_nested
    return value.clone() if is_plain and value.nbytes <= largest_bytes else value


class _List(list[Any]):
    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        return item if isinstance(key, slice) else map_arrays(item, copy_of_array)


class _Dict(dict[Any, Any]):
    def __getitem__(self, key: Any) -> Any:
        return map_arrays(super().__getitem__(key), copy_of_array)


class _Array(np.ndarray):
    def __getitem__(self, key: Any) -> Any:
        return copy_of_array(super().__getitem__(key))


def copied_lazily(data: Any) -> Any:
    """An array, or a list or dict of samples, that hands out copies when it is indexed. Anything else as it is."""
    if type(data) is np.ndarray and data.ndim > 1:
        return data.view(_Array)
    if type(data) in (list, dict) and data:
        first = next(iter(data.values() if isinstance(data, dict) else data))
        if isinstance(first, list | tuple | dict | np.ndarray | torch.Tensor) or dataclasses.is_dataclass(first):
            return _Dict(data) if isinstance(data, dict) else _List(data)
    return data


class CopiesOnIndexing(TorchFunctionMode):
    """Indexing one of these tensors gives a copy in place of a view."""

    def __init__(self, ids: Container[int]) -> None:
        super().__init__()
        self._ids = ids

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return copy_of_array(result) if func is torch.Tensor.__getitem__ and id(args[0]) in self._ids else result
