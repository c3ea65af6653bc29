"""Noticing, at any point of a run, that the run has used up its budget or nearly so."""

from lightning_memsize.result import Estimate
from lightning_memsize.units import MIB, format_bytes

# The warning comes when less than this share of the memory is left. The share is below the safety margin of an
# estimate, so that a run which goes as planned never comes this close.
_NEARLY_GONE_SHARE = 0.02
# On a CPU, a smaller peak may be the heap's noise.
_SMALLEST_PEAK_BYTES = 16 * MIB


class BudgetWatch:
    """Follows the run's highest peak, and gives one warning when that peak leaves almost no room."""

    def __init__(self) -> None:
        self.is_done = False
        """Whether the warning has been given or is not wanted, so that `check` need not be called again."""
        self.needs_check = False
        """Whether the peak has risen since the last check."""
        self._peak_bytes = 0
        self._peak_phase = ""

    def add_peak(self, phase: str, peak_bytes: int) -> None:
        """Keep a peak if it is the highest so far."""
        if peak_bytes > self._peak_bytes:
            self._peak_bytes = peak_bytes
            self._peak_phase = phase
            self.needs_check = not self.is_done

    def check(self, estimate: Estimate, step: int, room_bytes: int | None) -> str | None:
        """Return the warning if it is due.

        `room_bytes` is what the device has left, if that has been read. Other processes can use that up too.
        """
        self.needs_check = False
        if self._peak_bytes < _SMALLEST_PEAK_BYTES or not estimate.budget_bytes:
            return None
        # A run that was predicted not to fit has had its warning.
        if estimate.fits is False:
            return None

        left_bytes = estimate.budget_bytes - self._peak_bytes
        if room_bytes is not None:
            left_bytes = min(left_bytes, room_bytes)
        usable_bytes = self._peak_bytes + left_bytes
        if left_bytes >= _NEARLY_GONE_SHARE * usable_bytes:
            return None
        self.is_done = True
        return self._warning(estimate, step, left_bytes)

    def _warning(self, estimate: Estimate, step: int, left_bytes: int) -> str:
        phase = self._peak_phase.replace("_", " ")
        if self._peak_bytes > estimate.budget_bytes:
            relation = "has passed"
        else:
            relation = f"leaves {format_bytes(max(left_bytes, 0))} of"
        return (
            f"A peak of {format_bytes(self._peak_bytes)} in {phase}, by step {step:,}, {relation} the budget of "
            f"{format_bytes(estimate.budget_bytes)}. The plan was for a peak of {format_bytes(estimate.peak_bytes)}. "
            "Unless memory use falls, the run may not get to its end."
        )
