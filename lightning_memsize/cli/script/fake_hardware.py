"""A Trainer that believes it has the hardware it asked for, stays on the CPU, and stops before it trains."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NoReturn

import torch

from lightning_memsize._compat.lightning_script import AFTER_SETUP_HOOKS
from lightning_memsize._compat.patching import ignore
from lightning_memsize.callback import MemSizeCallback
from lightning_memsize.cli.script.hardware import Arguments, Hardware, plugins_of
from lightning_memsize.rehearsal.loops.fake_trainer import local_environment
from lightning_memsize.rehearsal.ranks.fake_group import fake_ranks

OnReady = Callable[[Any, MemSizeCallback | None], NoReturn]
"""A function that takes the Trainer once its `setup()` hooks have run, and the script's own callback if it has one."""

# Lightning builds these strategies' weights on the meta device under `init_module(empty_init=True)`.
_BUILT_ON_META = ("fsdp", "model_parallel")


def fake_hardware_arguments(
    arguments: Arguments, hardware: Hardware, package: ModuleType, on_ready: OnReady
) -> Arguments:
    """Return a Trainer's hardware arguments, changed so that any machine accepts them and no process is launched."""
    kept_plugins = [plugin for plugin in plugins_of(arguments) if isinstance(plugin, package.plugins.LayerSync)]
    precision = hardware.precision
    precision_plugin = hardware.precision_plugin
    if str(precision) in ("16", "16-mixed"):
        # Given the name, Lightning would see the CPU and turn it into bf16-mixed.
        precision = None
        precision_plugin = package.plugins.MixedPrecision("16-mixed", "cuda", torch.GradScaler(enabled=False))
    return {
        **arguments,
        "accelerator": "cpu",
        "devices": hardware.devices,
        "num_nodes": hardware.num_nodes,
        "strategy": _planning_strategy(hardware, precision_plugin, package, on_ready),
        "precision": precision,
        "plugins": [local_environment(package), *kept_plugins],
    }


def _planning_strategy(hardware: Hardware, plugin: Any, package: ModuleType, on_ready: OnReady) -> Any:
    """Return the strategy that takes the place of the script's, with this precision plugin unless that is None.

    Its class is made here, because the base class depends on the hardware and on the Trainer's package.
    """
    is_distributed = hardware.parallelism.kind != "single"
    # Lightning goes by the class when it adds a DistributedSampler, and when it accepts a compiled module.
    base: Any = package.strategies.SingleDeviceStrategy
    if is_distributed:
        base = package.strategies.DDPStrategy

    class PlanningStrategy(base):
        """Rank 0 of the planned run, so that a script which divides its batch by `trainer.world_size` gets it right.

        Lightning calls `setup_environment`, then the `setup()` hooks, and then the barrier that ends in `on_ready`.
        """

        launcher = None
        if plugin is not None:
            # The plugin is kept from the Trainer's constructor, which refuses some plugins on a CPU.
            precision_plugin = property(lambda self: plugin, ignore)

        def __init__(self) -> None:
            super().__init__()
            self.cleanup = ExitStack()
            self.scripts_callback: MemSizeCallback | None = None

        @contextmanager
        def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
            with ExitStack() as stack:
                if empty_init and hardware.parallelism.kind in _BUILT_ON_META:
                    stack.enter_context(torch.device("meta"))
                stack.enter_context(self.precision_plugin.tensor_init_context())
                yield

        def setup_environment(self) -> None:
            trainer = self.lightning_module.trainer
            self.scripts_callback = _first_memsize_callback(trainer)
            _remove_acting_callbacks(trainer, package)
            _silence_loggers(trainer, package, self.cleanup)
            if is_distributed:
                self.cleanup.enter_context(fake_ranks(self.world_size, ignore))

        def barrier(self, name: str | None = None) -> None:
            if name == AFTER_SETUP_HOOKS:
                self.setup(self.lightning_module.trainer)

        def setup(self, trainer: Any) -> None:
            on_ready(trainer, self.scripts_callback)

        def set_world_ranks(self) -> None:
            if is_distributed:
                self.cluster_environment.set_world_size(hardware.parallelism.world_size)

        def teardown(self) -> None:
            self.cleanup.close()

        def broadcast(self, obj: Any, src: int = 0) -> Any:
            return obj

        def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            return tensor

    return PlanningStrategy()


def _first_memsize_callback(trainer: Any) -> MemSizeCallback | None:
    for callback in trainer.callbacks:
        if isinstance(callback, MemSizeCallback):
            return callback
    return None


def _remove_acting_callbacks(trainer: Any, package: ModuleType) -> None:
    """Remove the callbacks that would write a file or make a plan of their own during setup."""
    unwanted: tuple[type, ...] = (MemSizeCallback,)
    # Only a script that has imported this module can use its callback. Some jsonargparse releases break the import.
    if lightning_cli := sys.modules.get(f"{package.__name__}.cli"):
        unwanted += (lightning_cli.SaveConfigCallback,)
    trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, unwanted)]


def _silence_loggers(trainer: Any, package: ModuleType, cleanup: ExitStack) -> None:
    """Replace the loggers, which would start a tracked run, by one that does nothing and has a temporary folder."""
    if not trainer.loggers:
        return
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lightning-memsize-"))

    class SilentLogger(package.loggers.logger.DummyLogger):  # type: ignore[name-defined]
        save_dir = folder
        log_dir = folder
        root_dir = folder

    trainer.loggers = [SilentLogger()]
