"""Keeping a rehearsal's effects inside it. This puts the folder's parts together, and adds silence and a time limit."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import ctypes
import logging
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from lightning_memsize._compat.one_time import first_import, one_time_messages
from lightning_memsize.isolation.files import mute, throwaway_files
from lightning_memsize.isolation.heap import collect_if_due, frozen_heap
from lightning_memsize.isolation.journal import Journal
from lightning_memsize.isolation.outside import no_way_out
from lightning_memsize.isolation.randomness import isolated_rng
from lightning_memsize.isolation.state import CutOff, Untraceable, fence, fenced_patch, flags, is_rehearsing
from lightning_memsize.isolation.switches import own_switches
from lightning_memsize.isolation.threads import is_called_by_user, one_thread
from lightning_memsize.process.effects import Effect
from lightning_memsize.process.patching import ignore, patch

SECONDS_PER_BATCH = 60
OPS_PER_BATCH = 500_000

# Patches are process-wide, so two threads must not put them on and take them off in different orders.
_one_at_a_time = threading.Lock()


class _OnThisThread:
    """In place of a warning filter's pattern."""

    pattern = ""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread


@contextlib.contextmanager
def no_warnings() -> Iterator[None]:
    """Drop this thread's warnings, without using up those that are given only once."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filters.insert(0, ("ignore", _OnThisThread(), Warning, None, 0))  # type: ignore[attr-defined]
        for owner, name in one_time_messages():
            stack.enter_context(patch(Effect.NO_WARNINGS, owner, name, ignore))
        stack.callback(torch.set_warn_always, torch.is_warn_always_enabled())
        torch.set_warn_always(True)  # Effect.WARN_ALWAYS
        yield


def _import(journal: Journal, load: Callable[..., Any], name: str, *args: Any) -> Any:
    """An import happens only once, so it happens for real."""
    if name in sys.modules:
        return load(name, *args)
    with fence(up=False), journal.lasting():
        return load(name, *args)


def _print(original: Callable[..., None], *args: Any, file: Any = None, **kwargs: Any) -> None:
    if file not in (None, sys.stdout, sys.stderr):
        original(*args, file=file, **kwargs)


def _unless_users(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A handler of the user's would outlive the rehearsal that it refers to."""
    return args[0] if is_called_by_user() else original(*args, **kwargs)


@contextlib.contextmanager
def isolated(folder: str | None = None) -> Iterator[Journal]:
    """Mark this thread as rehearsing, and cut it off from the world. Show the journal whatever it shares.

    The files that it writes are kept inside `folder`, for a fork that will not live to remove them.
    """
    if is_rehearsing():
        raise Untraceable("it asks for an estimate itself")
    collect_if_due()
    with _one_at_a_time, contextlib.ExitStack() as stack:
        for part in (isolated_rng, no_warnings, partial(throwaway_files, folder), no_way_out, one_thread):
            stack.enter_context(part())
        journal = stack.enter_context(contextlib.closing(Journal()))
        stack.enter_context(fenced_patch(Effect.REAL_IMPORTS, *first_import(), partial(_import, journal)))
        stack.enter_context(patch(Effect.SILENCE, builtins, "print", _print))
        for stream in {sys.stdout, sys.stderr} - {None}:
            mute(stream, stack)
        for owner, name in (
            (logging.Logger, "handle"),
            (torch, "save"),
            (torch.cuda, "manual_seed"),
            (torch.cuda, "manual_seed_all"),
        ):
            stack.enter_context(patch(Effect.SILENCE, owner, name, ignore))
        for owner, name in ((logging.Logger, "addHandler"), (atexit, "register"), (signal, "signal")):
            stack.enter_context(fenced_patch(Effect.SILENCE, owner, name, _unless_users))
        stack.enter_context(own_switches())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Effect.FORCE_EAGER
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.enter_context(frozen_heap())
        stack.callback(setattr, flags, "rehearsing", False)
        flags.rehearsing = True
        stack.enter_context(fence(up=True))
        yield journal


class Watchdog:
    """Raises CutOff in the rehearsing thread when a batch overruns, even in a loop that runs no op."""

    def __init__(self) -> None:
        self._thread_id = ctypes.c_ulong(threading.get_ident())
        self._done, self._last_moment = threading.Event(), flags.deadline
        self._thread = threading.Thread(target=self._watch, name="lightning-memsize-watchdog", daemon=True)
        self.restart()

    def restart(self, seconds: float | None = None) -> None:
        self._deadline = min(time.monotonic() + (seconds or SECONDS_PER_BATCH), self._last_moment)
        self._ops_left = OPS_PER_BATCH

    def count_op(self) -> None:
        self._ops_left -= 1
        if self._ops_left < 0:
            raise CutOff

    def _watch(self) -> None:
        # Effect.TIME_LIMIT. It repeats, because an exception that lands in a finalizer is dropped.
        while not self._done.wait(1.0):
            if time.monotonic() >= self._deadline:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(self._thread_id, ctypes.py_object(CutOff))

    def __enter__(self) -> Watchdog:
        self.restart()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()
