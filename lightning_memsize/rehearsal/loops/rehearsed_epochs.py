"""The epochs that a rehearsal has visited, and the trace of the one that needs the most."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_memsize.memory.trace_reading import TRAINING, net_effect, peaks_by_section
from lightning_memsize.records.notes import Growth, LatePeak
from lightning_memsize.records.trace import (
    SETUP,
    Alloc,
    Block,
    Event,
    Free,
    GradientReady,
    Parameter,
    Phase,
    Step,
)
from lightning_memsize.rehearsal.growth import StandIns

# A later point counts as higher from this many times the peak on, which a few more scalars do not make it.
_HIGHER = 1.002


class EventRange(NamedTuple):
    """Where some steps lie among the events, and why they were run."""

    start: int
    end: int
    why: LatePeak | None = None


@dataclass
class RehearsedEpoch:
    epoch: int
    start: int
    why: LatePeak | None
    training: list[EventRange] = field(default_factory=list)
    """The first starts the epoch. Each of the others may follow it."""
    closing: EventRange = EventRange(0, 0)  # noqa: RUF009
    """Validation, or the steps of another stage, and the end of the epoch."""
    earlier: list[Block] = field(default_factory=list)
    """What the epochs that were skipped have left."""
    growths: list[Growth] = field(default_factory=list)
    accumulation: int = 0
    parameters: list[Parameter] = field(default_factory=list)


class CandidateRun(NamedTuple):
    """A run that goes straight to one visit, and within it to one stretch."""

    visit: RehearsedEpoch
    why: LatePeak | None
    events: list[Event]
    stretch: EventRange | None
    peaks: dict[str, int]
    """By section."""

    @property
    def peak_bytes(self) -> int:
        return max(self.peaks.values())


def worst_route(events: list[Event], visits: list[RehearsedEpoch], stand_ins: StandIns) -> CandidateRun:
    worst = None
    for visit in visits:
        best = None
        for stretch in visit.training or [None]:  # type: ignore[list-item]
            joined = _joined(events, visits[0].start, visit, stretch, stand_ins)
            route = CandidateRun(visit, stretch and stretch.why, joined, stretch, peaks_by_section(joined))
            if best is None or route.peaks[TRAINING] > best.peaks[TRAINING] * _HIGHER:
                best = route
        if best and (worst is None or best.peak_bytes > worst.peak_bytes * _HIGHER):
            worst = best
    assert worst is not None
    return worst


def least_steps(events: list[Event], visits: list[RehearsedEpoch], route: CandidateRun) -> tuple[float, list[Event]]:
    """The steady steps with the fewest activations, and what share of the route's those are."""

    def weighed(stretch: EventRange) -> tuple[int, list[Event]]:
        part = events[stretch.start : stretch.end]
        first = next(at for at, each in enumerate(part) if type(each) is Step and each.steady)
        made = [each for each in part[first:] if type(each) is Alloc]
        return sum(each.block.size_bytes for each in made if each.block.category == "activations") + 1, [*made]

    stretches = [stretch for visit in visits for stretch in visit.training]
    if len(stretches) < 2 or route.stretch is None:
        return 1.0, []
    least_bytes, least = min(map(weighed, stretches), key=lambda pair: pair[0])
    return least_bytes / weighed(route.stretch)[0], least


def _joined(
    events: list[Event], begin: int, visit: RehearsedEpoch, stretch: EventRange | None, stand_ins: StandIns
) -> list[Event]:
    """The events from the start of the run, with only the net effect of those that the route skips."""
    renamed: dict[Block, Block] = {}

    def taken(start: int, end: int) -> list[Event]:
        part = events[start:end]
        return list(_translated(stand_ins.with_frees(part), renamed)) if stand_ins or renamed else part

    joined = events[:begin]
    if visit.start > begin:
        joined += [Phase(SETUP), *net_effect(taken(begin, visit.start))]
    joined += map(Alloc, visit.earlier)
    done = visit.training[0].end if stretch else visit.start
    first = taken(visit.start, done)
    if stretch and stretch.start >= done:
        joined += (event._replace(steady=False) if type(event) is Step else event for event in first)
        joined += _bridge(taken(done, stretch.start), renamed)
        joined += taken(stretch.start, done := stretch.end)
    else:
        joined += first
    joined += _bridge(taken(done, visit.closing.start), renamed)
    return joined + taken(*visit.closing[:2])


def _translated(events: list[Event], renamed: dict[Block, Block]) -> Iterator[Event]:
    for event in events:
        if type(event) is Free:
            yield Free(renamed.get(event.block, event.block))
        elif type(event) is GradientReady and event.block in renamed:
            yield event._replace(block=renamed[event.block])
        else:
            yield event


def _bridge(skipped: list[Event], renamed: dict[Block, Block]) -> list[Event]:
    """The net effect of these. A block that only replaces its like, as a gradient does, is `renamed` to that."""
    freed: defaultdict[Any, list[Block]] = defaultdict(list)
    made: list[Event] = []
    for event in net_effect(skipped):
        assert isinstance(event, Alloc | Free)
        block = event.block
        alike = freed[block.category, block.name, block.module, block.size_bytes]
        if type(event) is Free:
            alike.append(block)
        elif alike:
            renamed[block] = alike.pop()
        else:
            made.append(event)
    return [*(Free(block) for blocks in freed.values() for block in blocks), *made]
