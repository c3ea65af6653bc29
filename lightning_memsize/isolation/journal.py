"""Puts back the state that a rehearsal's copy still shares with the user's objects: globals, classes and the like."""

import functools
import io
import itertools
import operator
import random
import socket
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from lightning_memsize.isolation.files import mute
from lightning_memsize.isolation.reach import Owners, names_in
from lightning_memsize.isolation.threads import frames_of_other_threads
from lightning_memsize.process.objects import LONGEST, PLAIN, attributes_of, slots_of
from lightning_memsize.units import MIB

LARGEST_ARRAY_BYTES = 64 * MIB
_ABSENT: Any = object()
_MOST_OBJECTS = 500_000
# A library's object that holds one of these is made for several threads, which may be changing it meanwhile.
_SIGNS_OF_THREADS = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
    threading.Thread,
    socket.socket,
)
_WRAPPED_IN = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
}
_CACHED = type(functools.cache(len))


def _is_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


@dataclass(slots=True)
class _Place:
    """Something that can be read whole and written back."""

    read: Callable[[], Any]
    write: Callable[[Any], object]
    is_same: Callable[[Any, Any], bool] = _is_same
    saved: Any = None

    def put_back(self) -> list[Any]:
        """Returns what it held, if that was different."""
        if self.is_same(now := self.read(), self.saved):
            return []
        self.write(self.saved)
        return [now]


class Journal:
    """Saves all that can be reached from what it is shown, except what another thread's code reaches too.

    `substitute` gives what a name should stand for meanwhile, for a value that cannot be saved.
    """

    def __init__(self, *, saves: bool = True, enters_data: bool = True) -> None:
        """Without `enters_data`, long containers and large arrays are taken to be datasets, and left alone."""
        self.substitute: Callable[[Any], Any] = lambda value: value
        self._saves, self._enters_data = saves, enters_data
        self._owners = Owners()
        self._seen: dict[Any, Any] = {}
        self._places: list[_Place] = []
        self._codes: list[tuple[CodeType, dict[str, Any]]] = []
        self._undo = ExitStack()
        if saves and (frames := frames_of_other_threads()):
            self._seen = _reached_by(frames)

    def keep(self, *roots: Any) -> None:
        waiting = list(roots)
        while waiting and len(self._seen) < _MOST_OBJECTS:
            value = waiting.pop()
            if type(value) not in PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._enter(value)

    def close(self) -> None:
        with self._undo:
            while self._places:
                self._places.pop().put_back()
        self._seen.clear()
        self.substitute = lambda value: value

    @contextmanager
    def lasting(self) -> Iterator[None]:
        """What the block changes stays, as what an import does must."""
        changed = [(place, now) for place in reversed(self._places) for now in place.put_back()]
        try:
            yield
        finally:
            for place in self._places:
                place.saved = place.read()
            for place, now in changed:
                place.write(now)
            for code, scope in list(self._codes):
                self.keep(*self._named(code, scope))

    def _save(self, place: _Place) -> None:
        if self._saves:
            place.saved = place.read()
            self._places.append(place)

    def _enter(self, value: Any) -> Iterable[Any]:
        """Save one object's own state. Returns what it leads to."""
        kind = type(value)
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if kind in _WRAPPED_IN:
            return [getattr(value, name) for name in _WRAPPED_IN[kind]]
        if kind is CellType:
            return self._binding(partial(_in_cell, value), partial(_to_cell, value), assigned=True)
        if kind is _CACHED:
            # Its entries and what it did to make them must go together.
            if self._saves and not value.cache_info().currsize:
                self._undo.callback(value.cache_clear)
            return [] if value.cache_info().currsize else [value.__wrapped__]
        if issubclass(kind, ModuleType | torch.Tensor) or self._foreign(value):
            return []
        attributes = attributes_of(value)
        if not self._owners.has_class(kind) and any(
            issubclass(type(each), _SIGNS_OF_THREADS) for each in attributes.values()
        ):
            return []
        found = [kind, *self._container(value), *([attributes] if kind.__dictoffset__ else ())]
        for slot, _ in slots_of(value):
            found += self._binding(partial(_in_slot, slot, value), partial(slot.__set__, value), assigned=True)
        return found

    def _function(self, function: FunctionType) -> list[Any]:
        attributes = vars(function)
        if not self._owners.has_module(str(function.__globals__.get("__name__"))):
            return [attributes.get("__wrapped__")]
        self._codes.append((function.__code__, function.__globals__))
        named = self._named(function.__code__, function.__globals__)
        return [*named, *(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__, attributes]

    def _named(self, code: CodeType, scope: dict[str, Any]) -> list[Any]:
        names, found = names_in(code), []
        for namespace in self._owners.namespaces(scope, names.used):
            for name in names.assigned | (names.used & namespace.keys()):
                assigned = name in names.assigned
                if (key := (id(namespace), name, assigned)) not in self._seen:
                    self._seen[key] = namespace
                    read, write = partial(namespace.get, name, _ABSENT), partial(_to_dict, namespace, name)
                    found += self._binding(read, write, assigned=assigned)
        return found

    def _class(self, cls: type) -> list[Any]:
        if not self._owners.has_class(cls):
            return []

        def write(saved: list[Any]) -> None:
            attributes = dict(zip(saved[::2], saved[1::2], strict=True))
            for name in vars(cls).keys() - attributes.keys() - {"__slotnames__"}:
                type.__delattr__(cls, name)
            for name, value in attributes.items():
                if vars(cls).get(name, _ABSENT) is not value:
                    type.__setattr__(cls, name, value)

        self._save(_Place(lambda: _flat(vars(cls).items()), write))
        pairs = [(name, value) for name, value in vars(cls).items() if name not in ("__dict__", "_abc_impl")]
        return [*cls.__bases__, *self._substituted(pairs, partial(type.__setattr__, cls))]

    def _binding(self, read: Callable[[], Any], write: Callable[[Any], object], *, assigned: bool) -> list[Any]:
        value = read()
        other = self.substitute(value) if value is not _ABSENT else value
        if assigned or other is not value:
            self._save(_Place(read, write, operator.is_))
        if other is value:
            return [value]
        write(other)
        self._seen[id(other)] = other
        return []

    def _substituted(self, pairs: Iterable[tuple[Any, Any]], write: Callable[[Any, Any], object]) -> Iterator[Any]:
        for key, value in pairs:
            if (other := self.substitute(value)) is value:
                yield value
            else:
                self._seen[id(other)] = other
                write(key, other)

    def _container(self, value: Any) -> list[Any]:
        """Through the base class, since subclasses often forbid or redirect writes."""
        kinds = (OrderedDict, dict, list, deque, set, bytearray, tuple, frozenset)
        base: Any = next((each for each in kinds if issubclass(type(value), each)), None)
        if base is None or not (self._enters_data or base.__len__(value) <= LONGEST):
            return []
        is_dict = issubclass(base, dict)

        def write(saved: list[Any]) -> None:
            base.clear(value)
            if is_dict:
                for key, item in zip(saved[::2], saved[1::2], strict=True):
                    base.__setitem__(value, key, item)
            else:
                (base.update if base is set else base.extend)(value, saved)

        if base not in (tuple, frozenset):
            self._save(_Place(lambda: _flat(base.items(value)) if is_dict else list(base.__iter__(value)), write))
        items = list(base.values(value) if is_dict else base.__iter__(value))
        if len(items) > LONGEST and type(items[0]) in PLAIN and type(items[-1]) in PLAIN:
            return []
        if not is_dict and base is not list:
            return items
        pairs = zip(list(base.keys(value)) if is_dict else range(len(items)), items, strict=True)
        return list(self._substituted(pairs, partial(base.__setitem__, value)))

    def _foreign(self, value: Any) -> bool:
        """Save an object whose state lives in C, if it is one."""
        kind, never = type(value), lambda *states: False
        if issubclass(kind, np.ndarray):
            if value.flags.writeable and value.nbytes <= (LARGEST_ARRAY_BYTES if self._enters_data else MIB):
                self._save(_Place(value.copy, partial(np.copyto, value), lambda a, b: a.tobytes() == b.tobytes()))
        elif issubclass(kind, random.Random) and kind is not random.SystemRandom:
            self._save(_Place(value.getstate, value.setstate, never))
        elif issubclass(kind, np.random.Generator):
            self._save(_Place(lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state"), never))
        elif issubclass(kind, np.random.RandomState | torch.Generator):
            self._save(_Place(value.get_state, value.set_state, never))
        elif issubclass(kind, io.IOBase):
            with suppress(OSError, ValueError):  # It is closed, or a pipe.
                if not value.writable():
                    self._save(_Place(lambda: value.closed or value.tell(), partial(_seek, value), operator.eq))
                elif self._saves:
                    mute(value, self._undo)
        else:
            return False
        return True


def functions_reached(*classes: type) -> list[CodeType]:
    """The user's own code in these classes, and all that it leads to by name."""
    walk = Journal(saves=False, enters_data=False)
    walk.keep(*classes)
    return [code for code, _ in walk._codes]  # noqa: SLF001


def _reached_by(frames: list[Any]) -> dict[Any, Any]:
    """What this running code can reach, in the form of `Journal._seen`. Functions and classes are not state."""
    walk = Journal(saves=False, enters_data=False)
    for frame in frames:
        walk.keep(*walk._named(frame.f_code, frame.f_globals))  # noqa: SLF001
        for value in list(frame.f_locals.values()):
            attributes = {
                **{k: v for base in type(value).__mro__[::-1] for k, v in vars(base).items()},
                **attributes_of(value),
            }
            walk.keep(*map(attributes.get, frame.f_code.co_names), *([] if attributes_of(value) else [value]))
    return {key: value for key, value in walk._seen.items() if not isinstance(value, FunctionType | type)}  # noqa: SLF001


def _flat(pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(list(pairs)))


def _seek(file: Any, offset: int) -> None:
    if not file.closed:
        file.seek(offset)


def _in_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _to_cell(cell: CellType, value: Any) -> None:
    if value is _ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _in_slot(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return _ABSENT


def _to_dict(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        del namespace[name]
    else:
        namespace[name] = value
