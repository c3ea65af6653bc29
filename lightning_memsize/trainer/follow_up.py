"""The planning that has to wait for real batches."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from lightning_memsize._compat.lightning_loaders import count_turns, loop_of
from lightning_memsize.batches import batch_size_of, on_host
from lightning_memsize.data.loaders import Feed
from lightning_memsize.data.supply import supply_of_batch
from lightning_memsize.data.workload import VALIDATION, Workload, workload_of_job
from lightning_memsize.estimator import Evaluation
from lightning_memsize.inputs.trainer_settings import loop_settings_of
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import describe
from lightning_memsize.report import messages
from lightning_memsize.search.assessment import assess
from lightning_memsize.trainer.agreement import LateAgreement
from lightning_memsize.trainer.batch_watch import Watch
from lightning_memsize.trainer.changes import Changes
from lightning_memsize.trainer.outcome import Announcer, Outcome
from lightning_memsize.trainer.request import Request
from lightning_memsize.trainer.sizing import Choices, Proposal, Sizer

P = ParamSpec("P")
T = TypeVar("T")


def _planning(method: Callable[Concatenate["FollowUp", P], T]) -> Callable[Concatenate["FollowUp", P], T]:
    @wraps(method)
    def timed(self: "FollowUp", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._request.planning():
            return method(self, *args, **kwargs)

    return timed


class FollowUp:
    """Rehearses what could not be before the run, at its first batch, and then watches for larger batches."""

    def __init__(self, request: Request, announcer: Announcer, changes: Changes) -> None:
        self.awaits_first_batch: Workload | None = None
        self.agreement = LateAgreement(request.trainer, (), request.stage)
        self._awaits_validation: Job | None = None
        self._watches: dict[str, Watch] = {}
        self._stream: Workload | None = None
        """What the main loop was planned from at its first batch, so that it can be planned again."""
        self._latest: Job | None = None
        """The same for validation: the job as it was last planned."""
        self._request, self._announcer, self._changes = request, announcer, changes

    def start_from(self, result: Evaluation, workload: Workload) -> None:
        """Work out what is left to do after this estimate."""
        job = result.job
        # Once the strategy has sharded the live module, it can no longer be rehearsed.
        stays_whole = job.parallelism.keeps_weights_whole
        if job.takes_iterator():
            return
        if result.failed:
            may_retry = stays_whole and not is_out_of_time()
            self.awaits_first_batch = replace(workload, job=job, main=None, loaders={}) if may_retry else None
            return
        if job.validation_fallback and not job.validation_batches and stays_whole:
            self._awaits_validation = _off_the_device(job)
        if result.estimate.fits:
            self._watches[job.stage] = Watch(job, result.estimate, result.input_bytes)
            self._watch_validation(result, workload.validation)

    def _watch_validation(self, result: Evaluation, feed: Feed | None) -> None:
        choice = self._changes.choices.get(VALIDATION)
        if feed and choice and result.estimate.fits:
            planned_bytes = int(max(supply.input_bytes for supply in feed.supplies) * choice.delivered.ratio)
            if planned_bytes:
                self._watches[VALIDATION] = Watch(result.job, result.estimate, planned_bytes, validation=True)

    def before_batch(self, role: str, batch: Any) -> Outcome | None:
        workload = self.awaits_first_batch
        if workload is not None and role == self._request.stage:
            self.awaits_first_batch, self._stream = None, workload if self._request.options.resizes else None
            return self._plan_main(workload, self._for_each_loader(role, batch))
        if workload is not None and workload.job.validation_fallback and not workload.job.validation_batches:
            # The sanity check comes before the first training batch.
            batches = on_host(self._for_each_loader(role, batch))
            self.awaits_first_batch = replace(workload.replace(validation_batches=batches), validation=_feed(batches))
            if self._may_cut(role):
                self._cut_for_sanity_check(workload.job, batches)
        elif role == VALIDATION and (job := self._awaits_validation) is not None:
            self._awaits_validation = None
            return self._plan_validation(job, self._for_each_loader(role, batch))
        elif role in self._watches:
            return self._check(role, batch)
        return None

    def _may_cut(self, role: str) -> bool:
        return self._request.options.resizes and self.agreement.allows(role)

    def _check(self, role: str, batch: Any) -> Outcome | None:
        try:
            warning, is_short = self._watches[role].check(batch), True
            if warning and self._may_cut(role) and (outcome := self._plan_again(role, batch)):
                return outcome
        except Exception as error:
            warning, is_short = f"Batches are no longer checked, after {describe(error)}.", False
        if warning is None:
            return None
        self._watches.clear()
        return Outcome(warnings=[warning], foresees_shortage=is_short)

    def _plan_again(self, role: str, batch: Any) -> Outcome | None:
        """Cut a stream into more pieces, for a batch that is larger than any before. None unless it then fits."""
        outcome, batches = None, self._for_each_loader(role, batch)
        if role == VALIDATION and self._latest:
            outcome = self._plan_validation(self._latest, batches)
        elif role != VALIDATION and self._stream:
            outcome = self._plan_main(self._stream, batches, again=True)
        fits = outcome and outcome.estimate and outcome.estimate.fits is not False
        return replace(outcome, report=False) if outcome and fits else None

    def _for_each_loader(self, role: str, batch: Any) -> tuple[Any, ...]:
        """The batch once for each loader that takes a turn, as a step for several needs its `dataloader_idx`."""
        return (batch,) * (1 if role == "fit" else count_turns(loop_of(self._request.trainer, role)))

    def _as_it_runs(self, job: Job) -> Job:
        """The real module has its new batch size by now, so its copy needs no edit."""
        trainer, edit = self._request.trainer, job.edit_module if job.cut else None
        return replace(
            job, edit_module=edit, loop=loop_settings_of(trainer), started=1 if trainer.sanity_checking else 3
        )

    def _cut(self, role: str, sizer: Sizer, own: Choices) -> tuple[Evaluation, list[str]]:
        """Agree on these choices and apply them, keeping any that has more pieces already."""
        earlier = self._changes.choices
        agreed = {**sizer.start, **self.agreement.settle(role, own)}
        for each, choice in agreed.items():
            if each in earlier and earlier[each].cuts and earlier[each].factor > choice.factor:
                agreed[each] = choice.cut_into(earlier[each].factor)
        warnings = self._changes.apply(agreed, sizer)
        result = sizer.at({each: agreed[each] for each in sizer.start})
        self._latest = _off_the_device(result.job) if self._request.trainer.enable_validation else None
        return result, warnings

    @_planning
    def _cut_for_sanity_check(self, job: Job, batches: tuple[Any, ...]) -> None:
        alone = replace(self._as_it_runs(job), stage="validate", batches=batches, transferred=True, batch_size=None)
        proposal = Sizer(self._request.trainer, workload_of_job(alone)).propose(grow=False)
        choice = None if proposal.obstacle else proposal.choices.get("validate")
        self._changes.apply(self.agreement.settle(VALIDATION, {VALIDATION: choice} if choice else {}), None)

    @_planning
    def _plan_main(self, workload: Workload, batches: tuple[Any, ...], *, again: bool = False) -> Outcome:
        trainer, options, role = self._request.trainer, self._request.options, self._request.stage
        job = self._as_it_runs(workload.job)
        if options.example_batch is None or again:
            job = replace(job, batches=batches, transferred=True, batch_size=batch_size_of(batches[0]))
        sizer = Sizer(trainer, replace(workload_of_job(job), validation=self._as_delivered(workload.validation)))
        result, proposal, warnings = sizer.at(sizer.start), Proposal(), list[str]()
        if result.failed:
            return Outcome() if again else self._announcer.outcome(result)
        if options.example_batch is None and not again:
            self._announcer.notes.append(messages.ONE_BATCH)
        grows = options.action == "maximize" and not again
        if options.resizes and (result.estimate.fits is False or grows):
            proposal = sizer.propose(grow=grows)
        is_cut = not proposal.obstacle and self._may_cut(role)
        if self._may_cut(role):
            result, warnings = self._cut(role, sizer, proposal.choices if is_cut else {})
        if again and not result.estimate.fits:
            return Outcome()
        if not is_cut and any(choice.changes for choice in proposal.choices.values()):
            late = "its data can only be read as it runs" if job.unread else "the step can only be traced in the run"
            is_refused = result.estimate.fits is False and proposal.obstacle
            proposal = replace(proposal, obstacle=proposal.obstacle if is_refused else late)
        self.start_from(result, sizer.workload)
        outcome = self._announcer.outcome(assess(result, sizer.workload, self._announcer.advice), proposal)
        return replace(outcome, warnings=[*outcome.warnings, *warnings])

    def _as_delivered(self, feed: Feed | None) -> Feed | None:
        """A validation loader that has been resized is left as the job has it."""
        choice = self._changes.choices.get(VALIDATION)
        return None if choice and choice.delivered.changes else feed

    @_planning
    def _plan_validation(self, job: Job, batches: tuple[Any, ...]) -> Outcome | None:
        trainer, feed = self._request.trainer, _feed(batches)
        sizer = Sizer(trainer, Workload(replace(self._as_it_runs(job), validation_batches=batches), None, feed))
        result = sizer.at(sizer.start)
        if result.failed:
            return None
        if not result.job.validation_batches:
            return replace(self._announcer.outcome(result), report=False)
        if self._may_cut(VALIDATION):
            result, _ = self._cut(VALIDATION, sizer, sizer.propose_for_validation().choices)
            self._watch_validation(result, feed)
        outcome = replace(self._announcer.outcome(result), report=False)
        if outcome.error and not trainer.sanity_checking:
            # Training is under way, and stopping it would lose more than a warning does.
            return replace(outcome, warnings=[outcome.error], error=None)
        return outcome


def _feed(batches: tuple[Any, ...]) -> Feed:
    return Feed(tuple(supply_of_batch(batch, batch_size_of(batch)) for batch in batches))


def _off_the_device(job: Job) -> Job:
    return replace(job, batches=on_host(job.batches) if job.transferred else job.batches, validation_batches=())
