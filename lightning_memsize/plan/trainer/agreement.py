"""One decision for all ranks, through collectives that each rank joins whatever happened to it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_memsize.plan.trainer.proposal import Proposal
from lightning_memsize.plan.trainer.sizing import Choices
from lightning_memsize.records.choice import BatchChoice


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
    """The sizes of its loaders."""
    loaders: dict[str, int]
    """How many each role has."""


def gather(trainer: Trainer, vote: Vote) -> list[Vote]:
    """Return every rank's vote, by rank."""
    if trainer.world_size == 1:
        return [vote]
    if not torch.distributed.is_initialized():
        # A strategy with collectives of its own, as XLA's, can still broadcast objects.
        return [trainer.strategy.broadcast(vote, src=rank) for rank in range(trainer.world_size)]
    votes = [vote] * trainer.world_size
    torch.distributed.all_gather_object(votes, vote)
    return votes


def agree(votes: Sequence[Vote], own: Proposal) -> Proposal:
    """Return the loaders' sizes that fit on every rank. A rank with no estimate follows the others down, but not up."""
    agreed, alike = {}, True
    for role in dict.fromkeys(role for vote in votes for role in vote.choices):
        known = [vote.choices[role] for vote in votes if role in vote.choices]
        least = min(known, key=lambda choice: choice.ratio)
        is_unbacked = least.ratio > 1 and len(known) < len(votes)
        agreed[role] = replace(least, batch_size=least.requested) if is_unbacked else least
        # Ranks that asked for different sizes would not keep the same number of batches.
        alike &= len({choice.requested for choice in known}) == 1
    if not any(choice.resizes for choice in agreed.values()):
        kept = {role: BatchChoice(choice.requested, choice.requested) for role, choice in own.choices.items()}
        return replace(own, choices=kept)
    if not alike:
        return Proposal(agreed, obstacle="the ranks have different batch sizes")
    blocked = "another rank cannot change it" if any(vote.blocked for vote in votes) else None
    return replace(own, choices=agreed, obstacle=own.obstacle or blocked)


def speaks(votes: Sequence[Vote], rank: int) -> bool:
    """Whether this rank is the first of those that have the same thing to say."""
    findings = [(vote.short, vote.failed) for vote in votes]
    return len(votes) == 1 or findings.index(findings[rank]) == rank
