"""Planning one run of a Trainer, from its setup hook to its end."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lightning_memsize._compat.lightning_run import may_have_asked_for_fp16
from lightning_memsize.data.workload import VALIDATION, Workload, workload_of
from lightning_memsize.estimator import Evaluation, evaluate
from lightning_memsize.inputs.devices import bytes_on_host, resolve_target
from lightning_memsize.inputs.trainer_settings import job_of
from lightning_memsize.records.choice import Choice
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Failure, describe
from lightning_memsize.records.target import Target
from lightning_memsize.report import messages
from lightning_memsize.report.sentences import sentence
from lightning_memsize.result import no_estimate
from lightning_memsize.search.assessment import assess
from lightning_memsize.trainer.agreement import LateAgreement, Vote, agree, gather, matched_collectives, speaks
from lightning_memsize.trainer.changes import Changes
from lightning_memsize.trainer.follow_up import FollowUp
from lightning_memsize.trainer.outcome import Announcer, Outcome
from lightning_memsize.trainer.request import Request
from lightning_memsize.trainer.resume import Resume
from lightning_memsize.trainer.setup_hook import SetupHook
from lightning_memsize.trainer.sizing import Choices, Proposal, Sizer


class Preflight:
    """Plans at the setup hook, in the steps of `_outcome`, and hands each outcome to `deliver`.

    A failure of its own never raises. It gives a partial estimate and one warning.
    """

    def __init__(self, request: Request, deliver: Callable[[Outcome], None]) -> None:
        self.target: Target | None = None
        self.for_worst_case = request.options.example_batch is not None
        self.used_bytes = 0
        """What was on the GPU before the run and serves it, such as a dataset or a teacher."""
        self._request, self._on_outcome = request, deliver
        self._announcer = Announcer(request)
        self.changes = Changes(request, self._announcer)
        self._follow_up = FollowUp(request, self._announcer, self.changes)
        self._resume: Resume | None = None
        self._hook = SetupHook(request.trainer, self._plan, self.changes.after_setup)

    def _deliver(self, outcome: Outcome) -> None:
        self.for_worst_case |= outcome.is_for_later
        self._on_outcome(outcome)

    def _plan(self) -> None:
        with self._request.planning():
            outcome = self._outcome()
        self._deliver(outcome)

    def _outcome(self) -> Outcome:
        with matched_collectives(self._request.trainer):
            sizer, result, proposal = self._propose()
        votes: list[Vote] = []
        remarks: list[str] = []
        try:
            votes = self._exchange(sizer, result, proposal)
            choices, proposal = self._agree(sizer, votes, proposal)
            counts = {role: max(vote.loaders.get(role, 0) for vote in votes) for role in choices}
            remarks = [*self.changes.apply(choices, sizer, counts), *self._continue_checkpoint()]
            result = self._assess(sizer) if sizer else result
        except Exception as error:
            self._follow_up.awaits_first_batch, result = None, self._after(error)
        is_scaled = self.changes.are_made and not proposal.obstacle
        final = self._follow_up.awaits_first_batch is None
        outcome = self._announcer.outcome(result, proposal, () if is_scaled else votes, final=final)
        outcome.warnings += remarks if self._request.trainer.is_global_zero else []
        return outcome

    def _propose(self) -> tuple[Sizer | None, Evaluation, Proposal]:
        """This rank alone: estimate the run as it was requested and, if asked to, choose its sizes."""
        options = self._request.options
        try:
            sizer = Sizer(self._request.trainer, self._read(), self._resume if options.resizes else None)
            proposal = sizer.propose(grow=options.action == "maximize") if options.resizes else Proposal(sizer.start)
            return sizer, sizer.at(sizer.start), proposal
        except Exception as error:
            return None, self._after(error), Proposal()

    def _read(self) -> Workload:
        """Look at the device and the data."""
        trainer, options = self._request.trainer, self._request.options
        device = trainer.strategy.root_device if options.device is None else options.device
        target = self.target = resolve_target(device, bytes_on_host(trainer.lightning_module), trainer.num_devices)
        workload = workload_of(
            trainer,
            target,
            budget=options.budget,
            example_batch=options.example_batch,
            scan=options.scan,
            resizing=options.resizes,
        )
        if target.card is not None and target.card.capability < (8, 0) and may_have_asked_for_fp16(trainer):
            self._announcer.notes.append(messages.fp16_assumed(target.name))
            return workload.replace(precision="16-mixed")
        return workload

    def _exchange(self, sizer: Sizer | None, result: Evaluation, proposal: Proposal) -> list[Vote]:
        """Tell the other ranks, and hear from them."""
        trainer, estimate = self._request.trainer, result.estimate
        loaders = {role: len(found.each) for role, found in sizer.workload.loaders.items()} if sizer else {}
        flags = estimate.fits is False, result.failed, proposal.smallest is not None, proposal.obstacle is not None
        vote = Vote(estimate.required_bytes, estimate.budget_bytes, *flags, proposal.choices, loaders)
        votes = gather(trainer, vote, (self._request.stage, VALIDATION))
        self._announcer.speaks = speaks(votes, trainer.global_rank)
        if self._request.options.resizes:
            self._follow_up.agreement = LateAgreement(trainer, votes, self._request.stage)
        return votes

    def _agree(self, sizer: Sizer | None, votes: list[Vote], own: Proposal) -> tuple[Choices, Proposal]:
        """The sizes to run with, and the proposal as it now stands."""
        start = sizer.start if sizer else {}
        if not self._request.options.resizes or any(vote.hopeless for vote in votes):
            return start, own
        agreed = agree(votes, own)
        return start if agreed.obstacle else agreed.choices, agreed

    def _assess(self, sizer: Sizer) -> Evaluation:
        """The estimate of the run as it will go. What has to wait for its batches goes to the follow-up."""
        workload, result = sizer.workload, sizer.at(self.changes.choices)
        self._follow_up.start_from(result, workload)
        self.for_worst_case |= not result.failed and any(f and f.varies for f in (workload.main, workload.validation))
        pieces = (piece for segment in result.job.target.segments for piece in segment.pieces)
        self.used_bytes = sum(piece.size_bytes for piece in pieces if piece.address in result.used_addresses)
        return assess(result, workload, self._announcer.advice)

    def _after(self, error: Exception) -> Evaluation:
        """What is left after a failure of ours: the static terms or, if even they fail, only the cause."""
        trainer, cause = self._request.trainer, Failure("internal", describe(error))
        if self.target is not None:
            with suppress(Exception):
                return evaluate(replace(job_of(trainer, self.target, self._request.options.budget), unread=cause))
        device = str(trainer.strategy.root_device)
        nothing = no_estimate(device, sentence(cause))
        return Evaluation(Job(trainer.lightning_module, (), Target("cpu", device, 0, 0)), nothing, cause)

    def _continue_checkpoint(self) -> list[str]:
        resume, self._resume, choice = self._resume, None, self.changes.choices.get("fit")
        doubt = resume and choice and resume.continue_with(choice.delivered)
        return [doubt] if doubt else []

    def checkpoint_loaded(self, checkpoint: dict[str, Any], saved: Choice | None) -> None:
        self._resume = Resume(self._request.trainer, checkpoint, saved)
        # FSDP and DeepSpeed load the checkpoint only after the size has been chosen.
        if not self._hook.pending:
            self._deliver(Outcome(warnings=self._continue_checkpoint()))

    def before_batch(self, role: str, batch: Any, index: int) -> None:
        self._announcer.run_has_started = True
        try:
            outcome = self._follow_up.before_batch(role, batch)
        except Exception as error:
            outcome = self._announcer.outcome(self._after(error))
        self.catch_up(role)
        if outcome is not None:
            self._deliver(outcome)
        if role == "fit":
            self.changes.start_training_batch(index)

    def catch_up(self, role: str) -> None:
        """Join the exchange of a loop's first batch, if this rank has failed to plan it or has had no batch."""
        if choices := self._follow_up.agreement.settle(role, {}):
            self._deliver(Outcome(warnings=self.changes.apply(choices, None)))

    def close(self) -> None:
        self._hook.remove()
        self.changes.close()
