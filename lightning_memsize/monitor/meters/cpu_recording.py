"""One batch on the CPU, measured exactly: a census of what is there before, and the allocator's events from then on."""

import weakref
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_memsize._compat.lightning_run import has_rebuilt_buckets
from lightning_memsize._compat.torch_profiler import AllocatorEvents
from lightning_memsize.monitor.census import Census, bucket_bytes, ddp_of

# Events carry only a size. To place a note among them, blocks of these two sizes are allocated one after the other.
_MARKER = (1021, 1019)


@dataclass(frozen=True)
class Reading:
    peaks: dict[str, int]
    net_bytes: int
    """Allocated minus freed. Right only if the batch before was recorded too."""


class Sample:
    """The recording of one batch, which starts when this is made."""

    def __init__(self, trainer: Trainer, census: Census) -> None:
        self.start_bytes = census.total_bytes
        self._trainer = trainer
        self._rebuilt_before = self._has_rebuilt_buckets()
        # One for each marker: the phase that ended there, or the size of an older block that was freed there.
        self._notes: list[str | int] = []
        # The allocator reports the free of an older block wrongly or not at all, so those are watched from here.
        self._watched = [weakref.ref(storage, partial(self._freed, size)) for storage, size in census.storages.values()]
        self._events = AllocatorEvents()

    def lap(self, phase: str) -> None:
        self._note(phase)

    def finish(self) -> Reading | None:
        """The batch's peaks, or None if another profiler took over or the step's allocations look like markers."""
        self._watched.clear()
        events = _with_markers(self._events.stop())
        if self._events.interrupted or events.count(None) != len(self._notes):
            return None
        return Reading(self._replay(events), sum(filter(None, events)) - self._unreported_bytes(events))

    def _freed(self, size_bytes: int, _: Any) -> None:
        self._note(size_bytes)

    def _note(self, note: str | int) -> None:
        if self._events.sees_this_thread:
            self._notes.append(note)
            blocks = [torch.UntypedStorage(size, device="cpu") for size in _MARKER]
            while blocks:
                blocks.pop()

    def _has_rebuilt_buckets(self) -> bool:
        ddp = ddp_of(self._trainer)
        return ddp is not None and has_rebuilt_buckets(ddp)

    def _unreported_bytes(self, events: list[int | None]) -> int:
        """Frees that only the watch saw: the block, such as a batch, was allocated between two recordings."""
        following = [after for size, after in pairwise([*events, None]) if size is None]
        notes = zip(self._notes, following, strict=True)
        return sum(note for note, after in notes if isinstance(note, int) and after != -note)

    def _replay(self, events: list[int | None]) -> dict[str, int]:
        peaks: dict[str, int] = {}
        notes = iter(self._notes)
        live: Counter[int] = Counter()
        level = peak = self.start_bytes
        old_buckets = bucket_bytes(self._trainer) if self._has_rebuilt_buckets() != self._rebuilt_before else 0
        # DDP frees its old buckets before it makes the new ones, unless the gradients are views that keep them alive.
        ddp = ddp_of(self._trainer)
        overlap = old_buckets if ddp is not None and ddp.gradient_as_bucket_view else 0
        just_freed = 0
        for size in events:
            if old_buckets and level - self.start_bytes >= overlap:
                level, old_buckets = level - old_buckets, 0
            counted, just_freed = just_freed, 0
            if size is None:
                note = next(notes)
                if isinstance(note, str):
                    peaks[note] = max(peaks.get(note, 0), peak)
                    peak = level
                else:
                    level, just_freed = level - note, note
            elif size > 0:
                live[size] += 1
                level += size
                peak = max(peak, level)
            elif live[-size] and -size != counted:
                live[-size] -= 1
                level += size
        return peaks


def _with_markers(sizes: list[int]) -> list[int | None]:
    """Replace each marker's four events with None."""
    first, second = _MARKER
    marker = [first, second, -second, -first]
    events: list[int | None] = []
    for size in sizes:
        events.append(size)
        if size == -first and events[-4:] == marker:
            events[-4:] = [None]
    return events
