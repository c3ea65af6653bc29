"""Copies that keep a rehearsal's writes away from the user's objects, and share what is large or cannot be copied.

`copy.deepcopy` will not do: it fails on locks, files and non-leaf tensors, duplicates datasets, and leaves closures
pointing at the original.
"""

import collections
import copy
import enum
import functools
import random
import types
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch

from lightning_memsize._compat.classes import is_a, package_name
from lightning_memsize._compat.torch_compile import is_compiler, uncompiled
from lightning_memsize.isolation.lazy import lazy_class
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.process.objects import LONGEST, PLAIN, attributes_of, slots_of
from lightning_memsize.units import MIB

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type, types.ModuleType, enum.Enum, np.generic)
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_SHARED_ITEMS = PLAIN | {torch.Tensor}
# How far to follow plain objects from the nearest module.
_DEEPEST = 12
# Their objects stand for something outside the process's memory, and a copy would not work.
_SHARED_PACKAGES = {
    *("threading", "concurrent", "multiprocessing", "asyncio", "subprocess", "socket", "ssl", "logging", "tempfile"),
    *("queue", "typing", "pathlib", "unittest", "_pytest"),
}


class OneShotError(Untraceable):
    """The code reads from an iterator or a pipe, which can be neither copied nor rewound."""


class Withheld(Iterator[Any]):
    """In place of an iterator, whose items the real run would miss."""

    def __next__(self, *args: Any) -> NoReturn:
        raise OneShotError("it reads from a one-shot iterator")

    read = readline = send = __next__


class Copier:
    """Copies small mutable state. Tensors, large arrays and whatever has no Python-level state are shared."""

    copies_lazily = True
    """The items of a long container are copied as they are used. Otherwise they are shared."""

    def __init__(self) -> None:
        self.memo: dict[int, Any] = {}
        self._classes: list[type] = []
        self._originals: list[Any] = []  # Keeps the memo's ids from being reused.

    def still_shared(self) -> list[Any]:
        """What the copies have in common with the originals: classes, the globals of functions, and whole objects."""
        kept = (each for each in self._originals if self.memo[id(each)] is each or type(each) is types.FunctionType)
        methods = (each.__func__ for each in self._originals if type(each) is types.MethodType)
        return [*kept, *methods, *set(map(type, self._originals)), *self._classes]

    def share(self, value: Any) -> None:
        self.remember(value, value)

    def remember(self, original: Any, duplicate: Any) -> Any:
        self.memo[id(original)] = duplicate
        self._originals.append(original)
        return duplicate

    def copy(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, _ATOMS):
            if isinstance(value, type):
                self._classes.append(value)
            return value
        if id(value) in self.memo:
            return self.memo[id(value)]
        # Each module has a dozen of these for its hooks.
        if type(value) in (dict, set, collections.OrderedDict) and not value and not attributes_of(value):
            return self.remember(value, type(value)())
        return self.remember(value, self.duplicate(value, 0 if isinstance(value, torch.nn.Module) else depth + 1))

    def duplicate(self, value: Any, depth: int) -> Any:
        if isinstance(value, torch.Tensor) or depth > _DEEPEST or is_a(value, "Trainer", "DeviceMesh", "ProcessGroup"):
            return value
        if is_compiler(value):
            return value
        if isinstance(value, np.ndarray):
            return value.copy() if type(value) is np.ndarray and value.nbytes <= MIB else value
        if isinstance(value, GENERATORS):
            return value if isinstance(value, random.SystemRandom) else copy.deepcopy(value)
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        if isinstance(value, list | dict | set | collections.deque):
            return self._container(value, depth)
        if isinstance(value, tuple):
            return self._tuple(value, depth)
        if isinstance(value, weakref.ref):
            # Only follow it to what the copy also holds strongly. Anything else would die with this copier.
            target = value()
            follow = id(target) in self.memo or isinstance(target, torch.nn.Module | torch.Tensor)
            return weakref.ref(self.copy(target, depth)) if follow and type(value) is weakref.ref else value
        if isinstance(value, types.FunctionType | types.MethodType | types.BuiltinMethodType | functools.partial):
            return self._callable(value, depth)
        return self._instance(value, depth)

    def attribute(self, owner: Any, value: Any, depth: int) -> Any:
        """The copy of one of `owner`'s attributes."""
        return self.copy(value, depth)

    def _container(self, value: Any, depth: int) -> Any:
        base: Any = next(
            cls
            for cls in (collections.OrderedDict, dict, list, set, collections.deque)
            if isinstance(value, cls)  # Through the base class, since subclasses often forbid or redirect writes.
        )
        items = base.values(value) if isinstance(value, dict) else value
        is_data = _holds_data(items)
        is_lazy = is_data and self.copies_lazily and base is not set and not _SHARED_ITEMS.issuperset(map(type, items))
        kind: Any = type(value)
        duplicate = self.remember(value, base.__new__(lazy_class(kind, Copier) if is_lazy else kind))
        inner = (lambda item: item) if is_data else (lambda item: self.copy(item, depth))
        if isinstance(value, dict):
            for key, item in list(base.items(value)):
                base.__setitem__(duplicate, self.copy(key, depth), inner(item))
            if isinstance(value, collections.defaultdict):
                duplicate.default_factory = value.default_factory
        else:
            limit = (value.maxlen,) if base is collections.deque else ()
            base.__init__(duplicate, [inner(item) for item in list(value)], *limit)
        self._fill(duplicate, value, depth)
        return duplicate

    def _tuple(self, value: tuple[Any, ...], depth: int) -> tuple[Any, ...]:
        items = value if _holds_data(value) else [self.copy(item, depth) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        if hasattr(value, "n_fields"):  # A tuple type written in C, such as the result of torch.max.
            return type(value)(items)
        return tuple.__new__(type(value), items)

    def _callable(self, value: Any, depth: int) -> Any:
        if isinstance(value, functools.partial):
            args, keywords = self.copy(value.args, depth), self.copy(value.keywords, depth)
            duplicate = functools.partial(self.copy(value.func, depth), *args, **keywords)
            self._fill(duplicate, value, depth)
            return duplicate
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__, depth))
        if isinstance(value, types.BuiltinMethodType):
            owner = self.copy(value.__self__, depth)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if found := uncompiled(value):
            source, compile_again = found
            duplicate = self.copy(source, depth)
            return value if duplicate is source else compile_again(duplicate)
        return self._function(value, depth)

    def _function(self, value: types.FunctionType, depth: int) -> types.FunctionType:
        """Copy a function, so that a hook which closes over the module, or names it as a global, reaches the copy."""
        scope = value.__globals__
        modules = [name for name in value.__code__.co_names if isinstance(scope.get(name), torch.nn.Module)]
        if not (value.__closure__ or value.__defaults__ or modules):
            return value
        old_cells = value.__closure__ or ()
        # Functions that share a cell must share its copy.
        unfilled = [cell for cell in old_cells if id(cell) not in self.memo]
        for cell in unfilled:
            self.remember(cell, types.CellType())
        cells = tuple(self.memo[id(cell)] for cell in old_cells)
        scope = dict(scope) if modules else scope
        duplicate = self.remember(value, types.FunctionType(value.__code__, scope, value.__name__, None, cells))
        scope.update({name: self.copy(scope[name], depth) for name in modules})
        for cell in unfilled:
            if cell != types.CellType():
                self.memo[id(cell)].cell_contents = self.copy(cell.cell_contents, depth)
        duplicate.__defaults__ = self.copy(value.__defaults__, depth)
        duplicate.__kwdefaults__ = value.__kwdefaults__
        vars(duplicate).update(vars(value))
        return duplicate

    def _instance(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, types.SimpleNamespace):
            return self._fill(self.remember(value, types.SimpleNamespace.__new__(kind)), value, depth)
        # A copy of an object with a finalizer would close the original's file or delete its folder.
        finalizes = hasattr(kind, "__del__") and not isinstance(value, torch.nn.Module | torch.utils.data.Dataset)
        if finalizes or package_name(value) in _SHARED_PACKAGES or not (attributes_of(value) or slots_of(value)):
            return value
        try:
            duplicate = object.__new__(kind)
        except TypeError:  # Its state lives in C.
            return value
        return self._fill(self.remember(value, duplicate), value, depth)

    def _fill(self, duplicate: Any, value: Any, depth: int) -> Any:
        for name, item in list(attributes_of(value).items()):
            object.__getattribute__(duplicate, "__dict__")[name] = self.attribute(value, item, depth)
        for slot, item in slots_of(value):
            slot.__set__(duplicate, self.copy(item, depth))
        return duplicate


def _holds_data(items: Any) -> bool:
    """Whether a container is long, and holds no parts of a model."""
    if len(items) <= LONGEST:
        return False
    parts = (torch.nn.Module, torch.nn.Parameter)
    return not any(issubclass(kind, parts) for kind in set(map(type, items)))


def sharing_copy(value: Any) -> Any:
    """Copy an object's random generators, counters and nested objects, sharing its tensors and other data."""
    return Copier().copy(value)
