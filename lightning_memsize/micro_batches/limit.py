"""The two limits on the load of a micro-batch.

A load is what `PeakModel` predicts for a micro-batch, beyond the memory that the run holds anyway. `MeasuredLimit` is
the highest load that should fit, as the plan says and measurements correct. `FailureLimit` stays below a load that has
run out of memory all the same.
"""

import math
from collections import deque
from typing import NamedTuple

from lightning_memsize.calibration import CLOSE_LOADS_RATIO, RETREAT_SHARE, USABLE_ROOM_SHARE
from lightning_memsize.micro_batches.gpu_memory import AvailableMemory
from lightning_memsize.records.step_plan import StepPlan

_PEAKS_KEPT = 32
# A measurement that differs from the plan by no more than this share confirms the plan.
_TOLERANCE = 0.03
# Below this share of the memory that the plan leaves for a step, a peak says little about the loads that matter.
_SMALLEST_USEFUL_SHARE = 0.25
# The wait before a load that has failed is tried again grows by this factor, up to so many batches.
_WAIT_GROWTH = 4
_LONGEST_WAIT = 1024


class _Measurement(NamedTuple):
    """One step's measured peak beside its prediction. Measurements are ordered by the peak."""

    size_bytes: int
    """The peak, beyond the memory that the run holds anyway."""
    load: float
    proves_the_load: bool
    """Whether the step ran within the budget and with the cache as it was, needing no allowance for fragmentation."""


class MeasuredLimit:
    """The highest load that should fit: the plan's limit, corrected by measured peaks and by the GPU's free memory.

    The highest of the recent peaks gives the ratio of real bytes to predicted ones. While that ratio is near 1, the
    planned limit stands. Otherwise the limit is the memory that the plan leaves for a step, divided by the ratio. So if
    1,000 MiB are left, and a load of 400 MiB has taken 500, the limit is a load of 800 MiB. The limit then moves with
    any memory that the GPU has gained or lost since the plan was made.
    """

    def __init__(self, plan: StepPlan, planned_limit: float) -> None:
        """Start from `planned_limit`. If that is infinite, loads are not in bytes and the limit never changes."""
        self.value = planned_limit
        """The usual limit, which allows for the fragmentation that earlier steps have left in the allocator's cache."""
        self.with_empty_cache = planned_limit
        """The limit for a micro-batch that starts from an empty cache."""
        self._plan = plan
        self._planned_limit = planned_limit
        self._available = AvailableMemory(plan.most_bytes)
        self._recent: deque[_Measurement] = deque(maxlen=_PEAKS_KEPT)

    def see(self, load: float, peak_bytes: int, *, may_rise: bool, is_typical: bool) -> None:
        """Correct the limit by the measured peak of a step that ran at this load.

        A peak below its prediction counts only if the limit `may_rise`. It must not until the optimizer has its state,
        as peaks are lower then than they will be. A step that `is_typical` has found the cache as later ones will.
        """
        plan = self._plan
        size_bytes = peak_bytes - plan.resident_bytes
        if size_bytes <= 0:
            return
        if max(load, size_bytes) < _SMALLEST_USEFUL_SHARE * (plan.safe_bytes - plan.resident_bytes):
            return
        if size_bytes >= load or may_rise:
            # A step that has run has shown how much of the room for the context and NCCL was not needed.
            proves_the_load = is_typical and peak_bytes <= plan.most_bytes + plan.kept_bytes
            self._recent.append(_Measurement(size_bytes, load, proves_the_load))
            self._update()

    def set_available_memory(self, available: AvailableMemory) -> None:
        """Correct the limit by what the GPU has now.

        The plan could only assume what NCCL takes, and another process may have come or gone.
        """
        self._available = available
        self._update()

    def _update(self) -> None:
        if self._planned_limit == math.inf:
            return
        plan = self._plan
        available_bytes, fragmented_bytes = self._available

        # Correct for the error of the prediction.
        bytes_per_load = 1.0
        proven_load = 0.0
        if self._recent:
            highest = max(self._recent)
            bytes_per_load = highest.size_bytes / highest.load
            if highest.proves_the_load:
                proven_load = highest.load
        if abs(bytes_per_load - 1) <= _TOLERANCE:
            self.value = self._planned_limit
        else:
            self.value = max((plan.safe_bytes - plan.resident_bytes) / bytes_per_load, proven_load)

        # Correct for the memory that the GPU has now. A gain raises the limit no higher than that for an empty cache.
        free_bytes = available_bytes - fragmented_bytes - plan.resident_bytes
        free_load = free_bytes / bytes_per_load
        self.with_empty_cache = USABLE_ROOM_SHARE * free_load
        if proven_load <= free_load:
            # A load that has run has shown that its own gaps are smaller than that share allows for.
            self.with_empty_cache = max(self.with_empty_cache, proven_load)
        gained_bytes = available_bytes - plan.most_bytes
        if gained_bytes > 0:
            # What the plan has kept for the context and NCCL is no gain, as they may yet take it.
            gained_bytes = max(gained_bytes - plan.kept_bytes, 0)
        if abs(gained_bytes) > _TOLERANCE * plan.most_bytes:
            moved_limit = self.value + gained_bytes * plan.safe_share / bytes_per_load
            self.value = min(moved_limit, max(self.value, self.with_empty_cache))

    def share_that_fits(self, needed_bytes: int) -> float:
        """Return the largest share that can fit of a micro-batch that failed on its way to this much memory."""
        resident_bytes = self._plan.resident_bytes
        available_for_step = max(self._available.size_bytes - resident_bytes, 1)
        needed_for_step = max(needed_bytes - resident_bytes, 1)
        return available_for_step / needed_for_step


class FailureLimit:
    """Keeps loads below one that ran out of memory, and lets a higher one be tried again from time to time.

    The limit is infinite until a load fails. It then retreats below that load, and searches upwards by bisection: it is
    halfway between the highest load that ran and the lowest that did not, until those two are close.

    One failure may be chance, so the next batch above the limit runs as planned, as a trial. If the failed load gets
    through, the limit is infinite again. Each time that a trial fails, the wait until the next one grows fourfold.

    For example, a load of 1,000 fails, and the limit retreats to 700. The next batch is a trial at 1,000 and fails too,
    so the four batches after it are held to the limit. When one has run at 650 the limit is 825, and when one has run
    at 800 it is 900. The fifth batch is the next trial, and if that fails the wait is 16 batches.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all failures."""
        self.value = math.inf
        """The highest load that a batch may have, other than in a trial."""
        self._lowest_failed = math.inf
        """The lowest load that has failed. It is infinite while no failure counts."""
        self._highest_passed = 0.0
        """The highest load below `_lowest_failed` that has got through since a failure."""
        self._wait = 0
        """The number of batches above the limit that are refused between two trials."""
        self._batches_until_trial = 0
        self._is_trial = False

    def admits(self, load: float) -> bool:
        """Return whether a batch may run at this load, which is within the measured limit. Ask once for each batch."""
        if load <= self.value:
            self._is_trial = False
            return True
        self._is_trial = self._batches_until_trial == 0
        if not self._is_trial:
            self._batches_until_trial -= 1
        return self._is_trial

    def record_success(self, load: float) -> None:
        """Take note that a whole batch has got through, with no micro-batch above this load."""
        if self._lowest_failed == math.inf:
            self._wait //= 2
        elif load >= self._lowest_failed:
            # A success too may be chance, so the wait and the load that was safe are forgotten only gradually.
            self._lowest_failed = math.inf
            self.value = math.inf
        elif load > self._highest_passed:
            self._highest_passed = load
            self._bisect()

    def record_failure(self, load: float, share_that_fits: float) -> None:
        """Take note that this load has run out of memory, and that at most this share of it can fit."""
        was_unlimited = self._lowest_failed == math.inf
        was_lifted_recently = was_unlimited and self._wait > 0
        if self._is_trial or was_lifted_recently:
            self._wait = min(max(self._wait, 1) * _WAIT_GROWTH, _LONGEST_WAIT)
            self._batches_until_trial = self._wait
            self._is_trial = False

        self._lowest_failed = min(self._lowest_failed, load)
        is_new_shortage = was_unlimited and self._wait == 0
        if is_new_shortage or self._highest_passed >= self._lowest_failed:
            self._highest_passed = 0.0

        self._bisect()
        # The size of the request that failed may rule out more than bisection does, but never a load that has run.
        fitting_load = load * share_that_fits * USABLE_ROOM_SHARE
        self.value = min(self.value, max(fitting_load, self._highest_passed))

    def _bisect(self) -> None:
        """Set the limit between the highest load that ran and the lowest that failed."""
        if self._highest_passed * CLOSE_LOADS_RATIO >= self._lowest_failed:
            self.value = self._highest_passed
        else:
            halfway = (self._highest_passed + self._lowest_failed) / 2
            self.value = max(RETREAT_SHARE * self._lowest_failed, halfway)
