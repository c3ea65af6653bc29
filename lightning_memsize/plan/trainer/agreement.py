"""This module has all ranks reach one decision on the loaders' sizes and on the savings.

Each rank votes once before the run, even if its own planning has failed, so that no rank waits for another in vain.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_memsize.plan.trainer.planner_results import Choices, Draft, Proposal
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.savings import SavingsPlan


class Vote(NamedTuple):
    """What one rank tells the others of its `Draft`."""

    required_bytes: int
    budget_bytes: int
    is_short: bool
    """Whether the run does not fit on this rank unless something is changed."""
    has_failed: bool
    """Whether the step could not be traced."""
    is_hopeless: bool
    """Whether the run fits at no batch size."""
    has_obstacle: bool
    """Whether this rank cannot change its batch size."""
    loader_sizes: Choices
    """The sizes that this rank proposes. Micro-batches are left out, since each rank plans its own."""
    loader_counts: dict[str, int]
    """The number of loaders that were read for each role."""
    savings: SavingsPlan
    """The savings that this rank needs."""


def vote_for(draft: Draft) -> Vote:
    """Return this rank's vote."""
    estimate = draft.result.estimate
    proposal = draft.proposal
    return Vote(
        required_bytes=estimate.required_bytes,
        budget_bytes=estimate.budget_bytes,
        is_short=estimate.fits is False,
        has_failed=draft.result.failed,
        is_hopeless=proposal.is_hopeless,
        has_obstacle=proposal.obstacle is not None,
        loader_sizes={role: choice.delivered for role, choice in proposal.choices.items()},
        loader_counts=draft.loader_counts,
        savings=proposal.savings,
    )


def gather_votes(trainer: Trainer, vote: Vote) -> list[Vote]:
    """Return every rank's vote, in the order of the ranks. This is a collective, which all ranks must call."""
    if trainer.world_size == 1:
        return [vote]
    if not torch.distributed.is_initialized():
        # A strategy with collectives of its own, as XLA's, can still broadcast objects.
        return [trainer.strategy.broadcast(vote, src=rank) for rank in range(trainer.world_size)]
    votes = [vote] * trainer.world_size
    torch.distributed.all_gather_object(votes, vote)
    return votes


def agree(votes: Sequence[Vote], local_proposal: Proposal) -> Proposal:
    """Return this rank's proposal, with the loader sizes that fit on every rank in place of its choices.

    If loaders are to be resized and any rank cannot do that, the result has an obstacle on every rank.
    """
    sizes_by_role: dict[str, list[BatchChoice]] = {}
    for vote in votes:
        for role, size in vote.loader_sizes.items():
            sizes_by_role.setdefault(role, []).append(size)
    agreed = {role: _size_for_all_ranks(sizes, len(votes)) for role, sizes in sizes_by_role.items()}

    if not any(size.resizes for size in agreed.values()):
        as_requested = {
            role: BatchChoice(choice.requested, choice.requested) for role, choice in local_proposal.choices.items()
        }
        return replace(local_proposal, choices=as_requested)

    for sizes in sizes_by_role.values():
        # Ranks that asked for different sizes would not keep the same number of batches.
        if len({size.requested for size in sizes}) > 1:
            return Proposal(agreed, obstacle="the ranks have different batch sizes")

    obstacle = local_proposal.obstacle
    if obstacle is None and any(vote.has_obstacle for vote in votes):
        obstacle = "another rank cannot change it"
    return replace(local_proposal, choices=agreed, obstacle=obstacle)


def agreed_savings(votes: Sequence[Vote]) -> SavingsPlan:
    """Return the savings for all ranks: those of the first that needs the most."""

    def weight_of(plan: SavingsPlan) -> tuple[float, bool]:
        return plan.savings.recomputed_share, bool(plan.savings)

    return max((vote.savings for vote in votes), key=weight_of)


def _size_for_all_ranks(sizes: Sequence[BatchChoice], world_size: int) -> BatchChoice:
    """Return the smallest of the sizes that ranks have proposed for one role, relative to what each has requested.

    A rank that has proposed none follows the others to a smaller size, but not to a larger one.
    """
    smallest = min(sizes, key=lambda size: size.ratio)
    if smallest.ratio > 1 and len(sizes) < world_size:
        return replace(smallest, batch_size=smallest.requested)
    return smallest


def is_reporting_rank(votes: Sequence[Vote], rank: int) -> bool:
    """Return whether this rank is the first of those with the same finding, and so warns on behalf of them all."""
    if len(votes) == 1:
        return True
    findings = [(vote.is_short, vote.has_failed) for vote in votes]
    return findings.index(findings[rank]) == rank
