"""Run a schedule through the allocator model, at one capacity or in search of the least that works."""

import math
from collections import deque
from dataclasses import dataclass
from functools import cached_property

from lightning_memsize.memory.allocator.allocation_order import AllocationOrder
from lightning_memsize.memory.allocator.caching import CachingAllocator, Chunk, simulated_driver
from lightning_memsize.memory.allocator.expandable import ExpandableAllocator
from lightning_memsize.memory.allocator.settings import Settings

# The search stops once it is this close, or has replayed this many changes and made its fewest probes.
_RESOLUTION = 0.005
_SEARCH_CHANGES = 120_000
_FEWEST_PROBES = 4


@dataclass(frozen=True)
class Replay:
    granted_bytes: list[int]
    """What each of the schedule's blocks counts for in `memory_allocated`: 0 for an optional one that was refused."""
    reserved_bytes: int


class Replayer:
    def __init__(self, schedule: AllocationOrder, settings: Settings, torch_version: tuple[int, int]) -> None:
        self._schedule = schedule
        self._settings = settings
        # From 2.14 ties go to the oldest segment (pytorch/pytorch#183591). Before, they go to the lowest address,
        # and the driver mostly hands out falling ones.
        self._rising = torch_version >= (2, 14)

    @cached_property
    def roomy(self) -> Replay:
        roomy = self._run(math.inf)
        assert roomy is not None, "nothing is refused without a limit"
        return roomy

    def survives(self, capacity_bytes: int) -> bool:
        return self._run(capacity_bytes) is not None

    def within(self, capacity_bytes: int) -> Replay | None:
        """The run on a card with this much room, or None if it runs out of memory."""
        return self.roomy if capacity_bytes >= self.roomy.reserved_bytes else self._run(capacity_bytes)

    def least_capacity(self, too_little_bytes: int) -> int:
        """A capacity above `too_little_bytes` at which the run succeeds, as did every larger one that was tried.

        A run can succeed in a tight space, where the cache is flushed early, and fail in a larger one. So the search
        comes down from the roomy run, in the smallest steps that its time allows, and never looks below a failure.
        """
        low, high = too_little_bytes, self.roomy.reserved_bytes
        for left in range(max(_FEWEST_PROBES, _SEARCH_CHANGES // (len(self._schedule.changes) + 1)), 0, -1):
            least_step = max(int(_RESOLUTION * high), 1)
            if high - low <= least_step:
                break
            probe = high - max((high - low) // max(left - _FEWEST_PROBES, 2), least_step)
            replay = self._run(probe)
            if replay is None:
                low = probe
            else:
                # Every capacity from its peak up to `probe` gives the very same run.
                high = replay.reserved_bytes
        return high

    def capacity_from(self, least_bytes: int) -> int:
        """The capacity that the run ends on, if it starts from this one and gets more whenever it would fail."""
        replay = self._run(least_bytes, grows=True) if least_bytes < self.roomy.reserved_bytes else self.roomy
        assert replay is not None
        return replay.reserved_bytes

    def _run(self, capacity_bytes: float, *, grows: bool = False) -> Replay | None:
        kind = ExpandableAllocator if self._settings.expandable_segments else CachingAllocator
        allocator = kind(self._settings, simulated_driver(rising=self._rising), capacity_bytes)
        allocate, free, blocks = allocator.allocate, allocator.free, self._schedule.blocks
        chunks: list[Chunk | None] = [None] * len(blocks)
        granted_bytes = [0] * len(blocks)
        retirements, position = deque(self._schedule.retirements), 0

        def wait_for_streams() -> None:
            while retirements and retirements[0][0] <= position:
                index = retirements.popleft()[1]
                if (retired := chunks[index]) is not None:
                    chunks[index] = None
                    free(retired)

        allocator.wait_for_streams = wait_for_streams
        for position, change in enumerate(self._schedule.changes):  # noqa: B007
            if change is None:
                wait_for_streams()
                allocator.empty_cache()
            elif change >= 0:
                block = blocks[change]
                chunk = allocate(block.size_bytes, block.stream)
                if chunk is None and grows and not block.optional:
                    allocator.capacity_bytes = math.inf
                    chunk = allocate(block.size_bytes, block.stream)
                    allocator.capacity_bytes = allocator.reserved_bytes
                if chunk is not None:
                    chunks[change], granted_bytes[change] = chunk, chunk.size_bytes
                elif not block.optional:
                    return None
            elif (chunk := chunks[~change]) is not None:
                chunks[~change] = None
                free(chunk)
        return Replay(granted_bytes, allocator.peak_reserved_bytes)
