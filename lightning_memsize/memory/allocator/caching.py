"""The native caching allocator, after c10/cuda/CUDACachingAllocator.cpp (torch 2.6 to 2.14)."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Callable

from lightning_memsize.memory.allocator.settings import Settings
from lightning_memsize.records.trace import GRAPH_POOL
from lightning_memsize.units import MIB, round_up

# c10/core/AllocatorConfig.h
MIN_BLOCK_BYTES = 512  # kMinBlockSize
SMALL_REQUEST_BYTES = MIB  # kSmallSize
SMALL_SEGMENT_BYTES = 2 * MIB  # kSmallBuffer
OWN_SEGMENT_BYTES = 10 * MIB  # kMinLargeAlloc
SEGMENT_ROUNDING_BYTES = 2 * MIB  # kRoundLarge

# Far above any address, so that one integer orders chunks by size and then by address.
ADDRESS_BITS = 96

Driver = Callable[[int], int]
"""Gives the address of a new segment of this size."""


def segment_bytes(request_bytes: int, large_segment_bytes: int = Settings.large_segment_bytes) -> int:
    """The segment that a request opens."""
    if request_bytes < OWN_SEGMENT_BYTES:
        return SMALL_SEGMENT_BYTES if request_bytes <= SMALL_REQUEST_BYTES else large_segment_bytes
    return round_up(request_bytes, SEGMENT_ROUNDING_BYTES)


def simulated_driver(*, rising: bool) -> Driver:
    """A source of addresses. They only break ties between free chunks: rising ones favour the oldest segment."""
    edge = 1 << (ADDRESS_BITS - 1)

    def place(size_bytes: int) -> int:
        nonlocal edge
        edge += size_bytes if rising else -size_bytes
        return edge - size_bytes if rising else edge

    return place


class Chunk:
    """A stretch of a segment, linked to its neighbours. torch calls it a block."""

    __slots__ = ("address", "after", "before", "cached", "pool", "size_bytes")

    def __init__(self, address: int, size_bytes: int, pool: Pool) -> None:
        self.address = address
        self.size_bytes = size_bytes
        self.pool = pool
        self.cached = False
        self.before: Chunk | None = None
        self.after: Chunk | None = None

    @property
    def is_segment(self) -> bool:
        return self.before is None and self.after is None

    def split(self, size_bytes: int) -> Chunk:
        """Keep the first `size_bytes`, and return the rest."""
        rest = Chunk(self.address + size_bytes, self.size_bytes - size_bytes, self.pool)
        rest.before, rest.after = self, self.after
        if self.after is not None:
            self.after.before = rest
        self.after, self.size_bytes = rest, size_bytes
        return rest

    def absorb(self, after: Chunk) -> None:
        self.size_bytes += after.size_bytes
        self.after = after.after
        if after.after is not None:
            after.after.before = self


class Pool:
    """The cached chunks of one size class on one stream, in best-fit order."""

    __slots__ = ("chunks", "keys", "small")

    def __init__(self, *, small: bool) -> None:
        self.small = small
        self.keys: list[int] = []
        self.chunks: dict[int, Chunk] = {}

    def add(self, chunk: Chunk) -> None:
        key = chunk.size_bytes << ADDRESS_BITS | chunk.address
        insort(self.keys, key)
        self.chunks[key] = chunk
        chunk.cached = True

    def remove(self, chunk: Chunk) -> None:
        key = chunk.size_bytes << ADDRESS_BITS | chunk.address
        del self.keys[bisect_left(self.keys, key)], self.chunks[key]
        chunk.cached = False


class CachingAllocator:
    """Fixed-size segments: torch's default."""

    def __init__(self, settings: Settings, driver: Driver, capacity_bytes: float = math.inf) -> None:
        self.capacity_bytes = capacity_bytes
        self.reserved_bytes = 0
        self.peak_reserved_bytes = 0
        self.wait_for_streams: Callable[[], None] = lambda: None
        """Frees the blocks that only another stream still uses. torch does that before it empties the cache."""
        self._settings = settings
        self._driver = driver
        self._max_split_bytes = settings.max_split_bytes or 1 << ADDRESS_BITS
        self._pools: dict[tuple[int, bool], Pool] = {}

    def allocate(self, request_bytes: int, stream: int = 0) -> Chunk | None:
        """Serve a request above zero, or return None where torch raises OutOfMemoryError."""
        size_bytes = (
            self._divided(request_bytes) if self._settings.divisions else round_up(request_bytes, MIN_BLOCK_BYTES)
        )
        small = size_bytes <= SMALL_REQUEST_BYTES
        pool = self._pools.get((stream, small)) or self.pool(stream, small=small)
        chunk = self._take_cached(pool, size_bytes) or self._take_new(pool, size_bytes)
        if chunk is not None:
            spare_bytes = chunk.size_bytes - size_bytes
            if spare_bytes >= MIN_BLOCK_BYTES and (small or self._splits(size_bytes, spare_bytes)):
                pool.add(chunk.split(size_bytes))
        return chunk

    def free(self, chunk: Chunk) -> Chunk:
        """Cache a chunk, and return what it became by merging with its cached neighbours."""
        pool, before, after = chunk.pool, chunk.before, chunk.after
        if after is not None and after.cached:
            pool.remove(after)
            chunk.absorb(after)
        if before is not None and before.cached:
            pool.remove(before)
            before.absorb(chunk)
            chunk = before
        pool.add(chunk)
        return chunk

    def empty_cache(self) -> None:
        """Give back every segment that is wholly free."""
        for pool in self.shrinking_pools():
            for chunk in [chunk for chunk in pool.chunks.values() if chunk.is_segment]:
                self._release(chunk)

    def shrinking_pools(self) -> list[Pool]:
        return [pool for (stream, _), pool in self._pools.items() if stream != GRAPH_POOL]

    def pool(self, stream: int, *, small: bool) -> Pool:
        return self._pools.setdefault((stream, small), Pool(small=small))

    def _divided(self, request_bytes: int) -> int:
        divisions = self._settings.divisions
        power = request_bytes.bit_length() - 1
        count = divisions[min(max(power - 20, 0), len(divisions) - 1)]
        if count > 1 and request_bytes > MIN_BLOCK_BYTES * count:
            return round_up(request_bytes, (1 << power) // count)
        return round_up(request_bytes, MIN_BLOCK_BYTES)

    def _splits(self, size_bytes: int, spare_bytes: int) -> bool:
        return spare_bytes > SMALL_REQUEST_BYTES and size_bytes < self._max_split_bytes

    def _take_cached(self, pool: Pool, size_bytes: int) -> Chunk | None:
        keys = pool.keys
        index = bisect_left(keys, size_bytes << ADDRESS_BITS)
        if index == len(keys):
            return None
        index = self._best_fit(pool, index)
        chunk = pool.chunks[keys[index]]
        if chunk.size_bytes >= self._max_split_bytes:
            slack_bytes = self._settings.max_non_split_rounding_bytes or self._settings.large_segment_bytes
            if size_bytes < self._max_split_bytes or chunk.size_bytes >= size_bytes + slack_bytes:
                return None
        del pool.chunks[keys.pop(index)]
        chunk.cached = False
        return chunk

    def _best_fit(self, pool: Pool, smallest: int) -> int:
        return smallest

    def _take_new(self, pool: Pool, size_bytes: int) -> Chunk | None:
        chunk = self._grow(pool, size_bytes)
        if chunk is None and self._release_oversize(pool, size_bytes):
            chunk = self._grow(pool, size_bytes)
        if chunk is None:
            self.wait_for_streams()
            self.empty_cache()
            chunk = self._grow(pool, size_bytes)
        return chunk

    def _grow(self, pool: Pool, size_bytes: int) -> Chunk | None:
        new_bytes = segment_bytes(size_bytes, self._settings.large_segment_bytes)
        return Chunk(self._driver(new_bytes), new_bytes, pool) if self._reserve(new_bytes) else None

    def _reserve(self, size_bytes: int) -> bool:
        total_bytes = self.reserved_bytes + size_bytes
        if total_bytes > self.capacity_bytes:
            return False
        self.reserved_bytes = total_bytes
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, total_bytes)
        return True

    def _release_oversize(self, pool: Pool, size_bytes: int) -> bool:
        """Give back the smallest unsplittable chunk that is enough, or else the largest ones until they are."""
        needed_bytes = max(size_bytes, self._max_split_bytes)
        first = bisect_left(pool.keys, self._max_split_bytes << ADDRESS_BITS)
        oversize = [chunk for chunk in map(pool.chunks.__getitem__, pool.keys[first:]) if chunk.is_segment]
        enough = [chunk for chunk in oversize if chunk.size_bytes >= needed_bytes]
        for chunk in enough or reversed(oversize):
            self._release(chunk)
            needed_bytes -= chunk.size_bytes
            if needed_bytes <= 0:
                return True
        return False

    def _release(self, chunk: Chunk) -> None:
        chunk.pool.remove(chunk)
        self.reserved_bytes -= chunk.size_bytes
