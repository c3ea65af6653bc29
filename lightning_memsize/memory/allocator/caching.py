"""A model of torch's native caching allocator, after c10/cuda/CUDACachingAllocator.cpp (torch 2.6 to 2.14).

Allocating and freeing run once for each replayed change, so they avoid calls and objects that they can do without.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Callable

from lightning_memsize.memory.allocator.settings import AllocatorSettings
from lightning_memsize.records.trace import GRAPH_POOL
from lightning_memsize.units import MIB, round_up

# c10/core/AllocatorConfig.h
MIN_BLOCK_BYTES = 512  # kMinBlockSize
SMALL_REQUEST_BYTES = MIB  # kSmallSize
SMALL_SEGMENT_BYTES = 2 * MIB  # kSmallBuffer
OWN_SEGMENT_BYTES = 10 * MIB  # kMinLargeAlloc
SEGMENT_ROUNDING_BYTES = 2 * MIB  # kRoundLarge

# Every address fits in this many bits, so `size << ADDRESS_BITS | address` orders chunks by size and then by address.
ADDRESS_BITS = 96
# The first interval of `roundup_power2_divisions` starts at 1 MiB, which is 2 to this power.
_FIRST_INTERVAL_POWER = 20

Driver = Callable[[int], int]
"""A stand-in for cudaMalloc, which takes the size of a new segment and returns its address."""


def segment_bytes(request_bytes: int, large_segment_bytes: int = AllocatorSettings.large_segment_bytes) -> int:
    """Return the size of the segment that the allocator reserves for a request that its cache cannot serve."""
    if request_bytes <= SMALL_REQUEST_BYTES:
        return SMALL_SEGMENT_BYTES
    if request_bytes < OWN_SEGMENT_BYTES:
        return large_segment_bytes
    return round_up(request_bytes, SEGMENT_ROUNDING_BYTES)


def simulated_driver(*, rising: bool) -> Driver:
    """Return a driver that puts each segment directly above the last one or, unless `rising`, directly below.

    Addresses only decide between cached chunks of equal size. The lowest wins, so rising ones favour old segments.
    """
    boundary = 1 << (ADDRESS_BITS - 1)

    def place_segment(size_bytes: int) -> int:
        nonlocal boundary
        if rising:
            address = boundary
            boundary += size_bytes
            return address
        boundary -= size_bytes
        return boundary

    return place_segment


class Chunk:
    """A contiguous part of a segment, linked to its neighbours `before` and `after` it in that segment.

    torch calls this a block, but here a Block is an allocation in a trace. A chunk is `cached` while it is in its pool.
    """

    __slots__ = ("address", "after", "before", "cached", "pool", "size_bytes")

    def __init__(self, address: int, size_bytes: int, pool: Pool) -> None:
        self.address = address
        self.size_bytes = size_bytes
        self.pool = pool
        self.cached = False
        self.before: Chunk | None = None
        self.after: Chunk | None = None

    @property
    def is_whole_segment(self) -> bool:
        return self.before is None and self.after is None

    def split(self, size_bytes: int) -> Chunk:
        """Shorten the chunk to `size_bytes`, and return the rest as a new chunk."""
        rest = Chunk(self.address + size_bytes, self.size_bytes - size_bytes, self.pool)
        rest.before = self
        rest.after = self.after
        if self.after is not None:
            self.after.before = rest
        self.after = rest
        self.size_bytes = size_bytes
        return rest

    def absorb(self, after: Chunk) -> None:
        """Extend the chunk over the neighbour that follows it."""
        self.size_bytes += after.size_bytes
        self.after = after.after
        if after.after is not None:
            after.after.before = self


class Pool:
    """The cached chunks of one stream, for either small or large requests."""

    __slots__ = ("chunks", "keys", "small")

    def __init__(self, *, small: bool) -> None:
        self.small = small
        self.keys: list[int] = []
        """The keys of `chunks`, sorted. A key holds a size and an address, so a bisection finds the best fit."""
        self.chunks: dict[int, Chunk] = {}

    def add(self, chunk: Chunk) -> None:
        key = chunk.size_bytes << ADDRESS_BITS | chunk.address
        insort(self.keys, key)
        self.chunks[key] = chunk
        chunk.cached = True

    def remove(self, chunk: Chunk) -> None:
        key = chunk.size_bytes << ADDRESS_BITS | chunk.address
        del self.keys[bisect_left(self.keys, key)]
        del self.chunks[key]
        chunk.cached = False


class CachingAllocator:
    """The allocator with segments of fixed size, which is torch's default.

    A request is rounded up and served from the smallest cached chunk of its pool that is large enough, or else from a
    new segment. What it does not need is split off and cached. A freed chunk merges with its cached neighbours. Memory
    goes back to the driver only in whole segments, when the cache is emptied or a new segment would exceed the
    capacity.

    For example, a tensor of 60 MiB reserves a segment of 60 MiB, which stays cached when the tensor is freed. A tensor
    of 2 MiB is then cut from that segment. With a capacity of 100 MiB, a request for 70 MiB now fails although only
    2 MiB are in use: the cached 58 MiB are too few to serve it, and cannot be given back.
    """

    def __init__(self, settings: AllocatorSettings, driver: Driver, capacity_bytes: float = math.inf) -> None:
        self.capacity_bytes = capacity_bytes
        self.reserved_bytes = 0
        self.peak_reserved_bytes = 0
        self.wait_for_streams: Callable[[], None] = lambda: None
        """A callback that frees the blocks that only another stream still uses, as torch does when it runs out."""
        self._settings = settings
        self._driver = driver
        self._pools: dict[tuple[int, bool], Pool] = {}
        # Chunks from this size up are "oversize". Without `max_split_size_mb`, no chunk is that large.
        self._max_split_bytes = 1 << ADDRESS_BITS
        if settings.max_split_bytes is not None:
            self._max_split_bytes = settings.max_split_bytes
        # An oversize chunk is not split, so it only serves a request that leaves less than this unused.
        self._oversize_slack_bytes = settings.large_segment_bytes
        if settings.max_non_split_rounding_bytes is not None:
            self._oversize_slack_bytes = settings.max_non_split_rounding_bytes

    def allocate(self, request_bytes: int, stream: int = 0) -> Chunk | None:
        """Serve a request of at least one byte, or return None where torch raises OutOfMemoryError."""
        if self._settings.divisions:
            size_bytes = self._round_to_division(request_bytes)
        else:
            size_bytes = round_up(request_bytes, MIN_BLOCK_BYTES)
        small = size_bytes <= SMALL_REQUEST_BYTES
        pool = self._pools.get((stream, small))
        if pool is None:
            pool = self.pool(stream, small=small)

        chunk = self._take_cached(pool, size_bytes)
        if chunk is None:
            chunk = self._take_new(pool, size_bytes)
            if chunk is None:
                return None

        spare_bytes = chunk.size_bytes - size_bytes
        if spare_bytes >= MIN_BLOCK_BYTES and (small or self._splits_large_chunk(size_bytes, spare_bytes)):
            pool.add(chunk.split(size_bytes))
        return chunk

    def free(self, chunk: Chunk) -> Chunk:
        """Cache a chunk, and return what it became by merging with its cached neighbours."""
        pool = chunk.pool
        after = chunk.after
        if after is not None and after.cached:
            pool.remove(after)
            chunk.absorb(after)
        before = chunk.before
        if before is not None and before.cached:
            pool.remove(before)
            before.absorb(chunk)
            chunk = before
        pool.add(chunk)
        return chunk

    def empty_cache(self) -> None:
        """Give back every segment that is wholly free."""
        for pool in self._pools_that_shrink():
            free_segments = [chunk for chunk in pool.chunks.values() if chunk.is_whole_segment]
            for segment in free_segments:
                self._release(segment)

    def pool(self, stream: int, *, small: bool) -> Pool:
        """Return a stream's pool for small or for large requests, which is created on first use."""
        return self._pools.setdefault((stream, small), Pool(small=small))

    def _pools_that_shrink(self) -> list[Pool]:
        """Return all pools but those of CUDA graphs, which never give memory back."""
        return [pool for (stream, _), pool in self._pools.items() if stream != GRAPH_POOL]

    def _round_to_division(self, request_bytes: int) -> int:
        """Round a request up as `roundup_power2_divisions` does, in equal steps between two powers of two."""
        divisions = self._settings.divisions
        power = request_bytes.bit_length() - 1
        interval = min(max(power - _FIRST_INTERVAL_POWER, 0), len(divisions) - 1)
        division_count = divisions[interval]
        if division_count > 1 and request_bytes > MIN_BLOCK_BYTES * division_count:
            return round_up(request_bytes, (1 << power) // division_count)
        return round_up(request_bytes, MIN_BLOCK_BYTES)

    def _splits_large_chunk(self, size_bytes: int, spare_bytes: int) -> bool:
        """Return whether what a request leaves of a chunk from the large pool is split off, to be cached."""
        return spare_bytes > SMALL_REQUEST_BYTES and size_bytes < self._max_split_bytes

    def _take_cached(self, pool: Pool, size_bytes: int) -> Chunk | None:
        """Remove and return the cached chunk that fits best, or return None if none may be used."""
        keys = pool.keys
        index = bisect_left(keys, size_bytes << ADDRESS_BITS)
        if index == len(keys):
            return None
        index = self._best_fit(pool, index)
        chunk = pool.chunks[keys[index]]
        if chunk.size_bytes >= self._max_split_bytes:
            # An oversize chunk is kept for an oversize request of nearly its size.
            if size_bytes < self._max_split_bytes:
                return None
            if chunk.size_bytes >= size_bytes + self._oversize_slack_bytes:
                return None
        # This is `pool.remove(chunk)` without a second bisection.
        del pool.chunks[keys.pop(index)]
        chunk.cached = False
        return chunk

    def _best_fit(self, pool: Pool, smallest_index: int) -> int:
        """Return the index in `pool.keys` of the chunk to use, given that of the smallest that is large enough."""
        return smallest_index

    def _take_new(self, pool: Pool, size_bytes: int) -> Chunk | None:
        """Reserve memory for a request. If there is no room, give back oversize chunks, and then the whole cache."""
        chunk = self._grow(pool, size_bytes)
        if chunk is None and self._release_oversize(pool, size_bytes):
            chunk = self._grow(pool, size_bytes)
        if chunk is None:
            self.wait_for_streams()
            self.empty_cache()
            chunk = self._grow(pool, size_bytes)
        return chunk

    def _grow(self, pool: Pool, size_bytes: int) -> Chunk | None:
        """Return a new segment for a request, or None if that would exceed the capacity."""
        new_bytes = segment_bytes(size_bytes, self._settings.large_segment_bytes)
        if not self._reserve(new_bytes):
            return None
        return Chunk(self._driver(new_bytes), new_bytes, pool)

    def _reserve(self, size_bytes: int) -> bool:
        """Count more memory as reserved if the capacity allows it, and return whether it does."""
        total_bytes = self.reserved_bytes + size_bytes
        if total_bytes > self.capacity_bytes:
            return False
        self.reserved_bytes = total_bytes
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, total_bytes)
        return True

    def _release_oversize(self, pool: Pool, size_bytes: int) -> bool:
        """Give back cached oversize segments to make room for a request, and return whether they were enough.

        The smallest segment that is enough on its own goes. If there is none, they go from the largest down.
        """
        needed_bytes = max(size_bytes, self._max_split_bytes)
        first_oversize = bisect_left(pool.keys, self._max_split_bytes << ADDRESS_BITS)
        oversize_chunks = [pool.chunks[key] for key in pool.keys[first_oversize:]]
        segments = [chunk for chunk in oversize_chunks if chunk.is_whole_segment]
        for segment in segments:
            if segment.size_bytes >= needed_bytes:
                self._release(segment)
                return True
        for segment in reversed(segments):
            self._release(segment)
            needed_bytes -= segment.size_bytes
            if needed_bytes <= 0:
                return True
        return False

    def _release(self, segment: Chunk) -> None:
        """Give a cached segment back to the driver."""
        segment.pool.remove(segment)
        self.reserved_bytes -= segment.size_bytes
