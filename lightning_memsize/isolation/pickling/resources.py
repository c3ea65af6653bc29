"""Recipes for objects that pickle refuses or gets wrong, because they belong to one process: locks, files, threads."""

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
from lightning_memsize.isolation.pickling.graph import Recipe, keep_alive

_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
# A copy of one of these would hold a descriptor's number, wait for a thread that is not there, or reach a server.
_LIVE_PACKAGES = {"multiprocessing", "concurrent", "asyncio", "subprocess", "socket", "ssl"}
_LIVE_CLASSES = ("Thread", "SummaryWriter", LOADER_ITERATOR)
_TRACKERS = {"wandb": "Run", "comet_ml": "BaseExperiment", "neptune": "Run", "mlflow": "MlflowClient"}


def resource_recipe(value: Any) -> Recipe | None:
    """Return the recipe for a lock, a file or a weak reference, and None for an ordinary object.

    Raises:
        PicklingError: For an object whose copy would not work, or would reach outside its process.
    """
    kind = type(value)
    package = package_name(value)
    if kind in _FILES:
        return _file_recipe(value)
    if package in ("_thread", "multiprocessing") and is_a(value, "lock", "Lock", "RLock"):
        return Recipe(_new_lock, (is_a(value, "RLock"),))
    if issubclass(kind, threading.local):
        return Recipe(_new_local, (kind,), dict(vars(value)), set_state=_set_local)
    if kind is sharedctypes.Synchronized:
        number = value.get_obj()
        return Recipe(_new_shared_number, (type(number), number.value))
    if kind is weakref.ref:
        return Recipe(_weak_reference, (value(),))
    if kind in weakref.ProxyTypes:
        # A proxy has no getter for its target, but hands out the target's bound methods.
        return Recipe(_weak_proxy, (value.__repr__.__self__,))
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return Recipe(kind, (), pairs=list(value.items()))
    is_tracker = package in _TRACKERS and is_a(value, _TRACKERS[package])
    if package in _LIVE_PACKAGES or is_a(value, *_LIVE_CLASSES) or is_tracker:
        raise PicklingError("it belongs to this process")
    return None


def _file_recipe(file: Any) -> Recipe:
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name) or file is getattr(sys, f"__{name}__"):
            return Recipe(getattr, (sys, name))
    is_text = type(file) is io.TextIOWrapper
    if file.writable():
        return Recipe(io.StringIO if is_text else io.BytesIO, ())
    path = os.path.abspath(file.name)
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode) or not os.path.samestat(status, os.stat(path)):
        raise PicklingError("it cannot be opened again")
    if not is_text:
        return Recipe(_reopen, (path, file.tell(), {"mode": "rb"}))
    try:
        offset = file.tell()
    except OSError:  # A text file has no offset while a loop reads its lines. Its start is at least that of a line.
        offset = 0
    return Recipe(_reopen, (path, offset, {"encoding": file.encoding, "errors": file.errors}))


def _reopen(path: str, offset: int, options: dict[str, Any]) -> Any:
    file = open(path, **options)  # noqa: SIM115
    file.seek(offset)
    return file


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def _new_local(kind: type[threading.local]) -> threading.local:
    return threading.local.__new__(kind)


def _set_local(local: threading.local, attributes: dict[str, Any]) -> None:
    vars(local).update(attributes)


def _new_shared_number(kind: Any, number: Any) -> Any:
    return sharedctypes.synchronized(kind(number), _new_lock(is_reentrant=True))


def _weak_reference(target: Any) -> weakref.ref[Any]:
    """Refer to a target, and keep it, since whatever held the original may not have been sent."""
    if target is None:
        return weakref.ref(set())
    return weakref.ref(keep_alive(target))


def _weak_proxy(target: Any) -> Any:
    return weakref.proxy(keep_alive(target))
