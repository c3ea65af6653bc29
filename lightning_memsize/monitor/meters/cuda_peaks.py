"""Lets meters reset the CUDA allocator's peak counters without anybody else seeing it.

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
from lightning_memsize.isolation.state import is_rehearsing


class Peaks:
    """The highest value of each peak in several readings of one device's statistics."""

    def __init__(self, stats: Stats) -> None:
        # Each lap goes through all of these, so they are sorted by their shape once.
        self._plain: dict[str, int] = {}
        self._by_pool: dict[str, dict[str, int]] = {}
        self._by_private_pool: dict[str, dict[object, Peaks]] = {}
        for name, part in stats.items():
            if not isinstance(part, dict):
                continue
            if "peak" in part:
                self._plain[name] = part["peak"]
            elif "all" in part:
                self._by_pool[name] = {pool: stat["peak"] for pool, stat in part.items()}
            else:
                self._by_private_pool[name] = {key: Peaks(pool) for key, pool in part.items()}

    def add(self, stats: Stats) -> None:
        """Raise each kept peak to the one in `stats`."""
        for name, peak in self._plain.items():
            if stats[name]["peak"] > peak:
                self._plain[name] = stats[name]["peak"]
        for name, peaks in self._by_pool.items():
            part = stats[name]
            for pool, peak in peaks.items():
                if part[pool]["peak"] > peak:
                    peaks[pool] = part[pool]["peak"]
        for name, private_pools in self._by_private_pool.items():
            for key, private_pool in stats[name].items():
                _keep(private_pools, key, private_pool)

    def restore(self, stats: Stats) -> None:
        """Raise each peak in `stats` to the kept one. The statistics of torch.accelerator have no private pools."""
        for name, peak in self._plain.items():
            if name in stats:
                stats[name]["peak"] = max(stats[name]["peak"], peak)
        for name, peaks in self._by_pool.items():
            for pool, stat in stats.get(name, {}).items():
                stat["peak"] = max(stat["peak"], peaks[pool])
        for name, private_pools in self._by_private_pool.items():
            for key, private_pool in stats.get(name, {}).items():
                if key in private_pools:
                    private_pools[key].restore(private_pool)


def _keep(kept: dict[Any, Peaks], key: object, stats: Stats) -> None:
    if key in kept:
        kept[key].add(stats)
    else:
        kept[key] = Peaks(stats)


class PeakReader:
    """One meter's own view of the peaks, which no reset by the user or by another meter disturbs."""

    def __init__(self) -> None:
        self.erased: dict[int, Peaks] = {}
        """For each device, the peaks that others have reset since this reader's last `take`."""
        self._shared: SharedPeaks | None = self._join()

    def __getstate__(self) -> dict[str, Any]:
        """A copy joins the other readers only when it is used, since it may be loaded where there is no GPU."""
        return {"erased": {}, "_shared": None}

    def _join(self) -> SharedPeaks:
        shared = shared_peaks()
        shared.add(self)
        return shared

    def take(self, index: int | None) -> Stats:
        """Return the statistics of this device, or of the current one, with the peaks since the last call."""
        if not torch.cuda.is_initialized():
            return {}
        if index is None:
            index = torch.cuda.current_device()
        if self._shared is None:
            self._shared = self._join()
        return self._shared.take(self, index)

    def close(self) -> None:
        if self._shared is not None:
            self._shared.discard(self)


class SharedPeaks:
    """Keeps the peaks that each reset erases, for every party but the one that asked for the reset."""

    def __init__(self, read: Read, reset: Reset) -> None:
        self._readers: weakref.WeakSet[PeakReader] = weakref.WeakSet()
        self._read = read
        self._reset = reset
        # For each device, the peaks that meters have reset since the user last did.
        self._carried: dict[int, Peaks] = {}
        # Reentrant, because a signal handler or a finalizer may read the counters in the middle of a lap.
        self._lock = threading.RLock()

    def add(self, reader: PeakReader) -> None:
        with self._lock:
            self._readers.add(reader)

    def discard(self, reader: PeakReader) -> None:
        with self._lock:
            self._readers.discard(reader)

    def take(self, reader: PeakReader, index: int) -> Stats:
        """Reset the device's peaks for a meter, and return the statistics that the meter has not seen yet."""
        with self._lock:
            stats = self._read(index)
            self._reset(index)  # Effect.PEAK_RESETS
            _keep(self._carried, index, stats)
            if len(self._readers) > 1:
                self._tell_readers(index, stats, but=reader)
            if index in reader.erased:
                reader.erased.pop(index).restore(stats)
            return stats

    def read_for_user(self, read: Read, index: int) -> Stats:
        with self._lock:
            stats = read(index)
            if index in self._carried:
                self._carried[index].restore(stats)
            return stats

    def reset_for_user(self, reset: Reset, index: int) -> None:
        # A rehearsed step or hook has not really run yet.
        if is_rehearsing():
            return
        with self._lock:
            if self._readers and torch.cuda.is_initialized():
                self._tell_readers(index, self._read(index))
            reset(index)
            self._carried.pop(index, None)

    def _tell_readers(self, index: int, stats: Stats, but: PeakReader | None = None) -> None:
        for reader in list(self._readers):
            if reader is not but:
                _keep(reader.erased, index, stats)


_creating = threading.Lock()


def shared_peaks() -> SharedPeaks:
    """Return the process's one `SharedPeaks`. From the first call on, torch's readers go through that object."""
    with _creating:
        return _create()


@cache
def _create() -> SharedPeaks:
    peaks = SharedPeaks(*torch_peaks.allocator_functions())
    torch_peaks.intercept(peaks.read_for_user, peaks.reset_for_user)
    return peaks
