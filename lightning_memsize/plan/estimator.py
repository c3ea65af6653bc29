"""This module turns a Job into an Estimate: it rehearses, applies the strategy, and replays through the allocator."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace

from typing_extensions import Self

from lightning_memsize.calibration import COMPILED_EXCESS, NOTABLE_CAUSE_SHARE
from lightning_memsize.inputs.devices import resolve_budget
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.memory.analysis.ceilings import Ceiling, room_to_grow
from lightning_memsize.memory.analysis.footprint import Footprint, measure
from lightning_memsize.memory.analysis.formulas import formulas_of
from lightning_memsize.memory.analysis.host import HostNeeds, host_needs, shortages
from lightning_memsize.memory.analysis.layers import layers_of
from lightning_memsize.memory.analysis.snapshot import Snapshot, predicted_snapshot
from lightning_memsize.memory.parallel import distribute
from lightning_memsize.memory.trace_reading import HIGHER_PEAK_RATIO, peak_bytes_of
from lightning_memsize.plan.main_cause import main_cause_of
from lightning_memsize.records.edits import CompileModules
from lightning_memsize.records.figures import COMPILE
from lightning_memsize.records.job import Job, Ranks
from lightning_memsize.records.notes import Failure, Growth, LatePeak, Missing, Note, Omission, TriedFix
from lightning_memsize.records.step_plan import StepInputs
from lightning_memsize.records.target import Target
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal.options import DEFAULT_OPTIONS, RehearsalOptions
from lightning_memsize.rehearsal.rehearse import rehearse, rehearse_compiled
from lightning_memsize.report.sentences import holder_of, missing, on_the_host, paged, sentence
from lightning_memsize.report.wording import justified_verdict
from lightning_memsize.result import Estimate
from lightning_memsize.units import GIB, format_bytes

# A run on a named GPU, whose host is not known, gets a note on its host memory if that is more than this.
_NOTABLE_HOST_BYTES = 8 * GIB
# The kind that an omission takes when what it leaves out might not fit.
_KINDS_IF_RISKY: dict[str, Missing] = {"hook_stopped": "hook_untraced", "tail": "tail_uncounted"}


@dataclass(frozen=True)
class ExplainedEstimate:
    """An estimate with the records behind its words. It is plain data, and so can leave a sealed process."""

    estimate: Estimate
    cause: Failure | Omission | None = None
    """Why the estimate is partial, if it is."""
    input_bytes: int = 0
    """The size of one batch of the main loop, on the device."""
    used_addresses: frozenset[int] = frozenset()
    """The addresses of the GPU tensors that the step uses but the module does not own."""
    fixes: tuple[TriedFix, ...] = ()
    """The records behind the estimate's advice."""
    records: tuple[Note, ...] = ()
    """The records behind the estimate's notes, as `summarise` made them. Notes that are added later have none."""
    inputs: dict[str, StepInputs] = field(default_factory=dict)
    """The largest batch that each step was given, by the phase that the step starts in."""
    room_to_grow: dict[Ceiling, float] = field(default_factory=dict)
    """How many times as large the batch may be under each ceiling. Only a batch that is adjustable has entries."""
    snapshot: Snapshot | None = None
    """The predicted allocations for torch's viewer, if they were asked for."""

    @property
    def failed(self) -> bool:
        """Whether the step could not be traced. An estimate can also be partial for its strategy alone."""
        return isinstance(self.cause, Failure)

    def with_final_verdict(self) -> Self:
        """Return this result with its final verdict, which is never "fits" while memory is known to be missing."""
        return replace(self, estimate=_with_verdict(self.estimate, is_final=True))

    def with_notes(self, *notes: str) -> Self:
        """Return this result with more notes, which go before all others except the cause of a partial estimate."""
        old_notes = self.estimate.notes
        position = 0 if self.cause is None else 1
        new_notes = (*old_notes[:position], *notes, *old_notes[position:])
        return replace(self, estimate=replace(self.estimate, notes=new_notes))


@dataclass(frozen=True, kw_only=True)
class Evaluation(ExplainedEstimate):
    """An explained estimate together with its job, which holds the user's objects."""

    job: Job
    """The job as it was estimated, which `evaluate` may have changed from the one that it was given."""
    options: RehearsalOptions = DEFAULT_OPTIONS
    """The options to estimate a changed job with, so that the two estimates can be compared."""
    trace: Trace | None = None
    """The rehearsal behind the estimate. It is None for a compiled step, whose estimate may rest on two."""

    def without_job(self) -> ExplainedEstimate:
        """Return the part that can leave a sealed process."""
        names = [explained_field.name for explained_field in fields(ExplainedEstimate)]
        return ExplainedEstimate(**{name: getattr(self, name) for name in names})


# From a job to its trace.


def evaluate(job: Job, options: RehearsalOptions = DEFAULT_OPTIONS) -> Evaluation:
    """Estimate a job. A step that cannot be traced gives a partial estimate, whose first note says why.

    The verdict is provisional, so that a search can go by it. `with_final_verdict` gives the one to show to a user.
    """
    job = _with_precision_as_run(job)
    trace = _trace_of_worst_rank(job, options)

    failure = trace.failure
    may_leave_out_validation = job.validation_fallback is not None
    if failure is not None and failure.in_validation and may_leave_out_validation and not is_out_of_time():
        left_out = Omission("validation_untraced", detail=sentence(failure))
        return evaluate(replace(job, validation_batches=(), validation_fallback=left_out), options)

    eager = summarise(job, trace, options)
    if trace.is_compiled and not eager.failed:
        return _with_compiling_followed(eager, trace, options)
    return eager


def with_allocator_config(evaluation: Evaluation, config: str) -> Evaluation:
    """Estimate the same job under other settings of the allocator, which take no new rehearsal."""
    job = replace(evaluation.job, target=replace(evaluation.job.target, allocator_config=config))
    if evaluation.trace is None:
        return evaluate(job, evaluation.options)
    return summarise(job, evaluation.trace, evaluation.options)


def _trace_of_worst_rank(job: Job, options: RehearsalOptions) -> Trace:
    """Rehearse the job. If it stands for all ranks and its code asks for the rank, the highest peak of any counts."""
    worst = rehearse(job, options)
    if job.ranks is not None or worst.failure is not None:
        return worst
    for rank in sorted(worst.other_ranks):
        trace = rehearse(replace(job, ranks=Ranks(rank, rank)), options)
        if trace.failure is not None:
            worst.note(Omission("later_untraced", f"Rank {rank}", trace.failure.detail or "there was no time for it"))
            break
        if peak_bytes_of(trace) > peak_bytes_of(worst) * HIGHER_PEAK_RATIO:
            trace.notes.insert(0, LatePeak("rank", rank))
            worst = trace
    return worst


def _with_precision_as_run(job: Job) -> Job:
    """Return the job with the precision that Lightning would use, which on a CPU is not always the requested one."""
    # A precision plugin that was built for the CPU is taken as it is.
    has_cpu_plugin = getattr(job.precision_plugin, "device", None) == "cpu"
    if job.precision == "16-mixed" and job.target.kind == "cpu" and not has_cpu_plugin:
        note = "On a CPU, Lightning runs 16-mixed as bf16-mixed."
        return replace(job, precision="bf16-mixed", notes=(*job.notes, note))
    return job


def _with_compiling_followed(eager: Evaluation, eager_trace: Trace, options: RehearsalOptions) -> Evaluation:
    """Return the evaluation of the compiled step if that is wanted and can be had, and otherwise the eager one."""
    job = eager.job
    if any(isinstance(edit, CompileModules) for edit in job.edits):
        # What compiling would save is the very question.
        options = replace(options, follows_compile="always")
    if options.follows_compile == "never":
        return eager
    if options.follows_compile == "if_in_doubt" and not _could_compiling_make_it_fit(eager.estimate):
        return eager

    compiled_trace = rehearse_compiled(job, options)
    if compiled_trace.failure is not None:
        left_out = Omission("compile_unfollowed", compiled_trace.failure.detail)
        return summarise(job, replace(eager_trace, notes=[*eager_trace.notes, left_out]), options)
    compiled = summarise(job, compiled_trace, replace(options, follows_compile="always"))
    # A compiled graph does not say which layer a buffer belongs to.
    return replace(compiled, estimate=replace(compiled.estimate, layers=eager.estimate.layers), trace=None)


def _could_compiling_make_it_fit(eager: Estimate) -> bool:
    """Return whether an eager estimate is no "fits", although the memory that compiling cannot lower does fit."""
    return not eager.fits and state_bytes_in(eager.breakdown) <= eager.budget_bytes


def state_bytes_in(breakdown: dict[str, int]) -> int:
    """Return the part of a peak that neither compiling nor another batch changes."""
    return sum(breakdown.get(category, 0) for category in ("parameters", "buffers", "optimizer_state"))


# From a trace to its estimate.


def summarise(job: Job, single_trace: Trace, options: RehearsalOptions = DEFAULT_OPTIONS) -> Evaluation:
    """Estimate a job from the trace of its step on a single device, to which the strategy has not been applied."""
    trace = distribute(single_trace, job)
    host = host_needs(single_trace, job)
    footprint = _footprint_of(job, single_trace, trace, host)
    if single_trace.is_compiled:
        trace.note(Omission("compiled"))
        footprint = _with_room_for_compiling(footprint)

    estimate = _figures_of(job, single_trace, footprint, host)
    causes = _causes_of_partial_estimate(trace)
    notes = [*causes, *_notes_on_the_run(job, trace, footprint, host, estimate.budget_bytes)]
    estimate = _with_verdict(_with_what_is_left_out(estimate, causes, notes), is_final=False)
    estimate = replace(estimate, main_cause=main_cause_of(estimate, notes, job))
    notes = _with_notes_on_the_budget(notes, job, estimate)

    return Evaluation(
        estimate=replace(estimate, notes=tuple(dict.fromkeys(map(sentence, notes)))),
        cause=causes[0] if causes else None,
        input_bytes=single_trace.input_bytes,
        used_addresses=frozenset(single_trace.used_addresses),
        records=tuple(notes),
        inputs=single_trace.inputs,
        room_to_grow=room_to_grow(single_trace, host, job) if options.batch_is_adjustable else {},
        snapshot=predicted_snapshot(trace) if options.wants_snapshot else None,
        job=job,
        options=replace(options, wants_snapshot=False),
        trace=None if single_trace.is_compiled else single_trace,
    )


def _footprint_of(job: Job, single_trace: Trace, trace: Trace, host: HostNeeds) -> Footprint:
    """Return the memory of the whole run. `trace` is `single_trace` with the strategy applied."""
    late_peaks = [note for note in single_trace.notes if isinstance(note, LatePeak)]
    peaks_by_chance = any(late_peak.cause in ("random_choice", "branch", "values") for late_peak in late_peaks)
    schedule = job.schedule.as_traced(single_trace.accumulation, single_trace.least_share, by_chance=peaks_by_chance)
    parallelism = job.parallelism
    budget_bytes = resolve_budget(job.budget, job.target)
    return measure(
        trace, job.target, parallelism.world_size, schedule, host.terms, parallelism.nccl_groups, budget_bytes
    )


def _with_room_for_compiling(eager: Footprint) -> Footprint:
    """Add what a compiled step may need beyond the footprint of the same step run eagerly."""
    room_bytes = int(eager.peak_bytes * COMPILED_EXCESS)
    overhead = {**eager.overhead, COMPILE: room_bytes}
    return replace(eager, overhead=overhead, required_bytes=eager.required_bytes + room_bytes)


def _figures_of(job: Job, single_trace: Trace, footprint: Footprint, host: HostNeeds) -> Estimate:
    """Return an estimate of what was counted, which has no notes and takes nothing to be left out."""
    budget_bytes = resolve_budget(job.budget, job.target)
    return Estimate(
        peak_bytes=footprint.peak_bytes,
        reserved_bytes=footprint.reserved_bytes,
        required_bytes=footprint.required_bytes,
        budget_bytes=budget_bytes,
        fits=footprint.required_bytes <= budget_bytes,
        phases=footprint.phases,
        breakdown=footprint.breakdown,
        method="traced",
        notes=(),
        batch_size=job.batch_size or single_trace.batch_size,
        device=job.target.name,
        stage=job.stage,
        precision=job.precision,
        strategy=job.parallelism.label,
        accumulate_grad_batches=job.accumulate_grad_batches,
        overhead=footprint.overhead,
        layers=layers_of(single_trace),
        largest_tensors=footprint.largest_tensors,
        timeline=footprint.timeline,
        formulas=formulas_of(single_trace, job),
        host=host.terms,
    )


# The verdict.


def _causes_of_partial_estimate(trace: Trace) -> list[Failure | Omission]:
    """Return the trace's failure if it has one, and then each part of the strategy that is not modelled."""
    causes: list[Failure | Omission] = []
    if trace.failure is not None:
        causes.append(trace.failure)
    causes += [note for note in trace.notes if isinstance(note, Omission) and note.is_unmodelled]
    return causes


def _with_what_is_left_out(estimate: Estimate, causes: list[Failure | Omission], notes: list[Note]) -> Estimate:
    """Fill in the fields that say what the figures leave out, on which the verdict rests."""
    uncounted_memory = [note for note in notes if isinstance(note, Omission) and note.is_missing_memory]
    return replace(
        estimate,
        method="partial" if causes else "traced",
        unmodelled=any(isinstance(cause, Omission) for cause in causes),
        missing=tuple(dict.fromkeys(map(missing, [*causes, *uncounted_memory]))),
    )


def _with_verdict(estimate: Estimate, *, is_final: bool) -> Estimate:
    """Decide the verdict of an estimate and of its advice, whose `fits` say whether the counted memory fits.

    The verdict is None, "cannot tell", in three cases:

    - Part of the strategy is not modelled. The figures may then be too high as well as too low.
    - The figures fit, but the step could not be traced. What was not traced only adds to the static terms, so "does
      not fit" stands.
    - The figures fit, but memory is known to be missing from them, such as that of a validation which was not traced.
      This counts only once the verdict `is_final`. Until then, a search must be able to size the part that is known.
    """
    if estimate.unmodelled:
        return replace(estimate, fits=None)
    is_untraced = estimate.method == "partial"
    lacks_memory = is_final and bool(estimate.missing)
    is_incomplete = is_untraced or lacks_memory
    advice = [replace(fix, fits=justified_verdict(fix.fits, is_incomplete=is_incomplete)) for fix in estimate.advice]
    return replace(estimate, fits=justified_verdict(estimate.fits, is_incomplete=is_incomplete), advice=tuple(advice))


# The notes.


def _notes_on_the_run(job: Job, trace: Trace, footprint: Footprint, host: HostNeeds, budget_bytes: int) -> list[Note]:
    """Return the notes on what the run does and what the estimate assumes, in the order in which they are shown."""
    spare_bytes = budget_bytes - footprint.required_bytes
    notes: list[Note] = [*shortages(host, job), *_endless_growth(trace, spare_bytes)]
    if job.validation_fallback is not None and not job.validation_batches:
        notes.append(job.validation_fallback)
    notes += [
        _escalated_if_risky(note, footprint, spare_bytes)
        for note in (*job.notes, *trace.notes)
        if not _is_slight_growth(note, footprint)
    ]
    if trace.paged_bytes:
        notes.append(paged(trace.paged_bytes))
    notes += footprint.notes
    notes += job.target.notes
    if _is_host_memory_notable(host, job.target):
        notes.append(on_the_host(host.terms))
    return notes


def _is_slight_growth(note: Note, footprint: Footprint) -> bool:
    """Return whether a note is on outputs that are counted in full, and are too small to be worth removing."""
    if not isinstance(note, Growth) or note.is_leak or note.uncounted or not note.batches:
        return False
    return (note.device_bytes + note.host_bytes) * note.batches < NOTABLE_CAUSE_SHARE * footprint.peak_bytes


def _endless_growth(trace: Trace, spare_bytes: int) -> list[Omission]:
    """Return a note for each growth that goes on beyond what is counted, and could use up the memory to spare."""
    omissions = []
    for note in trace.notes:
        if isinstance(note, Growth) and _could_use_up(note.device_bytes * note.uncounted, spare_bytes):
            batches_until_full = spare_bytes // note.device_bytes
            omissions.append(Omission("endless_growth", holder_of(note), f"{batches_until_full:,}"))
    return omissions


def _escalated_if_risky(note: Note, footprint: Footprint, spare_bytes: int) -> Note:
    """Return the note, or one on missing memory if what it leaves out might not fit.

    The rest of a hook that stopped, or a sample that was not read, is a mere possibility only while there is room.
    """
    if not isinstance(note, Omission) or note.kind not in _KINDS_IF_RISKY:
        return note
    risk_bytes = note.risk_bytes
    if note.risk_share:
        loop_bytes = footprint.phases.get("validation", 0) if note.in_validation else footprint.peak_bytes
        more_bytes = note.risk_share * (loop_bytes - state_bytes_in(footprint.breakdown))
        # The allocator's gaps grow with the tensors.
        gaps_ratio = max(footprint.reserved_bytes / footprint.peak_bytes, 1)
        risk_bytes += int(gaps_ratio * (loop_bytes + more_bytes - footprint.peak_bytes))
    if _could_use_up(risk_bytes, spare_bytes):
        return replace(note, kind=_KINDS_IF_RISKY[note.kind])
    return note


def _could_use_up(uncounted_bytes: int, spare_bytes: int) -> bool:
    """Return whether the counted memory fits, and would not with so much more."""
    return 0 <= spare_bytes < uncounted_bytes


def _is_host_memory_notable(host: HostNeeds, target: Target) -> bool:
    """Return whether the host's memory deserves a note. On a CPU it is part of the figures already."""
    if target.kind == "cpu":
        return False
    if target.host is None:
        notable_bytes = _NOTABLE_HOST_BYTES
    else:
        notable_bytes = target.host.free_bytes // 4
    return sum(host.terms.values()) > notable_bytes


def _with_notes_on_the_budget(notes: list[Note], job: Job, estimate: Estimate) -> list[Note]:
    """Return the notes, with those for a budget that is more than the GPU has, or has free."""
    target = job.target
    if target.gpu is None:
        return notes
    was_budget_lowered = target.live and job.budget is not None and estimate.budget_bytes == target.free_bytes
    if was_budget_lowered:
        notes = [*notes, f"The budget is what {target.name} has free, which is less than the one that was given."]
    if estimate.fits and estimate.required_bytes > target.total_bytes:
        notes = [f"It fits the budget, but not {target.name}, which has {format_bytes(target.total_bytes)}.", *notes]
    return notes
