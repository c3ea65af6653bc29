"""A step's peak as a function of the sizes of its samples, fitted to a few rehearsals.

A sample's size is a tuple with the number of elements in each of its tensors. A "position" is an index into that tuple,
and so stands for one tensor of every sample.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, combinations_with_replacement

import numpy as np

from lightning_memsize.calibration import TRUSTED_EXTRAPOLATION_RATIO
from lightning_memsize.records.step_plan import RehearsedPeak, SampleSize

Term = tuple[int, ...]
"""One term of the polynomial, as the positions whose sizes are multiplied. The empty term is a cost of every sample."""

_MOST_VARIABLES = 3
# The constant counts as one of the terms.
_MOST_TERMS = 3
# A model with fewer terms is preferred while it misses no peak by more than this share of the highest.
_TOLERATED_ERROR = 0.005
_SIZES_REMEMBERED = 4096


class PeakModel:
    """Predicts a step's peak as a constant, plus for each sample a polynomial of second degree in its tensors' sizes.

    So a sample may cost its length, the square of it as in attention, or the product of two, as of anchors and boxes.
    No coefficient is negative. The polynomial takes only the tensors whose size differed among the rehearsals. If
    another one changes, the cost follows the number of elements in the sample.

    The peak of a micro-batch is `constant_bytes` plus the `cost_of` each of its samples. `bound_of` tells which samples
    are too unlike the rehearsed ones for that to be trusted.
    """

    def __init__(self, peaks: Sequence[RehearsedPeak]) -> None:
        # Sizes can be compared only among samples with as many tensors, and the very first sample sets that number.
        _, first_size = peaks[0].samples[0]
        tensor_count = len(first_size)
        comparable_peaks = [peak for peak in peaks if _has_tensor_count(peak, tensor_count)]
        if not comparable_peaks:
            comparable_peaks = [peaks[0]]
        sizes: list[SampleSize] = []
        for peak in comparable_peaks:
            sizes += [size for _, size in peak.samples if len(size) == tensor_count]

        counts_by_position = list(zip(*sizes, strict=True))
        self._lowest = [max(min(counts), 1) for counts in counts_by_position]
        """The fewest elements that were rehearsed at each position, but at least one."""
        self._highest = [max(*counts, 1) for counts in counts_by_position]
        """The most elements that were rehearsed at each position, but at least one."""
        self._varied = {
            position for position in range(tensor_count) if self._lowest[position] < self._highest[position]
        }
        """The positions whose size differed among the rehearsed samples."""

        variables = _choose_variables(sizes, self._highest)
        self.constant_bytes, self._coefficients = _fit(comparable_peaks, variables)
        self.cost_of = lru_cache(_SIZES_REMEMBERED)(self._cost_of)
        self.bound_of = lru_cache(_SIZES_REMEMBERED)(self._bound_of)

    def _cost_of(self, size: SampleSize) -> float:
        """Return the bytes that one sample of this size adds to the peak.

        The polynomial is evaluated with the rehearsed size wherever that never varied, and the result is then scaled by
        the number of elements.
        """
        modelled_size = list(self._highest)
        if len(size) == len(modelled_size):
            for position in self._varied:
                modelled_size[position] = size[position]
        return self._polynomial(modelled_size) * (sum(size) + 1) / (sum(modelled_size) + 1)

    def _bound_of(self, size: SampleSize) -> float | None:
        """Return the most that a sample of this size can cost, or None if it is like those that were rehearsed.

        The bound is the cost of the nearest size within the rehearsed range, times the square of the growth beyond that
        range. A sample with another number of tensors has no bound either.
        """
        if len(size) != len(self._highest) or self._is_near_rehearsed_sizes(size):
            return None
        nearest_size = []
        growth = 1.0
        for elements, lowest, highest in zip(size, self._lowest, self._highest, strict=True):
            nearest_size.append(min(max(elements, lowest), highest))
            growth = max(growth, elements / highest)
        return self._cost_of(tuple(nearest_size)) * growth**2

    def _is_near_rehearsed_sizes(self, size: SampleSize) -> bool:
        for position, elements in enumerate(size):
            # Nothing is known of how the cost grows with a tensor whose size has never varied.
            trusted_growth = TRUSTED_EXTRAPOLATION_RATIO if position in self._varied else 1
            is_larger = elements > self._highest[position] * trusted_growth
            is_smaller = max(elements, 1) * TRUSTED_EXTRAPOLATION_RATIO < self._lowest[position]
            if is_larger or is_smaller:
                return False
        return True

    def _polynomial(self, size: Sequence[int]) -> float:
        return sum(coefficient * _term_value(term, size) for term, coefficient in self._coefficients.items())


def _has_tensor_count(peak: RehearsedPeak, tensor_count: int) -> bool:
    return all(len(size) == tensor_count for _, size in peak.samples)


def _term_value(term: Term, size: Sequence[int]) -> float:
    return math.prod(size[position] for position in term if position < len(size))


def _choose_variables(sizes: Sequence[SampleSize], highest: Sequence[int]) -> list[int]:
    """Return the positions of the largest tensors whose size varies.

    One position stands for all that vary in proportion, as token ids and their mask do.
    """
    largest_first = sorted(range(len(highest)), key=highest.__getitem__, reverse=True)
    position_by_pattern: dict[tuple[float, ...], int] = {}
    for position in largest_first:
        pattern = tuple(round(size[position] / highest[position], 6) for size in sizes)
        if len(set(pattern)) > 1:
            position_by_pattern.setdefault(pattern, position)
    return list(position_by_pattern.values())[:_MOST_VARIABLES]


def _fit(peaks: Sequence[RehearsedPeak], variables: list[int]) -> tuple[float, dict[Term, float]]:
    """Return the constant, and the coefficient of each term: the least squares over the fewest terms that will do."""
    linear_terms = [(position,) for position in variables]
    terms: list[Term] = [*linear_terms, (), *combinations_with_replacement(variables, 2)]

    # The table has a row for each peak, a column for each term, and a last column for the constant.
    rows = []
    for peak in peaks:
        totals = [_total_over_samples(term, peak) for term in terms]
        rows.append([*totals, 1])
    table = np.array(rows, dtype=float)
    scales = np.maximum(table.max(0), 1)
    peak_bytes = np.array([peak.size_bytes for peak in peaks], dtype=float)

    constant_bytes = 0.0
    coefficients: dict[Term, float] = {}
    for column, scaled_coefficient in _sparse_least_squares(table / scales, peak_bytes).items():
        coefficient = float(scaled_coefficient / scales[column])
        if column < len(terms):
            coefficients[terms[column]] = coefficient
        else:
            constant_bytes = coefficient
    return constant_bytes, coefficients


def _total_over_samples(term: Term, peak: RehearsedPeak) -> float:
    return sum(count * _term_value(term, size) for count, size in peak.samples)


def _sparse_least_squares(table: np.ndarray, peak_bytes: np.ndarray) -> dict[int, float]:
    """Return the coefficients, by column, of the fewest columns that give the peaks, or else of the closest fit.

    A fit with a negative coefficient is refused, and so is the constant alone, which is the table's last column.
    """
    peak_count, column_count = table.shape
    constant_alone = (column_count - 1,)
    highest_bytes = max(peak_bytes.max(), 1)
    best_error = math.inf
    best_fit: dict[int, float] = {}
    for term_count in range(1, min(_MOST_TERMS, peak_count) + 1):
        for columns in combinations(range(column_count), term_count):
            if columns == constant_alone:
                continue
            solution = np.linalg.lstsq(table[:, columns], peak_bytes, rcond=None)[0]
            worst_miss_bytes = np.abs(table[:, columns] @ solution - peak_bytes).max()
            # Floating-point noise must not decide between two models that are both exact.
            error = round(worst_miss_bytes / highest_bytes, 6)
            if error < best_error and solution.min() >= 0:
                best_error = error
                best_fit = dict(zip(columns, solution, strict=True))
        if best_error <= _TOLERATED_ERROR:
            break
    return best_fit
