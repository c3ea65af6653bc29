"""From a Trainer to a Job."""

import sys
from typing import Any

from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.records.job import Job, LoopSettings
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
        parallelism=parallelism_of(trainer.strategy, trainer.world_size),
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        loop=loop_settings_of(trainer),
        run_device=str(trainer.strategy.root_device),
    )


def loop_settings_of(trainer: Any) -> LoopSettings:
    # With a time-based interval the Trainer has no such attribute. Scaling multiplies it as it does accumulation.
    interval = getattr(trainer, "val_check_interval", None)
    return LoopSettings(
        {"max_epochs": trainer.max_epochs or 1000, **{name: getattr(trainer, name) for name in _ARGUMENTS}},
        trainer.precision_plugin,
        getattr(trainer, "datamodule", None),
        tuple(trainer.callbacks),
        (trainer.train_dataloader, trainer.val_dataloaders),
        epoch=trainer.current_epoch,
        validates_between_steps=(
            interval % trainer.accumulate_grad_batches == 0 if isinstance(interval, int) else interval == 1.0
        ),
    )
