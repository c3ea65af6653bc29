"""A `LoaderProfile` is what is known of one loader, from which its batches can be described at any batch size."""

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

# How many random batches show the spread of a loader's sizes, and the most samples that are drawn for each.
_RANDOM_BATCHES = 256
_MOST_SAMPLES_DRAWN = 256

RecipeAtSize = Callable[[int | None], BatchRecipe]
"""A function that returns the recipe of one kind of batch, such as the worst, for a loader of any batch size."""


class SizeSpread(NamedTuple):
    """How the sizes of a loader's batches vary. A share is a batch's size as a fraction of the worst batch's."""

    sizes: tuple[int, ...]
    """The bytes of each batch that was seen or, for the two other kinds, the elements of each sample."""
    kind: Literal["batches", "padded", "summed"]
    """Whether whole batches were seen, or samples that are padded to their batch's largest, or concatenated ones."""
    smallest: RecipeAtSize
    """The smallest batch that was seen, or a batch of only the smallest sample."""
    worst_total: Callable[[int], float] | None = None
    """A function from a batch size to the elements of the worst batch. It is set exactly when `kind` is "summed"."""

    def random_shares(self, size: int) -> tuple[float, ...]:
        """Return the shares of batches of this size that are drawn at random, with a fixed seed."""
        generator = random.Random(0)
        draws = 1 if self.kind == "batches" else min(size, _MOST_SAMPLES_DRAWN)
        worst = self._worst_in_units_of_sizes(size)
        shares = []
        for _ in range(_RANDOM_BATCHES):
            drawn = generator.choices(self.sizes, k=draws)
            typical = statistics.fmean(drawn) if self.kind == "summed" else max(drawn)
            shares.append(min(typical / worst, 1))
        return tuple(shares)

    def smallest_share(self, size: int) -> float:
        """Return the share of the `smallest` batch at this batch size."""
        return min(self.sizes) / self._worst_in_units_of_sizes(size)

    def _worst_in_units_of_sizes(self, size: int) -> float:
        """Return the bytes of the worst batch if whole batches were seen, and otherwise its elements per sample."""
        if self.worst_total is not None:
            return self.worst_total(size) / size
        return max(self.sizes)


class Extrapolation(NamedTuple):
    """The worst batch of a loader if its largest sample is so many times the largest that was read."""

    growth: float
    worst: RecipeAtSize | None
    """The batch, or None if none could be made up."""


class Tail(NamedTuple):
    """What the samples that were not read may hold."""

    likely: Extrapolation
    """The true largest sample is as likely to be above this as below."""
    at_most: Extrapolation


@dataclass(frozen=True)
class LoaderProfile:
    """What is known of one loader: its worst batch, how its batches vary, and how many of them an epoch has.

    The batches are held as functions from a batch size to a recipe, so that a search can try other sizes without
    reading the data again.
    """

    size: int | None
    """The number of samples in a full batch, or None if the batches do not show it."""
    worst: RecipeAtSize
    """The batch that the run is planned for."""
    first: RecipeAtSize | None = None
    """The run's first batch. It is set only when shapes vary."""
    likely: RecipeAtSize | None = None
    """The largest batch that the run is likely to meet, if `worst` also allows for a rare coincidence of samples."""
    rivals: tuple[RecipeAtSize, ...] = ()
    """Batches that are smaller than `worst` but longer in some dimension. Only a rehearsal tells which needs most."""
    rival_peak_bytes: int = 0
    """What the step takes on `worst`, if that was one of the `rivals`. The `tail` is made from another batch then."""
    tail: Tail | None = None
    """What the unread samples may hold, if that is more than `worst` allows for."""
    samples: int | None = None
    """The number of samples in an epoch, on all `ranks` together, if that is known."""
    seen: int = 0
    """The number of samples whose shapes the scan has read."""
    input_bytes: int = 0
    """The bytes of the worst batch at `size`, or 0 when that is not known."""
    ranks: int = 1
    """The number of processes that share the `samples`."""
    drops_last: bool = False
    """Whether a short last batch is dropped."""
    spread: SizeSpread | None = None
    """How the sizes of the batches vary, or None if they were not seen to."""
    others: tuple[tuple[RecipeAtSize, ...], ...] = ()
    """The batches in which each tensor's lengths or masks are at their extremes. See `EpochProfile.others`."""
    reloaded: tuple[tuple[int, LoaderProfile], ...] = ()
    """Pairs of a later epoch and the profile of the different loader that the run has from then on, in order."""
    batch_limit: int | float = 1.0
    """The Trainer's `limit_train_batches` or its like: a number of batches if an int, and otherwise a share of them."""
    queue: PrefetchQueue | None = None
    """The batches that the loader keeps ready, if it has workers or pins memory."""
    may_vary: bool = False
    """Whether the loader could hold samples of other shapes, although all that were seen have one."""
    whole_batch: Any = None
    """The batch that is cut or repeated for other sizes, if no batch sampler tells how many samples it has."""

    def extrapolated(self, extrapolation: Extrapolation) -> LoaderProfile:
        """Return the profile with the worst batch of an extrapolation, which must have one."""
        growth, worst = extrapolation
        assert worst is not None
        spread = self.spread
        if spread is not None and spread.kind != "summed":
            spread = spread._replace(sizes=(*spread.sizes, round(max(spread.sizes) * growth)))
        input_bytes = round(self.input_bytes * growth)
        return replace(self, worst=worst, input_bytes=input_bytes, spread=spread, likely=None, tail=None)

    def size_at(self, ratio: Fraction) -> int | None:
        """Return the batch size multiplied by a ratio and rounded up, or None if it is not known."""
        if self.size is None:
            return None
        return math.ceil(self.size * ratio)

    def epoch(self, size: int | None) -> EpochProfile:
        """Return what one rank's pass over the loader is like at this batch size."""
        if not (size and self.size and self.samples):
            return EpochProfile()
        ratio = Fraction(size, self.size)
        samples_per_rank = math.ceil(self.samples / self.ranks)
        full_batches, leftover_samples = divmod(samples_per_rank, size)
        # A short batch that is the epoch's only one is the batch that is planned for.
        has_short_batch = leftover_samples > 0 and full_batches > 0 and not self.drops_last
        batches = full_batches + 1 if has_short_batch else max(full_batches, 1)

        epoch = EpochProfile(
            batches=batches,
            last_share=leftover_samples / size if has_short_batch else 1.0,
            length=self._batches_within_limit(batches, ratio),
            others=self._others_at(size),
            reloaded=self._reloaded_at(ratio),
            queues=self._queues_at(ratio),
        )
        if self.spread is not None:
            return replace(
                epoch,
                shares=self.spread.random_shares(size),
                smaller=self.spread.smallest(size),
                smaller_share=self.spread.smallest_share(size),
            )
        if has_short_batch:
            return replace(epoch, smaller=self.worst(leftover_samples), smaller_share=epoch.last_share)
        return epoch

    def _batches_within_limit(self, batches: int, ratio: Fraction) -> int:
        if isinstance(self.batch_limit, int):
            # The limit counts batches of the requested size, and is scaled so that it allows as many samples.
            allowed = math.ceil(self.batch_limit / ratio)
        else:
            allowed = int(self.batch_limit * batches)
        return max(min(allowed, batches), 1)

    def _others_at(self, size: int) -> tuple[tuple[BatchRecipe, ...], ...]:
        recipes_by_tensor = []
        for tensor_batches in self.others:
            recipes_by_tensor.append(tuple(recipe_at(size) for recipe_at in tensor_batches))
        return tuple(recipes_by_tensor)

    def _reloaded_at(self, ratio: Fraction) -> tuple[tuple[int, BatchRecipe], ...]:
        return tuple((first_epoch, later.worst(later.size_at(ratio))) for first_epoch, later in self.reloaded)

    def _queues_at(self, ratio: Fraction) -> tuple[PrefetchQueue, ...]:
        """Return the loader's queue, if it has one, filled with the largest batch of any epoch."""
        if self.queue is None:
            return ()
        profiles = [self, *(later for _, later in self.reloaded)]
        largest_bytes = max(profile.input_bytes for profile in profiles)
        return (self.queue._replace(batch_bytes=int(largest_bytes * ratio)),)


def profile_of_batch(batch: Any, size: int | None) -> LoaderProfile:
    """Return the profile of a loader of which nothing is known but this batch of `size` samples."""
    return LoaderProfile(size, partial(Resized, batch, size, size), input_bytes=tensor_bytes(batch), whole_batch=batch)
