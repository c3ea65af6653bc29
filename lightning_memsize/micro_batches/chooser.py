"""Choosing where to cut each batch, from its shapes alone."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from lightning_memsize.calibration import CLEARLY_BELOW_SHARE, NOTABLE_FRAGMENTED_SHARE, WORTH_EMPTYING_RATIO
from lightning_memsize.inputs.batches import tensor_bytes
from lightning_memsize.inputs.cutting.forms import can_be_cut, form_of, plain_shapes, sample_count_in, sample_sizes
from lightning_memsize.micro_batches.gpu_memory import AvailableMemory
from lightning_memsize.micro_batches.limit import FailureLimit, MeasuredLimit
from lightning_memsize.micro_batches.peak_model import PeakModel
from lightning_memsize.micro_batches.sample_range import SampleRange, split_evenly
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.step_plan import BatchForm, RehearsedPeak, SampleSizes, StepPlan

# A rehearsal holds up the run, and data that is sorted by length sets a new record at every step.
_MOST_REHEARSALS = 6
_SHAPES_REMEMBERED = 256
_LEAST_LOAD_SHARE = 0.05
# The GPU counts as having more memory than before once it has this many times as much.
_MORE_MEMORY_RATIO = 1.05

Rehearse = Callable[[Any], RehearsedPeak | None]
"""A function that rehearses the step on a real batch, and returns the peak, or None if the rehearsal fails."""


class Loads:
    """The predicted load of any range of one batch's samples: a fixed part, plus a cost for each sample."""

    def __init__(self, form: BatchForm | None, samples: SampleSizes, costs: list[float], fixed_bytes: float) -> None:
        """`costs` has the cost of one sample for each entry of `samples`. `fixed_bytes` is part of every load."""
        self.form = form
        """The batch's form, or None if the batch cannot be cut and so counts as one sample."""
        self.samples = samples
        self.is_uniform = len(costs) == 1
        """Whether one entry stands for all samples, as in a stacked batch. Otherwise each sample has its own."""
        self._fixed_bytes = fixed_bytes
        self._uniform_cost = costs[0]
        self._cumulative_costs: list[float] | None = None
        """The cost of the first 0, 1, 2, ... samples, unless the batch is uniform."""
        if self.is_uniform:
            sample_count, _ = samples[0]
        else:
            sample_count = len(costs)
            self._cumulative_costs = list(accumulate(costs, initial=0.0))
        self.whole = SampleRange(0, sample_count)
        self.total = self.of(self.whole)
        """The load of the batch if it is not cut."""

    def of(self, samples: SampleRange) -> float:
        """Return the load of a micro-batch of these samples."""
        if self._cumulative_costs is None:
            return self._fixed_bytes + self._uniform_cost * (samples.end - samples.start)
        return self._fixed_bytes + self._cumulative_costs[samples.end] - self._cumulative_costs[samples.start]

    def split_within(self, samples: SampleRange, limit: float) -> list[SampleRange]:
        """Return the fewest micro-batches with no load above the limit. A single sample may be above it."""
        if samples.size == 1 or self.of(samples) <= limit:
            return [samples]
        if self.is_uniform:
            fitting_size = 1
            if self._uniform_cost:
                fitting_size = max(int((limit - self._fixed_bytes) / self._uniform_cost), 1)
            return split_evenly(samples, math.ceil(samples.size / fitting_size))

        # Filling each micro-batch in turn gives the fewest. As many of equal size are preferred, if they fit too.
        starts = [samples.start]
        for end in range(samples.start + 2, samples.end + 1):
            if self.of(SampleRange(starts[-1], end)) > limit:
                starts.append(end - 1)
        even_ranges = split_evenly(samples, len(starts))
        if all(self.of(part) <= limit for part in even_ranges):
            return even_ranges
        return [SampleRange(start, end) for start, end in pairwise([*starts, samples.end])]


class Cuts(NamedTuple):
    """The micro-batches that a batch starts with."""

    ranges: list[SampleRange]
    needs_empty_cache: bool = False
    """Whether each comes so close to the GPU's size that it fits only without the fragmentation of those before it."""


class Chooser:
    """Predicts the load of one loop's batches, and cuts each into the fewest micro-batches that are within the limit.

    For each batch, `loads_of` predicts the loads from the shapes, by a `PeakModel` of the rehearsals so far. `cuts`
    then holds the loads against two limits: the `MeasuredLimit`, which starts from the plan, and a `FailureLimit`,
    which the run teaches through `record_failure` and `record_success`. After a failure, `cut_again` gives smaller
    micro-batches. Each limit has a second value, usually higher, for micro-batches that start from an empty cache.

    For example, every load has a fixed part of 100 MiB, and the measured limit is 1,000 MiB:

    1. A batch of 32 short samples at 20 MiB each has a load of 740, and runs whole.
    2. A batch of 32 long samples at 50 MiB each has a load of 1,700. As 18 samples fit, it is cut into 2 x 16, each
       with a load of 900.
    3. The first of the two runs out of memory all the same, and the failure limit retreats to 630. As 10 samples fit
       now, the batch runs as 4 x 8.
    4. That failure may have been chance, so the next long batch is tried as 2 x 16 again. If that fails too, the next
       four long batches are held to the failure limit.

    Without a rehearsal to go by, a load is a number of elements, and only running out of memory sets a limit.
    """

    def __init__(self, plan: StepPlan, expected_size: Callable[[], int | None], rehearse: Rehearse | None) -> None:
        """`expected_size` gives the loader's batch size, for a step of which no rehearsal has seen a batch."""
        self.plan = plan
        self.may_cut = plan.additivity.may_be_cut
        """Whether the step is taken to work on a part of its batch. A run clears this if the step raises on one."""
        self._form = plan.planned.form if plan.planned else None
        self._expected_size = expected_size
        # BatchNorm1d raises on one sample.
        self._avoids_single_samples = any(caveat.kind == "batch_norm" for caveat in plan.additivity.caveats)
        self._failure_limit = FailureLimit()
        self._failure_limit_with_empty_cache = FailureLimit()
        self._available: AvailableMemory | None = None
        self._load_share = 1.0
        """The share of its rehearsed memory that a step takes, now that more of it is checkpointed."""
        self._rehearse = rehearse
        self._rehearsals_left = _MOST_REHEARSALS
        self._peaks = list(plan.peaks)
        self._fit_model()

    # Fitting the model.

    def _fit_model(self) -> None:
        """Fit the model to the peaks so far, and start again with everything that is in units of its loads."""
        self.model = PeakModel(self._peaks) if self._peaks else None
        self._loads_by_shapes: dict[object, Loads] = {}
        planned_loads = self._loads_of_planned_micro_batches()
        self.planned_load = max((loads.total for loads in planned_loads), default=0.0)
        """The highest load that the estimate has shown to fit, which is zero if it has shown none."""
        self.limit = MeasuredLimit(self.plan, self._planned_limit(planned_loads))
        if self._available is not None:
            self.limit.set_available_memory(self._available)

    def _loads_of_planned_micro_batches(self) -> list[Loads]:
        """Return the loads of the micro-batches that the estimate ran, if it fits and there is a model."""
        planned = self.plan.planned
        if self.model is None or planned is None or not self.plan.fits:
            return []
        return [self._predict(planned.form, samples, planned.input_bytes) for samples in planned.micro_batches]

    def _planned_limit(self, planned_loads: list[Loads]) -> float:
        """Return the limit that cuts the estimate's own batch as the search did, which also replayed the allocator."""
        if self.model is None:
            return math.inf
        plan = self.plan
        limit = plan.safe_bytes - plan.resident_bytes
        if not planned_loads:
            return limit
        # The search has ruled out one micro-batch fewer, unless the user's largest size was the reason for the count.
        is_stacked = planned_loads[0].form == "stacked"
        if plan.choice is not None and plan.choice.cuts and is_stacked and not plan.largest:
            ruled_out_load = _load_with_one_micro_batch_fewer(planned_loads[0], plan.choice)
            limit = min(limit, ruled_out_load * CLEARLY_BELOW_SHARE)
        return max(limit, self.planned_load + 1)

    def _rehearse_and_refit(self, batch: Any) -> None:
        """Fit the model anew with this batch's own peak. After a rehearsal that fails there are no more."""
        peak = self._rehearse(batch) if self._rehearse else None
        if peak is None:
            self._rehearsals_left = 0
            return
        self._rehearsals_left -= 1
        self._peaks.append(peak)
        self._fit_model()

    # Predicting a batch.

    def loads_of(self, batch: Any, *, exactly: bool = False, may_rehearse: bool = True) -> Loads:
        """Predict a batch's loads. It is rehearsed first if it is unlike those before and might not fit, or `exactly`.

        There is no rehearsal for sizes that have had one, or once the rehearsals are used up.
        """
        shapes = plain_shapes(batch)
        remembered = self._loads_by_shapes.get(shapes)
        if remembered is not None and not exactly:
            return remembered

        if self.plan.planned is None and self._form is None:
            self._form = form_of(batch, self._expected_size())
        size = sample_count_in(batch, self._form) if self._form else None
        form = self._form if size else None
        samples = sample_sizes(batch, form, size)
        input_bytes = tensor_bytes(batch)

        wants_rehearsal = self._rehearsals_left > 0 and (exactly or self._is_uncertain(samples, input_bytes))
        if may_rehearse and wants_rehearsal and all(peak.samples != samples for peak in self._peaks):
            self._rehearse_and_refit(batch)

        loads = self._predict(form, samples, input_bytes, self._load_share)
        if shapes is not None and len(self._loads_by_shapes) < _SHAPES_REMEMBERED:
            self._loads_by_shapes[shapes] = loads
        return loads

    def current_loads(self, batch: Any, foreseen: Loads | None) -> Loads:
        """Return the loads that were `foreseen` before the step, unless a hook has since changed the batch's size."""
        if foreseen is None:
            return self.loads_of(batch)
        if foreseen.form is None or sample_count_in(batch, foreseen.form) == foreseen.whole.size:
            return foreseen
        return self.loads_of(batch)

    def _predict(self, form: BatchForm | None, samples: SampleSizes, input_bytes: int, share: float = 1.0) -> Loads:
        model = self.model
        if model is None:
            element_counts = [sum(size) + 1.0 for _, size in samples]
            return Loads(form, samples, element_counts, fixed_bytes=0.0)
        costs = [share * model.cost_of(size) for _, size in samples]
        # The whole batch stays on the device while any of its micro-batches runs.
        return Loads(form, samples, costs, share * model.constant_bytes + input_bytes)

    def _is_uncertain(self, samples: SampleSizes, input_bytes: int) -> bool:
        """Return whether some samples are unlike the rehearsed ones, and at worst put the batch above the limit."""
        model = self.model
        if model is None:
            return False
        bounds = [model.bound_of(size) for _, size in samples]
        if not any(bounds):
            return False
        worst_costs = []
        for (count, size), bound in zip(samples, bounds, strict=True):
            worst_cost = model.cost_of(size) if bound is None else bound
            worst_costs.append(count * worst_cost)
        return model.constant_bytes + input_bytes + sum(worst_costs) > self.limit.value

    # Cutting a batch.

    def can_cut(self, batch: Any, loads: Loads) -> bool:
        """Return whether both the step and this batch allow cutting."""
        if loads.form is None or not self.may_cut:
            return False
        return can_be_cut(batch, loads.form, loads.whole.size)

    def fits_whole(self, loads: Loads) -> bool:
        """Return whether the batch is within both limits without being cut."""
        return loads.total <= self.limit.value and loads.total <= self._failure_limit.value

    def is_beyond_the_plan(self, loads: Loads) -> bool:
        """Return whether the whole batch is both larger than any that the estimate ran, and over the measured limit."""
        return loads.total > self.planned_load and loads.total > self.limit.value

    def cuts(self, loads: Loads, *, may_fail: bool) -> Cuts:
        """Return the micro-batches that a batch starts with. Ask once for each batch, since trials are counted.

        Only a batch that `may_fail` goes to the very limit of the GPU, with the cache emptied for each micro-batch.
        That is a training batch on a rank that can recover alone.
        """
        if self.fits_whole(loads) and self.plan.largest is None:
            return Cuts([loads.whole])
        # A limit that has moved is no reason to change the results of a batch like the planned one. Only a failure is.
        is_planned_whole = self.plan.avoids_cutting and not (self.plan.choice and self.plan.choice.cuts)
        if is_planned_whole and loads.total <= min(self.planned_load, self._failure_limit.value):
            return Cuts([loads.whole])
        ranges = self._split_new_batch(loads, self.limit.value, self._failure_limit)
        may_fill_the_gpu = may_fail and self.plan.may_use_whole_gpu
        if len(ranges) == 1 or not may_fill_the_gpu:
            return Cuts(ranges)

        ranges_if_emptied = self._split_new_batch(
            loads, self.limit.with_empty_cache, self._failure_limit_with_empty_cache
        )
        if len(ranges_if_emptied) * WORTH_EMPTYING_RATIO < len(ranges):
            return Cuts(ranges_if_emptied, needs_empty_cache=True)
        # Gradients that were allocated in large blocks leave less memory than was planned, until they are made anew.
        is_fragmented = len(ranges_if_emptied) > len(ranges)
        return Cuts(ranges, needs_empty_cache=is_fragmented)

    def cuts_within_the_plan(self, loads: Loads, *, trains: bool) -> Cuts:
        """Return a batch's micro-batches on a rank that might not survive running out of memory.

        Where the plan had to cut, only its own load has been replayed through the allocator. A load between that and
        the one that was ruled out, as of an epoch's short last batch, may fail on fragmentation.

        Training may also leave the optimizer's state in other segments than it did in the replay. Its own steps reuse
        the gaps there, but an evaluation's tensors have other sizes. So an evaluation does not count on notable gaps.
        """
        plan_had_to_cut = self.plan.choice is not None and self.plan.choice.cuts and self.planned_load > 0
        if not plan_had_to_cut:
            return self.cuts(loads, may_fail=False)
        limit = min(self.limit.value, self.planned_load + 1)
        if not trains and self.is_notably_fragmented:
            limit = min(limit, self.limit.with_empty_cache)
        return Cuts(self._split_new_batch(loads, limit, self._failure_limit))

    def cut_again(self, loads: Loads, samples: SampleRange, *, is_emptied: bool) -> list[SampleRange]:
        """Return new micro-batches for some samples of a batch in which a micro-batch has failed.

        They never count as a trial of a `FailureLimit`.
        """
        if is_emptied:
            limit = min(self.limit.with_empty_cache, self._failure_limit_with_empty_cache.value)
        else:
            limit = min(self.limit.value, self._failure_limit.value)
        return self._split(loads, samples, limit)

    def _split_new_batch(self, loads: Loads, measured_limit: float, failure_limit: FailureLimit) -> list[SampleRange]:
        """Split a whole batch by the measured limit if the failure limit admits that, and else by the failure limit."""
        ranges = self._split(loads, loads.whole, measured_limit)
        if failure_limit.value == math.inf:
            return ranges
        highest_load = max(map(loads.of, ranges))
        if failure_limit.admits(highest_load):
            return ranges
        return self._split(loads, loads.whole, failure_limit.value)

    def _split(self, loads: Loads, samples: SampleRange, limit: float) -> list[SampleRange]:
        """Split samples by a limit on the load, by what BatchNorm needs, and by the user's largest batch size."""
        ranges = loads.split_within(samples, limit)
        if self._avoids_single_samples and loads.is_uniform and ranges[0].size > 1:
            ranges = split_evenly(samples, min(len(ranges), samples.size // 2))

        largest = self.plan.largest
        if largest is None or samples.size <= largest:
            return ranges
        if loads.is_uniform:
            return split_evenly(samples, max(len(ranges), math.ceil(samples.size / largest)))
        capped_ranges = []
        for part in ranges:
            capped_ranges += split_evenly(part, math.ceil(part.size / largest))
        return capped_ranges

    # Learning from the run.

    @property
    def fragmented_bytes(self) -> int:
        """The size of the free blocks beside live tensors, as it was last given to `set_available_memory`."""
        return self._available.fragmented_bytes if self._available else 0

    @property
    def is_notably_fragmented(self) -> bool:
        """Whether much of the GPU is lost in the gaps beside long-lived tensors."""
        return self.fragmented_bytes > NOTABLE_FRAGMENTED_SHARE * self.plan.most_bytes

    def set_available_memory(self, available: AvailableMemory) -> None:
        """Take note of what the GPU can give. Failures that happened with clearly less memory no longer count."""
        earlier = self._available
        if earlier is not None and available.size_bytes > _MORE_MEMORY_RATIO * earlier.size_bytes:
            self._failure_limit.reset()
            self._failure_limit_with_empty_cache.reset()
        self._available = available
        self.limit.set_available_memory(available)

    def expect_lower_peaks(self, lower_bytes: int) -> None:
        """Take note that the planned step now needs so much less than in its rehearsal, and others in proportion."""
        if self.planned_load > 0:
            self._load_share = max(1 - lower_bytes / self.planned_load, _LEAST_LOAD_SHARE)
            self._loads_by_shapes = {}

    def record_success(self, load: float, *, was_emptied: bool) -> None:
        """Take note that a batch has got through with no failure, and that this was its highest load."""
        self._failure_limit_with_empty_cache.record_success(load)
        if not was_emptied:
            self._failure_limit.record_success(load)

    def record_failure(self, load: float, needed_bytes: int | None, *, was_emptied: bool) -> None:
        """Take note that a micro-batch of this load has run out of memory on its way to `needed_bytes`, if known."""
        share = self.limit.share_that_fits(needed_bytes) if needed_bytes else 1.0
        self._failure_limit.record_failure(load, share)
        # If what it needed would have fitted on the GPU, the same load may still run from an empty cache.
        may_be_fragmentation = share > 1 and not was_emptied
        if not may_be_fragmentation:
            self._failure_limit_with_empty_cache.record_failure(load, share)


def _load_with_one_micro_batch_fewer(loads: Loads, choice: BatchChoice) -> float:
    """Return the load that a planned micro-batch of a stacked batch would have if the batch were cut once less."""
    coarser_choice = choice.cut_into(choice.micro_batches - 1)
    sample_count = loads.whole.size * coarser_choice.step_size // choice.step_size
    return loads.of(SampleRange(0, sample_count))
