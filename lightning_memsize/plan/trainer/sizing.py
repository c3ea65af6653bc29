"""This module estimates one workload at any batch sizes, and finds out whether its batches can be cut."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from lightning.pytorch import Trainer

from lightning_memsize.micro_batches.runner import obstacle_to_cutting
from lightning_memsize.plan.estimator import Evaluation, evaluate
from lightning_memsize.plan.search.additivity import additivity_of
from lightning_memsize.plan.search.step_plans import phases_of
from lightning_memsize.plan.trainer.planner_results import Choices
from lightning_memsize.plan.trainer.resume import Resume
from lightning_memsize.plan.workload import VALIDATION, Workload
from lightning_memsize.records.additivity import Additivity
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.edits import KeepCopies
from lightning_memsize.records.job import Job, LazyBatch
from lightning_memsize.records.savings import NO_SAVINGS, Savings


class Sizer:
    """A workload with a cache of its estimates at different sizes. It lives in a `Planner`'s sealed process.

    Every estimate takes a rehearsal, and the searches come back to the same sizes again and again. So they all go
    through `evaluate_at`, which builds the job for a choice of sizes and estimates each such job once.
    """

    def __init__(self, trainer: Trainer, workload: Workload, resume: Resume | None, resized_loaders: Choices) -> None:
        """Start from the requested sizes, except for the `resized_loaders`, which the run has changed already."""
        self.trainer = trainer
        self.workload = workload
        self.resume = resume
        self.stage = workload.job.stage

        self.batch_sources = workload.batch_sources
        self.loader_sizes: Choices = {}
        """The sizes that a search starts from. `proposal.py` replaces them with a checkpoint's or the agreed ones."""
        for role, batch_source in self.batch_sources.items():
            if batch_source.size:
                as_requested = BatchChoice(batch_source.size, batch_source.size)
                self.loader_sizes[role] = resized_loaders.get(role, as_requested)

        self._evaluations: dict[object, Evaluation] = {}
        self._additivities: dict[str, Additivity] = {}
        self._plain_workload = workload
        self._sizers_by_savings = {NO_SAVINGS: self}

    def with_savings(self, savings: Savings) -> "Sizer":
        """Return the sizer of the same run and loader sizes, with these savings in place of any that it has."""
        if savings not in self._sizers_by_savings:
            sizer = copy.copy(self)
            workload = replace(self._plain_workload, job=self._plain_workload.job.with_savings(savings))
            vars(sizer).update(workload=workload, _evaluations={})
            self._sizers_by_savings[savings] = sizer
        sizer = self._sizers_by_savings[savings]
        sizer.loader_sizes = self.loader_sizes
        return sizer

    @property
    def shapes_vary(self) -> bool:
        """Whether the samples of any role differ in shape."""
        return any(batch_source.varies for batch_source in self.batch_sources.values())

    # Estimates.

    def evaluate_at(self, choices: Choices, *, with_validation: bool = True) -> Evaluation:
        """Return the estimate of the run at these sizes, with or without the validation inside a fit."""
        key = (frozenset(choices.items()), with_validation)
        if key not in self._evaluations:
            job = self.job_at(choices)
            if not with_validation:
                job = replace(job, validation_batches=())
            self._evaluations[key] = evaluate(job, self.workload.options)
        return self._evaluations[key]

    def evaluate_unchanged(self) -> Evaluation:
        """Return the estimate of the run at `loader_sizes`, with no batch cut."""
        return self.evaluate_at(self.loader_sizes)

    def evaluations_so_far(self) -> list[Evaluation]:
        """Return a new list of all the estimates that `evaluate_at` has made."""
        return list(self._evaluations.values())

    def evaluate_other_shapes(self) -> list[Evaluation]:
        """Return the estimates for the first batches and for the smallest, or none if all samples have one shape.

        Every other estimate is for the worst batch, and so says nothing of how memory depends on a sample's shape.
        """
        if not self.shapes_vary:
            return []
        worst_job = self.job_at(self.loader_sizes)
        first_job = worst_job
        smallest_job = worst_job
        for role, batch_source in self.batch_sources.items():
            batch_size = None
            if role in self.loader_sizes:
                batch_size = self.loader_sizes[role].batch_size
            first_batches = batch_source.batches(batch_size, first=True)
            if role == VALIDATION:
                smallest_batches = _smallest_batches(worst_job.validation_batches, first_batches)
                first_job = replace(first_job, validation_batches=first_batches)
                smallest_job = replace(smallest_job, validation_batches=smallest_batches)
            else:
                smallest_batches = _smallest_batches(worst_job.batches, first_batches)
                first_job = replace(first_job, batches=first_batches)
                smallest_job = replace(smallest_job, batches=smallest_batches)
        return [evaluate(job, self.workload.options) for job in (first_job, smallest_job)]

    def job_at(self, choices: Choices) -> Job:
        """Return the workload's job with the main loop and validation at these sizes."""
        job = self.workload.job
        main_choice = choices.get(self.stage)
        if main_choice is not None and main_choice.changes:
            job = self._job_with_main_loop_at(main_choice)

        validation_choice = choices.get(VALIDATION)
        if self.workload.validation is None or validation_choice is None:
            return job
        return replace(
            job,
            validation_batches=self.workload.validation.batches(validation_choice.batch_size),
            validation_cut=validation_choice if validation_choice.cuts else None,
        )

    def _job_with_main_loop_at(self, choice: BatchChoice) -> Job:
        workload = self.workload
        job = workload.job
        accumulation = job.accumulate_grad_batches
        if job.accumulates:
            accumulation *= choice.steps
        if choice.resizes and workload.batch_size:
            job = workload.at(choice.batch_size)
        if choice.cuts:
            # The live run keeps copies of these tensors, to put them back for each micro-batch.
            keep_copies = KeepCopies(self.additivity(self.stage).kept)
            job = replace(job, cut=choice, batch_size=choice.step_size).edited(keep_copies)
        return replace(job, accumulate_grad_batches=accumulation)

    # Whether batches can be cut.

    def can_cut(self, role: str) -> bool:
        """Return whether a role's step and batches allow micro-batches, as far as is known without trying any."""
        if obstacle_to_cutting(self.workload.job.module, role):
            return False
        first_phase = phases_of(role)[0]
        inputs = self.evaluate_unchanged().inputs.get(first_phase)
        if inputs is not None and inputs.form is None:
            return False
        return self.additivity(role).may_be_cut

    def fails_on_micro_batches(self, role: str) -> bool:
        """Return whether a role's step has been rehearsed on micro-batches, and has raised every time."""
        causes = []
        for evaluation in self._evaluations.values():
            job = evaluation.job
            cut = job.cut if role == self.stage else job.validation_cut
            if cut is not None:
                causes.append(evaluation.cause)
        if not causes:
            return False
        return all(cause is not None and cause.kind == "untraceable" for cause in causes)

    def additivity(self, role: str) -> Additivity:
        """Return how the results of a role's micro-batches add up. The first call for each role rehearses its step."""
        if role not in self._additivities:
            try:
                self._additivities[role] = additivity_of(self._workload_with_main_loop(role))
            except Exception:
                self._additivities[role] = Additivity.unchecked()
        return self._additivities[role]

    def _workload_with_main_loop(self, role: str) -> Workload:
        """Return a workload whose main loop is this role's. The validation of a fit becomes a run of `validate`."""
        if role == self.stage:
            return self._plain_workload
        return self._plain_workload.loop_alone(role)


def _smallest_batches(worst_batches: Sequence[object], first_batches: Sequence[LazyBatch]) -> tuple[LazyBatch, ...]:
    """Return each loader's smallest batch, which its worst batch has the recipe for, or else its first batch."""
    batches = []
    for worst, first in zip(worst_batches, first_batches, strict=False):
        if isinstance(worst, LazyBatch) and worst.epoch.smaller is not None:
            batches.append(replace(first, recipe=worst.epoch.smaller))
        else:
            batches.append(first)
    return tuple(batches)
