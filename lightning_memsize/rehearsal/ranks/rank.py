"""Rehearsing one rank of a distributed run, without the other ranks and without ever communicating."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_memsize._compat import deepspeed, torch_distributed
from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch
from lightning_memsize._compat.torch_distributed import unsharded_weights
from lightning_memsize.records.job import Job, Ranks
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal.frames import caller_frame
from lightning_memsize.rehearsal.ranks.fake_group import fake_ranks
from lightning_memsize.rehearsal.ranks.fsdp_requests import (
    REQUEST,
    ShardingRequest,
    fsdp1_request,
    fsdp2_requests,
    mark_as_fsdp2_module,
    mark_fully_sharded,
)
from lightning_memsize.rehearsal.ranks.fsdp_units import UNITS
from lightning_memsize.rehearsal.ranks.reads import RankReads, is_users


class Rank:
    """Makes the hollow module behave as one rank's, and records how it asks to be sharded.

    Nothing is really sharded in a rehearsal. Calls of FSDP's `wrap` and of `fully_shard` only leave a `ShardingRequest`
    on their modules. A module that FSDP2 has sharded already is made whole again, and gets the same requests.
    `memory/parallel` later adds what the strategy holds.
    """

    def __init__(self, job: Job, trace: Trace) -> None:
        self.unsharded_weights: dict[int, torch.Tensor] = {}
        """By the id of each weight that FSDP2 has sharded already, a meta tensor like the whole weight."""
        self.reads = RankReads(trace, job.parallelism.world_size)
        self._job = job
        self._trace = trace
        self._hollow_root: nn.Module | None = None
        self._device_mesh: Any = None
        """The mesh that the module is shown under ModelParallelStrategy, and None under any other."""
        self._earlier_requests: dict[str, ShardingRequest] = {}
        """By module name, what FSDP2 was asked for before the rehearsal."""
        self._weight_names = {id(weight): name for name, weight in job.module.named_parameters()}

    def enter(self, stack: ExitStack) -> None:
        """Put the fake ranks and the replacements for the job's strategy on the stack. A single device needs none."""
        parallelism = self._job.parallelism
        if parallelism.kind == "single" and not dist.is_initialized():
            return
        stack.enter_context(fake_ranks(parallelism.world_size, self._trace.note))
        if dist.get_backend() == "fake":
            stack.enter_context(patch(Effect.ONE_RANK, dist, "get_rank", self._get_rank))
        note_overlap = partial(self._trace.note, Omission("setting", "ZeroRedundancyOptimizer's overlap_with_ddp"))
        stack.enter_context(torch_distributed.fullest_zero_rank(parallelism.world_size, note_overlap))
        stack.callback(self._record_units)
        if parallelism.kind == "model_parallel":
            self._enter_fsdp2(stack)
        elif parallelism.kind == "fsdp":
            from torch.distributed.fsdp.wrap import enable_wrap

            stack.enter_context(enable_wrap(wrapper_cls=self._mark_as_wrapped))
        self._note_real_wrappers(self._job.module)

    def _get_rank(self, original: Callable[..., int], group: Any = None) -> int:
        """Tell the user's code the job's rank. To torch itself, this process stays the first of its fake group."""
        # One frame up is the patch, and the next is its caller.
        reader = caller_frame(2)
        if group is not None or not is_users(reader):
            return original(group)
        self.reads.note_number(reader)
        return (self._job.ranks or Ranks()).global_rank

    def _enter_fsdp2(self, stack: ExitStack) -> None:
        module = self._job.module
        world_size = self._job.parallelism.world_size
        self._device_mesh = self._mesh_for_job()
        stack.enter_context(torch_distributed.unseeded_dtensors())
        self._earlier_requests = fsdp2_requests(module, world_size)
        replacement = partial(mark_fully_sharded, world_size, self._trace.note)
        stack.enter_context(torch_distributed.redirected_fully_shard(replacement))
        self.unsharded_weights = unsharded_weights(module)

    def _mesh_for_job(self) -> Any:
        """Return the module's own device mesh if that is what the job asks about, or else a fake one that is."""
        shape = self._job.parallelism.mesh_shape
        device_type = "cuda" if self._job.target.gpu else "cpu"
        mesh = getattr(self._job.module, "device_mesh", None)
        if mesh is not None and tuple(mesh.shape) == tuple(shape) and mesh.device_type == device_type:
            return mesh
        return torch_distributed.mesh_without_devices(device_type, shape)

    def _mark_as_wrapped(self, module: nn.Module, **overrides: Any) -> nn.Module:
        """Take the place of the wrapper class in FSDP's `wrap`, and return the module itself."""
        assert self._job.parallelism.fsdp is not None
        vars(module)[REQUEST] = fsdp1_request(self._job, self._job.parallelism.fsdp, overrides)
        return module

    def prepare(self, root: nn.Module) -> None:
        """Give the hollow module what its strategy would. Call this before the module's `configure_model`."""
        self._hollow_root = root
        world_size = self._job.parallelism.world_size
        if world_size > 1 and is_a(root, "LightningModule"):
            # The module's own all_gather ends here too.
            trainer: Any = root.trainer
            trainer.strategy.all_gather = partial(_all_gather, world_size)
        if self._device_mesh is not None:
            torch_distributed.set_device_mesh(root, self._device_mesh)
            self._replace_sharding_by_requests(root)

    def _replace_sharding_by_requests(self, root: nn.Module) -> None:
        """Undo any real `fully_shard` on the hollow module, and leave the same request in its place."""
        for request in set(self._earlier_requests.values()):
            # A shard that has become whole is another object, under the same name.
            ignored_names = [self._weight_names[id(weight)] for weight in request.ignored]
            request.ignored = frozenset(root.get_parameter(name) for name in ignored_names)
        for name, module in root.named_modules():
            torch_distributed.strip_fully_shard(module)
            if name in self._earlier_requests:
                mark_as_fsdp2_module(module, self._earlier_requests[name], self._trace.note)

    def _record_units(self) -> None:
        if self._hollow_root is not None:
            self._trace.units = vars(self._hollow_root).get(UNITS)
            self._note_real_wrappers(self._hollow_root)

    def _note_real_wrappers(self, root: nn.Module) -> None:
        """Add a note if FSDP1 has really wrapped a part of the module. That splits weights in a way hollowing hides."""
        if "torch.distributed.fsdp" not in sys.modules:
            return
        from torch.distributed.fsdp import FullyShardedDataParallel

        if any(isinstance(module, FullyShardedDataParallel) for module in root.modules()):
            self._trace.note(Omission("fsdp_wrapped"))


@contextmanager
def single_rank(job: Job, trace: Trace) -> Iterator[Rank]:
    """Inside this, the process is one rank of the job's run. On leaving, `trace.units` is set.

    Enter this context around hollowing and rehearsing, outside any tensor mode.
    """
    rank = Rank(job, trace)
    with ExitStack() as stack:
        stack.enter_context(deepspeed.optimizers_without_kernels())
        if dist.is_available():
            rank.enter(stack)
        yield rank


def _all_gather(world_size: int, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
    """Allocate as `ParallelStrategy.all_gather` does, which stacks a new tensor for each rank."""
    ranks = world_size if group is None else group.size()
    with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
        return torch.stack([tensor.clone() for _ in range(ranks)])
