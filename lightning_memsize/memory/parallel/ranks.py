"""Which ranks must be compared to find the fullest, however many there are."""

from collections.abc import Iterable

Span = tuple[int, int]


def distinct_ranks(cuts: Iterable[tuple[Iterable[Span], int]], count: int) -> list[int]:
    """Those that may differ from the rank before. A cut is a flat tensor's parameters and the length of its shards."""
    edges = {edge // length for spans, length in cuts if length for span in spans for edge in span}
    return sorted(rank for rank in {0, *edges, *(edge + 1 for edge in edges)} if rank < count)
