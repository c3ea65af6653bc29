"""From a Job to an Estimate: rehearse, apply the strategy, replay through the allocator."""

from __future__ import annotations

from lightning_memsize.analysis.footprint import measure
from lightning_memsize.analysis.formulas import formulas_of
from lightning_memsize.analysis.layers import layers_of
from lightning_memsize.inputs.devices import resolve_budget
from lightning_memsize.parallel import distribute, rehearsal_job
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal import rehearse
from lightning_memsize.result import Estimate
from lightning_memsize.units import format_bytes


def evaluate(job: Job) -> Estimate:
    """Estimate a job. A step that cannot be traced gives a partial estimate, whose first note says why."""
    return summarise(job, rehearse(rehearsal_job(job)))


def summarise(job: Job, single: Trace) -> Estimate:
    """Estimate a job from the trace of its step on one device."""
    trace = distribute(single, job)
    footprint = measure(trace, job.target, ranks=job.parallelism.world_size)
    budget_bytes = resolve_budget(job.budget, job.target)
    unknowns = [*([trace.failure] if trace.failure else []), *trace.gaps]
    fits: bool | None = footprint.required_bytes <= budget_bytes
    # What could not be traced only adds to the static terms, so "does not fit" stands. What is not modelled at all
    # (tensor parallelism, say) may also lower them.
    if trace.gaps or (trace.failure and fits):
        fits = None
    notes = [*unknowns, *job.notes, *trace.notes, *footprint.notes, *job.target.notes]
    if fits and job.target.card and footprint.required_bytes > job.target.total_bytes:
        notes.insert(
            0, f"It fits the budget, but not {job.target.name}, which has {format_bytes(job.target.total_bytes)}."
        )
    return Estimate(
        peak_bytes=footprint.peak_bytes,
        reserved_bytes=footprint.reserved_bytes,
        required_bytes=footprint.required_bytes,
        budget_bytes=budget_bytes,
        fits=fits,
        phases=footprint.phases,
        breakdown=footprint.breakdown,
        method="partial" if unknowns else "traced",
        notes=tuple(dict.fromkeys(notes)),
        batch_size=job.batch_size or trace.batch_size,
        device=job.target.name,
        stage=job.stage,
        precision=job.precision,
        strategy=job.parallelism.label,
        accumulate_grad_batches=job.accumulate_grad_batches,
        overhead=footprint.overhead,
        layers=layers_of(single),
        largest_tensors=footprint.largest_tensors,
        timeline=footprint.timeline,
        formulas=formulas_of(single, job),
    )
