"""One decision for all ranks, through collectives that each rank joins whatever happened to it."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_memsize.data.workload import VALIDATION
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

    def read(row: list[Any]) -> Vote:
        by_role = {role: row[6 + 5 * index : 11 + 5 * index] for index, role in enumerate(roles)}
        choices = {role: Choice(five[0], five[1], five[2], bool(five[3])) for role, five in by_role.items() if five[0]}
        return Vote._make([*row[:6], choices, {role: five[4] for role, five in by_role.items()}])

    return list(map(read, _from_all(trainer, [*vote[:6], *sum(sizes, ())])))


def _from_all(trainer: Trainer, numbers: Sequence[Any]) -> list[list[int]]:
    own = torch.tensor(list(map(int, numbers)), device=trainer.strategy.root_device)
    return trainer.strategy.all_gather(own).reshape(-1, len(own)).tolist()


class LateAgreement:
    """For the loops that no rank could plan: at the first batch of each, the ranks settle on the most pieces."""

    def __init__(self, trainer: Trainer, votes: Sequence[Vote], stage: str) -> None:
        self._trainer, self._roles = trainer, (stage, VALIDATION)
        unplanned = {
            stage: all(vote.failed for vote in votes),
            VALIDATION: stage == "fit" and not any(VALIDATION in vote.choices for vote in votes),
        }
        self._due = {role for role in self._roles if unplanned[role] and len(votes) > 1}

    def allows(self, role: str) -> bool:
        return self._trainer.world_size == 1 or role in self._due

    def settle(self, role: str, own: Choices) -> Choices:
        """Call it at every batch and at the end of the loop, whatever became of planning. It exchanges once."""
        if role not in self._due:
            return own
        self._due.remove(role)
        mine = [own.get(each, _NO_CHOICE) for each in self._roles]
        rows = _from_all(self._trainer, [*(choice.factor for choice in mine), *(choice.requested for choice in mine)])
        agreed = {}
        for index, each in enumerate(self._roles):
            factor, requested = max(row[index :: len(mine)] for row in rows)
            if factor > 1:
                agreed[each] = own.get(each, Choice(requested, requested)).cut_into(factor)
        return agreed


def agree(votes: Sequence[Vote], own: Proposal) -> Proposal:
    """The sizes that fit on every rank. A rank that has no estimate follows the others down, but not up."""
    agreed, alike = {}, True
    for role in dict.fromkeys(role for vote in votes for role in vote.choices):
        known = [vote.choices[role] for vote in votes if role in vote.choices]
        least = min(known, key=lambda choice: choice.ratio)
        agreed[role] = (
            replace(least, batch_size=least.requested) if least.ratio > 1 and len(known) < len(votes) else least
        )
        if any(choice.cuts for vote in votes for choice in vote.choices.values()):
            agreed[role] = least.cut_into(max(choice.factor for choice in known))
        # Ranks that asked for different sizes would not keep the same number of batches.
        alike &= len({choice.requested for choice in known}) == 1
    if not alike and any(choice.delivered.changes for choice in agreed.values()):
        return Proposal(agreed, obstacle="the ranks have different batch sizes")
    blocked = "another rank cannot change it" if any(vote.blocked for vote in votes) else None
    return Proposal(agreed, obstacle=own.obstacle or blocked)


def speaks(votes: Sequence[Vote], rank: int) -> bool:
    """Whether this rank is the first of those that have the same thing to say."""
    findings = [(vote.short, vote.failed) for vote in votes]
    return len(votes) == 1 or findings.index(findings[rank]) == rank
