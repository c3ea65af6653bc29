"""This module defines the messages that a child process sends to its parent, and the child's end of the connection.

A child answers each call with an *outcome*: `Returned` or `Raised`. Before that it may send any number of
`CallRequest` and `StillWorking` messages. The parent accepts only *plain data* from a child, which means objects whose
classes come from this package, a few of Python's own modules, NumPy or torch. `child.py` has the parent's end.
"""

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
    """The outcome of a call that returned."""

    value: Any


class Raised(NamedTuple):
    """The outcome of a call that raised. The traceback is text, since frames cannot be pickled."""

    error: Exception
    traceback: str


class CallRequest(NamedTuple):
    """A child asks for a call in a process above it, such as one that reads the GPU's memory in the user's own."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


class StillWorking(NamedTuple):
    """The child is waiting for a child of its own, and so is not stalled though it uses no processor time."""


class InTheChild(Exception):
    """The cause of an error that is raised again in the parent. The message is the child's traceback."""


class _PlainUnpickler(pickle.Unpickler):
    """An unpickler that refuses every class and function from outside `_PLAIN_PACKAGES`."""

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if package not in _PLAIN_PACKAGES:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return super().find_class(module, name)


def load_plain_data(message: bytes) -> Any:
    """Unpickle a message, or raise UnpicklingError if it holds anything but plain data."""
    return _PlainUnpickler(io.BytesIO(message)).load()


def pickled_outcome_of(function: Callable[..., Any], *args: Any) -> bytes:
    """Call a function, and pickle what it has returned or raised. A result that cannot be pickled counts as raised."""
    try:
        return pickle.dumps(Returned(function(*args)), pickle.HIGHEST_PROTOCOL)
    except BaseException as error:
        traceback_text = traceback.format_exc()
        return pickle.dumps(Raised(_as_plain_error(error), traceback_text))


def _as_plain_error(error: BaseException) -> Exception:
    """Return a copy of an error if that is plain data and an Exception, and otherwise a RuntimeError about it.

    So a SystemExit or a KeyboardInterrupt in a child never ends the parent.
    """
    try:
        duplicate = load_plain_data(pickle.dumps(error))
    except Exception:
        duplicate = None
    if isinstance(duplicate, Exception):
        return duplicate
    return RuntimeError(describe(error))


def return_or_raise(outcome: Returned | Raised) -> Any:
    """Return or raise in this process what a call has returned or raised in another."""
    if isinstance(outcome, Raised):
        raise outcome.error from InTheChild(outcome.traceback)
    return outcome.value


class _Parent:
    """This process's connection to its parent. The connection is None unless the process is one of our children."""

    connection: Any = None
    lock = threading.Lock()
    """The lock that keeps the messages of two threads from being mixed."""
    is_users_process = False


def connect_to_parent(connection: Any) -> None:
    """In a new child, send all later messages through this connection."""
    _Parent.is_users_process = _Parent.connection is None
    _Parent.connection = connection
    _Parent.lock = threading.Lock()  # A fork may have inherited the old lock while another thread held it.


def send_to_parent(message: bytes) -> None:
    """Send a pickled message to the parent. In the user's own process, do nothing."""
    if _Parent.connection is not None:
        with _Parent.lock:
            _Parent.connection.send_bytes(message)


def answer_and_exit(function: Callable[[], Any]) -> NoReturn:
    """Send the parent what a function returns or raises, and end this process at once, with no frame unwound."""
    try:
        send_to_parent(pickled_outcome_of(function))
    finally:
        os._exit(0)


def in_users_process(function: Callable[..., T], *args: Any) -> T:
    """Call one of this package's functions in the user's own process, which may be this one, and return the result.

    A child asks its parent. A parent that is itself one of our children passes the request on.
    """
    if _Parent.connection is None:
        return function(*args)
    return _in_parent(in_users_process, function, *args)


def in_outermost_child(function: Callable[..., T], *args: Any) -> T:
    """Call one of this package's functions in the child that the user's process has started, which outlives its forks.

    In the user's process itself there is no such child, and the call is made there.
    """
    if _Parent.connection is None or _Parent.is_users_process:
        return function(*args)
    return _in_parent(in_outermost_child, function, *args)


def _in_parent(function: Callable[..., Any], *args: Any) -> Any:
    with _Parent.lock:
        _Parent.connection.send(CallRequest(function, args))
        return return_or_raise(_Parent.connection.recv())
