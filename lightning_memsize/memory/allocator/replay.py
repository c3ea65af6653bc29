"""Replaying an AllocationOrder through the allocator model, at one capacity or in search of the least that works."""

import math
from collections import deque
from dataclasses import dataclass
from functools import cached_property

from lightning_memsize.memory.allocator.allocation_order import AllocationOrder
from lightning_memsize.memory.allocator.caching import CachingAllocator, Chunk, simulated_driver
from lightning_memsize.memory.allocator.expandable import ExpandableAllocator
from lightning_memsize.memory.allocator.settings import AllocatorSettings
from lightning_memsize.records.trace import Block

# The search for the least capacity ends once its bounds are within this share of each other.
_RESOLUTION = 0.005
# It also ends once it has replayed about this many changes, provided that it has made its fewest probes.
_SEARCH_CHANGES = 120_000
_FEWEST_PROBES = 4


@dataclass(frozen=True)
class Replay:
    """The outcome of a replay that did not run out of memory."""

    granted_bytes: list[int]
    """What each of the order's blocks counts for in `memory_allocated`, at the size that it was granted."""
    reserved_bytes: int
    """The most that the allocator had reserved at once."""


class Replayer:
    """Replays one order, each time through a new allocator. A capacity is the most that the allocator may reserve."""

    def __init__(self, order: AllocationOrder, settings: AllocatorSettings, torch_version: tuple[int, int]) -> None:
        self._order = order
        self._settings = settings
        # Among cached chunks of equal size, torch takes that of the oldest segment from 2.14 (pytorch/pytorch#183591).
        # Earlier releases take the lowest address, and the driver mostly hands out falling ones.
        self._addresses_rise = torch_version >= (2, 14)

    @cached_property
    def unlimited(self) -> Replay:
        """The replay with no limit on the capacity."""
        replay = self._replay(math.inf)
        assert replay is not None, "nothing is refused without a limit"
        return replay

    def survives(self, capacity_bytes: int) -> bool:
        """Return whether the order gets through at this capacity. Unlike `within`, this never needs a second replay."""
        return self._replay(capacity_bytes) is not None

    def within(self, capacity_bytes: int) -> Replay | None:
        """Return the replay at this capacity, or None if it runs out of memory."""
        if capacity_bytes >= self.unlimited.reserved_bytes:
            return self.unlimited
        return self._replay(capacity_bytes)

    def least_capacity(self, too_little_bytes: int) -> int:
        """Search above `too_little_bytes` for a capacity that succeeds, as did every larger one that was tried.

        A run can succeed in a tight space, where the cache is emptied early, and fail in a larger one. So the search
        comes down from the unlimited replay, in the smallest steps that its time allows, and never looks below a
        failure.
        """
        failing_bytes = too_little_bytes
        working_bytes = self.unlimited.reserved_bytes
        affordable_probes = _SEARCH_CHANGES // (len(self._order.changes) + 1)
        for probes_left in range(max(affordable_probes, _FEWEST_PROBES), 0, -1):
            interval_bytes = working_bytes - failing_bytes
            resolution_bytes = max(int(_RESOLUTION * working_bytes), 1)
            if interval_bytes <= resolution_bytes:
                break
            # The probes that can be spared divide the interval evenly. The last ones halve it.
            step_count = max(probes_left - _FEWEST_PROBES, 2)
            probe_bytes = working_bytes - max(interval_bytes // step_count, resolution_bytes)
            replay = self._replay(probe_bytes)
            if replay is None:
                failing_bytes = probe_bytes
            else:
                # Every capacity from the replay's peak up to the probe gives the very same replay.
                working_bytes = replay.reserved_bytes
        return working_bytes

    def capacity_grown_from(self, start_bytes: int) -> int:
        """Return the most that is reserved if the capacity starts at `start_bytes` and grows in place of a failure."""
        if start_bytes >= self.unlimited.reserved_bytes:
            return self.unlimited.reserved_bytes
        replay = self._replay(start_bytes, grows=True)
        assert replay is not None, "nothing fails if the capacity grows"
        return replay.reserved_bytes

    def _new_allocator(self, capacity_bytes: float) -> CachingAllocator:
        driver = simulated_driver(rising=self._addresses_rise)
        if self._settings.expandable_segments:
            return ExpandableAllocator(self._settings, driver, capacity_bytes)
        return CachingAllocator(self._settings, driver, capacity_bytes)

    def _replay(self, capacity_bytes: float, *, grows: bool = False) -> Replay | None:
        """Replay the order, or return None if a block is refused even at its least size.

        If the capacity `grows`, such a block is served anyway, and what is then reserved becomes the new capacity.
        """
        allocator = self._new_allocator(capacity_bytes)
        # The loop below is the hottest of an estimate, so what it uses is looked up once.
        allocate = allocator.allocate
        free = allocator.free
        blocks = self._order.blocks
        live_chunks: list[Chunk | None] = [None] * len(blocks)
        granted_bytes = [0] * len(blocks)
        retirements = deque(self._order.retirements)
        position = 0

        def wait_for_streams() -> None:
            """Free the blocks that were retired by the `position` that the loop has reached."""
            while retirements and retirements[0][0] <= position:
                _, index = retirements.popleft()
                retired_chunk = live_chunks[index]
                if retired_chunk is not None:
                    live_chunks[index] = None
                    free(retired_chunk)

        allocator.wait_for_streams = wait_for_streams
        for position, change in enumerate(self._order.changes):  # noqa: B007
            if change is None:
                wait_for_streams()
                allocator.empty_cache()
            elif change >= 0:
                block = blocks[change]
                chunk = allocate(block.size_bytes, block.stream)
                if chunk is None:
                    chunk = _allocate_again(allocator, block, grows=grows)
                if chunk is not None:
                    live_chunks[change] = chunk
                    granted_bytes[change] = chunk.size_bytes
                elif block.least_bytes > 0:
                    return None
            else:
                # A block has no chunk if it was refused, or taken back early.
                chunk = live_chunks[~change]
                if chunk is not None:
                    live_chunks[~change] = None
                    free(chunk)
        return Replay(granted_bytes, allocator.peak_reserved_bytes)


def _allocate_again(allocator: CachingAllocator, block: Block, *, grows: bool) -> Chunk | None:
    """Serve a block that was refused at one of its smaller sizes or, if the capacity `grows`, beyond the capacity."""
    for size_bytes in block.fallback_bytes:
        if size_bytes == 0:
            return None
        if (chunk := allocator.allocate(size_bytes, block.stream)) is not None:
            return chunk
    if not grows:
        return None
    allocator.capacity_bytes = math.inf
    chunk = allocator.allocate(block.least_bytes, block.stream)
    allocator.capacity_bytes = allocator.reserved_bytes
    return chunk
