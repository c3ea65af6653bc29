"""This module turns the estimates of a search into what the live run needs to size each batch's micro-batches.

A role names a loop: it is the stage for the main loop, and "validation" for the validation inside `fit`.
"""

from collections.abc import Iterable

from lightning_memsize.plan.estimator import ExplainedEstimate
from lightning_memsize.plan.search.batch_size import RESIDENT_CATEGORIES, outside_bytes
from lightning_memsize.records.additivity import Additivity
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.step_plan import RehearsedPeak, SampleSizes, StepPlan
from lightning_memsize.records.trace import MAIN_PHASES
from lightning_memsize.result import Estimate


def step_plan(
    role: str,
    final: ExplainedEstimate,
    others: Iterable[ExplainedEstimate],
    choice: BatchChoice | None,
    additivity: Additivity,
) -> StepPlan:
    """Return the plan for one loop's step. It has no figures if the step could not be rehearsed.

    `final` is the estimate of the run as it will go, and `others` are the estimates of other sizes and batches.
    """
    peaks: dict[SampleSizes, RehearsedPeak] = {}
    for result in (*others, final):
        peak = peak_of(result, role)
        if peak is not None:
            peaks[peak.samples] = peak
    if not peaks or final.failed:
        return StepPlan(additivity)

    estimate = final.estimate
    allocator_bytes = estimate.required_bytes - outside_bytes(estimate)
    return StepPlan(
        additivity,
        planned=final.inputs.get(phases_of(role)[0]),
        choice=choice,
        fits=bool(estimate.fits),
        peaks=tuple(peaks.values()),
        resident_bytes=_resident_bytes(estimate, role),
        most_bytes=estimate.budget_bytes - outside_bytes(estimate),
        kept_bytes=estimate.overhead.get("context", 0) + estimate.overhead.get("nccl", 0),
        safe_share=estimate.peak_bytes / max(allocator_bytes, 1),
    )


def peak_of(result: ExplainedEstimate, role: str) -> RehearsedPeak | None:
    """Return what one loop's step took in a rehearsal, beyond its inputs and the resident memory.

    The result is None if the step was not traced, or ran on several micro-batches, any of which may have set the peak.
    """
    estimate = result.estimate
    phases = phases_of(role)
    inputs = result.inputs.get(phases[0])
    if result.failed or inputs is None or phases[0] not in estimate.phases:
        return None
    if len(inputs.micro_batches) > 1:
        return None
    peak_bytes = max(estimate.phases.get(phase, 0) for phase in phases)
    step_bytes = peak_bytes - _resident_bytes(estimate, role) - inputs.input_bytes
    return RehearsedPeak(inputs.micro_batches[0], max(step_bytes, 1))


def phases_of(role: str) -> tuple[str, ...]:
    """Return the phases of a loop's step that a smaller batch lowers, which are all but the optimizer's."""
    return tuple(phase for phase in MAIN_PHASES.get(role, (role,)) if phase != "optimizer")


def _resident_bytes(estimate: Estimate, role: str) -> int:
    """Return the memory that a loop holds whatever its batch. In training that includes all of the gradients."""
    resident_bytes = sum(estimate.breakdown.get(category, 0) for category in RESIDENT_CATEGORIES)
    if role != "fit":
        return resident_bytes
    backward_moments = [moment for moment in estimate.timeline if moment.phase == "backward"]
    gradient_bytes = max((moment.breakdown.get("gradients", 0) for moment in backward_moments), default=0)
    return resident_bytes + gradient_bytes
