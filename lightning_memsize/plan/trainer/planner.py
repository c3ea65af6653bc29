"""This module has the part of a Trainer's planning that runs the user's code, and so lives in a sealed process."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

from lightning_memsize.isolation.sealed import Sealed
from lightning_memsize.micro_batches.runner import obstacle_to_cutting
from lightning_memsize.plan.estimator import Evaluation, ExplainedEstimate
from lightning_memsize.plan.search.assessment import AdviceMode, assess
from lightning_memsize.plan.search.changes import settings_of
from lightning_memsize.plan.search.step_plans import peak_of, step_plan
from lightning_memsize.plan.search.worst_batch import with_rivals_ranked, with_tails
from lightning_memsize.plan.trainer.exact_proposal import ExactSearch, cuts_exactly
from lightning_memsize.plan.trainer.later_test import with_later_test
from lightning_memsize.plan.trainer.planner_results import Choices, Draft, Plan, Proposal
from lightning_memsize.plan.trainer.proposal import cuts_for, propose, propose_single_samples
from lightning_memsize.plan.trainer.request import PlanRequest
from lightning_memsize.plan.trainer.resume import Resume
from lightning_memsize.plan.trainer.sizing import Sizer
from lightning_memsize.plan.workload import VALIDATION, Workload
from lightning_memsize.records.additivity import Additivity
from lightning_memsize.records.savings import NO_SAVINGS_PLAN, Savings, SavingsPlan
from lightning_memsize.records.step_plan import RehearsedPeak, StepPlan
from lightning_memsize.rehearsal.rehearse import preload
from lightning_memsize.report import savings as words
from lightning_memsize.report.early import EarlyReport


class Planner:
    """The object in a sealed process that reads one workload and plans it. Each public method returns plain data.

    The user's process builds a Planner, which runs nothing yet, and from then on calls it only through
    `sealed_planner`. A plan takes three calls:

    1. `read` builds the workload, which calls the user's `*_dataloader` hooks and scans the datasets.
    2. `draft` estimates the run as it is and, under an action that scales, proposes sizes that fit.
    3. `plan` estimates the run at the loader sizes that were settled, and adds the advice and a plan for each step.

    The calls are separate because the ranks must agree on the loaders' sizes between the last two, and a sealed process
    cannot reach other ranks. The process lives through all three, so its `Sizer` keeps every estimate for the next.

    For example, under "maximize" rank 0 proposes a batch of 96, and rank 1, with less free memory, one of 64. They
    agree on 64, and each calls `plan` with that size. Rank 1's proposal stands, and its estimate is there already.
    Rank 0 estimates the run at 64, and finds that it need not cut.

    A Planner may also be made for a single call: of `step_peak` to rehearse one real batch, or of `estimate` to get the
    static terms after planning has failed.
    """

    def __init__(
        self,
        request: PlanRequest,
        read_workload: Callable[[], Workload],
        resume: Resume | None = None,
        resized_loaders: Choices | None = None,
        savings_in_effect: SavingsPlan | None = None,
    ) -> None:
        """Store the arguments.

        Args:
            request: The run and the options.
            read_workload: A function that builds the workload. It is called once, in the sealed process.
            resume: The checkpoint that the run continues, if its batch size is to be taken into account.
            resized_loaders: The sizes of the loaders that this run has resized already.
            savings_in_effect: The savings that an earlier plan of this run's training has chosen, if there was one.
        """
        self._request = request
        self._read_workload = read_workload
        self._resume = resume
        self._resized_loaders = resized_loaders or {}
        self._savings_in_effect = savings_in_effect
        self._proposal = Proposal()
        """The proposal that `draft` has made."""

    @cached_property
    def _workload(self) -> Workload:
        return self._read_workload()

    @cached_property
    def _sizer(self) -> Sizer:
        workload = with_rivals_ranked(self._workload)
        # A run that scales cuts a larger batch when it comes. `draft` sees to one whose batches cannot be cut.
        if not self._request.options.scales:
            workload = with_tails(workload)
        return self._sizer_of(workload)

    def _sizer_of(self, workload: Workload) -> Sizer:
        return Sizer(self._request.trainer, workload, self._resume, self._resized_loaders)

    def read(self) -> None:
        """Read the data and do nothing else, so that a crash in reading can be told from any other."""
        _ = self._workload

    def draft(self, *, may_grow: bool) -> Draft:
        """Return the estimate of the run as it is, and this rank's proposal. Only with `may_grow` can a batch grow."""
        self._proposal = self._propose(self._sizer, may_grow=may_grow)
        if self._needs_room_for_tails():
            cautious_sizer = self._sizer_of(with_tails(self._sizer.workload, is_cautious=True))
            cautious_proposal = self._propose(cautious_sizer, may_grow=may_grow)
            # A sample that is only extrapolated is no reason to refuse the run.
            if not cautious_proposal.is_hopeless:
                self._sizer = cautious_sizer
                self._proposal = cautious_proposal
        sizer = self._sizer
        loader_counts = {role: len(loaders.each) for role, loaders in sizer.workload.loaders.items()}
        return Draft(self.estimate(), self._proposal, sizer.loader_sizes, loader_counts)

    def plan(self, loader_sizes: Choices, savings: SavingsPlan, advice: AdviceMode, *, may_print: bool) -> Plan:
        """Return the plan of the run with its loaders at these sizes, and with these savings. Call `draft` first.

        With `may_print`, a verdict that is followed by advice is printed at once.
        """
        self._sizer = sizer = self._sizer.with_savings(savings.savings)
        choices = self._choices_at(loader_sizes, savings.savings)
        evaluation = sizer.evaluate_at(choices)
        steps = self._step_plans(choices)
        awaited_roles = self._awaited_roles(evaluation)
        early = EarlyReport()
        is_worth_printing = evaluation.estimate.fits is False or sizer.stage not in awaited_roles
        printed_report = early if may_print and is_worth_printing else None
        assessed = assess(evaluation, sizer.workload, advice, printed_report, tried=sizer.evaluations_so_far())
        # A test that scales is cut like any other run, and a rank that gives no advice has nothing to add.
        if not self._request.options.scales and advice != "never":
            assessed = with_later_test(assessed, self._request.options.scan)
        result = assessed.with_notes(*self._notes_on(savings)).without_job()
        shapes_vary = sizer.shapes_vary and not evaluation.failed
        return Plan(result, choices, steps, awaited_roles, shapes_vary, savings, early.line_count)

    def _notes_on(self, plan: SavingsPlan) -> list[str]:
        if plan.savings:
            return [words.applied(plan.savings, settings_of(plan.savings, self._workload.job))]
        if plan.obstacle is not None:
            return [words.left_alone(plan.obstacle)]
        return []

    def estimate(self) -> ExplainedEstimate:
        """Return the estimate of the run as it is. For a workload without batches, that has only the static terms."""
        return self._sizer.evaluate_unchanged().without_job()

    def step_peak(self) -> RehearsedPeak | None:
        """Return what the main loop's step takes on the workload's batch, or None if the step cannot be traced."""
        sizer = self._sizer.with_savings((self._savings_in_effect or NO_SAVINGS_PLAN).savings)
        return peak_of(sizer.evaluate_unchanged(), sizer.stage)

    def _needs_room_for_tails(self) -> bool:
        """Return whether samples that were not read may make a larger batch than planned, which could not be cut."""
        sizer = self._sizer
        for role, batch_source in sizer.batch_sources.items():
            has_tail = any(profile.tail is not None for profile in batch_source.profiles)
            if has_tail and (not sizer.can_cut(role) or self._avoids_cutting(role)):
                return True
        return False

    def _avoids_cutting(self, role: str) -> bool:
        """Return whether the action prefers more checkpointing to a role's micro-batches."""
        return self._request.options.keeps_results and role == "fit" and not cuts_exactly(self._sizer, role)

    def _propose(self, sizer: Sizer, *, may_grow: bool) -> Proposal:
        options = self._request.options
        if not options.scales:
            return Proposal(sizer.loader_sizes)
        scale = partial(self._propose_sizes, may_grow=may_grow)
        if self._savings_in_effect is not None:
            return replace(scale(sizer.with_savings(self._savings_in_effect.savings)), savings=self._savings_in_effect)
        if options.keeps_results:
            return ExactSearch(sizer, scale, options.max_batch_size, may_use_whole_gpu=self._may_use_whole_gpu).run()
        return scale(sizer)

    def _propose_sizes(self, sizer: Sizer, *, may_grow: bool) -> Proposal:
        options = self._request.options
        grow = may_grow and options.action == "maximize"
        proposal = propose(sizer, grow=grow, max_batch_size=options.max_batch_size)
        if proposal.is_hopeless and self._may_use_whole_gpu:
            single_samples = propose_single_samples(sizer)
            if single_samples is not None:
                return single_samples
        return proposal

    def _choices_at(self, loader_sizes: Choices, savings: Savings) -> Choices:
        """Return the settled loader sizes with this rank's micro-batches, from its proposal if that still holds."""
        proposal = self._proposal
        was_accepted = all(choice.delivered == loader_sizes.get(role) for role, choice in proposal.choices.items())
        was_accepted = was_accepted and proposal.savings.savings == savings
        changes_nothing = proposal.choices == self._sizer.loader_sizes
        if was_accepted and (proposal.obstacle is None or changes_nothing):
            return proposal.choices
        return cuts_for(self._sizer, loader_sizes, self._request.options.max_batch_size)

    def _awaited_roles(self, evaluation: Evaluation) -> frozenset[str]:
        """Return the roles that are missing from an estimate, and can be planned when their first batch arrives."""
        job = self._sizer.workload.job
        # Once the strategy has sharded the live module, it can no longer be rehearsed.
        if not job.parallelism.keeps_weights_whole:
            return frozenset()
        # Such a step fetches its batch itself, so the hook before the step does not have that batch.
        if job.takes_iterator():
            return frozenset()

        roles: set[str] = set()
        if evaluation.failed:
            roles.add(job.stage)
        if evaluation.job.validation_fallback is not None and not evaluation.job.validation_batches:
            roles.add(VALIDATION)
        return frozenset(roles)

    def _step_plans(self, choices: Choices) -> dict[str, StepPlan]:
        """Return a plan for the step of each role that has batches, or none at all if the main loop was not traced."""
        sizer = self._sizer
        options = self._request.options
        evaluation = sizer.evaluate_at(choices)
        if evaluation.failed and sizer.workload.job.validation_batches and options.scales:
            # Validation may be what has failed, and training is then still to be cut.
            evaluation = sizer.evaluate_at(choices, with_validation=False)
        if evaluation.failed:
            return {}

        # The live run predicts the load of a batch from all the peaks that have been rehearsed.
        other_evaluations = sizer.evaluations_so_far()
        if options.scales:
            other_evaluations.extend(sizer.evaluate_other_shapes())

        plans = {}
        for role in sizer.batch_sources:
            plan = step_plan(role, evaluation, other_evaluations, choices.get(role), self._additivity(role))
            plan = replace(plan, may_use_whole_gpu=self._may_use_whole_gpu, avoids_cutting=self._avoids_cutting(role))
            if role == sizer.stage:
                plan = replace(plan, largest=options.max_batch_size)
            plans[role] = plan
        return plans

    def _additivity(self, role: str) -> Additivity:
        """Return how a role's micro-batches add up. Finding that out takes a rehearsal, unless none will be cut."""
        sizer = self._sizer
        if not self._request.options.scales or obstacle_to_cutting(sizer.workload.job.module, role):
            return Additivity(may_be_cut=False)
        additivity = sizer.additivity(role)
        if self._request.options.keeps_results:
            additivity = replace(additivity, caveats=(*additivity.caveats, *additivity.lesser_caveats))
        if sizer.fails_on_micro_batches(role):
            return replace(additivity, may_be_cut=False)
        return additivity

    @property
    def _may_use_whole_gpu(self) -> bool:
        """Whether the budget is whatever is free on a GPU of this machine."""
        target = self._sizer.workload.job.target
        return self._request.options.budget is None and target.live and target.kind == "cuda"


def sealed_planner(planner: Planner) -> Sealed[Planner]:
    """Return a context manager that keeps the planner in a sealed process, and calls its methods there."""
    preload()
    return Sealed(planner)
