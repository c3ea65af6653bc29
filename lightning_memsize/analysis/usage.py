"""What a schedule holds at each point, once the sizes of its blocks are known."""

import heapq
from collections.abc import Iterator, Sequence

from lightning_memsize.allocator.schedule import Schedule
from lightning_memsize.records.figures import LiveTensor, Moment
from lightning_memsize.records.trace import CATEGORIES, PHASES

_TIMELINE_MOMENTS = 300
_LARGEST_TENSORS = 10


class Usage:
    """What a schedule holds over time, given the bytes that each block really takes."""

    def __init__(self, schedule: Schedule, sizes: Sequence[int]) -> None:
        self._schedule = schedule
        self._sizes = sizes
        self._levels = schedule.levels(sizes)
        self.peak_bytes = max(self._levels)
        changes = [change for change in schedule.changes[: self._levels.index(self.peak_bytes)] if change is not None]
        freed = {~change for change in changes if change < 0}
        self._at_peak = [change for change in changes if change >= 0 and change not in freed and sizes[change]]

    def phases(self) -> dict[str, int]:
        peaks: dict[str, int] = {}
        for name, start, end in self._schedule.spans():
            peaks[name] = max(peaks.get(name, 0), max(self._levels[start : end + 1]))
        return {name: peaks[name] for name in PHASES if name in peaks}

    def breakdown(self) -> dict[str, int]:
        totals: dict[str, int] = dict.fromkeys(CATEGORIES, 0)
        for index in self._at_peak:
            totals[self._schedule.blocks[index].category] += self._sizes[index]
        return totals

    def largest_tensors(self) -> tuple[LiveTensor, ...]:
        alive = (self._schedule.blocks[index] for index in self._at_peak)
        return tuple(
            LiveTensor(
                block.size_bytes, block.category, block.name, block.module, block.shape, block.dtype, block.source
            )
            for block in heapq.nlargest(_LARGEST_TENSORS, alive, key=lambda block: block.size_bytes)
        )

    def timeline(self) -> tuple[Moment, ...]:
        blocks, changes = self._schedule.blocks, self._schedule.changes
        totals: dict[str, int] = dict.fromkeys(CATEGORIES, 0)
        moments = []
        done = 0
        for name, position in self._samples():
            for change in changes[done:position]:
                if change is None:
                    continue
                if change >= 0:
                    totals[blocks[change].category] += self._sizes[change]
                else:
                    totals[blocks[~change].category] -= self._sizes[~change]
            done = position
            moments.append(Moment(name, dict(totals)))
        return tuple(moments)

    def _samples(self) -> Iterator[tuple[str, int]]:
        """Both ends of each steady span, and the highest point of each of its equal slices."""
        first = self._schedule.steady_start
        if first is None:
            return
        spans = [
            (name, max(start, first), end)
            for name, start, end in self._schedule.spans()
            if end > first or start >= first
        ]
        slices = max(_TIMELINE_MOMENTS - 3 * len(spans), 1)
        stride = (len(self._levels) - first) // slices + 1
        for name, start, end in spans:
            tops = (
                max(range(left, min(left + stride, end + 1)), key=self._levels.__getitem__)
                for left in range(start, end + 1, stride)
            )
            for position in sorted({start, *tops, end}):
                yield name, position
