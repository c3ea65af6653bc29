"""Noticing that the host's memory will run out before the run ends. The kernel's kill leaves no error to explain."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_memsize.inputs.host_memory import host_memory, slurm_limit_bytes
from lightning_memsize.monitor.diagnosis.trend import Rise, Trend
from lightning_memsize.monitor.meters.host import HostUse, HostUseReader
from lightning_memsize.monitor.window import Window
from lightning_memsize.units import format_bytes

# Readings are at least a fiftieth of the run so far apart, within these numbers of batches.
_SHORTEST_INTERVAL_STEPS = 4
_LONGEST_INTERVAL_STEPS = 25
_READINGS_PER_RUN_SO_FAR = 50
# They also take at most this share of the time, apart from the first few and from those that find a new high.
_MOST_TIME_SHARE = 0.02
_FREE_SECONDS = 0.5
_LIMITS_VALID_SECONDS = 2.0
_NEW_HIGH_RATIO = 1.004
# Growth is carried forward at most so many times as far as it has been seen.
_MOST_EXTRAPOLATION = 20
# Growth that has lasted for fewer epochs may end with the epoch, as that of a cache of the samples does.
_EPOCHS_OF_LASTING_GROWTH = 2

_ADVICE_FOR_WORKERS = (
    "A worker copies each page of Python objects that it reads, so keep the dataset's lists and dicts in NumPy or "
    "Arrow arrays. Otherwise look for a cache in the dataset, or lower num_workers."
)
_ADVICE_FOR_THE_MAIN_PROCESS = (
    "Look for a cache in the dataset, figures that are never closed with plt.close(), or a list that keeps outputs."
)


class _Growth(NamedTuple):
    """Steady growth that will use up the room."""

    rise: Rise
    is_in_workers: bool
    steps_left: int


class HostWatch:
    """Follows the host memory of the process and of its loader workers, and gives at most one warning of its growth.

    The two are followed apart, since workers often start afresh in each epoch. The warning comes once steady growth
    would use up the room before the run ends, or, if it has not yet outlasted two epochs, before this epoch does.

    Args:
        trainer: The running Trainer.
        reader: Reads the memory of the process and its workers.
        tensor_rate: Returns the bytes per step by which tensors on the host grow. `LeakWatch` warns of those.
        spare_budget_bytes: Returns what the plan leaves of the budget if that is one of host memory, and else None.
    """

    def __init__(
        self,
        trainer: Trainer,
        reader: HostUseReader,
        tensor_rate: Callable[[], float],
        spare_budget_bytes: Callable[[], int | None],
    ) -> None:
        self.warning: str | None = None
        """The warning, once it has been given."""
        self._trainer = trainer
        self._reader = reader
        self._tensor_rate = tensor_rate
        self._spare_budget_bytes = spare_budget_bytes
        self._main = Trend()
        self._workers = Trend()
        self._first = HostUse(0, 0)
        self._latest = HostUse(0, 0)
        self._highest_bytes = 0
        self._reachable_bytes = 0
        """The size to which this rank could grow, as last read from the host."""
        self._reachable_expiry_time = 0.0
        self._step = 0
        """The number of the main loop's batches so far."""
        self._next_reading_step = 1
        self._next_reading_time = time.monotonic() - _FREE_SECONDS / _MOST_TIME_SHARE
        """The moment by which the readings so far have taken no more than their share of the time."""

    def after_batch(self) -> str | None:
        """Count a batch of the main loop, and return the warning if it is due. Most batches need no reading."""
        self._step += 1
        if self._step < self._next_reading_step or time.monotonic() < self._next_reading_time:
            return None
        started = time.thread_time()
        self._take_reading()
        growth = None if self.warning else self._fatal_growth()
        is_new_high = self._latest.total_bytes > self._highest_bytes * _NEW_HIGH_RATIO
        if is_new_high and self.warning is None:
            self._highest_bytes = self._latest.total_bytes
        else:
            self._next_reading_time += (time.thread_time() - started) / _MOST_TIME_SHARE
        if growth is None:
            return None
        self.warning = self._describe(growth)
        return self.warning

    def fill(self, window: Window) -> None:
        """Put the latest reading, and the room now, into a window that is about to be logged."""
        if self._step:
            window.host_bytes = self._latest.total_bytes
            window.host_worker_bytes = self._latest.worker_bytes
            window.host_headroom_bytes = self._recent_room_bytes()

    def _recent_room_bytes(self) -> int:
        """Return the room, going by the limits as they were a moment ago. Reading those takes dozens of files."""
        now = time.monotonic()
        if now >= self._reachable_expiry_time:
            self._reachable_bytes = self._latest.total_bytes + self._room_bytes()
            self._reachable_expiry_time = now + _LIMITS_VALID_SECONDS
        return max(self._reachable_bytes - self._latest.total_bytes, 0)

    def _room_bytes(self) -> int:
        """Return how much more the ranks on this machine may take together, under its own limits and Slurm's."""
        room_bytes = host_memory().available_bytes
        if (job_limit_bytes := slurm_limit_bytes()) is not None:
            room_bytes = min(room_bytes, job_limit_bytes - self._latest.total_bytes * self._trainer.num_devices)
        return max(room_bytes, 0)

    def _take_reading(self) -> None:
        self._latest = self._reader.read()
        if self._step == 1:
            self._first = self._latest
        self._main.add(self._step, self._latest.main_bytes)
        self._workers.add(self._step, self._latest.worker_bytes)

        interval_steps = self._step // _READINGS_PER_RUN_SO_FAR
        interval_steps = min(max(interval_steps, _SHORTEST_INTERVAL_STEPS), _LONGEST_INTERVAL_STEPS)
        self._next_reading_step = self._step + interval_steps

    def _fatal_growth(self) -> _Growth | None:
        """Return the growth that will use up the room soonest, among those that last long enough to do so."""
        rises = [(rise, True) for rise in self._workers.rises()]
        for rise in self._main.rises():
            is_mostly_tensors = 2 * self._tensor_rate() > rise.bytes_per_step
            if not is_mostly_tensors:
                rises.append((rise, False))
        if not rises:
            return None
        # Every rank on this machine is taken to grow alike.
        room_bytes = self._room_bytes() // self._trainer.num_devices
        if (spare_bytes := self._spare_budget_bytes()) is not None:
            grown_bytes = self._latest.total_bytes - self._first.total_bytes
            room_bytes = min(room_bytes, max(spare_bytes - grown_bytes, 0))

        fatal = []
        for rise, is_in_workers in rises:
            steps_left = int(room_bytes / rise.bytes_per_step)
            if steps_left < self._steps_that_it_may_last(rise):
                fatal.append(_Growth(rise, is_in_workers, steps_left))
        return min(fatal, key=lambda growth: growth.steps_left, default=None)

    def _steps_that_it_may_last(self, rise: Rise) -> float:
        epoch_steps, run_steps = _lengths_of(self._trainer)
        steps = run_steps - self._step
        if rise.steps < _EPOCHS_OF_LASTING_GROWTH * epoch_steps:
            steps_in_this_epoch = (self._step - 1) % epoch_steps + 1
            was_seen_in_this_epoch = rise.latest_steps <= steps_in_this_epoch
            steps = min(steps, epoch_steps - steps_in_this_epoch) if was_seen_in_this_epoch else 0
        return min(steps, _MOST_EXTRAPOLATION * rise.steps)

    def _describe(self, growth: _Growth) -> str:
        place = "the main process"
        advice = _ADVICE_FOR_THE_MAIN_PROCESS
        if growth.is_in_workers:
            place = "the loader's workers"
            advice = _ADVICE_FOR_WORKERS
        return (
            f"Host memory grows by {format_bytes(growth.rise.bytes_per_step)} per step in {place}, and at this rate "
            f"runs out in about {growth.steps_left:,} steps. The run holds {format_bytes(self._latest.total_bytes)} "
            f"now. {advice}"
        )


def _lengths_of(trainer: Trainer) -> tuple[float, float]:
    """Return the batches of the main loop in one epoch and at most in the run. What is not known is infinite."""
    if trainer.state.fn != "fit":
        if trainer.predicting:
            batches = sum(trainer.num_predict_batches)
        else:
            batches = sum(trainer.num_test_batches if trainer.testing else trainer.num_val_batches)
        return batches, batches

    epoch_steps = trainer.num_training_batches
    run_steps = math.inf
    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        run_steps = trainer.max_epochs * epoch_steps
    if trainer.max_steps > 0:
        run_steps = min(run_steps, trainer.max_steps * trainer.accumulate_grad_batches)
    return epoch_steps, run_steps
