"""Planning one run: at the seam where its data can be read, and otherwise at its first batch."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch

from lightning_memsize._compat.lightning_loaders import count_turns, loop_of
from lightning_memsize._compat.lightning_run import may_have_asked_for_fp16
from lightning_memsize.data.scan import Scan
from lightning_memsize.data.workload import (
    UNSEEN_VALIDATION,
    Workload,
    describe,
    takes_iterator,
    workload_of,
    workload_of_job,
)
from lightning_memsize.inputs.devices import Device, resolve_target
from lightning_memsize.records.choice import Choice
from lightning_memsize.report import messages, shortfall
from lightning_memsize.search.fixes import advise
from lightning_memsize.trainer.agreement import Size, Vote, differ, gather, smallest
from lightning_memsize.trainer.batch_watch import Watch
from lightning_memsize.trainer.fallback import estimate_after
from lightning_memsize.trainer.resume import Resume
from lightning_memsize.trainer.scaling import Scaling
from lightning_memsize.trainer.sizing import VALIDATION, Choices, Proposal, Rehearsed, Sizer, has_callback, rehearsed

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

    from lightning_memsize.records.job import Job
    from lightning_memsize.records.target import Target
    from lightning_memsize.result import Estimate
    from lightning_memsize.units import Budget


@dataclass(frozen=True)
class Options:
    action: str
    budget: Budget | None
    device: Device | None
    example_batch: Any
    advice: bool
    scan: Scan

    @property
    def resizes(self) -> bool:
        return self.action in ("scale", "maximize")


@dataclass
class Outcome:
    """What there is to say after a step of planning."""

    estimate: Estimate | None
    """None when the last one stands."""
    report: bool = True
    """The estimate is worth printing: no better one will follow, or its verdict is already clear."""
    warnings: list[str] = field(default_factory=list)
    error: str | None = None


class Preflight:
    """None of its methods raises for a failure of its own. That gives a partial estimate and one warning."""

    def __init__(self, trainer: Trainer, module: LightningModule, stage: str, options: Options) -> None:
        self._trainer, self._module, self._stage, self._options = trainer, module, stage, options
        self.target: Target | None = None
        self.choices: Choices = {}
        self.scaling: Scaling | None = None
        self.for_worst_case = options.example_batch is not None
        self._retry: Workload | None = None
        """Set while the first batch is awaited."""
        self._without_validation: Job | None = None
        """Set while the first validation batch is awaited."""
        self._watches: dict[str, Watch] = {}
        self._notes: list[str] = []
        self._speaks = True
        self._has_warned = False
        self._is_late = False

    def at_seam(self, resume: Resume | None) -> Outcome:
        options = self._options
        sizer, proposal = None, Proposal()
        try:
            sizer = Sizer(self._read_workload(), resume if options.resizes else None)
            estimate, failed = sizer.at(sizer.start).estimate, bool(sizer.at(sizer.start).failure)
            proposal = sizer.propose(grow=options.action == "maximize") if options.resizes else Proposal(sizer.start)
        except Exception as error:
            sizer, estimate, failed = None, self._after(error), True

        votes: list[Vote] = []
        remarks: list[str] = []
        try:
            votes = self._exchange(self._vote(estimate, failed, proposal, sizer))
            remarks, proposal = self._settle(votes, proposal, sizer)
            if resume is not None and self.choice is not None and (doubt := resume.continue_with(self.choice)):
                remarks.append(doubt)
            if sizer is not None:
                estimate = self._adopt(sizer)
        except Exception as error:
            self._retry, estimate = None, self._after(error)
        outcome = self._outcome(estimate, proposal, [] if self.scaling and not proposal.obstacle else votes)
        outcome.warnings += remarks if self._trainer.is_global_zero else []
        return outcome

    def after_setup(self) -> None:
        if self.scaling is not None:
            self.scaling.after_setup()

    def at_batch(self, role: str, batch: Any) -> Outcome | None:
        """Call before each batch runs."""
        self._is_late = True
        try:
            if role == self._stage and self._retry is not None:
                workload, self._retry = self._retry, None
                return self._at_first_batch(workload, self._for_each_loader(role, batch))
            if role == VALIDATION and self._retry is not None and UNSEEN_VALIDATION in self._retry.job.notes:
                self._retry = self._retry.replace(validation_batches=self._for_each_loader(role, batch), notes=())
            elif role == VALIDATION and self._without_validation is not None:
                job, self._without_validation = self._without_validation, None
                return self._at_first_validation(job, self._for_each_loader(role, batch))
            elif role in self._watches and (warning := self._watches[role].check(batch)):
                self._watches.clear()
                return Outcome(None, False, [warning])
        except Exception as error:
            if self._watches:
                self._watches.clear()
                return Outcome(None, False, [f"Batches are no longer checked, after {describe(error)}"])
            return self._outcome(self._after(error), Proposal())
        return None

    def _for_each_loader(self, role: str, batch: Any) -> tuple[Any, ...]:
        """A step that serves several loaders in turn has to be rehearsed with its `dataloader_idx`."""
        if role == "fit":
            return (batch,)
        return (batch,) * count_turns(loop_of(self._trainer, role))

    def _read_workload(self) -> Workload:
        trainer, module, options = self._trainer, self._module, self._options
        tensors = chain(module.parameters(), module.buffers())
        resident_bytes = sum(
            tensor.numel() * tensor.element_size()
            for tensor in tensors
            if not torch.nn.parameter.is_lazy(tensor) and tensor.is_cpu
        )
        device = trainer.strategy.root_device if options.device is None else options.device
        self.target = resolve_target(device, resident_bytes, local_ranks=trainer.num_devices)
        workload = workload_of(
            trainer,
            module,
            self.target,
            budget=options.budget,
            example_batch=options.example_batch,
            scan=options.scan,
            resizing=options.resizes,
        )
        card = self.target.card
        if card is not None and card.capability < (8, 0) and may_have_asked_for_fp16(trainer):
            self._notes.append(messages.fp16_assumed(self.target.name))
            return workload.replace(precision="16-mixed")
        return workload

    def _after(self, error: Exception) -> Estimate:
        return estimate_after(error, self._trainer, self._module, self.target, self._options.budget)

    def _vote(self, estimate: Estimate, failed: bool, proposal: Proposal, sizer: Sizer | None) -> Vote:
        loaders = sizer.workload.loaders if sizer else {}
        main, validation = (
            Size.of(proposal.choices.get(role), len(loaders[role].each) if role in loaders else 0)
            for role in (self._stage, VALIDATION)
        )
        flags = estimate.fits is False, failed, proposal.smallest is not None, proposal.obstacle is not None
        return Vote(estimate.required_bytes, estimate.budget_bytes, *flags, main, validation)

    def _exchange(self, mine: Vote) -> list[Vote]:
        votes = gather(self._trainer, mine)
        # Of ranks that have the same thing to say, the first says it.
        alike = [rank for rank, vote in enumerate(votes) if (vote.short, vote.failed) == (mine.short, mine.failed)]
        self._speaks = len(votes) == 1 or alike[0] == self._trainer.global_rank
        return votes

    def _settle(self, votes: list[Vote], proposal: Proposal, sizer: Sizer | None) -> tuple[list[str], Proposal]:
        """Apply what all ranks can agree on. Returns the warnings about it, and the proposal as it now stands."""
        self.choices = sizer.start if sizer else {}
        if not self._options.resizes or any(vote.hopeless for vote in votes):
            return [], proposal
        columns = {self._stage: [vote.main for vote in votes], VALIDATION: [vote.validation for vote in votes]}
        sizes = {role: size for role, column in columns.items() if (size := smallest(column))}
        agreed = {role: size.choice for role, size in sizes.items()}
        obstacle = proposal.obstacle or ("another rank cannot change it" if any(v.blocked for v in votes) else None)
        if any(choice.changes for choice in agreed.values()) and any(map(differ, columns.values())):
            obstacle = "the ranks have different batch sizes"
        self.choices = self.choices if obstacle else agreed
        remarks = []
        accumulation = self._trainer.accumulate_grad_batches
        for role, choice in self.choices.items():
            if choice.changes:
                self._notes.append(messages.changed(role, choice, accumulation, self._trainer.world_size))
            if choice.changes and role == "fit" and choice.factor > 1:
                remarks += [] if choice.exact else self._notes[-1:]
                if statistics := messages.batch_norm(self._module, choice):
                    self._notes.append(statistics)
                    remarks.append(statistics)
        if any(choice.changes for choice in self.choices.values()):
            self.scaling = Scaling(self._trainer, self._module, self._stage, self.choices)
            # DeepSpeed copies the accumulation into its own config while it is set up.
            at_once = isinstance(getattr(self._trainer.strategy, "config", None), dict)
            self.scaling.install({role: size.loaders for role, size in sizes.items()}, at_once=at_once)
        return remarks, Proposal(agreed, obstacle=obstacle)

    def _adopt(self, sizer: Sizer) -> Estimate:
        """The estimate of the run as it will go, and what has to be watched for while it does."""
        workload, result = sizer.workload, sizer.at(self.choices)
        if result.failure:
            # The real module has its new batch size by the first batch, so the stand-in needs no edit.
            if not takes_iterator(self._module, self._stage) and _is_whole(result.job):
                self._retry = replace(workload, job=result.job, main=None, loaders={})
            return result.estimate
        self.for_worst_case |= any(feed and feed.varies for feed in (workload.main, workload.validation))
        if workload.main and workload.main.varies:
            first = rehearsed(replace(result.job, batches=workload.main.batches(result.job.batch_size, first=True)))
            if not first.failure:
                self._notes.append(messages.worst_batch(workload.main, result.estimate, first.estimate))
        self._watch(result, workload)
        return self._advised(result, workload)

    def _watch(self, result: Rehearsed, workload: Workload) -> None:
        if UNSEEN_VALIDATION in result.job.notes and _is_whole(result.job):
            self._without_validation = result.job
        if not result.estimate.fits or takes_iterator(self._module, self._stage):
            return
        self._watches[self._stage] = Watch(result.job, result.estimate, result.input_bytes)
        if (feed := workload.validation) and (choice := self.choices.get(VALIDATION)):
            planned_bytes = int(max(supply.input_bytes for supply in feed.supplies) * choice.ratio)
            if planned_bytes:
                self._watches[VALIDATION] = Watch(result.job, result.estimate, planned_bytes, validation=True)

    def _advised(self, result: Rehearsed, workload: Workload) -> Estimate:
        estimate = result.estimate
        if not self._speaks or not (self._options.advice or estimate.fits is False):
            return estimate
        try:
            return replace(estimate, advice=advise(result.job, estimate, workload))
        except Exception as error:
            return replace(estimate, notes=(*estimate.notes, f"There is no advice, after {describe(error)}"))

    def _at_first_batch(self, workload: Workload, batches: tuple[Any, ...]) -> Outcome:
        job = replace(workload.job, edit_module=None)
        if self._options.example_batch is None:
            job = replace(job, batches=batches, transferred=True, batch_size=None)
        result = rehearsed(job)
        if result.failure and job.validation_batches and workload.validation is None:
            result = rehearsed(replace(job, validation_batches=(), notes=(UNSEEN_VALIDATION,)))
        if result.failure:
            return self._outcome(result.estimate, Proposal())
        if self._options.example_batch is None:
            self._notes.append(messages.ONE_BATCH)
        self._watch(result, workload)
        sliced = replace(workload_of_job(result.job, result.estimate.batch_size), validation=workload.validation)
        proposal = Proposal()
        if self._options.resizes and (result.estimate.fits is False or self._options.action == "maximize"):
            proposal = Sizer(sliced).propose(grow=self._options.action == "maximize")
            late = "the step can only be traced once the run has started"
            proposal = replace(proposal, obstacle="its data can only be read as it runs" if workload.unread else late)
        return self._outcome(self._advised(result, sliced), proposal)

    def _at_first_validation(self, job: Job, batches: tuple[Any, ...]) -> Outcome | None:
        result = rehearsed(replace(job, validation_batches=batches, notes=()))
        if result.failure:
            return None
        outcome = self._outcome(result.estimate, Proposal())
        outcome.report = False
        if outcome.error and not self._trainer.sanity_checking:
            # Training is under way, and stopping it would lose more than a warning does.
            outcome.warnings, outcome.error = [outcome.error], None
        return outcome

    def _outcome(self, estimate: Estimate, proposal: Proposal, votes: list[Vote] | None = None) -> Outcome:
        """`votes` are those of all ranks, if they still describe the run."""
        options, votes = self._options, votes or []
        short = [
            messages.short_on(rank, vote.required_bytes, vote.budget_bytes)
            for rank, vote in enumerate(votes)
            if vote.short and estimate.fits is not False
        ][:1]
        causes = estimate.notes[:1] if estimate.method == "partial" else ()
        estimate = replace(estimate, notes=(*causes, *short, *self._notes, *estimate.notes[len(causes) :]))
        waits = self._retry is not None and estimate.fits is not False
        outcome = Outcome(estimate, report=not waits and not self._has_warned)

        can_scale = not (options.resizes or self._is_late) and (self._stage != "fit" or bool(self._accumulation()))
        way_out = messages.way_out(estimate, can_scale=can_scale)
        problem = [shortfall(estimate)] if estimate.fits is False else []
        if proposal.smallest is not None:
            outcome.error = messages.hopeless(proposal.smallest)
        elif any(vote.hopeless for vote in votes):
            rank = [vote.hopeless for vote in votes].index(True)
            outcome.error = f"No batch size helps: not even the smallest fits on rank {rank}."
        elif options.action == "raise" and (problem or short):
            outcome.error = " ".join(filter(None, [*problem, *short, way_out]))
        # Once the run has started there is no exchange, so each rank speaks for its own shortfall.
        elif (self._speaks or (self._is_late and problem)) and not waits and not self._has_warned:
            if proposal.obstacle and (problem or any(choice.changes for choice in proposal.choices.values())):
                problem.append(messages.by_hand(proposal.obstacle, proposal.choices, self._accumulation()))
            elif problem:
                problem.append(way_out)
            problem += [f"The memory estimate is partial. {cause}" for cause in causes]
            self._has_warned = bool(problem)
            outcome.warnings = [" ".join(filter(None, problem))] if problem else []
        return outcome

    def _accumulation(self) -> int | None:
        """The Trainer's setting, or None where it has no say."""
        trainer = self._trainer
        has_say = self._module.automatic_optimization and not has_callback(trainer, "GradientAccumulationScheduler")
        return trainer.accumulate_grad_batches if has_say else None

    @property
    def choice(self) -> Choice | None:
        return self.choices.get(self._stage)


def _is_whole(job: Job) -> bool:
    """Whether the live module can still be rehearsed once the strategy has set it up."""
    return job.parallelism.kind in ("single", "ddp")
