"""A script's Fabric on the planned hardware. Its own strategies run, on the ranks and the GPU that it is shown."""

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
from lightning_memsize.cli.script.hardware import Hardware
from lightning_memsize.cli.script.run import ScriptRun
from lightning_memsize.isolation import seal

Arguments = dict[str, Any]


def _skip_load(*args: Any, **kwargs: Any) -> Arguments:
    """Leave a checkpoint unread. What the script computes without it is made up."""
    seal.end_real_writes()
    return {}


@contextmanager
def planned_fabric(
    package: ModuleType, run: ScriptRun, read: Callable[[Arguments], Hardware], *, on_a_gpu: bool | None
) -> Iterator[None]:
    """`on_a_gpu` is None to leave that to the script."""
    environments = importlib.import_module(f"{package.__name__}.plugins.environments")

    def rewrite(arguments: Arguments) -> Arguments:
        hardware = read(arguments)
        strategy, precision = hardware.strategy, hardware.precision
        has_a_gpu = hardware.device not in ("cpu", "mps") if on_a_gpu is None else on_a_gpu
        run.gpu.show(hardware.devices * has_a_gpu)
        if "deepspeed" in str(strategy).lower():
            # Its engine is modelled, and casts the whole model.
            run.ranks.decided = hardware.parallelism
            half = run.ranks.decided.zero and run.ranks.decided.zero.precision
            strategy, precision = "ddp", half or str(precision or "32-true").replace("mixed", "true")
        return {
            **arguments,
            "accelerator": "cuda" if has_a_gpu else "cpu",
            "devices": hardware.devices,
            "num_nodes": hardware.num_nodes,
            "strategy": strategy,
            "precision": precision,
            "plugins": [environments.LightningEnvironment(), *filter(None, [hardware.precision_plugin])],
        }

    def build(construct: Callable[..., None], fabric: Any, /, *args: Any, **kwargs: Any) -> None:
        construct(fabric, *args, **kwargs)
        run.fabric_strategy = fabric.strategy

    replacements: dict[str, Callable[..., Any]] = {
        "__init__": build,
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
