"""Running the user's data code without advancing anything that their run will use."""

import dataclasses
import io
import math
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_memsize._compat.classes import is_a
from lightning_memsize.batches import map_arrays
from lightning_memsize.isolation.copying import GENERATORS, Copier, Withheld
from lightning_memsize.isolation.journal import Journal
from lightning_memsize.isolation.randomness import isolated_rng
from lightning_memsize.isolation.sandbox import no_warnings
from lightning_memsize.process.objects import Walker, contents_of
from lightning_memsize.units import MIB

T = TypeVar("T")

_GENERATORS = (*GENERATORS, torch.Generator)
_CONTAINERS = (list, tuple, dict, set, deque)
_CLOSED = (*_GENERATORS, torch.Tensor, io.IOBase, type, ModuleType)
_LIBRARIES = {"builtins", "torch", "lightning", "pytorch_lightning", "typing", "abc"}
_MOST_VISITS, _DEEPEST = 50_000, 50
# A longer list or dict holds samples, unless its first item is a dataset.
_MOST_SAMPLES_COPIED = 64
# Arrays up to this size are counters or orders more often than data, and cost nothing to copy.
_SMALL_BYTES = MIB
# A larger piece is a part of the dataset, such as a split, and not a sample.
_LARGEST_SAMPLE_BYTES = 64 * MIB


@contextmanager
def data_copy(original: T) -> Iterator[T]:
    """A copy of a loader or DataModule to run. What it must share with the original is put back afterwards."""
    with isolated_rng(), rewinding(original) as parts, no_warnings():
        clone = _DataCopier().copy(original)
        tensors = {id(part) for part in parts if isinstance(part, torch.Tensor)}
        with CopiesOnIndexing(tensors) if tensors else nullcontext():
            yield clone


@contextmanager
def rewinding(root: Any) -> Iterator[list[Any]]:
    """Put back the generators, files, globals and classes that data code can reach. Yields all that it reaches."""
    walker = Walker(partial(_leads_to, root), deepest=_DEEPEST, most_visits=_MOST_VISITS)
    parts = [part for part, _ in walker.walk(root)]
    with closing(Journal(enters_data=False)) as journal:
        journal.keep(
            *(part if isinstance(part, (*_GENERATORS, io.IOBase, FunctionType)) else type(part) for part in parts)
        )
        yield parts


class _DataCopier(Copier):
    """Also separates what data code changes in place: small arrays, a sampler's indices, and stored samples."""

    copies_lazily = False  # A sample is copied each time, and not kept.

    def duplicate(self, value: Any, depth: int) -> Any:
        duplicate = super().duplicate(value, depth)
        if duplicate is not value or isinstance(value, Dataset | DataLoader):
            return duplicate
        if isinstance(value, io.IOBase):
            return value if value.closed or value.writable() or _offset(value) is not None else Withheld()
        return Withheld() if isinstance(value, Iterator) else value

    def attribute(self, owner: Any, value: Any, depth: int) -> Any:
        duplicate = self.copy(value, depth)
        if duplicate is value:
            is_sampler = isinstance(owner, Sampler) or "Sampler" in type(owner).__name__
            if type(value) is np.ndarray or (type(value) is torch.Tensor and not value.requires_grad):
                duplicate = self.remember(value, copy_of_array(value, math.inf if is_sampler else _SMALL_BYTES))
        if not hasattr(type(owner), "__getitem__"):
            return duplicate
        if type(value) in (list, dict) and len(value) <= _MOST_SAMPLES_COPIED:
            for key in range(len(value)) if type(value) is list else list(duplicate):
                if isinstance(duplicate[key], torch.Tensor | np.ndarray | list | tuple | dict):
                    duplicate[key] = map_arrays(duplicate[key], partial(copy_of_array, largest_bytes=_SMALL_BYTES))
            return duplicate
        return copied_lazily(duplicate) if duplicate is value or type(value) in (list, dict) else duplicate


def _offset(file: io.IOBase) -> int | None:
    try:
        return file.tell() if file.seekable() else None
    except (OSError, ValueError):
        return None


def _leads_to(root: Any, value: Any) -> Sequence[Any]:
    """The walker's policy for data code: through functions too, but not into samples, models or the Trainer."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        return [*_closure(value), value.__defaults__, *_global_generators(value)]
    if isinstance(value, _CONTAINERS):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        is_state = len(value) <= _MOST_SAMPLES_COPIED or isinstance(first, Dataset | DataLoader)
        return contents_of(value) if is_state else ()
    is_model = isinstance(value, torch.nn.Module) and value is not root and next(value.parameters(), None) is not None
    if is_model or is_a(value, "Trainer") or isinstance(value, _CLOSED):
        return ()
    return [*contents_of(value), *_class_generators(type(value))]


def _closure(function: FunctionType) -> list[Any]:
    """The variables that it closes over, but for those not yet assigned."""
    return [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]


def _global_generators(function: FunctionType) -> list[Any]:
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    return [value for value in named if isinstance(value, _GENERATORS)]


def _class_generators(cls: type) -> Iterator[Any]:
    """Generators that a class holds, or that its methods name."""
    for base in cls.__mro__:
        if str(base.__module__).partition(".")[0] not in _LIBRARIES:
            for member in vars(base).values():
                if isinstance(member, FunctionType):
                    yield from _global_generators(member)
                    yield from (value for value in _closure(member) if isinstance(value, _GENERATORS))
                elif isinstance(member, _GENERATORS):
                    yield member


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
