"""From a Job to an Estimate: rehearse, apply the strategy, replay through the allocator."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lightning_memsize.analysis.footprint import measure
from lightning_memsize.analysis.formulas import formulas_of
from lightning_memsize.analysis.layers import layers_of
from lightning_memsize.inputs.devices import resolve_budget
from lightning_memsize.parallel import distribute
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Failure, Omission, TriedFix
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal import rehearse
from lightning_memsize.report.sentences import sentence
from lightning_memsize.result import Estimate
from lightning_memsize.units import format_bytes


@dataclass(frozen=True)
class Evaluation:
    """An estimate, with the records behind its words."""

    job: Job
    """As it was estimated."""
    estimate: Estimate
    cause: Failure | Omission | None = None
    """Why the estimate is partial."""
    input_bytes: int = 0
    used_addresses: frozenset[int] = frozenset()
    """Of the tensors on the GPU that the step reaches outside the module."""
    fixes: tuple[TriedFix, ...] = ()

    @property
    def failed(self) -> bool:
        return isinstance(self.cause, Failure)

    def with_notes(self, *notes: str) -> Evaluation:
        """With these before all other notes but the cause."""
        old, at = self.estimate.notes, self.cause is not None
        return replace(self, estimate=replace(self.estimate, notes=(*old[:at], *notes, *old[at:])))


def evaluate(job: Job) -> Evaluation:
    """Estimate a job. A step that cannot be traced gives a partial estimate, whose first note says why."""
    # A precision plugin that was built for the CPU is taken as it is.
    plugin_device = getattr(job.loop and job.loop.precision_plugin, "device", None)
    if job.precision == "16-mixed" and job.target.kind == "cpu" and plugin_device != "cpu":
        note = "On a CPU, Lightning runs 16-mixed as bf16-mixed."
        job = replace(job, precision="bf16-mixed", notes=(*job.notes, note))
    trace = rehearse(job)
    if job.validation_fallback and trace.failure and trace.failure.in_validation:
        return evaluate(replace(job, validation_batches=()))
    return summarise(job, trace)


def summarise(job: Job, single: Trace) -> Evaluation:
    """Estimate a job from the trace of its step on one device."""
    trace = distribute(single, job)
    footprint = measure(trace, job.target, job.parallelism.world_size, job.course)
    budget_bytes = resolve_budget(job.budget, job.target)
    gaps = [note for note in trace.notes if isinstance(note, Omission) and note.is_gap]
    causes: list[Failure | Omission] = [trace.failure, *gaps] if trace.failure else [*gaps]
    fits: bool | None = footprint.required_bytes <= budget_bytes
    # What could not be traced only adds to the static terms, so "does not fit" stands.
    if gaps or (trace.failure and fits):
        fits = None
    left_out = [job.validation_fallback] if job.validation_fallback and not job.validation_batches else []
    notes = [*causes, *job.notes, *left_out, *trace.notes, *footprint.notes, *job.target.notes]
    if job.target.live and job.target.card and job.budget is not None and budget_bytes == job.target.free_bytes:
        notes.append(f"The budget is what {job.target.name} has free, which is less than the one that was given.")
    if fits and job.target.card and footprint.required_bytes > job.target.total_bytes:
        notes.insert(
            0, f"It fits the budget, but not {job.target.name}, which has {format_bytes(job.target.total_bytes)}."
        )
    estimate = Estimate(
        peak_bytes=footprint.peak_bytes,
        reserved_bytes=footprint.reserved_bytes,
        required_bytes=footprint.required_bytes,
        budget_bytes=budget_bytes,
        fits=fits,
        phases=footprint.phases,
        breakdown=footprint.breakdown,
        method="partial" if causes else "traced",
        notes=tuple(dict.fromkeys(map(sentence, notes))),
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
    return Evaluation(job, estimate, next(iter(causes), None), single.input_bytes, frozenset(single.used_addresses))
