"""This module looks ahead from a fit to the `Trainer.test` that may follow it, hours later."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_memsize._compat.classes import overrides, package_of
from lightning_memsize._compat.lightning_loaders import loop_of, source_of
from lightning_memsize.inputs.data.reading import reading_data
from lightning_memsize.inputs.data.scan_order import ScanLimits
from lightning_memsize.isolation.sealed import run_sealed
from lightning_memsize.isolation.state import flags
from lightning_memsize.isolation.time_limit import deadline_at
from lightning_memsize.plan.estimator import Evaluation, evaluate
from lightning_memsize.plan.search.worst_batch import with_rivals_ranked, with_tails
from lightning_memsize.plan.workload import workload_of
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import LaterTest
from lightning_memsize.report.sentences import sentence
from lightning_memsize.report.wording import has_plenty_of_room, needs_and_has
from lightning_memsize.result import Estimate

# The share of the time left for planning that the test may take. It may have a large dataset to set up.
_TIME_SHARE = 0.1


def with_later_test(fit: Evaluation, scan: ScanLimits) -> Evaluation:
    """Return the estimate of a fit, with a note if the test of the same module and data will not fit, or may not.

    The test does not change the verdict, since it need never be run. Call this in a sealed process.
    """
    job = fit.job
    if job.stage != "fit" or job.loop is None or fit.failed or not _can_be_tested(job.module.trainer):
        return fit
    test = None
    now = time.monotonic()
    with suppress(Exception), deadline_at(now + _TIME_SHARE * (flags.deadline - now)):
        test = run_sealed(partial(_estimate_test, job, scan))

    if test is not None and test.fits is False:
        note = LaterTest(shortfall=needs_and_has(test))
    elif (test is None or test.fits is None) and not has_plenty_of_room(fit.estimate.required_bytes, fit.estimate):
        note = LaterTest()
    else:
        return fit
    return replace(fit.with_notes(sentence(note)), records=(*fit.records, note))


def _can_be_tested(trainer: Any) -> bool:
    owner, hook_name = source_of(loop_of(trainer, "test"))
    has_loader = hook_name is not None and overrides(owner, hook_name)
    return has_loader and overrides(trainer.lightning_module, "test_step") and trainer.limit_test_batches > 0


def _estimate_test(fit: Job, scan: ScanLimits) -> Estimate:
    """Turn the Trainer of a fit to testing, and estimate that. This spoils the process for anything else."""
    trainer: Any = fit.module.trainer
    trainer.state.fn = package_of(trainer).trainer.states.TrainerFn.TESTING
    workload = workload_of(trainer, fit.target, budget=fit.budget, scan=scan)
    if workload.main is None:
        # Setting up can take long, so it is left out where the fit's own has built the test's data too.
        owner, _ = source_of(loop_of(trainer, "test"))
        with reading_data():
            owner.setup(trainer.state.fn)
        workload = workload_of(trainer, fit.target, budget=fit.budget, scan=scan)
    workload = workload.replace(precision=fit.precision, parallelism=fit.parallelism, progress=fit.progress)
    workload = with_tails(with_rivals_ranked(workload))
    return evaluate(workload.job, workload.options).with_final_verdict().estimate
