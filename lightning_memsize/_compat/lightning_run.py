"""Private names for reading the state of a running Trainer, its process group and its DDP wrapper."""

from typing import Any

import torch
from lightning.pytorch import Trainer


def logger_step(trainer: Trainer) -> int:
    """Return the step at which Lightning logs the user's metrics.

    `global_step` differs, since it counts the steps of each optimizer.
    """
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_accumulating(trainer: Trainer) -> bool:
    """Return whether the running batch ends in no optimizer step, so that Lightning logs nothing after it."""
    if trainer.accumulate_grad_batches == 1:
        return False
    return trainer.fit_loop._should_accumulate() and trainer.lightning_module.automatic_optimization


def is_last_batch(trainer: Any) -> bool:
    """Return whether the running loop has come to the end of a loader. `Trainer.is_last_batch` is only for training."""
    if trainer.training:
        return bool(trainer.is_last_batch)
    # There may be no running loop, and the progress of prediction does not mark a last batch.
    progress = getattr(trainer._active_loop, "batch_progress", None)
    return bool(getattr(progress, "is_last_batch", False))


def may_have_asked_for_fp16(trainer: Trainer) -> bool:
    """Return whether the Trainer's "bf16-mixed" may be a "16-mixed" that Lightning overwrote on a CPU.

    Lightning does that only to a precision that was given by name, and takes a plugin as it is.
    """
    was_given_by_name = trainer._accelerator_connector._precision_plugin_flag is None
    if not was_given_by_name:
        return False
    return trainer.strategy.root_device.type == "cpu" and trainer.precision == "bf16-mixed"


def logged_metrics(trainer: Trainer) -> list[Any]:
    """Return the metric objects that training has passed to `self.log`, which Lightning resets after each epoch."""
    results = trainer.fit_loop.epoch_loop._results
    return [result.value for result in results.values() if not result.is_tensor]


def default_store() -> Any:
    """Return the key-value store that the ranks met through. Using it is not a collective and touches no device."""
    return torch.distributed.distributed_c10d._get_default_store()


def has_rebuilt_buckets(ddp: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Return whether DDP has replaced its buckets, which it does once. Nothing in Python refers to the buckets."""
    return ddp._has_rebuilt_buckets
