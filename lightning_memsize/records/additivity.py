"""Additivity: how the pieces of a training batch add up to the whole, and where they do not."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Doubt(NamedTuple):
    """A reason why a step over pieces gives another result than one over the whole batch."""

    kind: Literal["state", "compares", "selection", "tokens", "not_mean", "counts", "batch_norm", "unchecked"]
    line: str = ""
    subject: str = ""
    """The name of the tensor, or of the function that counts batches."""


class Tokens(NamedTuple):
    """What a loss averages over: the entries of one of the batch's tensors that are not `ignored`."""

    position: int
    ignored: float
    start: int
    """The first column that counts. Next-token prediction leaves one out."""


@dataclass(frozen=True)
class Additivity:
    is_sum: bool = False
    """The loss is a sum over samples. Otherwise it is taken for a mean."""
    tokens: Tokens | None = None
    kept: frozenset[str] = frozenset()
    """Tensors that the step updates whatever the batch holds. Each piece must find them as the first did."""
    doubts: tuple[Doubt, ...] = ()
    unless_cut: tuple[Doubt, ...] = ()
    """Those that hold for a resized loader, but not for a batch that is cut inside the step."""
    leads: bool = True
    """The samples are in the first dimension of every tensor of the batch."""

    def left(self, *, cuts: bool) -> tuple[Doubt, ...]:
        """The doubts that remain. Under a resized loader, `configure_optimizers` is shown the requested counts."""
        resized = (doubt for doubt in self.unless_cut if doubt.subject != "configure_optimizers")
        return (*self.doubts, *(() if cuts else resized))

    @property
    def is_helped_by_cutting(self) -> bool:
        return self.left(cuts=False) != self.left(cuts=True)
