"""Estimating one workload at any batch sizes, and deciding between cutting batches and resizing loaders."""

from dataclasses import replace

from lightning.pytorch import Trainer

from lightning_memsize.inputs.data.loaders import BatchSource
from lightning_memsize.micro_batches.runner import obstacle_to_cutting
from lightning_memsize.plan.estimator import Evaluation, evaluate
from lightning_memsize.plan.search.additivity import additivity_of
from lightning_memsize.plan.search.step_plans import phases_of
from lightning_memsize.plan.trainer.resume import Resume
from lightning_memsize.plan.workload import VALIDATION, Workload
from lightning_memsize.records.additivity import Additivity
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.edits import KeepCopies
from lightning_memsize.records.job import Job, LazyBatch

Choices = dict[str, BatchChoice]
"""By role: the stage, and in `fit` also "validation"."""


class Sizer:
    """Estimates one workload at any choice of sizes, each once."""

    def __init__(self, trainer: Trainer, workload: Workload, resume: Resume | None, loaders: Choices) -> None:
        """`loaders` are those that the run has resized already."""
        self.trainer, self.workload, self.resume = trainer, workload, resume
        self.stage = workload.job.stage
        batch_sources = {self.stage: workload.main, VALIDATION: workload.validation}
        self.batch_sources: dict[str, BatchSource] = {
            role: batch_source for role, batch_source in batch_sources.items() if batch_source
        }
        self.start: Choices = {
            role: BatchChoice(batch_source.size, batch_source.size)
            for role, batch_source in self.batch_sources.items()
            if batch_source.size
        }
        """The loaders' sizes: as requested, or as this run or the one that it resumes has set them."""
        self.start |= {role: choice for role, choice in loaders.items() if role in self.start}
        self.evaluations: dict[object, Evaluation] = {}
        self._additivities: dict[str, Additivity] = {}

    def at(self, choices: Choices, *, validating: bool = True) -> Evaluation:
        key = (frozenset(choices.items()), validating)
        if key not in self.evaluations:
            job = self._job_at(choices)
            if not validating:
                job = replace(job, validation_batches=())
            self.evaluations[key] = evaluate(job, self.workload.options)
        return self.evaluations[key]

    def additivity(self, role: str) -> Additivity:
        if role not in self._additivities:
            try:
                self._additivities[role] = additivity_of(self._alone(role))
            except Exception:
                self._additivities[role] = Additivity.unchecked()
        return self._additivities[role]

    def _alone(self, role: str) -> Workload:
        """Return a workload whose main loop is the one of this role."""
        if role == self.stage:
            return self.workload
        batch_source = self.batch_sources[role]
        job = replace(
            self.workload.job,
            stage="validate",
            batches=batch_source.batches(),
            batch_size=batch_source.size,
            progress=self.workload.job.progress._replace(batch_is_transferred=False),
            validation_batches=(),
            validation_fallback=None,
        )
        return Workload(job, batch_source, options=self.workload.options)

    def can_cut(self, role: str) -> bool:
        if obstacle_to_cutting(self.workload.job.module, role):
            return False
        inputs = self.at(self.start).inputs.get(phases_of(role)[0])
        return (inputs is None or inputs.form is not None) and self.additivity(role).may_be_cut

    def refuses_cuts(self, role: str) -> bool:
        """Return whether this role's step has been rehearsed on micro-batches, and has raised on all of them."""
        is_main = role == self.stage
        tried = [each for each in self.evaluations.values() if (each.job.cut if is_main else each.job.validation_cut)]
        return bool(tried) and all(each.failed and each.cause and each.cause.kind == "untraceable" for each in tried)

    def at_other_shapes(self) -> list[Evaluation]:
        """Return estimates for the first and the smallest batches, where the shapes of samples vary."""
        if not any(batch_source.varies for batch_source in self.batch_sources.values()):
            return []
        job = self._job_at(self.start)
        names = {self.stage: "batches", VALIDATION: "validation_batches"}
        sizes = {role: self.start[role].batch_size if role in self.start else None for role in self.batch_sources}
        first = {
            names[role]: batch_source.batches(sizes[role], first=True)
            for role, batch_source in self.batch_sources.items()
        }
        smallest = {name: tuple(map(_smallest, getattr(job, name), batches)) for name, batches in first.items()}
        return [evaluate(replace(job, **batches), self.workload.options) for batches in (first, smallest)]  # type: ignore[arg-type]

    def _job_at(self, choices: Choices) -> Job:
        main = choices.get(self.stage)
        return job_at(self.workload, choices, self.additivity(self.stage).kept if main and main.cuts else frozenset())


def _smallest(worst: object, first: LazyBatch) -> LazyBatch:
    smaller = worst.epoch.smaller if isinstance(worst, LazyBatch) else None
    return replace(first, recipe=smaller or first.recipe)


def job_at(workload: Workload, choices: Choices, kept: frozenset[str] = frozenset()) -> Job:
    """Return the workload's job at these sizes. `kept` names the tensors that are put back for each micro-batch."""
    job = workload.job
    if (main := choices.get(job.stage)) and main.changes:
        accumulate = job.accumulate_grad_batches * (main.steps if job.accumulates else 1)
        if main.resizes and workload.batch_size:
            job = workload.at(main.batch_size)
        if main.cuts:
            job = replace(job, cut=main, batch_size=main.step_size).edited(KeepCopies(kept))
        job = replace(job, accumulate_grad_batches=accumulate)
    if workload.validation and (choice := choices.get(VALIDATION)):
        batches = workload.validation.batches(choice.batch_size)
        return replace(job, validation_batches=batches, validation_cut=choice if choice.cuts else None)
    return job
