"""Which CPU batches to record, and what the others are taken to have used."""

import time
from collections import Counter
from dataclasses import dataclass

from lightning_memsize.monitor.meters.protocol import Batch

_FIRST_TRAINING_BATCHES = 8
_FIRST_OTHER_BATCHES = 2
# An epoch's end takes about five recordings. After the first two or three epochs, there is one only now and then.
_FIRST_HOOKS, _HOOKS_SECONDS = 16, 10.0
# A sample stands for batches up to this much larger, or down to this share of its size.
_LARGER, _SMALLER = 1.01, 0.75
_MAX_SIZES = 32
# After a sample, this many times its own cost passes before a routine one: 0.1% of the run.
_QUIET_FACTOR = 1000
_SURPRISE = 1.1


@dataclass(frozen=True, eq=False)
class Known:
    """The peaks of a recorded batch, and the level before it, less what attributes held at the time."""

    peaks: dict[str, int]
    start_bytes: int


class Sampling:
    def __init__(self) -> None:
        self._known: dict[tuple[str, tuple[int, ...]], dict[int, Known]] = {}
        self._counts: Counter[str] = Counter()
        self._routine_at = self._hooks_at = 0.0
        self._again = False
        self._repeating = False
        self._found: tuple[Batch | None, Known | None] = (None, None)

    def recorded_like(self, batch: Batch) -> Known | None:
        """The sample that stands for this batch, or None if the batch should be recorded itself."""
        if self._again or time.perf_counter() > self._routine_at:
            return None
        if batch != self._found[0]:
            first = _FIRST_TRAINING_BATCHES if batch.kind == "train" else _FIRST_OTHER_BATCHES
            self._found = (batch, self._nearest(batch) if self._counts[batch.kind] >= first else None)
        return self._found[1]

    def add(self, batch: Batch, known: Known, cost_seconds: float) -> None:
        self._found = (None, None)
        earlier = self._nearest(batch)
        # A spike that happened to be recorded must not stand for the batches after it.
        surprise = earlier is not None and any(
            peak > _SURPRISE * earlier.peaks.get(phase, 0) for phase, peak in known.peaks.items()
        )
        self._again = self._repeating = surprise and not self._repeating
        sizes = self._known.setdefault((batch.kind, batch.variant), {})
        if surprise:
            sizes.clear()
        for size_bytes in [size for size in sizes if size <= batch.size_bytes <= size * _LARGER]:
            del sizes[size_bytes]
        sizes[batch.size_bytes] = known
        if len(sizes) > _MAX_SIZES:
            del sizes[next(iter(sizes))]
        self._counts[batch.kind] += 1
        self._routine_at = time.perf_counter() + _QUIET_FACTOR * cost_seconds

    def takes_hooks(self) -> bool:
        """Whether to record the hooks that are about to run."""
        self._counts["hooks"] += 1
        if time.perf_counter() > self._hooks_at:
            self._counts["hooks"] = min(self._counts["hooks"], _FIRST_HOOKS // 2)
        if is_taken := self._counts["hooks"] <= _FIRST_HOOKS:
            self._hooks_at = time.perf_counter() + _HOOKS_SECONDS
        return is_taken

    def record_next(self) -> None:
        self._again = True

    def _nearest(self, batch: Batch) -> Known | None:
        sizes = self._known.get((batch.kind, batch.variant), {})
        close = [size for size in sizes if size * _SMALLER <= batch.size_bytes <= size * _LARGER]
        return sizes[min(close)] if close else None
