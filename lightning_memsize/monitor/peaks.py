"""The highest peak of each phase, over each span of time that the monitor needs one for."""

from collections.abc import Hashable, Sequence

from lightning_memsize.monitor.diagnosis.budget import BudgetWatch
from lightning_memsize.monitor.phases import SANITY_CHECK
from lightning_memsize.monitor.window import Window, keep_highest
from lightning_memsize.records.trace import PHASES

# The phases that smaller micro-batches make smaller. A step of evaluation is a forward pass.
_FORWARD_AND_BACKWARD_PHASES = frozenset({*PHASES, SANITY_CHECK} - {"optimizer"})
# The most shapes of batches that are remembered as tuned. A batch of any other counts as new.
_MOST_TUNED_BATCHES = 10_000


class RunPeaks:
    """Receives each peak from the meter, and keeps the highest for the batch, the next write, the run and all runs.

    Args:
        of_all_runs: The callback's `measured`, which outlasts the run and is updated in place.
        budget: Is told of each peak that may be the run's highest.
        is_autotuned: Whether `cudnn.benchmark` is on. It tries each algorithm on a batch of new shapes, with as large a
            workspace as there is room for. Such a batch's peaks say nothing about the prediction or the budget.
    """

    def __init__(
        self,
        of_all_runs: dict[str, int],
        budget: BudgetWatch,
        *,
        is_autotuned: bool,
    ) -> None:
        self.step_peak_bytes = 0
        """The peak of the latest batch's forward and backward passes."""
        self.unlogged = Window()
        """The peaks and the counts of micro-batches that have yet to be written to the loggers."""
        self.of_run: dict[str, int] = {}
        """The highest peak of each phase in this run."""
        self.comparable: dict[str, int] = {}
        """The peaks to compare with the prediction, which are those of this run except during autotuning."""
        self._of_all_runs = of_all_runs
        self._budget = budget
        self._is_autotuned = is_autotuned
        self.is_autotuning = False
        """Whether `cudnn.benchmark` may be trying algorithms in the latest batch."""
        self.has_unlogged_autotuning = False
        """Whether it may have been since the last window was taken."""
        self._tuned_batches: set[Hashable] = set()

    def begin_batch(self, kind: str, shapes: Sequence[Hashable], *, is_first_step: bool) -> None:
        """Start a batch with tensors of these shapes. Nothing is tuned until the first optimizer step is over."""
        self.step_peak_bytes = 0
        if self._is_autotuned:
            batch = (kind, *shapes)
            self.is_autotuning = is_first_step or batch not in self._tuned_batches
            self.has_unlogged_autotuning |= self.is_autotuning
            if len(self._tuned_batches) < _MOST_TUNED_BATCHES:
                self._tuned_batches.add(batch)

    def add(self, phase: str, peak_bytes: int) -> None:
        """Take note of a peak on this rank. The meter calls this several times in every step."""
        if phase in _FORWARD_AND_BACKWARD_PHASES and peak_bytes > self.step_peak_bytes:
            self.step_peak_bytes = peak_bytes

        # Most peaks raise nothing, and leave here. `of_run` needs no test, as it is never below the unlogged peaks.
        unlogged = self.unlogged.peaks
        comparable = self.comparable
        of_all_runs = self._of_all_runs
        is_new_for_window = phase not in unlogged or peak_bytes > unlogged[phase]
        is_new_for_comparison = phase not in comparable or peak_bytes > comparable[phase]
        is_new_for_all_runs = phase not in of_all_runs or peak_bytes > of_all_runs[phase]
        if not (is_new_for_window or is_new_for_comparison or is_new_for_all_runs):
            return

        if not self.is_autotuning:
            self._budget.add_peak(phase, peak_bytes)
        # The sanity check runs before there is optimizer state, so it says little about validation.
        if phase == SANITY_CHECK:
            return
        keep_highest(unlogged, phase, peak_bytes)
        keep_highest(self.of_run, phase, peak_bytes)
        keep_highest(of_all_runs, phase, peak_bytes)
        if not self.is_autotuning:
            keep_highest(comparable, phase, peak_bytes)

    @property
    def settled(self) -> dict[str, int]:
        """The run's highest peaks, without those of autotuning in each phase that has had others."""
        return {**self.of_run, **self.comparable}

    def add_gathered(self, window: Window) -> None:
        """Take note of the peaks in a window into which those of the other ranks have been merged."""
        for phase, peak_bytes in window.peaks.items():
            keep_highest(self.of_run, phase, peak_bytes)
            keep_highest(self._of_all_runs, phase, peak_bytes)
            # A window does not tell whether its peaks came during autotuning.
            if not self._is_autotuned:
                keep_highest(self.comparable, phase, peak_bytes)

    def take_window(self, only_phase: str | None) -> Window:
        """Remove and return the unlogged values. With `only_phase`, the other phases' peaks stay for a later write."""
        unlogged = self.unlogged
        window = Window(micro_batches=unlogged.micro_batches, recoveries=unlogged.recoveries)
        unlogged.micro_batches = 0
        self.has_unlogged_autotuning &= only_phase is not None
        for phase in list(unlogged.peaks):
            if only_phase is None or phase == only_phase:
                window.peaks[phase] = unlogged.peaks.pop(phase)
        return window
