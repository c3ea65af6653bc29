"""The private parts of torch.distributed that rehearsing one rank needs.

Users import `fully_shard` by name, so replacing that name would miss it: it is intercepted further in.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch, ignore, patch

# The methods of ProcessGroup that torch.distributed's functions end in. Each release from 2.6 to 2.14 has a subset.
GATHERS = (
    *("allgather", "_allgather_base", "allgather_into_tensor_coalesced", "all_gather_single"),
    *("all_gather_single_coalesced", "gather", "gather_into_tensor", "gather_single"),
)
OTHER_COLLECTIVES = (
    *("allgather_coalesced", "allreduce", "allreduce_coalesced", "alltoall", "alltoall_base", "all_to_all_single"),
    *("barrier", "monitored_barrier", "broadcast", "reduce", "scatter", "reduce_scatter", "_reduce_scatter_base"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
)
POINT_TO_POINT = ("send", "recv", "recv_anysource")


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
    """Whatever backend a new group asks for, since a real one would wait for the other ranks."""

    def make(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        return original(**arguments | {"backend": "fake", "backend_options": None})

    return redirected_new_group(make)


def set_device_mesh(module: torch.nn.Module, mesh: Any) -> None:
    """Set `LightningModule.device_mesh`, which has no setter."""
    module._device_mesh = mesh


def redirected_fully_shard(replacement: Callable[[dict[str, Any]], object]) -> Patch:
    """Hand `replacement` the arguments of each call, with defaults. The decorator holds the real function in a cell."""
    from torch.distributed.fsdp import fully_shard

    cells = dict(zip(fully_shard.__code__.co_freevars, fully_shard.__closure__ or (), strict=True))
    signature = inspect.signature(fully_shard)

    def call(original: Any, module: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(module, **kwargs)
        arguments.apply_defaults()
        replacement(arguments.arguments)
        return module

    return patch(Effect.ONE_RANK, cells["func"], "cell_contents", call)


def mesh_without_devices(device_type: str, shape: tuple[int, int]) -> Any:
    """ModelParallelStrategy's mesh. Building one for "cuda" would start the driver, so it is told its type later."""
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data_parallel", "tensor_parallel"))
    setattr(mesh, "_device_type" if hasattr(mesh, "_device_type") else "device_type", device_type)
    return mesh


@contextmanager
def unseeded_dtensors() -> Iterator[None]:
    """Random ops on DTensors would share a seed between the ranks, once, and then move the real generator on."""
    from torch.distributed.tensor import _random

    class Tracker:
        distribute_region_enabled = False
        _distribute_region = staticmethod(lambda *args, **kwargs: nullcontext())

    with Patch(Effect.DTENSOR_SEED, _random, "_rng_tracker", Tracker()):
        yield


def unsharded_weights(root: torch.nn.Module) -> dict[int, torch.Tensor]:
    """By the id of each weight that FSDP2 has sharded, a meta tensor like the one that it was given."""
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor

    states = (module._get_fsdp_state() for module in root.modules() if isinstance(module, FSDPModule))
    groups = (state._fsdp_param_group for state in states)
    found = {}
    for each in (each for group in groups if group for each in group.fsdp_params):
        whole = torch.empty(each._orig_size, dtype=each.sharded_param.dtype, device="meta")
        spec = getattr(each, "_unsharded_dtensor_spec", None) or getattr(each, "_tp_spec", None)
        held = getattr(each._module_info.module, each._module_info.param_name)
        found[id(held)] = DTensor(whole, spec, requires_grad=False) if spec else whole
    return found


def fully_shard_arguments(module: torch.nn.Module) -> tuple[object, dict[str, Any]] | None:
    """For a module that is really sharded: an object that its whole unit shares, and what `fully_shard` was given."""
    from torch.distributed.fsdp import FSDPModule, OffloadPolicy

    if not isinstance(module, FSDPModule):
        return None
    state = module._get_fsdp_state()
    group = state._fsdp_param_group
    # Before torch 2.8 the outermost unit stayed gathered whatever was asked, which is what None means since.
    automatic = getattr(state, "_auto_reshard_after_forward", True)
    reshards = group is not None and group.post_forward_mesh_info is not None
    places = [parameter._module_info for parameter in group.fsdp_params] if group else []
    return state, {
        "ignored_params": set(module.parameters()) - {getattr(place.module, place.param_name) for place in places},
        "mesh": group.mesh_info.mesh if group else None,
        "mp_policy": state._mp_policy,
        "offload_policy": group.offload_policy if group else OffloadPolicy(),
        "reshard_after_forward": None if automatic and reshards else reshards,
    }


def strip_fully_shard(module: torch.nn.Module) -> None:
    """Undo what `fully_shard` does to a module apart from its parameters."""
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed.fsdp import FSDPModule

    if isinstance(module, FSDPModule):
        module.__class__ = type(module).__bases__[1]
    vars(module).pop(STATE_KEY, None)
    vars(module).pop(REGISTRY_KEY, None)
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if (getattr(hook, "__module__", "") or "").startswith("torch.distributed.fsdp"):
                del hooks[key]


@contextmanager
def fullest_zero_rank(world_size: int, on_overlap: Callable[[], None]) -> Iterator[None]:
    """Make each new ZeroRedundancyOptimizer take the largest partition among `world_size` ranks, and never send it."""
    with warnings.catch_warnings():
        # The import compiles TorchScript, which is deprecated.
        warnings.simplefilter("ignore")
        from torch.distributed.optim import ZeroRedundancyOptimizer

    def initialise(construct: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(construct).bind(*args, **kwargs)
        if arguments.arguments.get("overlap_with_ddp"):
            on_overlap()
        # Views of a bucket take the same bytes as the parameters that they replace.
        arguments.arguments.update(overlap_with_ddp=False, parameters_as_bucket_view=False)
        construct(*arguments.args, **arguments.kwargs)

    def build_local(build: Callable[[Any], None], optimizer: Any) -> None:
        if optimizer.process_group is dist.group.WORLD:
            optimizer.world_size = world_size
        sizes = [
            sum(parameter.numel() for group in groups for parameter in group["params"] if parameter.requires_grad)
            for groups in optimizer._partition_parameters()
        ]
        optimizer.rank = sizes.index(max(sizes))
        build(optimizer)
        # So that the state is found where every other optimizer keeps it.
        optimizer.state = optimizer.optim.state

    with (
        patch(Effect.ONE_RANK, ZeroRedundancyOptimizer, "__init__", initialise),
        patch(Effect.ONE_RANK, ZeroRedundancyOptimizer, "_init_local_optimizer", build_local),
        patch(Effect.ONE_RANK, ZeroRedundancyOptimizer, "_sync_params", ignore),
    ):
        yield


def group_size(group: Any) -> int:
    """Of the group that a functional collective is given, which is mostly its name."""
    resolve: Any = dist.distributed_c10d._resolve_process_group
    return (resolve(group) if isinstance(group, str) else group).size()
