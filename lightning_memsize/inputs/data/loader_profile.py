"""Supply: what is known of one loader, from which its batches can be built at any size."""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any, Literal, NamedTuple

from lightning_memsize.inputs.batches import tensor_bytes
from lightning_memsize.records.batch_recipes import BatchRecipe, Resized
from lightning_memsize.records.schedule import EpochProfile, PrefetchQueue

_BATCHES_DRAWN, _MOST_DRAWN = 256, 256
Sized = Callable[[int | None], BatchRecipe]
"""Gives the recipe of one kind of batch at any batch size."""


class SizeSpread(NamedTuple):
    """How the sizes of a loader's batches vary."""

    sizes: tuple[int, ...]
    """Of each sample or batch that was seen."""
    kind: Literal["batches", "padded", "summed"]
    """Samples are padded to the largest of their batch, or joined as they are."""
    smallest: Sized
    worst_total: Callable[[int], float] | None = None
    """Of so many samples that are summed."""

    def shares(self, size: int) -> tuple[tuple[float, ...], float]:
        """Those of random batches, and that of the smallest."""
        picker, drawn = random.Random(0), 1 if self.kind == "batches" else min(size, _MOST_DRAWN)
        combine: Any = statistics.fmean if self.worst_total else max
        worst = self.worst_total(size) / size if self.worst_total else max(self.sizes)
        shares = (min(combine(picker.choices(self.sizes, k=drawn)) / worst, 1) for _ in range(_BATCHES_DRAWN))
        return tuple(shares), min(self.sizes) / worst


@dataclass(frozen=True)
class LoaderProfile:
    """Builds batches like those of one loader, with any number of samples."""

    size: int | None
    """Samples in a full batch."""
    worst: Sized
    first: Sized | None = None
    """Set only when the shapes of samples vary."""
    samples: int | None = None
    """In an epoch, on all ranks together."""
    seen: int = 0
    input_bytes: int = 0
    """Of the worst batch at `size`, or 0 when that is not known."""
    ranks: int = 1
    drops_last: bool = False
    spread: SizeSpread | None = None
    others: tuple[tuple[Sized, ...], ...] = ()
    """See `EpochProfile.others`."""
    reloaded: tuple[tuple[int, LoaderProfile], ...] = ()
    """From each of these epochs on, the loader is another."""
    limit: int | float = 1.0
    """The Trainer's, on the number of batches."""
    queue: PrefetchQueue | None = None
    may_vary: bool = False
    """Its `collate_fn` would take samples of other shapes."""
    whole: Any = None
    """The batch that others are cut from, where the samples are not known one by one."""

    def epoch(self, size: int | None) -> EpochProfile:
        """What one rank's pass over the loader is like at this batch size."""
        if not (size and self.size and self.samples):
            return EpochProfile()
        full, rest = divmod(math.ceil(self.samples / self.ranks), size)
        rest = 0 if self.drops_last or not full else rest
        batches, ratio = max(full + bool(rest), 1), Fraction(size, self.size)
        length = math.ceil(self.limit / ratio) if isinstance(self.limit, int) else int(self.limit * batches)
        largest_bytes = max([self.input_bytes, *(each.input_bytes for _, each in self.reloaded)])
        epoch = EpochProfile(
            batches,
            rest / size or 1.0,
            length=max(min(length, batches), 1),
            others=tuple(tuple(build(size) for build in builds) for builds in self.others),
            reloaded=tuple((first, each.worst(each.size_at(ratio))) for first, each in self.reloaded),
            queues=(self.queue._replace(batch_bytes=int(largest_bytes * ratio)),) if self.queue else (),
        )
        if self.spread is None:
            return replace(epoch, smaller=self.worst(rest), smaller_share=rest / size) if rest else epoch
        shares, least = self.spread.shares(size)
        return replace(epoch, shares=shares, smaller=self.spread.smallest(size), smaller_share=least)

    def size_at(self, ratio: Fraction) -> int | None:
        return self.size and math.ceil(self.size * ratio)


def profile_of_batch(batch: Any, size: int | None) -> LoaderProfile:
    return LoaderProfile(size, partial(Resized, batch, size, size), input_bytes=tensor_bytes(batch), whole=batch)
