"""The worst batch that a run can expect, where a batch's size is the sum of its samples' and not their maximum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")
# Chernoff's bound at this chance in a whole run. The bound is loose, so the true chance is several times lower.
_CHANCE = 0.1
# Neighbours in a dataset that are correlated more than this mean that it is sorted.
_SORTED = 0.3


@dataclass(frozen=True)
class Draws:
    """How a run draws its batches."""

    samples: int
    epochs: int
    in_order: bool
    """It goes through the samples in the order of their positions."""
    shuffled: bool
    """It may also go through them in any other."""
    repeats: bool = False
    """A sample may come twice in a batch."""


def worst_total(sizes: dict[int, float], count: int, draws: Draws) -> float:
    """The most that `count` samples in a batch add up to. `sizes` are of those that were seen, by position."""
    seen = np.array([sizes[position] for position in sorted(sizes)], dtype=float)
    # Each sample that was seen stands for this many.
    weight = math.inf if draws.repeats else max(draws.samples / len(seen), 1)
    shares = np.diff(np.minimum(np.arange(1, len(seen) + 1) * weight, count), prepend=0)
    most = float(np.sort(seen)[::-1] @ shares + (count - shares.sum()) * seen.max())
    is_whole = len(seen) >= draws.samples
    if seen.min() == seen.max() or (draws.in_order and not is_whole and _is_sorted(seen)):
        return most
    totals = [np.add.reduceat(seen, range(0, len(seen), count)).max()] if draws.in_order and is_whole else []
    if draws.shuffled or not totals:
        batches = math.ceil(draws.samples / count) * (draws.epochs if draws.shuffled else 1)
        totals.append(_tail(seen, count, _CHANCE / batches))
    return min(float(max(totals)), most)


def _is_sorted(seen: np.ndarray) -> bool:
    centred = seen - seen.mean()
    return bool(centred[1:] @ centred[:-1] > _SORTED * (centred @ centred))


def _tail(seen: np.ndarray, count: int, chance: float) -> float:
    rates = np.geomspace(1e-3, 1e3, 200) / seen.std()
    logs = np.log(np.exp(np.outer(rates, seen - seen.max())).mean(axis=1))
    return float(count * seen.max() + ((count * logs - math.log(chance)) / rates).min())


class Ladder(Generic[T]):
    """Keeps the smallest sample, and the largest within each factor of `step`. Any total can be made up of these."""

    def __init__(self, step: float) -> None:
        self.sizes: dict[int, float] = {}
        self._step = step
        self._rungs: dict[float, tuple[float, T]] = {}

    def add(self, position: int, size: float, sample: T) -> None:
        self.sizes[position] = size
        if size < self._rungs.get(-math.inf, (math.inf,))[0]:
            self._rungs[-math.inf] = size, sample
        rung = math.floor(math.log(max(size, 1), self._step))
        if size > self._rungs.get(rung, (-math.inf,))[0]:
            self._rungs[rung] = size, sample

    @property
    def varies(self) -> bool:
        return len(set(self.sizes.values())) > 1

    def mix(self, count: int, draws: Draws, least: float = 0, leaders: Sequence[tuple[float, T]] = ()) -> list[T]:
        """`count` samples that add up to the worst total, and to `least`. The `leaders` or the largest come first."""
        rungs = sorted(self._rungs.values(), key=lambda rung: rung[0])
        total = max(worst_total(self.sizes, count, draws), least)
        chosen = list(leaders or rungs[-1:])[:count]
        missing = total - sum(size for size, _ in chosen)
        for left in range(count - len(chosen), 0, -1):
            chosen.append(next((rung for rung in rungs if rung[0] * left >= missing), rungs[-1]))
            missing -= chosen[-1][0]
        return [sample for _, sample in chosen]
