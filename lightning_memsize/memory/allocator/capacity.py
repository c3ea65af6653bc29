"""The capacity that a whole run needs, whichever way its timing and the order of its batches go."""

import copy
import math
import random
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lightning_memsize.calibration import (
    CLOSE_VERDICT_RATIO,
    FRAGMENTATION_DEVIATIONS,
    RANDOM_REPLAYS,
    RANDOM_REPLAYS_IF_CLOSE,
    REPLAYS_WITH_UNTRACED_TENSORS,
    UNTRACED_TENSOR_BYTES,
    UNTRACED_TENSORS,
)
from lightning_memsize.memory.allocator.allocation_order import AllocationOrder
from lightning_memsize.memory.allocator.replay import Replayer
from lightning_memsize.memory.allocator.variants import variants_of
from lightning_memsize.memory.allocator.whole_run import whole_run
from lightning_memsize.records.schedule import RunSchedule
from lightning_memsize.records.trace import Block, Event, Trace
from lightning_memsize.units import MIB

# The segment that an untraced tensor may open. The margin covers that much, so only the harm beyond it counts.
_UNTRACED_SEGMENT_BYTES = 20 * MIB


class AllocatorNeeds(NamedTuple):
    """What a run takes from the device's memory through the allocator."""

    reserved_bytes: int
    """The most that the allocator reserves in the given room, or without a limit if the run does not fit there."""
    capacity_bytes: int
    """The capacity that the run needs to get through."""


class CapacitySearch:
    """Finds what a run needs by replaying the ways in which it may go.

    Each variant of the trace is extended to a whole run that starts with `initial_events`. A run whose batches are
    alike must get through every variant and, if the verdict is close, also through replays with a few untraced tensors.
    A run with random batches is drawn several times, and needs what the worst of many more draws would.

    `room_bytes` is what the device has free for the allocator, and `tensor_bytes` is the peak of the run's tensors
    alone, below which no capacity is tried. Every draw is seeded with its number, so a run always gets the same
    figures.
    """

    def __init__(
        self,
        trace: Trace,
        schedule: RunSchedule,
        *,
        initial_events: Sequence[Event],
        make_replayer: Callable[[AllocationOrder], Replayer],
        tensor_bytes: int,
        room_bytes: int,
    ) -> None:
        self._variants = variants_of(trace)
        self._schedule = schedule
        self._initial_events = initial_events
        self._make_replayer = make_replayer
        self._tensor_bytes = tensor_bytes
        self._room_bytes = room_bytes

    def needs(self) -> AllocatorNeeds:
        """Return what the allocator reserves for the run, and the capacity that the run needs."""
        if self._schedule.is_random:
            return self._needs_of_random_batches()
        return self._needs_of_equal_batches()

    def _needs_of_equal_batches(self) -> AllocatorNeeds:
        orders = [whole_run(variant, self._schedule, self._initial_events) for variant in self._variants]
        needs_by_variant = [self._needs_of_order(order) for order in orders]
        capacity_bytes = max(needs.capacity_bytes for needs in needs_by_variant)
        most_reserved_bytes = max(needs.reserved_bytes for needs in needs_by_variant)

        fits = capacity_bytes <= self._room_bytes
        is_close = self._room_bytes < most_reserved_bytes * CLOSE_VERDICT_RATIO
        if fits and is_close:
            disturbed_bytes = self._capacity_with_untraced_tensors(orders)
            if disturbed_bytes is not None:
                capacity_bytes = max(capacity_bytes, disturbed_bytes)
        # The reserved memory that is reported is that of the first variant, which is the trace as it is.
        return AllocatorNeeds(needs_by_variant[0].reserved_bytes, capacity_bytes)

    def _capacity_with_untraced_tensors(self, orders: list[AllocationOrder]) -> int | None:
        """Return the capacity that the first replay needs which untraced tensors make fail, or None if none fails."""
        allowed_bytes = self._room_bytes + UNTRACED_TENSORS * _UNTRACED_SEGMENT_BYTES
        for draw in range(REPLAYS_WITH_UNTRACED_TENSORS * len(orders)):
            order = _with_untraced_tensors(orders[draw % len(orders)], random.Random(draw))
            replayer = self._make_replayer(order)
            if not replayer.survives(allowed_bytes):
                return replayer.least_capacity(max(self._tensor_bytes - 1, self._room_bytes))
        return None

    def _needs_of_random_batches(self) -> AllocatorNeeds:
        # A variance takes at least two draws of each variant.
        draw_count = max(RANDOM_REPLAYS, 2 * len(self._variants))
        needs_by_draw = [self._needs_of_draw(draw) for draw in range(draw_count)]
        capacity_bytes = self._capacity_of_a_long_run(needs_by_draw)

        is_close = self._room_bytes / CLOSE_VERDICT_RATIO < capacity_bytes < self._room_bytes * CLOSE_VERDICT_RATIO
        if is_close:
            needs_by_draw += [self._needs_of_draw(draw) for draw in range(draw_count, RANDOM_REPLAYS_IF_CLOSE)]
            capacity_bytes = self._capacity_of_a_long_run(needs_by_draw)
        reserved_bytes = max(needs.reserved_bytes for needs in needs_by_draw)
        return AllocatorNeeds(reserved_bytes, capacity_bytes)

    def _needs_of_draw(self, draw: int) -> AllocatorNeeds:
        """Replay one random sequence of batches. Successive draws take the variants in turn."""
        variant = self._variants[draw % len(self._variants)]
        return self._needs_of_order(whole_run(variant, self._schedule, self._initial_events, draw))

    def _capacity_of_a_long_run(self, needs_by_draw: list[AllocatorNeeds]) -> int:
        """Return the worst variant's mean capacity plus a few standard deviations, and at least the worst draw's."""
        capacities = [needs.capacity_bytes for needs in needs_by_draw]
        variant_count = len(self._variants)
        capacities_by_variant = [capacities[index::variant_count] for index in range(variant_count)]
        worst_mean = max(map(statistics.fmean, capacities_by_variant))
        pooled_variance = statistics.mean(map(statistics.variance, capacities_by_variant))
        extrapolated_bytes = math.ceil(worst_mean + FRAGMENTATION_DEVIATIONS * math.sqrt(pooled_variance))
        return max(*capacities, extrapolated_bytes)

    def _needs_of_order(self, order: AllocationOrder) -> AllocatorNeeds:
        replayer = self._make_replayer(order)
        replay = replayer.within(self._room_bytes)
        lowest_bytes = self._tensor_bytes
        if replay is None:
            # The run fails in this room, so a smaller capacity at which it happens to succeed does not count.
            replay = replayer.unlimited
            lowest_bytes = max(lowest_bytes, self._room_bytes + 1)

        if self._schedule.is_random:
            # Random batches may succeed at one capacity by chance, so the run is given what its worst moment takes.
            capacity_bytes = replayer.capacity_grown_from(lowest_bytes)
        else:
            capacity_bytes = replayer.least_capacity(lowest_bytes - 1)
        return AllocatorNeeds(replay.reserved_bytes, capacity_bytes)


def _with_untraced_tensors(order: AllocationOrder, generator: random.Random) -> AllocationOrder:
    """Return a copy of the order with a few small tensors that the trace does not know, as logging and libraries make.

    Such tensors take little room, but can push a lasting tensor into a large segment. A run that only fits without them
    cannot be relied on.
    """
    order = copy.copy(order)
    order.changes = order.changes.copy()
    order.blocks = order.blocks.copy()
    for _ in range(UNTRACED_TENSORS):
        # The cube favours early positions, since that is when the lasting tensors are placed.
        start, end = sorted(int(len(order.changes) * generator.random() ** 3) for _ in range(2))
        index = len(order.blocks)
        order.blocks.append(Block(generator.randint(*UNTRACED_TENSOR_BYTES), "temporaries"))
        order.changes.insert(end, ~index)
        order.changes.insert(start, index)
        order.retirements = _moved_past_insertions(order.retirements, start, end)
    return order


def _moved_past_insertions(retirements: list[tuple[int, int]], start: int, end: int) -> list[tuple[int, int]]:
    """Return the retirements at the positions that they have once a change is inserted at both `start` and `end`."""
    moved = []
    for position, index in retirements:
        if position > end:
            moved.append((position + 2, index))
        elif position > start:
            moved.append((position + 1, index))
        else:
            moved.append((position, index))
    return moved
