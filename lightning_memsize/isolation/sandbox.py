"""Keeping a rehearsal's effects inside it: random states, output, patches and a time limit."""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import gc
import logging
import random
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from lightning_memsize.process.effects import Effect
from lightning_memsize.process.patching import ignore, patch

SECONDS_PER_BATCH = 60
OPS_PER_BATCH = 500_000

_local = threading.local()
# Patches are process-wide, so two threads must not put them on and take them off in different orders.
_one_at_a_time = threading.Lock()


class Untraceable(Exception):
    """The step does something that a rehearsal cannot follow. The message completes "could not be traced: "."""


class CutOff(BaseException):
    """A batch took too long. Not an Exception, so that a retry loop in the user's code cannot swallow it."""


def is_rehearsing() -> bool:
    """Whether the calling code is being rehearsed on tensors without memory, rather than really run."""
    return getattr(_local, "rehearsing", False)


@contextlib.contextmanager
def isolated_rng() -> Iterator[None]:
    """Restore the Python, NumPy and torch random states on the way out."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # Effect.REWOUND_RNG
    # Asking for the state of a GPU that is not in use yet would start CUDA, which breaks forking launchers.
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _print(original: Callable[..., None], *args: Any, file: Any = None, **kwargs: Any) -> None:
    if file not in (None, sys.stdout, sys.stderr):
        original(*args, file=file, **kwargs)


def _set_determinism(mode: int) -> None:
    if mode != torch.get_deterministic_debug_mode():  # Setting it also overwrites a setting of the compiler's.
        torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Mark this thread as rehearsing, silence it, and restore the global state that a step commonly changes."""
    if is_rehearsing():
        raise Untraceable("it asks for an estimate itself")
    with _one_at_a_time, contextlib.ExitStack() as stack:
        stack.enter_context(isolated_rng())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # Effect.NO_WARNINGS
        stack.enter_context(patch(Effect.SILENCE, builtins, "print", _print))
        for owner, name in (
            (logging.Logger, "handle"),
            (torch, "save"),
            (torch.cuda, "manual_seed"),
            (torch.cuda, "manual_seed_all"),
        ):
            stack.enter_context(patch(Effect.SILENCE, owner, name, ignore))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_anomaly_enabled, torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
        stack.callback(_set_determinism, torch.get_deterministic_debug_mode())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Effect.FORCE_EAGER
        stack.enter_context(torch.jit.optimized_execution(False))
        if not gc.get_freeze_count():
            # Collections then visit only the rehearsal's own objects, not everything that the process imported.
            stack.callback(gc.unfreeze)
            gc.freeze()  # Effect.FROZEN_HEAP
        stack.callback(setattr, _local, "rehearsing", False)
        _local.rehearsing = True
        yield


class Watchdog:
    """Raises CutOff in the rehearsing thread when a batch overruns, even in a loop that runs no op."""

    def __init__(self) -> None:
        self._thread_id = ctypes.c_ulong(threading.get_ident())
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lightning-memsize-watchdog", daemon=True)
        self.restart()

    def restart(self) -> None:
        self._deadline = time.monotonic() + SECONDS_PER_BATCH
        self._ops_left = OPS_PER_BATCH

    def count_op(self) -> None:
        self._ops_left -= 1
        if self._ops_left < 0:
            raise CutOff

    def _watch(self) -> None:
        # Effect.TIME_LIMIT. It repeats, because an exception that lands in a finalizer is dropped.
        while not self._done.wait(max(self._deadline - time.monotonic(), 1.0)):
            if time.monotonic() >= self._deadline:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(self._thread_id, ctypes.py_object(CutOff))

    def __enter__(self) -> Watchdog:
        self.restart()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()
