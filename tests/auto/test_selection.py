"""The choice of blocks against brute force, on made-up chains whose memory is worked out by hand."""

import itertools
import random

import numpy as np
import pytest

from lightning_memsize.memory.recomputation.candidates import Candidate, Shift
from lightning_memsize.memory.recomputation.selection import Selector


def peak_of(sizes, chosen):
    """Each block keeps its size until its backward, which is also when one that is checkpointed has it again."""
    kept = [0 if index in chosen else size for index, size in enumerate(sizes)]
    return max(sum(kept[:index]) + size for index, size in enumerate(sizes))


def selector_for(sizes, costs):
    rising = np.cumsum(sizes)
    last = 2 * len(sizes) - 1
    candidates = [
        Candidate(str(index), [Shift(index + 1, last - index, -size)], cost, [(2 * index, 2 * index + 1)])
        for index, (size, cost) in enumerate(zip(sizes, costs, strict=True))
    ]
    return Selector(np.concatenate([rising, rising[::-1]]), candidates, sum(costs))


@pytest.mark.parametrize("share", [0.6, 0.8, 0.4, 0.25])
def test_the_cost_is_within_a_tenth_of_the_best_subsets(share):
    generator = random.Random(share)
    for _ in range(40):
        sizes, costs = ([generator.randint(100, 1000) for _ in range(9)] for _ in range(2))
        limit = share * sum(sizes)
        subsets = (subset for count in range(10) for subset in itertools.combinations(range(9), count))
        fitting = [sum(costs[index] for index in subset) for subset in subsets if peak_of(sizes, subset) <= limit]
        selection = selector_for(sizes, costs).cheapest_within(limit)
        assert (selection is not None) == bool(fitting)
        if fitting:
            chosen = set(map(int, selection.blocks))
            assert selection.peak_bytes == peak_of(sizes, chosen) <= limit
            assert sum(costs[index] for index in chosen) <= 1.1 * min(fitting)


def test_a_cheap_stage_gives_way_to_its_parts_when_it_is_too_large_to_recompute():
    sizes = [100] * 6
    rising = np.cumsum(sizes)
    parts = [Candidate(str(index), [Shift(index + 1, 11 - index, -100)], 10, [(index, index)]) for index in range(6)]
    stage = Candidate("stage", [Shift(4, 8, -400)], 1, [(0, 3)])
    selector = Selector(np.concatenate([rising, rising[::-1]]), [stage, *parts], 60)
    assert selector.cheapest_within(400).blocks == ("stage",)
    assert selector.lowest().peak_bytes == 100


def test_the_lowest_peak_leaves_out_the_blocks_that_do_not_lower_it():
    lowest = selector_for([100, 100, 1000, 100, 100], [1] * 5).lowest()
    assert (lowest.peak_bytes, lowest.blocks) == (1000, ("0", "1", "2"))
