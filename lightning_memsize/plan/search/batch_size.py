"""This module finds the largest size that fits in few rehearsals, by predicting the answer before each of them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.plan.estimator import Evaluation, evaluate
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.notes import Failure, Omission
from lightning_memsize.records.trace import MAIN_PHASES
from lightning_memsize.result import Estimate

# No larger batch is tried, however large the dataset.
MOST_SAMPLES = 1 << 20
# Where memory is not linear in the size, each prediction may gain very little. So once more sizes than this have been
# traced, every other size is chosen by bisection.
_TRACES_BEFORE_BISECTING = 5
# One size may fail for a reason of its own, as BatchNorm does on one sample. Several mean that the step cannot resize.
_MOST_FAILURES = 3
# If the chosen size has failed before, its neighbours are tried in this order.
_NEIGHBOUR_OFFSETS = (0, 1, -1, 2, -2)

# These categories of `Estimate.breakdown` are held throughout a step, and do not depend on the batch.
RESIDENT_CATEGORIES = ("parameters", "buffers", "optimizer_state", "communication", "workspace")
# These terms of `Estimate.overhead` are not the allocator's memory, and so do not grow with its peak.
_OUTSIDE_THE_ALLOCATOR = ("context", "nccl", "checkpoint", "collected")


@dataclass(frozen=True)
class SearchResult:
    """The outcome of a search."""

    size: int | None
    """The largest size that fits, or None if no size is known to fit."""
    estimate: Estimate
    """The estimate at `size`, or else at the smallest size that was traced, or else at the start."""
    failure: Failure | Omission | None = None
    """Why no fitting size could be traced, if that leaves open whether there is one."""


def largest_batch(workload: Workload, baseline: Evaluation | None = None) -> Estimate | None:
    """Return the estimate of the largest batch that fits and that the dataset can fill, or None if none is found.

    `baseline` is an evaluation of the workload at any batch size. Giving it saves a rehearsal.
    """
    if workload.main is None or workload.batch_size is None:
        return None
    if baseline is None:
        baseline = evaluate(workload.job, workload.options)

    def evaluate_at(size: int) -> Evaluation:
        return evaluate(workload.at(size), workload.options)

    most_samples = min(workload.main.most or MOST_SAMPLES, MOST_SAMPLES)
    start = baseline.job.batch_size or workload.batch_size
    found = search(range(1, most_samples + 1), evaluate_at, start, baseline, MAIN_PHASES[workload.job.stage])
    return None if found.size is None else found.estimate


def search(
    sizes: Sequence[int],
    evaluate_at: Callable[[int], Evaluation],
    start: int,
    start_evaluation: Evaluation,
    phases: Collection[str],
    guess: int | None = None,
) -> SearchResult:
    """Find the largest of the sizes that fits. A size is anything that memory grows with, such as the batch size.

    Each rehearsal takes seconds, so the search does not begin by bisecting. It keeps two bounds: the largest size that
    is known to fit, and the next above it that is known not to. From the estimates so far it predicts the last size
    between the bounds that fits, and traces that size, which moves a bound. It ends when no size is left between the
    bounds, or when too many could not be traced. So the answer and the size after it have been traced, and a poor
    prediction costs only time.

    For example, a step takes 200 MiB for weights, 100 MiB for other tensors, and 20 MiB for each sample. The budget is
    1,010 MiB, and the search starts at 8:

        size  needs  fits  the next prediction
        8     460    yes   One estimate cannot tell the 100 MiB from the samples' memory. If both grow, 24 fits.
        24    780    yes   The line through 8 and 24 reaches the budget at 35.5.
        35    1,000  yes   No larger size is predicted to fit, so the smallest that is left is tried.
        36    1,020  no    No size is left between 35 and 36, so the answer is 35.

    Args:
        sizes: The positive sizes to choose from, in rising order.
        evaluate_at: Estimates the run at one size.
        start: The size that has been estimated already. It need not be one of `sizes`.
        start_evaluation: The result at `start`. If it is partial, nothing else is tried.
        phases: The phases whose memory depends on the size.
        guess: A size to try before any predicted one.
    """
    start_estimate = start_evaluation.estimate
    if start_evaluation.cause is not None:
        # If even the part that is known does not fit, that is an answer and not a failure.
        failure = None if start_estimate.fits is False else start_evaluation.cause
        return SearchResult(None, start_estimate, failure)

    state = _SearchState(sizes, phases, start, start_estimate)
    while (size := state.next_size(guess)) is not None:
        state.record(size, evaluate_at(size))
    return state.outcome()


class _SearchState:
    """Holds what a search has tried so far, and chooses from that which size to try next."""

    def __init__(self, sizes: Sequence[int], phases: Collection[str], start: int, start_estimate: Estimate) -> None:
        self._sizes = sizes
        self._phases = phases
        self._budget_bytes = start_estimate.budget_bytes
        self._traced = {start: start_estimate}
        self._failures: dict[int, Failure | Omission] = {}
        """Why the estimate is partial, for each size at which it is. Such a size moves neither bound."""

    def record(self, size: int, evaluation: Evaluation) -> None:
        """Take in the result of trying a size."""
        if evaluation.cause is None:
            self._traced[size] = evaluation.estimate
        else:
            self._failures[size] = evaluation.cause

    def next_size(self, guess: int | None) -> int | None:
        """Return the size to try next, or None if the search is over."""
        candidates = self._sizes_between_bounds()
        if not candidates or len(self._failures) >= _MOST_FAILURES:
            return None
        if guess is not None and guess in candidates and not self._failures:
            return guess

        trace_count = len(self._traced)
        if trace_count > _TRACES_BEFORE_BISECTING and trace_count % 2 == 1:
            chosen_index = self._bisecting_index(candidates)
        else:
            chosen_index = self._predicted_index(candidates)

        for offset in _NEIGHBOUR_OFFSETS:
            index = chosen_index + offset
            if 0 <= index < len(candidates) and candidates[index] not in self._failures:
                return candidates[index]
        return None

    def outcome(self) -> SearchResult:
        """Return the result of the search, once it is over."""
        largest_fitting, _ = self._bounds()
        if largest_fitting is not None:
            return SearchResult(largest_fitting, self._traced[largest_fitting])

        smallest_estimate = self._traced[min(self._traced)]
        # A step may refuse a single sample. If no other size has failed, the answer is that nothing fits.
        refuses_one_sample = set(self._failures) == {1} and not is_out_of_time()
        if not self._failures or refuses_one_sample:
            return SearchResult(None, smallest_estimate)
        return SearchResult(None, smallest_estimate, self._failures[max(self._failures)])

    def _bounds(self) -> tuple[int | None, int | None]:
        """Return the largest size that fits, and the next traced size above it. Either is None if there is none."""
        lower = max((size for size, estimate in self._traced.items() if estimate.fits), default=None)
        upper = min((size for size in self._traced if lower is None or size > lower), default=None)
        return lower, upper

    def _sizes_between_bounds(self) -> Sequence[int]:
        lower, upper = self._bounds()
        first_index = 0 if lower is None else bisect_right(self._sizes, lower)
        end_index = len(self._sizes) if upper is None else bisect_left(self._sizes, upper)
        return self._sizes[first_index:end_index]

    def _bisecting_index(self, candidates: Sequence[int]) -> int:
        """Return the index of the middle candidate, or without an upper bound that of twice the lower bound."""
        lower, upper = self._bounds()
        if lower is not None and upper is None:
            # The last candidate is only what the dataset allows, so the middle may be far too large.
            return min(bisect_left(candidates, 2 * lower), len(candidates) - 1)
        return len(candidates) // 2

    def _predicted_index(self, candidates: Sequence[int]) -> int:
        """Return the index of the largest candidate that is predicted to fit, or of the smallest if none is."""
        fitting_count = bisect_right(candidates, float(self._budget_bytes), key=self._predictor())
        return max(fitting_count - 1, 0)

    def _predictor(self) -> Callable[[int], float]:
        """Return a function from a size to the bytes that it is predicted to require.

        The prediction starts from the bound that is nearest the budget. It follows a line through that estimate and
        the next nearest, or scales that estimate if there is no other to compare with.
        """
        traced = self._traced
        nearest_first = sorted(traced, key=lambda size: abs(traced[size].required_bytes - traced[size].budget_bytes))
        # Fragmentation can fall as the batch grows, so a size outside the bounds says little about the next one.
        bounds = self._bounds()
        base_size = next(size for size in nearest_first if size in bounds)
        base = traced[base_size]

        # Gradient accumulation keeps gradients through forward and backward, so only like is compared with like.
        for other_size in nearest_first:
            other = traced[other_size]
            if other_size != base_size and _accumulates(other) == _accumulates(base):
                return _line_through(base_size, base, other_size, other)
        return partial(_required_when_scaled, base_size, base, self._phases)


def _accumulates(estimate: Estimate) -> bool:
    return estimate.accumulate_grad_batches > 1


def _line_through(base_size: int, base: Estimate, other_size: int, other: Estimate) -> Callable[[int], float]:
    """Return a function from a size to its required bytes, taking each phase's peak to be linear in the size."""
    slopes = {}
    for phase, peak_bytes in base.phases.items():
        rise_bytes = other.phases.get(phase, peak_bytes) - peak_bytes
        # The predictions are bisected, so they must not fall as the size rises.
        slopes[phase] = max(rise_bytes / (other_size - base_size), 0)

    def required_bytes(size: int) -> float:
        peaks = [peak_bytes + slopes[phase] * (size - base_size) for phase, peak_bytes in base.phases.items()]
        return required_at(base, max(peaks))

    return required_bytes


def _required_when_scaled(base_size: int, base: Estimate, phases: Collection[str], size: int) -> float:
    """Return the required bytes at a size, if all that may depend on the size in these phases is proportional to it."""
    growth = size / base_size
    peaks: list[float] = []
    for phase, peak_bytes in base.phases.items():
        if phase not in phases:
            peaks.append(peak_bytes)
            continue
        for breakdown in _breakdowns_during(base, phase):
            peaks.append(_scaled_total(breakdown, phase, growth))
    return required_at(base, max(peaks, default=base.peak_bytes))


def _breakdowns_during(estimate: Estimate, phase: str) -> list[dict[str, int]]:
    """Return the memory by category at each moment of a phase that the estimate's timeline has."""
    breakdowns = [moment.breakdown for moment in estimate.timeline if moment.phase == phase]
    if breakdowns:
        return breakdowns
    # The timeline lacks this phase. So whatever its peak holds besides the resident memory is taken for activations.
    resident_bytes = sum(estimate.breakdown.get(category, 0) for category in RESIDENT_CATEGORIES)
    return [{"parameters": resident_bytes, "activations": max(estimate.phases[phase] - resident_bytes, 0)}]


def _scaled_total(breakdown: dict[str, int], phase: str, growth: float) -> float:
    """Return the total of a breakdown in which all that may depend on the batch is `growth` times as large."""
    fixed_categories = [*RESIDENT_CATEGORIES, "gradients"]
    if phase == "optimizer":
        fixed_categories.append("temporaries")
    return sum(
        size_bytes if category in fixed_categories else size_bytes * growth
        for category, size_bytes in breakdown.items()
    )


def required_at(estimate: Estimate, peak_bytes: float) -> float:
    """Return what the device would need for another peak, with fragmentation and margin in the same proportion."""
    fixed_bytes = outside_bytes(estimate)
    return fixed_bytes + (estimate.required_bytes - fixed_bytes) * peak_bytes / max(estimate.peak_bytes, 1)


def outside_bytes(estimate: Estimate) -> int:
    """Return what the device needs besides the allocator's memory."""
    return sum(estimate.overhead.get(term, 0) for term in _OUTSIDE_THE_ALLOCATOR)


def peaks_in(estimate: Estimate, phase: str) -> bool:
    """Return whether the run reaches its peak in this phase."""
    return estimate.phases.get(phase) == estimate.peak_bytes
