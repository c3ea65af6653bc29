"""The model against the real allocator: it is told only the driver's addresses and when the cache was emptied."""

import pytest

from lightning_memsize.memory.allocator.caching import CachingAllocator, Chunk
from lightning_memsize.memory.allocator.expandable import ExpandableAllocator
from lightning_memsize.memory.allocator.settings import AllocatorSettings
from tests.memory.allocator.recordings import load, names


def restore(allocator, segment, blocks, live):
    """Put a segment that predates the recording into the allocator, with `blocks` as (address, size) in use."""
    pool = allocator.pool(segment["stream"], small=segment["segment_type"] == "small")
    allocator._reserve(segment["total_size"])
    rest = Chunk(segment["address"], segment["total_size"], pool)
    for address, size in sorted(blocks):
        if address > rest.address:
            gap, rest = rest, rest.split(address - rest.address)
            pool.add(gap)
        live[address] = rest
        rest = rest.split(size) if size < rest.size_bytes else None
    if rest is not None:
        pool.add(rest)
    return rest


def blocks_in_use(segment):
    address = segment["address"]
    for size, _, state in segment["blocks"]:
        if state != "inactive":
            yield address, size
        address += size


def assert_same_end(allocator, live, recording):
    segments = recording["end_segments"]
    assert allocator.peak_reserved_bytes == recording["meta"]["peak_reserved_bytes"]
    assert allocator.reserved_bytes == sum(segment["total_size"] for segment in segments)
    in_use = {address: size for segment in segments for address, size in blocks_in_use(segment)}
    assert {address: chunk.size_bytes for address, chunk in live.items()} == in_use


def by_age(recording):
    """From torch 2.14 the oldest segment wins a tie. The model gets that from addresses that rise."""
    segments = []

    def moved(address):
        age = next(age for age, (start, size) in reversed(list(enumerate(segments))) if 0 <= address - start < size)
        return (age << 40) + address - segments[age][0]

    for event in recording["events"]:
        if event[0] == "segment_alloc":
            segments.append((event[2], event[1]))
        event[2] = moved(event[2])
    for segment in recording["end_segments"]:
        segment["address"] = moved(segment["address"])
    return recording


@pytest.mark.parametrize("name", names(expandable_segments=False))
def test_fixed_segments_get_every_address_and_size(name):
    recording = by_age(load(name)) if name in names(ties_by_age=True) else load(name)
    offered, live = [], {}

    def driver(size):
        recorded_size, address = offered.pop()
        assert size == recorded_size
        return address

    allocator = CachingAllocator(AllocatorSettings(), driver)
    for segment in recording["start_segments"]:
        restore(allocator, segment, [block[:2] for block in segment["live_blocks"]], live)
    expected_reserved = allocator.reserved_bytes
    for action, size, address, stream in recording["events"]:
        if action == "segment_alloc":
            offered.append((size, address))
            expected_reserved += size
        elif action == "segment_free":
            allocator.empty_cache()
            expected_reserved -= size
        elif action == "alloc":
            live[address] = allocator.allocate(size, stream)
            assert (live[address].address, allocator.reserved_bytes) == (address, expected_reserved)
        elif action == "free_completed":
            allocator.free(live.pop(address))
    assert_same_end(allocator, live, recording)


def replay_expandable(allocator, recording, live):
    expected_reserved = allocator.reserved_bytes
    for action, size, address, stream in recording["events"]:
        if action in ("segment_map", "segment_unmap"):
            expected_reserved += size if action == "segment_map" else -size
        elif action == "alloc":
            live[address] = allocator.allocate(size, stream)
            assert (live[address].address, allocator.reserved_bytes) == (address, expected_reserved)
        elif action == "oom":
            assert allocator.allocate(size, stream) is None
        elif action == "free_completed":
            allocator.free(live.pop(address))
    assert_same_end(allocator, live, recording)


def from_empty(recording):
    maps = [(address, size) for action, size, address, _ in recording["events"] if action == "segment_map"]
    ends = {address + size for address, size in maps}
    origins = iter(address for address, _ in maps if address not in ends)
    allocator = ExpandableAllocator(AllocatorSettings(), lambda _: next(origins))
    if any(event[0] == "oom" for event in recording["events"]):
        # The card's room was not recorded. It was at least the most that it ever gave.
        allocator.capacity_bytes = recording["meta"]["peak_reserved_bytes"]
    replay_expandable(allocator, recording, {})


def warmed_up(recording):
    allocator, live = ExpandableAllocator(AllocatorSettings(), driver=None), {}
    # The recording frees all that it allocates, so it starts as it ends.
    for segment in recording["end_segments"]:
        tail = restore(allocator, segment, blocks_in_use(segment), live)
        tail.after = Chunk(tail.address + tail.size_bytes, 1 << 50, tail.pool)
        allocator._unmapped.add(tail.after)
    replay_expandable(allocator, recording, live)


@pytest.mark.parametrize("name", names(expandable_segments=True))
def test_expandable_segments_get_every_address_unmap_and_oom(name):
    (from_empty if name in names(starts_empty=True) else warmed_up)(load(name))
