"""This module reads a Parallelism from a strategy's name or object. `deepspeed_config.py` does so for DeepSpeed.

Lightning's strategies are told apart by the names of their classes, since each exists in several packages: in
`lightning.pytorch`, in `pytorch_lightning` and in Fabric.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lightning.pytorch.strategies import DeepSpeedStrategy, StrategyRegistry

from lightning_memsize._compat.lightning_strategies import (
    checkpointing_policy,
    ddp_arguments,
    ddp_comm_hook,
    mesh_sizes,
    saves_whole,
)
from lightning_memsize.inputs.deepspeed_config import config_from_arguments, parallelism_of_config
from lightning_memsize.records.notes import Note, Omission
from lightning_memsize.records.parallelism import Fsdp, Parallelism

# torch builds a device mesh rank by rank, which takes half a minute for a million.
_MOST_DEVICES = 1 << 17
_LIGHTNING_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.", "lightning.fabric.", "lightning_fabric.")
# A subclass that overrides one of these may place the weights in any way it likes.
_PLACING_METHODS = ("_setup_model", "configure_ddp", "model_to_device")
# torch's communication hooks for DDP that keep nothing from one step to the next.
_STATELESS_HOOKS = ("allreduce_hook", "fp16_compress_hook", "bf16_compress_hook")


def parallelism_of(strategy: object, world_size: int) -> Parallelism:
    """Read a strategy as Trainer takes it, without changing it."""
    if world_size > _MOST_DEVICES:
        raise ValueError(f"{world_size:,} devices cannot be planned. The most is {_MOST_DEVICES:,}.")
    if isinstance(strategy, str):
        return _from_name(strategy, world_size)
    return _from_object(strategy, world_size)


def _from_name(typed_name: str, world_size: int) -> Parallelism:
    name = typed_name.strip().lower()
    if name == "auto":
        name = "ddp" if world_size > 1 else "single_device"
    if name not in StrategyRegistry:
        choices = ", ".join(["auto", *sorted(StrategyRegistry)])
        raise ValueError(
            f"strategy={typed_name!r} is not a known strategy. Pass a Strategy object, or one of: {choices}."
        )

    strategy_class = StrategyRegistry[name]["strategy"]
    arguments = StrategyRegistry[name]["init_params"]
    if strategy_class is DeepSpeedStrategy:
        return parallelism_of_config(config_from_arguments(arguments), world_size)
    if strategy_class.__name__ == "DDPStrategy":
        # The strategy is not built, because a start method that this platform lacks makes no difference to memory.
        return ddp_of(arguments, world_size)
    if _is_from_lightning(strategy_class) and strategy_class.__name__ in _READERS:
        return _from_object(strategy_class(**arguments), world_size)
    return _unknown_strategy(name, world_size)


def _from_object(strategy: object, world_size: int) -> Parallelism:
    """Read a strategy as the nearest of Lightning's own classes that it derives from."""
    strategy_class = type(strategy)
    lightning_classes = [cls for cls in strategy_class.__mro__ if _is_from_lightning(cls)]
    if not any(cls.__name__ == "Strategy" for cls in lightning_classes):
        raise TypeError(f'strategy={strategy!r} is neither a name such as "ddp" nor an instance of a Strategy.')
    base_class = lightning_classes[0]
    read = _READERS.get(base_class.__name__)
    if read is None:
        return _unknown_strategy(strategy_class.__name__, world_size)
    parallelism = read(strategy, world_size)
    if strategy_class is base_class:
        return parallelism
    return _with_note(parallelism, _note_on_subclass(strategy_class, base_class))


def _is_from_lightning(cls: type) -> bool:
    return cls.__module__.startswith(_LIGHTNING_PACKAGES)


def _note_on_subclass(subclass: type, base_class: type) -> Note:
    """Return the note that a subclass is taken to be like its base class, or that it places the weights itself."""
    for method in _PLACING_METHODS:
        is_overridden = getattr(subclass, method, None) is not getattr(base_class, method, None)
        if is_overridden:
            return Omission("strategy_method", f"{subclass.__name__} overrides {method}", base_class.__name__)
    return f"{subclass.__name__} is taken to use memory as {base_class.__name__} does."


def _with_note(parallelism: Parallelism, note: Note) -> Parallelism:
    return replace(parallelism, notes=(*parallelism.notes, note))


def _unknown_strategy(name: str, world_size: int) -> Parallelism:
    return Parallelism("unknown", world_size, name, notes=(Omission("strategy", name),))


# The readers for Lightning's strategies.


def _read_single_device(strategy: Any, world_size: int) -> Parallelism:
    if world_size > 1:
        raise ValueError(f'A single-device strategy cannot use {world_size} devices. Use devices=1, or "ddp".')
    return Parallelism()


def _read_ddp(strategy: Any, world_size: int) -> Parallelism:
    parallelism = ddp_of(ddp_arguments(strategy), world_size)
    hook = ddp_comm_hook(strategy)
    if hook is None:
        return parallelism
    hook_name = getattr(hook, "__name__", type(hook).__name__)
    if hook_name in _STATELESS_HOOKS:
        return _with_note(parallelism, Omission("ddp_hook_copies", hook_name))
    return _with_note(parallelism, Omission("ddp_hook", hook_name))


def ddp_of(arguments: dict[str, Any], world_size: int) -> Parallelism:
    """Return the parallelism of a `DistributedDataParallel` that is built with these keyword arguments."""
    notes: tuple[Note, ...] = ()
    if arguments.get("mixed_precision"):
        notes = (Omission("setting", "DDP's own mixed_precision argument"),)
    return Parallelism(
        kind="ddp",
        world_size=world_size,
        name="DDP",
        gradient_as_bucket_view=bool(arguments.get("gradient_as_bucket_view")),
        find_unused_parameters=bool(arguments.get("find_unused_parameters")),
        static_graph=bool(arguments.get("static_graph")),
        bucket_cap_mb=arguments.get("bucket_cap_mb"),
        notes=notes,
    )


def _read_fsdp(strategy: Any, world_size: int) -> Parallelism:
    from torch.distributed.fsdp import BackwardPrefetch

    arguments = strategy.kwargs
    sharding = strategy.sharding_strategy.name
    shards = _shards_of(strategy, world_size)
    notes: list[Note] = []
    if "HYBRID" in sharding:
        notes.append(f"Hybrid sharding is taken to shard within groups of {shards} devices.")
    ignored, has_unread_generator = _ignored_by_fsdp(arguments)
    if has_unread_generator:
        notes.append(Omission("fsdp_generator"))

    backward_prefetch = arguments.get("backward_prefetch", BackwardPrefetch.BACKWARD_PRE)
    fsdp = Fsdp(
        shards=shards,
        sharding_strategy=sharding,
        wrap_policy=arguments.get("auto_wrap_policy"),
        checkpointing_policy=checkpointing_policy(strategy),
        mixed_precision=strategy.mixed_precision,
        cpu_offload=strategy.cpu_offload.offload_params,
        backward_prefetch=backward_prefetch.name if backward_prefetch else None,
        forward_prefetch=bool(arguments.get("forward_prefetch")),
        limit_all_gathers=bool(arguments.get("limit_all_gathers", True)),
        saves_whole=saves_whole(strategy),
        ignored=ignored,
    )
    return Parallelism("fsdp", world_size, _fsdp_name(fsdp), fsdp=fsdp, notes=tuple(notes))


def _shards_of(strategy: Any, world_size: int) -> int:
    """Return the number of devices over which an FSDPStrategy shards each weight."""
    sharding = strategy.sharding_strategy.name
    if sharding == "NO_SHARD":
        return 1
    # A mesh shards along its last dimension. Lightning also takes a plain tuple for its shape.
    if (mesh := strategy.kwargs.get("device_mesh")) is not None:
        shape = mesh if isinstance(mesh, tuple | list) else mesh.shape
        return shape[-1]
    # Hybrid sharding takes two groups, and shards within the first.
    if (groups := strategy.kwargs.get("process_group")) is not None:
        group = groups[0] if isinstance(groups, tuple) else groups
        return group.size()
    if "HYBRID" in sharding:
        return _devices_per_node(strategy, world_size)
    return world_size


def _ignored_by_fsdp(arguments: dict[str, Any]) -> tuple[tuple[Any, ...], bool]:
    """Return the modules and parameters that FSDP is told to ignore, and whether more are in a generator."""
    ignored: list[Any] = []
    has_unread_generator = False
    for name in ("ignored_modules", "ignored_states"):
        items = arguments.get(name) or ()
        # Reading a generator, such as `parameters()`, would leave nothing in it for FSDP.
        if isinstance(items, Iterator):
            has_unread_generator = True
        else:
            ignored.extend(items)
    return tuple(ignored), has_unread_generator


def _fsdp_name(fsdp: Fsdp) -> str:
    name = "FSDP"
    if fsdp.sharding_strategy != "FULL_SHARD":
        name += f" {fsdp.sharding_strategy.lstrip('_')}"
    if fsdp.cpu_offload:
        name += " with offload"
    return name


def _read_model_parallel(strategy: Any, world_size: int) -> Parallelism:
    data_size, tensor_size = mesh_sizes(strategy)
    # Lightning's "auto" is data parallelism across nodes, and tensor parallelism within each.
    if data_size == "auto":
        data_size = strategy.num_nodes
    if tensor_size == "auto":
        tensor_size = _devices_per_node(strategy, world_size)
    data_size = int(data_size)
    tensor_size = int(tensor_size)
    if data_size * tensor_size != world_size:
        raise ValueError(
            f"ModelParallelStrategy has data_parallel_size={data_size} and tensor_parallel_size={tensor_size}, whose "
            f"product is not the {world_size} devices. For FSDP2 alone use data_parallel_size={world_size}, "
            "tensor_parallel_size=1."
        )
    name = "FSDP2" if tensor_size == 1 else "model parallel"
    return Parallelism("model_parallel", world_size, name, mesh_shape=(data_size, tensor_size))


def _devices_per_node(strategy: Any, world_size: int) -> int:
    return max(1, world_size // strategy.num_nodes)


def _read_deepspeed(strategy: Any, world_size: int) -> Parallelism:
    return parallelism_of_config(strategy.config, world_size)


_READERS: dict[str, Callable[[Any, int], Parallelism]] = {
    "SingleDeviceStrategy": _read_single_device,
    "DDPStrategy": _read_ddp,
    "FSDPStrategy": _read_fsdp,
    "ModelParallelStrategy": _read_model_parallel,
    "DeepSpeedStrategy": _read_deepspeed,
}
