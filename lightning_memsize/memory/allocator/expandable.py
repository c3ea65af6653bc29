"""A model of torch's caching allocator under ``expandable_segments:True``."""

import math

from lightning_memsize.memory.allocator.caching import SMALL_SEGMENT_BYTES, CachingAllocator, Chunk, Driver, Pool
from lightning_memsize.memory.allocator.settings import AllocatorSettings
from lightning_memsize.units import round_up

# torch takes an address range of 9/8 of the GPU's memory and opens another when that runs out, which costs at most one
# more page. An endless range keeps a replay the same on every GPU.
_RANGE_BYTES = 1 << 64


class ExpandableAllocator(CachingAllocator):
    """The allocator with one address range for each pool, whose pages are mapped and unmapped on demand.

    A range is a chain of chunks, each of which is in use, cached or unmapped. Only mapped pages count as reserved. A
    request that the cache cannot serve maps pages at the lowest place where cached and unmapped chunks together are
    long enough. Emptying the cache unmaps pages even between chunks that are in use, so little memory is stranded.

    The code follows `find_expandable_block`, `map_block` and `unmap_block` in c10/cuda/CUDACachingAllocator.cpp.
    """

    def __init__(self, settings: AllocatorSettings, driver: Driver, capacity_bytes: float = math.inf) -> None:
        super().__init__(settings, driver, capacity_bytes)
        self._range_starts: dict[Pool, int] = {}
        self._unmapped: set[Chunk] = set()

    def empty_cache(self) -> None:
        """Unmap every page that is wholly free."""
        for pool in self._pools_that_shrink():
            if pool in self._range_starts:
                self._unmap_free_pages(pool)

    def _splits_large_chunk(self, size_bytes: int, spare_bytes: int) -> bool:
        return True

    def _best_fit(self, pool: Pool, smallest_index: int) -> int:
        """Return the index of the chunk to use. A chunk that can grow counts as the size that it can grow to."""
        keys = pool.keys
        chunks = pool.chunks
        index = smallest_index
        while index + 1 < len(keys):
            if self._expandable_bytes(chunks[keys[index + 1]]) >= self._expandable_bytes(chunks[keys[index]]):
                break
            index += 1
        return index

    def _expandable_bytes(self, chunk: Chunk) -> int:
        """Return the size of a chunk together with the unmapped addresses that directly follow it."""
        after = chunk.after
        if after is not None and after in self._unmapped:
            return chunk.size_bytes + after.size_bytes
        return chunk.size_bytes

    def _grow(self, pool: Pool, size_bytes: int) -> Chunk | None:
        """Map pages until a chunk is large enough for a request, or return None once the capacity is used up."""
        chunk = self._find_room(pool, size_bytes)
        while not chunk.cached or chunk.size_bytes < size_bytes:
            if chunk.cached:
                assert chunk.after is not None, "the range has room after this chunk"
                unmapped = chunk.after
                missing_bytes = size_bytes - chunk.size_bytes
            else:
                unmapped = chunk
                missing_bytes = size_bytes
            mapped_bytes = min(round_up(missing_bytes, self._page_bytes(pool)), unmapped.size_bytes)
            if not self._reserve(mapped_bytes):
                return None
            self._unmapped.remove(unmapped)
            if mapped_bytes < unmapped.size_bytes:
                self._unmapped.add(unmapped.split(mapped_bytes))
            # Caching the new pages merges them with the cached chunks on both sides.
            chunk = self.free(unmapped)
        pool.remove(chunk)
        return chunk

    def _find_room(self, pool: Pool, size_bytes: int) -> Chunk:
        """Return the first chunk of the lowest sequence of cached and unmapped chunks that is long enough."""
        if pool not in self._range_starts:
            self._range_starts[pool] = self._driver(_RANGE_BYTES)
            self._unmapped.add(Chunk(self._range_starts[pool], _RANGE_BYTES, pool))
        unmapped_chunks = [chunk for chunk in self._unmapped if chunk.pool is pool]
        unmapped_chunks.sort(key=lambda chunk: chunk.address)
        for unmapped in unmapped_chunks:
            first = unmapped
            if unmapped.before is not None and unmapped.before.cached:
                first = unmapped.before
            if self._has_room_from(first, size_bytes):
                return first
        raise AssertionError("an endless range has room at its end")

    def _has_room_from(self, first: Chunk, size_bytes: int) -> bool:
        """Return whether this many bytes, from the start of a chunk on, are all cached or unmapped."""
        chunk: Chunk | None = first
        missing_bytes = size_bytes
        while chunk is not None and (chunk.cached or chunk in self._unmapped):
            missing_bytes -= chunk.size_bytes
            if missing_bytes <= 0:
                return True
            chunk = chunk.after
        return False

    def _unmap_free_pages(self, pool: Pool) -> None:
        range_start = self._range_starts[pool]
        page_bytes = self._page_bytes(pool)
        large_enough = [chunk for chunk in pool.chunks.values() if chunk.size_bytes >= page_bytes]
        for chunk in large_enough:
            # The chunk's first page boundary is this far in.
            offset_bytes = (range_start - chunk.address) % page_bytes
            page_count = (chunk.size_bytes - offset_bytes) // page_bytes
            if page_count:
                self._unmap(chunk, offset_bytes, page_count * page_bytes)

    def _unmap(self, chunk: Chunk, offset_bytes: int, size_bytes: int) -> None:
        """Unmap a part of a cached chunk. What lies before and after that part stays cached."""
        pool = chunk.pool
        pool.remove(chunk)
        pages = chunk
        if offset_bytes:
            pages = chunk.split(offset_bytes)
            pool.add(chunk)
        if size_bytes < pages.size_bytes:
            pool.add(pages.split(size_bytes))
        self.reserved_bytes -= size_bytes

        # Unmapped neighbours merge, as cached ones do.
        if pages.after is not None and pages.after in self._unmapped:
            self._unmapped.remove(pages.after)
            pages.absorb(pages.after)
        if pages.before is not None and pages.before in self._unmapped:
            pages.before.absorb(pages)
        else:
            self._unmapped.add(pages)

    def _page_bytes(self, pool: Pool) -> int:
        return SMALL_SEGMENT_BYTES if pool.small else self._settings.large_segment_bytes
