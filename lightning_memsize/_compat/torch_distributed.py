"""The private parts of torch.distributed that rehearsing one rank needs.

Users import `fully_shard` and `parallelize_module` by name, so replacing those names would miss them: each is
intercepted further in. Every patch is process-wide, and passes calls from other threads through.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist


@contextmanager
def redirected(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of `owner.name` to `replacement`."""
    original = getattr(owner, name)
    # A class hands out the plain function of a method that is written in C++, which would no longer bind.
    stored = vars(owner)[name] if isinstance(owner, type) else original
    thread = threading.get_ident()

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(owner, name, call)
    try:
        yield
    finally:
        setattr(owner, name, stored)


@contextmanager
def fake_process_group(world_size: int) -> Iterator[None]:
    """Be rank 0 of a group with no peers. torch registers the backend for that only in its testing package."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # init_process_group makes tracebacks start with the rank, and never undoes it.
    excepthook = sys.excepthook
    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook


def redirected_new_group(replacement: Callable[..., Any]) -> Any:
    """Every way to make a subgroup ends here, under whatever name `new_group` was imported."""
    return redirected(dist.distributed_c10d, "_new_group_with_tag", replacement)


def set_device_mesh(module: torch.nn.Module, mesh: Any) -> None:
    """`LightningModule.device_mesh` has no setter."""
    module._device_mesh = mesh


@contextmanager
def redirected_fully_shard(replacement: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Hand `replacement` the arguments of each call, with defaults. The decorator holds the real function in a cell."""
    from torch.distributed.fsdp import fully_shard

    cells = dict(zip(fully_shard.__code__.co_freevars, fully_shard.__closure__ or (), strict=True))
    signature = inspect.signature(fully_shard)

    def call(module: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(module, **kwargs)
        arguments.apply_defaults()
        replacement(arguments.arguments)
        return module

    with redirected(cells["func"], "cell_contents", call):
        yield


@contextmanager
def redirected_parallel_styles(replacement: Callable[[Any], None]) -> Iterator[None]:
    """Hand `replacement` the mesh of each tensor-parallel style that is applied, and leave the module whole."""
    from torch.distributed.tensor.parallel import ParallelStyle

    def apply(style: Any, module: torch.nn.Module, device_mesh: Any) -> torch.nn.Module:
        replacement(device_mesh)
        return module

    styles: list[Any] = [ParallelStyle]
    for style in styles:
        styles.extend(subclass for subclass in style.__subclasses__() if subclass not in styles)
    with ExitStack() as stack:
        for style in styles:
            if "_apply" in vars(style):
                stack.enter_context(redirected(style, "_apply", apply))
        yield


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


def strip_parallelism(module: torch.nn.Module) -> None:
    """Undo, on a copy, what `fully_shard` and `parallelize_module` do to a module apart from its parameters."""
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed.fsdp import FSDPModule

    if isinstance(module, FSDPModule):
        module.__class__ = type(module).__bases__[1]
    vars(module).pop(STATE_KEY, None)
    vars(module).pop(REGISTRY_KEY, None)
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if (getattr(hook, "__module__", "") or "").startswith(
                ("torch.distributed.fsdp", "torch.distributed.tensor")
            ):
                del hooks[key]


@contextmanager
def fullest_zero_rank(world_size: int, on_overlap: Callable[[], None]) -> Iterator[None]:
    """Make each new ZeroRedundancyOptimizer take the largest partition among `world_size` ranks, and never send it."""
    with warnings.catch_warnings():
        # The import compiles TorchScript, which is deprecated.
        warnings.simplefilter("ignore")
        from torch.distributed.optim import ZeroRedundancyOptimizer

    construct, build = ZeroRedundancyOptimizer.__init__, vars(ZeroRedundancyOptimizer)["_init_local_optimizer"]
    signature = inspect.signature(construct)

    def initialise(*args: Any, **kwargs: Any) -> None:
        arguments = signature.bind(*args, **kwargs)
        if arguments.arguments.get("overlap_with_ddp"):
            on_overlap()
        # Views of a bucket take the same bytes as the parameters that they replace.
        arguments.arguments.update(overlap_with_ddp=False, parameters_as_bucket_view=False)
        construct(*arguments.args, **arguments.kwargs)

    def build_local(optimizer: Any) -> None:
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
        redirected(ZeroRedundancyOptimizer, "__init__", initialise),
        redirected(ZeroRedundancyOptimizer, "_init_local_optimizer", build_local),
        redirected(ZeroRedundancyOptimizer, "_sync_params", lambda optimizer: None),
    ):
        yield
