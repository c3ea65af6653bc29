"""What the monitor reads from a running Trainer, its process group and its DDP wrapper."""

from typing import Any

import torch
from lightning.pytorch import Trainer


def logger_step(trainer: Trainer) -> int:
    """The step that Lightning logs the user's metrics at. `global_step` differs: it counts each optimizer's steps."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the running batch ends in no optimizer step, so that Lightning logs nothing after it."""
    if trainer.accumulate_grad_batches == 1:
        return False
    return trainer.fit_loop._should_accumulate() and trainer.lightning_module.automatic_optimization


def may_have_asked_for_fp16(trainer: Trainer) -> bool:
    """Whether "bf16-mixed" may be a "16-mixed" that Lightning overwrote on a CPU. A plugin is taken as it is."""
    by_name = trainer._accelerator_connector._precision_plugin_flag is None
    return by_name and trainer.strategy.root_device.type == "cpu" and trainer.precision == "bf16-mixed"


def logged_metrics(trainer: Trainer) -> list[Any]:
    """The metric objects that training has passed to `self.log`, which Lightning resets after each epoch."""
    return [result.value for result in trainer.fit_loop.epoch_loop._results.values() if not result.is_tensor]


def default_store() -> Any:
    """The key-value store that the ranks met through. Using it is not a collective and touches no device."""
    return torch.distributed.distributed_c10d._get_default_store()


def has_rebuilt_buckets(ddp: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Whether DDP has replaced its buckets, which it does once. Nothing in Python refers to them."""
    return ddp._has_rebuilt_buckets


def is_last_batch(trainer: Any) -> bool:
    """Whether the running loop has come to the end of a loader. `Trainer.is_last_batch` is only for training."""
    if trainer.training:
        return bool(trainer.is_last_batch)
    return bool(getattr(getattr(trainer._active_loop, "batch_progress", None), "is_last_batch", False))
