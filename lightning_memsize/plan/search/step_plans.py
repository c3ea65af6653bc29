"""From the estimates of a search to what the live run needs to size each batch's micro-batches."""

from collections.abc import Iterable

from lightning_memsize.plan.estimator import ExplainedEstimate
from lightning_memsize.plan.search.batch_size import outside_bytes
from lightning_memsize.records.additivity import Additivity
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.step_plan import RehearsedPeak, StepPlan
from lightning_memsize.records.trace import MAIN_PHASES
from lightning_memsize.result import Estimate

_RESIDENT = ("parameters", "buffers", "optimizer_state", "communication", "workspace")


def phases_of(role: str) -> tuple[str, ...]:
    """Return the phases of this role's step, which are those that a smaller batch lowers."""
    return MAIN_PHASES.get(role, (role,))[:2]


def _resident_bytes(estimate: Estimate, role: str) -> int:
    moments = (moment for moment in estimate.timeline if role == "fit" and moment.phase == "backward")
    gradient_bytes = max((moment.breakdown.get("gradients", 0) for moment in moments), default=0)
    return gradient_bytes + sum(estimate.breakdown.get(name, 0) for name in _RESIDENT)


def peak_of(result: ExplainedEstimate, role: str) -> RehearsedPeak | None:
    """Return None if the step was not traced, or ran on several micro-batches, any of which may have set the peak."""
    estimate, phases = result.estimate, phases_of(role)
    inputs = result.inputs.get(phases[0])
    if result.failed or inputs is None or phases[0] not in estimate.phases or len(inputs.micro_batches) > 1:
        return None
    peak_bytes = max(estimate.phases.get(phase, 0) for phase in phases)
    return RehearsedPeak(
        inputs.micro_batches[0], max(peak_bytes - _resident_bytes(estimate, role) - inputs.input_bytes, 1)
    )


def step_plan(
    role: str,
    final: ExplainedEstimate,
    others: Iterable[ExplainedEstimate],
    choice: BatchChoice | None,
    additivity: Additivity,
) -> StepPlan:
    """`final` is the estimate of the run as it will go, and `others` are those of other sizes and batches."""
    estimate = final.estimate
    found = filter(None, (peak_of(result, role) for result in (*others, final)))
    peaks = {peak.samples: peak for peak in found}
    if not peaks or final.failed:
        return StepPlan(additivity)
    most_bytes = estimate.budget_bytes - outside_bytes(estimate)
    safe_share = estimate.peak_bytes / max(estimate.required_bytes - outside_bytes(estimate), 1)
    return StepPlan(
        additivity,
        planned=final.inputs.get(phases_of(role)[0]),
        choice=choice,
        fits=bool(estimate.fits),
        peaks=tuple(peaks.values()),
        resident_bytes=_resident_bytes(estimate, role),
        most_bytes=most_bytes,
        safe_share=safe_share,
    )
