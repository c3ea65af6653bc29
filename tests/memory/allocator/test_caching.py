"""Rules that the recordings do not exercise, and invariants under random use."""

import itertools
import random

import pytest

from lightning_memsize.memory.allocator.caching import CachingAllocator, simulated_driver
from lightning_memsize.memory.allocator.expandable import ExpandableAllocator
from lightning_memsize.memory.allocator.settings import parse_settings
from lightning_memsize.units import KIB, MIB


def make(config="", capacity_mib=1 << 30, rising=True):
    settings = parse_settings(config)
    kind = ExpandableAllocator if settings.expandable_segments else CachingAllocator
    return kind(settings, simulated_driver(rising=rising), capacity_mib * MIB)


@pytest.mark.parametrize(
    ("config", "request_bytes", "granted", "reserved"),
    [
        ("", 1, 512, 2 * MIB),
        ("", MIB, MIB, 2 * MIB),
        ("", MIB + 1, MIB + 512, 20 * MIB),
        ("", 10 * MIB, 10 * MIB, 10 * MIB),
        ("", 11 * MIB, 12 * MIB, 12 * MIB),
        ("", 11 * MIB - 512, 11 * MIB - 512, 12 * MIB),
        ("large_segment_size_mb:64", 2 * MIB, 2 * MIB, 64 * MIB),
        ("max_split_size_mb:32", 32 * MIB + 1, 34 * MIB, 34 * MIB),
        ("expandable_segments:True", 21 * MIB, 21 * MIB, 40 * MIB),
        # The example in torch's CUDA notes, in KiB: 1200 lies between 1024, 1280, 1536 and 1792.
        ("roundup_power2_divisions:4", 1200 * KIB, 1280 * KIB, 20 * MIB),
        ("roundup_power2_divisions:4", 1200, 1536, 2 * MIB),
        ("roundup_power2_divisions:[256:1,512:2,>:4]", 300 * MIB, 300 * MIB, 300 * MIB),
        ("roundup_power2_divisions:[256:1,512:2,>:4]", 600 * MIB, 768 * MIB, 768 * MIB),
        ("roundup_power2_divisions:[256:1,512:2,>:4]", 1100 * MIB, 1280 * MIB, 1280 * MIB),
    ],
)
def test_first_request(config, request_bytes, granted, reserved):
    allocator = make(config)
    assert (allocator.allocate(request_bytes).size_bytes, allocator.reserved_bytes) == (granted, reserved)


def test_streams_do_not_share_their_cache():
    allocator = make()
    allocator.free(allocator.allocate(30 * MIB, stream=0))
    allocator.allocate(30 * MIB, stream=1)
    assert allocator.reserved_bytes == 60 * MIB


def test_free_segments_are_released_before_giving_up():
    allocator = make(capacity_mib=100)
    allocator.free(allocator.allocate(60 * MIB, stream=1))
    assert allocator.allocate(80 * MIB) is not None
    assert allocator.reserved_bytes == allocator.peak_reserved_bytes == 80 * MIB


@pytest.mark.parametrize(
    ("config", "succeeds"), [("", False), ("max_split_size_mb:32", True), ("expandable_segments:True", True)]
)
def test_a_small_tensor_pins_a_large_segment_unless_settings_prevent_it(config, succeeds):
    allocator = make(config, capacity_mib=100)
    allocator.free(allocator.allocate(60 * MIB))
    allocator.allocate(2 * MIB)
    assert (allocator.allocate(70 * MIB) is not None) == succeeds


@pytest.mark.parametrize(
    ("extra", "request_mib", "granted_mib"), [("", 82, 100), ("", 80, 80), (",max_non_split_rounding_mb:64", 40, 100)]
)
def test_an_oversize_chunk_is_reused_whole_or_not_at_all(extra, request_mib, granted_mib):
    allocator = make("max_split_size_mb:32" + extra)
    allocator.free(allocator.allocate(100 * MIB))
    assert allocator.allocate(request_mib * MIB).size_bytes == granted_mib * MIB


@pytest.mark.parametrize(("request_mib", "reserved_mib"), [(70, 40 + 50 + 70), (120, 40 + 120)])
def test_only_enough_oversize_chunks_are_released(request_mib, reserved_mib):
    allocator = make("max_split_size_mb:32", capacity_mib=200)
    for chunk in [allocator.allocate(size * MIB) for size in (40, 50, 100)]:
        allocator.free(chunk)
    allocator.allocate(request_mib * MIB)
    assert allocator.reserved_bytes == reserved_mib * MIB


@pytest.mark.parametrize("rising", [True, False])
def test_ties_go_to_the_oldest_segment_when_addresses_rise(rising):
    allocator = make(rising=rising)
    old, new = allocator.allocate(20 * MIB), allocator.allocate(20 * MIB)
    allocator.free(old)
    allocator.free(new)
    assert allocator.allocate(20 * MIB).address == (old if rising else new).address


def check_invariants(allocator, live):
    cached = [chunk for pool in allocator._pools.values() for chunk in pool.chunks.values()]
    chunks = sorted([*live, *cached], key=lambda chunk: chunk.address)
    assert sum(chunk.size_bytes for chunk in chunks) == allocator.reserved_bytes
    assert allocator.reserved_bytes <= allocator.peak_reserved_bytes <= allocator.capacity_bytes
    assert allocator.reserved_bytes % (2 * MIB) == 0
    assert all(left.address + left.size_bytes <= right.address for left, right in itertools.pairwise(chunks))
    assert not any(chunk.cached for chunk in live)
    for chunk in chunks:
        assert chunk.size_bytes > 0 and chunk.size_bytes % 512 == 0
        if chunk.after is not None:
            assert chunk.after.before is chunk and chunk.after.address == chunk.address + chunk.size_bytes
            assert not (chunk.cached and chunk.after.cached)
    for pool in allocator._pools.values():
        ordered = [(pool.chunks[key].size_bytes, pool.chunks[key].address) for key in pool.keys]
        assert ordered == sorted(ordered) and len(ordered) == len(pool.chunks)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("capacity_mib", [500, 1 << 30])
@pytest.mark.parametrize(
    "config",
    [
        "",
        "max_split_size_mb:24",
        "roundup_power2_divisions:4",
        "expandable_segments:True",
        "expandable_segments:True,max_split_size_mb:64,large_segment_size_mb:32",
    ],
)
def test_invariants_hold_under_random_use(config, capacity_mib, seed):
    rng = random.Random(seed)
    allocator, live = make(config, capacity_mib, rising=seed % 2 == 0), []
    for _ in range(400):
        roll = rng.random()
        if roll < 0.02:
            allocator.empty_cache()
        elif roll < 0.45 and live:
            allocator.free(live.pop(rng.randrange(len(live))))
        else:
            request = int(2 ** rng.uniform(rng.choice([0, 19]), 27.5))
            chunk = allocator.allocate(request, stream=rng.choice([0, 0, 0, 7]))
            if chunk is None:
                assert allocator.reserved_bytes + 1.25 * request + 64 * MIB > allocator.capacity_bytes
            else:
                assert chunk.size_bytes >= request
                live.append(chunk)
        check_invariants(allocator, live)
    for chunk in live:
        allocator.free(chunk)
    allocator.empty_cache()
    assert allocator.reserved_bytes == 0
