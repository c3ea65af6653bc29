"""``expandable_segments:True``: one address range for each pool, whose pages are mapped and unmapped on demand."""

import math

from lightning_memsize.memory.allocator.caching import SMALL_SEGMENT_BYTES, CachingAllocator, Chunk, Driver, Pool
from lightning_memsize.memory.allocator.settings import Settings
from lightning_memsize.units import round_up

# torch reserves 9/8 of the card and opens another range when that runs out, which costs at most one more page.
# An endless range keeps a replay the same on every card.
_RANGE_BYTES = 1 << 64


class ExpandableAllocator(CachingAllocator):
    """Follows `find_expandable_block`, `map_block` and `unmap_block` in c10/cuda/CUDACachingAllocator.cpp."""

    def __init__(self, settings: Settings, driver: Driver, capacity_bytes: float = math.inf) -> None:
        super().__init__(settings, driver, capacity_bytes)
        self._origins: dict[Pool, int] = {}
        self._unmapped: set[Chunk] = set()

    def empty_cache(self) -> None:
        """Unmap every page that is wholly free."""
        for pool in filter(self._origins.__contains__, self.shrinking_pools()):
            origin, page_bytes = self._origins[pool], self._page_bytes(pool)
            for chunk in [chunk for chunk in pool.chunks.values() if chunk.size_bytes >= page_bytes]:
                lead_bytes = (origin - chunk.address) % page_bytes
                whole_bytes = (chunk.size_bytes - lead_bytes) // page_bytes * page_bytes
                if whole_bytes:
                    self._unmap(chunk, lead_bytes, whole_bytes)

    def _splits(self, size_bytes: int, spare_bytes: int) -> bool:
        return True

    def _best_fit(self, pool: Pool, smallest: int) -> int:
        """The index of the chunk to use. One that can grow counts as the size that it can grow to."""
        keys, chunks, index = pool.keys, pool.chunks, smallest
        while index + 1 < len(keys) and self._reach(chunks[keys[index + 1]]) < self._reach(chunks[keys[index]]):
            index += 1
        return index

    def _reach(self, chunk: Chunk) -> int:
        after = chunk.after
        return chunk.size_bytes + (after.size_bytes if after is not None and after in self._unmapped else 0)

    def _grow(self, pool: Pool, size_bytes: int) -> Chunk | None:
        chunk = self._first_room(pool, size_bytes)
        while not chunk.cached or chunk.size_bytes < size_bytes:
            hole, missing_bytes = (chunk.after, size_bytes - chunk.size_bytes) if chunk.cached else (chunk, size_bytes)
            assert hole is not None, "the range has room after this chunk"
            mapped_bytes = min(round_up(missing_bytes, self._page_bytes(pool)), hole.size_bytes)
            if not self._reserve(mapped_bytes):
                return None
            self._unmapped.remove(hole)
            if mapped_bytes < hole.size_bytes:
                self._unmapped.add(hole.split(mapped_bytes))
            chunk = self.free(hole)
        pool.remove(chunk)
        return chunk

    def _first_room(self, pool: Pool, size_bytes: int) -> Chunk:
        """The start of the lowest run of cached and unmapped chunks that is long enough."""
        if pool not in self._origins:
            self._origins[pool] = self._driver(_RANGE_BYTES)
            self._unmapped.add(Chunk(self._origins[pool], _RANGE_BYTES, pool))
        holes = sorted((hole for hole in self._unmapped if hole.pool is pool), key=lambda hole: hole.address)
        starts = (hole.before if hole.before is not None and hole.before.cached else hole for hole in holes)
        return next(start for start in starts if self._has_room(start, size_bytes))

    def _has_room(self, chunk: Chunk | None, size_bytes: int) -> bool:
        while size_bytes > 0 and chunk is not None and (chunk.cached or chunk in self._unmapped):
            size_bytes -= chunk.size_bytes
            chunk = chunk.after
        return size_bytes <= 0

    def _unmap(self, chunk: Chunk, lead_bytes: int, whole_bytes: int) -> None:
        pool = chunk.pool
        pool.remove(chunk)
        if lead_bytes:
            lead, chunk = chunk, chunk.split(lead_bytes)
            pool.add(lead)
        if whole_bytes < chunk.size_bytes:
            pool.add(chunk.split(whole_bytes))
        self.reserved_bytes -= whole_bytes
        if chunk.after is not None and chunk.after in self._unmapped:
            self._unmapped.remove(chunk.after)
            chunk.absorb(chunk.after)
        if chunk.before is not None and chunk.before in self._unmapped:
            chunk.before.absorb(chunk)
        else:
            self._unmapped.add(chunk)

    def _page_bytes(self, pool: Pool) -> int:
        return SMALL_SEGMENT_BYTES if pool.small else self._settings.large_segment_bytes
