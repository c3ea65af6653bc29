"""One decision for all ranks, from exactly one collective that each rank joins whatever happened to it."""

from __future__ import annotations

from dataclasses import astuple
from typing import TYPE_CHECKING, NamedTuple

import torch

from lightning_memsize.records.choice import Choice

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Size(NamedTuple):
    """A Choice for one loop, and how many loaders that loop has. All zeros when a rank has none."""

    requested: int = 0
    batch_size: int = 0
    factor: int = 0
    loaders: int = 0

    @classmethod
    def of(cls, choice: Choice | None, loaders: int) -> Size:
        return cls() if choice is None else cls(*astuple(choice), loaders)  # type: ignore[call-arg]

    @property
    def choice(self) -> Choice:
        return Choice(self.requested, self.batch_size, self.factor)


class Vote(NamedTuple):
    required_bytes: int
    budget_bytes: int
    short: bool
    """The run does not fit as it stands."""
    failed: bool
    hopeless: bool
    blocked: bool
    """This rank's choice cannot be applied."""
    main: Size
    validation: Size


def gather(trainer: Trainer, vote: Vote) -> list[Vote]:
    """Every rank's vote, by rank."""
    if trainer.world_size == 1:
        return [vote]
    numbers = torch.tensor([*map(int, vote[:6]), *vote.main, *vote.validation], device=trainer.strategy.root_device)
    rows = trainer.strategy.all_gather(numbers).reshape(-1, len(numbers)).tolist()
    return [Vote(row[0], row[1], *map(bool, row[2:6]), Size(*row[6:10]), Size(*row[10:])) for row in rows]  # type: ignore[call-arg,arg-type]


def smallest(sizes: list[Size]) -> Size | None:
    """The size that fits on every rank. A rank that has no estimate follows the others down, but not up."""
    known = [size for size in sizes if size.requested]
    least = min(known, key=lambda size: size.choice.ratio, default=None)
    if least is not None and least.batch_size > least.requested and len(known) < len(sizes):
        return least._replace(batch_size=least.requested)
    return least


def differ(sizes: list[Size]) -> bool:
    """Ranks that asked for different sizes would not keep the same number of batches."""
    return len({size.requested for size in sizes if size.requested}) > 1
