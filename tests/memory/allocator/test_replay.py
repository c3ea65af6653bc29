"""The search for the least capacity, against trying every capacity that behaves differently."""

import pytest

from lightning_memsize.memory.allocator.allocation_order import AllocationOrder
from lightning_memsize.memory.allocator.replay import Replayer
from lightning_memsize.memory.allocator.settings import AllocatorSettings
from lightning_memsize.records.trace import Alloc, Block, Free, Trace
from lightning_memsize.units import MIB
from tests.memory.allocator.recordings import load, names


def trace_of(recording):
    live = {
        address: Block(requested, "parameters", stream=segment["stream"])
        for segment in recording["start_segments"]
        for address, _, requested in segment["live_blocks"]
    }
    events = [Alloc(block) for block in live.values()]
    for action, size, address, stream in recording["events"]:
        if action == "alloc":
            live[address] = Block(size, "activations", stream=stream)
            events.append(Alloc(live[address]))
        elif action == "free_completed":
            events.append(Free(live.pop(address)))
    return Trace(events)


@pytest.mark.parametrize("name", names(expandable_segments=False, streams=1))
def test_search_lands_just_above_the_highest_capacity_that_fails(name):
    order = AllocationOrder(trace_of(load(name)))
    replayer = Replayer(order, AllocatorSettings(), (2, 13))
    found = replayer.least_capacity(max(order.levels([block.size_bytes for block in order.blocks])) - 1)
    # A run is the same at every capacity from its own peak up to the one that it was given.
    failing = replayer.unlimited.reserved_bytes
    while (replay := replayer.within(failing)) is not None:
        failing = replay.reserved_bytes - 1
    assert failing < found <= 1.005 * failing


def test_search_does_not_settle_below_a_failure():
    first, second, pin, last = (Block(size * MIB, "activations") for size in (60, 80, 12, 150))
    events = [Alloc(first), Free(first), Alloc(second), Free(second), Alloc(pin), Alloc(last)]
    filler = Block(30 * MIB, "activations", stream=1)
    events[4:4] = [Alloc(filler), Free(filler)]
    replayer = Replayer(AllocationOrder(Trace(events)), AllocatorSettings(), (2, 13))
    # At 162 MiB the filler flushes the cache. With more room it does not, and `pin` lands in a large segment.
    assert replayer.within(162 * MIB) is not None
    assert replayer.within(200 * MIB) is None
    assert replayer.least_capacity(162 * MIB - 1) == 210 * MIB
