"""These records say what `action="auto"` changes in a run's steps, besides cutting its batches."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Savings:
    """The changes that save memory and keep the results. The default changes nothing."""

    blocks: tuple[str, ...] = ()
    """The blocks that run under activation checkpointing, named as in `block_names.py`."""
    chunked_head: str | None = None
    """The name of the layer whose logits go into the loss a chunk at a time, if there is one."""
    clears_gradients: bool = False
    """Whether the last step's gradients are dropped before forward, and not after it."""
    recomputed_share: float = field(default=0.0, compare=False)
    """The FLOPs that backward repeats, as a share of those of the forward pass."""

    def __bool__(self) -> bool:
        return bool(self.blocks) or self.chunked_head is not None or self.clears_gradients


NO_SAVINGS = Savings()


class Reserve(NamedTuple):
    """Savings with more checkpointing than planned, which a live run can go over to if it is short of memory."""

    savings: Savings
    lower_bytes: int
    """By how much the planned step's peak is then lower."""


@dataclass(frozen=True)
class SavingsPlan:
    """The savings that a run starts with, and those that it has in reserve."""

    savings: Savings = NO_SAVINGS
    reserves: tuple[Reserve, ...] = ()
    """These have ever more checkpointing."""
    obstacle: str | None = None
    """Why nothing is checkpointed although the run needs it, as the end of a sentence."""


NO_SAVINGS_PLAN = SavingsPlan()
