"""A pickler and an unpickler for which a failure costs one object, and not the whole graph."""

import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from lightning_memsize._compat.objects import LONGEST, PLAIN, attributes_of
from lightning_memsize._compat.shipping import PythonPickler
from lightning_memsize.isolation.pickling.placeholder import Placeholder

PROTOCOL = 5
_CONTAINERS = (list, tuple, dict, set, frozenset)
_BUFFERS = (bytes, bytearray, pickle.PickleBuffer)
# An entry of the pickler's memo, with its key, its tuple and the small temporary object that it keeps alive.
_MEMO_ENTRY_BYTES = 250
# A level takes up to four of Python's 1,000 frames.
_DEEPEST = 100
# A shorter buffer is part of a program, such as a function's code, and is sent whatever the limit.
_SMALLEST_DATA_BYTES = 1 << 16

_kept_alive: list[object] = []


class Recipe(NamedTuple):
    """How to rebuild an object: the result of `__reduce__`, with names."""

    make: Callable[..., Any]
    args: tuple[Any, ...]
    state: Any = None
    items: Any = None
    pairs: Any = None
    set_state: Callable[[Any, Any], object] | None = None


@dataclass(frozen=True)
class _Reference:
    index: int


class _Full(BaseException):
    """The limit is reached. This passes through the items of a container, so that it is replaced as a whole."""


class GraphPickler(PythonPickler):
    """Pickles any graph. A subclass says how, in `recipe_for`, and what replaces an object that fails, in `stand_in`.

    When an object fails, what was written for it is taken back. Each recipe is wrapped so that it gives a placeholder
    if it fails on loading. Objects that `refer` was given stay out of the stream, and `read_graph` takes a list of
    what to put in their places.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream, PROTOCOL)
        self.limit_bytes = limit_bytes
        self.referred: list[Any] = []
        self.postponed: list[Recipe] = []
        """Calls to make once the rest of the graph is there."""
        self._unfinished: list[int] = []
        self._is_in_data = False

    def recipe_for(self, value: Any) -> Recipe | None:
        """Say how to rebuild an object, or return None for one that is found by its name."""
        raise NotImplementedError

    def stand_in(self, value: Any) -> Recipe:
        """Say what replaces an object that cannot be pickled."""
        return Recipe(Placeholder, (type_name(value),))

    def refer(self, value: Any) -> Any:
        """Return a token to put in a recipe's arguments, for an object that stays out of the stream."""
        self.referred.append(value)
        return _Reference(len(self.referred) - 1)

    def share(self, value: Any) -> Recipe:
        """Return a recipe that gives whatever `read_graph` is given for this object."""
        return Recipe(_same, (self.refer(value),))

    def is_deep(self) -> bool:
        """Tell whether the current object's contents should be postponed, to stay within the recursion limit."""
        return len(self._unfinished) > _DEEPEST

    def room_bytes(self) -> int:
        """Return how much of the limit is left."""
        return self.limit_bytes - self.stream.tell() - len(self.memo) * _MEMO_ENTRY_BYTES

    def write_graph(self, value: Any) -> None:
        """Write one pickle. It has no frames, unlike that of `dump`, so that the stream can be cut at any point."""
        self.write(pickle.PROTO + bytes([PROTOCOL]))
        self.save(value)
        while self.postponed:
            self.save(self.postponed.pop())
            self.write(pickle.POP)
        self.write(pickle.STOP)

    def persistent_id(self, value: Any) -> int | None:
        return value.index if type(value) is _Reference else None

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        kind = type(value)
        if (kind in PLAIN and kind is not bytes) or kind is _Reference or id(value) in self.memo:
            super().save(value, save_persistent_id)
            return
        marks = (self.stream.tell(), len(self.memo), len(self.referred), len(self.postponed))
        was_in_data = self._is_in_data
        self._unfinished.append(id(value))
        try:
            self._check_room(value)
            super().save(value)
        except (Exception, _Full) as error:
            if was_in_data and isinstance(error, _Full):
                raise
            self._take_back(*marks)
            self._is_in_data = False
            self.save_reduce(*self.stand_in(value), obj=value)
        finally:
            self._is_in_data = was_in_data
            self._unfinished.pop()

    def _check_room(self, value: Any) -> None:
        size_bytes = memoryview(value).nbytes if type(value) in _BUFFERS else 0
        if size_bytes >= _SMALLEST_DATA_BYTES or _is_long(value):
            self._is_in_data = True
        if self._is_in_data and size_bytes > self.room_bytes():
            raise _Full

    def _take_back(self, position: int, memo_length: int, referred_length: int, postponed_length: int) -> None:
        self.stream.seek(position)
        self.stream.truncate()
        while len(self.memo) > memo_length:
            self.memo.popitem()
        del self.referred[referred_length:]
        del self.postponed[postponed_length:]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in PLAIN or kind is bytearray or value is _make or value is _complete or value is _same:
            return NotImplemented
        if kind is Recipe:
            recipe = value
        elif kind is pickle.PickleBuffer:
            recipe = Recipe(bytes if value.raw().readonly else bytearray, (value.raw().tobytes(),))
        elif kind in _CONTAINERS:
            recipe = self._container_recipe(value)
        else:
            recipe = self.recipe_for(value)
        if recipe is None:
            return NotImplemented
        args = (type_name(value), recipe.make, *recipe.args)
        if recipe.state is None and recipe.items is None and recipe.pairs is None:
            return _make, args
        contents = (recipe.state, list(recipe.items or ()), list(recipe.pairs or ()), recipe.set_state)
        return _make, args, contents, None, None, _complete

    def _container_recipe(self, value: Any) -> Recipe | None:
        kind = type(value)
        if _is_long(value):
            with suppress(pickle.PicklingError, RecursionError):
                return Recipe(pickle.loads, (_dump_plain(value, self.room_bytes()),))
        if kind in (list, tuple) or PLAIN.issuperset(map(type, value)):
            return None
        # The remaining containers hash objects, which runs their code and may need their attributes.
        if kind is frozenset:
            return Recipe(frozenset, (list(value),))
        contents = list(value.items() if kind is dict else value)
        if set(self._unfinished).isdisjoint(map(id, value)):
            return Recipe(kind, (), contents, set_state=_update)
        self.postponed.append(Recipe(_update, (value, contents)))
        return Recipe(kind, ())


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> NoReturn:
        raise pickle.PicklingError("not built from plain values alone")


class _BoundedStream(io.BytesIO):
    limit_bytes = 0

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self.limit_bytes:
            raise _Full
        return super().write(data)


def _dump_plain(value: Any, limit_bytes: int) -> bytes:
    """Pickle a container of plain values in C, which is many times faster for a dataset's list of files."""
    stream = _BoundedStream()
    stream.limit_bytes = limit_bytes
    _PlainPickler(stream, PROTOCOL).dump(value)
    return stream.getvalue()


def _is_long(value: Any) -> bool:
    return type(value) in _CONTAINERS and len(value) > LONGEST


def type_name(value: object) -> str:
    """Return the full name of an object's class."""
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


class _GraphUnpickler(pickle.Unpickler):
    referred: Sequence[Any] = ()

    def persistent_load(self, index: int) -> Any:
        return self.referred[index]

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (Exception, SystemExit):
            return Placeholder(f"{module}.{name}")


def read_graph(data: bytes, referred: Sequence[Any]) -> Any:
    """Load what a `GraphPickler` wrote, with these objects in the places of those that it referred to."""
    unpickler = _GraphUnpickler(io.BytesIO(data))
    unpickler.referred = referred
    return unpickler.load()


def keep_alive(value: Any) -> Any:
    """Keep an object until the process ends, and return it."""
    _kept_alive.append(value)
    return value


def _same(value: Any) -> Any:
    return value


def _update(container: Any, contents: list[Any]) -> None:
    container.update(contents)


def _make(name: str, make: Callable[..., Any], *args: Any) -> Any:
    if type(make) is Placeholder:
        return Placeholder(name)
    try:
        value = make(*args)
    except (Exception, SystemExit):
        return Placeholder(name)
    # A copy's finalizer would clean up what belongs to the original, such as a temporary folder.
    if make is not _same and hasattr(type(value), "__del__") and not issubclass(type(value), io.IOBase):
        keep_alive(value)
    return value


def _complete(value: Any, contents: tuple[Any, ...]) -> None:
    if type(value) is Placeholder:
        return
    state, items, pairs, set_state = contents
    try:
        for item in items:
            value.append(item)
        for key, item in pairs:
            value[key] = item
        if state is not None:
            (set_state or _set_own_state)(value, state)
    except (Exception, SystemExit):
        # Other objects point at this one already, so it changes in place, if its layout allows.
        name = type_name(value)
        with suppress(TypeError):
            object.__setattr__(value, "__class__", Placeholder)
            vars(value).clear()
            value.original_type_name = name


def _set_own_state(value: Any, state: Any) -> None:
    if hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
    elif type(state) is tuple:
        set_attributes(value, state)
    else:
        set_attributes(value, (state, None))


def set_attributes(value: Any, state: tuple[Any, Any]) -> None:
    """Fill an object's `__dict__` and its slots from two dicts, without running its code."""
    attributes, slots = state
    attributes_of(value).update(attributes or {})
    for name, item in (slots or {}).items():
        object.__setattr__(value, name, item)
