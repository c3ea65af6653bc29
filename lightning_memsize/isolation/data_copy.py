"""Running the user's data code without advancing anything that their run will use."""

from __future__ import annotations

import io
import random
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_memsize.data.batches import own_containers
from lightning_memsize.isolation.copying import sharing_copy
from lightning_memsize.isolation.lazy_samples import LendingTensors, lent
from lightning_memsize.isolation.sandbox import isolated_rng
from lightning_memsize.units import MIB

T = TypeVar("T")

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_CONTAINERS = (list, tuple, dict, set, deque)
_LIBRARIES = {"builtins", "torch", "lightning", "pytorch_lightning", "typing", "abc"}
# Bounds on the search for state. A longer container holds samples, unless its first item is a dataset.
_MOST_OBJECTS = 50_000
_LONGEST_CONTAINER = 64
# Arrays up to this size are counters or orders more often than data, and cost nothing to copy.
_SMALL_BYTES = MIB


class OneShotError(Exception):
    """The code reads from an iterator or a pipe, which can be neither copied nor rewound."""


class _Withheld:
    """Stands in for an iterator that the real run needs whole."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise OneShotError("it reads from a one-shot iterator")

    __iter__ = __next__ = read = readline = send = _refuse


@contextmanager
def private(original: T) -> Iterator[T]:
    """A copy of a loader or DataModule to run. What it must share with the original is put back afterwards."""
    parts = list(_reachable(original))
    with isolated_rng(), _rewound(parts), warnings.catch_warnings():
        # The real run gives the same warnings, in their proper place.
        warnings.simplefilter("ignore")
        clone = sharing_copy(original)
        _separate(clone, {id(part) for part in parts})
        tensors = {id(part) for part in parts if isinstance(part, torch.Tensor)}
        with LendingTensors(tensors) if tensors else nullcontext():
            yield clone


@contextmanager
def rewinding(function: Any) -> Iterator[None]:
    """Put back the random generators and files that a function can reach."""
    with _rewound(_reachable(function)):
        yield


@contextmanager
def _rewound(parts: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for part in parts:
            if isinstance(part, random.Random) and not isinstance(part, random.SystemRandom):
                undo.callback(part.setstate, part.getstate())
            elif isinstance(part, np.random.Generator):
                undo.callback(setattr, part.bit_generator, "state", part.bit_generator.state)
            elif isinstance(part, np.random.RandomState | torch.Generator):
                undo.callback(partial(part.set_state, part.get_state()))  # type: ignore[arg-type]
            elif isinstance(part, io.IOBase) and (offset := _offset(part)) is not None and not part.writable():
                undo.callback(_seek, part, offset)
        yield


def _offset(file: io.IOBase) -> int | None:
    try:
        return file.tell() if file.seekable() else None
    except (OSError, ValueError):
        return None


def _seek(file: io.IOBase, offset: int) -> None:
    if not file.closed and _offset(file) != offset:
        file.seek(offset)


def _separate(clone: Any, originals: set[int]) -> None:
    """Replace what the copy still shares and may change, such as a sampler's array of indices."""
    replacements: dict[int, Any] = {}
    for owner in _reachable(clone):
        if id(owner) in originals or not hasattr(owner, "__dict__") or isinstance(owner, FunctionType | MethodType):
            continue
        attributes = vars(owner)
        for name, value in list(attributes.items()):
            if id(value) in originals:
                if id(value) not in replacements:
                    replacements[id(value)] = _own(value, orders=_is_sampler(owner))
                attributes[name] = replacements[id(value)]
            if not hasattr(type(owner), "__getitem__"):
                continue
            if _is_shared(attributes[name], originals):
                attributes[name] = lent(attributes[name])
            elif type(value) in (list, dict):  # It is a copy, but its tensors and arrays are not.
                for key in range(len(value)) if type(value) is list else value:
                    if isinstance(value[key], torch.Tensor | np.ndarray | list | tuple | dict):
                        value[key] = own_containers(value[key], partial(_own, orders=False))


def _is_shared(value: Any, originals: set[int]) -> bool:
    """The copy of a long container holds the original's items."""
    return id(value) in originals or (isinstance(value, list | dict) and len(value) > _LONGEST_CONTAINER)


def _is_sampler(owner: Any) -> bool:
    return isinstance(owner, Sampler) or "Sampler" in type(owner).__name__


def _own(value: Any, *, orders: bool) -> Any:
    """With `orders` the value is a sampler's, so it holds indices and is copied whatever its size."""
    if type(value) is np.ndarray:
        return value.copy() if orders or value.nbytes <= _SMALL_BYTES else value
    if type(value) is torch.Tensor and value.layout is torch.strided and value.is_cpu and not value.requires_grad:
        return value.clone() if orders or value.nbytes <= _SMALL_BYTES else value
    if isinstance(value, io.IOBase):
        return value if value.closed or value.writable() or _offset(value) is not None else _Withheld()
    return _Withheld() if isinstance(value, Iterator) and not isinstance(value, Dataset | DataLoader) else value


def _reachable(root: Any) -> Iterator[Any]:
    seen = {id(root): root}
    queue = deque([root])
    while queue and len(seen) < _MOST_OBJECTS:
        value = queue.popleft()
        yield value
        for part in _references(value, value is root):
            if id(part) not in seen and not isinstance(part, int | float | str | bytes | type | ModuleType | None):
                seen[id(part)] = part
                queue.append(part)


def _references(value: Any, is_root: bool) -> Iterable[Any]:
    if isinstance(value, _CONTAINERS):
        parts = value.values() if isinstance(value, dict) else value
        short = len(value) <= _LONGEST_CONTAINER or isinstance(next(iter(parts)), Dataset | DataLoader)
        return parts if short else ()
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        return [*_closure(value), value.__defaults__, *_global_generators(value)]
    attributes = getattr(value, "__dict__", None)
    # A Trainer leads to the whole run, and the layers of a model hold no data.
    is_run = any(cls.__name__ == "Trainer" for cls in type(value).__mro__)
    if not isinstance(attributes, dict) or is_run or isinstance(value, (*_GENERATORS, torch.Tensor, io.IOBase)):
        return ()
    if isinstance(value, torch.nn.Module) and not is_root and next(value.parameters(), None) is not None:
        return ()
    return [*attributes.values(), *_class_generators(type(value))]


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable is not assigned yet.
            continue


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
