"""The Trainer that the rehearsed module sees: like the user's, but it logs and saves nothing, and is never fitted.

`package` is `lightning.pytorch` or `pytorch_lightning`, whichever the user's module is built on.
"""

import copy
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_steps import entry_point_loader
from lightning_memsize._compat.patching import answer, ignore, patch
from lightning_memsize.records.job import Job, Ranks
from lightning_memsize.records.schedule import DEFAULT_EPOCHS
from lightning_memsize.rehearsal.frames import reader_of
from lightning_memsize.rehearsal.loops.position import RunPosition
from lightning_memsize.rehearsal.ranks.reads import RankReads

BATCHES_PER_EPOCH = 100_000
"""The length that the fake Trainer gives for an epoch.

A learning rate schedule of any length will do for a rehearsal. Asking the real Trainer would make it build and cache
its loader.
"""

_HOOKS_IN_A_STEP = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
# These precision plugins work only with a strategy of their own.
_STRATEGY_PRECISIONS = ("FSDPPrecision", "DeepSpeedPrecision", "XLAPrecision")

# The attributes of the user's Trainer are never freed, since they lead to tensors on the GPU.
_real_attributes: list[dict[str, Any]] = []


class _LoaderStandIn:
    """What a hook gets for a loader. It has the loader's attributes, if that was read, but cannot be gone through.

    It has a length in any case, for a schedule that is worked out from that.
    """

    def __init__(self, loader: Any = None) -> None:
        vars(self)["loader"] = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.loader, name, value)

    def __len__(self) -> int:
        return BATCHES_PER_EPOCH

    def __iter__(self) -> NoReturn:
        raise TypeError("a rehearsal does not go through a loader")


def _stand_ins_for(job: Job, role: str) -> Any:
    """Return stand-ins for a role's loaders in their structure, or None if those were not read."""
    if role not in job.loaders:
        return None
    loaders = job.loaders[role]
    return loaders.arranged([_LoaderStandIn(loader) for loader in loaders.each])


def fake_trainer(
    package: ModuleType, job: Job, run_position: RunPosition, rank_reads: RankReads, on_hook: Callable[..., None]
) -> Any:
    """Return a Trainer with the job's settings, whose epoch and step are those of `run_position`.

    `on_hook` is called for each callback hook that Lightning calls inside a step, with the hook's name and the
    arguments that follow the Trainer and the module.
    """
    if job.loop is None:
        arguments = {"max_epochs": DEFAULT_EPOCHS, "max_steps": -1}
    else:
        arguments = job.loop.arguments
    trainer_class = _trainer_class(package, job, run_position, rank_reads, arguments["max_steps"])
    with patch(Effect.NO_ENTRY_POINTS, *entry_point_loader(package), answer([])):
        trainer = trainer_class(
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
    # The constructor would refuse some plugins on a CPU.
    trainer.strategy.precision_plugin = _precision_plugin(package, job)
    trainer.callbacks = [_forwarding_callback(package, on_hook)]
    trainer.callback_metrics = {}
    trainer.fit_loop.setup_data = ignore
    return trainer


def _trainer_class(
    package: ModuleType, job: Job, run_position: RunPosition, rank_reads: RankReads, max_steps: int
) -> type:
    """Return a subclass of the package's Trainer that answers for this job. `max_steps` is as Lightning takes it."""
    training_loader = None
    validation_loaders = None
    if job.loop is not None:
        training_loader, validation_loaders = job.loop.loaders
    if training_loader is None:
        training_loader = _stand_ins_for(job, "fit") or _LoaderStandIn()
    if validation_loaders is None:
        validation_loaders = _stand_ins_for(job, "validation")
    ranks = job.ranks or Ranks()

    class FakeTrainer(package.Trainer):  # type: ignore[name-defined]
        estimated_stepping_batches = max_steps if max_steps > 0 else BATCHES_PER_EPOCH
        world_size = job.parallelism.world_size
        num_devices = job.parallelism.world_size
        node_rank = ranks.node_rank
        save_checkpoint = ignore
        # This hides Lightning's read-only property, so that the instance can have a plain dict.
        callback_metrics: Any = None

        @property
        def global_rank(self) -> int:
            rank_reads.note_number(reader_of("global_rank"))
            return ranks.global_rank

        @property
        def local_rank(self) -> int:
            rank_reads.note_number(reader_of("local_rank"))
            return ranks.local_rank

        @property
        def is_global_zero(self) -> bool:
            rank_reads.note_whether_first(reader_of("is_global_zero"))
            return ranks.global_rank == 0

        @property
        def train_dataloader(self) -> Any:
            return training_loader

        @property
        def val_dataloaders(self) -> Any:
            return validation_loaders

        # RunPosition counts frames to find the code that reads the next two, so both must call it directly.

        @property
        def is_last_batch(self) -> bool:
            return run_position.is_last_batch()

        @property
        def current_epoch(self) -> int:
            return run_position.current_epoch()

        @property
        def global_step(self) -> int:
            return run_position.global_step(self.steps_done)

        @property
        def steps_done(self) -> int:
            """The number of optimizer steps that the rehearsal has really taken."""
            return super().global_step

    return FakeTrainer


def _forwarding_callback(package: ModuleType, on_hook: Callable[..., None]) -> Any:
    """Return a callback that passes the hooks inside a step on to `on_hook`."""

    def method_for(name: str) -> Callable[..., None]:
        def forward_hook(self: Any, trainer: Any, module: Any, *args: Any) -> None:
            on_hook(name, *args)

        return forward_hook

    methods = {name: method_for(name) for name in _HOOKS_IN_A_STEP}
    callback_class = type("Listener", (package.Callback,), methods)
    return callback_class()


def take_place_of(real: Any, fake: Any) -> None:
    """Have the user's Trainer answer as the fake one does, for code that knows it by a global name."""
    _real_attributes.append(vars(real))
    real.__dict__ = vars(fake)
    real.__class__ = type(fake)


def _precision_plugin(package: ModuleType, job: Job) -> Any:
    """Return a copy of the user's precision plugin if that suits the job, or else one of Lightning's."""
    users_plugin = job.precision_plugin
    has_the_precision = users_plugin is not None and users_plugin.precision == job.precision
    if has_the_precision and not is_a(users_plugin, *_STRATEGY_PRECISIONS):
        plugin = copy.copy(users_plugin)
    else:
        plugin = _standard_precision_plugin(package, job.precision)
    if isinstance(plugin, package.plugins.MixedPrecision):
        # A GradScaler holds only scalars, and unscales in place.
        plugin.scaler = None
        # MPS is rehearsed under the CPU's autocast.
        plugin.device = "cuda" if job.target.kind == "cuda" else "cpu"
    return plugin


def _standard_precision_plugin(package: ModuleType, precision: str) -> Any:
    plugins = package.plugins
    if precision.endswith("-mixed"):
        # For "16-mixed", the constructor would build a GradScaler.
        plugin = plugins.MixedPrecision("bf16-mixed", "cpu")
        plugin.precision = precision
        return plugin
    if precision in ("16-true", "bf16-true"):
        return plugins.HalfPrecision(precision)
    plugin_classes = {"32-true": plugins.Precision, "64-true": plugins.DoublePrecision}
    return plugin_classes[precision]()


def local_environment(package: ModuleType) -> Any:
    """Return the plugin that keeps a Trainer from looking for SLURM and starting MPI."""
    environments = importlib.import_module(f"{package.__name__}.plugins.environments")
    return environments.LightningEnvironment()
