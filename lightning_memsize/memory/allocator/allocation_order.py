"""A trace cut down to its allocations and frees."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from lightning_memsize.records.trace import (
    SETUP,
    Alloc,
    Block,
    EmptyCache,
    Free,
    Phase,
    Retire,
    Section,
    Step,
    Trace,
)


class AllocationOrder:
    """A trace's allocations and frees. A position counts the changes so far, so 0 is the empty device."""

    def __init__(self, trace: Trace, *, until_reusable: bool = False) -> None:
        """A block lasts as long as it counts as allocated or, for the allocator, `until_reusable`."""
        self.blocks: list[Block] = []
        self.changes: list[int | None] = []
        """``i`` allocates ``blocks[i]``, ``~i`` frees it, and None empties the cache."""
        self.retirements: list[tuple[int, int]] = []
        """The position from which the allocator can take a block back early, and the block's index."""
        self.phase_starts: list[tuple[int, str]] = [(0, SETUP)]
        self.steady_start: int | None = None
        live: dict[Block, int] = {}
        for event in trace.events:
            if type(event) is Alloc:
                # An empty tensor never reaches the allocator.
                if event.block.size_bytes > 0:
                    live[event.block] = len(self.blocks)
                    self.changes.append(len(self.blocks))
                    self.blocks.append(event.block)
            elif type(event) is Free or (type(event) is Retire and not until_reusable):
                if event.block in live:
                    self.changes.append(~live.pop(event.block))
            elif type(event) is Retire and event.reclaimable and event.block in live:
                self.retirements.append((len(self.changes), live[event.block]))
            elif type(event) is Phase:
                self.phase_starts.append((len(self.changes), event.name))
            elif type(event) is EmptyCache:
                self.changes.append(None)
            elif type(event) is Section and event.name.startswith("smaller"):
                break
            elif type(event) is Step and event.steady and self.steady_start is None:
                self.steady_start = len(self.changes)

    def levels(self, sizes: Sequence[int]) -> list[int]:
        """Bytes alive at each position, if the blocks have these sizes."""
        steps = [0 if change is None else sizes[change] if change >= 0 else -sizes[~change] for change in self.changes]
        return list(accumulate(steps, initial=0))

    def spans(self) -> Iterator[tuple[str, int, int]]:
        """Each stretch of a reported phase, with its first and last position."""
        ends = [start for start, _ in self.phase_starts[1:]] + [len(self.changes)]
        for (start, name), end in zip(self.phase_starts, ends, strict=True):
            if name != SETUP:
                yield name, start, end
