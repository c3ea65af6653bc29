"""This module builds the workloads of a live Trainer, before its run and during it."""

import dataclasses
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from lightning_memsize._compat.lightning_loaders import declared_batch_size, loop_of, sequential_loader_count
from lightning_memsize.inputs.batches import batch_size_of
from lightning_memsize.inputs.cutting.forms import form_of, sample_count_in
from lightning_memsize.inputs.data.loader_profile import profile_of_batch
from lightning_memsize.inputs.data.loaders import BatchSource
from lightning_memsize.inputs.trainer_settings import loop_settings_of, will_validate
from lightning_memsize.plan.trainer.request import PlanRequest
from lightning_memsize.plan.trainer.scaling import Scaling
from lightning_memsize.plan.workload import VALIDATION, Workload, workload_of, workload_of_job
from lightning_memsize.records.job import RunProgress
from lightning_memsize.records.notes import Failure, Omission
from lightning_memsize.records.target import Target


@dataclass(frozen=True)
class WorkloadReader:
    """The facts from which a Trainer's workloads are built, with a method for each kind of workload.

    The user's process makes the reader, but the methods run the user's data code and are called only in a sealed
    process. Nothing that is read there outlives that process, so planning during the run reads again what it needs.

    Note that `Workload.replace` changes fields of the workload's job, and `dataclasses.replace` those of the workload.
    """

    request: PlanRequest
    target: Target
    precision: str | None = None
    """The precision to plan for, if it is not the Trainer's own."""
    scaling: Scaling | None = None
    """The changes to the Trainer, once loaders have been resized. A workload is always of the run without them."""

    def whole_run(self, first_batches: Mapping[str, Any]) -> Workload:
        """Return the workload of the run, with a real batch in place of the loaders for each role in `first_batches`.

        A batch of None stands for a main loop that has yet to start. Validation, whose sanity check comes first, is
        then planned as a run of its own.
        """
        workload = self._read(skipped_roles=first_batches)
        if not first_batches:
            return workload

        stage = self.request.stage
        trainer = self.request.trainer
        progress = RunProgress("sanity check" if trainer.sanity_checking else "main loop")
        workload = workload.replace(loop=loop_settings_of(trainer), progress=progress)
        # No loader can be resized any more.
        workload = dataclasses.replace(workload, loaders={})

        if stage in first_batches:
            if first_batches[stage] is None:
                return self._with_main_batch(workload, VALIDATION, first_batches[VALIDATION])
            with_real_batch = self._with_main_batch(workload, stage, first_batches[stage])
            workload = dataclasses.replace(with_real_batch, validation=workload.validation)
        if VALIDATION in first_batches:
            workload = self._with_validation_batch(workload, first_batches[VALIDATION])
        return workload

    def without_data(self, cause: Failure) -> Workload:
        """Return a workload with no batches, whose estimate has only the static terms and gives this cause."""
        workload = self._read(skipped_roles=(self.request.stage, VALIDATION))
        validation_fallback = None
        if self.request.stage == "fit" and will_validate(self.request.trainer):
            validation_fallback = Omission("validation_unread")
        return workload.replace(unread=cause, validation_fallback=validation_fallback)

    def one_batch(self, role: str, batch: Any) -> Workload:
        """Return a workload of a role's step on one real batch, without the rest of the run."""
        workload = self._read(skipped_roles=(self.request.stage, VALIDATION))
        workload = workload.replace(loop=loop_settings_of(self.request.trainer), progress=RunProgress("main loop"))
        workload = workload.with_options(first_steps_only=True)
        return self._with_main_batch(workload, role, batch)

    def _read(self, skipped_roles: Collection[str]) -> Workload:
        """Read the Trainer as the user has set it up, and the loaders of all roles but the skipped ones."""
        options = self.request.options
        with ExitStack() as contexts:
            if self.scaling is not None:
                contexts.enter_context(self.scaling.suspended())
            workload = workload_of(
                self.request.trainer,
                self.target,
                budget=options.budget,
                example_batch=options.example_batch,
                scan=options.scan,
                resizing=options.scales,
                skipped=skipped_roles,
            )
        if self.precision is not None:
            workload = workload.replace(precision=self.precision)
        return workload

    def _with_main_batch(self, workload: Workload, role: str, batch: Any) -> Workload:
        """Return a workload whose main loop runs a role's real batch. Validation becomes a run of `validate`."""
        if role == VALIDATION:
            workload = workload.replace(stage="validate")
        job = dataclasses.replace(
            workload.job,
            batch_size=self._batch_size_of(role, batch),
            batches=self._once_for_each_loader(role, batch),
            loaders={},
            progress=workload.job.progress._replace(batch_is_transferred=True),
        )
        return workload_of_job(job, workload.options)

    def _with_validation_batch(self, workload: Workload, batch: Any) -> Workload:
        """Return the workload of a fit with its validation on a real batch."""
        batch_size = self._batch_size_of(VALIDATION, batch)
        batches = self._once_for_each_loader(VALIDATION, batch)
        workload = workload.replace(validation_batches=batches, validation_fallback=Omission("validation_unread"))
        profiles = tuple(profile_of_batch(loader_batch, batch_size) for loader_batch in batches)
        return dataclasses.replace(workload, validation=BatchSource(profiles))

    def _once_for_each_loader(self, role: str, batch: Any) -> tuple[Any, ...]:
        """Return the batch once for each loader that runs in turn, so that the step gets its `dataloader_idx`."""
        if role == "fit":
            return (batch,)
        loop = loop_of(self.request.trainer, role)
        return (batch,) * sequential_loader_count(loop)

    def _batch_size_of(self, role: str, batch: Any) -> int | None:
        """Return the number of samples in a real batch, using the size that the role's loaders declare as a hint."""
        loop = loop_of(self.request.trainer, role)
        form = form_of(batch, declared_batch_size(loop))
        if form is None:
            return batch_size_of(batch)
        return sample_count_in(batch, form)
