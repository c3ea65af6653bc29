"""Planning one run of a Trainer, and putting the plan into effect."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_memsize._compat.lightning_run import may_have_asked_for_fp16
from lightning_memsize.inputs.batches import on_host
from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.isolation.child import ChildFailed, is_interruption
from lightning_memsize.isolation.sealed import Sealed
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.micro_batches.loop import Observer
from lightning_memsize.plan.estimator import ExplainedEstimate
from lightning_memsize.plan.resident import bytes_on_host
from lightning_memsize.plan.trainer.agreement import Vote, agree, gather, speaks
from lightning_memsize.plan.trainer.batches import LiveBatches
from lightning_memsize.plan.trainer.outcome import Announcer, Circumstances, Outcome
from lightning_memsize.plan.trainer.planner import Draft, Plan, Planner, sealed_planner
from lightning_memsize.plan.trainer.proposal import Proposal
from lightning_memsize.plan.trainer.request import PlanRequest
from lightning_memsize.plan.trainer.resume import Resume
from lightning_memsize.plan.trainer.scaling import Scaling
from lightning_memsize.plan.trainer.setup_hook import SetupHook
from lightning_memsize.plan.trainer.sizing import Choices
from lightning_memsize.plan.trainer.workloads import Workloads
from lightning_memsize.plan.workload import VALIDATION, Workload
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.notes import Failure, describe
from lightning_memsize.records.step_plan import RehearsedPeak
from lightning_memsize.records.target import Target
from lightning_memsize.report import messages
from lightning_memsize.report.sentences import sentence
from lightning_memsize.result import no_estimate


class Preflight:
    """Holds the state of one run's planning, and hands each outcome to `deliver`.

    `_plan` goes from batches to a plan. It is called at the setup hook, where the batches come from the loaders, and
    again at the first batch of a loop that could not be planned then. It runs none of the user's code: a `Planner` does
    that in a sealed process. A failure of its own never raises. It gives a partial estimate and one warning.
    """

    def __init__(self, request: PlanRequest, observer: Observer, deliver: Callable[[Outcome], None]) -> None:
        self.choices: Choices = {}
        self.for_worst_case = request.options.example_batch is not None
        self.used_bytes = 0
        """What was on the GPU before the run and serves it, such as a dataset or a teacher."""
        self._request, self._on_outcome = request, deliver
        self._is_for_later = False
        self._announcer = Announcer(request)
        self._batches = LiveBatches(request, observer, deliver)
        self._setting = Circumstances(accumulation=request.trainer.accumulate_grad_batches)
        self._workloads: Workloads | None = None
        self._scaling: Scaling | None = None
        self._resume: Resume | None = None
        self._awaited: frozenset[str] = frozenset()
        self._arrived: dict[str, Any] = {}
        """By role, the host's copy of its first batch, while the other role is still awaited."""
        self._hook = SetupHook(request.trainer, self._plan_before_the_run, self._after_setup)

    @property
    def target(self) -> Target | None:
        return self._workloads.target if self._workloads else None

    def _deliver(self, outcome: Outcome) -> None:
        self._is_for_later |= outcome.is_for_later
        self.for_worst_case |= outcome.is_for_later
        self._on_outcome(outcome)

    def _plan_before_the_run(self) -> None:
        self._batches.install()
        plan, proposal, votes = self._plan({})
        self._awaited = plan.awaited
        outcome = self._adopt(plan, proposal, votes)
        self._deliver(replace(outcome, warnings=[*outcome.warnings, *self._continue_checkpoint()]))

    def _plan_at_first_batch(self, role: str, batch: Any) -> None:
        stage = self._request.stage
        self._awaited -= {role}
        arrived = {**self._arrived, role: batch}
        if self._request.options.example_batch is not None:
            arrived.pop(stage, None)
        elif role == stage:
            self._setting = replace(self._setting, notes=(*self._setting.notes, messages.ONE_BATCH))
        self._arrived = on_host(arrived) if self._awaited else {}
        if stage in self._awaited:
            self._plan_sanity_check(batch)
            return
        plan, proposal, _ = self._plan(arrived, is_late=True)
        if role == stage:
            self._awaited &= frozenset() if plan.result.failed else plan.awaited
            self._deliver(self._adopt(plan, proposal))
        elif not plan.result.failed:
            outcome = replace(self._adopt(plan, proposal), report=False)
            if outcome.error and not self._request.trainer.sanity_checking:
                # Training is under way, and stopping it would lose more than a warning does.
                outcome = replace(outcome, warnings=[outcome.error], error=None)
            self._deliver(outcome)

    def _plan_sanity_check(self, batch: Any) -> None:
        """It comes before the first training batch. Its plan lasts until then, and is not announced."""
        if self._request.options.scales:
            plan, _, _ = self._plan({self._request.stage: None, VALIDATION: batch}, is_late=True)
            if "validate" in plan.steps:
                self._batches.follow({VALIDATION: plan.steps["validate"]}, None, self._rehearse)

    def _plan(self, arrived: Mapping[str, Any], *, is_late: bool = False) -> tuple[Plan, Proposal, list[Vote]]:
        """Plan the run on these real batches, and on the loaders of the other roles.

        Only before the run can loaders be resized, and only then do the ranks exchange what they have found.
        """
        with self._request.planning(), ExitStack() as children:
            planner, draft = self._draft(children, arrived, is_late=is_late)
            proposal, votes, loaders = draft.proposal, [], draft.start
            try:
                if not is_late:
                    votes = self._exchange(draft)
                    proposal, loaders = self._resize_loaders(draft, votes)
                if planner is None:
                    return Plan(draft.result, loaders), proposal, votes
                plan = planner.call(Planner.plan, loaders, self._announcer.advice(self._setting))
                awaited = frozenset() if is_out_of_time() else plan.awaited
                return plan._replace(choices={**loaders, **plan.choices}, awaited=awaited), proposal, votes
            except Exception as error:
                return Plan(self._after(error), loaders), proposal, votes

    def _draft(
        self, children: ExitStack, arrived: Mapping[str, Any], *, is_late: bool
    ) -> tuple[Sealed[Planner] | None, Draft]:
        try:
            planner = self._start_planner(children, arrived, is_late=is_late)
            return planner, planner.call(Planner.draft, may_grow=not is_late)
        except Exception as error:
            return None, Draft(self._after(error))

    def _start_planner(self, children: ExitStack, arrived: Mapping[str, Any], *, is_late: bool) -> Sealed[Planner]:
        """If reading the data costs the first process, a second does without it until the first real batch."""
        workloads = self._workloads = self._workloads if is_late and self._workloads else self._look_at_device()
        resume = self._resume if self._request.options.scales else None
        resized = {role: each.delivered for role, each in self.choices.items() if each.resizes and role not in arrived}
        planner = self._sealed(children, partial(workloads.with_batches, arrived), resume, resized)
        try:
            planner.call(Planner.read)
        except ChildFailed as error:
            cause = Failure("unreadable", error.failure.detail) if error.failure.kind == "crashed" else error.failure
            return self._sealed(children, partial(workloads.without_data, cause))
        return planner

    def _sealed(self, children: ExitStack, read: Callable[[], Workload], *args: Any) -> Sealed[Planner]:
        planner = children.enter_context(sealed_planner(self._request, read, *args))
        if self._setting.run_has_started:
            # Lightning's handler only sets this flag, and a job that is pre-empted has little time to save.
            planner.abandon_when(lambda: self._request.trainer.received_sigterm)
        return planner

    def _look_at_device(self) -> Workloads:
        trainer, options = self._request.trainer, self._request.options
        device = trainer.strategy.root_device if options.device is None else options.device
        target = resolve_target(device, bytes_on_host(trainer.lightning_module), trainer.num_devices)
        if target.gpu is not None and target.gpu.capability < (8, 0) and may_have_asked_for_fp16(trainer):
            self._setting = replace(self._setting, notes=(messages.fp16_assumed(target.name),))
            return Workloads(self._request, target, "16-mixed")
        return Workloads(self._request, target)

    def _exchange(self, draft: Draft) -> list[Vote]:
        """Tell the other ranks, and hear from them."""
        trainer, estimate, proposal = self._request.trainer, draft.result.estimate, draft.proposal
        vote = Vote(
            estimate.required_bytes,
            estimate.budget_bytes,
            short=estimate.fits is False,
            failed=draft.result.failed,
            hopeless=proposal.smallest is not None,
            blocked=proposal.obstacle is not None,
            choices={role: choice.delivered for role, choice in proposal.choices.items()},
            loaders=draft.loader_counts,
        )
        votes = gather(trainer, vote)
        self._setting = replace(self._setting, speaks=speaks(votes, trainer.global_rank))
        return votes

    def _resize_loaders(self, draft: Draft, votes: list[Vote]) -> tuple[Proposal, Choices]:
        """Return the proposal as it stands after the vote, and the loaders' sizes, which are now in effect."""
        if not self._request.options.scales or any(vote.hopeless for vote in votes):
            return draft.proposal, draft.start
        proposal = agree(votes, draft.proposal)
        loaders = draft.start if proposal.obstacle else proposal.choices
        if any(choice.resizes for choice in loaders.values()):
            trainer = self._request.trainer
            self._scaling = Scaling(trainer, trainer.lightning_module, self._request.stage, loaders)
            self._scaling.install({role: max(vote.loaders.get(role, 0) for vote in votes) for role in loaders})
            self._workloads = self._workloads and replace(self._workloads, scaling=self._scaling)
        return proposal, loaders

    def _adopt(self, plan: Plan, proposal: Proposal, votes: list[Vote] | None = None) -> Outcome:
        """Have the run follow this plan, and return what to say of it."""
        resized = {role: choice for role, choice in self.choices.items() if choice.resizes}
        self.choices = {**self.choices, **plan.choices}
        self.choices |= {role: each.cut_into(self.choices[role].micro_batches) for role, each in resized.items()}
        self._batches.follow(plan.steps, plan.result.estimate, self._rehearse)
        self.for_worst_case |= plan.varies
        if self.target is not None:
            pieces = (piece for segment in self.target.segments for piece in segment.pieces)
            self.used_bytes = sum(each.size_bytes for each in pieces if each.address in plan.result.used_addresses)
        is_final = self._request.stage not in self._awaited
        plan = plan._replace(choices=self.choices)
        return self._announcer.outcome(plan, proposal, votes or [], self._setting, is_final=is_final)

    def _rehearse(self, role: str, batch: Any) -> RehearsedPeak | None:
        """Each is in a new sealed process. One that lived on would keep the memory that the run has since freed."""
        trainer = self._request.trainer
        if self._workloads is None or not parallelism_of(trainer.strategy, trainer.world_size).keeps_weights_whole:
            return None
        with self._request.planning(), ExitStack() as children, suppress(ChildFailed):
            return self._sealed(children, partial(self._workloads.for_one_batch, role, batch)).call(Planner.peak)
        return None

    def _after(self, error: Exception) -> ExplainedEstimate:
        """What is left after a failure of ours: the static terms or, if even they fail, only the cause."""
        if is_interruption(error):
            raise error
        cause = error.failure if isinstance(error, ChildFailed) else Failure("internal", describe(error))
        if self._workloads is not None:
            with suppress(Exception), ExitStack() as children:
                return self._sealed(children, partial(self._workloads.without_data, cause)).call(Planner.static_terms)
        device = self._request.trainer.strategy.root_device
        return ExplainedEstimate(no_estimate(str(device), sentence(cause)), cause)

    def _after_setup(self) -> None:
        if self._scaling is not None:
            self._scaling.after_setup()

    def _continue_checkpoint(self) -> list[str]:
        resume, self._resume, choice = self._resume, None, self.choices.get("fit")
        caveat = resume and choice and resume.continue_with(choice.delivered)
        return [caveat] if caveat else []

    def checkpoint_loaded(self, checkpoint: dict[str, Any], saved: BatchChoice | None) -> None:
        self._resume = Resume(self._request.trainer, checkpoint, saved)
        # FSDP and DeepSpeed load the checkpoint only after the size has been chosen.
        if not self._hook.pending:
            self._deliver(Outcome(warnings=self._continue_checkpoint()))

    def checkpoint_dumped(self, checkpoint: dict[str, Any]) -> None:
        if self._scaling is not None:
            self._scaling.as_requested(checkpoint)

    def before_batch(self, role: str, batch: Any, index: int) -> None:
        if not self._setting.run_has_started:
            self._setting = replace(self._setting, run_has_started=True)
        if role in self._awaited:
            self._plan_at_first_batch(role, batch)
        self._batches.before_batch(role, batch)
        if role == "fit" and self._scaling is not None:
            self._batches.weigh_loss(partial(self._scaling.start_batch, index))

    def after_batch(self, role: str, peak_bytes: int | None, *, is_steady: bool) -> None:
        """Low peaks prove nothing if the plan is for a later stage of the run."""
        self._batches.after_batch(role, peak_bytes, is_steady=is_steady and not self._is_for_later)

    def end_epoch(self, role: str) -> None:
        self._batches.end_epoch(role)

    def explain(self, error: BaseException) -> None:
        self._batches.explain(error)

    def close(self) -> None:
        self._hook.remove()
        self._batches.close()
        if self._scaling is not None:
            self._scaling.finish()
