"""The last step of every estimate that a user gets, from the callback, `estimate()` or the command."""

from dataclasses import replace
from typing import Literal

from lightning_memsize.inputs.data.loaders import BatchSource
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.plan.estimator import Evaluation, evaluate
from lightning_memsize.plan.search.changes import with_expandable_segments
from lightning_memsize.plan.search.fixes import fixes_for
from lightning_memsize.plan.workload import Workload, workload_of_job
from lightning_memsize.records.notes import LatePeak, describe
from lightning_memsize.report import messages
from lightning_memsize.report.sentences import nothing_fits, worded

Advice = Literal["always", "if_short", "never"]
# A run that fits is told about fragmentation when that takes this share of the budget, and less than it is left.
_NOTABLE_FRAGMENTATION = 0.1


def assess(evaluation: Evaluation, workload: Workload | None, advice: Advice) -> Evaluation:
    """Add what takes further estimates: the first batch beside the worst, fragmentation, and the advice.

    Without a `workload`, other batch sizes are made from the job's own batch.
    """
    if workload and workload.main and not evaluation.failed:
        evaluation = _with_the_data(evaluation, workload.main)
    evaluation = _with_advice(_with_fragmentation(evaluation), workload, advice)
    is_cut_short = is_out_of_time() and evaluation.cause is None
    return (evaluation.with_notes(messages.CUT_SHORT) if is_cut_short else evaluation).grounded()


def _with_the_data(evaluation: Evaluation, batch_source: BatchSource) -> Evaluation:
    """Say how much of the dataset was seen. A first batch that needs more than the worst takes its place."""
    job = evaluation.job
    seen, total = (
        sum(getattr(profile, name) or 0 for profile in batch_source.profiles) for name in ("seen", "samples")
    )
    if not batch_source.varies:
        by_values = LatePeak("values") in evaluation.records
        is_open = seen < total and (by_values or any(profile.may_vary for profile in batch_source.profiles))
        return evaluation.with_notes(messages.partly_seen(seen, total)) if is_open else evaluation
    size = job.cut.batch_size if job.cut else job.batch_size
    first = evaluate(replace(job, batches=batch_source.batches(size, first=True)), evaluation.options)
    if first.failed:
        return evaluation
    worst = first if first.estimate.peak_bytes > evaluation.estimate.peak_bytes else evaluation
    summed = any(profile.spread and profile.spread.kind == "summed" for profile in batch_source.profiles)
    return worst.with_notes(messages.worst_batch(seen, total, worst.estimate, first.estimate, summed=summed))


def _with_advice(evaluation: Evaluation, workload: Workload | None, advice: Advice) -> Evaluation:
    job, estimate = evaluation.job, evaluation.estimate
    if advice == "never" or (advice == "if_short" and estimate.fits is not False):
        return evaluation
    try:
        workload = workload or workload_of_job(job, evaluation.options, estimate.batch_size)
        fixes, nowhere = fixes_for(evaluation, workload, may_compile=advice == "always")
    except Exception as error:
        notes = (*estimate.notes, f"There is no advice, after {describe(error)}.")
        return replace(evaluation, estimate=replace(estimate, notes=notes))
    worded_fixes = tuple(worded(fix, job.framework) for fix in fixes)
    advised = replace(evaluation, estimate=replace(estimate, advice=worded_fixes), fixes=fixes)
    return advised.with_notes(nothing_fits(nowhere, job.framework)) if nowhere and not is_out_of_time() else advised


def _with_fragmentation(evaluation: Evaluation) -> Evaluation:
    """Where fragmentation is what keeps the run, or a larger batch, from fitting: say what it takes without."""
    estimate = evaluation.estimate
    lost_bytes, spare_bytes = estimate.overhead.get("fragmentation", 0), estimate.budget_bytes - estimate.required_bytes
    limits = 0 <= spare_bytes < _NOTABLE_FRAGMENTATION * estimate.budget_bytes < lost_bytes
    job = with_expandable_segments(evaluation.job)
    if evaluation.cause or job is None or not (limits or 0 < -spare_bytes < lost_bytes):
        return evaluation
    expandable = evaluate(job, evaluation.options).estimate
    if not expandable.fits or expandable.required_bytes >= estimate.required_bytes:
        return evaluation
    note = messages.fragmentation(estimate, expandable, job.target.allocator_config)
    return replace(evaluation, estimate=replace(estimate, notes=(*estimate.notes, note)))
