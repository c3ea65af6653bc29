"""Grouping a module's weights into FSDP's units, and making the module compute as those units would."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from lightning.pytorch.plugins.precision import FSDPPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_memsize._compat.torch_tensors import local_part
from lightning_memsize.inputs.batches import map_arrays
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import STEPS, FsdpUnit, lineage_of
from lightning_memsize.rehearsal.placing import materialise
from lightning_memsize.rehearsal.ranks.fsdp_requests import ShardingRequest, fsdp1_requests, fsdp2_requests, picked_by

UNITS = "_memsize_units"
"""The attribute in which the hollow module keeps its units. They are worked out before its weights change dtype."""
TRUE_DTYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
"""The dtype that Lightning converts the weights to, for each precision that changes them."""


def is_sharded_in_units(job: Job) -> bool:
    """Return whether the job's strategy is FSDP or FSDP2, which shard the module unit by unit."""
    return job.parallelism.kind in ("fsdp", "model_parallel")


# Working out the units.


def units_of(module: nn.Module, job: Job) -> list[FsdpUnit]:
    """Return the units that the job's strategy would make of a module, innermost first. The module is only read."""
    return list(_requests_by_unit(module, job))


def _requests_by_unit(root: nn.Module, job: Job) -> dict[FsdpUnit, ShardingRequest]:
    """Return the units, innermost first, each with its request. A weight belongs to the first unit that holds it."""
    module_names_by_request = _module_names_by_request(root, job)
    unclaimed_names = {weight: name for name, weight in root.named_parameters()}
    converted_dtype = _converted_dtype(job)
    units = {}
    for request, module_names in module_names_by_request.items():
        weights = {}
        for module_name in module_names:
            for weight in root.get_submodule(module_name).parameters():
                if weight in unclaimed_names and weight not in request.ignored:
                    weights[unclaimed_names.pop(weight)] = weight
        units[_unit_of(request, module_names, weights, converted_dtype)] = request
    return units


def _module_names_by_request(root: nn.Module, job: Job) -> dict[ShardingRequest, list[str]]:
    """Return the names of the modules that share each request, with children before parents and siblings in order."""
    if job.parallelism.fsdp is not None:
        requests = fsdp1_requests(root, job, job.parallelism.fsdp)
    else:
        requests = fsdp2_requests(root, job.parallelism.world_size)
    positions = {name: position for position, (name, _) in enumerate(root.named_modules())}

    def children_first(name: str) -> list[int]:
        path = [positions[ancestor] for ancestor in lineage_of(name) if ancestor in positions]
        # The last number is above every position, so a module sorts after all of its descendants.
        return [*path, len(positions)]

    module_names: dict[ShardingRequest, list[str]] = {}
    for name in sorted(requests, key=children_first):
        module_names.setdefault(requests[name], []).append(name)
    return module_names


def _unit_of(
    request: ShardingRequest,
    module_names: list[str],
    weights: dict[str, nn.Parameter],
    converted_dtype: torch.dtype | None,
) -> FsdpUnit:
    dtypes = [weight.dtype for weight in weights.values()]
    widest_dtype = max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
    stored_dtype = converted_dtype or widest_dtype
    compute_dtype = request.param_dtype or stored_dtype
    reduce_dtype = request.reduce_dtype or compute_dtype
    return FsdpUnit(
        modules=tuple(module_names),
        shapes={name: tuple(local_part(weight).shape) for name, weight in weights.items()},
        shards=request.shards,
        stored_itemsize=stored_dtype.itemsize,
        compute_itemsize=compute_dtype.itemsize,
        reduce_itemsize=reduce_dtype.itemsize,
        reshard_after_forward=request.reshard_after_forward,
        offload=request.offload,
    )


def _converted_dtype(job: Job) -> torch.dtype | None:
    """Return the dtype that the precision plugin gives the weights before they are sharded, or None if they stay."""
    if job.script_loop:
        return None
    if job.parallelism.fsdp is None:
        return TRUE_DTYPES.get(job.precision)
    # In older releases of Lightning, FSDP's plugin leaves the weights as they are.
    if "convert_module" not in vars(FSDPPrecision):
        return None
    if job.precision == "32-true":
        return torch.float32
    return TRUE_DTYPES.get(job.precision)


# Making the hollow module compute as its units would.


def wrap_in_units(root: nn.Module, job: Job) -> None:
    """Give the hollow module FSDP's dtypes and activation checkpointing. Nothing is wrapped, so names stay."""
    requests = _requests_by_unit(root, job)
    vars(root)[UNITS] = list(requests)

    weights = dict(root.named_parameters())
    compute_dtypes = {}
    for unit, request in requests.items():
        for weight_name in unit.shapes:
            compute_dtypes[weights[weight_name]] = request.param_dtype
    materialise(root, compute_dtypes)

    options = job.parallelism.fsdp
    if options is not None and options.checkpointing_policy is not None:
        for module in picked_by(options.checkpointing_policy, root):
            _run_checkpointed(module)

    in_inner_units: set[nn.Module] = set()
    for unit, request in requests.items():
        for module_name in unit.modules:
            module = root.get_submodule(module_name)
            for submodule in module.modules():
                if submodule not in in_inner_units:
                    _cast_buffers(submodule, request.buffer_dtype)
            in_inner_units.update(module.modules())
            if request.input_dtype or request.output_dtype:
                for method in _entry_methods(module, module_name, job):
                    setattr(module, method, _with_casts(getattr(module, method), request))


def _run_checkpointed(module: nn.Module) -> None:
    """Put the module's forward under activation checkpointing, with no wrapper that would change its name."""
    module.forward = partial(checkpoint, module.forward, use_reentrant=False)


def _cast_buffers(module: nn.Module, dtype: torch.dtype | None) -> None:
    """Convert the floating-point buffers that a module holds directly, unless `dtype` is None."""
    if dtype is None:
        return
    for name, buffer in list(module.named_buffers(recurse=False)):
        if buffer.is_floating_point() and buffer.dtype != dtype:
            setattr(module, name, buffer.to(dtype))


def _entry_methods(module: nn.Module, module_name: str, job: Job) -> list[str]:
    """Return the names of the methods whose calls pass through the FSDP wrapper of a unit's module."""
    is_root = module_name == ""
    if is_root and job.parallelism.fsdp is not None and not job.script_loop:
        # Lightning passes its steps through the forward of FSDP1's outermost wrapper.
        step_names = [step_name for step_name in STEPS.values() if hasattr(module, step_name)]
        if step_names:
            return step_names
    return ["forward"]


def _with_casts(function: Callable[..., Any], request: ShardingRequest) -> Callable[..., Any]:
    """Return the function with its inputs and outputs cast to the dtypes of the request."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _cast((args, kwargs), request.input_dtype)
        return _cast(function(*args, **kwargs), request.output_dtype)

    return call


def _cast(data: Any, dtype: torch.dtype | None) -> Any:
    """Return the data with each floating-point tensor in it converted, or as it is if `dtype` is None."""
    if dtype is None:
        return data

    def convert(array: Any) -> Any:
        if isinstance(array, torch.Tensor) and array.is_floating_point():
            return array.to(dtype)
        return array

    return map_arrays(data, convert)
