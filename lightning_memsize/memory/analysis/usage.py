"""The memory that an AllocationOrder has allocated over time: its peak, what makes up that peak, and a timeline."""

import heapq
from collections.abc import Iterator, Sequence

from lightning_memsize.memory.allocator.allocation_order import AllocationOrder, PhaseSpan
from lightning_memsize.records.figures import LiveTensor, Moment
from lightning_memsize.records.trace import CATEGORIES, HOOKS, NOTABLE_HOOK_BYTES, PHASES

_TIMELINE_MOMENTS = 300
_LARGEST_TENSORS = 10


class Usage:
    """The allocated memory of an order, given in `sizes` the bytes that each of its blocks really takes."""

    def __init__(self, order: AllocationOrder, sizes: Sequence[int]) -> None:
        self._order = order
        self._sizes = sizes
        self._levels = order.levels(sizes)
        self.peak_bytes = max(self._levels)
        self.final_bytes = self._levels[-1]
        self._indices_at_peak = self._indices_alive_at(self._levels.index(self.peak_bytes))

    def peaks_by_phase(self) -> dict[str, int]:
        """Return the peak of each phase that occurs, counting the level at which the phase starts."""
        peaks: dict[str, int] = {}
        for span in self._reported_spans():
            peaks[span.phase] = max(peaks.get(span.phase, 0), self._peak_bytes_in(span))
        return {phase: peaks[phase] for phase in (*PHASES, HOOKS) if phase in peaks}

    def breakdown(self) -> dict[str, int]:
        """Return the bytes of each category at the peak."""
        totals: dict[str, int] = dict.fromkeys(CATEGORIES, 0)
        for index in self._indices_at_peak:
            totals[self._order.blocks[index].category] += self._sizes[index]
        return totals

    def largest_tensors(self) -> tuple[LiveTensor, ...]:
        """Return the largest tensors that are alive at the peak, with the sizes that they requested."""
        alive = (self._order.blocks[index] for index in self._indices_at_peak)
        largest = heapq.nlargest(_LARGEST_TENSORS, alive, key=lambda block: block.size_bytes)
        return tuple(
            LiveTensor(
                block.size_bytes, block.category, block.name, block.module, block.shape, block.dtype, block.source
            )
            for block in largest
        )

    def timeline(self) -> tuple[Moment, ...]:
        """Return the bytes of each category at up to a few hundred moments, from the first steady step on."""
        blocks = self._order.blocks
        totals: dict[str, int] = dict.fromkeys(CATEGORIES, 0)
        moments = []
        previous_position = 0
        for phase, position in self._timeline_positions():
            for change in self._order.changes[previous_position:position]:
                if change is None:
                    continue
                if change >= 0:
                    totals[blocks[change].category] += self._sizes[change]
                else:
                    totals[blocks[~change].category] -= self._sizes[~change]
            previous_position = position
            moments.append(Moment(phase, dict(totals)))
        return tuple(moments)

    def _indices_alive_at(self, position: int) -> list[int]:
        """Return the indices of the blocks that take memory at a position, oldest first."""
        changes = [change for change in self._order.changes[:position] if change is not None]
        allocated = [change for change in changes if change >= 0]
        freed = {~change for change in changes if change < 0}
        return [index for index in allocated if index not in freed and self._sizes[index]]

    def _peak_bytes_in(self, span: PhaseSpan) -> int:
        return max(self._levels[span.start : span.end + 1])

    def _reported_spans(self) -> Iterator[PhaseSpan]:
        """Yield the spans of the phases, without those of hooks that take next to nothing."""
        for span in self._order.phase_spans():
            if span.phase == HOOKS:
                rise_bytes = self._peak_bytes_in(span) - self._levels[span.start]
                if rise_bytes <= NOTABLE_HOOK_BYTES:
                    continue
            yield span

    def _timeline_positions(self) -> Iterator[tuple[str, int]]:
        """Yield the phase and position of both ends of each steady span, and of the top of each of its equal slices."""
        steady_start = self._order.steady_start
        if steady_start is None:
            return
        spans = []
        for span in self._reported_spans():
            if span.start >= steady_start:
                spans.append(span)
            elif span.end > steady_start:
                spans.append(span._replace(start=steady_start))

        # Besides its full slices, each span takes up to three moments: its two ends, and a slice that is cut short.
        slice_count = max(_TIMELINE_MOMENTS - 3 * len(spans), 1)
        slice_length = (len(self._levels) - steady_start) // slice_count + 1
        for span in spans:
            positions = {span.start, span.end}
            for slice_start in range(span.start, span.end + 1, slice_length):
                slice_end = min(slice_start + slice_length, span.end + 1)
                positions.add(max(range(slice_start, slice_end), key=self._levels.__getitem__))
            for position in sorted(positions):
                yield span.phase, position
