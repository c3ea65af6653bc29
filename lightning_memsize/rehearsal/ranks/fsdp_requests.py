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

REQUEST = "_memsize_request"
"""The attribute in which a module keeps the `ShardingRequest` of an intercepted call."""

# With these sharding strategies of FSDP1, a unit stays gathered from forward until backward.
_STAYS_GATHERED = ("SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2")
# These methods of FSDPModule change what is held in ways that are not modelled. Each is given with the value of its
# first argument that leaves the default as it is.
_UNMODELLED_METHODS = {
    "set_requires_gradient_sync": True,
    "set_requires_all_reduce": True,
    "set_reshard_after_backward": True,
    "set_modules_to_forward_prefetch": [],
    "set_modules_to_backward_prefetch": [],
    "set_reduce_scatter_max_input_buffers": 1,
}


@dataclass(eq=False)
class ShardingRequest:
    """How FSDP is asked to treat one unit. The modules that have the very same request form that unit.

    A dtype of None leaves those tensors as they are.
    """

    shards: int
    reshard_after_forward: bool | None
    """None is FSDP's default: yes, unless the unit is the outermost."""
    offload: bool
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    buffer_dtype: torch.dtype | None = None
    input_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    ignored: frozenset[nn.Parameter] = frozenset()
    """The weights that are left out of the unit."""


# FSDP2.


def fsdp2_requests(root: nn.Module, world_size: int) -> dict[str, ShardingRequest]:
    """Return the requests by module name, from intercepted calls and from modules that are really sharded."""
    requests: dict[str, ShardingRequest] = {}
    by_real_unit: dict[object, ShardingRequest] = {}
    for name, module in root.named_modules():
        if REQUEST in vars(module):
            requests[name] = vars(module)[REQUEST]
        elif real_sharding := fully_shard_arguments(module):
            unit, arguments = real_sharding
            requests[name] = by_real_unit.setdefault(unit, _fsdp2_request(arguments, world_size))
    return requests


def _fsdp2_request(arguments: dict[str, Any], world_size: int) -> ShardingRequest:
    """Return the request that these arguments of `fully_shard` make."""
    from torch.distributed.fsdp import CPUOffloadPolicy

    mesh = arguments["mesh"]
    precision = arguments["mp_policy"]
    return ShardingRequest(
        shards=world_size if mesh is None else mesh.shape[-1],
        reshard_after_forward=_reshards_after_forward(arguments["reshard_after_forward"]),
        offload=isinstance(arguments["offload_policy"], CPUOffloadPolicy),
        param_dtype=precision.param_dtype,
        reduce_dtype=precision.reduce_dtype,
        input_dtype=precision.param_dtype if precision.cast_forward_inputs else None,
        output_dtype=precision.output_dtype,
        ignored=frozenset(arguments.get("ignored_params") or ()),
    )


def _reshards_after_forward(argument: bool | int | None) -> bool | None:
    """Return what this argument of `fully_shard` amounts to, or None if it is the installed release's default."""
    from torch.distributed.fsdp import fully_shard

    default = inspect.signature(fully_shard).parameters["reshard_after_forward"].default
    if argument is None or argument is default:
        return None
    # A number reshards over that many ranks only. Staying gathered is the safe side of that.
    return argument is True


def mark_fully_sharded(world_size: int, note: Callable[[Note], None], arguments: dict[str, Any]) -> list[nn.Module]:
    """Take the place of a call of `fully_shard` with these arguments, and return the modules that it was given."""
    request = _fsdp2_request(arguments, world_size)
    if arguments.get("dp_mesh_dims") is not None:
        note(Omission("setting", "fully_shard's dp_mesh_dims"))
    if isinstance(arguments["module"], nn.Module):
        modules = [arguments["module"]]
    else:
        modules = list(arguments["module"])
    for module in modules:
        mark_as_fsdp2_module(module, request, note)
    return modules


def mark_as_fsdp2_module(module: nn.Module, request: ShardingRequest, note: Callable[[Note], None]) -> None:
    """Leave the request on a module, and give the module stand-ins for the methods that `fully_shard` adds."""
    from torch.distributed.fsdp import FSDPModule

    vars(module)[REQUEST] = request
    for name in dir(FSDPModule):
        if not name.startswith("_"):
            vars(module)[name] = partial(_call_fsdp2_method, note, module, name)


def _call_fsdp2_method(
    note: Callable[[Note], None], module: nn.Module, name: str, /, *args: Any, **kwargs: Any
) -> None:
    """Take the place of the named method of FSDPModule. The setters take a value, and most then take `recurse`."""
    recurse = kwargs.pop("recurse", args[1] if len(args) > 1 else True)
    values = [*args, *kwargs.values()]
    value = values[0] if values else None
    if name == "set_reshard_after_forward":
        affected_modules = module.modules() if recurse else [module]
        for affected in affected_modules:
            if REQUEST in vars(affected):
                vars(affected)[REQUEST].reshard_after_forward = value
    elif name in _UNMODELLED_METHODS and value != _UNMODELLED_METHODS[name]:
        note(Omission("fsdp_control", name))


# FSDP1.


def fsdp1_requests(root: nn.Module, job: Job, options: Fsdp) -> dict[str, ShardingRequest]:
    """Return the requests by module name, from intercepted calls of `wrap` or else from the strategy's options."""
    names = {module: name for name, module in root.named_modules()}
    wrapped_by_hand = {name: vars(module)[REQUEST] for module, name in names.items() if REQUEST in vars(module)}
    # Lightning leaves a module alone once any part of it has been wrapped by hand.
    if wrapped_by_hand:
        return wrapped_by_hand

    ignored = _ignored_weights(options)
    requests = {}
    if options.wrap_policy is not None:
        for module, overrides in picked_by(options.wrap_policy, root).items():
            requests[names[module]] = fsdp1_request(job, options, overrides)
        precision = _mixed_precision(job, options)
        for module, name in names.items():
            if isinstance(module, full_precision_classes(precision)):
                requests[name] = _full_precision_request(job, options, precision.param_dtype)
    requests[""] = fsdp1_request(job, options, {}, is_root=True)
    return {name: replace(request, ignored=ignored) for name, request in requests.items()}


def fsdp1_request(job: Job, options: Fsdp, overrides: dict[str, Any], *, is_root: bool = False) -> ShardingRequest:
    """Return the request of the strategy's options, with the arguments that a policy or `wrap` overrides."""
    sharding_strategy = options.sharding_strategy
    if overrides.get("sharding_strategy"):
        sharding_strategy = overrides["sharding_strategy"].name
    offload = options.cpu_offload
    if overrides.get("cpu_offload"):
        offload = overrides["cpu_offload"].offload_params

    if sharding_strategy == "NO_SHARD":
        shards = 1
    elif options.shards > 1:
        shards = options.shards
    else:
        # The strategy's own options give no group to shard over, as when only this module overrides NO_SHARD.
        shards = job.parallelism.world_size
    reshard_after_forward = False if sharding_strategy in _STAYS_GATHERED else None
    request = ShardingRequest(shards, reshard_after_forward, offload)

    precision = overrides.get("mixed_precision", _mixed_precision(job, options))
    if precision is not None:
        request.param_dtype = precision.param_dtype
        request.reduce_dtype = precision.reduce_dtype
        request.buffer_dtype = precision.buffer_dtype
        if precision.cast_forward_inputs or (is_root and precision.cast_root_forward_inputs):
            request.input_dtype = precision.param_dtype
    return request


def _full_precision_request(job: Job, options: Fsdp, compute_dtype: torch.dtype | None) -> ShardingRequest:
    """Return the request for a module that FSDP keeps out of mixed precision, as it does a batch norm.

    `compute_dtype` is that of the other modules. FSDP casts such a module's inputs up, and its outputs back to that.
    """
    request = fsdp1_request(job, options, {"mixed_precision": None})
    others_use_less = compute_dtype not in (None, torch.float32)
    if others_use_less and "true" not in job.precision:
        request.input_dtype = torch.float32
        request.output_dtype = compute_dtype
    return request


def _ignored_weights(options: Fsdp) -> frozenset[nn.Parameter]:
    """Return the weights of the modules and parameters that the strategy leaves whole."""
    weights: set[nn.Parameter] = set()
    for ignored in options.ignored:
        if isinstance(ignored, nn.Module):
            weights.update(ignored.parameters())
        else:
            weights.add(ignored)
    return frozenset(weights)


def _mixed_precision(job: Job, options: Fsdp) -> Any:
    """Return FSDP's MixedPrecision for the job. Lightning is asked, as its answer differs between releases."""
    from lightning.pytorch.plugins.precision import FSDPPrecision

    if options.mixed_precision is not None:
        return options.mixed_precision
    with warnings.catch_warnings():
        # Lightning warns of a scaler without a GPU, and of true half precision. The real run gives those that apply.
        warnings.simplefilter("ignore")
        return FSDPPrecision(job.precision).mixed_precision_config  # type: ignore[arg-type]


def picked_by(policy: Any, root: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    """Return the modules below `root` that a wrap policy picks, each with the arguments that it overrides for them.

    Nothing is wrapped.
    """
    targets = policy_targets(policy, root)
    if targets is None:
        return {module: {} for module in _picked_by_function(policy, root)}
    return {module: overrides for module, overrides in targets.items() if module is not root}


def _picked_by_function(policy: Callable[..., bool], root: nn.Module) -> list[nn.Module]:
    """Ask a policy that is a function as `_recursive_wrap` in torch/distributed/fsdp/wrap.py does."""
    picked = []

    def pick_within(module: nn.Module) -> int:
        """Pick among a module and its descendants, and return how many elements the picked ones have."""
        numel = sum(weight.numel() for weight in module.parameters())
        if not policy(module=module, recurse=True, nonwrapped_numel=numel):
            return 0
        picked_numel = sum(pick_within(child) for child in module.children())
        if module is root or not policy(module=module, recurse=False, nonwrapped_numel=numel - picked_numel):
            return picked_numel
        picked.append(module)
        return numel

    pick_within(root)
    return picked
