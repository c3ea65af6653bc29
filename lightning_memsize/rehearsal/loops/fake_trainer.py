"""The Trainer that the rehearsed module sees: like the user's, but it logs and saves nothing, and is never fitted."""

import copy
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_steps import entry_point_loader
from lightning_memsize._compat.patching import answer, ignore, patch
from lightning_memsize.records.job import Job
from lightning_memsize.records.schedule import DEFAULT_EPOCHS
from lightning_memsize.rehearsal.loops.position import RunPosition

# Any schedule is long enough for a rehearsal. Asking the real Trainer would make it build and cache its loader.
BATCHES_PER_EPOCH = 100_000
_HOOKS_IN_A_STEP = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")

# They are never freed, since they lead to tensors on the GPU.
_real_attributes: list[dict[str, Any]] = []


class _Length:
    """In place of a loader that is not built yet, for a schedule that is worked out from its length."""

    def __len__(self) -> int:
        return BATCHES_PER_EPOCH


def fake_trainer(package: ModuleType, job: Job, run_position: RunPosition, on_hook: Callable[..., None]) -> Any:
    """`on_hook` gets the name and the last arguments of each callback hook that Lightning calls inside a step."""
    arguments = job.loop.arguments if job.loop else {"max_epochs": DEFAULT_EPOCHS, "max_steps": -1}
    training, validation = job.loop.loaders if job.loop else (None, None)

    class FakeTrainer(package.Trainer):  # type: ignore[name-defined]
        estimated_stepping_batches = arguments["max_steps"] if arguments["max_steps"] > 0 else BATCHES_PER_EPOCH
        world_size = num_devices = job.parallelism.world_size
        save_checkpoint = ignore
        train_dataloader = property(lambda self: _Length() if training is None else training)
        val_dataloaders = property(lambda self: validation)
        callback_metrics: Any = None
        is_last_batch = property(lambda self: run_position.is_last_batch())

        @property
        def current_epoch(self) -> int:
            return run_position.epoch()

        @property
        def steps_done(self) -> int:
            return super().global_step

        @property
        def global_step(self) -> int:
            return run_position.step(self.steps_done)

    def passing_on(name: str) -> Callable[..., None]:
        return lambda self, trainer, module, *args: on_hook(name, *args)

    listener = type("Listener", (package.Callback,), {name: passing_on(name) for name in _HOOKS_IN_A_STEP})
    with patch(Effect.NO_ENTRY_POINTS, *entry_point_loader(package), answer([])):
        trainer = FakeTrainer(
            accelerator="cpu",
            strategy=package.strategies.SingleDeviceStrategy("cpu"),
            plugins=[local_environment(package)],
            logger=package.loggers.logger.DummyLogger(),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            accumulate_grad_batches=job.accumulate_grad_batches,
            **arguments,
        )
    # Not through the constructor, which refuses some plugins on a CPU.
    trainer.strategy.precision_plugin = _precision(package, job)
    trainer.callbacks, trainer.callback_metrics = [listener()], {}
    trainer.fit_loop.setup_data = ignore
    return trainer


def take_place_of(real: Any, fake: Any) -> None:
    """Have the user's Trainer answer as the fake one does, for code that knows it by a global name."""
    _real_attributes.append(vars(real))
    real.__dict__ = vars(fake)
    real.__class__ = type(fake)


def _precision(package: ModuleType, job: Job) -> Any:
    plugins = package.plugins
    own = job.precision_plugin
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


def local_environment(package: ModuleType) -> Any:
    """The plugin that keeps a Trainer from looking for SLURM and starting MPI."""
    return importlib.import_module(f"{package.__name__}.plugins.environments").LightningEnvironment()
