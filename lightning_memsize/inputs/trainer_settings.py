"""This module reads a Trainer's settings into a Job. It builds no loader, and reads no data."""

import math
import sys
from typing import Any, Literal

from torch.utils.data import DataLoader

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.lightning_loaders import LIMITS, combined_loader, loop_of
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.records.job import Job, LoopSettings, Ranks, RunProgress
from lightning_memsize.records.schedule import DEFAULT_EPOCHS, EpochProfile, PrefetchQueue
from lightning_memsize.records.target import Target
from lightning_memsize.units import Budget

# The arguments that a rehearsal's Trainer takes over as they are.
_COPIED_ARGUMENTS = (
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "max_steps",
    "log_every_n_steps",
    "default_root_dir",
)


def job_of(trainer: Any, target: Target, budget: Budget | None) -> Job:
    """Return the Trainer's current run, without its data."""
    return Job(
        module=trainer.lightning_module,
        batches=(),
        target=target,
        budget=budget,
        stage=trainer.state.fn.value,
        # Lightning holds "all of them" as infinity.
        sanity_batches=int(min(trainer.num_sanity_val_steps, sys.maxsize)),
        precision=str(trainer.precision),
        precision_plugin=trainer.precision_plugin,
        parallelism=parallelism_of(trainer.strategy, trainer.world_size),
        ranks=Ranks(trainer.global_rank, trainer.local_rank, trainer.node_rank),
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        loop=loop_settings_of(trainer),
        progress=RunProgress("set-up"),
        gpu_index=trainer.strategy.root_device.index or 0,
    )


def loop_settings_of(trainer: Any) -> LoopSettings:
    """Return what a rehearsal takes over from the Trainer, as it is now."""
    arguments = {"max_epochs": trainer.max_epochs or DEFAULT_EPOCHS}
    for name in _COPIED_ARGUMENTS:
        arguments[name] = getattr(trainer, name)
    # With a time-based interval the Trainer has no such attribute. Scaling multiplies it as it does accumulation.
    interval = getattr(trainer, "val_check_interval", None)
    return LoopSettings(
        arguments=arguments,
        datamodule=getattr(trainer, "datamodule", None),
        callbacks=tuple(trainer.callbacks),
        loaders=(trainer.train_dataloader, trainer.val_dataloaders),
        epoch=trainer.current_epoch,
        validates_between_steps=_validates_between_steps(trainer, interval),
        step=trainer.global_step,
        known={role: _known_epoch(trainer, role) for role in LIMITS},
        validations_per_epoch=_validations_per_epoch(trainer, interval),
        batches_between_validations=interval if isinstance(interval, int) else None,
        keeps_predictions=_keeps_predictions(trainer),
        saves=_checkpoint_contents(trainer),
        may_stop_early=_may_stop_early(trainer),
    )


def will_validate(trainer: Any) -> bool:
    """Return whether a fit ever runs its validation step. Some libraries switch that off by a very long interval."""
    if not trainer.enable_validation:
        return False
    interval = trainer.check_val_every_n_epoch or 1
    max_epochs = trainer.max_epochs or -1
    ends_before_validation = 0 < max_epochs < interval
    return trainer.num_sanity_val_steps != 0 or not ends_before_validation


def _validates_between_steps(trainer: Any, interval: float | None) -> bool:
    """Return whether validation always follows an optimizer step. An int `interval` counts batches, a float epochs."""
    if isinstance(interval, int):
        return interval % trainer.accumulate_grad_batches == 0
    return interval == 1.0


def _validations_per_epoch(trainer: Any, interval: float | None) -> float:
    """Return how often validation runs. An interval in time or in batches is taken for a whole epoch here."""
    share_of_epoch = interval if isinstance(interval, float) and interval > 0 else 1
    every_n_epochs = trainer.check_val_every_n_epoch or 1
    return 1 / share_of_epoch / every_n_epochs


def _keeps_predictions(trainer: Any) -> bool:
    """Return whether the predictions of all batches are kept, to be returned or written at the epoch's end."""
    if trainer.predict_loop.return_predictions:
        return True
    writers = [callback for callback in trainer.callbacks if is_a(callback, "BasePredictionWriter")]
    return any(writer.interval.on_epoch for writer in writers)


def _checkpoint_contents(trainer: Any) -> Literal["nothing", "weights", "all"]:
    """Return the most that any of the Trainer's checkpoint callbacks saves."""
    callbacks = trainer.checkpoint_callbacks
    if not callbacks:
        return "nothing"
    if all(getattr(callback, "save_weights_only", False) for callback in callbacks):
        return "weights"
    return "all"


def _may_stop_early(trainer: Any) -> bool:
    """Return whether a callback can end the run, or the user has set no limit and so will end it some other way."""
    has_stopping_callback = any(is_a(callback, "EarlyStopping", "Timer") for callback in trainer.callbacks)
    has_no_limit = trainer.max_steps < 0 and trainer.max_epochs in (None, -1, DEFAULT_EPOCHS)
    return has_stopping_callback or has_no_limit


def _known_epoch(trainer: Any, role: str) -> EpochProfile:
    """Return what the Trainer knows of a loop's epoch. Until the loop has its loaders, that is only its limit."""
    loop = loop_of(trainer, role)
    combined = combined_loader(loop)
    if combined is None:
        limit = getattr(trainer, LIMITS[role])
        # A float limit is a share of a length that is not known yet.
        if isinstance(limit, int):
            return EpochProfile(length=_as_length(limit))
        return EpochProfile()

    # During the sanity check, the validation loop's own `max_batches` is the length of that check.
    batches = trainer.num_val_batches if role == "validation" else loop.max_batches
    if isinstance(batches, list):
        batches = max(batches, default=0)
    queues = [queue_of(loader) for loader in combined.flattened]
    return EpochProfile(length=_as_length(batches), queues=tuple(queue for queue in queues if queue is not None))


def _as_length(batches: float) -> int | None:
    """Return one of Lightning's numbers of batches, or None if it is zero or, as for a stream, infinite."""
    if 0 < batches < math.inf:
        return int(batches)
    return None


def queue_of(loader: Any) -> PrefetchQueue | None:
    """Return the batches that a loader keeps ready, or None unless it is a DataLoader with workers or pinned memory."""
    if not isinstance(loader, DataLoader):
        return None
    # A subclass need not have called DataLoader's `__init__`.
    attributes = vars(loader)
    if not (attributes.get("num_workers") or attributes.get("pin_memory")):
        return None
    return PrefetchQueue(loader.num_workers, loader.prefetch_factor or 0, loader.pin_memory)
