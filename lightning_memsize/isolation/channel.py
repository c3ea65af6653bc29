"""The messages between a child process and its parent. Those that go up hold only plain data."""

import io
import os
import pickle
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

from lightning_memsize.records.notes import describe

T = TypeVar("T")
# Unpickling a class of any other package could run the user's code.
_PLAIN_PACKAGES = {"lightning_memsize", "builtins", "collections", "copyreg", "fractions", "numpy", "torch"}


class Returned(NamedTuple):
    value: Any


class Raised(NamedTuple):
    error: Exception
    traceback: str


class Question(NamedTuple):
    """A function of this package that only the user's own process can run, as to read the GPU's memory."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


class StillWorking(NamedTuple):
    """The child is waiting for a child of its own, and so is not stalled though it uses no processor time."""


class InTheChild(Exception):
    """The cause of an error that is raised again in the parent. Its text is the child's traceback."""


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in _PLAIN_PACKAGES:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return super().find_class(module, name)


def plain_data_in(message: bytes) -> Any:
    return _PlainUnpickler(io.BytesIO(message)).load()


def outcome_of(function: Callable[..., Any], *args: Any) -> bytes:
    """Call the function, and pickle what it has returned or raised."""
    try:
        return pickle.dumps(Returned(function(*args)), pickle.HIGHEST_PROTOCOL)
    except BaseException as error:
        text = traceback.format_exc()
        return pickle.dumps(Raised(_as_plain_data(error), text))


def _as_plain_data(error: BaseException) -> Exception:
    try:
        duplicate = plain_data_in(pickle.dumps(error))
    except Exception:
        duplicate = None
    return duplicate if isinstance(duplicate, Exception) else RuntimeError(describe(error))


def result_of(outcome: Returned | Raised) -> Any:
    if isinstance(outcome, Raised):
        raise outcome.error from InTheChild(outcome.traceback)
    return outcome.value


class _Upstream:
    """This process's connection to its parent, if it is one of our children."""

    connection: Any = None
    lock = threading.Lock()


def connect_to_parent(connection: Any) -> None:
    _Upstream.connection = connection
    _Upstream.lock = threading.Lock()


def tell_parent(message: bytes) -> None:
    if _Upstream.connection is not None:
        with _Upstream.lock:
            _Upstream.connection.send_bytes(message)


def answer_and_exit(function: Callable[[], Any]) -> NoReturn:
    """Send the parent what this returns or raises, and end the process at once, with no frame unwound."""
    try:
        tell_parent(outcome_of(function))
    finally:
        os._exit(0)


def in_users_process(function: Callable[..., T], *args: Any) -> T:
    """Run one of this package's functions in the process that is not sealed, which may be this one."""
    if _Upstream.connection is None:
        return function(*args)
    with _Upstream.lock:
        _Upstream.connection.send(Question(function, args))
        return result_of(_Upstream.connection.recv())
