"""The epochs that a rehearsal has run, and the events of the one that needs the most memory.

The ledger holds every trial of every epoch, one after the other. No real run does all that in a row. A candidate run
takes one epoch and one of its ranges of steps in full, and only the net effect of everything else before them.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_memsize.memory.trace_reading import HIGHER_PEAK_RATIO, TRAINING, net_effect, peaks_by_section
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


class StepRange(NamedTuple):
    """The positions in the ledger between which some training steps ran. The last of those steps is a steady one."""

    start: int
    end: int
    reason: LatePeak | None = None
    """The note on why the steps were run, for the case that they hold the peak."""


@dataclass
class RehearsedEpoch:
    """One epoch that was rehearsed, as positions in the ledger and the state that the epoch ended with."""

    epoch: int
    start: int
    """The position before the epoch's start hooks."""
    reason: LatePeak | None = None
    """The note on why the epoch was run, for the case that it holds the peak. The run's first epoch needs none."""
    training: list[StepRange] = field(default_factory=list)
    """The epoch's first steps, and then alternatives that may each follow those. It is empty outside `fit`."""
    inference_start: int = 0
    """The position of validation, or of the steps of another stage. From there up to `end`, all events count."""
    end_hooks_start: int = 0
    heaviest_end_hook: str | None = None
    """The hook that saves a checkpoint or ends the run, if that takes more than the hooks that end the epoch."""
    end: int = 0
    left_by_skipped_epochs: list[Block] = field(default_factory=list)
    """Stand-ins for what the epochs that were not rehearsed have left. The ledger has only their Free events."""
    growths: list[Growth] = field(default_factory=list)
    accumulate_grad_batches: int = 1
    parameters: list[Parameter] = field(default_factory=list)


class CandidateRun(NamedTuple):
    """A run that goes straight to one rehearsed epoch, and within it to one range of steps."""

    rehearsed: RehearsedEpoch
    step_range: StepRange | None
    """The range of steps, or None outside `fit`."""
    events: list[Event]
    section_peaks: dict[str, int]

    @property
    def peak_bytes(self) -> int:
        return max(self.section_peaks.values())


def worst_run(events: list[Event], epochs: list[RehearsedEpoch], stand_ins: StandIns) -> CandidateRun:
    """Return the candidate run with the highest peak. Of several with about the same peak, it is the earliest."""
    set_up_end = epochs[0].start
    worst = _worst_run_in(epochs[0], events, set_up_end, stand_ins)
    for rehearsed in epochs[1:]:
        candidate = _worst_run_in(rehearsed, events, set_up_end, stand_ins)
        if candidate.peak_bytes > worst.peak_bytes * HIGHER_PEAK_RATIO:
            worst = candidate
    return worst


def _worst_run_in(rehearsed: RehearsedEpoch, events: list[Event], set_up_end: int, stand_ins: StandIns) -> CandidateRun:
    """Return the candidate run of this epoch whose training has the highest peak."""

    def run_through(step_range: StepRange | None) -> CandidateRun:
        joined = _EventJoiner(events, stand_ins).join(set_up_end, rehearsed, step_range)
        return CandidateRun(rehearsed, step_range, joined, peaks_by_section(joined))

    if not rehearsed.training:
        return run_through(None)
    worst = run_through(rehearsed.training[0])
    for step_range in rehearsed.training[1:]:
        candidate = run_through(step_range)
        if candidate.section_peaks[TRAINING] > worst.section_peaks[TRAINING] * HIGHER_PEAK_RATIO:
            worst = candidate
    return worst


def smallest_steps(events: list[Event], epochs: list[RehearsedEpoch], run: CandidateRun) -> tuple[float, list[Event]]:
    """Return the fewest activations of any steady step as a share of the run's, and that step's allocations.

    If only one range of steps was rehearsed, the share is 1 and there are no events.
    """
    step_ranges: list[StepRange] = []
    for rehearsed in epochs:
        step_ranges += rehearsed.training
    if len(step_ranges) < 2 or run.step_range is None:
        return 1.0, []
    smallest = min((_steady_allocations(events, step_range) for step_range in step_ranges), key=_activation_bytes)
    planned = _steady_allocations(events, run.step_range)
    # The extra byte allows for steps without any activations.
    share = (_activation_bytes(smallest) + 1) / (_activation_bytes(planned) + 1)
    return share, list(smallest)


def _steady_allocations(events: list[Event], step_range: StepRange) -> list[Alloc]:
    """Return the allocations of a range of steps, from its first steady batch on."""
    in_range = events[step_range.start : step_range.end]
    first_steady = next(position for position, event in enumerate(in_range) if type(event) is Step and event.steady)
    return [event for event in in_range[first_steady:] if type(event) is Alloc]


def _activation_bytes(allocations: list[Alloc]) -> int:
    return sum(event.block.size_bytes for event in allocations if event.block.category == "activations")


class _EventJoiner:
    """Joins parts of the ledger into the events of one candidate run.

    Skipped steps often replace a block by one just like it, as each step does with the gradients. The joined events
    keep the older block in such a case, and later events that name the newer one are changed to name the older.
    """

    def __init__(self, events: list[Event], stand_ins: StandIns) -> None:
        self._events = events
        self._stand_ins = stand_ins
        self._older_blocks: dict[Block, Block] = {}
        """The older block, by each block that skipped steps have made in place of one like it."""

    def join(self, set_up_end: int, rehearsed: RehearsedEpoch, step_range: StepRange | None) -> list[Event]:
        """Return the events from the start of the run to the end of this epoch, by way of this range of steps."""
        joined = self._events[:set_up_end]
        if rehearsed.start > set_up_end:
            # What the earlier epochs have left counts as part of setting up.
            joined.append(Phase(SETUP))
            joined += net_effect(self._take(set_up_end, rehearsed.start))
        joined += [Alloc(block) for block in rehearsed.left_by_skipped_epochs]

        position = rehearsed.start
        if step_range is not None:
            position = rehearsed.training[0].end
            first_steps = self._take(rehearsed.start, position)
            if step_range.start < position:
                # The range is that of the first steps.
                joined += first_steps
            else:
                joined += _without_steady_steps(first_steps)
                joined += self._skip(position, step_range.start)
                joined += self._take(step_range.start, step_range.end)
                position = step_range.end

        joined += self._skip(position, rehearsed.inference_start)
        joined += self._take(rehearsed.inference_start, rehearsed.end)
        return joined

    def _take(self, start: int, end: int) -> list[Event]:
        """Return the events between two positions, with the frees of stand-ins and with older blocks put in."""
        events = self._events[start:end]
        older_blocks = self._older_blocks
        if not self._stand_ins and not older_blocks:
            return events
        taken: list[Event] = []
        for event in self._stand_ins.with_frees(events):
            if type(event) is Free:
                taken.append(Free(older_blocks.get(event.block, event.block)))
            elif type(event) is GradientReady and event.block in older_blocks:
                taken.append(event._replace(block=older_blocks[event.block]))
            else:
                taken.append(event)
        return taken

    def _skip(self, start: int, end: int) -> list[Event]:
        """Return the net effect of the events between two positions, without blocks that only replace their like."""
        freed: defaultdict[tuple[str, str, str, int], list[Block]] = defaultdict(list)
        allocations: list[Event] = []
        # The net effect lists all frees before the first allocation.
        for event in net_effect(self._take(start, end)):
            assert isinstance(event, Alloc | Free)
            block = event.block
            freed_alike = freed[block.category, block.name, block.module, block.size_bytes]
            if type(event) is Free:
                freed_alike.append(block)
            elif freed_alike:
                self._older_blocks[block] = freed_alike.pop()
            else:
                allocations.append(event)
        frees: list[Event] = []
        for blocks in freed.values():
            frees += [Free(block) for block in blocks]
        return frees + allocations


def _without_steady_steps(events: list[Event]) -> list[Event]:
    """Return the events with no batch marked as steady, for a run whose steady steps come after them."""
    return [event._replace(steady=False) if type(event) is Step else event for event in events]
