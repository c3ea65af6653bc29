"""This module is the last step of every estimate that a user gets, from the callback, `estimate()` or the command."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from lightning_memsize.inputs.data.loaders import BatchSource
from lightning_memsize.inputs.data.scan_order import FIRST_ITEMS
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.plan.estimator import Evaluation, evaluate, with_allocator_config
from lightning_memsize.plan.search.changes import with_expandable_segments
from lightning_memsize.plan.search.fixes import Fixes, fixes_for
from lightning_memsize.plan.workload import Workload, workload_of_job
from lightning_memsize.records.figures import LARGER_BATCH
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import LatePeak, describe
from lightning_memsize.report import messages
from lightning_memsize.report.early import EarlyReport
from lightning_memsize.report.sentences import as_advice, nothing_fits
from lightning_memsize.report.wording import has_plenty_of_room
from lightning_memsize.result import Estimate

AdviceMode = Literal["always", "if_short", "never"]
"""When to look for fixes. "if_short" does so only for a run that does not fit."""

# A run that fits is told about fragmentation only if that is above this share of the budget.
_NOTABLE_FRAGMENTATION_SHARE = 0.1
# The fields of an estimate that describe its tensors, and not what the device needs to hold them.
_FIELDS_OF_THE_TENSORS = ("peak_bytes", "phases", "breakdown", "layers", "largest_tensors", "timeline", "formulas")


def assess(
    evaluation: Evaluation,
    workload: Workload | None,
    advice: AdviceMode,
    early: EarlyReport | None = None,
    tried: Sequence[Evaluation] = (),
) -> Evaluation:
    """Add what takes further estimates: the first batch beside the worst, fragmentation, and the advice.

    The result has its final verdict. Without a `workload`, other batch sizes are made from the job's own batch. If
    there is to be advice, the `early` report is shown the verdict first, and the advice as it is found. `tried`
    has the sizes that a search has tried on its way to this one.
    """
    before_advice = assess_without_advice(evaluation, workload, tried)
    return with_advice(before_advice, workload, advice, early)


class Assessment(NamedTuple):
    """An evaluation whose verdict is settled, and which has no advice yet."""

    shown: Evaluation
    """What the user gets."""
    worst: Evaluation
    """The same with the tensors of the largest batch that could come, from which the advice starts."""


def assess_without_advice(
    evaluation: Evaluation, workload: Workload | None, tried: Sequence[Evaluation] = ()
) -> Assessment:
    """Do the part of `assess` on which the verdict and the figures depend."""
    batch_source = None if workload is None or evaluation.failed else workload.main
    is_summed = batch_source is not None and any(profile.likely for profile in batch_source.profiles)
    if batch_source is not None and not batch_source.varies:
        evaluation = _with_note_on_unseen_samples(evaluation, batch_source)
    elif batch_source is not None and not is_summed:
        evaluation = _compared_with_first_batch(evaluation, batch_source)
    evaluation = _with_note_on_fragmentation(evaluation, tried)
    if batch_source is not None and is_summed:
        return Assessment(_with_likely_peak(evaluation, batch_source), evaluation)
    return Assessment(evaluation, evaluation)


def with_advice(
    assessment: Assessment, workload: Workload | None, advice: AdviceMode, early: EarlyReport | None = None
) -> Evaluation:
    """Do the rest of `assess`."""
    evaluation = assessment.shown
    is_short = evaluation.estimate.fits is False
    if advice == "always" or (advice == "if_short" and is_short):
        for evaluation in _with_more_and_more_advice(assessment, workload, may_compile=advice == "always"):
            if early is not None:
                early.show(evaluation.with_final_verdict().estimate)
    if is_out_of_time() and evaluation.cause is None:
        evaluation = evaluation.with_notes(messages.CUT_SHORT)
    return evaluation.with_final_verdict()


def _compared_with_first_batch(evaluation: Evaluation, batch_source: BatchSource) -> Evaluation:
    """Add a note on how the worst batch compares with the first. A first batch that needs more takes its place."""
    batches = batch_source.batches(_loader_size_of(evaluation.job), first=True)
    # Loaders that are followed would put their worst batches back.
    first = _evaluate_instead(evaluation, batches=batches, loaders={})
    if first.failed:
        return evaluation

    worst = evaluation
    if first.estimate.peak_bytes > evaluation.estimate.peak_bytes:
        worst = first
    seen, total = _samples_seen(batch_source)
    return worst.with_notes(messages.worst_batch(seen, total, worst.estimate, first.estimate))


def _with_likely_peak(evaluation: Evaluation, batch_source: BatchSource) -> Evaluation:
    """Give the peak of the largest batch that concatenated samples are likely to make.

    What the run needs stays the same. The room for a batch that is larger by chance becomes a term of the overhead.
    """
    seen, total = _samples_seen(batch_source)
    if seen < total:
        evaluation = evaluation.with_notes(messages.summed_from_some(seen, total))
    likely = _evaluate_instead(evaluation, batches=batch_source.likely().batches(_loader_size_of(evaluation.job)))
    worst = evaluation.estimate
    room_bytes = worst.peak_bytes - likely.estimate.peak_bytes
    if likely.failed or room_bytes <= 0:
        return evaluation
    tensors = {name: getattr(likely.estimate, name) for name in _FIELDS_OF_THE_TENSORS}
    estimate = replace(worst, **tensors, overhead={LARGER_BATCH: room_bytes, **worst.overhead})
    return replace(evaluation, estimate=estimate, snapshot=likely.snapshot)


def _loader_size_of(job: Job) -> int | None:
    """Return the size of the batches that the job's loader yields, before any is cut."""
    return job.batch_size if job.cut is None else job.cut.batch_size


def _evaluate_instead(evaluation: Evaluation, **job_fields: Any) -> Evaluation:
    """Estimate the job with these fields changed. The result has a snapshot if the evaluation it may replace does."""
    options = replace(evaluation.options, wants_snapshot=evaluation.snapshot is not None)
    return evaluate(replace(evaluation.job, **job_fields), options)


def _with_note_on_unseen_samples(evaluation: Evaluation, batch_source: BatchSource) -> Evaluation:
    """Say how much of a dataset was seen, if the samples seen were all alike but the others might need more memory."""
    seen, total = _samples_seen(batch_source)
    depends_on_values = LatePeak("values") in evaluation.records
    shapes_may_vary = any(profile.may_vary for profile in batch_source.profiles)
    # So many samples that are all alike make a larger one unlikely, and with plenty of room it would hardly matter.
    may_matter = (
        not has_plenty_of_room(evaluation.estimate.required_bytes, evaluation.estimate) or seen < FIRST_ITEMS // 2
    )
    if seen < total and may_matter and (depends_on_values or shapes_may_vary):
        return evaluation.with_notes(messages.partly_seen(seen, total))
    return evaluation


def _samples_seen(batch_source: BatchSource) -> tuple[int, int]:
    """Return how many samples of a loop's loaders were read, and how many they are known to have."""
    seen = sum(profile.seen for profile in batch_source.profiles)
    total = sum(profile.samples or 0 for profile in batch_source.profiles)
    return seen, total


def _with_note_on_fragmentation(evaluation: Evaluation, tried: Sequence[Evaluation]) -> Evaluation:
    """Say what the run needs with expandable segments, if fragmentation is what limits it and they would help."""
    job = evaluation.job
    estimate = evaluation.estimate
    target = with_expandable_segments(job.target)
    if evaluation.cause is not None or target is None or not _is_limited_by_fragmentation(estimate, tried):
        return evaluation
    expandable = with_allocator_config(evaluation, target.allocator_config).estimate
    if not expandable.fits or expandable.required_bytes >= estimate.required_bytes:
        return evaluation
    return _with_last_note(evaluation, messages.fragmentation(estimate, expandable, target.allocator_config))


def _is_limited_by_fragmentation(estimate: Estimate, tried: Sequence[Evaluation]) -> bool:
    """Return whether fragmentation is what keeps the run, or a larger batch, from fitting."""
    if estimate.required_bytes > estimate.budget_bytes:
        return _would_fit_but_for_fragmentation(estimate)
    fragmentation_bytes = estimate.overhead.get("fragmentation", 0)
    if fragmentation_bytes <= _NOTABLE_FRAGMENTATION_SHARE * estimate.budget_bytes:
        return False
    spare_bytes = estimate.budget_bytes - estimate.required_bytes
    # Fragmentation can leap from one size to the next, so even a size with much to spare may be the largest to fit.
    return fragmentation_bytes > spare_bytes or any(_would_fit_but_for_fragmentation(each.estimate) for each in tried)


def _would_fit_but_for_fragmentation(estimate: Estimate) -> bool:
    missing_bytes = estimate.required_bytes - estimate.budget_bytes
    return 0 < missing_bytes < estimate.overhead.get("fragmentation", 0)


def _with_more_and_more_advice(
    assessment: Assessment, workload: Workload | None, *, may_compile: bool
) -> Iterator[Evaluation]:
    """Yield the evaluation as it is, and then with the fixes as they are found. An error costs only further advice."""
    shown, worst = assessment
    advised = shown
    yield advised
    try:
        if workload is None:
            workload = workload_of_job(worst.job, worst.options, worst.estimate.batch_size)
        for fixes in fixes_for(worst, workload, may_compile=may_compile):
            advised = _with_fixes(shown, fixes)
            yield advised
    except Exception as error:
        further = " further" if advised.fixes else ""
        yield _with_last_note(advised, f"There is no{further} advice, after {describe(error)}.")


def _with_fixes(evaluation: Evaluation, fixes: Fixes) -> Evaluation:
    framework = evaluation.job.framework
    advice = tuple(as_advice(fix, framework) for fix in fixes.tried)
    advised = replace(evaluation, estimate=replace(evaluation.estimate, advice=advice), fixes=fixes.tried)
    if fixes.leaves_out_compiling:
        advised = _with_last_note(advised, messages.COMPILING_LEFT_OUT)
    # A search that ran out of time has not shown that nothing fits.
    if fixes.nothing_fits is None or is_out_of_time():
        return advised
    return advised.with_notes(nothing_fits(fixes.nothing_fits, framework))


def _with_last_note(evaluation: Evaluation, note: str) -> Evaluation:
    estimate = evaluation.estimate
    return replace(evaluation, estimate=replace(estimate, notes=(*estimate.notes, note)))
