"""Carrying what each batch leaves behind over the length of a loop, and over all epochs if nothing clears it."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from lightning_memsize.memory.trace_reading import lasting_blocks
from lightning_memsize.records.notes import Growth
from lightning_memsize.records.trace import Block, Free
from lightning_memsize.rehearsal.growth import (
    PRIME_LENGTH,
    BatchGain,
    BlockKind,
    StandIns,
    is_worth_counting,
    kind_of,
    stand_in_for,
)
from lightning_memsize.rehearsal.loops.containers import ContainerRef, GrowingContainer, squash
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.units import MIB

_MOST_REAL_BYTES = 16 * MIB
_RESOLUTION = 1.05
# What stops growing after fewer batches than this was only being set up.
_FEW = 3
Places = Callable[[], dict[str, tuple[ContainerRef, int]]]


@dataclass
class _LeftBehind:
    """What one batch left."""

    gain: BatchGain = field(default_factory=BatchGain)
    piles: list[GrowingContainer] = field(default_factory=list)
    device_bytes: int = 0

    @property
    def host_bytes(self) -> int:
        return sum(pile.host_bytes for pile in self.piles)

    @property
    def size_bytes(self) -> int:
        return self.device_bytes + self.host_bytes


class GrowthTracker:
    """The growth of one loop. Blocks that were never made stand for the batches that were not run."""

    def __init__(self, phase: str, context: TraceContext, places: Places, stand_ins: StandIns) -> None:
        self.growth: Growth | None = None
        self.earlier: list[Block] = []
        """What the epochs that were skipped have left, and so is there from the start of this visit."""
        self.scale = 1.0
        """How many times longer the lists would really be."""
        self._phase, self._context, self._places, self._stand_ins = phase, context, places, stand_ins
        self._events = context.ledger.events
        self._starts: dict[str, int] = {}
        self._rate = _LeftBehind()
        self._anchors: list[Block] = []
        self._left: dict[str, int] = {}
        self._has_a_limit = False
        self._carried = self._batch_bytes = 0
        self.lasted = False
        """What an earlier pass left was there when this one started."""

    @property
    def lasts(self) -> bool:
        """What it last carried is still there."""
        if self._left:
            places = self._places()
            return any(name in places and places[name][1] >= length > 0 for name, length in self._left.items())
        alive = self._alive() if self._anchors else ()
        return any(anchor in alive for anchor in self._anchors)

    def _lengths(self) -> dict[str, int]:
        """Not the places themselves, which would keep alive a container that the step replaces."""
        return {name: length for name, (_, length) in self._places().items()}

    def _alive(self) -> dict[Block, None]:
        return dict.fromkeys(lasting_blocks(self._events))

    def start(self) -> None:
        """Call it before the loop's first batch."""
        self.lasted, self.earlier, self.scale = self.lasts, [], 1.0
        self._has_a_limit &= self.lasted
        self.growth = self.growth if self._has_a_limit else None
        lengths = self._lengths()
        self._starts = {**lengths, **self._starts} if self.lasted else lengths

    def count_anew(self) -> None:
        """Call it before a second pass in one visit. What the first carried came after that visit's training."""
        self._carried = 0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        self._rate, self._batch_bytes = _LeftBehind(), 0
        if self._has_a_limit:
            yield
            return
        before, since = self._lengths(), len(self._events)
        yield
        rate = self._rate
        if self._gain_since(since).size_bytes > 0:
            gc.collect()
            rate.gain = self._gain_since(since)
            rate.device_bytes = max(rate.gain.size_bytes, 0)
        for name, (place, length) in self._places().items():
            if (gained := length - before.get(name, 0)) > 0:
                pile = GrowingContainer(place, gained, self._starts.get(name, 0))
                rate.piles += [pile] if pile.size_bytes else []
        self._batch_bytes = rate.size_bytes

    def _gain_since(self, position: int) -> BatchGain:
        return BatchGain.of(self._events[position:], on_a_gpu=self._context.target.gpu is not None)

    def matters(self, batches: float) -> bool:
        return is_worth_counting(self._batch_bytes * batches, self._events)

    def carry(
        self, length: int, passes: float, to_come: int, run: Callable[[int], object], periods: Iterable[int] = ()
    ) -> bool:
        """Bring the loop to `to_come` batches before its end, if that matters. `run` runs the batch at an index.

        The loop has `length` batches, and this is the last of its `passes` so far.
        """
        count, since = round(length * (passes if self.lasted else 1)), len(self._events)
        if count <= to_come or not self.matters(count):
            return False
        bound = self._bound(count, lambda batches: run(min(batches, length - 1)), periods)
        for pile in self._rate.piles:
            pile.fill(max(bound - to_come, 1))
        squash(self._events, since)
        if bound < min(count, _FEW):
            self._rate, self._batch_bytes = _LeftBehind(), 0
            return False
        self._stand_in(bound, to_come, length)
        self._has_a_limit, self._batch_bytes = bound < count, self._batch_bytes * (bound == count)
        self.growth = replace(self._described(bound), is_leak=bound == count >= 2 * length)
        return True

    def leave_open(self, batches: int) -> None:
        """In place of `carry` for a loop of unknown length, which is taken to have at most this many batches."""
        if self.matters(batches):
            self.growth = replace(self._described(0), uncounted=batches)

    def _described(self, batches: int) -> Growth:
        rate = self._rate
        holder = max(rate.piles, key=lambda pile: pile.size_bytes).place.name if rate.piles else ""
        # An epoch's end may well join what a global holds, and is not rehearsed on all of that.
        uncounted = 0 if holder else batches
        return Growth(self._phase, holder, rate.gain.line, rate.device_bytes, rate.host_bytes, batches, uncounted)

    def _bound(self, count: int, run: Callable[[int], object], periods: Iterable[int]) -> int:
        """After how many batches it stops growing, as a queue does or a buffer that is flushed. At most `count`."""

        def gain_after(batches: int) -> float:
            piles = self._rate.piles
            for pile in piles:
                pile.fill(batches)
            lengths, since = [pile.place.length for pile in piles], len(self._events)
            run(batches)
            if not piles:
                gc.collect()
                return self._gain_since(since).size_bytes / self._rate.device_bytes
            gains = ((pile.place.length - was) / pile.gained for pile, was in zip(piles, lengths, strict=True))
            return sum(gain * pile.size_bytes for gain, pile in zip(gains, piles, strict=True)) / sum(
                pile.size_bytes for pile in piles
            )

        for period in sorted(period for period in periods if period < count):
            if min(gain_after(period - 1), gain_after(period)) < 0:
                return period
        low, high = 2, count - 1
        if high <= low or gain_after(high) > 0.5:
            return count
        if gain_after(low) <= 0.5:
            return low
        while high > max(low * _RESOLUTION, low + 1):
            middle = max(math.isqrt(low * high), low + 1)
            low, high = (middle, high) if gain_after(middle) > 0.5 else (low, middle)
        return high

    def _stand_in(self, batches: int, to_come: int, length: int) -> None:
        alive = self._alive()
        for anchor in self._anchors:
            if anchor in alive:
                self._events += self._stand_ins.release(anchor)
        by_origin: dict[BlockKind, list[Block]] = {}
        for block in alive:
            by_origin.setdefault(kind_of(block), []).append(block)
        self._anchors, skipped = [], max(batches - length - self._carried, 0) if self.lasted else 0
        for kind, each, unit_bytes in self._rate.gain.shares():
            real = by_origin.get(kind, [])
            # A tensor that is replaced by a longer one has been given its real size.
            is_whole = any(pile.is_tensor and pile.size_bytes < kind.size_bytes for pile in self._rate.piles)
            if real and not is_whole:
                self._anchors.append(anchor := real[-1])
                self.earlier.append(stand_in_for(anchor, unit_bytes, each * skipped))
                self._events.append(Free(self.earlier[-1]))
                self._events.append(self._stand_ins.add(anchor, unit_bytes, each * (batches - to_come) - len(real)))
        self._carried = batches

    def finish(self) -> None:
        """Call it after the loop's last batch, to leave lists that the epoch's end can afford to go through."""
        rate, batches = self._rate, self.growth.batches if self.growth else 0
        lists = [pile for pile in rate.piles if not pile.is_tensor]
        is_real = sum(pile.real_bytes for pile in lists) * min(batches, PRIME_LENGTH) > _MOST_REAL_BYTES
        if lists and (is_real or batches > PRIME_LENGTH):
            self.scale = 1.0 if is_real else batches / PRIME_LENGTH
            for pile in lists:
                pile.fill(1 if is_real else PRIME_LENGTH)
        # Growth that is too small for one epoch is kept in mind too, since it may never be cleared.
        self._left = {pile.place.name: pile.place.length for pile in rate.piles}
        if not batches:
            self._anchors = (
                [each for each in self._alive() if rate.gain.counts[kind_of(each)] > 0] if rate.gain.counts else []
            )
        self._rate = _LeftBehind()

    def forget(self) -> None:
        """Clear the lists, as a hook that could not be rehearsed presumably would have."""
        for name, (place, _) in self._places().items() if self._left else ():
            if name in self._left:
                getattr(place.holder[place.key], "clear", list)()
        self._left, self._anchors = {}, []
