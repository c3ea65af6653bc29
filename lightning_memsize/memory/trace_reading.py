"""Reading steps, peaks and lasting effects from a Trace, whose events are one flat list."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from lightning_memsize.records.trace import (
    SMALLER_SECTIONS,
    Alloc,
    Block,
    Category,
    Event,
    Free,
    Retire,
    Section,
    Step,
    Trace,
)

HIGHER_PEAK_RATIO = 1.002
"""One run counts as needing more than another only above this many times its peak, so not for a few more scalars."""

TRAINING = "training"
"""The name of the section that a trace starts in, for which it has no Section event."""


class LiveBytes:
    """The size of the blocks that are allocated as events go by, and the highest that it has been.

    Sizes are as requested, before any rounding by an allocator. Freeing a block that was never added changes nothing.
    """

    def __init__(self, size_of: Callable[[Block], int] = attrgetter("size_bytes")) -> None:
        self._size_of = size_of
        self.level_bytes = 0
        self.peak_bytes = 0
        self._alive: set[Block] = set()

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if type(event) is Alloc:
                self._alive.add(event.block)
                self.level_bytes += self._size_of(event.block)
                if self.level_bytes > self.peak_bytes:
                    self.peak_bytes = self.level_bytes
            elif (type(event) is Free or type(event) is Retire) and event.block in self._alive:
                self._alive.remove(event.block)
                self.level_bytes -= self._size_of(event.block)


class StepSpan(NamedTuple):
    """The events of one batch, or those of a section that come before its first batch."""

    section: str
    step: Step | None
    """The event that starts the batch, or None before the section's first."""
    start: int
    """The position of that event, or of the one that starts the section."""
    end: int


def spans_of(events: Sequence[Event]) -> list[StepSpan]:
    """Cut the events at each Step and each Section. The first span, which holds the set-up, may be empty."""
    spans = []
    section = TRAINING
    step = None
    start = 0
    for position, event in enumerate(events):
        if type(event) is Step:
            spans.append(StepSpan(section, step, start, position))
            step = event
            start = position
        elif type(event) is Section:
            spans.append(StepSpan(section, step, start, position))
            section = event.name
            step = None
            start = position
    spans.append(StepSpan(section, step, start, len(events)))
    return spans


def peaks_by_section(events: Sequence[Event]) -> dict[str, int]:
    """Return the most that is allocated at once after any allocation of each section. One with none has 0."""
    live = LiveBytes()
    peaks: dict[str, int] = {}
    for span in spans_of(events):
        live.peak_bytes = 0
        live.add(events[span.start : span.end])
        peaks[span.section] = max(peaks.get(span.section, 0), live.peak_bytes)
    return peaks


def peak_bytes_of(trace: Trace, category: Category | None = None) -> int:
    """Return the most that the run has allocated at once, in all or in one category."""
    events = trace.events
    if category is not None:
        events = [event for event in events if not isinstance(event, Alloc) or event.block.category == category]
    peaks = peaks_by_section(events)
    return max(peak_bytes for section, peak_bytes in peaks.items() if section not in SMALLER_SECTIONS)


def net_effect(events: Iterable[Event]) -> list[Event]:
    """Return the frees of blocks that are older than these events, and then the allocations that outlast them."""
    made: dict[Block, Event] = {}
    frees: list[Event] = []
    for event in events:
        if type(event) is Alloc:
            made[event.block] = event
        elif type(event) is Free and made.pop(event.block, None) is None:
            frees.append(event)
    return [*frees, *made.values()]


def lasting_blocks(events: Iterable[Event]) -> list[Block]:
    """Return the blocks that these events allocate and do not free, oldest first."""
    return [event.block for event in net_effect(events) if type(event) is Alloc]
