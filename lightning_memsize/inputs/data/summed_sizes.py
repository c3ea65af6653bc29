"""This module finds the worst batch that a run can expect, where a batch's size is the sum of its samples' sizes.

That holds for samples that are concatenated, as graphs are, and for the tokens that a mask lets through. A batch of
nothing but the largest sample would be safe, but may be many times larger than any that the run will meet. So
`worst_total` works out a total to plan for, and `SizeBands` makes up a batch of that total from real samples.

For example, take eight graphs of 10, 10, 10, 40, 10, 10, 30 and 10 nodes, all of which were seen, in batches of 4:

- In this order the batches have 70 and 60 nodes, so the worst total is 70.
- Shuffled, any four may meet, so it is at most 40 + 30 + 10 + 10 = 90. The batch for that total starts with the largest
  graph, which leaves 50 nodes for three places. Three graphs of 10 would fall short, so one of 30 comes next. That
  leaves 20 nodes for two places, which two graphs of 10 fill.

In a large dataset, the largest samples are too unlikely to meet. Say that there are 64,000 graphs, that one in eight of
those seen has 40 nodes and the rest 10, and that they are shuffled into batches of 64 for 10 epochs. The mean batch has
880 nodes, and the largest possible one 2,560. The worst total is 1,330: the chance that any of the 10,000 batches
exceeds it is under 10%.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from lightning_memsize.calibration import CHANCE_OF_A_LARGER_BATCH, SORTED_DATA_CORRELATION

T = TypeVar("T")


@dataclass(frozen=True)
class Sampling:
    """How a run draws the samples of its batches."""

    samples: int
    """The number of samples in an epoch."""
    epochs: int
    in_order: bool
    """Whether an epoch may go through the samples in the order of their positions."""
    shuffled: bool
    """Whether an epoch may go through the samples in another order. Both this and `in_order` can be true."""
    with_replacement: bool = False
    """Whether a sample may come twice in a batch."""


def worst_total(
    sizes_by_position: Mapping[int, int], count: int, sampling: Sampling, *, is_likely: bool = False
) -> float:
    """Return the total size to plan for in a batch of `count` samples, from the sizes of the samples that were seen.

    If `is_likely`, it is the total that the run's largest batch is as likely to exceed as not.
    """
    by_chance = _likely_total if is_likely else _total_by_chance
    sizes = np.array([sizes_by_position[position] for position in sorted(sizes_by_position)], dtype=float)
    largest_possible = _total_of_the_largest(sizes, count, sampling)
    if sizes.min() == sizes.max():
        return largest_possible

    saw_every_sample = len(sizes) >= sampling.samples
    if sampling.in_order and saw_every_sample:
        total = _largest_total_in_order(sizes, count)
        if sampling.shuffled:
            total = max(total, by_chance(sizes, count, sampling))
    elif sampling.in_order and _looks_sorted(sizes):
        # The largest samples are neighbours, and so come in one batch.
        total = largest_possible
    else:
        total = by_chance(sizes, count, sampling)
    return min(total, largest_possible)


def _total_of_the_largest(sizes: np.ndarray, count: int, sampling: Sampling) -> float:
    """Return the total of the dataset's `count` largest samples. Each that was seen stands for its share of them all.

    If one sample in 10 was seen, a batch of 25 gets 10 of the largest size, 10 of the second and 5 of the third.
    """
    if sampling.with_replacement:
        copies_available = math.inf
    else:
        copies_available = max(sampling.samples / len(sizes), 1)
    descending_sizes = np.sort(sizes)[::-1]
    places_filled = np.minimum(np.arange(1, len(sizes) + 1) * copies_available, count)
    copies_taken = np.diff(places_filled, prepend=0)
    # A batch that is larger than the dataset is filled up with the largest sample.
    places_left = count - copies_taken.sum()
    return float(descending_sizes @ copies_taken + places_left * sizes.max())


def _largest_total_in_order(sizes: np.ndarray, count: int) -> float:
    """Return the total of the largest batch, when each batch takes the next `count` samples."""
    batch_starts = range(0, len(sizes), count)
    return float(np.add.reduceat(sizes, batch_starts).max())


def _looks_sorted(sizes: np.ndarray) -> bool:
    """Return whether neighbouring samples have similar sizes, by their autocorrelation."""
    deviations = sizes - sizes.mean()
    return bool(deviations[1:] @ deviations[:-1] > SORTED_DATA_CORRELATION * (deviations @ deviations))


def _total_by_chance(sizes: np.ndarray, count: int, sampling: Sampling) -> float:
    """Return a total that the run is unlikely to exceed, if a batch is `count` independent draws from these sizes.

    By Chernoff's bound, a batch's total exceeds `(count * log(mean(exp(rate * size))) - log(chance)) / rate` with no
    more than that chance, whatever the rate. So the least value over many rates is taken.
    """
    chance_per_batch = CHANCE_OF_A_LARGER_BATCH / _different_batches(count, sampling)
    rates, _, weights = _tilted(sizes)
    bounds = (count * np.log(weights.sum(axis=1)) - math.log(chance_per_batch)) / rates
    return float(count * sizes.max() + bounds.min())


def _likely_total(sizes: np.ndarray, count: int, sampling: Sampling) -> float:
    """Return the median of the run's largest total, by the saddlepoint approximation to the tail of a sum.

    Each rate stands for the total that is typical when a size is drawn `exp(rate * size)` times as often. The chance of
    exceeding that total is Chernoff's bound, divided by the factor of Bahadur and Ranga Rao (1960).
    """
    chance_per_batch = 1 - 0.5 ** (1 / _different_batches(count, sampling))
    rates, offsets, weights = _tilted(sizes)
    sums = weights.sum(axis=1)
    means = weights @ offsets / sums
    variances = np.maximum(weights @ offsets**2 / sums - means**2, 0)
    # The chance is a half at the mean, where that factor would vanish.
    factors = np.sqrt(4 + 2 * math.pi * count * variances * rates**2)
    log_chances = count * (np.log(sums) - rates * means) - np.log(factors)
    rarities = np.maximum.accumulate(-log_chances)
    return float(count * (sizes.max() + np.interp(-math.log(chance_per_batch), rarities, means)))


def _different_batches(count: int, sampling: Sampling) -> int:
    # Without shuffling, every epoch has the same batches.
    orders = sampling.epochs if sampling.shuffled else 1
    return math.ceil(sampling.samples / count) * orders


def _tilted(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return many rates, each size's offset from the largest, and its share times `exp(rate * offset)`.

    With offsets in place of sizes, `exp` cannot overflow.
    """
    rates = np.geomspace(1e-3, 1e3, 200) / sizes.std()
    offsets, counts = np.unique(sizes - sizes.max(), return_counts=True)
    return rates, offsets, np.exp(np.outer(rates, offsets)) * counts / len(sizes)


class SizeBands(Generic[T]):
    """The sizes of all samples that were seen, and a few of the samples, from which any total can be made up.

    Sizes are divided into bands, each of which starts at `ratio` times the start of the one below. The largest sample
    of each band is kept, and so is the smallest sample of all. With a ratio of infinity there is only one band.
    """

    def __init__(self, ratio: float) -> None:
        self.sizes: dict[int, int] = {}
        """The size of each sample, by its position in the epoch."""
        self._ratio = ratio
        # A sample is kept as a pair of its size and itself.
        self._smallest: tuple[int, T] | None = None
        self._largest_by_band: dict[int, tuple[int, T]] = {}

    def add(self, position: int, size: int, sample: T) -> None:
        """Take in the sample at this position of the epoch."""
        self.sizes[position] = size
        if self._smallest is None or size < self._smallest[0]:
            self._smallest = (size, sample)
        band = math.floor(math.log(max(size, 1), self._ratio))
        largest = self._largest_by_band.get(band)
        if largest is None or size > largest[0]:
            self._largest_by_band[band] = (size, sample)

    @property
    def varies(self) -> bool:
        """Whether the samples differ in size."""
        return len(set(self.sizes.values())) > 1

    def kept(self) -> list[tuple[int, T]]:
        """Return the samples that were kept, each after its size, from the smallest to the largest."""
        assert self._smallest is not None, "no sample has been added"
        return sorted([self._smallest, *self._largest_by_band.values()], key=lambda candidate: candidate[0])

    def samples_adding_up_to(self, total: float, count: int, required: Sequence[tuple[int, T]] = ()) -> list[T]:
        """Return `count` samples, with repeats, whose sizes add up to `total` or a little more, if any can.

        The `required` samples, each given after its size, come first. Without any, the largest sample does.
        """
        candidates = self.kept()
        chosen = list(required or candidates[-1:])[:count]
        missing = total - sum(size for size, _ in chosen)
        while len(chosen) < count:
            size, sample = _smallest_that_is_enough(candidates, missing, places=count - len(chosen))
            chosen.append((size, sample))
            missing -= size
        return [sample for _, sample in chosen]


def _smallest_that_is_enough(candidates: list[tuple[int, T]], missing: float, places: int) -> tuple[int, T]:
    """Return the first of the rising candidates that would make up what is missing if it took all the places left."""
    for size, sample in candidates:
        if size * places >= missing:
            return size, sample
    return candidates[-1]
