"""The workloads of a live Trainer, before its run and during it. All of them are read in a sealed process."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from lightning_memsize.batches import batch_size_of
from lightning_memsize.data.loaders import Feed
from lightning_memsize.data.supply import supply_of_batch
from lightning_memsize.data.workload import VALIDATION, Workload, workload_of, workload_of_job
from lightning_memsize.inputs.trainer_settings import loop_settings_of
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Failure, Omission
from lightning_memsize.records.target import Target
from lightning_memsize.trainer.changes import Changes
from lightning_memsize.trainer.request import Request
from lightning_memsize.trainer.sizing import Choices, job_at

Batches = tuple[Any, ...]
"""A real batch, once for each loader that takes a turn."""


@dataclass(frozen=True)
class Workloads:
    """Nothing that is read from the data outlives its process. So planning during the run reads again what it needs.

    Where a method takes a loop's batches, None means that its loader is read.
    """

    request: Request
    changes: Changes
    target: Target
    precision: str | None = None
    """In place of the Trainer's own."""

    def as_requested(self, skipped: Collection[str] = ()) -> Workload:
        options = self.request.options
        with self.changes.suspended():
            workload = workload_of(
                self.request.trainer,
                self.target,
                budget=options.budget,
                example_batch=options.example_batch,
                scan=options.scan,
                resizing=options.resizes,
                skipped=skipped,
            )
        return workload.replace(precision=self.precision) if self.precision else workload

    def without_data(self, cause: Failure) -> Workload:
        workload = self.as_requested(skipped=(self.request.stage, VALIDATION))
        validates = self.request.stage == "fit" and self.request.trainer.enable_validation
        return workload.replace(unread=cause, validation_fallback=Omission("validation_unread") if validates else None)

    def for_main_loop(self, main: Batches | None, validation: Batches | None) -> Workload:
        """Return the run with its loaders as they now are, and with no batch cut."""
        resized = {role: choice for role, choice in self.changes.choices.items() if choice.delivered.changes}
        workload = self._with_batches(main, validation)
        # A validation loader that has been resized keeps that size.
        feed = None if VALIDATION in resized else workload.validation
        return replace(workload_of_job(self._as_it_runs(workload, resized)), validation=feed)

    def for_validation(self, main: Batches | None, validation: Batches) -> Workload:
        """Return the run with training as it now is, and with validation's size still open."""
        workload = self._with_batches(main, validation)
        training = {role: choice for role, choice in self.changes.choices.items() if role != VALIDATION}
        return Workload(self._as_it_runs(workload, training), None, workload.validation)

    def for_sanity_check(self, batches: Batches) -> Workload:
        job = self._as_it_runs(self._with_batches((), ()), {})
        return workload_of_job(replace(job, stage="validate", batches=batches, transferred=True))

    def for_one_batch(self, role: str, batch: Any) -> Workload:
        """Return the step on this batch alone, cut as it will be."""
        choices = self.changes.choices
        job = self._as_it_runs(self._with_batches((), ()), choices)
        if role == VALIDATION:
            choice = choices.get(VALIDATION)
            job = replace(job, stage="validate", cut=choice if choice and choice.cuts else None)
        return Workload(replace(job, batches=(batch,), batch_size=None, transferred=True, started=3, looks_ahead=False))

    def _with_batches(self, main: Batches | None, validation: Batches | None) -> Workload:
        given = {self.request.stage: main, VALIDATION: validation}
        workload = self.as_requested(skipped=[role for role, batches in given.items() if batches is not None])
        if main:
            job = replace(workload.job, batches=main, transferred=True, batch_size=batch_size_of(main[0]))
            workload = replace(workload_of_job(job), validation=workload.validation)
        if validation:
            feed = Feed(tuple(supply_of_batch(batch, batch_size_of(batch)) for batch in validation))
            workload = workload.replace(
                validation_batches=validation, validation_fallback=Omission("validation_unread")
            )
            workload = replace(workload, validation=feed)
        return workload

    def _as_it_runs(self, workload: Workload, choices: Choices) -> Job:
        trainer = self.request.trainer
        job = job_at(workload, choices, self.changes.kept)
        return replace(job, loop=loop_settings_of(trainer), started=1 if trainer.sanity_checking else 3)
