"""A script as rank 0 of its run. Nothing is launched or sharded: the calls that would are only noted."""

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

_FSDP_SETTINGS = (
    *("auto_wrap_policy", "sharding_strategy", "cpu_offload", "backward_prefetch", "forward_prefetch"),
    *("limit_all_gathers", "ignored_modules", "ignored_states", "device_mesh"),
)


class Wrapper(nn.Module):
    """What DDP's, FSDP's and DataParallel's wrappers become. They keep their class as a base, for `isinstance`."""

    ranks: "ScriptRanks"
    __setattr__, __setstate__ = nn.Module.__setattr__, nn.Module.__setstate__
    __getstate__ = nn.Module.__getstate__
    named_parameters, named_buffers = nn.Module.named_parameters, nn.Module.named_buffers
    train, apply = nn.Module.train, nn.Module.apply
    set_state_dict_type = staticmethod(ignore)

    @property
    def module(self) -> nn.Module:
        return nn.Module.__getattr__(self, "module")  # type: ignore[return-value]

    def __getattr__(self, name: str) -> Any:
        """As FSDP's does, it answers for the module inside."""
        if name == "module" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        device = next(self.module.parameters()).device
        args, kwargs = map_arrays((args, kwargs), lambda each: each.to(device) if torch.is_tensor(each) else each)
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self.ranks.holds_back = True
        yield

    def register_comm_hook(self, state: Any, hook: Any) -> None:
        self.ranks.notes.append(Omission("ddp_hook", getattr(hook, "__name__", "")))

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        return nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)


class ScriptRanks:
    def __init__(self, world_size: int | None, gpu: VisibleGpus, ledger: Ledger) -> None:
        """A `world_size` overrules the script's own."""
        self.parallelism: Parallelism | None = None
        """Of the wrapper that the script has put around its model."""
        self.decided: Parallelism | None = None
        """In place of that, where the wrapper only stands in for the real one."""
        self.world_size = world_size or 1
        self.holds_back = False
        """It skips the reduction of gradients while it accumulates them."""
        self.notes: list[Note] = []
        self._is_fixed, self._gpu, self._ledger = world_size is not None, gpu, ledger
        self._stack = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._stack as stack:
            for name in ("spawn", "start_processes"):
                stack.enter_context(patch(Effect.SCRIPT_RANKS, torch.multiprocessing, name, self._spawn))
            self._wrap(nn.DataParallel, self._read_data_parallel)
            if dist.is_available():
                from torch.distributed.fsdp import FullyShardedDataParallel

                stack.enter_context(patch(Effect.SCRIPT_RANKS, dist, "init_process_group", self._join))
                self._wrap(nn.parallel.DistributedDataParallel, self._read_ddp)
                self._wrap(FullyShardedDataParallel, self._read_fsdp)
                stack.enter_context(torch_distributed.redirected_fully_shard(self._fully_shard))
            yield

    def _spawn(
        self, original: Any, fn: Callable[..., Any], args: Any = (), nprocs: int = 1, *_: Any, **__: Any
    ) -> None:
        self.world_size = self.world_size if self._is_fixed else nprocs
        fn(0, *args)

    def _join(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if given.get("backend") == "fake":
            return original(*args, **kwargs)
        if not self._is_fixed:
            self.world_size = max(given.get("world_size", 0), int(os.environ.get("WORLD_SIZE", self.world_size)))
        self._stack.enter_context(fake_ranks(self.world_size, self.notes.append))
        return None

    def _wrap(self, cls: type, read: Callable[[dict[str, Any]], None]) -> None:
        def construct(original: Callable[..., None], wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
            arguments = inspect.signature(original).bind(wrapper, *args, **kwargs).arguments
            wrapper.__class__ = type(cls.__name__, (Wrapper, type(wrapper)), {"ranks": self})
            nn.Module.__init__(wrapper)
            wrapper.add_module("module", arguments["module"])
            read(arguments)

        self._stack.enter_context(patch(Effect.SCRIPT_RANKS, cls, "__init__", construct))

    def _read_data_parallel(self, arguments: dict[str, Any]) -> None:
        if (count := len(arguments.get("device_ids") or range(self._gpu.count))) > 1:
            self.parallelism = Parallelism(
                "unknown", count, "DataParallel", notes=(Omission("strategy", "DataParallel"),)
            )
        elif count:
            arguments["module"].cuda()

    def _read_ddp(self, arguments: dict[str, Any]) -> None:
        self.parallelism = replace(ddp_of(arguments, self.world_size), has_own_stream=bool(self._ledger.stream))

    def _read_fsdp(self, arguments: dict[str, Any]) -> None:
        from torch.distributed.fsdp import MixedPrecision

        settings = {name: arguments[name] for name in _FSDP_SETTINGS if name in arguments}
        settings["sharding_strategy"] = settings.get("sharding_strategy") or "FULL_SHARD"
        strategy = FSDPStrategy(mixed_precision=arguments.get("mixed_precision") or MixedPrecision(), **settings)
        strategy.num_nodes = max(self.world_size // max(self._gpu.count, 1), 1)
        self.parallelism = parallelism_of(strategy, self.world_size)
        materialise(arguments["module"])
        if arguments.get("device_id") is not None:
            arguments["module"].cuda()

    def _fully_shard(self, arguments: dict[str, Any]) -> None:
        self.parallelism = Parallelism("model_parallel", self.world_size, "FSDP2", mesh_shape=(self.world_size, 1))
        for module in mark_fully_sharded(self.world_size, self.notes.append, arguments):
            if self._gpu.count and not any(weight.is_meta for weight in module.parameters()):
                module.cuda()
