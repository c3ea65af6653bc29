"""Group a module's parameters into FSDP's units, and make it compute as those units would."""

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

# Where the module keeps its units. They are read before its parameters change dtype.
UNITS = "_memsize_units"
TRUE_DTYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}


def units_of(module: nn.Module, job: Job) -> list[FsdpUnit]:
    """The units that the strategy would make of a module, which is only read."""
    return list(_units(module, job))


def is_sharded_in_units(job: Job) -> bool:
    """Return whether the job's strategy is FSDP or FSDP2, which shard the module unit by unit."""
    return job.parallelism.kind in ("fsdp", "model_parallel")


def run_checkpointed(module: nn.Module) -> None:
    """Put the module's forward under activation checkpointing, with no wrapper that would change its name."""
    module.forward = partial(checkpoint, module.forward, use_reentrant=False)


def wrap_in_units(root: nn.Module, job: Job) -> None:
    """Give the hollow module FSDP's dtypes and activation checkpointing. Nothing is wrapped, so names stay."""
    units = _units(root, job)
    vars(root)[UNITS] = list(units)
    parameters = dict(root.named_parameters())
    dtypes = {parameters[name]: request.param_dtype for unit, request in units.items() for name in unit.shapes}
    materialise(root, dtypes)

    options = job.parallelism.fsdp
    if options and options.checkpointing_policy is not None:
        for module in picked_by(options.checkpointing_policy, root):
            run_checkpointed(module)
    settled: set[nn.Module] = set()
    for unit, request in units.items():
        for name in unit.modules:
            module = root.get_submodule(name)
            _cast_buffers([child for child in module.modules() if child not in settled], request.buffer_dtype)
            settled.update(module.modules())
            if request.input_dtype or request.output_dtype:
                # Lightning passes its steps through the forward of FSDP1's outermost wrapper.
                steps = (
                    [step for step in STEPS.values() if hasattr(module, step)]
                    if options and not (name or job.script_loop)
                    else []
                )
                for method in steps or ["forward"]:
                    setattr(module, method, _casting(getattr(module, method), request))


def _units(root: nn.Module, job: Job) -> dict[FsdpUnit, ShardingRequest]:
    options = job.parallelism.fsdp
    requests = fsdp1_requests(root, job, options) if options else fsdp2_requests(root, job.parallelism.world_size)
    order = {name: index for index, (name, _) in enumerate(root.named_modules())}
    members: dict[ShardingRequest, list[str]] = {}
    # Children before parents, and siblings in order.
    for name in sorted(
        requests, key=lambda name: [*(order[part] for part in lineage_of(name) if part in order), len(order)]
    ):
        members.setdefault(requests[name], []).append(name)

    unclaimed = {parameter: name for name, parameter in root.named_parameters()}
    converted = _converted_dtype(job)
    units = {}
    for request, names in members.items():
        owned = {
            unclaimed.pop(parameter): parameter
            for name in names
            for parameter in root.get_submodule(name).parameters()
            if parameter in unclaimed and parameter not in request.ignored
        }
        dtypes = [parameter.dtype for parameter in owned.values()]
        stored = converted or max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
        compute = request.param_dtype or stored
        unit = FsdpUnit(
            modules=tuple(names),
            shapes={name: tuple(local_part(parameter).shape) for name, parameter in owned.items()},
            shards=request.shards,
            stored_itemsize=stored.itemsize,
            compute_itemsize=compute.itemsize,
            reduce_itemsize=(request.reduce_dtype or compute).itemsize,
            reshard_after_forward=request.reshard_after_forward,
            offload=request.offload,
        )
        units[unit] = request
    return units


def _converted_dtype(job: Job) -> torch.dtype | None:
    """What the precision plugin turns the weights into before they are sharded."""
    if job.script_loop:
        return None
    if job.parallelism.fsdp is None:
        return TRUE_DTYPES.get(job.precision)
    # In older releases of Lightning, FSDP's plugin leaves them as they are.
    if "convert_module" not in vars(FSDPPrecision):
        return None
    return torch.float32 if job.precision == "32-true" else TRUE_DTYPES.get(job.precision)


def _cast_buffers(modules: list[nn.Module], dtype: torch.dtype | None) -> None:
    for module in modules:
        for name, buffer in list(module.named_buffers(recurse=False)):
            if dtype not in (None, buffer.dtype) and buffer.is_floating_point():
                setattr(module, name, buffer.to(dtype))


def _casting(function: Callable[..., Any], request: ShardingRequest) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _cast((args, kwargs), request.input_dtype)
        return _cast(function(*args, **kwargs), request.output_dtype)

    return call


def _cast(data: Any, dtype: torch.dtype | None) -> Any:
    def convert(array: Any) -> Any:
        return array.to(dtype) if isinstance(array, torch.Tensor) and array.is_floating_point() else array

    return data if dtype is None else map_arrays(data, convert)
