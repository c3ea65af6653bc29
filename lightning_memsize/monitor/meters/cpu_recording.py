"""Measuring exactly on the CPU: a census of the tensors that exist, and the allocator's events from then on."""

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
from lightning_memsize.calibration import MMAP_THRESHOLD_BYTES
from lightning_memsize.monitor.census import Census, bucket_bytes, ddp_of

# A marker is two blocks of these unusual sizes, which are allocated one after the other and freed in reverse.
_FIRST_MARKER_BYTES = 1021
_SECOND_MARKER_BYTES = 1019
_MARKER_EVENTS = [_FIRST_MARKER_BYTES, _SECOND_MARKER_BYTES, -_SECOND_MARKER_BYTES, -_FIRST_MARKER_BYTES]

_Event = int | None
"""The size of an allocation, minus the size of a free, or None for a marker."""
_Label = str | int
"""What a marker stands for: the name of the phase that ended there, or the size of an older block that was freed."""


@dataclass(frozen=True)
class RecordingResult:
    """The figures of a recording."""

    peaks: dict[str, int]
    net_bytes: int
    """The bytes allocated less the bytes freed. The figure is right only if the batch before was recorded too."""
    heap_bytes: int
    """The sum of the allocations that came from the heap, which is the most that they can have made it grow."""


class Recording:
    """The recording of one batch, or of the hooks between two. It starts when the object is made.

    The profiler gives a list of sizes and nothing else, which leaves two things out. One is where each phase ends. The
    other is the freeing of a block that is older than the recording, which the allocator reports wrongly or not at all,
    so the census's storages are watched through weak references. For both, the recording puts a marker among the events
    by allocating and freeing two blocks, and keeps a label for the marker. `finish` replays events and labels together.

    For example, when the census has counted 100 bytes, of which 30 are old gradients:

        event     label        level   peak
        +50                    150
        marker    "forward"    150     forward: 150
        marker    30           120
        +40                    160
        -50                    110
        marker    "backward"   110     backward: 160
    """

    def __init__(self, trainer: Trainer, census: Census) -> None:
        self.start_bytes = census.total_bytes
        self._trainer = trainer
        self._had_rebuilt_buckets = self._has_rebuilt_buckets()
        self._labels: list[_Label] = []
        self._storage_watches = [
            weakref.ref(storage, partial(self._on_older_block_freed, size_bytes))
            for storage, size_bytes in census.storages.values()
        ]
        try:
            self._events = AllocatorEvents()
        except BaseException:
            # The watches keep this object alive, and would call it without any events to put a marker among.
            self._storage_watches.clear()
            raise

    def end_phase(self, phase: str) -> None:
        """Count the events since the last call, or since the start, towards `phase`."""
        self._add_marker(phase)

    def finish(self) -> RecordingResult | None:
        """Stop, and return the figures, or None if another profiler took over or allocations looked like markers."""
        self._storage_watches.clear()
        events = _with_markers(self._events.stop())
        if self._events.interrupted or events.count(None) != len(self._labels):
            return None
        reported_net_bytes = sum(event for event in events if event is not None)
        net_bytes = reported_net_bytes - self._unreported_free_bytes(events)
        heap_bytes = sum(event for event in events if event is not None and 0 < event < MMAP_THRESHOLD_BYTES)
        return RecordingResult(self._replay(events), net_bytes, heap_bytes)

    def _on_older_block_freed(self, size_bytes: int, _: Any) -> None:
        self._add_marker(size_bytes)

    def _add_marker(self, label: _Label) -> None:
        if not self._events.sees_this_thread:
            return
        self._labels.append(label)
        first_block = torch.UntypedStorage(_FIRST_MARKER_BYTES, device="cpu")
        second_block = torch.UntypedStorage(_SECOND_MARKER_BYTES, device="cpu")
        del second_block
        del first_block

    def _has_rebuilt_buckets(self) -> bool:
        ddp = ddp_of(self._trainer)
        return ddp is not None and has_rebuilt_buckets(ddp)

    def _unreported_free_bytes(self, events: list[_Event]) -> int:
        """Return the size of the older blocks that were freed with no event after their marker.

        The allocator reports no free of a block that was allocated between two recordings, as a batch is.
        """
        events_after_markers = [following for event, following in pairwise([*events, None]) if event is None]
        unreported_bytes = 0
        for label, following in zip(self._labels, events_after_markers, strict=True):
            if isinstance(label, int) and following != -label:
                unreported_bytes += label
        return unreported_bytes

    def _replay(self, events: list[_Event]) -> dict[str, int]:
        """Return the peak of each phase. The loop runs once for each allocation and free of the batch."""
        peaks: dict[str, int] = {}
        labels = iter(self._labels)
        level_bytes = self.start_bytes
        peak_bytes = self.start_bytes
        # The number of live blocks of each size that were allocated during the recording.
        live_counts: Counter[int] = Counter()
        old_bucket_bytes, buckets_freed_at_bytes = self._old_buckets()
        # The size of the older block whose marker is the event before this one.
        just_freed_bytes: int | None = None

        for event in events:
            if old_bucket_bytes and level_bytes >= buckets_freed_at_bytes:
                level_bytes -= old_bucket_bytes
                old_bucket_bytes = 0

            if event is None:
                label = next(labels)
                if isinstance(label, str):
                    peaks[label] = max(peaks.get(label, 0), peak_bytes)
                    peak_bytes = level_bytes
                    just_freed_bytes = None
                else:
                    level_bytes -= label
                    just_freed_bytes = label
                continue

            if event > 0:
                live_counts[event] += 1
                level_bytes += event
                peak_bytes = max(peak_bytes, level_bytes)
            else:
                # The free of an older block is counted at its marker, and must not be counted again here.
                size_bytes = -event
                if live_counts[size_bytes] and size_bytes != just_freed_bytes:
                    live_counts[size_bytes] -= 1
                    level_bytes -= size_bytes
            just_freed_bytes = None
        return peaks

    def _old_buckets(self) -> tuple[int, int]:
        """Return the size of the buckets that DDP has replaced during the recording, and the level at which they went.

        The buckets live in C++, where no weak reference can watch them. DDP frees the old ones before it makes the new,
        unless the gradients are views that keep them alive until the new ones exist.
        """
        ddp = ddp_of(self._trainer)
        if ddp is None or self._has_rebuilt_buckets() == self._had_rebuilt_buckets:
            return 0, self.start_bytes
        size_bytes = bucket_bytes(self._trainer)
        if ddp.gradient_as_bucket_view:
            return size_bytes, self.start_bytes + size_bytes
        return size_bytes, self.start_bytes


def _with_markers(sizes: list[int]) -> list[_Event]:
    """Return the allocator's events with the four of each marker replaced by one None."""
    last_marker_event = _MARKER_EVENTS[-1]
    marker_length = len(_MARKER_EVENTS)
    events: list[_Event] = []
    for size in sizes:
        events.append(size)
        if size == last_marker_event and events[-marker_length:] == _MARKER_EVENTS:
            events[-marker_length:] = [None]
    return events
