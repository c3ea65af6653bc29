"""The peak of the process's resident memory (RSS) over a stretch of time.

The kernel's high-water mark is exact, but shows only a peak that is the highest in the life of the process. Resetting
the mark would falsify `ru_maxrss` and `time -v`, so lower peaks come from a thread that samples the size.
"""

import math
import mmap
import os
import threading
import time
import weakref

from lightning_memsize.monitor.meters.rss_counters import RssCounters
from lightning_memsize.units import MIB

# Each sample takes the GIL from the training thread. docs/monitoring.md has what these intervals cost and catch.
_INTERVAL_SECONDS = 0.010
_CLIMBING_INTERVAL_SECONDS = 0.002
# A smaller rise is the heap's noise.
_CLIMB_BYTES = MIB
# Phases follow each other closely, and starting a thread costs more than a sample.
_LINGER_SECONDS = 0.5


class ProcessMemory:
    """A high-water mark of resident memory that can be restarted without touching the kernel's.

    `restart` begins a stretch, and `new_high_bytes` tells how high memory has been in it. With `samples`, a daemon
    thread runs from `restart` until `rest` or `close`. Without, only a peak that raises the kernel's mark is seen.
    """

    def __init__(self, *, samples: bool) -> None:
        self._samples = samples
        self._begin()
        _open.add(self)

    def _begin(self) -> None:
        self._counters = RssCounters()
        self._sampler = _Sampler(self._counters) if self._samples else None
        self._mark_bytes = self._counters.mark_bytes()
        self._high_bytes = 0
        self._highest_bytes = 0

    def begin_in_child(self) -> None:
        """Start afresh after a fork: the open files describe the parent, and the sampler's lock may be held forever."""
        self._counters.close()
        self._begin()

    def current_bytes(self) -> int:
        """Return resident memory now, or zero where the system does not tell."""
        return self._counters.current_bytes()

    def restart(self) -> int:
        """Begin a new stretch, and return the current size."""
        if self._sampler is None:
            return self.current_bytes()
        self._mark_bytes = self._counters.mark_bytes()
        self._high_bytes = self._sampler.restart()
        return self._high_bytes

    def new_high_bytes(self) -> int:
        """Return the stretch's peak if that has risen since the last call or `restart`, and otherwise zero."""
        seen_bytes = inferred_bytes = 0
        if self._sampler is not None:
            seen_bytes, inferred_bytes = self._sampler.peaks()
        mark_bytes = self._counters.mark_bytes()
        sampled_bytes = max(seen_bytes, min(inferred_bytes, mark_bytes))
        high_bytes = mark_bytes if mark_bytes > self._mark_bytes else sampled_bytes
        self._mark_bytes = mark_bytes
        if high_bytes <= self._high_bytes:
            return 0
        self._high_bytes = high_bytes
        self._highest_bytes = max(self._highest_bytes, high_bytes)
        return high_bytes

    def highest_bytes(self) -> int:
        """Return the highest size seen since `forget`, or the kernel's mark where the size cannot be read."""
        return max(self._highest_bytes, self.current_bytes() or self._counters.mark_bytes())

    def forget(self) -> None:
        self._highest_bytes = 0

    def rest(self) -> None:
        """Let the sampling thread end, unless a `restart` comes soon."""
        if self._sampler is not None:
            self._sampler.rest()

    def close(self, *, waits: bool = True) -> None:
        """Close the files and end the thread. A finalizer must not wait for that, since it may hold any lock."""
        _open.discard(self)
        if self._sampler is not None:
            self._sampler.stop(waits=waits)
        self._counters.close()


class _Sampler:
    """Follows the size from a thread of its own, and from the caller's at both ends of a stretch.

    A spike is a climb, while a tensor is filled, and then a drop. Its top nearly always lies between two samples, and
    is inferred from the page faults since the last sample of the climb, each of which made one more page resident.
    """

    def __init__(self, counters: RssCounters) -> None:
        self._counters = counters
        # Reentrant, because a signal handler may save a checkpoint in the middle of a lap.
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._ends_at = math.inf
        # Released to stop the thread. Waiting for a bare lock runs no Python code, unlike waiting for an Event.
        self._running = threading.Lock()
        self._running.acquire()
        self._size_bytes = 0
        self._faults: int | None = None
        self._climbed_bytes = 0
        self._rose_at_cpu_seconds = 0.0
        self._seen_bytes = 0
        self._inferred_bytes = 0

    def restart(self) -> int:
        """Forget the peaks, see to it that the thread runs, and return the current size."""
        with self._lock:
            self._ends_at = math.inf
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="lightning-memsize-rss", daemon=True)
                thread.start()  # Effect.RSS_SAMPLER
                self._thread = thread
            self._faults = self._counters.faults()
            self._size_bytes = self._counters.current_bytes()
            self._seen_bytes = self._size_bytes
            self._inferred_bytes = 0
            self._climbed_bytes = 0
            return self._size_bytes

    def peaks(self) -> tuple[int, int]:
        """Return the highest sample since `restart`, and the highest top that was inferred."""
        with self._lock:
            if self._thread is not None:
                self._sample()
            return self._seen_bytes, self._inferred_bytes

    def rest(self) -> None:
        self._ends_at = time.monotonic() + _LINGER_SECONDS

    def stop(self, *, waits: bool) -> None:
        with self._lock:
            thread = self._thread
            self._ends_at = -math.inf
            if self._running.locked():
                self._running.release()
        if waits and thread is not None:
            thread.join()

    def _run(self) -> None:
        interval_seconds = _INTERVAL_SECONDS
        while not self._running.acquire(timeout=interval_seconds):
            with self._lock:
                if time.monotonic() > self._ends_at:
                    self._thread = None
                    return
                try:
                    self._sample()
                except Exception:
                    # If the counters are not merely closed, the next lap meets the same error and reports it.
                    return
                is_near_a_top = self._climbed_bytes >= _CLIMB_BYTES and self._size_bytes >= self._seen_bytes
            interval_seconds = _CLIMBING_INTERVAL_SECONDS if is_near_a_top else _INTERVAL_SECONDS

    def _sample(self) -> None:
        faults = self._counters.faults()
        faulted_bytes = 0
        if faults is not None and self._faults is not None:
            faulted_bytes = (faults - self._faults) * mmap.PAGESIZE
            if not faulted_bytes and not self._climbed_bytes:
                return
        size_bytes = self._counters.current_bytes()
        rise_bytes = size_bytes - self._size_bytes
        if self._climbed_bytes >= _CLIMB_BYTES and rise_bytes < faulted_bytes:
            # Some of the faults may have come after the drop, so no more is believed than the climb that was seen.
            top_bytes = self._size_bytes + min(faulted_bytes, self._climbed_bytes)
            self._inferred_bytes = max(self._inferred_bytes, top_bytes)
        if rise_bytes > 0:
            self._climbed_bytes += rise_bytes
            self._rose_at_cpu_seconds = time.process_time()
        elif rise_bytes < 0 or faulted_bytes or self._has_worked_since_rise():
            self._climbed_bytes = 0
        self._seen_bytes = max(self._seen_bytes, size_bytes)
        self._size_bytes = size_bytes
        self._faults = faults

    def _has_worked_since_rise(self) -> bool:
        """Return whether a pause is the end of a climb. On a busy machine, it may only be a wait for a core."""
        return time.process_time() - self._rose_at_cpu_seconds > _CLIMBING_INTERVAL_SECONDS


_open: weakref.WeakSet[ProcessMemory] = weakref.WeakSet()


def _begin_in_child() -> None:
    for process in list(_open):
        process.begin_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_in_child)  # Effect.SAMPLER_FORK_HANDLER
