"""This module patches the calls by which code in a sealed process would reach outside that process.

With the patches, ordinary code goes on without its output, workers and other threads, or stops at once and says why.
None of them protects anything: the seal does that. They last for as long as the process does. The functions under
`functools.cache` patch only on their first call, in this process or in the one that it was forked from.
"""

import bdb
import builtins
import functools
import logging
import os
import queue
import socket
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch.utils.data import DataLoader

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_loaders import WITHOUT_WORKERS, copy_loader
from lightning_memsize._compat.patching import ignore, patch
from lightning_memsize.isolation.state import Escape, refuse

TRACKERS = ("wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "tensorboardX")
"""The packages of experiment trackers."""
LONGEST_WAIT_SECONDS = 10.0
"""The longest that a sealed process sleeps, or waits for another thread, in one call."""

# A tracker's functions that send something have names which start with one of these.
_TRACKER_FUNCTION_PREFIXES = ("log", "watch", "save", "alert")

# The parent's streams and tracing hooks are kept alive here, so that they are never flushed or finalized in a fork.
_replaced_objects: list[object] = []


def silence_output() -> None:
    """Have printing, logging, warnings, debuggers and experiment trackers do nothing, and `input` raise Escape."""
    _replaced_objects.extend((sys.stdin, sys.stdout, sys.stderr, sys.gettrace(), sys.getprofile()))
    sys.stdin = open(os.devnull)  # noqa: SIM115
    sys.stdout = open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: SIM115
    sys.stderr = sys.stdout
    logging.disable()
    warnings.simplefilter("ignore")
    sys.settrace(None)
    sys.setprofile(None)
    patch(Effect.SILENCE, sys, "breakpointhook", ignore)
    patch(Effect.SILENCE, bdb.Bdb, "set_trace", ignore)
    patch(Effect.SILENCE, builtins, "input", refuse("waits for input"))
    for package in TRACKERS:
        if tracker := sys.modules.get(package):
            _silence_tracker_functions(tracker)
            if run_class := vars(tracker).get("Run"):
                _silence_tracker_functions(run_class)


def _silence_tracker_functions(owner: Any) -> None:
    """Have the functions that send something do nothing, in a tracker's module or in its `Run` class."""
    for name, value in list(vars(owner).items()):
        is_function = callable(value) and not isinstance(value, type)
        if is_function and name.startswith(_TRACKER_FUNCTION_PREFIXES):
            patch(Effect.SILENCE, owner, name, ignore)


@functools.cache
def refuse_network() -> None:
    """End the rehearsal at its first use of the network, before a library can spend minutes trying again."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    if hub_constants := sys.modules.get("huggingface_hub.constants"):  # The variable is read only on import.
        vars(hub_constants)["HF_HUB_OFFLINE"] = True
    raise_escape = refuse("uses the network")
    patch(Effect.OFFLINE, socket, "getaddrinfo", raise_escape)
    for name in ("connect", "connect_ex", "sendto"):
        patch(Effect.OFFLINE, socket.socket, name, raise_escape)


@functools.cache
def refuse_subprocesses() -> None:
    """Have `subprocess` and `os.system` fail, for a system on which a new process could still use the network."""
    raise_permission_error = _deny("a rehearsal cannot start a process on this system")
    patch(Effect.OFFLINE, subprocess.Popen, "__init__", raise_permission_error)
    patch(Effect.OFFLINE, os, "system", raise_permission_error)


@functools.cache
def refuse_ports() -> None:
    """Have binding a socket fail, for a system that would allow it.

    The rehearsal does not end there, since libraries such as urllib3 try it on import, and do without.
    """
    patch(Effect.OFFLINE, socket.socket, "bind", _deny("a rehearsal cannot open a port"))


def _deny(message: str) -> Callable[..., None]:
    """Return a replacement that raises PermissionError, as a system that refuses the call would."""

    def raise_permission_error(*args: Any, **kwargs: Any) -> None:
        raise PermissionError(message)

    return raise_permission_error


@functools.cache
def load_without_workers() -> None:
    """Have every DataLoader read on the calling thread, since its workers would need shared memory."""

    def iterate_without_workers(original: Callable[..., Any], loader: DataLoader) -> Any:
        return original(copy_loader(loader, **WITHOUT_WORKERS))

    patch(Effect.NO_WORKERS, DataLoader, "__iter__", iterate_without_workers)


@functools.cache
def avoid_waiting_for_threads() -> None:
    """Keep the calling thread from waiting for others, since a fork has none of its parent's threads.

    A thread pool's work is done at once, no queue is ever full, and no sleep or wait exceeds `LONGEST_WAIT_SECONDS`.
    """
    patch(Effect.NO_OTHER_THREADS, ThreadPoolExecutor, "submit", _run_at_once)
    patch(Effect.NO_OTHER_THREADS, ThreadPoolExecutor, "shutdown", ignore)
    patch(Effect.NO_OTHER_THREADS, queue.Queue, "put", _put_without_waiting)
    patch(Effect.NO_OTHER_THREADS, queue.Queue, "join", ignore)
    patch(Effect.NO_OTHER_THREADS, threading.Condition, "wait", _wait_briefly)
    patch(Effect.NO_OTHER_THREADS, time, "sleep", _sleep_briefly)


def _run_at_once(submit: Any, pool: Any, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
    """Replace `ThreadPoolExecutor.submit`: do the work on this thread, and return a future that is done."""
    future: Future[Any] = Future()
    try:
        future.set_result(work(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


def _put_without_waiting(put: Callable[..., None], items: "queue.Queue[Any]", item: Any, *args: Any, **_: Any) -> None:
    """Replace `Queue.put`: add the item even if the queue is full."""
    size_limit = items.maxsize
    items.maxsize = 0  # To a Queue, this means no limit.
    try:
        put(items, item)
    finally:
        items.maxsize = size_limit


def _wait_briefly(wait: Callable[..., bool], condition: threading.Condition, timeout: float | None = None) -> bool:
    """Replace `Condition.wait`, on which events, queues and futures are built: raise Escape in place of a long wait."""
    if timeout is not None and timeout <= LONGEST_WAIT_SECONDS:
        return wait(condition, timeout)
    was_notified = wait(condition, LONGEST_WAIT_SECONDS)
    if not was_notified:
        raise Escape("waits for another thread")
    return True


def _sleep_briefly(sleep: Callable[[float], None], seconds: float) -> None:
    return sleep(min(seconds, LONGEST_WAIT_SECONDS))
