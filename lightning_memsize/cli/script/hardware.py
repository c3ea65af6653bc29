"""The hardware that a script's Trainer or Fabric asks for, once the command's options are applied."""

from collections.abc import Iterable, Sequence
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

Arguments = dict[str, Any]
"""The accelerator, devices, num_nodes, strategy, precision and plugins of a Trainer or a Fabric, among others."""


@dataclass(frozen=True)
class Hardware:
    """The devices, the strategy and the precision of the run to be planned."""

    device: str | None
    """The first device that the script would use here, or None if it asks for a GPU and is to use no real one."""
    devices: int
    """The number of devices on each node."""
    num_nodes: int
    strategy: Any
    """A strategy object, or a name in lower case."""
    precision: Any
    """The precision as Trainer takes it. It is None if a plugin sets the precision."""
    precision_plugin: Any
    notes: tuple[str, ...]
    """Sentences for the report, on what had to be assumed."""

    @cached_property
    def parallelism(self) -> Parallelism:
        """How the strategy spreads the run over all of its devices."""
        return parallelism_of(self.strategy, self.devices * self.num_nodes)


def hardware_of(arguments: Arguments, options: Options, package: ModuleType, real_gpu_count: int) -> Hardware:
    """Read the arguments of a Trainer or a Fabric from this `package`. The command's options win over them."""
    strategy = options.strategy or arguments["strategy"]
    if isinstance(strategy, str):
        strategy = strategy.lower()

    kind, indices = _requested_devices(arguments, strategy, package)
    if kind not in ("cuda", "cpu", "mps") and not options.gpus:
        raise CommandError(f"The script asks for the accelerator {kind}, which is not modelled. Name a GPU with --gpu.")
    # This machine's GPUs count only if the user has named no others.
    uses_real_gpus = kind == "cuda" and not options.gpus
    usable_gpu_count = real_gpu_count if uses_real_gpus else 0

    notes = []
    device_count = options.devices or len(indices) or usable_gpu_count
    if device_count == 0:
        device_count = 1
        may_mean_several = kind == "cuda" or strategy != "auto"
        if may_mean_several:
            notes.append(f"The script's devices={arguments['devices']!r} is taken as 1. Use --devices.")

    num_nodes = options.num_nodes or arguments["num_nodes"]
    if hasattr(strategy, "num_nodes"):
        # The real Trainer would set this, and hybrid sharding depends on it.
        strategy.num_nodes = num_nodes

    precision, precision_plugin = _precision_and_plugin(arguments, options, package)
    return Hardware(
        device=_first_device(kind, indices, usable_gpu_count),
        devices=device_count,
        num_nodes=num_nodes,
        strategy=strategy,
        precision=precision,
        precision_plugin=precision_plugin,
        notes=tuple(notes),
    )


def plugins_of(arguments: Arguments) -> list[Any]:
    """Return the `plugins` argument as a list. Lightning also takes a single plugin, or None."""
    plugins = arguments["plugins"] or []
    if isinstance(plugins, Iterable):
        return list(plugins)
    return [plugins]


def _requested_devices(arguments: Arguments, strategy: Any, package: ModuleType) -> tuple[str, Sequence[int]]:
    """Return the kind of device that the script asks for, and the indices. These are empty for "all there are"."""
    accelerator = getattr(arguments["strategy"], "accelerator", None) or arguments["accelerator"]
    if accelerator == "auto" and _needs_gpus(strategy, package):
        kind = "cuda"
    else:
        kind = _kind_of_device(accelerator, package)

    indices: Sequence[int] = ()
    # On a laptop, devices=torch.cuda.device_count() is 0 and list(range(...)) of it is empty.
    if arguments["devices"] not in (0, "0", []):
        indices = device_indices(arguments["devices"])

    # Devices that were given to a strategy object win over the other arguments.
    if devices := _devices_of_strategy(arguments["strategy"], package):
        kind = devices[0].type
        indices = [device.index or 0 for device in devices]
    return kind, indices


def _needs_gpus(strategy: Any, package: ModuleType) -> bool:
    if isinstance(strategy, str):
        return strategy.startswith(("fsdp", "deepspeed"))
    strategies = package.strategies
    return isinstance(
        strategy, (strategies.FSDPStrategy, strategies.DeepSpeedStrategy, strategies.ModelParallelStrategy)
    )


def _kind_of_device(accelerator: Any, package: ModuleType) -> str:
    """Return "cuda", "mps" or "cpu" for an `accelerator` argument, or else that accelerator's own name.

    Only "auto" is taken to include a Mac's GPU: "gpu" is nearly always written with NVIDIA's in mind.
    """
    # The order is that in which "auto" tries them.
    class_by_kind = {
        "cuda": package.accelerators.CUDAAccelerator,
        "mps": package.accelerators.MPSAccelerator,
        "cpu": package.accelerators.CPUAccelerator,
    }
    if accelerator == "auto":
        return next(kind for kind, cls in class_by_kind.items() if cls.is_available())
    if accelerator == "gpu":
        return "cuda"
    if isinstance(accelerator, str):
        return accelerator
    for kind, cls in class_by_kind.items():
        if isinstance(accelerator, cls):
            return kind
    return type(accelerator).__name__


def _devices_of_strategy(strategy: Any, package: ModuleType) -> list[torch.device]:
    if isinstance(strategy, package.strategies.SingleDeviceStrategy):
        return [strategy.root_device]
    return getattr(strategy, "parallel_devices", None) or []


def _first_device(kind: str, indices: Sequence[int], usable_gpu_count: int) -> str | None:
    """Return the value of `Hardware.device`. The first GPU stands in for one that this machine lacks."""
    if kind != "cuda":
        return kind
    if usable_gpu_count == 0:
        return None
    if indices and indices[0] < usable_gpu_count:
        return f"cuda:{indices[0]}"
    return "cuda:0"


def _precision_and_plugin(arguments: Arguments, options: Options, package: ModuleType) -> tuple[Any, Any]:
    """Return the precision and the precision plugin. At least one of the two is None."""
    if options.precision:
        return parse_precision(options.precision), None
    for plugin in plugins_of(arguments):
        if isinstance(plugin, package.plugins.Precision):
            return None, plugin
    if plugin := own_precision_plugin(arguments["strategy"]):
        return None, plugin
    return arguments["precision"], None
