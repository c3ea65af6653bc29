"""From the events of a script's own loop to those of a Trace: steps, validation, and what each leaves behind."""

import math
from collections import defaultdict
from typing import Any

from lightning_memsize.cli.script.own_loop.cycles import UpdateCycle, bytes_left
from lightning_memsize.cli.script.own_loop.loaders import BATCHES_PER_EVALUATION
from lightning_memsize.cli.script.own_loop.passes import EvaluationPass
from lightning_memsize.memory.trace_reading import lasting_blocks
from lightning_memsize.records.notes import Growth
from lightning_memsize.records.schedule import EpochProfile
from lightning_memsize.records.trace import Alloc, Block, Enter, Event, Free, Phase, Section, Step
from lightning_memsize.rehearsal.growth import (
    MANY_BATCHES,
    BatchGain,
    StandIns,
    enlarge_by_joins,
    is_worth_counting,
    kind_of,
)


class Sections:
    """Adds to a fork's events the marks that a rehearsal of Lightning's loop writes as it goes.

    In a script's loop it is known only afterwards where a step began and which pass was the validation. The `mark_`
    methods collect the events to insert, so that all positions stay valid until `marked_events` inserts them. Among
    those events are stand-ins for what the batches that were not rehearsed would leave behind (`rehearsal/growth.py`).
    """

    def __init__(self, events: list[Event]) -> None:
        self.growths: list[Growth] = []
        """A note for each loop whose batches leave enough behind to matter."""
        self._events = events
        self._insertions: defaultdict[int, list[Event]] = defaultdict(list)
        """The events to insert, by the position of the event that they precede."""
        self._stand_ins = StandIns()

    def mark_training(
        self, cycles: list[UpdateCycle], steady_index: int, epoch: EpochProfile, *, loop_is_over: bool
    ) -> None:
        """Mark the steps up to the steady cycle, and add what the rest of an epoch would leave behind.

        Growth can be a leak only if the script has not left its loop, and so may have more epochs to run.
        """
        for index, cycle in enumerate(cycles[: steady_index + 1]):
            self._mark_steps(cycle, is_steady=index == steady_index)

        # If the second cycle is the steady one, it has left nothing behind.
        if steady_index < 2:
            return
        steady = cycles[steady_index]
        gained_bytes = bytes_left(self._events[steady.start : steady.end])
        if gained_bytes <= 0:
            return
        # The growth is inserted before the steady cycle, which then stands for the last one of the epoch.
        previous = cycles[steady_index - 1]
        last_gain_at = None
        if self._peak_precedes_last_batch(steady, epoch, gained_bytes):
            last_gain_at = steady.end
        cycles_per_epoch = None
        if epoch.batches is not None:
            cycles_per_epoch = epoch.batches // steady.accumulation
        self._add_growth(
            "training",
            previous.start,
            previous.end,
            real_count=cycles_per_epoch,
            rehearsed_count=steady_index + 1,
            may_leak=not loop_is_over,
            last_gain_at=last_gain_at,
        )

    def _peak_precedes_last_batch(self, cycle: UpdateCycle, epoch: EpochProfile, gained_bytes: int) -> bool:
        """Return whether an epoch's peak is in its last batch but one.

        The last batch has the most growth below it, but may be short. If that saves more than one batch leaves behind,
        the peak is in the batch before.
        """
        if cycle.accumulation != 1 or not cycle.backward_ends:
            return False
        largest_activation_bytes = 0
        for event in self._events[cycle.start : cycle.backward_ends[0]]:
            if type(event) is Alloc and event.block.category == "activations":
                largest_activation_bytes = max(largest_activation_bytes, event.block.size_bytes)
        saved_bytes = largest_activation_bytes * (1 - epoch.last_share)
        return saved_bytes > gained_bytes

    def _mark_steps(self, cycle: UpdateCycle, *, is_steady: bool) -> None:
        """Mark a Step for each batch of a cycle. Under gradient accumulation, the next begins where a backward ends."""
        starts = [cycle.start, *cycle.backward_ends[: cycle.accumulation - 1]]
        for start in starts:
            is_last = start == starts[-1]
            self._insertions[start] += [Step(is_steady, syncs=is_last), Phase("forward")]
            _label_inputs(self._events[start : cycle.end])

    def mark_evaluations(self, evaluations: list[EvaluationPass], steady_end: int) -> None:
        """Mark the run's validation and the end of its epoch, and add what the rest of each pass would leave behind.

        The steady cycle ends at the position `steady_end`. The first pass after that which has had all of its
        rehearsed batches is the validation. The third batch of a pass stands for the later ones.
        """
        long_passes = [
            evaluation for evaluation in evaluations if len(evaluation.batch_starts) >= BATCHES_PER_EVALUATION
        ]
        later_passes = [evaluation for evaluation in long_passes if evaluation.batch_starts[0] >= steady_end]
        if later_passes:
            self._mark_validation(later_passes[0], steady_end)
        else:
            self._insertions[steady_end].append(Section("epoch end"))
        for evaluation in long_passes:
            self._add_growth(
                "validation",
                evaluation.batch_starts[2],
                evaluation.batch_starts[3],
                real_count=evaluation.length,
                rehearsed_count=BATCHES_PER_EVALUATION,
            )

    def _mark_validation(self, validation: EvaluationPass, steady_end: int) -> None:
        self._insertions[steady_end].append(Section("inference"))
        self._insertions[validation.batch_starts[2]] += [Step(steady=True), Phase("validation")]
        self._insertions[validation.batch_starts[3]].append(Section("inference end"))
        if validation.end is not None:
            self._insertions[validation.end].append(Section("epoch end"))

    def _add_growth(
        self,
        phase: str,
        start: int,
        end: int,
        *,
        real_count: int | None,
        rehearsed_count: int,
        may_leak: bool = False,
        last_gain_at: int | None = None,
    ) -> None:
        """Add what the batches that were not rehearsed would leave, if the one from `start` to `end` leaves enough.

        The real loop has `real_count` such batches, if that is known. The stand-ins are inserted at `end`, except that
        those for one batch are inserted at the position `last_gain_at`, if it is given.
        """
        batch_events = self._events[start:end]
        gain = BatchGain.of(batch_events, on_a_gpu=True)
        if not is_worth_counting(gain.size_bytes * (real_count or MANY_BATCHES), self._events[:end]):
            return
        real_blocks = self._longest_lived_by_kind(lasting_blocks(batch_events), since=end)
        shares = gain.shares()
        largest_share = max(shares, key=lambda share: share.kind.size_bytes)
        is_leak = may_leak and not self._is_freed(real_blocks[largest_share.kind], since=end)
        self.growths.append(_growth_note(phase, gain, real_count, is_leak))
        if not real_count or real_count <= rehearsed_count:
            return

        missing_count = real_count - rehearsed_count
        if last_gain_at is None:
            batches_by_position = [(end, missing_count)]
        else:
            batches_by_position = [(end, missing_count - 1), (last_gain_at, 1)]
        for position, batch_count in batches_by_position:
            for share in shares:
                stand_in = self._stand_ins.add(real_blocks[share.kind], share.unit_bytes, share.blocks * batch_count)
                self._insertions[position].insert(0, stand_in)
        enlarge_by_joins(self._events, end, gain, real_count / rehearsed_count)

    def _longest_lived_by_kind(self, blocks: list[Block], *, since: int) -> dict[Any, Block]:
        """Return the block of each kind that is freed last after the position `since`, or never.

        That is the one which the script keeps. Another of its kind, such as a gradient, may be gone by the next step.
        """
        later_events = self._events[since:]
        freed_at = {event.block: position for position, event in enumerate(later_events) if type(event) is Free}
        by_lifetime = sorted(blocks, key=lambda block: freed_at.get(block, math.inf))
        return {kind_of(block): block for block in by_lifetime}

    def _is_freed(self, block: Block, *, since: int) -> bool:
        return any(type(event) is Free and event.block is block for event in self._events[since:])

    def marked_events(self) -> list[Event]:
        """Return the events with everything inserted. A mark that no event would follow is left out."""
        events: list[Event] = []
        for position, event in enumerate(self._events):
            events += self._insertions.get(position, ())
            events.append(event)
        return self._stand_ins.with_frees(events)


def _label_inputs(step_events: list[Event]) -> None:
    """Label as inputs what reaches the device before a step's first call of a module, if the step calls one."""
    if not any(type(event) is Enter for event in step_events):
        return
    for event in step_events:
        if type(event) is Enter:
            return
        if type(event) is Alloc and event.block.category in ("activations", "temporaries"):
            event.block.category = "inputs"


def _growth_note(phase: str, gain: BatchGain, real_count: int | None, is_leak: bool) -> Growth:
    """Return the note on a loop of `real_count` batches, each of which leaves this `gain` behind."""
    # Only the device's events are read, so neither the attribute that keeps the tensors nor host memory is known.
    holder = ""
    host_bytes = 0
    if not real_count:
        counted_batches = 0
        uncounted_batches = MANY_BATCHES
        is_leak = False
    else:
        counted_batches = real_count
        uncounted_batches = MANY_BATCHES if is_leak else 0
    return Growth(phase, holder, gain.line, gain.size_bytes, host_bytes, counted_batches, uncounted_batches, is_leak)
