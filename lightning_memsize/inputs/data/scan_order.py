"""This module picks the samples or batches that a scan reads, so that the scan can stop at any time."""

import random
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def stratified_sample(values: Sequence[T], count: int) -> list[T]:
    """Return one value from each of `count` equal parts of a sequence, or all values if there are no more than that.

    The very last value stands for the last part and comes first, since it is an extreme if the data is sorted. The
    others are picked at random and shuffled, so that a scan which is cut short has still looked all over the sequence.
    The seed is fixed, and the user's random state is not touched.
    """
    generator = random.Random(0)
    count = min(count, len(values))
    edges = [len(values) * part // count for part in range(count + 1)]
    positions = [generator.randrange(edges[part], edges[part + 1]) for part in range(count - 1)]
    generator.shuffle(positions)
    last_position = len(values) - 1
    return [values[position] for position in (last_position, *positions)]


def until(deadline: float, values: Iterable[T]) -> Iterator[T]:
    """Yield values until `time.monotonic()` has passed the deadline. The first is yielded in any case."""
    for value in values:
        yield value
        if time.monotonic() > deadline:
            return
