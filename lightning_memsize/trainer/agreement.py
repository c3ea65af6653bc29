"""One decision for all ranks, from exactly one collective that each rank joins whatever happened to it."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_memsize.records.choice import Choice
from lightning_memsize.trainer.sizing import Choices, Proposal

_NO_CHOICE = Choice(0, 0, 0)


class Vote(NamedTuple):
    """What one rank found."""

    required_bytes: int
    budget_bytes: int
    short: bool
    """The run does not fit as it stands."""
    failed: bool
    hopeless: bool
    blocked: bool
    """This rank's choices cannot be applied."""
    choices: Choices
    loaders: dict[str, int]
    """How many each role has."""


def gather(trainer: Trainer, vote: Vote, roles: Sequence[str]) -> list[Vote]:
    """Every rank's vote, by rank."""
    if trainer.world_size == 1:
        return [vote]
    sizes = [(*astuple(vote.choices.get(role, _NO_CHOICE)), vote.loaders.get(role, 0)) for role in roles]
    numbers = torch.tensor([*map(int, vote[:6]), *sum(sizes, ())], device=trainer.strategy.root_device)

    def read(row: list[Any]) -> Vote:
        by_role = {role: row[6 + 4 * index : 10 + 4 * index] for index, role in enumerate(roles)}
        choices = {role: Choice(*four[:3]) for role, four in by_role.items() if four[0]}
        return Vote._make([*row[:6], choices, {role: four[3] for role, four in by_role.items()}])

    return list(map(read, trainer.strategy.all_gather(numbers).reshape(-1, len(numbers)).tolist()))


def agree(votes: Sequence[Vote], own: Proposal) -> Proposal:
    """The sizes that fit on every rank. A rank that has no estimate follows the others down, but not up."""
    agreed, alike = {}, True
    for role in dict.fromkeys(role for vote in votes for role in vote.choices):
        known = [vote.choices[role] for vote in votes if role in vote.choices]
        least = min(known, key=lambda choice: choice.ratio)
        agreed[role] = (
            replace(least, batch_size=least.requested) if least.ratio > 1 and len(known) < len(votes) else least
        )
        # Ranks that asked for different sizes would not keep the same number of batches.
        alike &= len({choice.requested for choice in known}) == 1
    if not alike and any(choice.changes for choice in agreed.values()):
        return Proposal(agreed, obstacle="the ranks have different batch sizes")
    blocked = "another rank cannot change it" if any(vote.blocked for vote in votes) else None
    return Proposal(agreed, obstacle=own.obstacle or blocked)


def speaks(votes: Sequence[Vote], rank: int) -> bool:
    """Whether this rank is the first of those that have the same thing to say."""
    findings = [(vote.short, vote.failed) for vote in votes]
    return len(votes) == 1 or findings.index(findings[rank]) == rank
