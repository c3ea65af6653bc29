"""What several ranks must have in common when one of them cuts a batch or repeats a step.

Under DDP a rank may do either alone, unless the step itself communicates. Then, as under FSDP and DeepSpeed, every rank
must run the step equally often.
"""

import itertools
import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_memsize._compat import ranks_live
from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_run import default_store
from lightning_memsize._compat.patching import Patch, patch
from lightning_memsize.micro_batches import gpu_room

# How long a rank that has run out of memory waits for the others to do so at the same point.
_WAIT_SECONDS = 20.0
_POLL_SECONDS = 0.01

# Every rank starts the same loops in the same order, so this names a loop alike on all of them.
_loops = itertools.count()


class RankGroup:
    """One loop's view of the other ranks. On a single device it does nothing."""

    def __init__(self, trainer: Trainer, *, trains: bool) -> None:
        self._trainer, self._trains = trainer, trains
        self._prefix = f"lightning_memsize/micro_batches/{next(_loops)}"
        self._are_several = trainer.world_size > 1
        self._has_met = not self._are_several
        self._joint_failures = 0
        self._reductions = 0
        self.communicates = False
        """The step has been seen to communicate, which every rank sees in the same batch."""
        self.is_in_step = False
        """The user's step is running, as opposed to DDP's own work around it."""

    @cached_property
    def ddp(self) -> DistributedDataParallel | None:
        """The strategy has wrapped the module by the first batch, and nothing asks before that."""
        model = self._trainer.strategy.model
        return model if isinstance(model, DistributedDataParallel) else None

    @cached_property
    def is_sharded(self) -> bool:
        return self._trainer.strategy.handles_gradient_accumulation or is_a(
            self._trainer.strategy, "FSDPStrategy", "ModelParallelStrategy"
        )

    @property
    def keep_step(self) -> bool:
        """Whether every rank must run the step equally often."""
        reduces_each_time = self._trains and self.ddp is None
        return self._are_several and (self.communicates or reduces_each_time)

    @property
    def recover_alone(self) -> bool:
        """Whether this rank is sure to survive running out of memory, whatever the others do."""
        return self._has_met and not (self.keep_step or self.is_sharded)

    def agree_on(self, count: int) -> int | None:
        """Return the number of micro-batches that all ranks run for this batch, or None if each has its own.

        At the first batch it is not yet known whether the step communicates, so they agree in any case.
        """
        if self._has_met and not self.keep_step:
            return None
        self._has_met = True
        own = torch.tensor([count], device=self._trainer.strategy.root_device)
        return max(count, *self._trainer.strategy.all_gather(own).flatten().tolist())

    def end_loop(self) -> None:
        """A rank that has had no batch must still join the first exchange."""
        if not self._has_met:
            self.agree_on(1)

    def end_reducing_batch(self) -> None:
        """See to it that DDP's first buckets are freed when it rebuilds them, at the start of the next batch.

        NCCL lets go of a collective's tensors in the first collective after its watchdog has seen that one finish. The
        rebuild has a collective. If that comes too soon, the old buckets stay through all of the next micro-batches.
        """
        self._reductions += 1
        if self.ddp is None:
            return
        # With a static graph DDP rebuilds them one step later, and with unused parameters never.
        if self.ddp.static_graph:
            rebuilds_next = self._reductions <= 2
        else:
            rebuilds_next = self._reductions == 1 and not self.ddp.find_unused_parameters
        if rebuilds_next:
            gpu_room.settle(self._trainer.strategy.root_device)

    def watching(self) -> AbstractContextManager[object]:
        """Around a forward pass: note whether the user's step communicates."""
        if not self._are_several and self.ddp is None:
            self.is_in_step = True
            return nullcontext()
        if self.ddp is None:
            return self._watched()
        self.is_in_step = False
        return patch(Effect.WATCHED_DDP, *ranks_live.inner_forward(self.ddp), self._run_watched)

    def _run_watched(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._watched():
            return forward(*args, **kwargs)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        self.is_in_step, before = True, ranks_live.collectives_so_far()
        try:
            yield
        finally:
            self.communicates |= self._are_several and ranks_live.collectives_so_far() != before
        self.is_in_step = False

    def without_reducing(self) -> AbstractContextManager[object]:
        """Around a micro-batch that is not the last of its batch."""
        strategy: Any = self._trainer.strategy
        if strategy.handles_gradient_accumulation:
            return ranks_live.before_the_boundary(strategy.model)
        return self.ddp.no_sync() if self.ddp else nullcontext()

    @contextmanager
    def bypassing_ddp(self) -> Iterator[None]:
        """Inside this, DDP calls the module and does nothing else."""
        assert self.ddp is not None
        ddp, name = ranks_live.inner_forward(self.ddp)
        sends_buffers = self.ddp.require_forward_param_sync
        with Patch(Effect.WATCHED_DDP, ddp, "forward", lambda *args, **kwargs: getattr(ddp, name)(*args, **kwargs)):
            yield
        self.ddp.require_forward_param_sync = sends_buffers

    def obstacle_to_repeating(self, *, in_backward: bool, position: object) -> str | None:
        """Return why this rank must not run a failed micro-batch again, or else get ready for that.

        `position` names the attempt alike on every rank.
        """
        if not (in_backward or self.is_in_step):
            return "it was DDP itself that ran out"
        if self.is_sharded and in_backward:
            return f"{self._strategy_name} has already reduced a part of the gradients, and cannot take that back"
        if self.is_sharded and not self._can_reset():
            return f"{self._strategy_name} cannot be reset after a forward pass that has failed"
        if self.keep_step and in_backward:
            return "the step communicates, and the other ranks are not repeating it"
        if self.keep_step and not self._all_failed_at(position):
            return "the other ranks did not run out at the same point, and are waiting for this one in a collective"
        for unit in self._fsdp_roots():
            unit.reset_iter_state()
        if self.ddp and not in_backward:
            # DDP has sent the buffers for this batch, and would send them again.
            self.ddp.require_forward_param_sync = False
        return None

    @property
    def _strategy_name(self) -> str:
        return type(self._trainer.strategy).__name__

    def _can_reset(self) -> bool:
        strategy: Any = self._trainer.strategy
        if strategy.handles_gradient_accumulation:
            return not strategy.zero_stage_3
        return not is_a(strategy, "FSDPStrategy") and all(
            hasattr(each, "reset_iter_state") for each in self._fsdp_roots()
        )

    def _fsdp_roots(self) -> list[Any]:
        modules = self._trainer.lightning_module.modules() if self.is_sharded else ()
        return [module for module in modules if is_a(module, "FSDPModule") and ranks_live.is_fsdp_root(module)]

    def _all_failed_at(self, position: object) -> bool:
        """Return whether every rank has run out in this attempt, after the same collectives, so that none is open.

        It goes through the store, since a collective would be matched with one that the others are waiting in.
        """
        store, trainer = default_store(), self._trainer
        self._joint_failures += 1
        keys = [f"{self._prefix}/{self._joint_failures}/{rank}" for rank in range(trainer.world_size)]
        own = json.dumps([position, ranks_live.collectives_so_far()]).encode()
        store.set(keys[trainer.global_rank], own)
        deadline = time.monotonic() + _WAIT_SECONDS
        while not store.check(keys):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return all(store.get(key) == own for key in keys)

    def give_up(self, reason: str) -> None:
        """Leave the reason where the other ranks find it, and make the collective that they are waiting in fail."""
        if self._are_several:
            with suppress(Exception):
                default_store().set(f"{self._prefix}/reason", f"Rank {self._trainer.global_rank}: {reason}")
            ranks_live.abort_collectives()

    def reason_of_another(self) -> str | None:
        with suppress(Exception):
            if self._are_several and default_store().check([key := f"{self._prefix}/reason"]):
                return default_store().get(key).decode()
        return None
