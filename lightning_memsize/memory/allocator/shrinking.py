"""How each block of a rehearsed batch shrinks when the batch is smaller than the one that was planned for."""

import math
from collections import defaultdict
from collections.abc import Iterable

from lightning_memsize.records.trace import Alloc, Block, Event

# Where no smaller batch shows otherwise, only blocks of these categories and cuDNN's workspaces shrink with the batch.
_PROPORTIONAL_CATEGORIES = ("activations", "inputs")

_Origin = tuple[str, str, str]
"""The op, the module and the source line that made a block."""


class Shrinking:
    """The power of the batch's size that each block grows with: 0 for weights, 1 for most activations, 2 for attention.

    A share is a batch's size as a fraction of the planned one. If a block of 64 MiB takes 16 MiB in a batch of share
    0.5, its exponent is 2, and in a batch of share 0.75 it is given 36 MiB.
    """

    def __init__(self) -> None:
        # The keys are a block's origin, followed by its size in the planned batch.
        self._exponents: dict[tuple[str, str, str, int], float] = {}

    def learn(self, planned_parts: Iterable[list[Event]], smaller_parts: Iterable[list[Event]], share: float) -> None:
        """Work out exponents from the same steps on the planned batch and on a batch of this share.

        The blocks of one origin are paired in order, provided that both batches make equally many of them.
        """
        if share >= 1:
            return
        smaller_sizes = _sizes_by_origin(smaller_parts)
        for origin, planned_sizes in _sizes_by_origin(planned_parts).items():
            if len(planned_sizes) != len(smaller_sizes[origin]):
                continue
            for planned_bytes, smaller_bytes in zip(planned_sizes, smaller_sizes[origin], strict=True):
                exponent = math.log(smaller_bytes / planned_bytes, share)
                self._exponents[(*origin, planned_bytes)] = max(exponent, 0)

    def shrink(self, block: Block, share: float) -> Block:
        """Return the block as a batch of this share allocates it. A shrunk block has only what the allocator reads."""
        exponent = self._exponents.get((block.name, block.module, block.source, block.size_bytes))
        if exponent is None:
            is_proportional = block.category in _PROPORTIONAL_CATEGORIES or bool(block.fallback_bytes)
            exponent = 1 if is_proportional else 0
        if exponent == 0:
            return block
        factor = share**exponent
        size_bytes = max(round(block.size_bytes * factor), 1)
        fallback_bytes = tuple(math.ceil(fallback * factor) for fallback in block.fallback_bytes)
        return Block(size_bytes, block.category, stream=block.stream, fallback_bytes=fallback_bytes)


def _sizes_by_origin(parts: Iterable[list[Event]]) -> defaultdict[_Origin, list[int]]:
    sizes: defaultdict[_Origin, list[int]] = defaultdict(list)
    for part in parts:
        for event in part:
            if type(event) is Alloc:
                block = event.block
                sizes[block.name, block.module, block.source].append(block.size_bytes)
    return sizes
