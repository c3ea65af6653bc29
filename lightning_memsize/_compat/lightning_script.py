"""Private Lightning names that the command needs to run a script that was written for hardware that is not here."""

import importlib
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import ModuleType
from typing import Any

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch, Silent, ignore, patch

AFTER_SETUP_HOOKS = "post_setup"
"""The name of the barrier that follows every `setup()` hook (trainer/call.py, Lightning 2.4 to 2.6).

The barrier precedes `configure_model` and the restoring of a checkpoint, which may both need more memory than this
machine has.
"""

FABRIC_WRAPPER = "_FabricModule"
"""The name of the class of what `Fabric.setup` returns. The public `is_wrapped` knows only its own package's class."""

Arguments = dict[str, Any]
"""The arguments of a connector, by name. A connector is what picks the hardware for a Trainer or a Fabric."""

_HARDWARE_ARGUMENTS = {"accelerator", "devices", "num_nodes", "strategy", "precision", "plugins"}


def hardware_arguments_rewritten(
    package: ModuleType, rewrite: Callable[[Arguments], Arguments], on_other: Callable[[Arguments], None] = ignore
) -> Patch:
    """Pass every new Trainer's or Fabric's accelerator, devices, strategy, precision and plugins through `rewrite`.

    The patch is on the connector. That sees the arguments after subclasses and the PL_TRAINER_* variables have changed
    them, and it leaves alone the signature of Trainer, which LightningCLI reads.

    A script may also build a connector by itself. Its arguments are shown to `on_other`, and are not rewritten.
    """

    def init_connector(original: Callable[..., None], self: Any, *args: Any, **arguments: Any) -> None:
        # Trainer and Fabric pass all of the hardware arguments, and pass them by keyword.
        is_built_by_lightning = not args and arguments.keys() >= _HARDWARE_ARGUMENTS
        if is_built_by_lightning:
            original(self, **rewrite(arguments))
        else:
            on_other(inspect.signature(original).bind(self, *args, **arguments).arguments)
            original(self, *args, **arguments)

    return patch(Effect.SCRIPT_TRAINER, _connector_class(package), "__init__", init_connector)


def _connector_class(package: ModuleType) -> type:
    if package.__name__.endswith("fabric"):
        return importlib.import_module(f"{package.__name__}.connector")._Connector
    module = importlib.import_module(f"{package.__name__}.trainer.connectors.accelerator_connector")
    return module._AcceleratorConnector


def deepspeed_strategy_without_deepspeed(package: ModuleType) -> AbstractContextManager[object]:
    """Return a context in which a DeepSpeedStrategy can be built even if DeepSpeed is not installed.

    The strategy's constructor needs DeepSpeed only to set a log level.
    """
    module: Any = importlib.import_module(f"{package.__name__}.strategies.deepspeed")
    if module._DEEPSPEED_AVAILABLE:
        return nullcontext()

    def init_strategy(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Lightning 2.6 checks the version too, under a second name with this prefix.
        checks = [name for name in vars(module) if name.startswith("_DEEPSPEED_")]
        with ExitStack() as stack:
            sys.modules["deepspeed"] = Silent()  # type: ignore[assignment]
            stack.callback(sys.modules.pop, "deepspeed")
            for name in checks:
                stack.enter_context(Patch(Effect.FAKE_DEEPSPEED, module, name, True))
            original(*args, **kwargs)

    return patch(Effect.FAKE_DEEPSPEED, module.DeepSpeedStrategy, "__init__", init_strategy)


def own_precision_plugin(strategy: object) -> Any:
    """Return the precision plugin that a strategy was given, or None. The public property would make one up."""
    return getattr(strategy, "_precision_plugin", None)
