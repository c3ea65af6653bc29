"""The highest load that a micro-batch may have, as the plan says and the run corrects.

A load is what `PeakModel` predicts for a micro-batch, beyond the memory that the run holds anyway.
"""

import math
from collections import deque
from typing import NamedTuple

from lightning_memsize.calibration import CLOSE_LOADS_RATIO, RETREAT_SHARE, USABLE_ROOM_SHARE
from lightning_memsize.micro_batches.gpu_room import Room
from lightning_memsize.records.step_plan import StepPlan

_PEAKS_KEPT = 32
# A measurement that is this close to its prediction confirms the plan.
_AGREEMENT = 0.03
# Below this share of the room, a peak says little about the loads that matter.
_TELLING_SHARE = 0.25
_WAIT_GROWTH, _LONGEST_WAIT = 4, 1024


class _Measured(NamedTuple):
    size_bytes: int
    load: float
    proves_the_load: bool
    """It ran within the budget and with the cache as it was, so the room for fragmentation was not needed."""


class MeasuredLimit:
    """Moves the plan's limit by how far the highest recent peak was from its prediction, and by the card's room."""

    def __init__(self, plan: StepPlan, planned: float) -> None:
        self.value = self._planned = planned
        """It leaves room for the gaps that earlier steps have left in the allocator's cache."""
        self.with_empty_cache = planned
        self._plan, self._room = plan, Room(plan.most_bytes)
        self._recent: deque[_Measured] = deque(maxlen=_PEAKS_KEPT)

    def see(self, load: float, peak_bytes: int, *, may_rise: bool, is_typical: bool) -> None:
        """Until the optimizer has its state, peaks are lower than they will be, and so the limit must not rise.

        A step that `is_typical` has found the cache as later ones will.
        """
        plan = self._plan
        size_bytes = peak_bytes - plan.resident_bytes
        if size_bytes <= 0 or max(load, size_bytes) < _TELLING_SHARE * (plan.safe_bytes - plan.resident_bytes):
            return
        if size_bytes >= load or may_rise:
            is_proof = is_typical and peak_bytes <= plan.most_bytes
            self._recent.append(_Measured(size_bytes, load, is_proof))
            self._update()

    def set_room(self, room: Room) -> None:
        """The plan could only assume what NCCL takes, and another process may have come or gone."""
        self._room = room
        self._update()

    def _update(self) -> None:
        plan, (room_bytes, pinned_bytes) = self._plan, self._room
        if self._planned == math.inf:
            return
        size_bytes, load, is_proof = max(self._recent, default=_Measured(1, 1, False))
        scale = size_bytes / load
        if abs(scale - 1) <= _AGREEMENT:
            self.value = self._planned
        else:
            self.value = max((plan.safe_bytes - plan.resident_bytes) / scale, load * is_proof)
        self.with_empty_cache = USABLE_ROOM_SHARE * (room_bytes - pinned_bytes - plan.resident_bytes) / scale
        if abs(room_bytes - plan.most_bytes) > _AGREEMENT * plan.most_bytes:
            moved = self.value + (room_bytes - plan.most_bytes) * plan.safe_share / scale
            self.value = min(moved, max(self.value, self.with_empty_cache))

    def share_that_fits(self, needed_bytes: int) -> float:
        """Return the most that can fit of a micro-batch that has failed on its way to this much memory."""
        resident_bytes = self._plan.resident_bytes
        return max(self._room.size_bytes - resident_bytes, 1) / max(needed_bytes - resident_bytes, 1)


class Ceiling:
    """Keeps loads below one that ran out of memory, and tries again from time to time.

    One failure may be chance, so the next large batch is tried as planned. Each time that fails too, the wait until the
    next trial grows fourfold. Meanwhile the ceiling is halfway between the highest load that ran and the lowest that
    did not.
    """

    def __init__(self) -> None:
        self.lift()

    def lift(self) -> None:
        self.value = self._failed = math.inf
        self._passed = 0.0
        self._wait = self._batches_left = 0
        self._is_trial = False

    def admits(self, load: float) -> bool:
        """Return whether this batch may run at a load that is within the plan's limit. Ask once for each batch."""
        self._is_trial = load > self.value and self._batches_left == 0
        if load > self.value and not self._is_trial:
            self._batches_left -= 1
        return load <= self.value or self._is_trial

    def passed(self, load: float) -> None:
        """A whole batch has got through, with no micro-batch above this load."""
        if self._failed == math.inf:
            self._wait //= 2
        elif load >= self._failed:
            # That too may be chance, so the wait and the load that was safe are forgotten only by and by.
            self.value = self._failed = math.inf
        elif load > self._passed:
            self._passed = load
            self._update()

    def failed(self, load: float, share_that_fits: float) -> None:
        if self._is_trial or (self._wait and self._failed == math.inf):
            self._wait = self._batches_left = min(max(self._wait, 1) * _WAIT_GROWTH, _LONGEST_WAIT)
            self._is_trial = False
        if self._failed == math.inf and not self._wait:
            self._passed = 0.0
        self._failed = min(self._failed, load)
        if self._passed >= self._failed:
            self._passed = 0.0
        self._update()
        self.value = min(self.value, max(load * share_that_fits * USABLE_ROOM_SHARE, self._passed))

    def _update(self) -> None:
        if self._passed * CLOSE_LOADS_RATIO >= self._failed:
            self.value = self._passed
        else:
            self.value = max(RETREAT_SHARE * self._failed, (self._passed + self._failed) / 2)
