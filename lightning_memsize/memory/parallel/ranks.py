"""How a flat tensor of parameters is cut into one shard for each rank, and which ranks can differ from each other."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

ElementRange = tuple[int, int]
"""The index of a parameter's first element in a flat tensor, and the index after its last."""

_Key = TypeVar("_Key")


def numels_in_shard(ranges: Mapping[_Key, ElementRange], shard_index: int, shard_numel: int) -> dict[_Key, int]:
    """Return how many elements of each parameter lie in one shard. Parameters outside that shard are left out."""
    shard_start = shard_index * shard_numel
    shard_end = shard_start + shard_numel
    numels = {}
    for key, (start, end) in ranges.items():
        if start < shard_end and end > shard_start:
            numels[key] = min(end, shard_end) - max(start, shard_start)
    return numels


def distinct_ranks(flat_tensors: Iterable[tuple[Iterable[ElementRange], int]], rank_count: int) -> list[int]:
    """Return the first rank, and each rank whose shards may hold other amounts than those of the rank before.

    Only these have to be compared to find the fullest, however many ranks there are. Each flat tensor is given as the
    ranges of its parameters and the number of elements in a shard.
    """
    ranks = {0}
    for ranges, shard_numel in flat_tensors:
        if not shard_numel:
            continue
        for element_range in ranges:
            for boundary in element_range:
                # The shard that contains a parameter's boundary may differ from the shards on both sides.
                rank = boundary // shard_numel
                ranks.update((rank, rank + 1))
    return sorted(rank for rank in ranks if rank < rank_count)
