"""Naming a micro-batch by the positions of its samples in the batch."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from lightning_memsize.records.choice import even_edges


class SampleRange(NamedTuple):
    """The consecutive samples of a batch from `start` up to, but not including, `end`. It is never empty."""

    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


def split_evenly(samples: SampleRange, count: int) -> list[SampleRange]:
    """Return `count` ranges whose sizes differ by at most one, or single samples if there are too few for that."""
    edges = even_edges(samples.size, min(count, samples.size))
    return [SampleRange(samples.start + start, samples.start + end) for start, end in pairwise(edges)]


def merge_adjacent(ranges: Iterable[SampleRange]) -> list[SampleRange]:
    """Return the ranges in order, with each that starts where the one before it ends merged into that one."""
    merged: list[SampleRange] = []
    for samples in sorted(ranges):
        if merged and merged[-1].end == samples.start:
            merged[-1] = SampleRange(merged[-1].start, samples.end)
        else:
            merged.append(samples)
    return merged
