"""The workloads of a live Trainer, before its run and during it. All of them are read in a sealed process."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from lightning_memsize._compat.lightning_loaders import count_turns, declared_batch_size, loop_of
from lightning_memsize.inputs.batches import batch_size_of
from lightning_memsize.inputs.cutting.forms import form_of, size_in
from lightning_memsize.inputs.data.loader_profile import profile_of_batch
from lightning_memsize.inputs.data.loaders import BatchSource
from lightning_memsize.inputs.trainer_settings import loop_settings_of
from lightning_memsize.plan.trainer.request import PlanRequest
from lightning_memsize.plan.trainer.scaling import Scaling
from lightning_memsize.plan.workload import VALIDATION, Workload, workload_of, workload_of_job
from lightning_memsize.records.job import RunProgress
from lightning_memsize.records.notes import Failure, Omission
from lightning_memsize.records.target import Target


@dataclass(frozen=True)
class Workloads:
    """Nothing that is read from the data outlives its process. So planning during the run reads again what it needs."""

    request: PlanRequest
    target: Target
    precision: str | None = None
    """In place of the Trainer's own."""
    scaling: Scaling | None = None
    """Set once loaders have been resized."""

    def with_batches(self, arrived: Mapping[str, Any]) -> Workload:
        """Return the run with a real batch in place of the loader, for each role that has one.

        A batch of None stands for a main loop that has yet to start. Validation, whose sanity check comes first, is
        then planned as a run of its own.
        """
        if not arrived:
            return self._as_requested()
        stage, trainer = self.request.stage, self.request.trainer
        workload = self._as_requested(skipped=arrived)
        progress = RunProgress("sanity check" if trainer.sanity_checking else "main loop")
        workload = workload.replace(loop=loop_settings_of(trainer), progress=progress)
        # No loader can be resized any more.
        workload = replace(workload, loaders={})
        if stage in arrived and arrived[stage] is None:
            return self._of_batch(workload.replace(stage="validate"), VALIDATION, arrived[VALIDATION])
        if stage in arrived:
            workload = replace(self._of_batch(workload, stage, arrived[stage]), validation=workload.validation)
        if VALIDATION in arrived:
            batches, size = self._for_each_loader(VALIDATION, arrived[VALIDATION])
            workload = workload.replace(validation_batches=batches, validation_fallback=Omission("validation_unread"))
            workload = replace(
                workload, validation=BatchSource(tuple(profile_of_batch(batch, size) for batch in batches))
            )
        return workload

    def without_data(self, cause: Failure) -> Workload:
        workload = self._as_requested(skipped=(self.request.stage, VALIDATION))
        validates = self.request.stage == "fit" and self.request.trainer.enable_validation
        return workload.replace(unread=cause, validation_fallback=Omission("validation_unread") if validates else None)

    def for_one_batch(self, role: str, batch: Any) -> Workload:
        """Return the step on this batch alone."""
        workload = self._as_requested(skipped=(self.request.stage, VALIDATION))
        workload = workload.replace(loop=loop_settings_of(self.request.trainer), progress=RunProgress("main loop"))
        workload = workload.with_options(first_steps_only=True)
        return self._of_batch(workload.replace(stage="validate") if role == VALIDATION else workload, role, batch)

    def _as_requested(self, skipped: Collection[str] = ()) -> Workload:
        options = self.request.options
        with self.scaling.suspended() if self.scaling else nullcontext():
            workload = workload_of(
                self.request.trainer,
                self.target,
                budget=options.budget,
                example_batch=options.example_batch,
                scan=options.scan,
                resizing=options.scales,
                skipped=skipped,
            )
        return workload.replace(precision=self.precision) if self.precision else workload

    def _of_batch(self, workload: Workload, role: str, batch: Any) -> Workload:
        batches, size = self._for_each_loader(role, batch)
        progress = workload.job.progress._replace(batch_is_transferred=True)
        job = replace(workload.job, batches=batches, batch_size=size, progress=progress)
        return workload_of_job(job, workload.options)

    def _for_each_loader(self, role: str, batch: Any) -> tuple[tuple[Any, ...], int | None]:
        """Return the batch once for each loader that takes a turn, for the step's `dataloader_idx`, and its size."""
        loop = loop_of(self.request.trainer, role)
        form = form_of(batch, declared_batch_size(loop))
        size = size_in(batch, form) if form else batch_size_of(batch)
        return (batch,) * (1 if role == "fit" else count_turns(loop)), size
