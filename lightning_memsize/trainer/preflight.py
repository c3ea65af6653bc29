"""Planning one run of a Trainer, from its setup hook to its end."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from lightning_memsize._compat.lightning_run import may_have_asked_for_fp16
from lightning_memsize.data.workload import VALIDATION
from lightning_memsize.estimator import ExplainedEstimate
from lightning_memsize.inputs.devices import bytes_on_host, resolve_target
from lightning_memsize.isolation.child import ChildFailed, is_interruption
from lightning_memsize.isolation.sealed import Sealed
from lightning_memsize.records.additivity import Additivity, Doubt
from lightning_memsize.records.choice import Choice
from lightning_memsize.records.notes import Failure, describe
from lightning_memsize.records.target import Target
from lightning_memsize.report import messages
from lightning_memsize.report.sentences import sentence
from lightning_memsize.result import no_estimate
from lightning_memsize.trainer.agreement import LateAgreement, Vote, agree, gather, speaks
from lightning_memsize.trainer.changes import Changes
from lightning_memsize.trainer.follow_up import FollowUp
from lightning_memsize.trainer.outcome import Announcer, Outcome
from lightning_memsize.trainer.planner import Planned, Planner, sealed_planner
from lightning_memsize.trainer.request import Request
from lightning_memsize.trainer.resume import Resume
from lightning_memsize.trainer.setup_hook import SetupHook
from lightning_memsize.trainer.sizing import Choices, Proposal
from lightning_memsize.trainer.workloads import Workloads


class Preflight:
    """Plans at the setup hook, in the steps of `_outcome`, and hands each outcome to `deliver`.

    It runs none of the user's code. A `Planner` does that in a sealed process, and this agrees on the result with the
    other ranks. A failure of its own never raises. It gives a partial estimate and one warning.
    """

    def __init__(self, request: Request, deliver: Callable[[Outcome], None]) -> None:
        self._workloads: Workloads | None = None
        self.for_worst_case = request.options.example_batch is not None
        self.used_bytes = 0
        """What was on the GPU before the run and serves it, such as a dataset or a teacher."""
        self._request, self._on_outcome = request, deliver
        self._announcer = Announcer(request)
        self.changes = Changes(request, self._announcer)
        self._follow_up = FollowUp(request, self._announcer, self.changes)
        self._resume: Resume | None = None
        self._hook = SetupHook(request.trainer, self._plan, self.changes.after_setup)

    @property
    def target(self) -> Target | None:
        return self._workloads.target if self._workloads else None

    def _deliver(self, outcome: Outcome) -> None:
        self.for_worst_case |= outcome.is_for_later
        self._on_outcome(outcome)

    def _plan(self) -> None:
        with self._request.planning(), ExitStack() as children:
            outcome = self._outcome(children)
        self._deliver(outcome)

    def _outcome(self, children: ExitStack) -> Outcome:
        planner, planned, proposal = self._propose(children)
        result = planned.result
        votes: list[Vote] = []
        remarks: list[str] = []
        try:
            votes = self._exchange(planned, proposal)
            choices, proposal = self._agree(planned.start, votes, proposal)
            counts = {role: max(vote.loaders.get(role, 0) for vote in votes) for role in choices}
            remarks = self.changes.apply(choices, partial(_additivity_from, planner), counts)
            remarks += self._continue_checkpoint()
            result = self._assess(planner, planned) if planner else result
        except Exception as error:
            self._follow_up.awaits_first_batch = False
            result = self._after(error)
        is_scaled = self.changes.are_made and not proposal.obstacle
        final = not self._follow_up.awaits_first_batch
        outcome = self._announcer.outcome(result, proposal, () if is_scaled else votes, final=final)
        outcome.warnings += remarks if self._request.trainer.is_global_zero else []
        return outcome

    def _propose(self, children: ExitStack) -> tuple[Sealed[Planner] | None, Planned, Proposal]:
        """This rank alone: estimate the run as it was requested and, if asked to, choose its sizes."""
        options = self._request.options
        try:
            planner, planned = self._start_planner(children)
            if not options.resizes:
                return planner, planned, Proposal(planned.start)
            return planner, planned, planner.call(Planner.propose, grow=options.action == "maximize")
        except Exception as error:
            return None, Planned(self._after(error), {}, {}), Proposal()

    def _start_planner(self, children: ExitStack) -> tuple[Sealed[Planner], Planned]:
        """If reading the data costs the first process, a second does without it until the first real batch."""
        trainer = self._request.trainer
        workloads = self._workloads = self._look_at_device()
        resume = self._resume if self._request.options.resizes else None
        planner = children.enter_context(sealed_planner(trainer, workloads.as_requested, resume))
        try:
            return planner, planner.call(Planner.at)
        except ChildFailed as error:
            failure = error.failure
        cause = Failure("unreadable", failure.detail) if failure.kind == "crashed" else failure
        planner = children.enter_context(sealed_planner(trainer, partial(workloads.without_data, cause)))
        return planner, planner.call(Planner.at)

    def _look_at_device(self) -> Workloads:
        trainer = self._request.trainer
        options = self._request.options
        device = trainer.strategy.root_device if options.device is None else options.device
        target = resolve_target(device, bytes_on_host(trainer.lightning_module), trainer.num_devices)
        if target.card is not None and target.card.capability < (8, 0) and may_have_asked_for_fp16(trainer):
            self._announcer.notes.append(messages.fp16_assumed(target.name))
            return Workloads(self._request, self.changes, target, "16-mixed")
        return Workloads(self._request, self.changes, target)

    def _exchange(self, planned: Planned, proposal: Proposal) -> list[Vote]:
        """Tell the other ranks, and hear from them."""
        trainer = self._request.trainer
        estimate = planned.result.estimate
        vote = Vote(
            estimate.required_bytes,
            estimate.budget_bytes,
            short=estimate.fits is False,
            failed=planned.result.failed,
            hopeless=proposal.smallest is not None,
            blocked=proposal.obstacle is not None,
            choices=proposal.choices,
            loaders=planned.loader_counts,
        )
        votes = gather(trainer, vote, (self._request.stage, VALIDATION))
        self._announcer.speaks = speaks(votes, trainer.global_rank)
        if self._request.options.resizes:
            self._follow_up.agreement = LateAgreement(trainer, votes, self._request.stage)
        return votes

    def _agree(self, start: Choices, votes: list[Vote], own: Proposal) -> tuple[Choices, Proposal]:
        """The sizes to run with, and the proposal as it now stands."""
        if not self._request.options.resizes or any(vote.hopeless for vote in votes):
            return start, own
        agreed = agree(votes, own)
        return start if agreed.obstacle else agreed.choices, agreed

    def _assess(self, planner: Sealed[Planner], planned: Planned) -> ExplainedEstimate:
        """The estimate of the run as it will go. What has to wait for its batches goes to the follow-up."""
        assert self._workloads is not None
        if self.changes.choices != planned.start:
            planned = planner.call(Planner.at, self.changes.choices)
        self._follow_up.start_from(planned, self._workloads)
        self.for_worst_case |= planned.varies and not planned.result.failed
        pieces = (piece for segment in self._workloads.target.segments for piece in segment.pieces)
        self.used_bytes = sum(piece.size_bytes for piece in pieces if piece.address in planned.result.used_addresses)
        return planner.call(Planner.assess, self.changes.choices, self._announcer.advice).result

    def _after(self, error: Exception) -> ExplainedEstimate:
        """What is left after a failure of ours: the static terms or, if even they fail, only the cause."""
        if is_interruption(error):
            raise error
        trainer = self._request.trainer
        cause = error.failure if isinstance(error, ChildFailed) else Failure("internal", describe(error))
        if self._workloads is not None:
            with suppress(Exception), sealed_planner(trainer, partial(self._workloads.without_data, cause)) as planner:
                return planner.call(Planner.at).result
        return ExplainedEstimate(no_estimate(str(trainer.strategy.root_device), sentence(cause)), cause)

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
            self._deliver(Outcome(warnings=self.changes.apply(choices)))

    def close(self) -> None:
        self._hook.remove()
        self.changes.close()


def _additivity_from(planner: Sealed[Planner] | None) -> Additivity:
    """A rank whose planner has failed must still take the size that the ranks have agreed on."""
    if planner is None:
        return Additivity()
    try:
        return planner.call(Planner.additivity)
    except ChildFailed:
        return Additivity(doubts=(Doubt("unchecked"),))
