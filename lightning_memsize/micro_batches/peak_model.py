"""A step's peak as a function of the sizes of its samples, fitted to a few rehearsals."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, combinations_with_replacement

import numpy as np

from lightning_memsize.records.step_plan import RehearsedPeak, SampleSize

Term = tuple[int, ...]
"""The positions of the tensors whose sizes are multiplied. None at all is a cost that every sample has."""

_MOST_VARYING = 3
_MOST_TERMS = 3
# A model with fewer terms is preferred while it misses no peak by more than this share of the highest.
_CLOSE_ENOUGH = 0.005
_SIZES_REMEMBERED = 4096
# A polynomial is trusted this far beyond the sizes that it was fitted to.
_NEAR = 1.25


class PeakModel:
    """The peak is a constant, and for each sample a polynomial of second degree in the sizes of its tensors.

    So a sample may cost its length, the square of it as in attention, or the product of two, as of anchors and boxes.
    No coefficient is negative. The polynomial takes only the tensors whose size differed among the rehearsals. If
    another one changes, the cost follows the number of elements in the sample.
    """

    def __init__(self, peaks: Sequence[RehearsedPeak]) -> None:
        width = len(peaks[0].samples[0][1])
        peaks = [peak for peak in peaks if all(len(size) == width for _, size in peak.samples)] or peaks[:1]
        sizes = [size for peak in peaks for _, size in peak.samples if len(size) == width]
        self._lowest = [max(min(column), 1) for column in zip(*sizes, strict=True)]
        self._highest = [max(*column, 1) for column in zip(*sizes, strict=True)]
        self._varying = _varying_positions(sizes, self._highest)
        self._followers = {at for at in range(width) if self._lowest[at] < self._highest[at]}
        self.constant_bytes, self._coefficients = _fit(peaks, self._varying)
        self.cost_of = lru_cache(_SIZES_REMEMBERED)(self._cost_of)
        self.bound_of = lru_cache(_SIZES_REMEMBERED)(self._bound_of)

    def _cost_of(self, size: SampleSize) -> float:
        """Return the bytes that one sample of this size adds to the peak."""
        if len(size) != len(self._highest):
            return self._polynomial(self._highest) * (sum(size) + 1) / (sum(self._highest) + 1)
        known = [elements if at in self._followers else self._highest[at] for at, elements in enumerate(size)]
        return self._polynomial(known) * (sum(size) + 1) / (sum(known) + 1)

    def _bound_of(self, size: SampleSize) -> float | None:
        """Return the most that such a sample can cost, or None if it is like those that were rehearsed."""
        if len(size) != len(self._highest):
            return None
        growth = max((elements / highest for elements, highest in zip(size, self._highest, strict=True)), default=1)
        is_smaller = any(max(elements, 1) * _NEAR < lowest for elements, lowest in zip(size, self._lowest, strict=True))
        is_near = all(
            elements <= highest * (_NEAR if at in self._followers else 1)
            for at, (elements, highest) in enumerate(zip(size, self._highest, strict=True))
        )
        if is_near and not is_smaller:
            return None
        nearest = tuple(
            min(max(*pair), highest) for *pair, highest in zip(size, self._lowest, self._highest, strict=True)
        )
        return self._cost_of(nearest) * max(growth, 1) ** 2

    def _polynomial(self, size: Sequence[int]) -> float:
        return sum(coefficient * _product(size, term) for term, coefficient in self._coefficients.items())


def _product(size: Sequence[int], term: Term) -> float:
    return math.prod(size[at] for at in term if at < len(size))


def _varying_positions(sizes: Sequence[SampleSize], highest: Sequence[int]) -> list[int]:
    """Return the largest tensors whose size varies. Of those that vary in step, as ids and a mask, one is enough."""
    by_pattern: dict[tuple[float, ...], int] = {}
    for at in sorted(range(len(highest)), key=highest.__getitem__, reverse=True):
        pattern = tuple(round(size[at] / highest[at], 6) for size in sizes)
        if len(set(pattern)) > 1:
            by_pattern.setdefault(pattern, at)
    return list(by_pattern.values())[:_MOST_VARYING]


def _fit(peaks: Sequence[RehearsedPeak], varying: list[int]) -> tuple[float, dict[Term, float]]:
    """Return the constant, and the coefficient of each term: the least squares over the fewest terms that will do."""
    terms: list[Term] = [*((at,) for at in varying), (), *combinations_with_replacement(varying, 2)]
    rows = [[sum(count * _product(size, term) for count, size in peak.samples) for term in terms] for peak in peaks]
    table = np.array([[*row, 1] for row in rows], dtype=float)
    constant_column, scales = len(terms), np.maximum(table.max(0), 1)
    table /= scales
    sizes_bytes = np.array([peak.size_bytes for peak in peaks], dtype=float)
    best_error, best = math.inf, {}
    for count in range(1, min(_MOST_TERMS, len(peaks)) + 1):
        for columns in combinations(range(len(terms) + 1), count):
            solution = np.linalg.lstsq(table[:, columns], sizes_bytes, rcond=None)[0]
            # Rounding must not decide between two models that are both exact.
            error = round(np.abs(table[:, columns] @ solution - sizes_bytes).max() / max(sizes_bytes.max(), 1), 6)
            if error < best_error and solution.min() >= 0 and columns != (constant_column,):
                best_error, best = (
                    error,
                    {at: float(each / scales[at]) for at, each in zip(columns, solution, strict=True)},
                )
        if best_error <= _CLOSE_ENOUGH:
            break
    constant_bytes = best.pop(constant_column, 0.0)
    return constant_bytes, {terms[at]: coefficient for at, coefficient in best.items()}
