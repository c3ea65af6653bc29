"""Noticing memory that grows step after step, or from one validation to the next.

The "level" in this module is the tensor memory that stays between two batches, up to a constant.
"""

from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_memsize.monitor.census import TensorHolder
from lightning_memsize.monitor.diagnosis.leak_sources import (
    advice_for_holder,
    advice_without_holder,
    find_holders,
    growth_bytes,
    may_be_cleared_each_epoch,
    sizes_by_name,
)
from lightning_memsize.units import MIB, format_bytes

# The level is first read after 10 batches, then every 25, and every 100 once the run is past batch 200.
_FIRST_READING_STEP = 10
_EARLY_STEPS = 200
_EARLY_INTERVAL_STEPS = 25
_LATE_INTERVAL_STEPS = 100

# The rises in a row, from one reading to the next, that make a leak.
_RISES = 6
# Fewer rises do when memory is about to run out or has done so, and when training is over.
_RISES_WHEN_SHORT_OF_MEMORY = 2
_RISES_AT_END = 3
# Memory is about to run out when it lasts for fewer steps than this.
_FEW_STEPS_LEFT = 200
# The batches after the last rise at which the level must stay up.
_CONFIRMING_BATCHES = 8

# Growth counts from 1 MiB if it is also 1% of the level, and from 32 MiB whatever the level.
_SMALLEST_GROWTH_BYTES = MIB
_NOTABLE_GROWTH_SHARE = 0.01
_ALWAYS_NOTABLE_GROWTH_BYTES = 32 * MIB

# The rises in a row, from one validation to the next, that make a leak.
_VALIDATION_RISES = 2
# The least share of the last such rise that one holder must explain.
_HOLDER_SHARE_OF_RISE = 0.25


class _Reading(NamedTuple):
    """The level after one training batch, with the size of that batch."""

    step: int
    level_bytes: int
    batch_bytes: int


class LeakWatch:
    """Gives at most one warning of a leak in a run.

    Reading the level can take a millisecond, so the watch reads it only every so many batches. It keeps a streak: the
    latest readings, of which each is higher than the one before. A level that has fallen ends the streak, and the watch
    also looks for such a fall at the start of an epoch, when lists have been cleared. A streak has three states:

    1. Rising. After the first notable rise, the size of every attribute is noted, to find later which one has grown.
    2. Confirming. Once the streak is long enough, the level is read after each of the next few batches.
    3. Waiting for the next epoch, but only if the attribute that grows may be cleared then and memory lasts that long.

    For example, a step that appends its output to `self.outputs` has its level read after batches 10, 35, 60 and so on.
    Batch 160 brings the sixth rise. The level stays up in batches 161 to 168, and the last of those gives the warning.
    If the module has an `on_train_epoch_end`, the warning comes only if the next epoch starts no lower.

    Args:
        trainer: The running Trainer.
        level_bytes: Returns the level now.
        room_bytes: Returns how much more memory the run could take.
    """

    def __init__(self, trainer: Trainer, level_bytes: Callable[[], int], room_bytes: Callable[[], int]) -> None:
        self._trainer = trainer
        self._level_bytes = level_bytes
        self._room_bytes = room_bytes
        self._has_reported = False

        self._step = 0
        """The number of training batches so far."""
        self._epoch: int | None = None
        self._next_reading_step = _FIRST_READING_STEP
        self._checks_at_next_epoch = False
        """Whether to look for a fall when the next epoch starts, which is done at most once between two readings."""

        self._streak: deque[_Reading] = deque(maxlen=_RISES + 1)
        self._streak_start_bytes = 0
        """The level at the streak's first reading, which `_streak` may no longer hold."""
        self._sizes_early_in_streak: dict[str, int] | None = None
        self._confirmations_left = 0
        self._waits_for_next_epoch = False

        self._validation_levels_bytes: list[int] = []
        """The levels after the latest validations, of which each is notably higher than the one before."""
        self._sizes_after_validation: dict[str, int] = {}

    def after_batch(self, batch_bytes: int) -> str | None:
        """Count a training batch of this size, and return the warning if it is due. Most batches need no reading."""
        self._step += 1
        if self._has_reported:
            return None
        epoch = self._trainer.current_epoch
        is_new_epoch = epoch != self._epoch
        self._epoch = epoch

        if self._waits_for_next_epoch:
            if is_new_epoch:
                return self._report_unless_cleared()
        elif self._confirmations_left:
            return self._confirm()
        elif self._step >= self._next_reading_step:
            self._take_reading(batch_bytes)
        elif is_new_epoch and self._checks_at_next_epoch:
            self._checks_at_next_epoch = False
            if self._streak and self._has_fallen():
                self._end_streak()
        return None

    def after_validation(self) -> str | None:
        """Return the warning for what each validation leaves behind, which short epochs would show too late by step."""
        if self._has_reported:
            return None
        level_bytes = self._level_bytes()
        self._validation_levels_bytes.append(level_bytes)
        rises_bytes = [later - earlier for earlier, later in pairwise(self._validation_levels_bytes)]
        notable_bytes = max(_SMALLEST_GROWTH_BYTES / _VALIDATION_RISES, _NOTABLE_GROWTH_SHARE * level_bytes)
        if not rises_bytes or min(rises_bytes) < notable_bytes:
            self._validation_levels_bytes = [level_bytes]
            self._sizes_after_validation = {}
            return None
        if len(rises_bytes) < _VALIDATION_RISES:
            self._sizes_after_validation = sizes_by_name(find_holders(self._trainer))
            return None

        rise_bytes = rises_bytes[-1]
        holder = self._holder_of_validation_rise(rise_bytes)
        if holder is None:
            self._validation_levels_bytes = [level_bytes]
            return None
        self._has_reported = True
        validations_left = max(self._room_bytes() // rise_bytes, 0)
        return (
            f"Memory leak: tensor memory grows by {format_bytes(rise_bytes)} from one validation to the next, and at "
            f"this rate runs out after about {validations_left:,} more. {advice_for_holder(holder)}"
        )

    def _holder_of_validation_rise(self, rise_bytes: int) -> TensorHolder | None:
        """Return the holder that has grown most since the last validation, if it explains the rise as a leak."""
        earlier_sizes = self._sizes_after_validation
        holders = find_holders(self._trainer)
        holder = max(holders, key=lambda candidate: growth_bytes(candidate, earlier_sizes), default=None)
        # Unfreezing raises the level from epoch to epoch too, but through no attribute.
        if holder is None or growth_bytes(holder, earlier_sizes) < _HOLDER_SHARE_OF_RISE * rise_bytes:
            return None
        # What has grown from the end of one epoch to the end of the next has outlasted every hook that might clear it.
        interval = getattr(self._trainer, "val_check_interval", None)
        validates_at_epoch_ends = isinstance(interval, float) and interval == 1.0
        if not validates_at_epoch_ends and may_be_cleared_each_epoch(self._trainer, holder):
            return None
        return holder

    def warning_at_end(self) -> str | None:
        """Return the warning for a run that is ending, for which a shorter streak has to do."""
        if self._has_reported or not self._is_growing(_RISES_AT_END) or self._has_fallen() or self._is_bounded():
            return None
        return self._report()

    def growth_so_far(self) -> str | None:
        """Describe the growth, if there was any, before a run ran out of memory. An earlier warning does not matter."""
        if self._is_growing(_RISES_WHEN_SHORT_OF_MEMORY):
            return self._report()
        return None

    def current_rate(self) -> float:
        """Return the bytes per step by which the level has been rising lately, or zero if it has not."""
        return self._growth_per_step_bytes() if len(self._streak) > 1 else 0.0

    def _take_reading(self, batch_bytes: int) -> None:
        """Extend the streak or start a new one, and start confirming if the streak is long enough."""
        reading = _Reading(self._step, self._level_bytes(), batch_bytes)
        interval_steps = _EARLY_INTERVAL_STEPS if self._step < _EARLY_STEPS else _LATE_INTERVAL_STEPS
        self._next_reading_step = self._step + interval_steps
        self._checks_at_next_epoch = True

        if self._streak and reading.level_bytes <= self._streak[-1].level_bytes:
            self._end_streak()
        if not self._streak:
            self._streak_start_bytes = reading.level_bytes
        self._streak.append(reading)

        if self._sizes_early_in_streak is None and self._is_growing(1):
            self._sizes_early_in_streak = sizes_by_name(find_holders(self._trainer))
        elif self._is_growing(_RISES) or self._is_about_to_run_out():
            self._confirmations_left = _CONFIRMING_BATCHES

    def _confirm(self) -> str | None:
        """Check that the level has stayed up after one more batch, and return the warning after the last such check."""
        # A level that only follows the length of the batches falls back within a few steps.
        if self._level_bytes() < self._streak[-2].level_bytes:
            self._end_streak()
            return None
        self._confirmations_left -= 1
        if self._confirmations_left:
            return None
        if self._is_bounded():
            self._end_streak()
            return None
        if self._may_be_cleared_in_time():
            self._waits_for_next_epoch = True
            return None
        return self._report()

    def _report_unless_cleared(self) -> str | None:
        if self._has_fallen():
            self._end_streak()
            return None
        return self._report()

    def _end_streak(self) -> None:
        self._streak.clear()
        self._sizes_early_in_streak = None
        self._confirmations_left = 0
        self._waits_for_next_epoch = False

    def _has_fallen(self) -> bool:
        """Return whether the level is now below the last reading."""
        return self._level_bytes() < self._streak[-1].level_bytes

    def _is_growing(self, rises: int) -> bool:
        """Return whether the streak has at least so many rises, and has grown by enough for that number."""
        if len(self._streak) <= rises:
            return False
        # With data that is sorted by length, the level only follows the size of the batches.
        batches_grow_too = all(earlier.batch_bytes < later.batch_bytes for earlier, later in pairwise(self._streak))
        if rises > 1 and batches_grow_too:
            return False

        level_bytes = self._streak[-1].level_bytes
        notable_bytes = max(_SMALLEST_GROWTH_BYTES, _NOTABLE_GROWTH_SHARE * level_bytes)
        notable_bytes = min(notable_bytes, _ALWAYS_NOTABLE_GROWTH_BYTES)
        # A shorter streak needs only its share, so the holders are noted well before the total is worth a warning.
        return level_bytes - self._streak_start_bytes >= notable_bytes * rises / _RISES

    def _is_about_to_run_out(self) -> bool:
        return self._is_growing(_RISES_WHEN_SHORT_OF_MEMORY) and self._steps_left() < _FEW_STEPS_LEFT

    def _is_bounded(self) -> bool:
        """Return whether what grows is a buffer with a largest length, for which there is room."""
        holder = self._growing_holder()
        if holder is None or holder.full_bytes is None:
            return False
        return holder.full_bytes - holder.size_bytes <= self._room_bytes()

    def _may_be_cleared_in_time(self) -> bool:
        """Return whether the growth may be outputs that are kept for the epoch's end, and memory lasts an epoch."""
        holder = self._growing_holder()
        if holder is None or self._trainer.num_training_batches >= self._steps_left():
            return False
        return may_be_cleared_each_epoch(self._trainer, holder)

    def _growth_per_step_bytes(self) -> float:
        first = self._streak[0]
        last = self._streak[-1]
        return (last.level_bytes - first.level_bytes) / (last.step - first.step)

    def _steps_left(self) -> int:
        return max(0, int(self._room_bytes() / self._growth_per_step_bytes()))

    def _growing_holder(self) -> TensorHolder | None:
        """Return the holder that has grown most during the streak, among those that could explain the growth."""
        earlier_sizes = self._sizes_early_in_streak or {}
        per_step_bytes = self._growth_per_step_bytes()
        candidates = []
        for holder in find_holders(self._trainer):
            grown_bytes = growth_bytes(holder, earlier_sizes)
            # A scalar loss is four bytes, and its graph may be all of the leak.
            collects_graphs = grown_bytes > 0 and holder.graph_count > 1
            if grown_bytes >= per_step_bytes or collects_graphs:
                candidates.append(holder)
        return max(candidates, key=lambda candidate: growth_bytes(candidate, earlier_sizes), default=None)

    def _report(self) -> str:
        """Return the description of the streak as a leak. No warning follows it."""
        self._has_reported = True
        holder = self._growing_holder()
        growth = (
            f"Memory leak: tensor memory grows by {format_bytes(self._growth_per_step_bytes())} per step, and at this "
            f"rate runs out in about {self._steps_left():,} steps."
        )
        if holder is None:
            return f"{growth} {advice_without_holder(find_holders(self._trainer))}"
        return f"{growth} {advice_for_holder(holder)}"
