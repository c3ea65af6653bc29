"""The other ranks of a distributed run, which do not exist. A rehearsal and the command both work with these."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_memsize._compat import torch_distributed
from lightning_memsize._compat.collectives import silent_collectives
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch
from lightning_memsize.records.notes import Note, Omission


@contextmanager
def fake_ranks(world_size: int, note: Callable[[Note], None]) -> Iterator[None]:
    """Inside this, the process is rank 0 of so many, and every collective is answered without communicating.

    In a fork of a real rank, the real process group stays, and so does its rank. `note` is told of a call that cannot
    be answered.
    """
    with ExitStack() as stack:
        if dist.is_initialized() and dist.get_backend() != "fake":
            stack.enter_context(torch_distributed.redirected_new_group(_refuse_new_group))
        else:
            stack.enter_context(torch_distributed.fake_process_group(world_size))
            stack.enter_context(torch_distributed.fake_subgroups())
        stack.enter_context(silent_collectives(partial(note, Omission("point_to_point"))))
        stack.enter_context(patch(Effect.ONE_RANK, nn.SyncBatchNorm, "forward", _plain_batch_norm))
        yield


def _refuse_new_group(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("A rehearsal cannot create a process group, as the other ranks would have to join it")


def _plain_batch_norm(original: Any, module: nn.BatchNorm2d, tensor: torch.Tensor) -> torch.Tensor:
    """SyncBatchNorm's kernels need a real GPU. It saves what a plain batch norm does, apart from a count per rank."""
    return nn.BatchNorm2d.forward(module, tensor)
