"""A Trainer that believes it has the hardware it asked for, stays on the CPU, and stops before it trains."""

import importlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import Any, NoReturn

import torch

from lightning_memsize._compat.lightning_script import AFTER_SETUP_HOOKS
from lightning_memsize._compat.patching import ignore
from lightning_memsize.callback import MemSizeCallback
from lightning_memsize.cli.script.hardware import Hardware, plugins_of
from lightning_memsize.rehearsal.loops.fake_trainer import local_environment
from lightning_memsize.rehearsal.ranks.fake_group import fake_ranks

OnReady = Callable[[Any, MemSizeCallback | None], NoReturn]

# Lightning builds these strategies' weights on the meta device under `init_module(empty_init=True)`.
_META_INIT = ("fsdp", "model_parallel")


def fake_hardware_arguments(
    arguments: dict[str, Any], hardware: Hardware, package: ModuleType, on_ready: OnReady
) -> dict[str, Any]:
    """Trainer's hardware arguments, changed so that any machine accepts them and no process is launched."""
    plugins = [plugin for plugin in plugins_of(arguments) if isinstance(plugin, package.plugins.LayerSync)]
    precision, plugin = hardware.precision, hardware.precision_plugin
    if str(precision) in ("16", "16-mixed"):
        # Given the name, Lightning would see the CPU and turn it into bf16-mixed.
        precision, plugin = None, package.plugins.MixedPrecision("16-mixed", "cuda", torch.GradScaler(enabled=False))
    return {
        **arguments,
        "accelerator": "cpu",
        "devices": hardware.devices,
        "num_nodes": hardware.num_nodes,
        "strategy": _strategy(hardware, plugin, package, on_ready),
        "precision": precision,
        "plugins": [local_environment(package), *plugins],
    }


def _strategy(hardware: Hardware, plugin: Any, package: ModuleType, on_ready: OnReady) -> Any:
    """Rank 0 of the planned run, so that a script which divides its batch by `trainer.world_size` gets it right."""

    distributed = hardware.parallelism.kind != "single"
    # Lightning goes by the class when it adds a DistributedSampler, and when it accepts a compiled module.
    base: Any = package.strategies.DDPStrategy if distributed else package.strategies.SingleDeviceStrategy

    class PlanningStrategy(base):
        launcher = None
        if plugin is not None:  # Kept from the Trainer's constructor, which refuses some on a CPU.
            precision_plugin = property(lambda self: plugin, ignore)

        def __init__(self) -> None:
            super().__init__()
            self.cleanup = ExitStack()
            self.own_callback: MemSizeCallback | None = None

        @contextmanager
        def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
            on_meta = empty_init and hardware.parallelism.kind in _META_INIT
            with torch.device("meta") if on_meta else nullcontext(), self.precision_plugin.tensor_init_context():
                yield

        def setup_environment(self) -> None:
            trainer = self.lightning_module.trainer
            self.own_callback = next((each for each in trainer.callbacks if isinstance(each, MemSizeCallback)), None)
            _disarm(trainer, package, self.cleanup)
            if distributed:
                self.cleanup.enter_context(fake_ranks(self.world_size, ignore))

        def barrier(self, name: str | None = None) -> None:
            if name == AFTER_SETUP_HOOKS:
                self.setup(self.lightning_module.trainer)

        def setup(self, trainer: Any) -> None:
            on_ready(trainer, self.own_callback)

        def set_world_ranks(self) -> None:
            if distributed:
                self.cluster_environment.set_world_size(hardware.parallelism.world_size)

        def teardown(self) -> None:
            self.cleanup.close()

        def broadcast(self, obj: Any, src: int = 0) -> Any:
            return obj

        def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            return tensor

    return PlanningStrategy()


def _disarm(trainer: Any, package: ModuleType, cleanup: ExitStack) -> None:
    """Take away what would start a tracked run, write a file or make a plan of its own during setup."""
    save_config = importlib.import_module(f"{package.__name__}.cli").SaveConfigCallback
    trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, (save_config, MemSizeCallback))]
    if trainer.loggers:
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lightning-memsize-"))

        class SilentLogger(package.loggers.logger.DummyLogger):  # type: ignore[name-defined]
            save_dir = log_dir = root_dir = scratch

        trainer.loggers = [SilentLogger()]
