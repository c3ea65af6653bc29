"""What the command line needs in order to run a script that was written for hardware that is not here."""

import importlib
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import ModuleType
from typing import Any

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch, Silent, ignore, patch

# Trainer names this barrier in trainer/call.py (2.4 to 2.6). It follows every setup() hook, and precedes
# configure_model and the restoring of a checkpoint, which may both need more memory than this machine has.
AFTER_SETUP_HOOKS = "post_setup"
# The class of what `Fabric.setup` returns. The public `is_wrapped` knows only its own package's.
FABRIC_WRAPPER = "_FabricModule"


_HARDWARE = {"accelerator", "devices", "num_nodes", "strategy", "precision", "plugins"}
Arguments = dict[str, Any]


def hardware_arguments_rewritten(
    package: ModuleType, rewrite: Callable[[Arguments], Arguments], on_other: Callable[[Arguments], None] = ignore
) -> Patch:
    """Pass every new Trainer's or Fabric's accelerator, devices, strategy, precision and plugins through `rewrite`.

    The connector sees them after subclasses and the PL_TRAINER_* variables have had their say, and patching it leaves
    alone the signature of Trainer, which LightningCLI reads. `on_other` is shown those of a connector that a script
    builds by itself.
    """
    if package.__name__.endswith("fabric"):
        connector = importlib.import_module(f"{package.__name__}.connector")._Connector
    else:
        name = f"{package.__name__}.trainer.connectors.accelerator_connector"
        connector = importlib.import_module(name)._AcceleratorConnector

    def build(original: Callable[..., None], self: Any, *args: Any, **arguments: Any) -> None:
        if args or not arguments.keys() >= _HARDWARE:
            on_other(inspect.signature(original).bind(self, *args, **arguments).arguments)
            return original(self, *args, **arguments)
        return original(self, **rewrite(arguments))

    return patch(Effect.SCRIPT_TRAINER, connector, "__init__", build)


def deepspeed_strategy_without_deepspeed(package: ModuleType) -> AbstractContextManager[object]:
    """Let a script build a DeepSpeedStrategy on a laptop. Its constructor needs DeepSpeed only to set a log level."""
    module: Any = importlib.import_module(f"{package.__name__}.strategies.deepspeed")
    if module._DEEPSPEED_AVAILABLE:
        return nullcontext()

    def build(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            sys.modules["deepspeed"] = Silent()  # type: ignore[assignment]
            stack.callback(sys.modules.pop, "deepspeed")
            # Lightning 2.6 checks the version too, under a second name with this prefix.
            for name in [name for name in vars(module) if name.startswith("_DEEPSPEED_")]:
                stack.enter_context(Patch(Effect.FAKE_DEEPSPEED, module, name, True))
            original(*args, **kwargs)

    return patch(Effect.FAKE_DEEPSPEED, module.DeepSpeedStrategy, "__init__", build)


def own_precision_plugin(strategy: object) -> Any:
    """The plugin that a strategy object was given. The public property makes one up when there is none."""
    return getattr(strategy, "_precision_plugin", None)
