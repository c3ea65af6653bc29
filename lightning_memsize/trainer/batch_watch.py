"""Noticing, before it runs, a batch that is larger than planned and will not fit."""

import math
from collections.abc import Callable
from typing import Any

from lightning_memsize.batches import tensor_bytes, tensor_shapes
from lightning_memsize.data.workload import VALIDATION
from lightning_memsize.records.trace import MAIN_PHASES
from lightning_memsize.result import Estimate
from lightning_memsize.search.batch_size import peak_when_grown, required_at
from lightning_memsize.units import format_bytes

# A rehearsal holds up the run, and data that is sorted by length sets a new record at every step.
_MOST_REHEARSALS = 4


class Watch:
    """Checks each batch against the plan. Most cost one comparison, and only one that might not fit is rehearsed."""

    def __init__(
        self, role: str, estimate: Estimate, planned_bytes: int, estimate_for: Callable[[Any], Estimate] | None
    ) -> None:
        """`planned_bytes` is the size of the batch that `estimate` is for. `estimate_for` rehearses another batch."""
        self._stage = "validate" if role == VALIDATION else role
        self._estimate_for = estimate_for
        self._estimate = estimate
        self._planned_bytes = self._cleared_bytes = max(planned_bytes, 1)
        self._first_planned_bytes = self._planned_bytes
        self._rehearsals_left = _MOST_REHEARSALS
        self._inside_fit = role == VALIDATION

    def check(self, batch: Any) -> str | None:
        """A warning if the batch is predicted not to fit."""
        size_bytes = tensor_bytes(batch)
        if size_bytes <= self._cleared_bytes:
            return None
        self._cleared_bytes = size_bytes
        growth, budget_bytes = size_bytes / self._planned_bytes, self._estimate.budget_bytes
        # Attention grows with the square of the length, and little grows faster.
        if self._extrapolate(growth**2) <= budget_bytes:
            return None
        required_bytes = self._rehearse(batch, size_bytes) or self._extrapolate(growth)
        if required_bytes <= budget_bytes:
            return None
        shape = "x".join(map(str, max(tensor_shapes(batch), key=math.prod)))
        return (
            f"This {'validation ' if self._inside_fit else ''}batch ({shape}) is larger than planned, "
            f"{size_bytes / self._first_planned_bytes:.2f} times the size, and is predicted not to fit: it needs "
            f"{format_bytes(required_bytes)} and has {format_bytes(budget_bytes)}, short by "
            f"{format_bytes(required_bytes - budget_bytes)}. Pass such a batch as example_batch= to plan for it."
        )

    def _extrapolate(self, growth: float) -> float:
        return required_at(self._estimate, peak_when_grown(self._estimate, MAIN_PHASES[self._stage], growth))

    def _rehearse(self, batch: Any, size_bytes: int) -> float | None:
        if self._estimate_for is None or not self._rehearsals_left:
            return None
        self._rehearsals_left -= 1
        new = self._estimate_for(batch)
        if new.method != "traced":
            self._rehearsals_left = 0
            return None
        if self._inside_fit:
            held = self._estimate.breakdown
            training_bytes = held.get("optimizer_state", 0) + held.get("communication", 0)
            return required_at(self._estimate, new.peak_bytes + training_bytes)
        self._estimate, self._planned_bytes = new, size_bytes
        return new.required_bytes
