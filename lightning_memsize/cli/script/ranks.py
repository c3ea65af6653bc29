"""A script as rank 0 of its run. Nothing is launched or sharded: the calls that would do so are only noted."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn

from lightning_memsize._compat import torch_distributed
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import ignore, patch
from lightning_memsize.inputs.batches import map_arrays
from lightning_memsize.inputs.strategies import ddp_of, parallelism_of
from lightning_memsize.records.notes import Note, Omission
from lightning_memsize.records.parallelism import Parallelism
from lightning_memsize.rehearsal.fake_gpu import VisibleGpus
from lightning_memsize.rehearsal.placing import materialise
from lightning_memsize.rehearsal.ranks.fake_group import fake_ranks
from lightning_memsize.rehearsal.ranks.fsdp_requests import mark_fully_sharded
from lightning_memsize.rehearsal.tracing.hollow import Ledger

# The arguments of FullyShardedDataParallel that are passed on to an FSDPStrategy.
_FSDP_SETTINGS = (
    "auto_wrap_policy",
    "sharding_strategy",
    "cpu_offload",
    "backward_prefetch",
    "forward_prefetch",
    "limit_all_gathers",
    "ignored_modules",
    "ignored_states",
    "device_mesh",
)


class Wrapper(nn.Module):
    """A stand-in for the wrappers of DDP, FSDP and DataParallel, which only calls the module inside.

    An instance's class also derives from the real wrapper's, so that the script's `isinstance` checks hold.
    """

    ranks: "ScriptRanks"

    # The real wrappers' versions of these need the state that their constructors would have built.
    __setattr__ = nn.Module.__setattr__
    __setstate__ = nn.Module.__setstate__
    __getstate__ = nn.Module.__getstate__
    named_parameters = nn.Module.named_parameters
    named_buffers = nn.Module.named_buffers
    train = nn.Module.train
    apply = nn.Module.apply
    set_state_dict_type = staticmethod(ignore)

    @property
    def module(self) -> nn.Module:
        """The module that the script has wrapped."""
        return nn.Module.__getattr__(self, "module")  # type: ignore[return-value]

    def __getattr__(self, name: str) -> Any:
        """Look an unknown attribute up in the module inside, as FSDP's wrapper does."""
        if name == "module" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Move the inputs to the module's device, as the real wrappers can, and call the module."""
        device = next(self.module.parameters()).device

        def to_device(array: Any) -> Any:
            return array.to(device) if torch.is_tensor(array) else array

        args, kwargs = map_arrays((args, kwargs), to_device)
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Note that the script accumulates gradients without reducing them."""
        self.ranks.uses_no_sync = True
        yield

    def register_comm_hook(self, state: Any, hook: Any) -> None:
        """Note that the estimate leaves this communication hook out."""
        self.ranks.notes.append(Omission("ddp_hook", getattr(hook, "__name__", "")))

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip the whole gradients, in place of FSDP's method for sharded ones."""
        return nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)


class ScriptRanks:
    """Runs a script's distributed code in one process, and records the parallelism that the code asks for.

    `spawn` calls its function once, as rank 0. `init_process_group` makes a fake group. The constructors of DDP, FSDP
    and DataParallel build a `Wrapper`, and `fully_shard` only marks its modules. So a rehearsal traces the plain model,
    and the estimate adds what `parallelism` would hold, as it does for a Lightning strategy.
    """

    def __init__(self, world_size: int | None, gpus: VisibleGpus, ledger: Ledger) -> None:
        """A `world_size` that is not None overrules the script's own."""
        self.world_size = world_size or 1
        self.wrapper_parallelism: Parallelism | None = None
        """The parallelism of the latest wrapper that the script has put around a model, or of its `fully_shard`."""
        self.deepspeed_parallelism: Parallelism | None = None
        """The parallelism of a Fabric under DeepSpeed, whose DDP wrapper only stands in for the engine."""
        self.uses_no_sync = False
        """The script skips the reduction of gradients while it accumulates them."""
        self.notes: list[Note] = []
        self._is_world_size_fixed = world_size is not None
        self._gpus = gpus
        self._ledger = ledger
        self._stack = ExitStack()

    @property
    def parallelism(self) -> Parallelism:
        """The parallelism to plan for. Several ranks with no wrapper are taken to reduce gradients as DDP does."""
        if self.deepspeed_parallelism is not None:
            return self.deepspeed_parallelism
        if self.wrapper_parallelism is not None:
            return self.wrapper_parallelism
        if self.world_size > 1:
            return replace(ddp_of({}, self.world_size), has_own_stream=False)
        return Parallelism()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Inside this, torch's functions that start ranks or spread a model over them come here."""
        with self._stack as stack:
            for name in ("spawn", "start_processes"):
                stack.enter_context(patch(Effect.SCRIPT_RANKS, torch.multiprocessing, name, self._spawn))
            self._replace_wrapper(nn.DataParallel, self._read_data_parallel)
            if dist.is_available():
                from torch.distributed.fsdp import FullyShardedDataParallel

                stack.enter_context(patch(Effect.SCRIPT_RANKS, dist, "init_process_group", self._init_process_group))
                self._replace_wrapper(nn.parallel.DistributedDataParallel, self._read_ddp)
                self._replace_wrapper(FullyShardedDataParallel, self._read_fsdp)
                stack.enter_context(torch_distributed.redirected_fully_shard(self._fully_shard))
            yield

    def _spawn(
        self, original: Any, fn: Callable[..., Any], args: Any = (), nprocs: int = 1, *_: Any, **__: Any
    ) -> None:
        """Stand in for `torch.multiprocessing.spawn`, whose names the parameters have, and run rank 0 here."""
        if not self._is_world_size_fixed:
            self.world_size = nprocs
        fn(0, *args)

    def _init_process_group(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        if arguments.get("backend") == "fake":
            # `fake_ranks` itself makes this call.
            original(*args, **kwargs)
            return
        if not self._is_world_size_fixed:
            launched_ranks = int(os.environ.get("WORLD_SIZE", self.world_size))
            self.world_size = max(arguments.get("world_size", launched_ranks), launched_ranks)
        self._stack.enter_context(fake_ranks(self.world_size, self.notes.append))

    def _replace_wrapper(self, wrapper_class: type, read_arguments: Callable[[dict[str, Any]], None]) -> None:
        """Have a class's constructor turn its instance into a `Wrapper`, and pass on the arguments by their names."""

        def init_wrapper(original: Callable[..., None], wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
            arguments = inspect.signature(original).bind(wrapper, *args, **kwargs).arguments
            wrapper.__class__ = type(wrapper_class.__name__, (Wrapper, type(wrapper)), {"ranks": self})
            nn.Module.__init__(wrapper)
            wrapper.add_module("module", arguments["module"])
            read_arguments(arguments)

        self._stack.enter_context(patch(Effect.SCRIPT_RANKS, wrapper_class, "__init__", init_wrapper))

    def _read_data_parallel(self, arguments: dict[str, Any]) -> None:
        """Move the module if there is one GPU, as DataParallel does. DataParallel on several is not modelled."""
        device_ids = arguments.get("device_ids") or range(self._gpus.count)
        gpu_count = len(device_ids)
        if gpu_count > 1:
            omission = Omission("strategy", "DataParallel")
            self.wrapper_parallelism = Parallelism("unknown", gpu_count, "DataParallel", notes=(omission,))
        elif gpu_count == 1:
            arguments["module"].cuda()

    def _read_ddp(self, arguments: dict[str, Any]) -> None:
        is_on_a_side_stream = bool(self._ledger.stream)
        self.wrapper_parallelism = replace(ddp_of(arguments, self.world_size), has_own_stream=is_on_a_side_stream)

    def _read_fsdp(self, arguments: dict[str, Any]) -> None:
        """Read FSDP's arguments by way of the Lightning strategy that would pass the same ones."""
        from torch.distributed.fsdp import MixedPrecision

        settings = {name: arguments[name] for name in _FSDP_SETTINGS if name in arguments}
        settings["sharding_strategy"] = settings.get("sharding_strategy") or "FULL_SHARD"
        strategy = FSDPStrategy(mixed_precision=arguments.get("mixed_precision") or MixedPrecision(), **settings)
        ranks_per_node = max(self._gpus.count, 1)
        strategy.num_nodes = max(self.world_size // ranks_per_node, 1)
        self.wrapper_parallelism = parallelism_of(strategy, self.world_size)
        materialise(arguments["module"])
        if arguments.get("device_id") is not None:
            arguments["module"].cuda()

    def _fully_shard(self, arguments: dict[str, Any]) -> None:
        """Mark the modules as FSDP2's, and move them to the GPU as it would, unless they are on the meta device."""
        mesh_shape = (self.world_size, 1)
        self.wrapper_parallelism = Parallelism("model_parallel", self.world_size, "FSDP2", mesh_shape=mesh_shape)
        for module in mark_fully_sharded(self.world_size, self.notes.append, arguments):
            if self._gpus.count > 0 and not any(weight.is_meta for weight in module.parameters()):
                module.cuda()
