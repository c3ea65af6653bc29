"""Rehearse one rank of a distributed run, without a process group and without ever communicating."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from lightning_memsize.job import Job
    from lightning_memsize.trace import Trace


class Rank:
    def prepare(self, stand_in: torch.nn.Module) -> None:
        """Call this on the copy, before its `configure_model`."""


@contextmanager
def single_rank(job: Job, trace: Trace) -> Iterator[Rank]:
    yield Rank()
