"""Workload: a Job together with the data to build it at any batch size."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize.inputs.batches import batch_size_of, has_dimension
from lightning_memsize.inputs.data.loader_profile import LoaderProfile, profile_of_batch
from lightning_memsize.inputs.data.loaders import BatchSource, Loaders, StreamError, batch_source_of, loaders_of
from lightning_memsize.inputs.data.reading import Unreadable, reading_data
from lightning_memsize.inputs.data.reloading import is_reloaded, with_later_epochs
from lightning_memsize.inputs.data.scan import ScanLimits
from lightning_memsize.inputs.trainer_settings import job_of
from lightning_memsize.isolation import seal
from lightning_memsize.records.batch_recipes import Resized
from lightning_memsize.records.edits import SetBatchSize
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Failure, Note, Omission, describe
from lightning_memsize.records.schedule import DEFAULT_EPOCHS
from lightning_memsize.records.target import Target
from lightning_memsize.rehearsal.options import DEFAULT_OPTIONS, RehearsalOptions
from lightning_memsize.units import Budget

VALIDATION = "validation"
"""The role of the validation loop inside `fit`. The main loop's role is the stage."""
_DEFAULT_SCAN = ScanLimits()


@dataclass(frozen=True)
class Workload:
    job: Job
    """The run as it was requested, with its worst batches."""
    main: BatchSource | None = None
    validation: BatchSource | None = None
    loaders: dict[str, Loaders] = dataclasses.field(default_factory=dict)
    """Those that were read, by role: the stage, or "validation"."""
    options: RehearsalOptions = DEFAULT_OPTIONS
    """How each of its jobs is to be rehearsed."""

    @property
    def batch_size(self) -> int | None:
        return self.main.size if self.main else None

    def replace(self, **fields: Any) -> Workload:
        """The same data under other fields of the Job."""
        return dataclasses.replace(self, job=dataclasses.replace(self.job, **fields))

    def with_options(self, **fields: Any) -> Workload:
        """Return the same run with other fields of its options."""
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **fields))

    def at(self, batch_size: int, accumulate: int | None = None) -> Job:
        """The Job at another batch size. Validation keeps its own."""
        if self.main is None or self.batch_size is None:
            raise ValueError("This workload has no batch size to change.")
        return dataclasses.replace(
            self.job.edited(SetBatchSize(self.batch_size, batch_size)),
            batches=self.main.batches(batch_size),
            batch_size=batch_size,
            accumulate_grad_batches=accumulate or self.job.accumulate_grad_batches,
        )


def workload_of(
    trainer: Trainer,
    target: Target,
    *,
    budget: Budget | None = None,
    example_batch: Any = None,
    consume_streams: bool = False,
    scan: ScanLimits = _DEFAULT_SCAN,
    resizing: bool = False,
    skipped: Collection[str] = (),
) -> Workload:
    """Read a run and its data, in a sealed process. `consume_streams` is for when no real run follows.

    With `example_batch` the loader that it stands for is left alone, unless it is needed for `resizing`. The loops
    with the `skipped` roles get no batches.
    """
    job = job_of(trainer, target, budget)
    options = RehearsalOptions(batch_is_adjustable=resizing)
    loaders: dict[str, Loaders] = {}
    notes: list[Note] = []
    scan = dataclasses.replace(scan, epochs=(job.schedule.epochs or DEFAULT_EPOCHS) if job.stage == "fit" else 1)

    def read(role: str, scan: ScanLimits) -> BatchSource | Failure:
        try:
            if scan.items == 0:
                raise StreamError("scan_items=0")
            if not (seal.is_enforced() or consume_streams):
                raise StreamError("this system cannot keep data code from writing files")
            with reading_data():
                found = loaders_of(trainer, role)
                batch_source = batch_source_of(found, scan, consume_streams=consume_streams)
        except (StreamError, Unreadable) as error:
            return Failure("stream", str(error))
        except Exception as error:
            return Failure("unreadable", describe(error))
        loaders[role] = found
        if not is_reloaded(trainer, role):
            return batch_source
        later = with_later_epochs(batch_source, trainer, role, scan)
        notes.extend([] if later else [Omission("reloaded")])
        return later or batch_source

    main: BatchSource | Failure | None
    if job.stage in skipped:
        main = None
    elif example_batch is None:
        main = read(job.stage, scan)
    else:
        main = _example_feed(example_batch, read(job.stage, ScanLimits(min(scan.items, 1))) if resizing else None)
    validates = job.stage == "fit" and trainer.enable_validation and VALIDATION not in skipped
    validation = read(VALIDATION, scan) if validates else None
    job = dataclasses.replace(job, notes=tuple(notes))
    if isinstance(validation, BatchSource):
        job = dataclasses.replace(job, validation_batches=validation.batches())
    elif validation is not None:
        job, validation = dataclasses.replace(job, validation_fallback=Omission("validation_unread")), None
    if not isinstance(main, BatchSource):
        return Workload(dataclasses.replace(job, unread=main), None, validation, loaders, options)
    job = dataclasses.replace(job, batches=main.batches(), batch_size=main.size)
    return Workload(job, main, validation, loaders, options)


def _example_feed(example: Any, real: BatchSource | Failure | None) -> BatchSource:
    """Batches like the example. When the `real` loader is to be resized, they follow its size."""
    count = batch_size_of(example)
    if not isinstance(real, BatchSource) or real.size is None:
        return BatchSource((profile_of_batch(example, count),))
    if has_dimension(example, real.size):
        return BatchSource((LoaderProfile(real.size, partial(Resized, example, count, real.size)),), most=real.most)
    return BatchSource((dataclasses.replace(profile_of_batch(example, count), size=real.size),), most=real.most)


def workload_of_job(job: Job, options: RehearsalOptions = DEFAULT_OPTIONS, batch_size: int | None = None) -> Workload:
    """The workload of a Job that has no loaders: other sizes cut or repeat its batch."""
    size = job.batch_size or batch_size or batch_size_of(job.batches)
    if not job.batches or size is None:
        return Workload(job, options=options)
    return Workload(job, BatchSource(tuple(profile_of_batch(batch, size) for batch in job.batches)), options=options)
