"""The worst values between two writes, on one rank and across ranks."""

from __future__ import annotations

import itertools
import json
import time
from dataclasses import asdict, dataclass, field

from lightning_memsize._compat.lightning_run import default_store

# A rank that is later than this goes into the next write, and is not waited for again until it has caught up.
_WAIT_SECONDS, _LAST_WAIT_SECONDS = 2.0, 10.0
_POLL_SECONDS = 1e-4

# Every rank starts the same runs in the same order, so this names a run alike on all of them.
_runs = itertools.count()


@dataclass
class Window:
    peaks: dict[str, int] = field(default_factory=dict)
    reserved_bytes: int = 0
    host_rss_bytes: int = 0
    headroom_bytes: int | None = None
    micro_batches: int = 0
    """The most that a batch ran in. It is 0 under an action that cuts none."""
    recoveries: int = 0
    """The batches that have run out of memory so far, on the rank that has had the most."""

    def merge(self, other: Window) -> None:
        for phase, peak_bytes in other.peaks.items():
            raise_to(self.peaks, phase, peak_bytes)
        self.reserved_bytes = max(self.reserved_bytes, other.reserved_bytes)
        self.host_rss_bytes = max(self.host_rss_bytes, other.host_rss_bytes)
        self.micro_batches = max(self.micro_batches, other.micro_batches)
        self.recoveries = max(self.recoveries, other.recoveries)
        rooms = (self.headroom_bytes, other.headroom_bytes)
        self.headroom_bytes = min((room for room in rooms if room is not None), default=None)


def raise_to(peaks: dict[str, int], phase: str, peak_bytes: int) -> None:
    if peak_bytes > peaks.get(phase, -1):
        peaks[phase] = peak_bytes


class Exchange:
    """Brings every rank's windows to rank zero.

    It uses the process group's store, since a collective would hang when ranks differ, and reading its result would
    wait for the GPU.
    """

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank = rank
        self._prefix = f"lightning_memsize/{next(_runs)}"
        self._writes = 0
        self._read = dict.fromkeys(range(1, world_size), 0)

    def gather(self, window: Window, last: bool) -> None:
        """On rank zero, merge the other ranks' windows into this one."""
        store = default_store()
        self._writes += 1
        if self._rank:
            store.set(self._key(self._rank, self._writes), json.dumps([asdict(window), last]))
            return
        deadline = time.monotonic() + (_LAST_WAIT_SECONDS if last else _WAIT_SECONDS)
        for rank, read in list(self._read.items()):
            wait = last or read == self._writes - 1
            while rank in self._read and (last or self._read[rank] < self._writes):
                key = self._key(rank, self._read[rank] + 1)
                if store.check([key]):
                    values, finished = json.loads(store.get(key))
                    store.delete_key(key)
                    window.merge(Window(**values))
                    self._read[rank] += 1
                    if finished:
                        del self._read[rank]
                elif wait and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                else:
                    break

    def _key(self, rank: int, write: int) -> str:
        return f"{self._prefix}/{rank}/{write}"
