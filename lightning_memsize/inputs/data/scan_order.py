"""This module picks the samples or batches that a scan reads, so that the scan can stop at any time."""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

T = TypeVar("T")

FIRST_ITEMS = 256
"""How many items a scan reads before it decides whether to read more."""
# How many are read to learn the tail of sizes that vary, if the dataset is too large to read whole.
_TAIL_ITEMS = 4096

Variation = Literal["none", "possible", "seen"]
"""Whether the shapes of a loader's items cannot differ, could differ, or have been seen to."""


@dataclass(frozen=True)
class ScanLimits:
    """How much of a dataset is read in search of its largest sample."""

    items: int | None = None
    """The most samples to read, or batches if the dataset yields whole ones. With None, `ScanOrder` decides."""
    seconds: float = 2.0
    """The time after which the scan of one loader stops reading."""
    epochs: int = 1
    """The number of times that the run goes through the dataset, each of which gives a rare batch another chance."""


class ScanOrder:
    """Yields the positions that one scan reads, from all over an epoch, until its time is up.

    The first `FIRST_ITEMS` show whether shapes vary, and how long an item takes. Unless the user has limited the items,
    the scan then reads all others if they could differ and the time will do. If the time will not do and they do
    differ, it reads enough to tell the tail of their sizes.
    """

    def __init__(self, limits: ScanLimits) -> None:
        self._started = time.monotonic()
        self._may_read_more = limits.items is None
        self.seconds = limits.seconds
        self.deadline = self._started + limits.seconds
        self.first_items = FIRST_ITEMS if limits.items is None else limits.items

    def positions(
        self, length: int, already_read: Iterable[int], variation: Callable[[], Variation], items_each: int = 1
    ) -> Iterator[int]:
        """Yield further positions below `length`. Each holds about `items_each` items, as a batch does samples."""
        read = set(already_read)

        def unread_of(count: int) -> Iterator[int]:
            spread_out = stratified_sample(range(length), count)
            for position in until(self.deadline, (position for position in spread_out if position not in read)):
                read.add(position)
                yield position

        first_count = max(self.first_items // items_each, 1)
        if length <= first_count:
            yield from unread_of(length)
        elif len(read) < first_count:
            yield from unread_of(first_count - len(read))

        now = time.monotonic()
        if not self._may_read_more or now > self.deadline or variation() == "none":
            return
        seconds_for_the_rest = (now - self._started) / len(read) * (length - len(read))
        if now + seconds_for_the_rest < self.deadline:
            yield from unread_of(length)
        elif variation() == "seen":
            yield from unread_of(max(_TAIL_ITEMS // items_each, 1))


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
    """Yield values until `time.monotonic()` has reached the deadline. The first is yielded in any case."""
    for value in values:
        yield value
        if time.monotonic() >= deadline:
            return
