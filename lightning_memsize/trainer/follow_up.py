"""The planning that has to wait for real batches."""

from dataclasses import replace
from typing import Any

from lightning_memsize._compat.lightning_loaders import count_turns, loop_of
from lightning_memsize.data.workload import VALIDATION, Workload, takes_iterator, workload_of_job
from lightning_memsize.estimator import Evaluation, evaluate
from lightning_memsize.inputs.trainer_settings import loop_settings_of
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import describe
from lightning_memsize.report import messages
from lightning_memsize.search.assessment import assess
from lightning_memsize.trainer.batch_watch import Watch
from lightning_memsize.trainer.outcome import Announcer, Outcome
from lightning_memsize.trainer.request import Request
from lightning_memsize.trainer.sizing import Choices, Proposal, Sizer


class FollowUp:
    """Rehearses what could not be before the run, at its first batch, and then watches for larger batches."""

    def __init__(self, request: Request, announcer: Announcer) -> None:
        self.awaits_first_batch: Workload | None = None
        self._awaits_validation: Job | None = None
        self._watches: dict[str, Watch] = {}
        self._request, self._announcer = request, announcer

    def start_from(self, result: Evaluation, workload: Workload, choices: Choices) -> None:
        """Work out what is left to do after this estimate."""
        job = result.job
        # Once the strategy has sharded the live module, it can no longer be rehearsed.
        stays_whole = job.parallelism.kind in ("single", "ddp")
        if takes_iterator(job):
            return
        if result.failed:
            self.awaits_first_batch = replace(workload, job=job, main=None, loaders={}) if stays_whole else None
            return
        if job.validation_fallback and not job.validation_batches and stays_whole:
            self._awaits_validation = job
        if not result.estimate.fits:
            return
        self._watches[job.stage] = Watch(job, result.estimate, result.input_bytes)
        if (feed := workload.validation) and (choice := choices.get(VALIDATION)):
            planned_bytes = int(max(supply.input_bytes for supply in feed.supplies) * choice.ratio)
            if planned_bytes:
                self._watches[VALIDATION] = Watch(job, result.estimate, planned_bytes, validation=True)

    def before_batch(self, role: str, batch: Any, choices: Choices) -> Outcome | None:
        workload = self.awaits_first_batch
        if workload is not None and role == self._request.stage:
            self.awaits_first_batch = None
            return self._at_first_batch(workload, self._for_each_loader(role, batch), choices)
        if workload is not None and workload.job.validation_fallback and not workload.job.validation_batches:
            # The sanity check comes before the first training batch.
            self.awaits_first_batch = workload.replace(validation_batches=self._for_each_loader(role, batch))
        elif role == VALIDATION and (job := self._awaits_validation) is not None:
            self._awaits_validation = None
            return self._at_first_validation(job, self._for_each_loader(role, batch))
        elif role in self._watches:
            return self._check(self._watches[role], batch)
        return None

    def _check(self, watch: Watch, batch: Any) -> Outcome | None:
        try:
            warning = watch.check(batch)
        except Exception as error:
            warning = f"Batches are no longer checked, after {describe(error)}."
        if warning is None:
            return None
        self._watches.clear()
        return Outcome(warnings=[warning])

    def _for_each_loader(self, role: str, batch: Any) -> tuple[Any, ...]:
        """The batch once for each loader that takes a turn, as a step for several needs its `dataloader_idx`."""
        return (batch,) * (1 if role == "fit" else count_turns(loop_of(self._request.trainer, role)))

    def _at_first_batch(self, workload: Workload, batches: tuple[Any, ...], choices: Choices) -> Outcome:
        trainer, options = self._request.trainer, self._request.options
        # The real module has its new batch size by now, so its copy needs no edit.
        job = replace(workload.job, edit_module=None, loop=loop_settings_of(trainer))
        if options.example_batch is None:
            job = replace(job, batches=batches, transferred=True, batch_size=None)
        result = evaluate(job)
        if result.failed:
            return self._announcer.outcome(result)
        if options.example_batch is None:
            self._announcer.notes.append(messages.ONE_BATCH)
        self.start_from(result, workload, choices)
        sliced = replace(workload_of_job(result.job, result.estimate.batch_size), validation=workload.validation)
        proposal = Proposal()
        if options.resizes and (result.estimate.fits is False or options.action == "maximize"):
            proposal = Sizer(trainer, sliced).propose(grow=options.action == "maximize")
            late = "the step can only be traced once the run has started"
            proposal = replace(proposal, obstacle="its data can only be read as it runs" if job.unread else late)
        return self._announcer.outcome(assess(result, sliced, self._announcer.advice), proposal)

    def _at_first_validation(self, job: Job, batches: tuple[Any, ...]) -> Outcome | None:
        result = evaluate(replace(job, validation_batches=batches, loop=loop_settings_of(self._request.trainer)))
        if result.failed or not result.job.validation_batches:
            return None
        outcome = replace(self._announcer.outcome(result), report=False)
        if outcome.error and not self._request.trainer.sanity_checking:
            # Training is under way, and stopping it would lose more than a warning does.
            return replace(outcome, warnings=[outcome.error], error=None)
        return outcome
