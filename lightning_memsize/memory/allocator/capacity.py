"""The capacity that a whole run needs, whichever way its timing and the order of its batches go."""

import copy
import math
import random
import statistics
from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice

from lightning_memsize.calibration import FRAGMENTATION_DEVIATIONS, UNTRACED_TENSOR_BYTES, UNTRACED_TENSORS
from lightning_memsize.memory.allocator.allocation_order import AllocationOrder
from lightning_memsize.memory.allocator.replay import Replayer
from lightning_memsize.memory.allocator.whole_run import variants_of, whole_run
from lightning_memsize.records.schedule import RunSchedule
from lightning_memsize.records.trace import Block, Event, Trace
from lightning_memsize.units import MIB

# How many orders of random batches are replayed, and how many if the verdict may hang on them.
_DRAWS, _DRAWS_IF_CLOSE, _CLOSE = 6, 24, 1.25
_DRAWS_WITH_STRAYS = 12
# The segment that a stray may open. That much is the margin's to cover: what is looked for is the harm beyond it.
_STRAY_ROOM = 20 * MIB


def needs_of(
    trace: Trace,
    schedule: RunSchedule,
    before: Sequence[Event],
    replayer_of: Callable[[AllocationOrder], Replayer],
    floor_bytes: int,
    room_bytes: int,
) -> tuple[int, int]:
    """What the allocator reserves in this much room, and the capacity needed. Its tensors alone take `floor_bytes`."""
    variants = list(variants_of(trace))
    fixed_run = cache(lambda variant: whole_run(variants[variant], schedule, before))

    def replayed(draw: int, strays: int = 0) -> tuple[int, int]:
        variant = draw % len(variants)
        run = whole_run(variants[variant], schedule, before, draw) if schedule.is_random else fixed_run(variant)
        replayer = replayer_of(_with_strays(run, strays, random.Random(draw)) if strays else run)
        if strays and replayer.survives(room_bytes + strays * _STRAY_ROOM):
            return 0, 0
        here = None if strays else replayer.within(room_bytes)
        least_bytes = floor_bytes if here else max(floor_bytes, room_bytes + 1)
        # With random batches success at one capacity may be luck, so the run is given what its worst moment takes.
        needed = replayer.capacity_from(least_bytes) if schedule.is_random else replayer.least_capacity(least_bytes - 1)
        return (here or replayer.roomy).reserved_bytes, needed

    if not schedule.is_random:
        needs = list(map(replayed, range(len(variants))))
        if max(needed for _, needed in needs) <= room_bytes < max(reserved for reserved, _ in needs) * _CLOSE:
            draws = range(_DRAWS_WITH_STRAYS * len(variants))
            failures = (need for draw in draws if (need := replayed(draw, UNTRACED_TENSORS))[1])
            needs += islice(failures, 1)
        return needs[0][0], max(needed for _, needed in needs)
    needs = list(map(replayed, range(max(_DRAWS, 2 * len(variants)))))
    if room_bytes / _CLOSE < _tail([needed for _, needed in needs], len(variants)) < room_bytes * _CLOSE:
        needs += map(replayed, range(len(needs), _DRAWS_IF_CLOSE))
    return max(reserved for reserved, _ in needs), _tail([needed for _, needed in needs], len(variants))


def _tail(needs: list[int], variants: int) -> int:
    """What a far longer run needs, going by these draws, which took the variants in turn."""
    groups = [needs[start::variants] for start in range(variants)]
    deviation = math.sqrt(statistics.mean(statistics.variance(group) for group in groups))
    return max(*needs, math.ceil(max(map(statistics.fmean, groups)) + FRAGMENTATION_DEVIATIONS * deviation))


def _with_strays(run: AllocationOrder, count: int, picker: random.Random) -> AllocationOrder:
    """The run with a few small tensors that the trace does not know, as logging and libraries make.

    They take little room, but can push a lasting tensor into a large segment. A run that only fits without is lucky.
    """
    run = copy.copy(run)
    run.changes, run.blocks = run.changes[:], run.blocks[:]
    for _ in range(count):
        # Early on, since that is when the lasting tensors are placed.
        start, end = sorted(int(len(run.changes) * picker.random() ** 3) for _ in range(2))
        run.changes.insert(end, ~len(run.blocks))
        run.changes.insert(start, len(run.blocks))
        run.blocks.append(Block(picker.randint(*UNTRACED_TENSOR_BYTES), "temporaries"))
        run.retirements = [(at + (at > start) + (at > end), index) for at, index in run.retirements]
    return run
