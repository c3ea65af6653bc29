"""A trace cut down to its allocations and frees, and what it holds at each point once their sizes are known."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from itertools import accumulate

from lightning_memsize.records.trace import (
    CATEGORIES,
    PHASES,
    SETUP,
    Alloc,
    Block,
    EmptyCache,
    Free,
    Phase,
    Step,
    Trace,
)
from lightning_memsize.result import LiveTensor, Moment

_TIMELINE_MOMENTS = 300
_LARGEST_TENSORS = 10


class Schedule:
    """A position counts the changes made so far, so position 0 is the empty device."""

    def __init__(self, trace: Trace) -> None:
        self.blocks: list[Block] = []
        self.changes: list[int | None] = []
        """``i`` allocates ``blocks[i]``, ``~i`` frees it, and None empties the cache."""
        self.phase_starts: list[tuple[int, str]] = [(0, SETUP)]
        self.steady_start: int | None = None
        live: dict[Block, int] = {}
        for event in trace.events:
            if type(event) is Alloc:
                # An empty tensor never reaches the allocator.
                if event.block.size_bytes > 0:
                    live[event.block] = len(self.blocks)
                    self.changes.append(len(self.blocks))
                    self.blocks.append(event.block)
            elif type(event) is Free:
                if event.block in live:
                    self.changes.append(~live.pop(event.block))
            elif type(event) is Phase:
                self.phase_starts.append((len(self.changes), event.name))
            elif type(event) is EmptyCache:
                self.changes.append(None)
            elif type(event) is Step and event.steady and self.steady_start is None:
                self.steady_start = len(self.changes)

    def levels(self, sizes: Sequence[int]) -> list[int]:
        """Bytes alive at each position, if the blocks have these sizes."""
        steps = [0 if change is None else sizes[change] if change >= 0 else -sizes[~change] for change in self.changes]
        return list(accumulate(steps, initial=0))

    def spans(self) -> Iterator[tuple[str, int, int]]:
        """Each stretch of a reported phase, with its first and last position."""
        ends = [start for start, _ in self.phase_starts[1:]] + [len(self.changes)]
        for (start, name), end in zip(self.phase_starts, ends, strict=True):
            if name != SETUP:
                yield name, start, end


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
