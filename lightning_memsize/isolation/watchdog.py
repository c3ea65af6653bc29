"""The limits on one batch of a rehearsal."""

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
_LAST_CPU_SECONDS = 30


class Watchdog:
    """Raises CutOff in the rehearsing thread when a batch overruns, even in a loop that runs no op."""

    def __init__(self) -> None:
        self._thread_id = ctypes.c_ulong(threading.get_ident())
        self._done = threading.Event()
        self._last_moment = flags.deadline
        self._thread = threading.Thread(target=self._watch, name="lightning-memsize-watchdog", daemon=True)
        self.restart()

    def restart(self, seconds: float | None = None) -> None:
        seconds = seconds or SECONDS_PER_BATCH
        self._deadline = min(time.monotonic() + seconds, self._last_moment)
        self._ops_left = OPS_PER_BATCH
        if self._thread.is_alive():
            _end_process_after(seconds + _LAST_CPU_SECONDS)

    def count_op(self) -> None:
        self._ops_left -= 1
        if self._ops_left < 0:
            raise CutOff

    def _watch(self) -> None:
        # It repeats, because an exception that lands in a finalizer is dropped.
        while not self._done.wait(1.0):
            if time.monotonic() >= self._deadline:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(self._thread_id, ctypes.py_object(CutOff))

    def __enter__(self) -> Watchdog:
        self._thread.start()
        self.restart()
        return self

    def __exit__(self, *exception: object) -> None:
        _end_process_after(0)
        self._done.set()
        self._thread.join()


def _end_process_after(cpu_seconds: float) -> None:
    """Set the kernel's timer, whose signal ends the process. Zero stops the timer."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
