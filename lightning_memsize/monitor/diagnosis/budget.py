"""Noticing, at any point of a run, that it has used up its budget or nearly so."""

from lightning_memsize.result import Estimate
from lightning_memsize.units import MIB, format_bytes

# Less than the margin of an estimate, so that a run which goes as planned never comes this close.
_NEARLY_GONE = 0.02
# On a CPU, a smaller peak may be the heap's noise.
_LEAST_BYTES = 16 * MIB


class BudgetWatch:
    def __init__(self) -> None:
        self.is_done = False
        self.has_news = False
        """The peak has risen since the last check."""
        self._peak_bytes, self._phase = 0, ""

    def see(self, phase: str, peak_bytes: int) -> None:
        if peak_bytes > self._peak_bytes:
            self._peak_bytes, self._phase, self.has_news = peak_bytes, phase, not self.is_done

    def check(self, estimate: Estimate, step: int, room_bytes: int | None) -> str | None:
        """The warning, once. `room_bytes` is what the device has left, which other processes can take too."""
        budget_bytes, self.has_news = estimate.budget_bytes, False
        left_bytes = min(budget_bytes - self._peak_bytes, budget_bytes if room_bytes is None else room_bytes)
        # A run that was not to fit has had its warning.
        if self._peak_bytes < _LEAST_BYTES or not budget_bytes or estimate.fits is False:
            return None
        if left_bytes >= _NEARLY_GONE * (self._peak_bytes + left_bytes):
            return None
        self.is_done = True
        peak = f"A peak of {format_bytes(self._peak_bytes)} in {self._phase.replace('_', ' ')}, by step {step:,},"
        left = "has passed" if self._peak_bytes > budget_bytes else f"leaves {format_bytes(max(left_bytes, 0))} of"
        return (
            f"{peak} {left} the budget of {format_bytes(budget_bytes)}. The plan was for a peak of "
            f"{format_bytes(estimate.peak_bytes)}. Unless memory use falls, the run may not get to its end."
        )
