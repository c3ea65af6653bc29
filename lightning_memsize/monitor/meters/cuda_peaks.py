"""Letting meters reset the CUDA allocator's peak counters without anybody else seeing it.

The allocator has one set of peaks for each device, and a reset is the only way to get the peak of a phase. So whatever
a meter's reset erases is carried here, and put back into all that torch reports. No call can write a peak back into the
allocator, which is why the carrying goes on after the run.
"""

from __future__ import annotations

import threading
import weakref
from functools import cache
from typing import Any

import torch

from lightning_memsize._compat import torch_peaks
from lightning_memsize._compat.torch_peaks import Read, Reset, Stats
from lightning_memsize.isolation.state import flags


class KeptPeaks:
    """The highest value of each peak in several readings of one device's statistics.

    A statistic has one of three shapes: a single counter with a "peak"; a counter for each of the pools "all",
    "small_pool" and "large_pool"; or a dict of further statistics for each private pool, as CUDA graphs have. Every
    reading goes through all statistics, so they are sorted by shape once.
    """

    def __init__(self, stats: Stats) -> None:
        self._single: dict[str, int] = {}
        self._by_pool: dict[str, dict[str, int]] = {}
        self._by_private_pool: dict[str, dict[object, KeptPeaks]] = {}
        for name, stat in stats.items():
            if not isinstance(stat, dict):
                continue
            if "peak" in stat:
                self._single[name] = stat["peak"]
            elif "all" in stat:
                self._by_pool[name] = {pool: counter["peak"] for pool, counter in stat.items()}
            else:
                self._by_private_pool[name] = {pool_id: KeptPeaks(pool_stats) for pool_id, pool_stats in stat.items()}

    def add(self, stats: Stats) -> None:
        """Raise each kept peak to the one in `stats`."""
        for name, peak in self._single.items():
            if stats[name]["peak"] > peak:
                self._single[name] = stats[name]["peak"]
        for name, pool_peaks in self._by_pool.items():
            counters = stats[name]
            for pool, peak in pool_peaks.items():
                if counters[pool]["peak"] > peak:
                    pool_peaks[pool] = counters[pool]["peak"]
        for name, private_pools in self._by_private_pool.items():
            for pool_id, pool_stats in stats[name].items():
                _keep_peaks(private_pools, pool_id, pool_stats)

    def restore(self, stats: Stats) -> None:
        """Raise each peak in `stats` to the kept one. The statistics of torch.accelerator have no private pools."""
        for name, peak in self._single.items():
            if name in stats:
                stats[name]["peak"] = max(stats[name]["peak"], peak)
        for name, pool_peaks in self._by_pool.items():
            for pool, counter in stats.get(name, {}).items():
                counter["peak"] = max(counter["peak"], pool_peaks[pool])
        for name, private_pools in self._by_private_pool.items():
            for pool_id, pool_stats in stats.get(name, {}).items():
                if pool_id in private_pools:
                    private_pools[pool_id].restore(pool_stats)


def _keep_peaks(kept: dict[Any, KeptPeaks], key: object, stats: Stats) -> None:
    """Add the peaks in `stats` to those that are kept under `key`, which is a device's index or a private pool's id."""
    if key in kept:
        kept[key].add(stats)
    else:
        kept[key] = KeptPeaks(stats)


class PeakReader:
    """One meter's own view of the peaks, which no reset by the user or by another meter disturbs."""

    def __init__(self) -> None:
        self.erased: dict[int, KeptPeaks] = {}
        """The peaks that others have reset since this reader's last `take`, by the index of their device."""
        self._shared: SharedPeaks | None = self._join()

    def __getstate__(self) -> dict[str, Any]:
        """Return the state of a copy, which joins the other readers only when used: it may be loaded without a GPU."""
        return {"erased": {}, "_shared": None}

    def _join(self) -> SharedPeaks:
        shared = shared_peaks()
        shared.add(self)
        return shared

    def take(self, index: int | None) -> Stats:
        """Return the statistics of this device, or of the current one, with the peaks since the last call.

        The statistics are empty until CUDA is initialised.
        """
        if not torch.cuda.is_initialized():
            return {}
        if index is None:
            index = torch.cuda.current_device()
        if self._shared is None:
            self._shared = self._join()
        return self._shared.take(self, index)

    def close(self) -> None:
        """Stop collecting the peaks that others reset."""
        if self._shared is not None:
            self._shared.discard(self)


class SharedPeaks:
    """Keeps the peaks that each reset erases, for every party but the one that asked for the reset.

    The parties are the meters, each with its `PeakReader`, and the user, whose reads and resets torch sends here.

    For example, a forward pass peaks at 90 MiB, and a meter reads that and resets the peak. The backward pass then
    peaks at 40 MiB. The meter's next reading is 40 MiB, but `torch.cuda.max_memory_allocated()` still gives 90 MiB,
    until the user resets the peaks too.
    """

    def __init__(self, read: Read, reset: Reset) -> None:
        self._readers: weakref.WeakSet[PeakReader] = weakref.WeakSet()
        self._read = read
        self._reset = reset
        self._carried: dict[int, KeptPeaks] = {}
        """The peaks that meters have reset since the user last did, by the index of their device."""
        # Reentrant, because a signal handler or a finalizer may read the counters in the middle of a meter's reading.
        self._lock = threading.RLock()

    def add(self, reader: PeakReader) -> None:
        """Start keeping erased peaks for a reader."""
        with self._lock:
            self._readers.add(reader)

    def discard(self, reader: PeakReader) -> None:
        """Stop keeping erased peaks for a reader."""
        with self._lock:
            self._readers.discard(reader)

    def take(self, reader: PeakReader, index: int) -> Stats:
        """Reset the device's peaks for a meter, and return the statistics that the meter has not seen yet."""
        with self._lock:
            stats = self._read(index)
            self._reset(index)  # Effect.PEAK_RESETS
            _keep_peaks(self._carried, index, stats)
            if len(self._readers) > 1:
                self._keep_for_readers(index, stats, except_for=reader)
            if index in reader.erased:
                reader.erased.pop(index).restore(stats)
            return stats

    def read_for_user(self, read: Read, index: int) -> Stats:
        """Return what torch's own `read` gives, with the peaks that meters have erased put back."""
        with self._lock:
            stats = read(index)
            if index in self._carried:
                self._carried[index].restore(stats)
            return stats

    def reset_for_user(self, reset: Reset, index: int) -> None:
        """Call torch's own `reset`, and keep what that erases for the meters."""
        # A rehearsed step or hook has not really run yet.
        if flags.rehearsing:
            return
        with self._lock:
            if self._readers and torch.cuda.is_initialized():
                self._keep_for_readers(index, self._read(index))
            reset(index)
            self._carried.pop(index, None)

    def _keep_for_readers(self, index: int, stats: Stats, except_for: PeakReader | None = None) -> None:
        for reader in list(self._readers):
            if reader is not except_for:
                _keep_peaks(reader.erased, index, stats)


# `cache` alone would let two threads each create an instance, and patch torch twice.
_creation_lock = threading.Lock()


def shared_peaks() -> SharedPeaks:
    """Return the process's one `SharedPeaks`. From the first call on, torch's readers go through that object."""
    with _creation_lock:
        return _create()


@cache
def _create() -> SharedPeaks:
    peaks = SharedPeaks(*torch_peaks.allocator_functions())
    torch_peaks.intercept(peaks.read_for_user, peaks.reset_for_user)
    return peaks
