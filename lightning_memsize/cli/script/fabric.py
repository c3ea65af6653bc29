"""A script's Fabric on the planned hardware.

Unlike a Trainer, a Fabric keeps its real strategy, which runs on the fake ranks and the fake GPU. The training loop is
the script's own, and is found like any other.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_script import (
    deepspeed_strategy_without_deepspeed,
    hardware_arguments_rewritten,
)
from lightning_memsize._compat.patching import Patch, ignore, patch
from lightning_memsize.cli.script.hardware import Arguments, Hardware
from lightning_memsize.cli.script.run import ScriptRun
from lightning_memsize.isolation import seal


@contextmanager
def planned_fabric(
    package: ModuleType, run: ScriptRun, read_hardware: Callable[[Arguments], Hardware], *, on_a_gpu: bool | None
) -> Iterator[None]:
    """Inside this, a Fabric of this package gets the planned hardware, and neither launches, loads, saves nor logs.

    If `on_a_gpu` is None, the script's own arguments decide between a GPU and the CPU.
    """

    def rewrite(arguments: Arguments) -> Arguments:
        return arguments | _planned_arguments(read_hardware(arguments), package, run, on_a_gpu)

    def init_fabric(original: Callable[..., None], fabric: Any, /, *args: Any, **kwargs: Any) -> None:
        original(fabric, *args, **kwargs)
        run.fabric_strategy = fabric.strategy

    replacements: dict[str, Callable[..., Any]] = {
        "__init__": init_fabric,
        "save": ignore,
        "load_raw": _skip_load,
        "load": _skip_load,
        "log_dict": ignore,
    }
    with ExitStack() as stack:
        stack.enter_context(hardware_arguments_rewritten(package, rewrite))
        stack.enter_context(deepspeed_strategy_without_deepspeed(package))
        stack.enter_context(Patch(Effect.SCRIPT_TRAINER, package.strategies.Strategy, "launcher", None))
        for name, replacement in replacements.items():
            stack.enter_context(patch(Effect.SCRIPT_TRAINER, package.Fabric, name, replacement))
        yield


def _planned_arguments(hardware: Hardware, package: ModuleType, run: ScriptRun, on_a_gpu: bool | None) -> Arguments:
    """Return the hardware arguments to build a Fabric with, and have the `run` show it the GPUs that it needs."""
    if on_a_gpu is None:
        on_a_gpu = hardware.device not in ("cpu", "mps")
    if on_a_gpu:
        run.gpus.show(hardware.devices)

    strategy = hardware.strategy
    precision = hardware.precision
    if _is_deepspeed(strategy, package):
        # DeepSpeed's engine is modelled and not run, so DDP stands in for it.
        run.ranks.deepspeed_parallelism = hardware.parallelism
        strategy = "ddp"
        precision = _precision_under_deepspeed(hardware)

    environments = importlib.import_module(f"{package.__name__}.plugins.environments")
    plugins = [environments.LightningEnvironment()]
    if hardware.precision_plugin is not None:
        plugins.append(hardware.precision_plugin)
    return {
        "accelerator": "cuda" if on_a_gpu else "cpu",
        "devices": hardware.devices,
        "num_nodes": hardware.num_nodes,
        "strategy": strategy,
        "precision": precision,
        "plugins": plugins,
    }


def _is_deepspeed(strategy: Any, package: ModuleType) -> bool:
    if isinstance(strategy, str):
        return "deepspeed" in strategy
    return isinstance(strategy, package.strategies.DeepSpeedStrategy)


def _precision_under_deepspeed(hardware: Hardware) -> str:
    """Return the precision that does to the weights what DeepSpeed's engine does, which casts the whole model."""
    zero = hardware.parallelism.zero
    if zero is not None and zero.precision:
        return zero.precision
    return str(hardware.precision or "32-true").replace("mixed", "true")


def _skip_load(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """Leave a checkpoint unread. What the script computes without it is made up, so no later write may last."""
    seal.end_real_writes()
    return {}
