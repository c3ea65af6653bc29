"""Keeping several ranks in agreement when one of them cuts a batch or repeats a step.

Under DDP a rank may do either alone, unless the step itself communicates. Then, as under FSDP and DeepSpeed, the ranks
are "in lockstep": every rank must run the step equally often.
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
from lightning_memsize.micro_batches import gpu_memory

# How long a rank that has run out of memory waits for the others to do so at the same point.
_WAIT_SECONDS = 20.0
_POLL_SECONDS = 0.01

# Every rank starts the same loops in the same order, so a loop gets the same number on all of them.
_loop_numbers = itertools.count()


class RankGroup:
    """One loop's view of the other ranks. On a single device it does nothing.

    Before a batch, ranks in lockstep `agree_on` the number of micro-batches. During the batch, `watching` finds out
    whether the step communicates, and `without_reducing` holds the gradient reduction back until the last micro-batch.

    After a failure, `prepare_to_repeat` says whether this rank can run the micro-batch again. If not, `give_up` makes
    the other ranks fail too, where they would otherwise hang. Both talk through torch.distributed's key-value store,
    since a collective would be matched with the one that the other ranks are waiting in.
    """

    def __init__(self, trainer: Trainer, *, trains: bool) -> None:
        self._trainer = trainer
        self._trains = trains
        self._has_other_ranks = trainer.world_size > 1
        self._awaits_first_agreement = self._has_other_ranks
        self._store_prefix = f"lightning_memsize/micro_batches/{next(_loop_numbers)}"
        self._failure_comparisons = 0
        """The number of times that the ranks have compared where they failed, which gives each time new keys."""
        self._reducing_batches = 0
        """The number of batches after which DDP has reduced the gradients."""
        self._is_in_user_step = False
        """Whether the latest forward pass is, or has failed, in the user's step and not in DDP's own work around it."""
        self.communicates = False
        """Whether the step has been seen to communicate, which every rank sees in the same batch."""

    # The strategy.

    @cached_property
    def ddp(self) -> DistributedDataParallel | None:
        """The DDP wrapper, if there is one. The strategy has made it by the first batch, and nothing asks earlier."""
        model = self._trainer.strategy.model
        return model if isinstance(model, DistributedDataParallel) else None

    @cached_property
    def is_sharded(self) -> bool:
        """Whether the strategy is DeepSpeed, FSDP or FSDP2, which manage the gradients themselves."""
        strategy = self._trainer.strategy
        is_deepspeed = strategy.handles_gradient_accumulation
        return is_deepspeed or is_a(strategy, "FSDPStrategy", "ModelParallelStrategy")

    @property
    def in_lockstep(self) -> bool:
        """Whether every rank must run the step equally often."""
        reduces_in_each_backward = self._trains and self.ddp is None
        return self._has_other_ranks and (self.communicates or reduces_in_each_backward)

    @property
    def can_recover_alone(self) -> bool:
        """Whether this rank is sure to survive running out of memory, whatever the others do."""
        return not (self._awaits_first_agreement or self.in_lockstep or self.is_sharded)

    # Running a batch.

    def agree_on(self, count: int) -> int | None:
        """Return the number of micro-batches that all ranks run for this batch, or None if each keeps its own count.

        At the first batch it is not yet known whether the step communicates, so the ranks agree in any case.
        """
        if not (self._awaits_first_agreement or self.in_lockstep):
            return None
        self._awaits_first_agreement = False
        strategy = self._trainer.strategy
        counts = strategy.all_gather(torch.tensor([count], device=strategy.root_device))
        return max(count, *counts.flatten().tolist())

    def end_loop(self) -> None:
        """Join the first agreement if this rank has had no batch, since the other ranks are waiting in it."""
        if self._awaits_first_agreement:
            self.agree_on(1)

    def end_reducing_batch(self) -> None:
        """See to it that DDP's first buckets are freed when it rebuilds them, at the start of the next batch.

        NCCL lets go of a collective's tensors in the first collective after its watchdog has seen that one finish. The
        rebuild has a collective. If that comes too soon, the old buckets stay through all of the next micro-batches.
        """
        self._reducing_batches += 1
        if self.ddp is None:
            return
        # With a static graph DDP rebuilds them one step later, and with unused parameters never.
        if self.ddp.static_graph:
            rebuilds_next = self._reducing_batches <= 2
        else:
            rebuilds_next = self._reducing_batches == 1 and not self.ddp.find_unused_parameters
        if rebuilds_next:
            gpu_memory.wait_until_idle(self._trainer.strategy.root_device)

    def watching(self) -> AbstractContextManager[object]:
        """Return a context for a forward pass, which notes whether the user's step communicates.

        Call this only in a `with` statement, since under DDP it patches at once.
        """
        if self.ddp is not None:
            # DDP's own collectives do not count, so only its call of the module is watched.
            self._is_in_user_step = False
            return patch(Effect.WATCHED_DDP, *ranks_live.inner_forward(self.ddp), self._run_watched)
        if self._has_other_ranks:
            return self._watched()
        self._is_in_user_step = True
        return nullcontext()

    def _run_watched(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._watched():
            return forward(*args, **kwargs)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        collectives_before = ranks_live.collectives_so_far()
        self._is_in_user_step = True
        try:
            yield
        finally:
            if self._has_other_ranks and ranks_live.collectives_so_far() != collectives_before:
                self.communicates = True
        # After an error the flag stays set, for `prepare_to_repeat` to read.
        self._is_in_user_step = False

    def without_reducing(self) -> AbstractContextManager[object]:
        """Return a context for a micro-batch before the last, in which DDP and DeepSpeed only accumulate gradients."""
        strategy: Any = self._trainer.strategy
        if strategy.handles_gradient_accumulation:
            return ranks_live.before_the_boundary(strategy.model)
        if self.ddp is not None:
            return self.ddp.no_sync()
        return nullcontext()

    @contextmanager
    def bypassing_ddp(self) -> Iterator[None]:
        """Make DDP call the module and do nothing else inside the block.

        This is for completing gradients after DDP has begun to reduce, and for the first step of a static graph.
        """
        assert self.ddp is not None
        ddp, inner_name = ranks_live.inner_forward(self.ddp)

        def call_the_module(*args: Any, **kwargs: Any) -> Any:
            # It is looked up at each call, since `watching` patches it.
            return getattr(ddp, inner_name)(*args, **kwargs)

        broadcasts_buffers = self.ddp.require_forward_param_sync
        with Patch(Effect.WATCHED_DDP, ddp, "forward", call_the_module):
            yield
        self.ddp.require_forward_param_sync = broadcasts_buffers

    # After a failure.

    def prepare_to_repeat(self, *, in_backward: bool, position: object) -> str | None:
        """Get ready to run a failed micro-batch again and return None, or else return why this rank must not.

        `position` names the attempt alike on every rank.
        """
        obstacle = self._obstacle_after_backward() if in_backward else self._obstacle_after_forward(position)
        if obstacle is not None:
            return obstacle
        for root in self._fsdp_roots():
            ranks_live.reset_fsdp(root)
        if self.ddp is not None and not in_backward:
            # DDP has broadcast the buffers for this batch, and would broadcast them again.
            self.ddp.require_forward_param_sync = False
        return None

    def _obstacle_after_backward(self) -> str | None:
        if self.is_sharded:
            return f"{self._strategy_name} has already reduced a part of the gradients, and cannot take that back"
        if self.in_lockstep:
            return "the step communicates, and the other ranks are not repeating it"
        return None

    def _obstacle_after_forward(self, position: object) -> str | None:
        if not self._is_in_user_step:
            return "it was DDP itself that ran out"
        if self.is_sharded and not self._can_reset_strategy():
            return f"{self._strategy_name} cannot be reset after a forward pass that has failed"
        if any(ranks_live.has_unreduced_gradients(root) for root in self._fsdp_roots()):
            return "FSDP2 holds gradients that it has not reduced yet, and a reset would lose them"
        if self.in_lockstep and not self._have_all_failed_at(position):
            return "the other ranks did not run out at the same point, and are waiting for this one in a collective"
        return None

    @property
    def _strategy_name(self) -> str:
        return type(self._trainer.strategy).__name__

    def _can_reset_strategy(self) -> bool:
        """Return whether a sharded strategy can go on after a forward pass that has stopped halfway."""
        strategy: Any = self._trainer.strategy
        if strategy.handles_gradient_accumulation:
            return not strategy.zero_stage_3
        if is_a(strategy, "FSDPStrategy"):
            return False
        return all(hasattr(root, "reset_iter_state") for root in self._fsdp_roots())

    def _fsdp_roots(self) -> list[Any]:
        """Return the modules that FSDP2 has made roots, which hold its state of the running pass."""
        if not self.is_sharded:
            return []
        modules = self._trainer.lightning_module.modules()
        return [module for module in modules if is_a(module, "FSDPModule") and ranks_live.is_fsdp_root(module)]

    def _have_all_failed_at(self, position: object) -> bool:
        """Return whether every rank has run out in this attempt, after the same collectives, so that none is open."""
        store = default_store()
        self._failure_comparisons += 1
        keys = [f"{self._store_prefix}/{self._failure_comparisons}/{rank}" for rank in range(self._trainer.world_size)]
        failure_point = json.dumps([position, ranks_live.collectives_so_far()]).encode()
        store.set(keys[self._trainer.global_rank], failure_point)
        deadline = time.monotonic() + _WAIT_SECONDS
        while not store.check(keys):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return all(store.get(key) == failure_point for key in keys)

    def give_up(self, reason: str) -> None:
        """Leave the reason where the other ranks find it, and make the collective that they are waiting in fail."""
        if not self._has_other_ranks:
            return
        with suppress(Exception):
            default_store().set(self._reason_key, f"Rank {self._trainer.global_rank}: {reason}")
        ranks_live.abort_collectives()

    def reason_for_giving_up(self) -> str | None:
        """Return the reason that a rank has left in `give_up`, if one has and the store still answers."""
        if not self._has_other_ranks:
            return None
        with suppress(Exception):
            store = default_store()
            if store.check([self._reason_key]):
                return store.get(self._reason_key).decode()
        return None

    @property
    def _reason_key(self) -> str:
        return f"{self._store_prefix}/reason"
