"""Which modules FSDP is asked to wrap, and how: by a wrap policy, by `wrap` or by `fully_shard`."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_memsize._compat.lightning_strategies import full_precision_classes, policy_targets
from lightning_memsize._compat.torch_distributed import fully_shard_arguments
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Note, Omission
from lightning_memsize.records.parallelism import Fsdp

# Where a copied module keeps what an intercepted call asked for.
MARK = "_memsize_request"
_STAYS_GATHERED = ("SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2")
# Methods of FSDPModule that change what is held, with the first argument that leaves it as it is by default.
_UNMODELLED_CONTROLS = {
    "set_requires_gradient_sync": True,
    "set_requires_all_reduce": True,
    "set_reshard_after_backward": True,
    "set_modules_to_forward_prefetch": [],
    "set_modules_to_backward_prefetch": [],
    "set_reduce_scatter_max_input_buffers": 1,
}


@dataclass(eq=False)
class ShardingRequest:
    """The modules that share one form a unit."""

    shards: int
    reshard_after_forward: bool | None
    offload: bool
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    buffer_dtype: torch.dtype | None = None
    input_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    ignored: frozenset[nn.Parameter] = frozenset()


def fsdp2_request(arguments: dict[str, Any], world_size: int) -> ShardingRequest:
    """Read the arguments of `fully_shard`."""
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    mesh, policy, reshard = arguments["mesh"], arguments["mp_policy"], arguments["reshard_after_forward"]
    if reshard is inspect.signature(fully_shard).parameters["reshard_after_forward"].default:
        reshard = None
    return ShardingRequest(
        shards=world_size if mesh is None else mesh.shape[-1],
        # A number reshards over that many ranks only. Staying gathered is the safe side of that.
        reshard_after_forward=None if reshard is None else reshard is True,
        offload=isinstance(arguments["offload_policy"], CPUOffloadPolicy),
        param_dtype=policy.param_dtype,
        reduce_dtype=policy.reduce_dtype,
        input_dtype=policy.param_dtype if policy.cast_forward_inputs else None,
        output_dtype=policy.output_dtype,
        ignored=frozenset(arguments.get("ignored_params") or ()),
    )


def mark_fully_sharded(world_size: int, note: Callable[[Note], None], arguments: dict[str, Any]) -> list[nn.Module]:
    """In place of `fully_shard`. Returns the modules that it was given."""
    request = fsdp2_request(arguments, world_size)
    if arguments.get("dp_mesh_dims") is not None:
        note(Omission("setting", "fully_shard's dp_mesh_dims"))
    modules = [arguments["module"]] if isinstance(arguments["module"], nn.Module) else list(arguments["module"])
    for module in modules:
        mark(module, request, note)
    return modules


def mark(module: nn.Module, request: ShardingRequest, note: Callable[[Note], None]) -> None:
    from torch.distributed.fsdp import FSDPModule

    vars(module)[MARK] = request
    for name in dir(FSDPModule):
        if not name.startswith("_"):
            vars(module)[name] = partial(_control, note, module, name)


def _control(note: Callable[[Note], None], module: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> None:
    """In place of the methods that `fully_shard` adds to a module."""
    recurse = kwargs.pop("recurse", args[1] if len(args) > 1 else True)
    value = next(iter([*args, *kwargs.values()]), None)
    if name == "set_reshard_after_forward":
        for child in module.modules() if recurse else [module]:
            if MARK in vars(child):
                vars(child)[MARK].reshard_after_forward = value
    elif name in _UNMODELLED_CONTROLS and value != _UNMODELLED_CONTROLS[name]:
        note(Omission("fsdp_control", name))


def fsdp2_requests(root: nn.Module, world_size: int) -> dict[str, ShardingRequest]:
    """By module name, from intercepted calls or from a module that is really sharded."""
    requests: dict[str, ShardingRequest] = {}
    by_unit: dict[object, ShardingRequest] = {}
    for name, module in root.named_modules():
        if MARK in vars(module):
            requests[name] = vars(module)[MARK]
        elif found := fully_shard_arguments(module):
            requests[name] = by_unit.setdefault(found[0], fsdp2_request(found[1], world_size))
    return requests


def fsdp1_request(job: Job, options: Fsdp, overrides: dict[str, Any], *, root: bool = False) -> ShardingRequest:
    """Read the strategy's arguments, and those that a policy or `wrap` overrides for one module."""
    sharding = overrides["sharding_strategy"].name if overrides.get("sharding_strategy") else options.sharding_strategy
    mixed = overrides.get("mixed_precision", mixed_precision(job, options))
    offload = overrides.get("cpu_offload")
    request = ShardingRequest(
        shards=1 if sharding == "NO_SHARD" else options.shards if options.shards > 1 else job.parallelism.world_size,
        reshard_after_forward=False if sharding in _STAYS_GATHERED else None,
        offload=offload.offload_params if offload else options.cpu_offload,
    )
    if mixed is None:
        return request
    casts = mixed.cast_forward_inputs or (root and mixed.cast_root_forward_inputs)
    return replace(
        request,
        param_dtype=mixed.param_dtype,
        reduce_dtype=mixed.reduce_dtype,
        buffer_dtype=mixed.buffer_dtype,
        input_dtype=mixed.param_dtype if casts else None,
    )


def fsdp1_requests(root: nn.Module, job: Job, options: Fsdp) -> dict[str, ShardingRequest]:
    names = {module: name for name, module in root.named_modules()}
    requests = {name: vars(module)[MARK] for module, name in names.items() if MARK in vars(module)}
    # Lightning leaves a module alone once any part of it has been wrapped by hand.
    if requests:
        return requests
    ignored = _ignored(options)
    if options.wrap_policy is not None:
        for module, overrides in picked_by(options.wrap_policy, root).items():
            requests[names[module]] = fsdp1_request(job, options, overrides)
        mixed = mixed_precision(job, options)
        for module, name in names.items():
            if isinstance(module, full_precision_classes(mixed)):
                request = requests[name] = fsdp1_request(job, options, {"mixed_precision": None})
                if mixed.param_dtype not in (None, torch.float32) and "true" not in job.precision:
                    request.input_dtype, request.output_dtype = torch.float32, mixed.param_dtype
    requests[""] = fsdp1_request(job, options, {}, root=True)
    return {name: replace(request, ignored=ignored) for name, request in requests.items()}


def _ignored(options: Fsdp) -> frozenset[nn.Parameter]:
    """Return the weights of the modules and parameters that the strategy leaves whole."""
    parts = [item.parameters() if isinstance(item, nn.Module) else [item] for item in options.ignored]
    return frozenset(parameter for part in parts for parameter in part)


def mixed_precision(job: Job, options: Fsdp) -> Any:
    """FSDP's MixedPrecision. Lightning is asked, as its answer differs between releases."""
    from lightning.pytorch.plugins.precision import FSDPPrecision

    if options.mixed_precision is not None:
        return options.mixed_precision
    with warnings.catch_warnings():
        # About a scaler without a GPU, and about true half precision. The real run gives those that apply.
        warnings.simplefilter("ignore")
        return FSDPPrecision(job.precision).mixed_precision_config  # type: ignore[arg-type]


def picked_by(policy: Any, root: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    """The modules below `root` that a policy wraps, with the arguments that it overrides. Nothing is wrapped."""
    picked = policy_targets(policy, root)
    if picked is not None:
        return {module: overrides for module, overrides in picked.items() if module is not root}
    found: dict[nn.Module, dict[str, Any]] = {}

    def wrapped_numel(module: nn.Module) -> int:
        """After `_recursive_wrap` in torch/distributed/fsdp/wrap.py."""
        numel = sum(parameter.numel() for parameter in module.parameters())
        if not policy(module=module, recurse=True, nonwrapped_numel=numel):
            return 0
        below = sum(map(wrapped_numel, module.children()))
        if module is root or not policy(module=module, recurse=False, nonwrapped_numel=numel - below):
            return below
        found[module] = {}
        return numel

    wrapped_numel(root)
    return found
