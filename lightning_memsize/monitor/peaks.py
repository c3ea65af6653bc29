"""The highest peak of each phase, over each span of time that the monitor needs one for."""

from collections.abc import Callable

from lightning_memsize.monitor.diagnosis.budget import BudgetWatch
from lightning_memsize.monitor.phases import SANITY_CHECK
from lightning_memsize.monitor.window import Window, keep_highest
from lightning_memsize.records.trace import PHASES

# The phases that smaller micro-batches make smaller. A step of evaluation is a forward pass.
_FORWARD_AND_BACKWARD_PHASES = frozenset({*PHASES, SANITY_CHECK} - {"optimizer"})


class RunPeaks:
    """Receives each peak from the meter, and keeps the highest for the batch, the next write, the run and all runs.

    Args:
        of_all_runs: The callback's `measured`, which outlasts the run and is updated in place.
        budget: Is told of each peak that may be the run's highest.
        is_autotuned: Whether `cudnn.benchmark` is on. It tries each algorithm on the first batch, with workspaces that
            no later step needs, so the peaks before the first optimizer step say nothing about the prediction.
        optimizer_steps: Returns the number of optimizer steps so far.
    """

    def __init__(
        self,
        of_all_runs: dict[str, int],
        budget: BudgetWatch,
        *,
        is_autotuned: bool,
        optimizer_steps: Callable[[], int],
    ) -> None:
        self.step_peak_bytes = 0
        """The peak of the latest batch's forward and backward passes. The monitor resets it when a batch begins."""
        self.unlogged = Window()
        """The peaks and the counts of micro-batches that have yet to be written to the loggers."""
        self.of_run: dict[str, int] = {}
        """The highest peak of each phase in this run."""
        self.comparable: dict[str, int] = {}
        """The peaks to compare with the prediction, which are those of this run except during autotuning."""
        self._of_all_runs = of_all_runs
        self._budget = budget
        self._is_autotuned = is_autotuned
        self._optimizer_steps = optimizer_steps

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

        self._budget.add_peak(phase, peak_bytes)
        # The sanity check runs before there is optimizer state, so it says little about validation.
        if phase == SANITY_CHECK:
            return
        keep_highest(unlogged, phase, peak_bytes)
        keep_highest(self.of_run, phase, peak_bytes)
        keep_highest(of_all_runs, phase, peak_bytes)
        if not self._is_autotuned or self._optimizer_steps():
            keep_highest(comparable, phase, peak_bytes)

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
        for phase in list(unlogged.peaks):
            if only_phase is None or phase == only_phase:
                window.peaks[phase] = unlogged.peaks.pop(phase)
        return window
