"""Rehearse one rank of a distributed run, without a process group and without ever communicating."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_memsize._compat import deepspeed, torch_distributed
from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.torch_distributed import unsharded_weights
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal.ranks.fake_group import fake_ranks
from lightning_memsize.rehearsal.ranks.fsdp_requests import (
    MARK,
    ShardingRequest,
    fsdp1_request,
    fsdp2_requests,
    mark,
    mark_fully_sharded,
)
from lightning_memsize.rehearsal.ranks.fsdp_units import UNITS


class Rank:
    """Makes the hollow module behave as one rank's, and records how it asks to be sharded."""

    def __init__(self, job: Job, trace: Trace) -> None:
        self._job = job
        self._trace = trace
        self._root: nn.Module | None = None
        self._mesh: Any = None
        self._sharded: dict[str, ShardingRequest] = {}
        self._names = {id(weight): name for name, weight in job.module.named_parameters()}
        self.unsharded: dict[int, torch.Tensor] = {}

    def prepare(self, root: nn.Module) -> None:
        """Call this on the hollow module, before its `configure_model`."""
        self._root = root
        parallelism = self._job.parallelism
        if parallelism.world_size > 1 and is_a(root, "LightningModule"):
            # The module's own all_gather ends here too.
            trainer: Any = root.trainer
            trainer.strategy.all_gather = partial(_all_gather, parallelism.world_size)
        if self._mesh is not None:
            torch_distributed.set_device_mesh(root, self._mesh)
            # A shard that becomes whole is another object, under the same name.
            for request in set(self._sharded.values()):
                request.ignored = frozenset(root.get_parameter(self._names[id(each)]) for each in request.ignored)
            for name, module in root.named_modules():
                torch_distributed.strip_fully_shard(module)
                if name in self._sharded:
                    mark(module, self._sharded[name], self._trace.note)

    def enter(self, stack: ExitStack) -> None:
        parallelism = self._job.parallelism
        if parallelism.kind == "single" and not dist.is_initialized():
            return
        stack.enter_context(fake_ranks(parallelism.world_size, self._trace.note))
        overlap = partial(self._trace.note, Omission("setting", "ZeroRedundancyOptimizer's overlap_with_ddp"))
        stack.enter_context(torch_distributed.fullest_zero_rank(parallelism.world_size, overlap))
        stack.callback(self._finish)
        if parallelism.kind == "model_parallel":
            self._mesh = getattr(self._job.module, "device_mesh", None)
            kind = "cuda" if self._job.target.gpu else "cpu"
            if self._mesh is None or (*self._mesh.shape, self._mesh.device_type) != (*parallelism.mesh_shape, kind):
                self._mesh = torch_distributed.mesh_without_devices(kind, parallelism.mesh_shape)
            stack.enter_context(torch_distributed.unseeded_dtensors())
            self._sharded = fsdp2_requests(self._job.module, parallelism.world_size)
            marking = partial(mark_fully_sharded, parallelism.world_size, self._trace.note)
            stack.enter_context(torch_distributed.redirected_fully_shard(marking))
            self.unsharded = unsharded_weights(self._job.module)
        elif parallelism.kind == "fsdp":
            from torch.distributed.fsdp.wrap import enable_wrap

            stack.enter_context(enable_wrap(wrapper_cls=self._wrap))
        self._check_weights(self._job.module)

    def _finish(self) -> None:
        if self._root is not None:
            self._trace.units = vars(self._root).get(UNITS)
            self._check_weights(self._root)

    def _check_weights(self, root: nn.Module) -> None:
        """Find what is already split in a way that hollowing hides."""
        if "torch.distributed.fsdp" not in sys.modules:
            return
        from torch.distributed.fsdp import FullyShardedDataParallel

        if any(isinstance(module, FullyShardedDataParallel) for module in root.modules()):
            self._trace.note(Omission("fsdp_wrapped"))

    def _wrap(self, module: nn.Module, **overrides: Any) -> nn.Module:
        assert self._job.parallelism.fsdp is not None
        vars(module)[MARK] = fsdp1_request(self._job, self._job.parallelism.fsdp, overrides)
        return module


@contextmanager
def single_rank(job: Job, trace: Trace) -> Iterator[Rank]:
    """Enter this around hollowing and rehearsing, outside any tensor mode. On leaving, it sets `trace.units`."""
    rank = Rank(job, trace)
    with ExitStack() as stack:
        stack.enter_context(deepspeed.optimizers_without_kernels())
        if dist.is_available():
            rank.enter(stack)
        yield rank


def _all_gather(world_size: int, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
    """`ParallelStrategy.all_gather`, which stacks a new tensor for each rank."""
    with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
        return torch.stack([tensor.clone() for _ in range(world_size if group is None else group.size())])
