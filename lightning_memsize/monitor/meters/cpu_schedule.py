"""Deciding which batches and hooks on a CPU to record, and which recorded batch stands for each of the others."""

import time
from collections import Counter
from dataclasses import dataclass

from lightning_memsize.monitor.meters.protocol import BatchInfo

# The number of batches of each kind that are recorded at first, however alike they are.
_FIRST_TRAINING_BATCHES = 8
_FIRST_EVALUATION_BATCHES = 2
# A recorded batch stands for batches from the first to the second of these shares of its size.
_SMALLEST_SIZE_SHARE = 0.75
_LARGEST_SIZE_SHARE = 1.01
# The most recorded batches that are kept for one kind and variant.
_MOST_REFERENCES = 32
# After a recording, this many times its cost passes before a routine one. So those take 0.1% of the run's time.
_WAIT_PER_COST = 1000
# A recorded peak is unexpected if it is more than this many times that of the batch which would have stood for it.
_UNEXPECTED_RATIO = 1.1

# The most recordings of hooks in close succession. An epoch's end takes about five, so in a run of short epochs only
# the first two or three are recorded. After this many seconds without one, about half as many are allowed again.
_MOST_HOOK_RECORDINGS = 16
_HOOKS_PAUSE_SECONDS = 10.0


@dataclass(frozen=True, eq=False)
class ReferenceBatch:
    """The figures of a recorded batch, which stand for those of similar batches.

    The memory that attributes held at the time is left out, so that what they hold later can be added in its place.
    """

    peaks: dict[str, int]
    start_bytes: int
    """The tensor memory when the batch began."""


class RecordingSchedule:
    """Keeps the recorded batches, and says when another recording is due.

    Recording is slow, so a batch is recorded only if it is one of the first of its kind, if no recorded batch has its
    variant and about its size, if the batch before it had a spike, or if the time has come for a routine recording.
    """

    def __init__(self) -> None:
        self._references: dict[tuple[str, tuple[int, ...]], dict[int, ReferenceBatch]] = {}
        """The recorded batches by kind and variant, and then by size in bytes, oldest first."""
        self._recording_counts: Counter[str] = Counter()
        """The number of batches of each kind that have been recorded."""
        self._next_routine_time = 0.0
        self._must_record_next = False
        self._is_checking_spike = False
        """Whether the next recording is to show if an unexpected peak was only a spike."""
        # Most batches are like the one before, so the last answer is kept.
        self._last_batch: BatchInfo | None = None
        self._last_reference: ReferenceBatch | None = None

        self._hook_request_count = 0
        self._hooks_pause_end_time = 0.0

    def reference_for(self, batch: BatchInfo) -> ReferenceBatch | None:
        """Return the recorded batch that stands for this one, or None if this one is to be recorded itself."""
        if self._must_record_next or time.perf_counter() > self._next_routine_time:
            return None
        if batch != self._last_batch:
            first_count = _FIRST_TRAINING_BATCHES if batch.kind == "train" else _FIRST_EVALUATION_BATCHES
            if self._recording_counts[batch.kind] < first_count:
                self._last_reference = None
            else:
                self._last_reference = self._similar_reference(batch)
            self._last_batch = batch
        return self._last_reference

    def add(self, batch: BatchInfo, reference: ReferenceBatch, cost_seconds: float) -> None:
        """Keep the figures of a batch that has just been recorded, at a cost of `cost_seconds`."""
        self._last_batch = None
        self._last_reference = None

        # A spike that happened to be recorded must not stand for the batches after it, so the next is recorded too.
        is_unexpected = self._is_unexpected(batch, reference)
        self._is_checking_spike = is_unexpected and not self._is_checking_spike
        self._must_record_next = self._is_checking_spike

        by_size = self._references.setdefault((batch.kind, batch.variant), {})
        if is_unexpected:
            by_size.clear()
        # An older batch of this size or slightly less would be chosen in preference to the new one.
        for size_bytes in list(by_size):
            if size_bytes <= batch.size_bytes <= size_bytes * _LARGEST_SIZE_SHARE:
                del by_size[size_bytes]
        by_size[batch.size_bytes] = reference
        if len(by_size) > _MOST_REFERENCES:
            oldest_size_bytes = next(iter(by_size))
            del by_size[oldest_size_bytes]

        self._recording_counts[batch.kind] += 1
        self._next_routine_time = time.perf_counter() + _WAIT_PER_COST * cost_seconds

    def record_next_batch(self) -> None:
        """Have the next batch recorded, whatever it is like."""
        self._must_record_next = True

    def start_again(self, kind: str) -> None:
        """Have the next batches of this kind recorded, as its first were."""
        self._recording_counts[kind] = 0

    def request_hook_recording(self) -> bool:
        """Count a request to record the hooks that are about to run, and return whether it is granted."""
        self._hook_request_count += 1
        if time.perf_counter() > self._hooks_pause_end_time:
            self._hook_request_count = min(self._hook_request_count, _MOST_HOOK_RECORDINGS // 2)
        if self._hook_request_count > _MOST_HOOK_RECORDINGS:
            return False
        self._hooks_pause_end_time = time.perf_counter() + _HOOKS_PAUSE_SECONDS
        return True

    def _is_unexpected(self, batch: BatchInfo, recorded: ReferenceBatch) -> bool:
        """Return whether any of a recorded batch's peaks is well above that of a similar batch recorded earlier."""
        earlier = self._similar_reference(batch)
        if earlier is None:
            return False
        for phase, peak_bytes in recorded.peaks.items():
            if peak_bytes > _UNEXPECTED_RATIO * earlier.peaks.get(phase, 0):
                return True
        return False

    def _similar_reference(self, batch: BatchInfo) -> ReferenceBatch | None:
        """Return the smallest recorded batch of the same kind and variant that is close enough in size."""
        by_size = self._references.get((batch.kind, batch.variant), {})
        close_sizes_bytes = [
            size_bytes
            for size_bytes in by_size
            if size_bytes * _SMALLEST_SIZE_SHARE <= batch.size_bytes <= size_bytes * _LARGEST_SIZE_SHARE
        ]
        if not close_sizes_bytes:
            return None
        return by_size[min(close_sizes_bytes)]
