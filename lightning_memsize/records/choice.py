"""Choice: a batch size in place of the requested one, and the sizes that there are to choose from."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise

# Between two divisors further apart than this, an inexact split beats the loss of speed: 37 becomes 4 x 9, not 37 x 1.
_WIDEST_GAP = 8


@dataclass(frozen=True)
class BatchChoice:
    requested: int
    batch_size: int
    """That of the loader."""
    factor: int = 1
    """How many batches stand for one requested batch. In training, accumulation is multiplied by it."""
    micro_batches: int = 1
    """How many the largest of the loader's batches is cut into, inside its step."""

    @property
    def delivered(self) -> BatchChoice:
        """As the loader and Lightning's counters have it."""
        return self.cut_into(1)

    @property
    def resizes(self) -> bool:
        return self.batch_size != self.requested

    @property
    def cuts(self) -> bool:
        return self.micro_batches > 1

    @property
    def changes(self) -> bool:
        return self.resizes or self.cuts

    @property
    def step_size(self) -> int:
        """The samples that the step gets at once."""
        return math.ceil(self.batch_size / self.micro_batches)

    @property
    def steps(self) -> int:
        """How often the step runs for one requested batch."""
        return self.factor * self.micro_batches

    @property
    def exact(self) -> bool:
        """The effective batch stays the same."""
        return self.batch_size * self.factor == self.requested

    @property
    def ratio(self) -> Fraction:
        return Fraction(self.batch_size, self.requested)

    def count(self, batches: int) -> int:
        """What stands for a number of requested batches."""
        return batches * self.factor if self.factor > 1 else math.ceil(batches / self.ratio)

    def split_to(self, batch_size: int) -> BatchChoice:
        """The same effective batch, or the nearest, in batches of this smaller size."""
        return BatchChoice(self.requested, batch_size, self.factor * round(self.batch_size / batch_size))

    def cut_into(self, micro_batches: int) -> BatchChoice:
        return replace(self, micro_batches=micro_batches)


def splits_of(size: int) -> list[int]:
    """Smaller batch sizes that keep the effective batch, or nearly so, in rising order and ending with `size`."""
    divisors = [divisor for divisor in range(1, size + 1) if size % divisor == 0]
    sizes = set(divisors)
    for lower, upper in pairwise(divisors):
        if upper > _WIDEST_GAP * lower:
            nearest = (size // parts for parts in range(2, size))
            sizes.update(near for near in nearest if 2 * lower < near < upper)
    return sorted(sizes)


def cuts_of(size: int) -> list[int]:
    """The sizes that the largest micro-batch can have when a batch is cut evenly, in rising order."""
    return sorted({math.ceil(size / count) for count in range(1, size + 1)})


def even_edges(size: int, count: int) -> list[int]:
    """Where to cut so many samples into parts that differ by at most one, the largest first."""
    return [math.ceil(size * piece / count) for piece in range(count + 1)]
