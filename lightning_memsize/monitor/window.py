"""The worst values between two writes to the loggers, on one rank and across ranks."""

from __future__ import annotations

import itertools
import json
import time
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_memsize._compat.lightning_run import default_store

# How long rank zero waits for the other ranks' windows. A rank that is later than this goes into the next write, and is
# not waited for again until it has caught up.
_WAIT_SECONDS = 2.0
# The same for the last write of a run, which waits for every rank.
_LAST_WAIT_SECONDS = 10.0
_POLL_SECONDS = 1e-4

# Every rank starts the same runs in the same order, so a run gets the same number on all ranks.
_run_numbers = itertools.count()


@dataclass
class Window:
    """The worst values since the last write to the loggers."""

    peaks: dict[str, int] = field(default_factory=dict)
    """The highest peak of each phase that ran, in bytes."""
    reserved_bytes: int = 0
    """The most that the allocator held."""
    host_rss_bytes: int = 0
    """The highest resident memory of the process."""
    host_bytes: int = 0
    """The host memory of the process and its loader workers, at the latest reading."""
    host_worker_bytes: int = 0
    """The workers' part of that."""
    host_headroom_bytes: int | None = None
    """The room that was left on the host, or None if it was not read."""
    headroom_bytes: int | None = None
    """The room that was left on the device or under the budget, or None if it was not read."""
    micro_batches: int = 0
    """The most micro-batches that a batch ran in. They are counted only under an action that can cut batches."""
    recoveries: int = 0
    """The number of batches that have run again after running out of memory, since the run began."""

    def merge(self, other: Window) -> None:
        """Take the worse of the two values for each field."""
        for phase, peak_bytes in other.peaks.items():
            keep_highest(self.peaks, phase, peak_bytes)
        self.reserved_bytes = max(self.reserved_bytes, other.reserved_bytes)
        self.host_rss_bytes = max(self.host_rss_bytes, other.host_rss_bytes)
        self.micro_batches = max(self.micro_batches, other.micro_batches)
        self.recoveries = max(self.recoveries, other.recoveries)
        self.host_bytes = max(self.host_bytes, other.host_bytes)
        self.host_worker_bytes = max(self.host_worker_bytes, other.host_worker_bytes)
        self.headroom_bytes = _least(self.headroom_bytes, other.headroom_bytes)
        self.host_headroom_bytes = _least(self.host_headroom_bytes, other.host_headroom_bytes)


def _least(*readings: int | None) -> int | None:
    return min((reading for reading in readings if reading is not None), default=None)


def keep_highest(peaks: dict[str, int], phase: str, peak_bytes: int) -> None:
    """Store a phase's peak, unless `peaks` has a higher one for that phase."""
    if peak_bytes >= peaks.get(phase, 0):
        peaks[phase] = peak_bytes


class RankExchange:
    """Brings every rank's windows to rank zero.

    Each rank numbers its writes from 1, and leaves each window in the process group's key-value store under that
    number. Rank zero reads those of all ranks that keep up in one request, so that its time hardly grows with their
    number, and the ranks delete what it has read. Any other rank's it reads one by one. The store is used because a
    collective would hang when ranks differ, and reading its result would wait for the GPU.
    """

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank = rank
        self._key_prefix = f"lightning_memsize/{next(_run_numbers)}"
        self._read_key = f"{self._key_prefix}/read"
        """The key of the number of writes that rank zero has read from every rank."""
        self._write_count = 0
        self._deleted_count = 0
        self._received_counts = dict.fromkeys(range(1, world_size), 0)
        """The number of windows received from each rank whose last window has yet to come."""

    def gather(self, window: Window, is_last: bool) -> None:
        """Send this rank's window, or on rank zero merge the other ranks' windows into it."""
        store = default_store()
        self._write_count += 1
        if self._rank != 0:
            store.set(self._key(self._rank, self._write_count), json.dumps([asdict(window), is_last]))
            self._delete_what_was_read(store)
            return
        wait_seconds = _LAST_WAIT_SECONDS if is_last else _WAIT_SECONDS
        deadline = time.monotonic() + wait_seconds
        self._receive_together(store, window, deadline)
        for rank in list(self._received_counts):
            self._receive(store, rank, window, deadline, is_last)
        store.set(self._read_key, str(min(self._received_counts.values(), default=self._write_count)))

    def share_folder(self, folder: str) -> None:
        """On rank zero, leave the name of the run's folder where the other ranks can look it up."""
        default_store().set(f"{self._key_prefix}/folder", folder)

    def shared_folder(self) -> str | None:
        """Return what rank zero has given to `share_folder`, if it has. This never waits for rank zero."""
        store = default_store()
        key = f"{self._key_prefix}/folder"
        return store.get(key).decode() if store.check([key]) else None

    def _delete_what_was_read(self, store: Any) -> None:
        # Adding zero reads a number without waiting for its key.
        read_count = min(store.add(self._read_key, 0), self._write_count)
        for write_number in range(self._deleted_count + 1, read_count + 1):
            store.delete_key(self._key(self._rank, write_number))
        self._deleted_count = max(read_count, self._deleted_count)

    def _receive_together(self, store: Any, window: Window, deadline: float) -> None:
        """Merge the present windows of all ranks that have kept up, if they all come by the deadline."""
        ranks = [rank for rank, count in self._received_counts.items() if count == self._write_count - 1]
        keys = [self._key(rank, self._write_count) for rank in ranks]
        while keys and not store.check(keys):
            if time.monotonic() >= deadline:
                return
            time.sleep(_POLL_SECONDS)
        for rank, message in zip(ranks, store.multi_get(keys) if keys else [], strict=True):
            self._take_in(rank, message, window)

    def _take_in(self, rank: int, message: bytes, window: Window) -> None:
        values, rank_has_finished = json.loads(message)
        window.merge(Window(**values))
        self._received_counts[rank] += 1
        if rank_has_finished:
            del self._received_counts[rank]

    def _receive(self, store: Any, rank: int, window: Window, deadline: float, is_last: bool) -> None:
        """Merge a rank's windows into `window`: up to the present write, or all of them if this write is the last."""
        is_up_to_date = self._received_counts[rank] == self._write_count - 1
        may_wait = is_last or is_up_to_date
        while rank in self._received_counts and (is_last or self._received_counts[rank] < self._write_count):
            key = self._key(rank, self._received_counts[rank] + 1)
            if not store.check([key]):
                if not may_wait or time.monotonic() >= deadline:
                    return
                time.sleep(_POLL_SECONDS)
                continue
            self._take_in(rank, store.get(key), window)
            store.delete_key(key)

    def _key(self, rank: int, write_number: int) -> str:
        return f"{self._key_prefix}/{rank}/{write_number}"
