"""This module plans one run of a Trainer, and puts the plan into effect."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lightning_memsize._compat.lightning_run import may_have_asked_for_fp16
from lightning_memsize.inputs.batches import on_host
from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.inputs.host_memory import ranks_on_this_machine
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.isolation.child import ChildFailed, is_interruption
from lightning_memsize.isolation.sealed import Sealed
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.micro_batches.loop import Observer
from lightning_memsize.plan.estimator import ExplainedEstimate
from lightning_memsize.plan.resident import bytes_on_host
from lightning_memsize.plan.trainer.agreement import (
    Vote,
    agree,
    agreed_savings,
    gather_votes,
    is_reporting_rank,
    vote_for,
)
from lightning_memsize.plan.trainer.batches import LiveBatches
from lightning_memsize.plan.trainer.outcome import Announcer, Circumstances, Outcome
from lightning_memsize.plan.trainer.planner import Planner, sealed_planner
from lightning_memsize.plan.trainer.planner_results import Choices, Draft, Plan, Proposal
from lightning_memsize.plan.trainer.request import PlanRequest
from lightning_memsize.plan.trainer.resume import Resume
from lightning_memsize.plan.trainer.scaling import Scaling
from lightning_memsize.plan.trainer.setup_hook import SetupHook
from lightning_memsize.plan.trainer.workloads import WorkloadReader
from lightning_memsize.plan.workload import VALIDATION
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.notes import Failure, describe
from lightning_memsize.records.savings import Savings, SavingsPlan
from lightning_memsize.records.step_plan import RehearsedPeak
from lightning_memsize.records.target import Target
from lightning_memsize.report import messages
from lightning_memsize.report.sentences import sentence
from lightning_memsize.result import no_estimate

# The first compute capability with native bfloat16.
_BFLOAT16_CAPABILITY = (8, 0)


class _Decision(NamedTuple):
    """A plan, and what it was made from."""

    plan: Plan
    proposal: Proposal
    votes: list[Vote]
    """The votes of all ranks. There are none for a plan that is made during the run."""


class Preflight:
    """The planning of one call of fit, validate, test or predict, from the callback's `setup` to the end of the run.

    The work is divided between two processes. A Preflight lives in the user's process. There it looks at the device,
    exchanges votes with the other ranks, changes the Trainer, and decides what the user is told. But it runs none of
    the user's hooks, datasets or steps in order to plan. A `Planner` does that in a sealed process, which is started
    for one plan, returns only plain data, and then ends with everything that the user's code has changed in it.

    The first plan is made when the `SetupHook` fires, after the user's setup and before the weights move:

        in the user's process                   in the sealed process
        1. look at the device
                                                2. `Planner.read`: build the loaders, and scan the data
                                                3. `Planner.draft`: rehearse the run, and propose sizes
        4. gather the votes of all ranks
        5. install `Scaling`, if they agree
           to resize loaders
                                                6. `Planner.plan`: rehearse at the agreed sizes, and find advice
        7. hand the step plans to `LiveBatches`
        8. `deliver` an `Outcome`

    The callback, which supplies `deliver`, then reads the public attributes, and prints, warns or raises.

    A role that cannot be planned then, as when its data is a stream, is *awaited*. When its first batch arrives, the
    run is planned again on that batch, with steps 2, 3 and 6 to 8. It is too late by then to resize a loader, and the
    ranks do not vote. `LiveBatches` may also have a single unusual batch rehearsed, in a new sealed process.

    An error in steps 1 to 6 does not end the run. It gives a partial estimate and one warning.
    """

    def __init__(self, request: PlanRequest, observer: Observer, deliver: Callable[[Outcome], None]) -> None:
        """Install the setup hook. `observer` is told of micro-batches, and `deliver` is called with each outcome."""
        self.choices: Choices = {}
        """The sizes that the run has, by its latest plan."""
        self.for_worst_case = request.options.example_batch is not None
        """Whether the measured peaks may well be lower than the estimate, with nothing wrong."""
        self.used_bytes = 0
        """The size of the tensors that were on the GPU before the run and serve it, such as a dataset or a teacher."""

        self._request = request
        self._deliver_to_callback = deliver
        self._announcer = Announcer(request)
        self._live_batches = LiveBatches(request, observer, deliver)
        self._circumstances = Circumstances(requested_accumulation=request.trainer.accumulate_grad_batches)
        self._may_peak_later = False
        """Whether any outcome has said that the first steps may need less than the rest of the run."""

        self._reader: WorkloadReader | None = None
        """The source of workloads, once the device has been looked at."""
        self._scaling: Scaling | None = None
        """The changes to the Trainer, if any loader is resized."""
        self._resume: Resume | None = None
        """The checkpoint that has been loaded, until its counters have been converted to the chosen size."""
        self._planned_savings: SavingsPlan | None = None
        """The savings of the plan for the main loop, once there is one. A later plan adds only validation."""
        self._awaited_roles: frozenset[str] = frozenset()
        self._first_batches: dict[str, Any] = {}
        """A copy on the host of one role's first batch, which is kept while the other role is still awaited."""
        self._setup_hook = SetupHook(request.trainer, self._plan_before_run, self._after_strategy_setup)

    @property
    def target(self) -> Target | None:
        """The device that the run is planned for, or None if it has not been looked at or that has failed."""
        if self._reader is None:
            return None
        return self._reader.target

    @property
    def savings(self) -> Savings:
        """The savings that the run has now."""
        return self._live_batches.savings.current

    # What the callback calls from Lightning's hooks.

    def checkpoint_loaded(self, checkpoint: dict[str, Any], choice: BatchChoice | None, savings: Savings) -> None:
        """Take note that a fit resumes from this checkpoint, where the callback had stored this choice and savings."""
        self._resume = Resume(self._request.trainer, checkpoint, choice, savings)
        # FSDP and DeepSpeed load the checkpoint only after the size has been chosen.
        if not self._setup_hook.pending:
            self._deliver(Outcome(warnings=self._convert_checkpoint()))

    def checkpoint_dumped(self, checkpoint: dict[str, Any]) -> None:
        """Keep a loader's new size out of the hyperparameters of a checkpoint that is about to be saved."""
        if self._scaling is not None:
            self._scaling.write_requested_size(checkpoint)

    def before_batch(self, role: str, batch: Any, batch_idx: int) -> None:
        """Prepare for a batch, and first plan its role if that is awaited. This runs in every step."""
        if not self._circumstances.run_has_started:
            self._circumstances = replace(self._circumstances, run_has_started=True)
        if self._scaling is not None and self._scaling.abandoned_roles:
            self._forget_abandoned_sizes(self._scaling.abandoned_roles)
        if role in self._awaited_roles:
            self._plan_at_first_batch(role, batch)
        live_batches = self._live_batches
        live_batches.before_batch(role, batch)
        if role == "fit" and self._scaling is not None:
            weight = self._scaling.start_batch(batch_idx, is_loss_a_sum=live_batches.is_training_loss_a_sum())
            live_batches.set_loss_weight(weight)

    def after_batch(self, role: str, peak_bytes: int | None, *, is_steady: bool) -> None:
        """Learn from a batch's measured peak. `is_steady` says that the run holds all that it keeps between steps."""
        # Low peaks prove nothing if the plan is for a later part of the run.
        self._live_batches.after_batch(role, peak_bytes, is_steady=is_steady and not self._may_peak_later)

    def end_epoch(self, role: str) -> None:
        """Take note that a role's epoch has ended."""
        self._live_batches.end_epoch(role)

    def oversized_batch_bytes(self) -> float | None:
        """Return what the run needs for the running batch, if that is larger than planned and will not fit."""
        return self._live_batches.oversized_batch_bytes()

    def explain(self, error: BaseException) -> None:
        """Add a note to an error that ends the run, if micro-batches might have been expected to prevent it."""
        self._live_batches.explain(error)

    def close(self) -> None:
        """Undo every patch, however far the run has come."""
        self._setup_hook.remove()
        self._live_batches.close()
        if self._scaling is not None:
            self._scaling.finish()

    # Planning before the run.

    def _plan_before_run(self) -> None:
        self._live_batches.install()
        decision = self._decide(first_batches={}, is_before_run=True)
        self._awaited_roles = decision.plan.awaited_roles
        outcome = self._adopt(decision)
        outcome.warnings.extend(self._convert_checkpoint())
        self._deliver(outcome)

    def _after_strategy_setup(self) -> None:
        if self._scaling is not None:
            self._scaling.after_setup()

    def _convert_checkpoint(self) -> list[str]:
        """Convert the counters of a loaded checkpoint to the chosen size, once, and return any warning about that."""
        resume = self._resume
        self._resume = None
        if resume is None or "fit" not in self.choices:
            return []
        warning = resume.continue_with(self.choices["fit"].delivered)
        if warning is None:
            return []
        return [warning]

    # Planning at the first batch of an awaited role.

    def _plan_at_first_batch(self, role: str, batch: Any) -> None:
        stage = self._request.stage
        self._awaited_roles -= {role}
        first_batches = {**self._first_batches, role: batch}
        if self._request.options.example_batch is not None:
            # The user's example stands for the main loop's batches, even when a real one is at hand.
            first_batches.pop(stage, None)
        elif role == stage:
            self._add_note(messages.ONE_BATCH)
        if self._awaited_roles:
            self._first_batches = on_host(first_batches)
        else:
            self._first_batches = {}

        if role == stage:
            self._plan_main_loop_late(first_batches)
        elif stage in self._awaited_roles:
            self._plan_sanity_check(batch)
        else:
            self._plan_validation_late(first_batches)

    def _plan_main_loop_late(self, first_batches: Mapping[str, Any]) -> None:
        """Plan the run at its main loop's first batch. If that fails, validation is not worth another try."""
        decision = self._decide(first_batches, is_before_run=False)
        if decision.plan.result.failed:
            self._awaited_roles = frozenset()
        else:
            self._awaited_roles &= decision.plan.awaited_roles
        self._deliver(self._adopt(decision))

    def _plan_validation_late(self, first_batches: Mapping[str, Any]) -> None:
        """Add validation to a fit whose training has been planned. If that fails, the earlier plan stands."""
        decision = self._decide(first_batches, is_before_run=False)
        if decision.plan.result.failed:
            return
        outcome = replace(self._adopt(decision), prints_report=False)
        if outcome.error is not None and not self._request.trainer.sanity_checking:
            # Training is under way, and ending it would lose more than a warning does.
            outcome = replace(outcome, warnings=[outcome.error], error=None)
        self._deliver(outcome)

    def _plan_sanity_check(self, batch: Any) -> None:
        """Plan validation alone, so that its batches can be cut although training is still awaited.

        This plan lasts until the first training batch, and is not announced.
        """
        if not self._request.options.scales:
            return
        plan = self._decide({self._request.stage: None, VALIDATION: batch}, is_before_run=False).plan
        if "validate" in plan.steps:
            self._live_batches.follow({VALIDATION: plan.steps["validate"]}, None, self._rehearse_batch)

    # Making one plan: steps 1 to 6.

    def _decide(self, first_batches: Mapping[str, Any], *, is_before_run: bool) -> _Decision:
        """Plan the run on these real batches, and on the loaders of the other roles.

        Only before the run do the ranks vote, and only then can loaders be resized. A rank whose planner has failed
        still votes, since the others wait for it, and still resizes its loaders as they do.
        """
        with self._request.planning(), ExitStack() as processes:
            planner, draft = self._draft(processes, first_batches, may_grow=is_before_run)
            votes: list[Vote] = []
            proposal = draft.proposal
            loader_sizes = draft.loader_sizes
            savings = proposal.savings
            try:
                if is_before_run:
                    votes = self._vote(draft)
                    savings = agreed_savings(votes)
                    proposal, loader_sizes = self._settle_loader_sizes(draft, votes)
                if planner is None:
                    plan = Plan(draft.result, loader_sizes, savings=savings)
                else:
                    plan = self._plan_at(planner, loader_sizes, savings, is_before_run=is_before_run)
            except Exception as error:
                plan = Plan(self._estimate_after(error), loader_sizes, savings=savings)
            return _Decision(plan, proposal, votes)

    def _draft(
        self, processes: ExitStack, first_batches: Mapping[str, Any], *, may_grow: bool
    ) -> tuple[Sealed[Planner] | None, Draft]:
        """Return a running planner and its draft. After an error there is no planner, and the draft is partial."""
        try:
            if self._reader is None:
                self._reader = self._look_at_device()
            planner = self._start_and_read(processes, self._reader, first_batches)
            return planner, planner.call(Planner.draft, may_grow=may_grow)
        except Exception as error:
            return None, Draft(self._estimate_after(error))

    def _look_at_device(self) -> WorkloadReader:
        """Return a reader for the device as it is now, before the run has put anything on it."""
        trainer = self._request.trainer
        device = self._request.options.device
        if device is None:
            device = trainer.strategy.root_device
        local_ranks = ranks_on_this_machine(trainer.num_devices, trainer.world_size)
        target = resolve_target(device, bytes_on_host(trainer.lightning_module), local_ranks)

        lacks_bfloat16 = target.gpu is not None and target.gpu.capability < _BFLOAT16_CAPABILITY
        if lacks_bfloat16 and may_have_asked_for_fp16(trainer):
            self._add_note(messages.fp16_assumed(target.name))
            return WorkloadReader(self._request, target, precision="16-mixed")
        return WorkloadReader(self._request, target)

    def _start_and_read(
        self, processes: ExitStack, reader: WorkloadReader, first_batches: Mapping[str, Any]
    ) -> Sealed[Planner]:
        """Start a planner and have it read the data. If that costs it its process, start another that has no data."""
        request = self._request
        resume = self._resume if request.options.scales else None
        resized_loaders = {}
        for role, choice in self.choices.items():
            # A real batch has the new size already.
            if choice.resizes and role not in first_batches:
                resized_loaders[role] = choice.delivered

        read_workload = partial(reader.whole_run, first_batches)
        planner = self._start(
            processes, Planner(request, read_workload, resume, resized_loaders, self._planned_savings)
        )
        try:
            planner.call(Planner.read)
        except ChildFailed as error:
            cause = error.failure
            if cause.kind == "crashed":
                cause = Failure("unreadable", cause.detail)
            return self._start(processes, Planner(request, partial(reader.without_data, cause)))
        return planner

    def _start(self, processes: ExitStack, planner: Planner) -> Sealed[Planner]:
        """Move a planner into a new sealed process, which ends when `processes` is closed."""
        sealed = processes.enter_context(sealed_planner(planner))
        if self._circumstances.run_has_started:
            # Lightning's handler only sets this flag, and a job that is pre-empted has little time to save.
            sealed.abandon_when(lambda: self._request.trainer.received_sigterm)
        return sealed

    def _vote(self, draft: Draft) -> list[Vote]:
        """Return the votes of all ranks, and note whether this rank is to report for others."""
        trainer = self._request.trainer
        votes = gather_votes(trainer, vote_for(draft))
        reports = is_reporting_rank(votes, trainer.global_rank)
        self._circumstances = replace(self._circumstances, is_reporting_rank=reports)
        return votes

    def _settle_loader_sizes(self, draft: Draft, votes: list[Vote]) -> tuple[Proposal, Choices]:
        """Put the outcome of the vote into effect. Return the proposal as it now stands, and the loaders' sizes."""
        if not self._request.options.scales or any(vote.is_hopeless for vote in votes):
            return draft.proposal, draft.loader_sizes
        proposal = agree(votes, draft.proposal)
        if proposal.obstacle is None:
            loader_sizes = proposal.choices
        else:
            # These may still differ from the requested sizes, if they come from a checkpoint.
            loader_sizes = draft.loader_sizes
        if any(choice.resizes for choice in loader_sizes.values()):
            self._install_scaling(loader_sizes, votes)
        return proposal, loader_sizes

    def _install_scaling(self, loader_sizes: Choices, votes: list[Vote]) -> None:
        self._scaling = Scaling(self._request.trainer, self._request.stage, loader_sizes)
        # A rank that could not read its loaders learns their number from the others.
        loader_counts = {}
        for role in loader_sizes:
            loader_counts[role] = max(vote.loader_counts.get(role, 0) for vote in votes)
        self._scaling.install(loader_counts)
        if self._reader is not None:
            self._reader = replace(self._reader, scaling=self._scaling)

    def _plan_at(
        self, planner: Sealed[Planner], loader_sizes: Choices, savings: SavingsPlan, *, is_before_run: bool
    ) -> Plan:
        """Return the planner's plan at these sizes. With no time left for planning, no role is awaited."""
        advice = self._announcer.advice_wanted(self._circumstances)
        # Whether a plan that is made during the run gets printed is known only once it is complete.
        may_print = self._request.prints_report and is_before_run
        plan = planner.call(Planner.plan, loader_sizes, savings, advice, may_print=may_print)
        if is_out_of_time():
            plan = replace(plan, awaited_roles=frozenset())
        # The other ranks may have resized a role of which this rank's planner knows no size.
        return replace(plan, choices={**loader_sizes, **plan.choices})

    def _estimate_after(self, error: Exception) -> ExplainedEstimate:
        """Return what is left after an error in planning: the static terms or, if even they fail, only the cause.

        An error that a signal handler of the user's has raised is not ours, and is raised again.
        """
        if is_interruption(error):
            raise error
        if isinstance(error, ChildFailed):
            cause = error.failure
        else:
            cause = Failure("internal", describe(error))

        if self._reader is not None:
            with suppress(Exception), ExitStack() as processes:
                planner = Planner(self._request, partial(self._reader.without_data, cause))
                return self._start(processes, planner).call(Planner.estimate)
        device = self._request.trainer.strategy.root_device
        return ExplainedEstimate(no_estimate(str(device), sentence(cause)), cause)

    # Following a plan: steps 7 and 8.

    def _adopt(self, decision: _Decision) -> Outcome:
        """Have the run follow a plan, and return what to say about it."""
        plan = decision.plan
        self.choices = _updated_choices(self.choices, plan.choices)
        self._live_batches.follow(plan.steps, plan.result.estimate, self._rehearse_batch)
        has_savings = bool(plan.savings.savings or plan.savings.reserves)
        if has_savings and self._planned_savings is None:
            self._planned_savings = plan.savings
            self._live_batches.savings.follow(plan.savings)
        if plan.shapes_vary:
            self.for_worst_case = True
        if self.target is not None:
            self.used_bytes = _size_of_blocks(self.target, plan.result.used_addresses)

        plan = replace(plan, choices=self.choices)
        is_final = self._request.stage not in self._awaited_roles
        return self._announcer.outcome(plan, decision.proposal, decision.votes, self._circumstances, is_final=is_final)

    def _deliver(self, outcome: Outcome) -> None:
        if outcome.may_peak_later:
            self._may_peak_later = True
            self.for_worst_case = True
        self._deliver_to_callback(outcome)

    def _forget_abandoned_sizes(self, roles: list[str]) -> None:
        """Put these roles back to their requested sizes, so that logs and checkpoints have the sizes in effect."""
        while roles:
            role = roles.pop()
            requested = self.choices[role].requested
            self.choices = {**self.choices, role: BatchChoice(requested, requested)}
        self._deliver(Outcome())

    def _add_note(self, note: str) -> None:
        """Add a note to every estimate from now on."""
        self._circumstances = replace(self._circumstances, notes=(*self._circumstances.notes, note))

    def _rehearse_batch(self, role: str, batch: Any) -> RehearsedPeak | None:
        """Return what a role's step takes on a real batch, or None if it cannot be rehearsed.

        Each call starts a new sealed process. One that lived on would keep the memory that the run has since freed.
        """
        trainer = self._request.trainer
        if self._reader is None:
            return None
        # Once the strategy has sharded the live module, it can no longer be rehearsed.
        if not parallelism_of(trainer.strategy, trainer.world_size).keeps_weights_whole:
            return None
        planner = Planner(
            self._request, partial(self._reader.one_batch, role, batch), savings_in_effect=self._planned_savings
        )
        with self._request.planning(), ExitStack() as processes, suppress(ChildFailed):
            return self._start(processes, planner).call(Planner.step_peak)
        return None


def _updated_choices(earlier_choices: Choices, new_choices: Choices) -> Choices:
    """Return the earlier choices, updated by those of a new plan.

    A loader that has been resized stays so, and takes only its micro-batches from the new plan. A plan that is made on
    a real batch mistakes that batch's size for the requested one.
    """
    choices = dict(earlier_choices)
    for role, choice in new_choices.items():
        earlier = earlier_choices.get(role)
        if earlier is not None and earlier.resizes:
            choices[role] = earlier.cut_into(choice.micro_batches)
        else:
            choices[role] = choice
    return choices


def _size_of_blocks(target: Target, addresses: frozenset[int]) -> int:
    """Return the total size in bytes of the blocks at these addresses in a live GPU's allocator."""
    total_bytes = 0
    for segment in target.segments:
        total_bytes += sum(block.size_bytes for block in segment.blocks if block.address in addresses)
    return total_bytes
