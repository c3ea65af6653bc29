"""This module takes apart what pickle refuses or gets wrong because it belongs to one process, such as a lock."""

import io
import os
import stat
import sys
import threading
import weakref
from multiprocessing import sharedctypes
from pickle import PicklingError
from typing import Any

from lightning_memsize._compat.classes import is_a, package_name
from lightning_memsize._compat.shipping import LOADER_ITERATOR
from lightning_memsize.isolation.pickling.graph import ReduceValue
from lightning_memsize.isolation.pickling.rebuilding import keep_alive

_FILE_CLASSES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
# A copy of one of these would hold a descriptor's number, wait for a thread that is not there, or reach a server.
_UNCOPYABLE_PACKAGES = {"multiprocessing", "concurrent", "asyncio", "subprocess", "socket", "ssl"}
_UNCOPYABLE_CLASSES = ("Thread", "SummaryWriter", LOADER_ITERATOR)
# The class through which each experiment tracker reaches its server.
_TRACKER_CLASSES = {"wandb": "Run", "comet_ml": "BaseExperiment", "neptune": "Run", "mlflow": "MlflowClient"}


def reduce_resource(value: Any) -> ReduceValue | None:
    """Say how to rebuild a file, a lock, a weak reference or the like. Return None for an ordinary object.

    Raises:
        PicklingError: For an object whose copy would not work, or would reach outside its process.
    """
    cls = type(value)
    package = package_name(value)
    if cls in _FILE_CLASSES:
        return _reduce_file(value)
    if package in ("_thread", "multiprocessing") and is_a(value, "lock", "Lock", "RLock"):
        is_reentrant = is_a(value, "RLock")
        return ReduceValue(_new_lock, (is_reentrant,))
    if issubclass(cls, threading.local):
        return ReduceValue(_new_thread_local, (cls,), dict(vars(value)), set_state=_fill_thread_local)
    if cls is sharedctypes.Synchronized:
        c_number = value.get_obj()
        return ReduceValue(_new_synchronized_number, (type(c_number), c_number.value))
    if cls is weakref.ref:
        return ReduceValue(_new_weak_reference, (value(),))
    if cls in weakref.ProxyTypes:
        # A proxy has no getter for its target, but hands out the target's bound methods.
        target = value.__repr__.__self__
        return ReduceValue(_new_weak_proxy, (target,))
    if cls in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return ReduceValue(cls, (), dict_items=list(value.items()))
    is_tracker = package in _TRACKER_CLASSES and is_a(value, _TRACKER_CLASSES[package])
    if package in _UNCOPYABLE_PACKAGES or is_a(value, *_UNCOPYABLE_CLASSES) or is_tracker:
        raise PicklingError("it belongs to this process")
    return None


def _reduce_file(file: Any) -> ReduceValue:
    """Say how to rebuild an open file.

    Standard output and error become the receiver's own. Any other file that can be written becomes an empty one in
    memory. A regular file that is only read is opened again at the same offset.
    """
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name) or file is getattr(sys, f"__{name}__"):
            return ReduceValue(getattr, (sys, name))
    is_text = type(file) is io.TextIOWrapper
    if file.writable():
        return ReduceValue(io.StringIO if is_text else io.BytesIO, ())
    path = os.path.abspath(file.name)
    status = os.fstat(file.fileno())
    can_be_reopened = stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.stat(path))
    if not can_be_reopened:
        raise PicklingError("it cannot be opened again")
    if not is_text:
        return ReduceValue(_reopen, (path, file.tell(), {"mode": "rb"}))
    try:
        offset = file.tell()
    except OSError:  # A text file has no offset while a loop reads its lines. The file's start is at least a line's.
        offset = 0
    return ReduceValue(_reopen, (path, offset, {"encoding": file.encoding, "errors": file.errors}))


# Rebuilding objects. The pickle refers to these functions by name.


def _reopen(path: str, offset: int, open_options: dict[str, Any]) -> Any:
    file = open(path, **open_options)  # noqa: SIM115
    file.seek(offset)
    return file


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def _new_thread_local(cls: type[threading.local]) -> threading.local:
    return threading.local.__new__(cls)


def _fill_thread_local(local: threading.local, attributes: dict[str, Any]) -> None:
    vars(local).update(attributes)


def _new_synchronized_number(c_type: Any, number: Any) -> Any:
    """Return an object like a `multiprocessing.Value`, but in this process's own memory."""
    return sharedctypes.synchronized(c_type(number), _new_lock(is_reentrant=True))


def _new_weak_reference(target: Any) -> weakref.ref[Any]:
    """Refer to a target, and keep it alive, since whatever held the original may not have been sent."""
    if target is None:
        return weakref.ref(set())  # The set is gone at once, so this reference is dead like the original.
    return weakref.ref(keep_alive(target))


def _new_weak_proxy(target: Any) -> Any:
    return weakref.proxy(keep_alive(target))
