"""From a Job to an Estimate: rehearse, apply the strategy, replay through the allocator."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace

from typing_extensions import Self

from lightning_memsize.calibration import COMPILED_EXCESS
from lightning_memsize.inputs.devices import resolve_budget
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.memory.analysis.ceilings import Ceiling, room_to_grow
from lightning_memsize.memory.analysis.footprint import measure
from lightning_memsize.memory.analysis.formulas import formulas_of
from lightning_memsize.memory.analysis.host import host_needs, shortages
from lightning_memsize.memory.analysis.layers import layers_of
from lightning_memsize.memory.parallel import distribute
from lightning_memsize.records.edits import CompileModules
from lightning_memsize.records.figures import COMPILE
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Failure, Growth, LatePeak, Note, Omission, TriedFix
from lightning_memsize.records.step_plan import StepInputs
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal.options import DEFAULT_OPTIONS, RehearsalOptions
from lightning_memsize.rehearsal.rehearse import rehearse, rehearse_compiled
from lightning_memsize.report.sentences import holder_of, missing, on_the_host, paged, sentence
from lightning_memsize.result import Estimate
from lightning_memsize.units import GIB, format_bytes

# For a named card, whose host is not known.
_NOTABLE_HOST_BYTES = 8 * GIB


@dataclass(frozen=True)
class ExplainedEstimate:
    """An estimate with the records behind its words. It is plain data, and so can leave a sealed process."""

    estimate: Estimate
    cause: Failure | Omission | None = None
    """Why the estimate is partial."""
    input_bytes: int = 0
    used_addresses: frozenset[int] = frozenset()
    """Of the tensors on the GPU that the step reaches outside the module."""
    fixes: tuple[TriedFix, ...] = ()
    records: tuple[Note, ...] = ()
    """Behind the estimate's notes."""
    inputs: dict[str, StepInputs] = field(default_factory=dict)
    """As the Trace has them."""
    room_to_grow: dict[Ceiling, float] = field(default_factory=dict)
    """How many times as large the batch may be, for a job that may be resized."""

    @property
    def failed(self) -> bool:
        return isinstance(self.cause, Failure)

    def grounded(self) -> Self:
        """With no "fits" while something is known to be missing. Until then, that word is about what was counted."""
        estimate = self.estimate
        if not estimate.missing:
            return self
        advice = tuple(replace(fix, fits=None) if fix.fits else fix for fix in estimate.advice)
        return replace(self, estimate=replace(estimate, fits=None if estimate.fits else estimate.fits, advice=advice))

    def with_notes(self, *notes: str) -> Self:
        """With these before all other notes but the cause."""
        old, at = self.estimate.notes, self.cause is not None
        return replace(self, estimate=replace(self.estimate, notes=(*old[:at], *notes, *old[at:])))


@dataclass(frozen=True, kw_only=True)
class Evaluation(ExplainedEstimate):
    """The same, together with the job, which holds the user's objects."""

    job: Job
    """As it was estimated."""
    options: RehearsalOptions
    """What to estimate a changed job with, so that the two estimates can be compared."""

    def without_job(self) -> ExplainedEstimate:
        return ExplainedEstimate(**{each.name: getattr(self, each.name) for each in fields(ExplainedEstimate)})


def evaluate(job: Job, options: RehearsalOptions = DEFAULT_OPTIONS) -> Evaluation:
    """Estimate a job. A step that cannot be traced gives a partial estimate, whose first note says why."""
    # A precision plugin that was built for the CPU is taken as it is.
    plugin_device = getattr(job.precision_plugin, "device", None)
    if job.precision == "16-mixed" and job.target.kind == "cpu" and plugin_device != "cpu":
        note = "On a CPU, Lightning runs 16-mixed as bf16-mixed."
        job = replace(job, precision="bf16-mixed", notes=(*job.notes, note))
    trace = rehearse(job, options)
    if job.validation_fallback and trace.failure and trace.failure.in_validation and not is_out_of_time():
        left_out = Omission("validation_untraced", detail=sentence(trace.failure))
        return evaluate(replace(job, validation_batches=(), validation_fallback=left_out), options)
    eager = summarise(job, trace, options)
    return _with_compile(eager, trace) if trace.is_compiled and not eager.failed else eager


def _with_compile(eager: Evaluation, trace: Trace) -> Evaluation:
    """The figures of the compiled step, where they are wanted and can be had."""
    job, estimate = eager.job, eager.estimate
    lasting_bytes = sum(estimate.breakdown.get(name, 0) for name in ("parameters", "buffers", "optimizer_state"))
    is_clear = estimate.fits or lasting_bytes > estimate.budget_bytes
    options = eager.options
    if any(isinstance(edit, CompileModules) for edit in job.edits):
        # What compiling would save is the very question.
        options = replace(options, follows_compile="always")
    if options.follows_compile == "never" or (options.follows_compile == "if_in_doubt" and is_clear):
        return eager
    compiled = rehearse_compiled(job, options)
    if compiled.failure:
        left_out = Omission("compile_unfollowed", compiled.failure.detail)
        return summarise(job, replace(trace, notes=[*trace.notes, left_out]), options)
    result = summarise(job, compiled, replace(options, follows_compile="always"))
    # A compiled graph does not say which layer a buffer belongs to.
    return replace(result, estimate=replace(result.estimate, layers=estimate.layers))


def summarise(job: Job, single: Trace, options: RehearsalOptions = DEFAULT_OPTIONS) -> Evaluation:
    """Estimate a job from the trace of its step on one device."""
    trace = distribute(single, job)
    by_chance = any(isinstance(note, LatePeak) and note.cause in ("luck", "values") for note in single.notes)
    schedule = job.schedule.as_traced(single.accumulation, single.least_share, by_chance=by_chance)
    host = host_needs(single, job)
    footprint = measure(trace, job.target, job.parallelism.world_size, schedule, host.terms)
    if single.is_compiled:
        trace.note(Omission("compiled"))
        overhead = {**footprint.overhead, COMPILE: (room_bytes := int(footprint.peak_bytes * COMPILED_EXCESS))}
        footprint = replace(footprint, overhead=overhead, required_bytes=footprint.required_bytes + room_bytes)
    budget_bytes = resolve_budget(job.budget, job.target)
    gaps = [note for note in trace.notes if isinstance(note, Omission) and note.is_gap]
    causes: list[Failure | Omission] = [trace.failure, *gaps] if trace.failure else [*gaps]
    fits: bool | None = footprint.required_bytes <= budget_bytes
    # What could not be traced only adds to the static terms, so "does not fit" stands.
    if gaps or (trace.failure and fits):
        fits = None
    left_out = [job.validation_fallback] if job.validation_fallback and not job.validation_batches else []
    spare_bytes = budget_bytes - footprint.required_bytes
    endless, traced = _endless(trace, spare_bytes), [_weighed(note, spare_bytes) for note in trace.notes]
    notes = [*causes, *shortages(host, job), *endless, *left_out, *job.notes, *traced]
    notes += [paged(single.paged_bytes)] * bool(single.paged_bytes)
    notes += [*footprint.notes, *job.target.notes]
    notable_bytes = job.target.host.free_bytes // 4 if job.target.host else _NOTABLE_HOST_BYTES
    if job.target.kind != "cpu" and sum(host.terms.values()) > notable_bytes:
        notes.append(on_the_host(host.terms))
    evidence = [note for note in notes if isinstance(note, Omission) and note.is_evidence]
    if job.target.live and job.target.gpu and job.budget is not None and budget_bytes == job.target.free_bytes:
        notes.append(f"The budget is what {job.target.name} has free, which is less than the one that was given.")
    if fits and job.target.gpu and footprint.required_bytes > job.target.total_bytes:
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
        host=host.terms,
        unmodelled=bool(gaps),
        missing=tuple(dict.fromkeys(map(missing, [*causes, *evidence]))),
    )
    cause = next(iter(causes), None)
    return Evaluation(
        estimate,
        cause,
        single.input_bytes,
        frozenset(single.used_addresses),
        records=tuple(notes),
        inputs=single.inputs,
        room_to_grow=room_to_grow(single, host, job) if options.batch_is_adjustable else {},
        job=job,
        options=options,
    )


def _endless(trace: Trace, spare_bytes: int) -> list[Omission]:
    """Growth that goes on beyond what is counted, where that could use up what there is to spare."""
    return [
        Omission("endless_growth", holder_of(note), f"{spare_bytes // note.device_bytes:,}")
        for note in trace.notes
        if isinstance(note, Growth) and note.device_bytes * note.uncounted > spare_bytes >= 0
    ]


def _weighed(note: Note, spare_bytes: int) -> Note:
    """A hook that stopped on collected outputs is a mere possibility only while there is room for the rest of it."""
    if isinstance(note, Omission) and note.kind == "hook_stopped" and note.risk_bytes > spare_bytes >= 0:
        return replace(note, kind="hook_untraced")
    return note
