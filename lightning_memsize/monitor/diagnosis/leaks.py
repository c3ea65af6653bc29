"""Notices memory that grows step after step, and finds the attribute that holds it."""

import inspect
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_memsize._compat.lightning_run import logged_metrics
from lightning_memsize.monitor.census import Census, Holder
from lightning_memsize.units import MIB, format_bytes

_FIRST_STEP = 10
_EARLY_STEPS, _EARLY_WINDOW, _LATE_WINDOW = 200, 25, 100
# Windows in a row that must each end higher. Fewer do when the run is about to run out of memory, or is over.
_RISES, _FEW_RISES = 6, 2
_CONFIRMATIONS = 8
# Growth counts from 1 MiB if it is also 1% of the level, and from 32 MiB whatever the level.
_SMALL_BYTES, _SHARE, _LARGE_BYTES = MIB, 0.01, 32 * MIB
_EPOCH_HOOKS = ("on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end")


class _Floor(NamedTuple):
    step: int
    level_bytes: int
    batch_bytes: int


class LeakWatch:
    """Looks at the level once in each window of steps, and also after an epoch's end, when lists are cleared."""

    def __init__(self, trainer: Trainer, level_bytes: Callable[[], int], room_bytes: Callable[[], int]) -> None:
        self._trainer = trainer
        self._level_bytes = level_bytes
        self._room_bytes = room_bytes
        self._floors: deque[_Floor] = deque(maxlen=_RISES + 1)
        self._streak_start: _Floor | None = None
        self._earlier_holders: dict[str, int] | None = None
        self._step = 0
        self._window_end = _FIRST_STEP
        self._epoch = -1
        self._looked_after_epoch = True
        self._to_confirm = 0
        self._awaits_clearing = False
        self._validations: list[int] = []
        self._held_after_validation: dict[str, int] = {}
        self._done = False

    def after_batch(self, batch_bytes: int) -> str | None:
        """The warning, once."""
        self._step += 1
        if self._done:
            return None
        before, self._epoch = self._epoch, self._trainer.current_epoch
        new_epoch = self._epoch != before
        if self._awaits_clearing:
            if new_epoch and self._level_bytes() < self._floors[-1].level_bytes:
                self._start_over()
            elif new_epoch:
                return self._describe()
        elif self._to_confirm:
            # A level that only follows the length of the batches falls back within a few steps.
            if self._level_bytes() < self._floors[-2].level_bytes:
                self._start_over()
            elif self._to_confirm > 1:
                self._to_confirm -= 1
            elif self._may_be_cleared_in_time():
                self._awaits_clearing = True
            else:
                return self._describe()
        elif self._step >= self._window_end:
            self._close_window(_Floor(self._step, self._level_bytes(), batch_bytes))
        elif new_epoch and not self._looked_after_epoch:
            self._looked_after_epoch = True
            if self._floors and self._level_bytes() < self._floors[-1].level_bytes:
                self._start_over()
        return None

    def after_validation(self) -> str | None:
        """The warning for what each validation leaves, which short epochs would show too late step by step."""
        if self._done:
            return None
        self._validations.append(self._level_bytes())
        rises = [late - early for early, late in pairwise(self._validations)]
        if not rises or min(rises) < max(_SMALL_BYTES / _FEW_RISES, _SHARE * self._validations[-1]):
            self._validations, self._held_after_validation = self._validations[-1:], {}
            return None
        holders = self._holders()
        if len(rises) < _FEW_RISES:
            self._held_after_validation = {holder.name: holder.size_bytes for holder in holders}
            return None
        # Unfreezing raises the level from epoch to epoch too, but through no attribute.
        growths = [(each.size_bytes - self._held_after_validation.get(each.name, 0), each) for each in holders]
        grown_bytes, holder = max(growths, key=lambda pair: pair[0], default=(0, None))
        if holder is None or grown_bytes < rises[-1] / 4 or _is_handled_each_epoch(self._trainer, holder):
            self._validations = self._validations[-1:]
            return None
        self._done, left = True, max(self._room_bytes() // rises[-1], 0)
        return (
            f"Memory leak: tensor memory grows by {format_bytes(rises[-1])} from one validation to the next, and at "
            f"this rate runs out after about {left:,} more. {_blame(holder)}"
        )

    def unreported_growth(self) -> str | None:
        """The warning for a run that is ending, for which shorter evidence has to do."""
        if self._done or not self._is_growing(_FEW_RISES + 1) or self._level_bytes() < self._floors[-1].level_bytes:
            return None
        return self._describe()

    def growth_so_far(self) -> str | None:
        """The growth, if any, before a run ran out of memory."""
        return self._describe() if self._is_growing(_FEW_RISES) else None

    def _start_over(self) -> None:
        self._floors.clear()
        self._streak_start, self._earlier_holders, self._to_confirm = None, None, 0
        self._awaits_clearing = False

    def _may_be_cleared_in_time(self) -> bool:
        """Whether the growth is outputs that are collected for the epoch's end, and memory lasts until then."""
        trainer, holder = self._trainer, self._suspect()
        if holder is None or not trainer.num_training_batches < self._steps_left():
            return False
        return _is_handled_each_epoch(trainer, holder)

    def _close_window(self, floor: _Floor) -> None:
        self._window_end = floor.step + (_EARLY_WINDOW if floor.step < _EARLY_STEPS else _LATE_WINDOW)
        self._looked_after_epoch = False
        if self._floors and floor.level_bytes <= self._floors[-1].level_bytes:
            self._start_over()
        self._floors.append(floor)
        self._streak_start = self._streak_start or floor
        if self._earlier_holders is None and self._is_growing(1):
            self._earlier_holders = {holder.name: holder.size_bytes for holder in self._holders()}
        elif self._is_growing(_RISES) or (self._is_growing(_FEW_RISES) and self._steps_left() < _EARLY_STEPS):
            self._to_confirm = _CONFIRMATIONS

    def _is_growing(self, rises: int) -> bool:
        if len(self._floors) <= rises or self._streak_start is None:
            return False
        if rises > 1 and all(early.batch_bytes < late.batch_bytes for early, late in pairwise(self._floors)):
            return False  # Data sorted by length.
        level_bytes = self._floors[-1].level_bytes
        grown_bytes = level_bytes - self._streak_start.level_bytes
        # The holders are noted after one rise, well before the total is worth a warning.
        needed_bytes = min(max(_SMALL_BYTES, _SHARE * level_bytes), _LARGE_BYTES) * rises / _RISES
        return grown_bytes >= needed_bytes

    def _rate_bytes(self) -> float:
        first, last = self._floors[0], self._floors[-1]
        return (last.level_bytes - first.level_bytes) / (last.step - first.step)

    def _steps_left(self) -> int:
        return max(0, int(self._room_bytes() / self._rate_bytes()))

    def _holders(self) -> list[Holder]:
        census = Census(self._trainer.strategy.root_device)
        census.add_training_state(self._trainer)
        return census.add_attributes(self._trainer) + census.add_globals(self._trainer)

    def _suspect(self) -> Holder | None:
        earlier = self._earlier_holders or {}

        def growth_bytes(holder: Holder) -> int:
            return holder.size_bytes - earlier.get(holder.name, 0)

        # A scalar loss is four bytes, and its graph may be all of the leak.
        rate_bytes = self._rate_bytes()
        suspects = [
            holder
            for holder in self._holders()
            if growth_bytes(holder) >= rate_bytes or (growth_bytes(holder) > 0 and holder.graphs > 1)
        ]
        return max(suspects, key=growth_bytes, default=None)

    def _describe(self) -> str:
        self._done = True
        holder = self._suspect()
        return (
            f"Memory leak: tensor memory grows by {format_bytes(self._rate_bytes())} per step, and at this rate runs "
            f"out in about {self._steps_left():,} steps. {_blame(holder) if holder else _guess(self._holders())}"
        )


def _is_handled_each_epoch(trainer: Any, holder: Holder) -> bool:
    """Whether a hook between epochs names the attribute, or it belongs to a metric that Lightning resets."""
    module = trainer.lightning_module
    logged = set(map(id, logged_metrics(trainer)))
    if any(
        id(part) in logged and holder.name.startswith(f"{name}.") for name, part in module.named_modules(prefix="self")
    ):
        return True
    hooks = [getattr(owner, name) for owner in (module, *trainer.callbacks) for name in _EPOCH_HOOKS]
    codes = [getattr(inspect.unwrap(hook), "__code__", None) for hook in hooks]
    attribute = holder.name.partition(".")[2].partition(".")[0] or holder.name
    return any(attribute in code.co_names for code in codes if code)


def _guess(holders: list[Holder]) -> str:
    """Where to look for growth that no attribute's own tensors explain."""
    elsewhere = "look for a global, a closure or a hook that keeps tensors from every step."
    if names := [holder.name for holder in holders if holder.graphs][:3]:
        return (
            f"An autograd graph is kept by {', '.join(names)}. A running total keeps that of every step, so add "
            f".detach() or .item() to it instead. Otherwise, {elsewhere}"
        )
    return f"No attribute of the module or of a callback holds it: {elsewhere}"


def _blame(holder: Holder) -> str:
    graph = "keep their autograd graph" if holder.graphs else "keep no autograd graph"
    if holder.in_metric:
        fix = f"Call {holder.name.rpartition('.')[0]}.reset() after each epoch, or pass the metric to self.log."
    elif holder.graphs:
        fix = "Store .detach() or .item() instead, and clear it when you are done with it."
    else:
        fix = "Clear it when you are done with it, or keep less in it."
    return f"{holder.name} holds {format_bytes(holder.size_bytes)} of tensors, which {graph}. {fix}"
