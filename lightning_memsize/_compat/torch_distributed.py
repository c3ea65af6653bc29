"""The private parts of torch.distributed that rehearsing one rank needs: process groups, meshes, FSDP2 and ZeRO."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.objects import closure_cells
from lightning_memsize._compat.patching import Patch, ignore, patch

# The methods of ProcessGroup that torch.distributed's functions end in. Each release from 2.6 to 2.14 has a subset.
# collectives.py fills the outputs of GATHERS with copies of the input, and leaves those of the others unchanged. The
# deprecated `allgather_coalesced` is among the others, since it nests its outputs by rank first.
GATHERS = (
    "allgather",
    "_allgather_base",
    "allgather_into_tensor_coalesced",
    "all_gather_single",
    "all_gather_single_coalesced",
    "gather",
    "gather_into_tensor",
    "gather_single",
)
OTHER_COLLECTIVES = (
    "allgather_coalesced",
    "allreduce",
    "allreduce_coalesced",
    "alltoall",
    "alltoall_base",
    "all_to_all_single",
    "barrier",
    "monitored_barrier",
    "broadcast",
    "reduce",
    "scatter",
    "reduce_scatter",
    "_reduce_scatter_base",
    "reduce_scatter_single",
    "reduce_scatter_single_coalesced",
    "reduce_scatter_tensor_coalesced",
)
POINT_TO_POINT = ("send", "recv", "recv_anysource")


# Process groups.


@contextmanager
def fake_process_group(world_size: int) -> Iterator[None]:
    """Be rank 0 of a group with no peers and no socket, unless there is a group already (Effect.FAKE_GROUP)."""
    if not dist.is_available() or dist.is_initialized():
        yield
        return
    # torch registers the backend only in its testing package.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # init_process_group makes tracebacks start with the rank, and never undoes it.
    excepthook = sys.excepthook
    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    try:
        yield
    finally:
        sys.excepthook = excepthook
        if dist.is_initialized():
            dist.destroy_process_group()


def redirected_new_group(replacement: Callable[..., Any]) -> Patch:
    """Patch the function that every way to make a subgroup ends in, under whatever name it was imported."""
    return patch(Effect.ONE_RANK, dist.distributed_c10d, "_new_group_with_tag", replacement)


def fake_subgroups() -> Patch:
    """Give each new subgroup the fake backend, whichever it asks for. A real one would wait for the other ranks."""

    def new_fake_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        arguments.update(backend="fake", backend_options=None)
        return original(**arguments)

    return redirected_new_group(new_fake_group)


def group_size(group: Any) -> int:
    """Return the size of the group that a functional collective is given, which is usually given by its name."""
    if isinstance(group, str):
        resolve: Any = dist.distributed_c10d._resolve_process_group
        group = resolve(group)
    return group.size()


# Meshes and DTensors.


def set_device_mesh(module: torch.nn.Module, mesh: Any) -> None:
    """Set `LightningModule.device_mesh`, which has no setter."""
    module._device_mesh = mesh


def mesh_without_devices(device_type: str, shape: tuple[int, int]) -> Any:
    """Return a mesh like ModelParallelStrategy's, for devices that need not be here.

    Building a mesh for "cuda" would start the driver, so it is built for the CPU and told its type afterwards.
    """
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data_parallel", "tensor_parallel"))
    # Later releases have a read-only property over a private attribute.
    attribute = "_device_type" if hasattr(mesh, "_device_type") else "device_type"
    setattr(mesh, attribute, device_type)
    return mesh


class _IdleRngTracker:
    """A stand-in for the object that keeps the ranks' generators in step for DTensors. The stand-in does nothing."""

    distribute_region_enabled = False

    def _distribute_region(self, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        return nullcontext()


@contextmanager
def unseeded_dtensors() -> Iterator[None]:
    """Keep random ops on DTensors from sharing a seed between the ranks, and from advancing the real generator."""
    from torch.distributed.tensor import _random

    with Patch(Effect.DTENSOR_SEED, _random, "_rng_tracker", _IdleRngTracker()):
        yield


# FSDP2. Each call of `fully_shard` makes a unit, which has a state and, if it has weights, a parameter group. The
# group has an FSDPParam for each weight. None of the three has a public interface.


def redirected_fully_shard(replacement: Callable[[dict[str, Any]], object]) -> Patch:
    """Have `fully_shard` shard nothing, and hand `replacement` the arguments of each call, with their defaults.

    Users import `fully_shard` by name, so replacing that name would miss their calls. The patch goes further in, on
    the cell in which the function's decorator holds the real function.
    """
    from torch.distributed.fsdp import fully_shard

    signature = inspect.signature(fully_shard)

    def report_call(original: Any, module: Any, **kwargs: Any) -> Any:
        bound = signature.bind(module, **kwargs)
        bound.apply_defaults()
        replacement(bound.arguments)
        return module

    return patch(Effect.ONE_RANK, closure_cells(fully_shard)["func"], "cell_contents", report_call)


def unsharded_weights(root: torch.nn.Module) -> dict[int, torch.Tensor]:
    """Return a meta tensor like each weight that FSDP2 was given, by the id of the weight that has replaced it."""
    from torch.distributed.fsdp import FSDPModule

    weights = {}
    for module in root.modules():
        if isinstance(module, FSDPModule):
            for fsdp_param in _fsdp_params(module._get_fsdp_state()):
                weights[id(_current_weight(fsdp_param))] = _weight_before_sharding(fsdp_param)
    return weights


def _fsdp_params(state: Any) -> list[Any]:
    """Return the FSDPParams of the unit with this state."""
    group = state._fsdp_param_group
    return group.fsdp_params if group else []


def _current_weight(fsdp_param: Any) -> torch.Tensor:
    """Return the weight that the module holds now in the place of an FSDPParam."""
    place = fsdp_param._module_info
    return getattr(place.module, place.param_name)


def _weight_before_sharding(fsdp_param: Any) -> torch.Tensor:
    """Return a meta tensor like an FSDPParam's original weight, which under tensor parallelism was a DTensor."""
    from torch.distributed.tensor import DTensor

    weight = torch.empty(fsdp_param._orig_size, dtype=fsdp_param.sharded_param.dtype, device="meta")
    # The name of the DTensor's layout differs between releases.
    for name in ("_unsharded_dtensor_spec", "_tp_spec"):
        if spec := getattr(fsdp_param, name, None):
            return DTensor(weight, spec, requires_grad=False)
    return weight


def fully_shard_arguments(module: torch.nn.Module) -> tuple[object, dict[str, Any]] | None:
    """Return the unit of a module that is really sharded, and what `fully_shard` was given for it, or else None.

    The unit is given as its state, an object that all modules of one call of `fully_shard` share.
    """
    from torch.distributed.fsdp import FSDPModule, OffloadPolicy

    if not isinstance(module, FSDPModule):
        return None
    state = module._get_fsdp_state()
    group = state._fsdp_param_group
    weights_of_unit = {_current_weight(fsdp_param) for fsdp_param in _fsdp_params(state)}
    arguments = {
        "ignored_params": set(module.parameters()) - weights_of_unit,
        "mesh": group.mesh_info.mesh if group else None,
        "mp_policy": state._mp_policy,
        "offload_policy": group.offload_policy if group else OffloadPolicy(),
        "reshard_after_forward": _reshard_after_forward(state),
    }
    return state, arguments


def _reshard_after_forward(state: Any) -> bool | None:
    """Return a unit's `reshard_after_forward`, where None means that it reshards unless it is the outermost unit."""
    group = state._fsdp_param_group
    if group is None or group.post_forward_mesh_info is None:
        return False
    # Before torch 2.8 the outermost unit stayed gathered whatever was asked, which is what None means since.
    is_automatic = getattr(state, "_auto_reshard_after_forward", True)
    return None if is_automatic else True


def strip_fully_shard(module: torch.nn.Module) -> None:
    """Undo what `fully_shard` does to a module, except to its parameters."""
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed.fsdp import FSDPModule

    if isinstance(module, FSDPModule):
        # `fully_shard` gave the module a new class, whose bases are FSDPModule and the module's own class.
        module.__class__ = type(module).__bases__[1]
    vars(module).pop(STATE_KEY, None)
    vars(module).pop(REGISTRY_KEY, None)
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            defined_in = getattr(hook, "__module__", None)
            if defined_in and defined_in.startswith("torch.distributed.fsdp"):
                del hooks[key]


# ZeroRedundancyOptimizer.


@contextmanager
def fullest_zero_rank(world_size: int, on_overlap: Callable[[], None]) -> Iterator[None]:
    """Make each new ZeroRedundancyOptimizer take the largest partition among `world_size` ranks, and never send it.

    An optimizer that asks for `overlap_with_ddp` is built without that option, and `on_overlap` is called.
    """
    with warnings.catch_warnings():
        # The import compiles TorchScript, which is deprecated.
        warnings.simplefilter("ignore")
        from torch.distributed.optim import ZeroRedundancyOptimizer

    def init_optimizer(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(original).bind(*args, **kwargs)
        if bound.arguments.get("overlap_with_ddp"):
            on_overlap()
        # Views of a bucket take the same bytes as the parameters that they replace.
        bound.arguments.update(overlap_with_ddp=False, parameters_as_bucket_view=False)
        original(*bound.args, **bound.kwargs)

    def init_local_optimizer(original: Callable[[Any], None], optimizer: Any) -> None:
        if optimizer.process_group is dist.group.WORLD:
            optimizer.world_size = world_size
        sizes_by_rank = [_trainable_elements(groups) for groups in optimizer._partition_parameters()]
        optimizer.rank = sizes_by_rank.index(max(sizes_by_rank))
        original(optimizer)
        # The state is then found where every other optimizer keeps it.
        optimizer.state = optimizer.optim.state

    with (
        patch(Effect.ONE_RANK, ZeroRedundancyOptimizer, "__init__", init_optimizer),
        patch(Effect.ONE_RANK, ZeroRedundancyOptimizer, "_init_local_optimizer", init_local_optimizer),
        patch(Effect.ONE_RANK, ZeroRedundancyOptimizer, "_sync_params", ignore),
    ):
        yield


def _trainable_elements(parameter_groups: list[dict[str, Any]]) -> int:
    """Return the number of elements in the trainable parameters of an optimizer's groups."""
    count = 0
    for group in parameter_groups:
        for parameter in group["params"]:
            if parameter.requires_grad:
                count += parameter.numel()
    return count
