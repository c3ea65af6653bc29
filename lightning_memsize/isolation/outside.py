"""Conveniences in a sealed process, with which ordinary code goes on, or stops at once and says why.

None of them protects anything: the seal does that. They last for as long as the process does.
"""

import bdb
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
LONGEST_WAIT_SECONDS = 10.0

# The parent's streams are never flushed or closed here.
_inherited_streams: list[object] = []


def fall_silent() -> None:
    """Have printing, logging, warnings, debuggers and experiment trackers do nothing."""
    _inherited_streams.extend((sys.stdin, sys.stdout, sys.stderr))
    sys.stdin = open(os.devnull)  # noqa: SIM115
    sys.stdout = sys.stderr = open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: SIM115
    logging.disable()
    warnings.simplefilter("ignore")
    sys.settrace(None)
    sys.setprofile(None)
    patch(Effect.SILENCE, sys, "breakpointhook", ignore)
    patch(Effect.SILENCE, bdb.Bdb, "set_trace", ignore)
    patch(Effect.SILENCE, sys.modules["builtins"], "input", refuse("waits for input"))
    for tracker in filter(None, map(sys.modules.get, TRACKERS)):
        for owner in filter(None, (tracker, vars(tracker).get("Run"))):
            for name, value in list(vars(owner).items()):
                is_function = callable(value) and not isinstance(value, type)
                if is_function and name.startswith(("log", "watch", "save", "alert")):
                    patch(Effect.SILENCE, owner, name, ignore)


@functools.cache
def stay_offline() -> None:
    """End the rehearsal at its first use of the network, before a library can spend minutes trying again."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    if hub_settings := sys.modules.get("huggingface_hub.constants"):
        vars(hub_settings)["HF_HUB_OFFLINE"] = True
    stop = refuse("uses the network")
    patch(Effect.OFFLINE, socket, "getaddrinfo", stop)
    for name in ("connect", "connect_ex", "sendto"):
        patch(Effect.OFFLINE, socket.socket, name, stop)


@functools.cache
def start_no_processes() -> None:
    """This is for a system on which a new process could still use the network."""

    def refused(*args: Any, **kwargs: Any) -> None:
        raise PermissionError("a rehearsal cannot start a process on this system")

    patch(Effect.OFFLINE, subprocess.Popen, "__init__", refused)
    patch(Effect.OFFLINE, os, "system", refused)


@functools.cache
def load_without_workers() -> None:
    """Have every DataLoader read on the calling thread, since its workers would need shared memory."""

    def iterate(original: Callable[..., Any], loader: DataLoader) -> Any:
        return original(copy_loader(loader, **WITHOUT_WORKERS))

    patch(Effect.NO_WORKERS, DataLoader, "__iter__", iterate)


@functools.cache
def do_without_other_threads() -> None:
    """A fork has none of its parent's threads. So a pool's work is done at once, and no queue is ever full."""
    replacements: dict[tuple[Any, str], Callable[..., Any]] = {
        (ThreadPoolExecutor, "submit"): _run_at_once,
        (ThreadPoolExecutor, "shutdown"): ignore,
        (queue.Queue, "put"): _put_without_waiting,
        (queue.Queue, "join"): ignore,
        (threading.Condition, "wait"): _wait_briefly,
        (time, "sleep"): lambda sleep, seconds: sleep(min(seconds, LONGEST_WAIT_SECONDS)),
    }
    for (owner, name), replacement in replacements.items():
        patch(Effect.NO_OTHER_THREADS, owner, name, replacement)


def _run_at_once(submit: Any, pool: Any, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
    future: Future[Any] = Future()
    try:
        future.set_result(work(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


def _put_without_waiting(put: Callable[..., None], items: "queue.Queue[Any]", item: Any, *args: Any, **_: Any) -> None:
    limit = items.maxsize
    items.maxsize = 0
    try:
        put(items, item)
    finally:
        items.maxsize = limit


def _wait_briefly(wait: Callable[..., bool], condition: threading.Condition, timeout: float | None = None) -> bool:
    if timeout is not None and timeout <= LONGEST_WAIT_SECONDS:
        return wait(condition, timeout)
    if not wait(condition, LONGEST_WAIT_SECONDS):
        raise Escape("waits for another thread")
    return True
