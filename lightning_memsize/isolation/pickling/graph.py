"""This module has a pickler for which a failure costs one object, and not the whole graph of objects."""

import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from lightning_memsize._compat.objects import LONGEST, PLAIN
from lightning_memsize._compat.shipping import PythonPickler
from lightning_memsize.isolation.pickling.placeholder import Placeholder
from lightning_memsize.isolation.pickling.rebuilding import (
    fill_or_placeholder,
    identity,
    make_or_placeholder,
    type_name_of,
    update_container,
)

PROTOCOL = 5
_CONTAINERS = (list, tuple, dict, set, frozenset)
_BUFFERS = (bytes, bytearray, pickle.PickleBuffer)
# The size of an entry of the pickler's memo, with its key, its tuple and the small temporary that it keeps alive.
_MEMO_ENTRY_BYTES = 250
# The deepest nesting of objects that is followed at once. A level takes up to four of Python's 1,000 frames.
_DEEPEST_NESTING = 100
# A shorter buffer is part of a program, such as a function's code, and by itself is sent whatever the limit.
_SMALLEST_DATA_BYTES = 1 << 16


class ReduceValue(NamedTuple):
    """How to rebuild an object. These are the items of the tuple that `__reduce__` returns, with names.

    Loading calls `make(*args)`, appends the `list_items`, stores the `dict_items`, and then calls
    `set_state(new_object, state)` if there is a state. A ReduceValue may itself stand among another's arguments, and
    then loads as the object that it describes.
    """

    make: Callable[..., Any]
    args: tuple[Any, ...]
    state: Any = None
    list_items: Any = None
    dict_items: Any = None
    set_state: Callable[[Any, Any], object] | None = None


@dataclass(frozen=True)
class _ExternalReference:
    """A token that loads as the object at this index in the list that `read_graph` is given."""

    index: int


class _LimitReached(BaseException):
    """The data does not fit in the limit. This passes through a container's items, so that it is replaced whole."""


class GraphPickler(PythonPickler):
    """A pickler for any graph of objects. `rebuilding.read_graph` loads what `write_graph` has written to `stream`.

    A subclass says how to rebuild each object, in `reduce_object`. This class adds four things to pickle:

    - Failures stay local. If an object cannot be pickled, what was written for it is rolled back, and
      `reduce_failed_object` is written instead. An object that fails on loading becomes a placeholder too.
    - *Bulk data*, which is a long container or a large buffer, must fit in `limit_bytes`. Otherwise the outermost such
      object is treated as a failure.
    - An object that is given to `refer_to` or `share` stays out of the stream. `read_graph` takes a list of what to put
      in the places of those `external_objects`.
    - Calls in `postponed` are made after the rest is loaded. That serves cyclic keys and very deep nesting.

    For example, with a generator, which pickle refuses:

        pickler.write_graph({"lr": 0.1, "batches": (batch for batch in loader)})
        read_graph(pickler.stream.getvalue(), [])  # {"lr": 0.1, "batches": <placeholder for generator>}
    """

    def __init__(self, limit_bytes: int) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream, PROTOCOL)
        self.limit_bytes = limit_bytes
        self.external_objects: list[Any] = []
        """The objects that stay out of the stream."""
        self.postponed: list[ReduceValue] = []
        """The calls to make once the rest of the graph is there."""
        self._unfinished_ids: list[int] = []
        """The ids of the objects that are being written, outermost first."""
        self._is_in_bulk_data = False

    def reduce_object(self, value: Any) -> ReduceValue | None:
        """Say how to rebuild an object, or return None for one that is found by its name."""
        raise NotImplementedError

    def reduce_failed_object(self, value: Any) -> ReduceValue:
        """Say what replaces an object that cannot be pickled."""
        return ReduceValue(Placeholder, (type_name_of(value),))

    def refer_to(self, value: Any) -> Any:
        """Keep an object out of the stream, and return a token for it to put among a ReduceValue's arguments."""
        self.external_objects.append(value)
        return _ExternalReference(len(self.external_objects) - 1)

    def share(self, value: Any) -> ReduceValue:
        """Keep an object out of the stream, and return a ReduceValue for whatever `read_graph` has in its place."""
        return ReduceValue(identity, (self.refer_to(value),))

    def is_nested_deeply(self) -> bool:
        """Tell whether the current object's contents should be postponed, to stay within the recursion limit."""
        return len(self._unfinished_ids) > _DEEPEST_NESTING

    def room_bytes(self) -> int:
        """Return how much of the limit is left. The memory that the pickler's memo takes counts too."""
        return self.limit_bytes - self.stream.tell() - len(self.memo) * _MEMO_ENTRY_BYTES

    def write_graph(self, value: Any) -> None:
        """Write one pickle. Unlike that of `dump` it has no frames, so that the stream can be cut at any point."""
        self.write(pickle.PROTO + bytes([PROTOCOL]))
        self.save(value)
        while self.postponed:
            self.save(self.postponed.pop())
            self.write(pickle.POP)  # The call's result is dropped, so that the root is what the pickle returns.
        self.write(pickle.STOP)

    def persistent_id(self, value: Any) -> int | None:
        """Return the index of a token from `refer_to`. Pickle asks this of every object, and writes only that index."""
        return value.index if type(value) is _ExternalReference else None

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        """Write one object, or its replacement if it fails. Pickle calls this for every object in the graph."""
        cls = type(value)
        is_scalar_or_text = cls in PLAIN and cls is not bytes
        if is_scalar_or_text or cls is _ExternalReference or id(value) in self.memo:
            super().save(value, save_persistent_id)  # These contain no other object to write, and are not limited.
            return
        lengths_before = (self.stream.tell(), len(self.memo), len(self.external_objects), len(self.postponed))
        is_part_of_bulk_data = self._is_in_bulk_data
        self._unfinished_ids.append(id(value))
        try:
            self._check_room(value)
            super().save(value)
        except (Exception, _LimitReached) as error:
            if is_part_of_bulk_data and isinstance(error, _LimitReached):
                raise
            self._roll_back(*lengths_before)
            self._is_in_bulk_data = False
            self.save_reduce(*self.reduce_failed_object(value), obj=value)
        finally:
            self._is_in_bulk_data = is_part_of_bulk_data
            self._unfinished_ids.pop()

    def _check_room(self, value: Any) -> None:
        """Note whether bulk data begins with this object. Inside bulk data, raise _LimitReached if there is no room."""
        buffer_bytes = memoryview(value).nbytes if type(value) in _BUFFERS else 0
        if buffer_bytes >= _SMALLEST_DATA_BYTES or _is_long_container(value):
            self._is_in_bulk_data = True
        if self._is_in_bulk_data and buffer_bytes > self.room_bytes():
            raise _LimitReached

    def _roll_back(self, stream_length: int, memo_length: int, external_length: int, postponed_length: int) -> None:
        """Forget all that was written or noted since the pickler's records had these lengths."""
        self.stream.seek(stream_length)
        self.stream.truncate()
        while len(self.memo) > memo_length:
            self.memo.popitem()
        del self.external_objects[external_length:]
        del self.postponed[postponed_length:]

    def reducer_override(self, value: Any) -> Any:
        """Return the tuple by which pickle is to write an object, or NotImplemented for pickle's own way.

        The tuple wraps the object's ReduceValue in the two functions that catch a failure on loading.
        """
        cls = type(value)
        if cls in PLAIN or cls is bytearray:
            return NotImplemented
        if value is make_or_placeholder or value is fill_or_placeholder or value is identity:
            return NotImplemented
        if cls is ReduceValue:
            reduced = value
        elif cls is pickle.PickleBuffer:
            buffer_class = bytes if value.raw().readonly else bytearray
            reduced = ReduceValue(buffer_class, (value.raw().tobytes(),))
        elif cls in _CONTAINERS:
            reduced = self._reduce_container(value)
        else:
            reduced = self.reduce_object(value)
        if reduced is None:
            return NotImplemented

        make_args = (type_name_of(value), reduced.make, *reduced.args)
        if reduced.state is None and reduced.list_items is None and reduced.dict_items is None:
            return make_or_placeholder, make_args
        # The items travel as a part of the state, so that a failure to add one is caught too.
        contents = (reduced.state, list(reduced.list_items or ()), list(reduced.dict_items or ()), reduced.set_state)
        return make_or_placeholder, make_args, contents, None, None, fill_or_placeholder

    def _reduce_container(self, container: Any) -> ReduceValue | None:
        """Say how to rebuild a built-in container, or return None if pickle's own way is safe."""
        cls = type(container)
        if _is_long_container(container):
            with suppress(pickle.PicklingError, RecursionError):
                return ReduceValue(pickle.loads, (_dump_plain(container, self.room_bytes()),))
        if cls in (list, tuple):
            return None
        # The remaining containers hash their keys. Unless the keys are plain values, that runs their code, which may
        # fail and may need their attributes.
        if PLAIN.issuperset(map(type, container)):
            return None
        if cls is frozenset:
            return ReduceValue(frozenset, (list(container),))
        contents = list(container.items() if cls is dict else container)
        has_unfinished_key = not set(self._unfinished_ids).isdisjoint(map(id, container))
        if has_unfinished_key:  # That key has no attributes yet when this container is loaded.
            self.postponed.append(ReduceValue(update_container, (container, contents)))
            return ReduceValue(cls, ())
        return ReduceValue(cls, (), contents, set_state=update_container)


def _is_long_container(value: Any) -> bool:
    return type(value) in _CONTAINERS and len(value) > LONGEST


def _dump_plain(container: Any, limit_bytes: int) -> bytes:
    """Pickle a container of plain values in C, which is many times faster for a dataset's list of files.

    Raises:
        PicklingError: If the container holds anything but built-in values and containers.
        _LimitReached: If the pickle would exceed the limit.
    """
    stream = _BoundedStream(limit_bytes)
    _PlainPickler(stream, PROTOCOL).dump(container)
    return stream.getvalue()


class _PlainPickler(pickle.Pickler):
    """A pickler that refuses all but built-in values and containers, for which C never calls `reducer_override`."""

    def reducer_override(self, value: Any) -> NoReturn:
        raise pickle.PicklingError("not built from plain values alone")


class _BoundedStream(io.BytesIO):
    """A stream in memory that raises _LimitReached rather than grow beyond a limit."""

    def __init__(self, limit_bytes: int) -> None:
        super().__init__()
        self._limit_bytes = limit_bytes

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self._limit_bytes:
            raise _LimitReached
        return super().write(data)
