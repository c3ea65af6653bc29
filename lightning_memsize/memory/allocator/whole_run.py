"""A whole run for the allocator to replay, put together from the few steps that were rehearsed.

What the allocator can reuse depends on everything that it was asked for before. So the steps come in their real order:
the sanity check, training, a short last batch, validation, and the next epoch.

A "share" is the size of a batch as a fraction of the size that was planned for.
"""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lightning_memsize.memory.allocator.allocation_order import AllocationOrder
from lightning_memsize.memory.allocator.order_builder import OrderBuilder
from lightning_memsize.memory.allocator.sections import BatchEvents, keys_of_replaced_blocks, sections_of
from lightning_memsize.memory.allocator.shrinking import Shrinking
from lightning_memsize.memory.allocator.variants import Variant
from lightning_memsize.memory.trace_reading import TRAINING
from lightning_memsize.records.schedule import EpochProfile, RunSchedule
from lightning_memsize.records.trace import Alloc, EmptyCache, Event, Free, Phase

# Batches that are alike soon repeat one pattern in the allocator, so this many of them stand for any more.
_MOST_EPOCHS = 3
_MOST_STEPS = 4
_MOST_REPEATS = 2
# A run whose steps grow in stages, as with progressive resizing, is given up to this many sizes before the planned one.
_MOST_STAGES = 5
# Each run has about this many allocations and frees, which bounds the time for a large model.
_CHANGES_PER_RUN = 40_000


class _OptimizerStep(NamedTuple):
    """One optimizer step of an epoch that is to be played."""

    batch_count: int
    last_share: float = 1.0
    """The size of the step's last batch as a share of a full one. It is short at the end of an epoch."""


class _InferenceLoader(NamedTuple):
    """A loader of validation, or of another stage that does not train."""

    events: list[Event]
    """The events of the one batch that was rehearsed."""
    profile: EpochProfile
    shares: Iterator[float]
    """The share of each batch that is still to be played."""


def whole_run(
    variant: Variant, schedule: RunSchedule, initial_events: Sequence[Event] = (), draw: int = 0
) -> AllocationOrder:
    """Return the allocations and frees of a run that follows the schedule, after those of `initial_events`.

    If the batches vary at random, `draw` seeds their sizes.
    """
    return _RunAssembler(variant, schedule, draw).assemble(initial_events)


class _RunAssembler:
    """Decides which rehearsed batch to play next, and at what size, until they make up a run.

    A trace holds the set-up, the first optimizer step, a steady optimizer step that a long run repeats, one batch of
    each inference loader, and the ends of the loops. A real run is far too long to replay, so the assembler plays a few
    epochs of a few steps that keep its structure.

    Take a small model, 10 epochs of 100 equal batches of which the last is half full, and validation. The run becomes:

        set-up, 2 validation batches for the sanity check
        first step, 2 steady steps, a steady step at share 0.5, 3 validation batches, the epoch's end
        twice more: 3 steady steps, a steady step at share 0.5, 3 validation batches, the epoch's end

    That is for a validation loader of three or more batches. If the batches' sizes vary, there are as many steps as
    `_CHANGES_PER_RUN` allows.
    """

    def __init__(self, variant: Variant, schedule: RunSchedule, draw: int) -> None:
        self._schedule = schedule
        self._device_lags = variant.device_lags
        self._sections = sections_of(variant.trace.events)
        self._training_batches = self._sections[TRAINING].batches
        self._steady_batches = [batch for batch in self._training_batches if batch.step.steady]
        self._training_shares = _batch_shares(schedule.training, draw)

        self._loaders: list[_InferenceLoader] = []
        for index, batch in enumerate(self._sections["inference"].batches):
            profile = schedule.inference[index] if index < len(schedule.inference) else EpochProfile()
            self._loaders.append(_InferenceLoader(batch.events, profile, _batch_shares(profile, draw)))

        self._affordable_steps = self._count_affordable_steps()
        self._builder = self._new_builder(variant.trace.smallest_steps_events)

    def assemble(self, initial_events: Sequence[Event]) -> AllocationOrder:
        """Play the whole run, and return its order."""
        self._play_setup(initial_events)
        if self._training_batches:
            self._play_fit()
        else:
            self._play_inference()
        return self._builder.order

    def _count_affordable_steps(self) -> int:
        """Return how many steady optimizer steps a run may have or, without any, how many batches of every loader."""
        if self._steady_batches:
            changes_per_step = sum(len(batch.events) for batch in self._steady_batches)
        else:
            changes_per_step = sum(len(loader.events) for loader in self._loaders)
        return _CHANGES_PER_RUN // max(changes_per_step, 1)

    def _new_builder(self, smallest_steps_events: list[Event]) -> OrderBuilder:
        """Return a builder that knows how the trace's blocks shrink, and which of them replace each other."""
        sections = self._sections
        training_profile = self._schedule.training
        steady_parts = [batch.events for batch in self._steady_batches]

        shrinking = Shrinking()
        shrinking.learn(steady_parts, sections["smaller training"].parts(), training_profile.smaller_share)
        shrinking.learn(steady_parts, [smallest_steps_events], training_profile.least_share)
        for loader, smaller_batch in zip(self._loaders, sections["smaller inference"].batches, strict=False):
            shrinking.learn([loader.events], [smaller_batch.events], loader.profile.smaller_share)

        all_parts = []
        for name in (TRAINING, "inference", "inference end", "epoch end"):
            all_parts += sections[name].parts()
        repeated_parts = steady_parts + sections["inference"].parts()
        return OrderBuilder(keys_of_replaced_blocks(all_parts, repeated_parts), shrinking)

    def _play_setup(self, initial_events: Sequence[Event]) -> None:
        setup = self._sections[TRAINING].opening
        events = [*initial_events, *setup]
        # Lightning empties the cache once the strategy is set up. A strategy that does more after that marks the place.
        if not any(type(event) is EmptyCache for event in setup):
            events.append(EmptyCache())
        self._builder.play(events)

    def _play_fit(self) -> None:
        if self._schedule.sanity_batches:
            self._play_inference(batch_limit=self._schedule.sanity_batches)

        # The first optimizer step is played from all that was rehearsed before the steady one.
        rehearsed = self._training_batches[: len(self._training_batches) - len(self._steady_batches)]
        if not rehearsed:
            rehearsed = self._steady_batches
        for steps in _plan_epochs(self._schedule, self._affordable_steps, validates=bool(self._loaders)):
            for step in steps:
                self._play_optimizer_step(step, rehearsed)
                rehearsed = self._steady_batches
            self._play_inference()
            for part in self._sections["epoch end"].parts():
                self._builder.play(part)

    def _play_optimizer_step(self, step: _OptimizerStep, rehearsed: list[BatchEvents]) -> None:
        """Play a step from its rehearsed batches.

        Under gradient accumulation those are the step's first batch, perhaps one from its middle, and its last.
        """
        play = self._builder.play
        shares = self._training_shares
        *leading, last = rehearsed
        middle = None
        if len(leading) > 1 and not leading[-1].step.syncs:
            middle = leading.pop()

        accumulates = len(leading) == 1 and not leading[0].step.syncs
        if accumulates and step.batch_count == 1:
            # An epoch's last step may have a single batch, which both replaces the gradients and updates the weights.
            play([*leading[0].events, *_from_optimizer_phase(last.events)], next(shares) * step.last_share)
            return

        for batch in leading:
            play(batch.events, next(shares))
        middle_count = step.batch_count - 2
        if middle is not None:
            for _ in range(min(middle_count, _MOST_STEPS)):
                play(middle.events, next(shares))
        else:
            # The last batch also adds to existing gradients, so without its update it stands for one from the middle.
            for _ in range(min(middle_count, _MOST_REPEATS)):
                play(last.events, next(shares), updates=False)
        play(last.events, next(shares) * step.last_share)

    def _play_inference(self, batch_limit: float = math.inf) -> None:
        """Play one pass over the inference loaders, with at most `batch_limit` batches of each."""
        is_sanity_check = batch_limit < math.inf

        def play(part: list[Event]) -> None:
            self._builder.play(_without_stand_ins(part) if is_sanity_check else part)

        play(self._sections["inference"].opening)
        postponed_frees = self._builder.postpone_frees() if self._device_lags else []
        for loader in self._loaders:
            self._play_loader(loader, batch_limit)
        for part in self._sections["inference end"].parts():
            play(part)
        self._builder.order.changes += postponed_frees

    def _play_loader(self, loader: _InferenceLoader, batch_limit: float) -> None:
        profile = loader.profile
        real_count = profile.batches or _MOST_REPEATS
        if not profile.shares:
            affordable_count = _MOST_REPEATS + 1
        elif self._steady_batches:
            # The passes of all epochs together get about half as many batches as training gets steps.
            affordable_count = max(self._affordable_steps // (_MOST_EPOCHS * 2), 2)
        else:
            affordable_count = max(self._affordable_steps, 2)
        played_count = int(min(real_count, batch_limit, affordable_count))

        reaches_last_batch = real_count <= batch_limit
        for index in range(played_count):
            share = next(loader.shares)
            if reaches_last_batch and index == played_count - 1:
                share *= profile.last_share
            self._builder.play(loader.events, share)


def _without_stand_ins(events: list[Event]) -> list[Event]:
    """Return the events without the blocks that stand for what the batches that were not rehearsed leave behind."""
    return [event for event in events if not (isinstance(event, Alloc | Free) and event.block.unit_bytes)]


def _plan_epochs(schedule: RunSchedule, affordable_steps: int, *, validates: bool) -> Iterator[list[_OptimizerStep]]:
    """Yield the optimizer steps to play in each epoch: a few full ones, and then the one that ends the real epoch."""
    profile = schedule.training
    epoch_count = _count_epochs(schedule, affordable_steps, validates=validates)
    fewest_steps = 2 if epoch_count > 1 else 3
    most_steps = max(affordable_steps // epoch_count, fewest_steps)
    if not profile.varies:
        most_steps = min(most_steps, _MOST_STEPS * _MOST_EPOCHS // epoch_count)

    real_batches = profile.batches or most_steps * schedule.accumulate
    steps_before_last, extra_batches = divmod(real_batches - 1, schedule.accumulate)
    real_steps = steps_before_last + 1
    full_step = _OptimizerStep(schedule.accumulate)
    whole_epoch = [full_step] * (min(real_steps, most_steps) - 1)
    whole_epoch.append(_OptimizerStep(extra_batches + 1, profile.last_share))

    # Both rehearsed steps are always played, however short the run is.
    if epoch_count == 1 and len(whole_epoch) == 1:
        whole_epoch *= 2
    real_steps_left = math.inf if schedule.steps is None else max(schedule.steps, 2)
    for _ in range(epoch_count):
        if real_steps_left >= real_steps:
            yield whole_epoch
        else:
            # `max_steps` ends the run within this epoch.
            yield [full_step] * int(min(real_steps_left, most_steps))
        real_steps_left -= real_steps
        if real_steps_left <= 0:
            return


def _count_epochs(schedule: RunSchedule, affordable_steps: int, *, validates: bool) -> int:
    """Return how many epochs to play."""
    has_short_batch = schedule.training.last_share < 1
    if not validates and not has_short_batch:
        # Neither interrupts the pattern of the steps, so one epoch stands for all.
        return 1
    affordable_epochs = _MOST_EPOCHS if affordable_steps >= _MOST_EPOCHS * 2 else 2
    if schedule.epochs is not None:
        return min(schedule.epochs, affordable_epochs)
    return affordable_epochs


def _from_optimizer_phase(events: list[Event]) -> list[Event]:
    """Return a batch's events from the start of the optimizer's phase on, or none if it has no such phase."""
    for position, event in enumerate(events):
        if type(event) is Phase and event.name == "optimizer":
            return events[position:]
    return []


def _batch_shares(profile: EpochProfile, draw: int) -> Iterator[float]:
    """Yield, without end, the share of each batch to play.

    Each random batch is followed by the worst. A long run meets that sequence sooner or later, and it fails first.
    """
    generator = random.Random(draw)
    shuffled = generator.sample(profile.shares, len(profile.shares))
    if profile.least_share != 1:
        # A run in stages starts with its smallest steps, and what lasts is placed among the blocks of those stages.
        later_stages = sorted(generator.uniform(profile.least_share, 1) for _ in range(draw % _MOST_STAGES))
        for share in (profile.least_share, *later_stages):
            yield from itertools.repeat(share, _MOST_REPEATS)
    for share in itertools.cycle(shuffled or [1.0]):
        yield share
        yield 1.0
