"""Planner: the part of a Trainer's planning that runs the user's code, and so lives in a sealed process."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from lightning_memsize.isolation.sealed import Sealed
from lightning_memsize.micro_batches.runner import obstacle_to_cutting
from lightning_memsize.plan.estimator import ExplainedEstimate
from lightning_memsize.plan.search.assessment import Advice, assess
from lightning_memsize.plan.search.step_plans import peak_of, step_plan
from lightning_memsize.plan.trainer.proposal import Proposal, cuts_for, last_resort, propose
from lightning_memsize.plan.trainer.request import PlanRequest
from lightning_memsize.plan.trainer.resume import Resume
from lightning_memsize.plan.trainer.sizing import Choices, Sizer
from lightning_memsize.plan.workload import VALIDATION, Workload
from lightning_memsize.records.additivity import Additivity
from lightning_memsize.records.step_plan import RehearsedPeak, StepPlan
from lightning_memsize.rehearsal.rehearse import preload


class Draft(NamedTuple):
    """What one rank finds before it has heard from the others."""

    result: ExplainedEstimate
    """The estimate of the run as it stands."""
    proposal: Proposal = Proposal()
    start: Choices = {}  # noqa: RUF012
    """The loaders' sizes in that estimate."""
    loader_counts: dict[str, int] = {}  # noqa: RUF012
    """How many loaders were read for each role."""


class Plan(NamedTuple):
    """The run as it will go."""

    result: ExplainedEstimate
    choices: Choices = {}  # noqa: RUF012
    steps: dict[str, StepPlan] = {}  # noqa: RUF012
    """By role."""
    awaited: frozenset[str] = frozenset()
    """The roles that could not be planned, and can be once their first batch is there."""
    varies: bool = False
    """The shapes of samples differ, so that the estimate is for the worst batch."""


class Planner:
    """Reads one workload and plans it. Every method returns plain data.

    The user's process calls `draft` and then `plan`, through `sealed_planner`. Between the two it agrees with the other
    ranks on the loaders' sizes, which a sealed process cannot do.
    """

    def __init__(
        self, request: PlanRequest, read: Callable[[], Workload], resume: Resume | None, loaders: Choices
    ) -> None:
        self._request, self._read, self._resume, self._loaders = request, read, resume, loaders
        self._proposal = Proposal()

    @cached_property
    def _sizer(self) -> Sizer:
        return Sizer(self._request.trainer, self._read(), self._resume, self._loaders)

    def read(self) -> None:
        """Only read the data, so that a crash in that can be told from any other."""
        _ = self._sizer

    def draft(self, *, may_grow: bool) -> Draft:
        sizer, options = self._sizer, self._request.options
        if options.scales:
            grow = may_grow and options.action == "maximize"
            self._proposal = propose(sizer, grow=grow, largest=options.max_batch_size)
            if self._proposal.smallest is not None and self._has_the_gpu:
                self._proposal = last_resort(sizer) or self._proposal
        else:
            self._proposal = Proposal(sizer.start)
        counts = {role: len(found.each) for role, found in sizer.workload.loaders.items()}
        return Draft(sizer.at(sizer.start).without_job(), self._proposal, sizer.start, counts)

    def plan(self, loaders: Choices, advice: Advice) -> Plan:
        """Plan the run with its loaders at these sizes."""
        sizer, job = self._sizer, self._sizer.workload.job
        choices = self._choices_with(loaders)
        final = sizer.at(choices)
        steps = self._step_plans(choices)
        awaited: set[str] = {job.stage} if final.failed else set()
        if final.job.validation_fallback is not None and not final.job.validation_batches:
            awaited.add(VALIDATION)
        # Once the strategy has sharded the live module, it can no longer be rehearsed.
        can_wait = job.parallelism.keeps_weights_whole and not job.takes_iterator()
        return Plan(
            assess(final, sizer.workload, advice).without_job(),
            choices,
            steps,
            frozenset(awaited if can_wait else ()),
            any(batch_source.varies for batch_source in sizer.batch_sources.values()) and not final.failed,
        )

    def _choices_with(self, loaders: Choices) -> Choices:
        own, options = self._proposal, self._request.options
        is_accepted = all(choice.delivered == loaders.get(role) for role, choice in own.choices.items())
        if is_accepted and (own.obstacle is None or own.choices == self._sizer.start):
            return own.choices
        return cuts_for(self._sizer, loaders, options.max_batch_size)

    def _step_plans(self, choices: Choices) -> dict[str, StepPlan]:
        sizer, options = self._sizer, self._request.options
        final = sizer.at(choices)
        if final.failed and sizer.workload.job.validation_batches and options.scales:
            final = sizer.at(choices, validating=False)
        if final.failed:
            return {}
        others = [*sizer.evaluations.values(), *(sizer.at_other_shapes() if options.scales else ())]
        plans = {}
        for role in sizer.batch_sources:
            may_cut = options.scales and not obstacle_to_cutting(sizer.workload.job.module, role)
            additivity = sizer.additivity(role) if may_cut else Additivity(may_be_cut=False)
            additivity = replace(additivity, may_be_cut=False) if sizer.refuses_cuts(role) else additivity
            plan = step_plan(role, final, others, choices.get(role), additivity)
            plans[role] = replace(plan, has_the_gpu=self._has_the_gpu)
        if main := plans.get(sizer.stage):
            plans[sizer.stage] = replace(main, largest=options.max_batch_size)
        return plans

    @property
    def _has_the_gpu(self) -> bool:
        target = self._sizer.workload.job.target
        return self._request.options.budget is None and target.live and target.kind == "cuda"

    def peak(self) -> RehearsedPeak | None:
        return peak_of(self._sizer.at(self._sizer.start), self._sizer.stage)

    def static_terms(self) -> ExplainedEstimate:
        return self._sizer.at(self._sizer.start).without_job()


def sealed_planner(
    request: PlanRequest, read: Callable[[], Workload], resume: Resume | None = None, loaders: Choices | None = None
) -> Sealed[Planner]:
    """Return a Planner to use in a `with` block. `read` is called in its process."""
    preload()
    return Sealed(Planner(request, read, resume, loaders or {}))
