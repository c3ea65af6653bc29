"""Run a schedule through the allocator model, at one capacity or in search of the least that works."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lightning_memsize.allocator.caching import CachingAllocator, Chunk, simulated_driver
from lightning_memsize.allocator.expandable import ExpandableAllocator
from lightning_memsize.allocator.settings import Settings
from lightning_memsize.schedule import Schedule

_SEARCH_REPLAYS = 4


@dataclass(frozen=True)
class Replay:
    granted_bytes: list[int]
    """What each of the schedule's blocks counts for in `memory_allocated`: 0 for an optional one that was refused."""
    reserved_bytes: int
    capacity_bytes: float
    """The capacity at the end, which is above the one given if the run would have been out of memory."""


class Replayer:
    def __init__(self, schedule: Schedule, settings: Settings, torch_version: tuple[int, int]) -> None:
        self._schedule = schedule
        self._settings = settings
        # From 2.14 ties go to the oldest segment (pytorch/pytorch#183591). Before, they go to the lowest address,
        # and the driver mostly hands out falling ones.
        self._rising = torch_version >= (2, 14)
        self.roomy = self._run(math.inf)

    def within(self, capacity_bytes: int) -> Replay | None:
        """The run on a card with this much room, or None if it runs out of memory."""
        if capacity_bytes >= self.roomy.reserved_bytes:
            return self.roomy
        replay = self._run(capacity_bytes)
        return replay if replay.capacity_bytes == capacity_bytes else None

    def least_capacity(self, floor_bytes: int) -> int:
        """A capacity from `floor_bytes` up at which the run succeeds, as low as a few replays can find."""
        capacity_bytes = floor_bytes
        for _ in range(_SEARCH_REPLAYS):
            if capacity_bytes >= self.roomy.reserved_bytes:
                break
            replay = self._run(capacity_bytes)
            if replay.capacity_bytes == capacity_bytes:
                return capacity_bytes
            capacity_bytes = int(replay.capacity_bytes)
        return self.roomy.reserved_bytes

    def _run(self, capacity_bytes: float) -> Replay:
        """Where the run would fail, raise the capacity by just enough and go on: one pass then shows what it lacks."""
        kind = ExpandableAllocator if self._settings.expandable_segments else CachingAllocator
        allocator = kind(self._settings, simulated_driver(rising=self._rising), capacity_bytes)
        allocate, free, blocks = allocator.allocate, allocator.free, self._schedule.blocks
        chunks: list[Chunk | None] = [None] * len(blocks)
        granted_bytes = [0] * len(blocks)
        for change in self._schedule.changes:
            if change is None:
                allocator.empty_cache()
            elif change >= 0:
                block = blocks[change]
                chunk = allocate(block.size_bytes, block.stream)
                while chunk is None and not block.optional:
                    allocator.capacity_bytes = allocator.wanted_bytes
                    chunk = allocate(block.size_bytes, block.stream)
                if chunk is not None:
                    chunks[change], granted_bytes[change] = chunk, chunk.size_bytes
            elif (chunk := chunks[~change]) is not None:
                free(chunk)
        return Replay(granted_bytes, allocator.peak_reserved_bytes, allocator.capacity_bytes)
