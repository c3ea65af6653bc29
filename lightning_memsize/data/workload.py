"""Workload: a Job together with the data to build it at any batch size."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from lightning_memsize.batches import batch_size_of, has_dimension, rebatch
from lightning_memsize.data.loaders import Feed, Loaders, StreamError, feed_of, loaders_of
from lightning_memsize.data.scan import Scan, Supply, resize_share, supply_of_batch
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.isolation.copying import OneShotError
from lightning_memsize.records.job import Deferred, Job
from lightning_memsize.trainer.scaling import holders_of

if TYPE_CHECKING:
    import torch
    from lightning.pytorch import LightningModule, Trainer

    from lightning_memsize.records.target import Target
    from lightning_memsize.records.trace import Stage
    from lightning_memsize.units import Budget

STEPS = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
UNSEEN_VALIDATION = "Validation is not in these figures: its batches cannot be read before it runs."
_DEFAULT_SCAN = Scan()


@dataclass(frozen=True)
class Workload:
    job: Job
    """The run as it was requested, with its worst batches."""
    main: Feed | None = None
    validation: Feed | None = None
    unread: str | None = None
    """Why there is no batch yet, as a sentence."""
    loaders: dict[str, Loaders] = dataclasses.field(default_factory=dict)
    """Those that were read, by role: the stage, or "validation"."""

    @property
    def batch_size(self) -> int | None:
        return self.main.size if self.main else None

    def replace(self, **fields: Any) -> Workload:
        """The same data under other fields of the Job."""
        return dataclasses.replace(self, job=dataclasses.replace(self.job, **fields))

    def at(self, batch_size: int, accumulate: int | None = None) -> Job:
        """The Job at another batch size. Validation keeps its own."""
        if self.main is None or self.batch_size is None:
            raise ValueError(f"The batch size cannot be changed. {self.unread or 'The batch holds no tensor.'}")
        edit = partial(_set_batch_size, self.batch_size, batch_size, self.job.edit_module)
        return dataclasses.replace(
            self.job,
            batches=self.main.batches(batch_size),
            batch_size=batch_size,
            accumulate_grad_batches=accumulate or self.job.accumulate_grad_batches,
            edit_module=edit,
        )


def _set_batch_size(
    old: int, new: int, then: Callable[[torch.nn.Module], None] | None, module: torch.nn.Module
) -> None:
    """A step may read `self.batch_size`, so the stand-in gets what the real module would."""
    for holder in holders_of(old, module):
        holder["batch_size"] = new
    if then is not None:
        then(module)


def bare_job(trainer: Trainer, module: LightningModule, target: Target, budget: Budget | None) -> Job:
    """Everything but the data."""
    assert trainer.state.fn is not None
    return Job(
        module,
        (),
        target,
        budget,
        cast("Stage", trainer.state.fn.value),
        precision=str(trainer.precision),
        parallelism=parallelism_of(trainer.strategy, trainer.world_size),
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        trainer=trainer,
    )


def workload_of(
    trainer: Trainer,
    module: LightningModule,
    target: Target,
    *,
    budget: Budget | None = None,
    example_batch: Any = None,
    consume_streams: bool = False,
    scan: Scan = _DEFAULT_SCAN,
    resizing: bool = False,
) -> Workload:
    """Read a run at the seam, leaving its data as it was. `consume_streams` is for when no real run follows.

    With `example_batch` the loader that it stands for is left alone, unless it is needed for `resizing`.
    """
    job = bare_job(trainer, module, target, budget)
    if takes_iterator(module, job.stage):
        return Workload(job, unread=f"{STEPS[job.stage]} takes dataloader_iter, so it has no batch to rehearse on.")
    loaders: dict[str, Loaders] = {}

    def read(role: str, scan: Scan) -> Feed | str:
        try:
            if scan.items == 0:
                raise StreamError("scan_items=0")
            found = loaders_of(trainer, role)
            feed = feed_of(found, scan, consume_streams=consume_streams)
        except (StreamError, OneShotError) as error:
            return f"No batch can be read before the run starts, because {error}."
        except Exception as error:
            return f"No batch could be read before the run starts: {describe(error)}"
        loaders[role] = found
        return feed

    if example_batch is None:
        main = read(job.stage, scan)
    else:
        main = _example_feed(example_batch, read(job.stage, Scan(min(scan.items, 1))) if resizing else None)
    validation = read("validation", scan) if job.stage == "fit" and trainer.enable_validation else None
    if isinstance(validation, Feed):
        job = dataclasses.replace(job, validation_batches=validation.batches())
    elif validation is not None:
        job, validation = dataclasses.replace(job, notes=(UNSEEN_VALIDATION,)), None
    if isinstance(main, str):
        return Workload(job, None, validation, main, loaders)
    job = dataclasses.replace(job, batches=main.batches(), batch_size=main.size)
    return Workload(job, main, validation, None, loaders)


def _example_feed(example: Any, real: Feed | str | None) -> Feed:
    """When the loader is to be resized, the example follows its size."""
    count = batch_size_of(example)
    if not isinstance(real, Feed) or real.size is None:
        return Feed((supply_of_batch(example, count),))
    if has_dimension(example, real.size):
        return Feed((Supply(real.size, partial(resize_share, example, count, real.size)),), most=real.most)
    return Feed((dataclasses.replace(supply_of_batch(example, count), size=real.size),), most=real.most)


def workload_of_job(job: Job, batch_size: int | None = None) -> Workload:
    """For a Job that has no loaders: other sizes cut or repeat its batch."""
    size = job.batch_size or batch_size or batch_size_of(job.batches)
    if not job.batches or size is None:
        return Workload(job)
    supplies = [Supply(size, partial(_rebatch, batch, size)) for batch in job.batches]
    return Workload(job, Feed(tuple(supplies)))


def _rebatch(batch: Any, size: int, new_size: int | None) -> Any:
    return rebatch(batch.build() if isinstance(batch, Deferred) else batch, size, new_size or size)


def takes_iterator(module: LightningModule, stage: str) -> bool:
    return "dataloader_iter" in inspect.signature(getattr(module, STEPS[stage])).parameters


def describe(error: BaseException) -> str:
    """An exception as the end of a sentence."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0].rstrip('.')}." if lines else f"{type(error).__name__}."
