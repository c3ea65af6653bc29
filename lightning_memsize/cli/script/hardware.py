"""What a script's Trainer arguments ask for, once the command's overrides are applied."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import torch

from lightning_memsize._compat.lightning_script import own_precision_plugin
from lightning_memsize.cli.options import CommandError, Options
from lightning_memsize.inputs.arguments import device_indices, parse_precision
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.records.parallelism import Parallelism


@dataclass(frozen=True)
class Hardware:
    device: str | None
    """The first device that the script would use here. None when it asks for a GPU and there is none."""
    devices: int
    num_nodes: int
    strategy: Any
    precision: Any
    """As Trainer takes it. None when a plugin sets it."""
    precision_plugin: Any
    guesses: tuple[str, ...]

    @cached_property
    def parallelism(self) -> Parallelism:
        return parallelism_of(self.strategy, self.devices * self.num_nodes)


def hardware_of(arguments: dict[str, Any], options: Options, package: ModuleType, real_gpus: int) -> Hardware:
    guesses: list[str] = []
    strategy = options.strategy or arguments["strategy"]
    strategy = strategy.lower() if isinstance(strategy, str) else strategy
    accelerator = getattr(arguments["strategy"], "accelerator", None) or arguments["accelerator"]
    kind = "cuda" if accelerator == "auto" and _needs_gpus(strategy, package) else _accelerator(accelerator, package)
    # On a laptop, devices=torch.cuda.device_count() is 0 and list(range(...)) of it is empty.
    indices = () if arguments["devices"] in (0, "0", []) else device_indices(arguments["devices"])
    if placed := _own_devices(arguments["strategy"], package):
        kind, indices = placed[0].type, [device.index or 0 for device in placed]
    live_gpus = real_gpus if kind == "cuda" and not options.gpus else 0

    if kind not in ("cuda", "cpu", "mps") and not options.gpus:
        raise CommandError(f"The script asks for the accelerator {kind}, which is not modelled. Name a GPU with --gpu.")
    device: str | None = kind
    if kind == "cuda":
        device = f"cuda:{indices[0] if indices and indices[0] < live_gpus else 0}" if live_gpus else None

    devices = options.devices or len(indices) or live_gpus or 1
    if not (options.devices or indices or live_gpus) and (kind == "cuda" or strategy != "auto"):
        guesses.append(f"The script's devices={arguments['devices']!r} is taken as 1. Use --devices.")
    num_nodes = options.num_nodes or arguments["num_nodes"]
    if hasattr(strategy, "num_nodes"):
        # The real Trainer would set this, and hybrid sharding depends on it.
        strategy.num_nodes = num_nodes
    precision = parse_precision(options.precision) if options.precision else arguments["precision"]
    plugin = None if options.precision else _precision_plugin(arguments, package)
    return Hardware(
        device=device,
        devices=devices,
        num_nodes=num_nodes,
        strategy=strategy,
        precision=None if plugin else precision,
        precision_plugin=plugin,
        guesses=tuple(guesses),
    )


def _own_devices(strategy: Any, package: ModuleType) -> list[torch.device]:
    """Those given to a strategy object, which win over the Trainer's arguments."""
    if isinstance(strategy, package.strategies.SingleDeviceStrategy):
        return [strategy.root_device]
    return getattr(strategy, "parallel_devices", None) or []


def _needs_gpus(strategy: Any, package: ModuleType) -> bool:
    if isinstance(strategy, str):
        return strategy.startswith(("fsdp", "deepspeed"))
    strategies = package.strategies
    return isinstance(
        strategy, (strategies.FSDPStrategy, strategies.DeepSpeedStrategy, strategies.ModelParallelStrategy)
    )


def plugins_of(arguments: dict[str, Any]) -> list[Any]:
    plugins = arguments["plugins"] or []
    return list(plugins) if isinstance(plugins, Iterable) else [plugins]


def _precision_plugin(arguments: dict[str, Any], package: ModuleType) -> Any:
    given = (plugin for plugin in plugins_of(arguments) if isinstance(plugin, package.plugins.Precision))
    return next(given, own_precision_plugin(arguments["strategy"]))


def _accelerator(accelerator: Any, package: ModuleType) -> str:
    """The kind of device. Only "auto" can mean a Mac's GPU: "gpu" is nearly always written with NVIDIA's in mind."""
    accelerators = package.accelerators
    known = {
        "cuda": accelerators.CUDAAccelerator,
        "mps": accelerators.MPSAccelerator,
        "cpu": accelerators.CPUAccelerator,
    }
    if accelerator == "auto":
        return next(name for name, cls in known.items() if cls.is_available())
    if isinstance(accelerator, str):
        return "cuda" if accelerator == "gpu" else accelerator
    return next((name for name, cls in known.items() if isinstance(accelerator, cls)), type(accelerator).__name__)
