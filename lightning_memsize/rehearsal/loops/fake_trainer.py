"""The Trainer that a stand-in sees: built like the user's, but it logs nothing, saves nothing and is never fitted."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.lightning_steps import entry_point_loader
from lightning_memsize.isolation.copying import sharing_copy
from lightning_memsize.process.effects import Effect
from lightning_memsize.process.patching import answer, ignore, patch
from lightning_memsize.records.job import Job

# Any schedule is long enough for a rehearsal. Asking the real Trainer would make it build and cache its loader.
BATCHES_PER_EPOCH = 100_000


class _Length:
    """In place of a loader that is not built yet, for a schedule that is worked out from its length."""

    def __len__(self) -> int:
        return BATCHES_PER_EPOCH


def _or_length(loader: Any) -> Any:
    return _Length() if loader is None else loader


def fake_trainer(package: ModuleType, job: Job, before_update: Callable[[], None]) -> Any:
    real: Any = job.trainer

    class FakeTrainer(package.Trainer):  # type: ignore[name-defined]
        estimated_stepping_batches = real.max_steps if real and real.max_steps > 0 else BATCHES_PER_EPOCH
        world_size = num_devices = job.parallelism.world_size
        save_checkpoint = ignore
        # The real ones exist only from the first batch on.
        train_dataloader = property(lambda self: _or_length(sharing_copy(real and real.train_dataloader)))
        val_dataloaders = property(lambda self: sharing_copy(real and real.val_dataloaders))

    class Listener(package.Callback):  # type: ignore[name-defined]
        def on_before_optimizer_step(self, *args: Any) -> None:
            before_update()

    # Named outright, or the Trainer would look for SLURM and start MPI.
    environment = importlib.import_module(f"{package.__name__}.plugins.environments").LightningEnvironment()
    with patch(Effect.NO_ENTRY_POINTS, *entry_point_loader(package), answer([])):
        trainer = FakeTrainer(
            accelerator="cpu",
            strategy=package.strategies.SingleDeviceStrategy("cpu"),
            plugins=[environment, _precision(package, job)],
            logger=package.loggers.logger.DummyLogger(),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            accumulate_grad_batches=job.accumulate_grad_batches,
            gradient_clip_val=real.gradient_clip_val if real else None,
            gradient_clip_algorithm=real.gradient_clip_algorithm if real else None,
            max_epochs=real.max_epochs if real and real.max_epochs else 1000,
            max_steps=real.max_steps if real else -1,
            log_every_n_steps=real.log_every_n_steps if real else 50,
            default_root_dir=real.default_root_dir if real else None,
        )
    trainer.callbacks = [Listener()]
    trainer.fit_loop.setup_data = ignore
    return trainer


def _precision(package: ModuleType, job: Job) -> Any:
    plugins = package.plugins
    own = job.trainer.precision_plugin if job.trainer else None
    tied_to_strategy = is_a(own, "FSDPPrecision", "DeepSpeedPrecision", "XLAPrecision")
    if own is not None and own.precision == job.precision and not tied_to_strategy:
        plugin = copy.copy(own)
    elif job.precision.endswith("-mixed"):
        plugin = plugins.MixedPrecision("bf16-mixed", "cpu")
        plugin.precision = job.precision
    elif job.precision in ("16-true", "bf16-true"):
        plugin = plugins.HalfPrecision(job.precision)
    else:
        plugin = {"32-true": plugins.Precision, "64-true": plugins.DoublePrecision}[job.precision]()
    if isinstance(plugin, plugins.MixedPrecision):
        # A GradScaler holds only scalars, and unscales in place. MPS is rehearsed under the CPU's autocast.
        plugin.scaler, plugin.device = None, "cuda" if job.target.kind == "cuda" else "cpu"
    return plugin


def visible_device(job: Job) -> torch.device:
    """The device that stand-ins claim to be on."""
    if job.target.kind != "cuda":
        return torch.device("cpu")
    root = job.trainer.strategy.root_device if job.trainer else None
    return torch.device("cuda", (root.index or 0) if root and root.type == "cuda" else 0)
