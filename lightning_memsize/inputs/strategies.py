"""Read a Parallelism from a strategy's name or object."""

import inspect
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch.strategies import DeepSpeedStrategy, StrategyRegistry

from lightning_memsize._compat.lightning_strategies import (
    checkpointing_policy,
    ddp_arguments,
    ddp_comm_hook,
    mesh_sizes,
    saves_whole,
)
from lightning_memsize.records.notes import Note, Omission
from lightning_memsize.records.parallelism import Fsdp, Parallelism, Zero

# torch builds a device mesh rank by rank, which takes half a minute for a million.
_MOST_DEVICES = 1 << 17
_NAMESPACES = ("lightning.pytorch.", "pytorch_lightning.", "lightning.fabric.", "lightning_fabric.")
# A subclass that overrides one of these may place the weights in any way it likes.
_PLACING_METHODS = ("_setup_model", "configure_ddp", "model_to_device")
_UNMODELLED_ZERO_OPTIONS = (
    *("zenflow", "reflow", "leaf_module", "module_granularity_threshold"),
    *("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients"),
)
_STATELESS_HOOKS = ("allreduce_hook", "fp16_compress_hook", "bf16_compress_hook")


def parallelism_of(strategy: object, world_size: int) -> Parallelism:
    """Read a strategy as Trainer takes it, without changing it."""
    if world_size > _MOST_DEVICES:
        raise ValueError(f"{world_size:,} devices cannot be planned. The most is {_MOST_DEVICES:,}.")
    if isinstance(strategy, str):
        return _from_name(strategy, world_size)
    lineage = type(strategy).__mro__
    known = [cls for cls in lineage if cls.__module__.startswith(_NAMESPACES)]
    if "Strategy" not in [cls.__name__ for cls in known]:
        raise TypeError(f'strategy={strategy!r} is neither a name such as "ddp" nor an instance of a Strategy.')
    name = lineage[0].__name__
    read = _READERS.get(known[0].__name__)
    if read is None:
        return _unknown(name, world_size)
    parallelism = read(strategy, world_size)
    if lineage[0] is known[0]:
        return parallelism
    base = known[0].__name__
    for method in _PLACING_METHODS:
        if getattr(lineage[0], method, None) is not getattr(known[0], method, None):
            return _noted(parallelism, Omission("strategy_method", f"{name} overrides {method}", base))
    return _noted(parallelism, f"{name} is taken to use memory as {base} does.")


def _noted(parallelism: Parallelism, note: Note) -> Parallelism:
    return replace(parallelism, notes=(*parallelism.notes, note))


def _from_name(typed: str, world_size: int) -> Parallelism:
    name = typed.strip().lower()
    if name == "auto":
        name = "ddp" if world_size > 1 else "single_device"
    if name not in StrategyRegistry:
        choices = ", ".join(["auto", *sorted(StrategyRegistry)])
        raise ValueError(f"strategy={typed!r} is not a known strategy. Pass a Strategy object, or one of: {choices}.")
    cls, arguments = StrategyRegistry[name]["strategy"], StrategyRegistry[name]["init_params"]
    if cls is DeepSpeedStrategy:
        return _deepspeed(_deepspeed_config(cls, arguments), world_size)
    if cls.__name__ == "DDPStrategy":
        # Not built, because a start method that this platform lacks makes no difference to memory.
        return ddp_of(arguments, world_size)
    if cls.__module__.startswith(_NAMESPACES) and cls.__name__ in _READERS:
        return parallelism_of(cls(**arguments), world_size)
    return _unknown(name, world_size)


def _unknown(name: str, world_size: int) -> Parallelism:
    return Parallelism("unknown", world_size, name, notes=(Omission("strategy", name),))


def _read_single(strategy: Any, world_size: int) -> Parallelism:
    if world_size > 1:
        raise ValueError(f'A single-device strategy cannot use {world_size} devices. Use devices=1, or "ddp".')
    return Parallelism()


def _read_ddp(strategy: Any, world_size: int) -> Parallelism:
    parallelism = ddp_of(ddp_arguments(strategy), world_size)
    if (hook := ddp_comm_hook(strategy)) is None:
        return parallelism
    name = getattr(hook, "__name__", type(hook).__name__)
    return _noted(parallelism, Omission("ddp_hook_copies" if name in _STATELESS_HOOKS else "ddp_hook", name))


def ddp_of(arguments: dict[str, Any], world_size: int) -> Parallelism:
    return Parallelism(
        "ddp",
        world_size,
        "DDP",
        gradient_as_bucket_view=bool(arguments.get("gradient_as_bucket_view")),
        find_unused_parameters=bool(arguments.get("find_unused_parameters")),
        static_graph=bool(arguments.get("static_graph")),
        bucket_cap_mb=arguments.get("bucket_cap_mb"),
        notes=(Omission("setting", "DDP's own mixed_precision argument"),) if arguments.get("mixed_precision") else (),
    )


def _read_fsdp(strategy: Any, world_size: int) -> Parallelism:
    from torch.distributed.fsdp import BackwardPrefetch

    arguments = strategy.kwargs
    sharding = strategy.sharding_strategy.name
    prefetch = arguments.get("backward_prefetch", BackwardPrefetch.BACKWARD_PRE)
    shards = _shards_of(strategy, world_size)
    ignored = [arguments.get(key) or () for key in ("ignored_modules", "ignored_states")]
    # Reading a generator, such as `parameters()`, would leave nothing in it for FSDP.
    once = [items for items in ignored if isinstance(items, Iterator)]
    fsdp = Fsdp(
        shards=shards,
        sharding_strategy=sharding,
        wrap_policy=arguments.get("auto_wrap_policy"),
        checkpointing_policy=checkpointing_policy(strategy),
        mixed_precision=strategy.mixed_precision,
        cpu_offload=strategy.cpu_offload.offload_params,
        backward_prefetch=prefetch.name if prefetch else None,
        forward_prefetch=bool(arguments.get("forward_prefetch")),
        limit_all_gathers=bool(arguments.get("limit_all_gathers", True)),
        saves_whole=saves_whole(strategy),
        ignored=tuple(item for items in ignored if items not in once for item in items),
    )
    name = "FSDP" if sharding == "FULL_SHARD" else f"FSDP {sharding.lstrip('_')}"
    notes = (f"Hybrid sharding is taken to shard within groups of {shards} devices.",) if "HYBRID" in sharding else ()
    gaps = (Omission("fsdp_generator"),) if once else ()
    name += " with offload" * fsdp.cpu_offload
    return Parallelism("fsdp", world_size, name, fsdp=fsdp, notes=(*notes, *gaps))


def _shards_of(strategy: Any, world_size: int) -> int:
    sharding = strategy.sharding_strategy.name
    mesh, group = strategy.kwargs.get("device_mesh"), strategy.kwargs.get("process_group")
    if sharding == "NO_SHARD":
        return 1
    if mesh is not None:
        return mesh[-1] if isinstance(mesh, tuple | list) else mesh.shape[-1]
    if group is not None:
        return (group[0] if isinstance(group, tuple) else group).size()
    return max(1, world_size // strategy.num_nodes) if "HYBRID" in sharding else world_size


def _read_model_parallel(strategy: Any, world_size: int) -> Parallelism:
    data, tensor = mesh_sizes(strategy)
    data = strategy.num_nodes if data == "auto" else int(data)
    tensor = max(1, world_size // strategy.num_nodes) if tensor == "auto" else int(tensor)
    if data * tensor != world_size:
        raise ValueError(
            f"ModelParallelStrategy has data_parallel_size={data} and tensor_parallel_size={tensor}, whose product is "
            f"not the {world_size} devices. For FSDP2 alone use data_parallel_size={world_size}, "
            "tensor_parallel_size=1."
        )
    name = "FSDP2" if tensor == 1 else "model parallel"
    return Parallelism("model_parallel", world_size, name, mesh_shape=(data, tensor))


def _deepspeed_config(cls: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The config that DeepSpeedStrategy would use. Building one needs DeepSpeed."""
    if path := os.environ.get(cls.DEEPSPEED_ENV_VAR):
        return json.loads(Path(path).read_text())
    values = {name: item.default for name, item in inspect.signature(cls).parameters.items()} | arguments
    zero = {key: values[key] for key in ("stage", "reduce_bucket_size", "overlap_comm", "sub_group_size")}
    for key, argument in (("offload_optimizer", "offload_optimizer"), ("offload_param", "offload_parameters")):
        zero[key] = {"device": "cpu" if values[argument] else "none"}
    return {"zero_optimization": zero}


def _deepspeed(config: dict[str, Any], world_size: int) -> Parallelism:
    options = config.get("zero_optimization") or {}
    options = {"stage": 1} if options is True else {key: value for key, value in options.items() if value != "auto"}
    # Stage 3's sizes may be written without their prefix.
    options = {key.removeprefix("stage3_"): value for key, value in options.items()}
    stage = int(options.get("stage", 0))

    def offloads(key: str) -> bool:
        return (options.get(key) or {}).get("device", "none") != "none"

    halves = [name for key, name in (("fp16", "16"), ("bf16", "bf16")) if config.get(key, {}).get("enabled") is True]
    # The defaults are those of deepspeed/runtime/zero/config.py, 0.20.
    zero = Zero(
        stage=stage,
        offload_optimizer=stage > 0 and (offloads("offload_optimizer") or bool(options.get("cpu_offload"))),
        offload_parameters=stage == 3 and offloads("offload_param"),
        reduce_bucket_size=int(options.get("reduce_bucket_size", 5e8)),
        overlap_comm=bool(options.get("overlap_comm", stage == 3)),
        prefetch_bucket_size=int(options.get("prefetch_bucket_size", 5e7)),
        max_live_parameters=int(options.get("max_live_parameters", 1e9)),
        max_reuse_distance=int(options.get("max_reuse_distance", 1e9)),
        persistence_threshold=int(options.get("param_persistence_threshold", 1e5)),
        sub_group_size=int(options.get("sub_group_size", 1e9)),
        precision=f"{halves[0]}-true" if halves else None,
        optimizer=_optimizer_name(config["optimizer"]) if "optimizer" in config else None,
    )
    unmodelled = [key for key in ("pipeline", "tensor_parallel") if config.get(key)]
    unmodelled += [key for key in ("zero_hpz_partition_size", "mics_shard_size") if options.get(key, 1) > 1]
    unmodelled += [key for key in _UNMODELLED_ZERO_OPTIONS if options.get(key)]
    unmodelled += ["contiguous_gradients"] * (options.get("contiguous_gradients") is False)
    unmodelled += ["grad_accum_dtype"] * bool(config.get("data_types", {}).get("grad_accum_dtype"))
    unmodelled += ["torch_autocast"] * bool(config.get("torch_autocast", {}).get("enabled"))
    gaps = tuple(Omission("setting", f"DeepSpeed's {key} setting") for key in unmodelled)
    name = f"DeepSpeed ZeRO-{stage}" + " with offload" * (zero.offload_optimizer or zero.offload_parameters)
    return Parallelism("deepspeed", world_size, name, zero=zero, notes=gaps)


def _optimizer_name(optimizer: dict[str, Any]) -> str:
    name = str(optimizer.get("type", "")).lower()
    return f"torch's {name}" if optimizer.get("params", {}).get("torch_adam") else name


_READERS = {
    "SingleDeviceStrategy": _read_single,
    "DDPStrategy": _read_ddp,
    "FSDPStrategy": _read_fsdp,
    "ModelParallelStrategy": _read_model_parallel,
    "DeepSpeedStrategy": lambda strategy, world_size: _deepspeed(strategy.config, world_size),
}
