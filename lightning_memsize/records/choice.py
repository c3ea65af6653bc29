"""A `BatchChoice` is a batch size in place of the requested one. This module also lists the sizes to choose from."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise

# If a divisor of the batch size is more than this many times the next smaller one, an inexact split beats the loss of
# speed: 37 becomes 4 batches of 9, and not 37 of 1.
_LARGEST_DIVISOR_RATIO = 8


@dataclass(frozen=True)
class BatchChoice:
    """How one loop's batches are sized: by resizing its loader, by cutting each batch inside its step, or both.

    For a requested size of 64, `BatchChoice(64, 16, factor=4)` resizes the loader to 16 and accumulates four times as
    many batches. `BatchChoice(64, 64, micro_batches=4)` leaves the loader alone, and cuts each of its batches in four.
    Either way the step gets 16 samples at once. `BatchChoice(64, 96)` enlarges the loader's batch, and with it the
    effective batch.
    """

    requested: int
    """The batch size that the user gave the loader."""
    batch_size: int
    """The batch size that the loader has in the run."""
    factor: int = 1
    """How many of the loader's batches stand for one requested batch. Gradient accumulation is multiplied by it."""
    micro_batches: int = 1
    """The number of micro-batches that the largest of the loader's batches is cut into, inside its step."""

    @property
    def delivered(self) -> BatchChoice:
        """The choice as the loader and Lightning's counters see it, which is without the cut into micro-batches."""
        return self.cut_into(1)

    @property
    def resizes(self) -> bool:
        """Whether the loader gets another batch size."""
        return self.batch_size != self.requested

    @property
    def cuts(self) -> bool:
        """Whether batches are cut into micro-batches inside the step."""
        return self.micro_batches > 1

    @property
    def changes(self) -> bool:
        """Whether the run differs at all from the one that was requested."""
        return self.resizes or self.cuts

    @property
    def step_size(self) -> int:
        """The most samples that the step gets at once."""
        return math.ceil(self.batch_size / self.micro_batches)

    @property
    def steps(self) -> int:
        """The number of times that the step runs for one requested batch."""
        return self.factor * self.micro_batches

    @property
    def keeps_effective_batch(self) -> bool:
        """Whether the effective batch stays the same."""
        return self.batch_size * self.factor == self.requested

    @property
    def ratio(self) -> Fraction:
        """The loader's batch size over the requested one."""
        return Fraction(self.batch_size, self.requested)

    def count(self, batches: int) -> int:
        """Return how many of the loader's batches stand for this many requested ones."""
        if self.factor > 1:
            return batches * self.factor
        return math.ceil(batches / self.ratio)

    def split_to(self, batch_size: int) -> BatchChoice:
        """Return the choice with the same effective batch, or the nearest, from a loader of this smaller size."""
        parts = round(self.batch_size / batch_size)
        return BatchChoice(self.requested, batch_size, factor=self.factor * parts)

    def cut_into(self, micro_batches: int) -> BatchChoice:
        """Return the same choice with this number of micro-batches."""
        return replace(self, micro_batches=micro_batches)


def splits_of(size: int) -> list[int]:
    """Return the loader sizes that keep the effective batch, or nearly so, in rising order and ending with `size`."""
    divisors = [divisor for divisor in range(1, size + 1) if size % divisor == 0]
    sizes = set(divisors)
    for lower, upper in pairwise(divisors):
        if upper <= _LARGEST_DIVISOR_RATIO * lower:
            continue
        for parts in range(2, size):
            inexact_size = size // parts
            if 2 * lower < inexact_size < upper:
                sizes.add(inexact_size)
    return sorted(sizes)


def cuts_of(size: int) -> list[int]:
    """Return the sizes that the largest micro-batch can have when a batch is cut evenly, in rising order."""
    return sorted({math.ceil(size / count) for count in range(1, size + 1)})


def even_edges(size: int, count: int) -> list[int]:
    """Return the edges, from 0 to `size`, of `count` parts whose sizes differ by at most one. None exceeds the first.

    Ten samples in four parts have the edges 0, 3, 5, 8 and 10.
    """
    return [math.ceil(size * part / count) for part in range(count + 1)]
