"""Private names of process groups, FSDP2, DDP and DeepSpeed, for running more than one micro-batch in a live step."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

# No rank sends a message with this tag, so a receive with it times out.
_UNUSED_TAG = 2**30


def collectives_so_far() -> int:
    """Return a count that rises with each collective that this rank starts. Reading the count waits for nothing."""
    count = 0
    # torch has no public list of the process groups.
    for group in torch.distributed.distributed_c10d._world.pg_map:
        # Only gloo, NCCL and UCC keep count.
        with suppress(RuntimeError):
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def abort_collectives() -> None:
    """Close this rank's connections, so that the other ranks get an error even while its process lives on."""
    for group in list(torch.distributed.distributed_c10d._world.pg_map):
        with suppress(Exception):
            if torch.distributed.get_backend(group) == "gloo":
                _abort_gloo(group)
            else:
                group.abort()


def _abort_gloo(group: Any) -> None:
    """Let a receive time out, which raises, and makes gloo close every connection. gloo's `abort` does nothing."""
    peer = (group.rank() + 1) % group.size()
    group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def is_fsdp_root(module: Any) -> bool:
    """Return whether FSDP2 has made a sharded module a root, as it does with each that is called outside any other."""
    return bool(module._get_fsdp_state()._is_root)


def reset_fsdp(root: Any) -> None:
    """Reset FSDP2 after a forward pass that has failed, and keep the reduced gradients of earlier passes.

    In torch 2.16, `reset_iter_state` clears those too. During a pass, `parameters()` does not give their weights.
    """
    weights = [each.sharded_param for group in _fsdp_groups(root) for each in group.fsdp_params]
    gradients = [weight.grad for weight in weights]
    root.reset_iter_state()
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient


def has_unreduced_gradients(root: Any) -> bool:
    """Return whether FSDP2 holds gradients that a reset would lose, as after `set_requires_gradient_sync(False)`."""
    for group in _fsdp_groups(root):
        if group._partial_reduce_output is not None:
            return True
        for each in group.fsdp_params:
            if each.unsharded_accumulated_grad is not None:
                return True
            # The attribute exists only once the weight has been gathered.
            gathered_weight = getattr(each, "_unsharded_param", None)
            if gathered_weight is not None and gathered_weight.grad is not None:
                return True
    return False


def _fsdp_groups(root: Any) -> list[Any]:
    """Return the groups of weights that FSDP2 gathers together, for a root and all the modules below it."""
    return [group for state in root._get_fsdp_state()._state_ctx.all_states for group in state._fsdp_param_groups]


def inner_forward(ddp: DistributedDataParallel) -> tuple[object, str]:
    """Return the method that calls the module, between DDP's own work before and after it, as (owner, attribute)."""
    return ddp, "_run_ddp_forward"


def reduced_weights(ddp: DistributedDataParallel) -> list[torch.Tensor]:
    """Return the weights whose gradients DDP reduces. `parameters()` also has those that DDP was told to ignore."""
    return [weight for weight in ddp._module_parameters if weight.requires_grad]


def is_first_static_graph_step(ddp: DistributedDataParallel) -> bool:
    """Return whether DDP is in its first step under `static_graph`, which reduces only at the end of backward."""
    return ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued


def check_reduced(ddp: DistributedDataParallel) -> None:
    """Raise unless DDP has finished the reduction that it began."""
    ddp.reducer._check_reducer_finalized()


@contextmanager
def before_the_boundary(engine: Any) -> Iterator[None]:
    """Tell a DeepSpeed engine that more backward passes follow before its step.

    The engine's public `set_gradient_accumulation_boundary` cannot be taken back.
    """
    previous_value = engine._is_gradient_accumulation_boundary
    engine._is_gradient_accumulation_boundary = False
    try:
        yield
    finally:
        engine._is_gradient_accumulation_boundary = previous_value
