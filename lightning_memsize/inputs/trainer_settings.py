"""From a Trainer to a Job."""

import math
import sys
from typing import Any

from torch.utils.data import DataLoader

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.lightning_loaders import LIMITS, combined_loader, loop_of
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.records.job import Job, LoopSettings, RunProgress
from lightning_memsize.records.schedule import DEFAULT_EPOCHS, EpochProfile, PrefetchQueue
from lightning_memsize.records.target import Target
from lightning_memsize.units import Budget

_ARGUMENTS = ("gradient_clip_val", "gradient_clip_algorithm", "max_steps", "log_every_n_steps", "default_root_dir")


def job_of(trainer: Any, target: Target, budget: Budget | None) -> Job:
    """The Trainer's current run, without its data."""
    return Job(
        trainer.lightning_module,
        (),
        target,
        budget,
        trainer.state.fn.value,
        sanity_batches=int(min(trainer.num_sanity_val_steps, sys.maxsize)),
        precision=str(trainer.precision),
        precision_plugin=trainer.precision_plugin,
        parallelism=parallelism_of(trainer.strategy, trainer.world_size),
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        loop=loop_settings_of(trainer),
        progress=RunProgress("set-up"),
        gpu_index=trainer.strategy.root_device.index or 0,
    )


def loop_settings_of(trainer: Any) -> LoopSettings:
    # With a time-based interval the Trainer has no such attribute. Scaling multiplies it as it does accumulation.
    interval = getattr(trainer, "val_check_interval", None)
    every = trainer.check_val_every_n_epoch or 1
    writers = [each.interval for each in trainer.callbacks if is_a(each, "BasePredictionWriter")]
    weights_only = [getattr(each, "save_weights_only", False) for each in trainer.checkpoint_callbacks]
    return LoopSettings(
        {"max_epochs": trainer.max_epochs or DEFAULT_EPOCHS, **{name: getattr(trainer, name) for name in _ARGUMENTS}},
        getattr(trainer, "datamodule", None),
        tuple(trainer.callbacks),
        (trainer.train_dataloader, trainer.val_dataloaders),
        epoch=trainer.current_epoch,
        validates_between_steps=(
            interval % trainer.accumulate_grad_batches == 0 if isinstance(interval, int) else interval == 1.0
        ),
        step=trainer.global_step,
        known={role: _known_of(trainer, role) for role in LIMITS},
        validations=-interval if isinstance(interval, int) else 1 / (interval or 1) / every,
        keeps_predictions=bool(trainer.predict_loop.return_predictions or any(each.on_epoch for each in writers)),
        saves="nothing" if not weights_only else "weights" if all(weights_only) else "all",
        may_stop_early=(
            any(is_a(each, "EarlyStopping", "Timer") for each in trainer.callbacks)
            or (trainer.max_steps < 0 and trainer.max_epochs in (None, -1, DEFAULT_EPOCHS))
        ),
    )


def _known_of(trainer: Any, role: str) -> EpochProfile:
    """Once a loop has started it knows its loaders. Before that, only its limit can tell its length."""
    loop, limit = loop_of(trainer, role), getattr(trainer, LIMITS[role])
    combined = combined_loader(loop)
    # During the sanity check, the loop itself gives the length of that.
    counts = trainer.num_val_batches if role == "validation" else loop.max_batches
    counts = counts if combined is not None else limit if isinstance(limit, int) else 0
    count = max(counts, default=0) if isinstance(counts, list) else counts
    queues = tuple(filter(None, map(queue_of, combined.flattened))) if combined is not None else ()
    return EpochProfile(length=int(count) if 0 < count < math.inf else None, queues=queues)


def queue_of(loader: Any) -> PrefetchQueue | None:
    if not (isinstance(loader, DataLoader) and (vars(loader).get("num_workers") or vars(loader).get("pin_memory"))):
        return None
    return PrefetchQueue(loader.num_workers, loader.prefetch_factor or 0, loader.pin_memory)
