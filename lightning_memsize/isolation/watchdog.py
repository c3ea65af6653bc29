"""This module limits the time and the number of ops that one batch of a rehearsal may take."""

from __future__ import annotations

import ctypes
import signal
import sys
import threading
import time

from lightning_memsize.isolation.state import CutOff, flags

SECONDS_PER_BATCH = 60
OPS_PER_BATCH = 500_000
# Code in C that never returns cannot be made to raise. After this much more processor time, its process is ended.
_EXTRA_CPU_SECONDS = 30
_CHECK_INTERVAL_SECONDS = 1.0


class Watchdog:
    """A context manager that raises CutOff in the rehearsing thread when a batch overruns.

    The rehearsing thread is the one that makes the Watchdog. It calls `restart` before each batch or hook. There are
    three limits, for three kinds of endless code:

    - `count_op` raises after `OPS_PER_BATCH` ops.
    - A second thread raises in the rehearsing one once the time is up, which also ends a Python loop that runs no op.
    - Except on Windows, a timer of the kernel ends the whole process if it keeps computing in C.
    """

    def __init__(self) -> None:
        self._watched_thread_id = ctypes.c_ulong(threading.get_ident())
        self._is_done = threading.Event()
        self._planning_deadline = flags.deadline
        self._thread = threading.Thread(target=self._watch, name="lightning-memsize-watchdog", daemon=True)
        self.restart()

    def restart(self, seconds: float | None = None) -> None:
        """Allow `OPS_PER_BATCH` more ops, and this much more time or else `SECONDS_PER_BATCH`, within the deadline."""
        if seconds is None:
            seconds = SECONDS_PER_BATCH
        self._deadline = min(time.monotonic() + seconds, self._planning_deadline)
        self._ops_left = OPS_PER_BATCH
        if self._thread.is_alive():
            _start_kill_timer(seconds + _EXTRA_CPU_SECONDS)

    def count_op(self) -> None:
        """Count one op, and raise CutOff if the batch has had too many."""
        self._ops_left -= 1
        if self._ops_left < 0:
            raise CutOff

    def _watch(self) -> None:
        # CutOff is raised again and again, because an exception that lands in a finalizer is dropped.
        while not self._is_done.wait(_CHECK_INTERVAL_SECONDS):
            if time.monotonic() >= self._deadline:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(self._watched_thread_id, ctypes.py_object(CutOff))

    def __enter__(self) -> Watchdog:
        self._thread.start()
        self.restart()
        return self

    def __exit__(self, *exception: object) -> None:
        _stop_kill_timer()
        self._is_done.set()
        self._thread.join()


def _start_kill_timer(cpu_seconds: float) -> None:
    """Have the kernel send SIGPROF, which ends this process, once the process has used this much more CPU time."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def _stop_kill_timer() -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, 0)
