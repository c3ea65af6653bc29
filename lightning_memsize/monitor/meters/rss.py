"""The peak of the process's resident memory (RSS) over a span of time.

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
# A climb is a rise in RSS over consecutive samples. One that is smaller than this is the heap's noise.
_CLIMB_BYTES = MIB
# How long the thread outlives a `pause`. Phases follow each other closely, and a new thread costs more than a sample.
_LINGER_SECONDS = 0.5


class ProcessMemory:
    """A high-water mark of resident memory that can be restarted without touching the kernel's.

    `restart` begins a span, and `new_high_bytes` tells how high memory has been in it. With `samples`, a daemon thread
    runs from `restart` until `pause` or `close`. Without, only a peak that raises the kernel's mark is seen.
    """

    def __init__(self, *, samples: bool) -> None:
        self._samples = samples
        self._begin()
        _open_instances.add(self)

    def _begin(self) -> None:
        self._counters = RssCounters()
        self._sampler = _Sampler(self._counters) if self._samples else None
        self._mark_bytes = self._counters.mark_bytes()
        """The kernel's high-water mark when it was last read."""
        self._span_high_bytes = 0
        """The highest size in the present span."""
        self._highest_bytes = 0
        """The highest size since `forget_highest`, over all spans."""

    def begin_in_child(self) -> None:
        """Start afresh after a fork: the open files describe the parent, and the sampler's lock may be held forever."""
        self._counters.close()
        self._begin()

    def current_bytes(self) -> int:
        """Return resident memory now, or zero where the system does not tell."""
        return self._counters.current_bytes()

    def restart(self) -> int:
        """Begin a new span, and return the current size."""
        if self._sampler is None:
            return self.current_bytes()
        self._mark_bytes = self._counters.mark_bytes()
        self._span_high_bytes = self._sampler.restart()
        return self._span_high_bytes

    def new_high_bytes(self) -> int | None:
        """Return the span's peak if that has risen since the last call or `restart`, and otherwise None."""
        seen_bytes = 0
        inferred_bytes = 0
        if self._sampler is not None:
            seen_bytes, inferred_bytes = self._sampler.peaks()
        mark_bytes = self._counters.mark_bytes()
        if mark_bytes > self._mark_bytes:
            # The kernel's mark has risen since it was last read, so it is the exact peak.
            high_bytes = mark_bytes
        else:
            # No true peak can lie above the kernel's mark.
            inferred_bytes = min(inferred_bytes, mark_bytes)
            high_bytes = max(seen_bytes, inferred_bytes)
        self._mark_bytes = mark_bytes
        if high_bytes <= self._span_high_bytes:
            return None
        self._span_high_bytes = high_bytes
        self._highest_bytes = max(self._highest_bytes, high_bytes)
        return high_bytes

    def highest_bytes(self) -> int:
        """Return the highest size seen since `forget_highest`, or the kernel's mark where the size cannot be read."""
        return max(self._highest_bytes, self.current_bytes() or self._counters.mark_bytes())

    def forget_highest(self) -> None:
        """Have `highest_bytes` start anew."""
        self._highest_bytes = 0

    def pause(self) -> None:
        """Let the sampling thread end, unless a `restart` comes soon."""
        if self._sampler is not None:
            self._sampler.pause()

    def close(self, *, waits: bool = True) -> None:
        """Close the files and end the thread. A finalizer must not wait for that, since it may hold any lock."""
        _open_instances.discard(self)
        if self._sampler is not None:
            self._sampler.stop(waits=waits)
        self._counters.close()


class _Sampler:
    """Follows the size from a thread of its own, and from the caller's at both ends of a span.

    A spike is a climb, while a tensor is filled, and then a drop. Its top nearly always lies between two samples, and
    is inferred from the page faults since the last sample of the climb, each of which made one more page resident.
    """

    def __init__(self, counters: RssCounters) -> None:
        self._counters = counters
        # Reentrant, because a signal handler may save a checkpoint in the middle of a reading.
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._ends_at = math.inf
        """The time after which the thread ends, by `time.monotonic`."""
        # Released to stop the thread. Waiting for a bare lock runs no Python code, unlike waiting for an Event.
        self._running = threading.Lock()
        self._running.acquire()
        self._size_bytes = 0
        """The size at the last sample."""
        self._faults: int | None = None
        """The count of page faults at the last sample, where the system keeps one."""
        self._climbed_bytes = 0
        """How far the size has risen in the climb that is under way."""
        self._rose_at_cpu_seconds = 0.0
        """The process's CPU time at the last sample that showed a rise."""
        self._seen_bytes = 0
        """The highest sample since `restart`."""
        self._inferred_bytes = 0
        """The highest top of a spike that has been inferred since `restart`."""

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

    def pause(self) -> None:
        """Have the thread end shortly, unless `restart` is called first."""
        self._ends_at = time.monotonic() + _LINGER_SECONDS

    def stop(self, *, waits: bool) -> None:
        """End the thread for good, and with `waits` return only once it has ended."""
        with self._lock:
            thread = self._thread
            self._ends_at = -math.inf
            if self._running.locked():
                self._running.release()
        if waits and thread is not None:
            thread.join()

    def _run(self) -> None:
        """Take samples until the thread is to end, and more often while the size climbs towards a new top."""
        interval_seconds = _INTERVAL_SECONDS
        while not self._running.acquire(timeout=interval_seconds):
            with self._lock:
                if time.monotonic() > self._ends_at:
                    self._thread = None
                    return
                try:
                    self._sample()
                except Exception:
                    # If the counters are not merely closed, the next reading meets the same error and reports it.
                    return
                is_near_a_top = self._climbed_bytes >= _CLIMB_BYTES and self._size_bytes >= self._seen_bytes
            interval_seconds = _CLIMBING_INTERVAL_SECONDS if is_near_a_top else _INTERVAL_SECONDS

    def _sample(self) -> None:
        """Read the size, and infer the top of a spike that has ended since the last sample. Hold the lock for it."""
        faults = self._counters.faults()
        faulted_bytes = 0
        if faults is not None and self._faults is not None:
            faulted_bytes = (faults - self._faults) * mmap.PAGESIZE
            # The size cannot have risen without a fault, and only a climb that is under way needs a drop noticed.
            if not faulted_bytes and not self._climbed_bytes:
                return
        size_bytes = self._counters.current_bytes()
        rise_bytes = size_bytes - self._size_bytes
        has_freed_pages = rise_bytes < faulted_bytes
        if has_freed_pages and self._climbed_bytes >= _CLIMB_BYTES:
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
        """Return whether a standstill ends the climb. On a busy machine, it may only be a wait for a core."""
        return time.process_time() - self._rose_at_cpu_seconds > _CLIMBING_INTERVAL_SECONDS


# The instances that a forked child has to start afresh.
_open_instances: weakref.WeakSet[ProcessMemory] = weakref.WeakSet()


def _begin_in_child() -> None:
    for process in list(_open_instances):
        process.begin_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_in_child)  # Effect.SAMPLER_FORK_HANDLER
