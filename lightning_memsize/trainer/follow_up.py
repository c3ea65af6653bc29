"""The planning that has to wait for real batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_memsize._compat.lightning_loaders import count_turns, loop_of
from lightning_memsize.batches import on_host
from lightning_memsize.data.workload import VALIDATION, Workload
from lightning_memsize.inputs.trainer_settings import job_of
from lightning_memsize.isolation.child import is_interruption
from lightning_memsize.isolation.sealed import Sealed
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.records.notes import describe
from lightning_memsize.report import messages
from lightning_memsize.result import Estimate
from lightning_memsize.trainer.agreement import LateAgreement
from lightning_memsize.trainer.batch_watch import Watch
from lightning_memsize.trainer.changes import Changes
from lightning_memsize.trainer.outcome import Announcer, Outcome
from lightning_memsize.trainer.planner import Planned, Planner, sealed_planner
from lightning_memsize.trainer.request import Request
from lightning_memsize.trainer.sizing import Choices, Proposal
from lightning_memsize.trainer.workloads import Batches, Workloads


class FollowUp:
    """Rehearses what could not be before the run, at its first batch, and then watches for larger batches.

    Each plan is made in a new sealed process. One that lived on would keep the memory that the run has since freed.
    """

    def __init__(self, request: Request, announcer: Announcer, changes: Changes) -> None:
        self.awaits_first_batch = False
        self.agreement = LateAgreement(request.trainer, (), request.stage)
        self._request = request
        self._announcer = announcer
        self._changes = changes
        self._watches: dict[str, Watch] = {}
        self._awaits_validation = False
        self._was_unread = False
        self._planned_late: set[str] = set()
        """The roles that were planned from a real batch, and so can be planned again from a larger one."""
        self._arrived: dict[str, Batches] = {}
        """By role, the host's copy of the real batch that was last planned for, while the other role may need it."""

    def start_from(self, planned: Planned, workloads: Workloads) -> None:
        """Work out what is left to do after this estimate."""
        self._workloads = workloads
        job = job_of(self._request.trainer, workloads.target, None)
        # Once the strategy has sharded the live module, it can no longer be rehearsed.
        self._stays_whole = job.parallelism.keeps_weights_whole
        result = planned.result
        if job.takes_iterator():
            return
        self._awaits_validation = planned.lacks_validation and self._stays_whole
        if result.failed:
            self.awaits_first_batch = self._stays_whole and not is_out_of_time()
            self._was_unread = planned.is_unread
        elif result.estimate.fits:
            self._watch(job.stage, result.estimate, result.input_bytes)
            self._watch_validation(planned)

    def _watch(self, role: str, estimate: Estimate, planned_bytes: int) -> None:
        estimate_for = partial(self._estimate_for, role) if self._stays_whole else None
        self._watches[role] = Watch(role, estimate, planned_bytes, estimate_for)

    def _watch_validation(self, planned: Planned) -> None:
        choice = self._changes.choices.get(VALIDATION)
        planned_bytes = int(planned.validation_bytes * choice.delivered.ratio) if choice else 0
        if planned_bytes and planned.result.estimate.fits:
            self._watch(VALIDATION, planned.result.estimate, planned_bytes)

    def _estimate_for(self, role: str, batch: Any) -> Estimate:
        with self._planner(partial(self._workloads.for_one_batch, role, batch)) as planner:
            return planner.call(Planner.at).result.estimate

    @contextmanager
    def _planner(self, read: Callable[[], Workload]) -> Iterator[Sealed[Planner]]:
        trainer = self._request.trainer
        with sealed_planner(trainer, read) as planner:
            # Lightning's handler only sets this flag, and a job that is pre-empted has little time to save.
            planner.abandon_when(lambda: trainer.received_sigterm)
            yield planner

    def before_batch(self, role: str, batch: Any) -> Outcome | None:
        if self.awaits_first_batch and role == self._request.stage:
            self.awaits_first_batch = False
            return self._plan_main(self._for_each_loader(role, batch))
        if role == VALIDATION and self._awaits_validation:
            self._awaits_validation = False
            batches = self._for_each_loader(role, batch)
            if not self.awaits_first_batch:
                return self._plan_validation(batches)
            # The sanity check comes before the first training batch.
            self._arrived[VALIDATION] = on_host(batches)
            if self._may_cut(role):
                self._cut_for_sanity_check(batches)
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
            if is_interruption(error):
                raise
            warning, is_short = f"Batches are no longer checked, after {describe(error)}.", False
        if warning is None:
            return None
        self._watches.clear()
        return Outcome(warnings=[warning], foresees_shortage=is_short)

    def _plan_again(self, role: str, batch: Any) -> Outcome | None:
        """Cut a stream into more pieces, for a batch that is larger than any before. None unless it then fits."""
        if role not in self._planned_late:
            return None
        batches = self._for_each_loader(role, batch)
        outcome = self._plan_validation(batches) if role == VALIDATION else self._plan_main(batches, again=True)
        fits = outcome and outcome.estimate and outcome.estimate.fits is not False
        return replace(outcome, report=False) if outcome and fits else None

    def _for_each_loader(self, role: str, batch: Any) -> Batches:
        """The batch once for each loader that takes a turn, as a step for several needs its `dataloader_idx`."""
        return (batch,) * (1 if role == "fit" else count_turns(loop_of(self._request.trainer, role)))

    def _cut(self, role: str, planner: Sealed[Planner], start: Choices, own: Choices) -> tuple[Choices, list[str]]:
        """Agree on these choices and apply them, keeping any that has more pieces already."""
        earlier = self._changes.choices
        agreed = {**start, **self.agreement.settle(role, own)}
        for each, choice in agreed.items():
            if each in earlier and earlier[each].cuts and earlier[each].factor > choice.factor:
                agreed[each] = choice.cut_into(earlier[each].factor)
        warnings = self._changes.apply(agreed, partial(planner.call, Planner.additivity))
        self._planned_late |= {role, VALIDATION}
        return {each: agreed[each] for each in start}, warnings

    def _cut_for_sanity_check(self, batches: Batches) -> None:
        with self._request.planning(), self._planner(partial(self._workloads.for_sanity_check, batches)) as planner:
            proposal = planner.call(Planner.propose, grow=False)
        choice = None if proposal.obstacle else proposal.choices.get("validate")
        self._changes.apply(self.agreement.settle(VALIDATION, {VALIDATION: choice} if choice else {}))

    def _plan_main(self, batches: Batches, *, again: bool = False) -> Outcome:
        options = self._request.options
        main = batches if options.example_batch is None or again else None
        read = partial(self._workloads.for_main_loop, main, self._arrived.get(VALIDATION))
        with self._request.planning(), self._planner(read) as planner:
            planned = planner.call(Planner.at)
            if planned.result.failed:
                self._awaits_validation = False
                return Outcome() if again else self._announcer.outcome(planned.result)
            if main and not again:
                self._announcer.notes.append(messages.ONE_BATCH)
            proposal, choices, warnings = self._size_main(planner, planned, grows=not again)
            may_need_batches = planned.lacks_validation or (options.resizes and self._request.trainer.enable_validation)
            if main and may_need_batches:
                self._arrived[self._request.stage] = on_host(main)
            planned = planner.call(Planner.at, choices)
            if again and not planned.result.estimate.fits:
                return Outcome()
            self.start_from(planned, self._workloads)
            result = planner.call(Planner.assess, choices, self._announcer.advice).result
        outcome = self._announcer.outcome(result, proposal)
        return replace(outcome, warnings=[*outcome.warnings, *warnings])

    def _size_main(
        self, planner: Sealed[Planner], planned: Planned, *, grows: bool
    ) -> tuple[Proposal, Choices, list[str]]:
        """Cut the main loop's batches if they need it. Returns the proposal, the sizes in effect and any warnings."""
        options = self._request.options
        role = self._request.stage
        grows = grows and options.action == "maximize"
        is_short = planned.result.estimate.fits is False
        proposal = planner.call(Planner.propose, grow=grows) if options.resizes and (is_short or grows) else Proposal()
        choices = planned.start
        warnings: list[str] = []
        is_cut = self._may_cut(role) and not proposal.obstacle
        if self._may_cut(role):
            choices, warnings = self._cut(role, planner, planned.start, proposal.choices if is_cut else {})
        if not is_cut and any(choice.changes for choice in proposal.choices.values()):
            if self._was_unread:
                late = "its data can only be read as it runs"
            else:
                late = "the step can only be traced in the run"
            proposal = replace(proposal, obstacle=proposal.obstacle if is_short and proposal.obstacle else late)
        return proposal, choices, warnings

    def _plan_validation(self, batches: Batches) -> Outcome | None:
        read = partial(self._workloads.for_validation, self._arrived.get(self._request.stage), batches)
        with self._request.planning(), self._planner(read) as planner:
            planned = planner.call(Planner.at)
            if planned.result.failed:
                return None
            if not planned.lacks_validation and self._may_cut(VALIDATION):
                own = planner.call(Planner.propose_for_validation).choices
                choices, _ = self._cut(VALIDATION, planner, planned.start, own)
                planned = planner.call(Planner.at, choices)
                self._watch_validation(planned)
        outcome = replace(self._announcer.outcome(planned.result), report=False)
        if outcome.error and not self._request.trainer.sanity_checking:
            # Training is under way, and stopping it would lose more than a warning does.
            return replace(outcome, warnings=[outcome.error], error=None)
        return outcome
