"""Finding the largest batch that fits in few rehearsals, by predicting where the answer lies before each one."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.plan.estimator import Evaluation, evaluate
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.notes import Failure, Omission
from lightning_memsize.records.trace import MAIN_PHASES
from lightning_memsize.result import Estimate

# The search stops here, however large the dataset.
MOST_SAMPLES = 1 << 20
# Memory that is not linear in the batch size could make predictions creep. After this many, every other step halves.
_PREDICTIONS = 5
# One size may fail for a reason of its own, as BatchNorm does on one sample. Several mean that the step cannot resize.
_MOST_FAILURES = 3
_STATE = ("parameters", "buffers", "gradients", "optimizer_state", "communication", "workspace")
_OUTSIDE_THE_ALLOCATOR = ("context", "nccl", "checkpoint", "collected")


@dataclass(frozen=True)
class Found:
    size: int | None
    """None when no size is known to fit."""
    estimate: Estimate
    """Of `size`, or else of the smallest size that was traced."""
    failure: Failure | Omission | None = None
    """Why smaller sizes could not be traced, when that is what ended the search."""


def largest_batch(workload: Workload, known: Evaluation | None = None) -> Estimate | None:
    """The estimate of the largest batch that fits and that the dataset can fill. `known` is of any size."""
    if workload.main is None or workload.batch_size is None:
        return None
    known = known or evaluate(workload.job, workload.options)
    sizes = range(1, min(workload.main.most or MOST_SAMPLES, MOST_SAMPLES) + 1)
    phases = MAIN_PHASES[workload.job.stage]
    start = known.job.batch_size or workload.batch_size
    found = search(sizes, lambda size: evaluate(workload.at(size), workload.options), start, known, phases)
    return found.estimate if found.size else None


def search(
    sizes: Sequence[int],
    evaluate_at: Callable[[int], Evaluation],
    start: int,
    known: Evaluation,
    phases: Collection[str],
    guess: int | None = None,
) -> Found:
    """The largest of the rising `sizes` that fits, from the `known` result at `start`.

    It and the next one are both traced. `phases` are those that depend on the size. A `guess` is tried first.
    """
    if known.cause is not None:
        return Found(None, known.estimate, None if known.estimate.fits is False else known.cause)
    traced = {start: known.estimate}
    failures: dict[int, Failure | Omission] = {}
    while len(failures) < _MOST_FAILURES:
        best = max((size for size, estimate in traced.items() if estimate.fits), default=0)
        beyond = min((size for size in traced if size > best), default=sizes[-1] + 1)
        open_sizes = sizes[bisect_right(sizes, best) : bisect_left(sizes, beyond)]
        is_open = guess is not None and guess in open_sizes and not failures
        size = guess if is_open else _next_size(open_sizes, traced, (best, beyond), phases, failures)
        if size is None:
            break
        result = evaluate_at(size)
        if result.cause is None:
            traced[size] = result.estimate
        else:
            failures[size] = result.cause
    if fitting := [size for size, estimate in traced.items() if estimate.fits]:
        return Found(max(fitting), traced[max(fitting)])
    gave_up = failures and (len(failures) == _MOST_FAILURES or max(failures) > 1 or is_out_of_time())
    return Found(None, traced[min(traced)], failures[max(failures)] if gave_up else None)


def _next_size(
    sizes: Sequence[int],
    traced: dict[int, Estimate],
    ends: tuple[int, int],
    phases: Collection[str],
    failed: Collection[int],
) -> int | None:
    """One of the `sizes` between the `ends`: the largest known to fit, and the next that is known not to."""
    if len(traced) > _PREDICTIONS and len(traced) % 2:
        # Until a size has failed to fit, the far end is only the dataset's, so the size doubles instead.
        place = len(sizes) // 2 if ends[1] in traced else min(bisect_left(sizes, 2 * ends[0]), len(sizes) - 1)
    else:
        predict = _predictor(traced, ends, phases)
        budget_bytes = next(iter(traced.values())).budget_bytes
        place = max(bisect_right(sizes, float(budget_bytes), key=predict) - 1, 0)
    around = (place + step for step in (0, 1, -1, 2, -2))
    return next((sizes[at] for at in around if 0 <= at < len(sizes) and sizes[at] not in failed), None)


def _predictor(traced: dict[int, Estimate], ends: tuple[int, int], phases: Collection[str]) -> Callable[[int], float]:
    """Required bytes by size: a line per phase through the two estimates nearest the budget, or else from one."""
    others = sorted(traced, key=lambda size: abs(traced[size].required_bytes - traced[size].budget_bytes))
    # Fragmentation can fall as the batch grows, so a size that has been passed says little about the next.
    others.remove(near := next(size for size in others if size in ends))
    base = traced[near]
    # Accumulation keeps gradients through forward and backward, so only like is compared with like.
    accumulates = base.accumulate_grad_batches > 1
    alike = [size for size in others if (traced[size].accumulate_grad_batches > 1) == accumulates]
    if not alike:
        return lambda size: required_at(base, peak_when_grown(base, phases, size / near))
    other = traced[alike[0]]
    slopes = {phase: (other.phases.get(phase, peak) - peak) / (alike[0] - near) for phase, peak in base.phases.items()}

    def predict(size: int) -> float:
        return required_at(base, max(peak + max(slopes[name], 0) * (size - near) for name, peak in base.phases.items()))

    return predict


def peak_when_grown(estimate: Estimate, phases: Collection[str], growth: float) -> float:
    """The peak if what depends on the batch in these phases were `growth` times as large."""
    peaks: list[float] = [peak for phase, peak in estimate.phases.items() if phase not in phases]
    for phase in set(phases) & set(estimate.phases):
        moments = [moment.breakdown for moment in estimate.timeline if moment.phase == phase]
        if not moments:
            kept = sum(estimate.breakdown.get(name, 0) for name in _STATE if name != "gradients")
            moments = [{"parameters": kept, "activations": max(estimate.phases[phase] - kept, 0)}]
        fixed = (*_STATE, "temporaries") if phase == "optimizer" else _STATE
        peaks += [sum(size * (1 if name in fixed else growth) for name, size in held.items()) for held in moments]
    return max(peaks, default=estimate.peak_bytes)


def required_at(estimate: Estimate, peak_bytes: float) -> float:
    """What the device would need for another peak, with fragmentation and margin in the same proportion."""
    fixed_bytes = outside_bytes(estimate)
    return fixed_bytes + (estimate.required_bytes - fixed_bytes) * peak_bytes / max(estimate.peak_bytes, 1)


def outside_bytes(estimate: Estimate) -> int:
    """Return what the device needs besides the allocator's memory."""
    return sum(estimate.overhead.get(name, 0) for name in _OUTSIDE_THE_ALLOCATOR)


def peaks_in(estimate: Estimate, phase: str) -> bool:
    return estimate.phases.get(phase) == estimate.peak_bytes
