"""Telling steady growth from noise, in readings of a size that are taken over a run of any length."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from lightning_memsize.units import MIB

_PARTS = 4
_RECENT_READINGS = 2 * _PARTS
_MOST_KEPT_READINGS = 64
# Less than this may be the heap's noise, or modules that are imported late.
_LEAST_GROWTH_BYTES = 48 * MIB
# Growth is steady if the slowest rise between two parts is at least this share of the fastest.
_STEADY_SHARE = 0.2


class _Reading(NamedTuple):
    step: int
    size_bytes: int


class Rise(NamedTuple):
    """Steady growth up to the latest reading."""

    bytes_per_step: float
    """The rate in the latest stretch, since growth that has a bound slows down."""
    steps: int
    """For how long it has been seen."""
    latest_steps: int
    """How long ago the latest stretch began."""


class Trend:
    """The readings of one size: the last few, and an even sample of all.

    Each of the two series is cut into four parts, and the lowest reading stands for its part. So a size that rises and
    falls back, as a list that each epoch clears, shows only its floor. The size grows steadily if each of the four is
    above the one before, at about the same rate. The short series finds fast growth early, and the long one slow
    growth.
    """

    def __init__(self) -> None:
        self._recent: deque[_Reading] = deque(maxlen=_RECENT_READINGS)
        self._sample: list[_Reading] = []
        self._sample_interval = 1
        """The fewest steps between two readings of the sample."""
        self._lowest_bytes = math.inf
        self._highest_bytes = 0

    def add(self, step: int, size_bytes: int) -> None:
        reading = _Reading(step, size_bytes)
        self._recent.append(reading)
        self._lowest_bytes = min(self._lowest_bytes, size_bytes)
        self._highest_bytes = max(self._highest_bytes, size_bytes)
        if not self._sample or step - self._sample[-1].step >= self._sample_interval:
            self._sample.append(reading)
        if len(self._sample) > _MOST_KEPT_READINGS:
            del self._sample[1::2]
            self._sample_interval = (step - self._sample[0].step) // len(self._sample)

    def rises(self) -> list[Rise]:
        """Return the steady growth of the whole run, of its later half and of the last readings, where there is any."""
        if self._highest_bytes - self._lowest_bytes < _LEAST_GROWTH_BYTES:
            return []
        later_half = self._sample[len(self._sample) // 2 :]
        found = map(_steady_rise, (self._sample, later_half, list(self._recent)))
        return [rise for rise in found if rise is not None]


def _steady_rise(readings: Sequence[_Reading]) -> Rise | None:
    if len(readings) < _RECENT_READINGS:
        return None
    bounds = [len(readings) * part // _PARTS for part in range(_PARTS + 1)]
    floors = [min(readings[start:end], key=lambda reading: reading.size_bytes) for start, end in pairwise(bounds)]
    if floors[-1].size_bytes - floors[0].size_bytes < _LEAST_GROWTH_BYTES:
        return None
    rates = [(later.size_bytes - first.size_bytes) / (later.step - first.step) for first, later in pairwise(floors)]
    if min(rates) < _STEADY_SHARE * max(rates):
        return None
    now = readings[-1].step
    return Rise(rates[-1], steps=now - readings[0].step, latest_steps=now - floors[-2].step)
