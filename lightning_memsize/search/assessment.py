"""The last step of every estimate that a user gets, from the callback, `estimate()` or the command."""

from dataclasses import replace
from typing import Literal

from lightning_memsize.data.workload import Workload, workload_of_job
from lightning_memsize.estimator import Evaluation, evaluate
from lightning_memsize.records.notes import describe
from lightning_memsize.report import messages
from lightning_memsize.report.sentences import worded
from lightning_memsize.search.fixes import fixes_for

Advice = Literal["always", "if_short", "never"]


def assess(evaluation: Evaluation, workload: Workload | None, advice: Advice) -> Evaluation:
    """Add what takes further estimates: how the first batch compares with the worst, and the advice.

    Without a `workload`, other batch sizes are made from the job's own batch.
    """
    job, estimate = evaluation.job, evaluation.estimate
    if workload and (feed := workload.main) and feed.varies and not evaluation.failed:
        first = evaluate(replace(job, batches=feed.batches(job.batch_size, first=True)))
        if not first.failed:
            seen, total = (sum(getattr(supply, name) or 0 for supply in feed.supplies) for name in ("seen", "samples"))
            evaluation = evaluation.with_notes(messages.worst_batch(seen, total, estimate, first.estimate))
            estimate = evaluation.estimate
    if advice == "never" or (advice == "if_short" and estimate.fits is not False):
        return evaluation
    try:
        fixes = fixes_for(evaluation, workload or workload_of_job(job, estimate.batch_size))
    except Exception as error:
        notes = (*estimate.notes, f"There is no advice, after {describe(error)}.")
        return replace(evaluation, estimate=replace(estimate, notes=notes))
    return replace(evaluation, estimate=replace(estimate, advice=tuple(map(worded, fixes))), fixes=fixes)
