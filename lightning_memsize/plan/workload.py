"""A Workload is a Job together with the data to build that job at any batch size."""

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
from lightning_memsize.inputs.data.scan_order import ScanLimits
from lightning_memsize.inputs.trainer_settings import job_of, will_validate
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
"""The role of the validation loop inside `fit`. A role names a loop, and the main loop's role is the stage."""
_DEFAULT_SCAN = ScanLimits()


@dataclass(frozen=True)
class Workload:
    """A run, with what is known of its data. A search asks it for the same job at other batch sizes."""

    job: Job
    """The run as it was requested, with its worst batches."""
    main: BatchSource | None = None
    """The source of the main loop's batches, or None if they were not read."""
    validation: BatchSource | None = None
    """The source of the batches for the validation inside `fit`, or None if there is none or they were not read."""
    loaders: dict[str, Loaders] = dataclasses.field(default_factory=dict)
    """The loaders that were read and can still be resized, by role."""
    options: RehearsalOptions = DEFAULT_OPTIONS
    """How each job of this workload is to be rehearsed."""
    scan: ScanLimits = dataclasses.field(default_factory=ScanLimits)
    """How much of each dataset was to be read."""

    @property
    def batch_size(self) -> int | None:
        """The main loop's batch size as it was requested, if that is known."""
        return None if self.main is None else self.main.size

    @property
    def batch_sources(self) -> dict[str, BatchSource]:
        """The source of batches of each role that has one."""
        sources = {self.job.stage: self.main, VALIDATION: self.validation}
        return {role: source for role, source in sources.items() if source is not None}

    def with_source(self, role: str, source: BatchSource) -> Workload:
        """Return the same run with one role's batches from this source."""
        if role == VALIDATION:
            return dataclasses.replace(self, validation=source).replace(validation_batches=source.batches())
        return dataclasses.replace(self, main=source).replace(batches=source.batches(), batch_size=source.size)

    def loop_alone(self, role: str) -> Workload:
        """Return a workload that has only this role's loop. The validation of a fit becomes a run of `validate`."""
        alone = dataclasses.replace(self, validation=None).replace(validation_batches=(), validation_fallback=None)
        if role != VALIDATION:
            return alone
        progress = self.job.progress._replace(batch_is_transferred=False)
        return alone.replace(stage="validate", progress=progress).with_source("validate", self.batch_sources[role])

    def replace(self, **fields: Any) -> Workload:
        """Return the same data with other values in these fields of the job."""
        return dataclasses.replace(self, job=dataclasses.replace(self.job, **fields))

    def with_options(self, **fields: Any) -> Workload:
        """Return the same run with other values in these fields of its options."""
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **fields))

    def at(self, batch_size: int, accumulate: int | None = None) -> Job:
        """Return the job at another batch size, and with other gradient accumulation if that is given.

        Validation keeps its own batch size.
        """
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
    """Read a Trainer's run and its data. This runs the user's data code, and so belongs in a sealed process.

    A loop whose loaders cannot be read gets no batches, and the job says why.

    Args:
        trainer: The Trainer, with its module and data attached.
        target: The device to plan for.
        budget: The user's budget, if there is one.
        example_batch: A batch that stands for the main loop's. Its loader is then left alone, unless `resizing`.
        consume_streams: Whether a batch may be taken from a stream. That is for when no real run follows.
        scan: How much of each dataset to read in search of the worst batch.
        resizing: Whether the caller may change the batch size.
        skipped: The roles of the loops that get no batches.
    """
    job = job_of(trainer, target, budget)
    epochs = 1
    if job.stage == "fit":
        epochs = job.schedule.epochs or DEFAULT_EPOCHS
    scan = dataclasses.replace(scan, epochs=epochs)
    reader = _LoaderReader(trainer, consume_streams=consume_streams)

    main: BatchSource | Failure | None
    if job.stage in skipped:
        main = None
    elif example_batch is None:
        main = reader.read(job.stage, scan)
    elif resizing:
        # The example gives the shapes, so the loader is read only for its batch size and its length.
        main = _source_like(example_batch, reader.read(job.stage, ScanLimits(0 if scan.items == 0 else 1)))
    else:
        main = _source_like(example_batch, None)

    validation = None
    if job.stage == "fit" and will_validate(trainer) and VALIDATION not in skipped:
        validation = reader.read(VALIDATION, scan)

    # An example stands for the main loop's batches, whatever becomes of its loader.
    followed_loaders = dict(reader.loaders)
    if example_batch is not None:
        followed_loaders.pop(job.stage, None)
    job = dataclasses.replace(job, notes=tuple(reader.notes), loaders=followed_loaders)
    options = RehearsalOptions(batch_is_adjustable=resizing)
    workload = Workload(job, loaders=reader.loaders, options=options, scan=scan)
    return _with_main(_with_validation(workload, validation), main)


class _LoaderReader:
    """Reads the loaders of a Trainer's loops, and collects those loaders and the notes on them."""

    def __init__(self, trainer: Trainer, *, consume_streams: bool) -> None:
        self._trainer = trainer
        self._consume_streams = consume_streams
        self.loaders: dict[str, Loaders] = {}
        self.notes: list[Note] = []

    def read(self, role: str, scan: ScanLimits) -> BatchSource | Failure:
        """Return the source of one loop's batches, or the reason why its loaders cannot be read ahead of the run."""
        if scan.items == 0:
            return Failure("stream", "scan_items=0")
        if not (seal.is_enforced() or self._consume_streams):
            return Failure("stream", "this system cannot keep data code from writing files")
        try:
            with reading_data():
                loaders = loaders_of(self._trainer, role)
                batch_source = batch_source_of(loaders, scan, consume_streams=self._consume_streams)
        except (StreamError, Unreadable) as error:
            return Failure("stream", str(error))
        except Exception as error:
            return Failure("unreadable", describe(error))
        self.loaders[role] = loaders

        if not is_reloaded(self._trainer, role):
            return batch_source
        over_all_epochs = with_later_epochs(batch_source, self._trainer, role, scan)
        if over_all_epochs is None:
            self.notes.append(Omission("reloaded"))
            return batch_source
        return over_all_epochs


def _source_like(example: Any, real_source: BatchSource | Failure | None) -> BatchSource:
    """Return a source of batches like the example. Given the real loader's source, they follow that loader's size."""
    example_size = batch_size_of(example)
    if not isinstance(real_source, BatchSource) or real_source.size is None:
        return BatchSource((profile_of_batch(example, example_size),))

    loader_size = real_source.size
    if has_dimension(example, loader_size):
        profile = LoaderProfile(loader_size, partial(Resized, example, example_size, loader_size))
    else:
        # The example is not of the loader's size, so at any size a batch has the samples that the loader would give.
        profile = dataclasses.replace(profile_of_batch(example, example_size), size=loader_size)
    return BatchSource((profile,), most=real_source.most)


def _with_validation(workload: Workload, source: BatchSource | Failure | None) -> Workload:
    """Give the workload its validation batches, or a note if they could not be read."""
    if source is None:
        return workload
    if isinstance(source, Failure):
        return workload.replace(validation_fallback=Omission("validation_unread"))
    return workload.with_source(VALIDATION, source)


def _with_main(workload: Workload, source: BatchSource | Failure | None) -> Workload:
    """Give the workload its main loop's batches, or the reason why it has none."""
    if not isinstance(source, BatchSource):
        return workload.replace(unread=source)
    return workload.with_source(workload.job.stage, source)


def workload_of_job(job: Job, options: RehearsalOptions = DEFAULT_OPTIONS, batch_size: int | None = None) -> Workload:
    """Return the workload of a job that has no loaders. Other sizes are made by cutting or repeating the job's batches.

    `batch_size` is used if the job has none. Without either, the size is read from the batches.
    """
    size = job.batch_size or batch_size or batch_size_of(job.batches)
    if not job.batches or size is None:
        return Workload(job, options=options)
    profiles = tuple(profile_of_batch(batch, size) for batch in job.batches)
    return Workload(job, BatchSource(profiles), options=options)
