"""A trace reduced to its allocations and frees, in a form that is quick to replay."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from lightning_memsize.records.trace import (
    SETUP,
    SMALLER_SECTIONS,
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


class PhaseSpan(NamedTuple):
    """One occurrence of a phase, with its first and its last position in an AllocationOrder."""

    phase: str
    start: int
    end: int


class AllocationOrder:
    """The allocations and frees of a trace, as a list of changes.

    A change is a plain integer, because an estimate replays many thousands of them: ``i`` allocates ``blocks[i]``, and
    the negative ``~i`` frees that block. None empties the cache. A position counts the changes so far, so 0 is the
    empty device. For example, ``Alloc(a), Alloc(b), Free(a)`` becomes ``blocks == [a, b]`` and ``changes == [0, 1,
    ~0]``, and both blocks are alive at position 2.

    A retired block is freed at its Retire, where it stops counting as allocated. With `until_reusable` it is freed only
    at its Free, which is how the allocator sees it.
    """

    def __init__(self, trace: Trace, *, until_reusable: bool = False) -> None:
        self.blocks: list[Block] = []
        self.changes: list[int | None] = []
        self.retirements: list[tuple[int, int]] = []
        """Pairs of a position and the index of a block that an allocator which runs out can take back from there on."""
        self.steady_start: int | None = None
        """The position at which the first steady step starts, or None if there is none."""
        self._phase_starts: list[tuple[int, str]] = [(0, SETUP)]

        live_indices: dict[Block, int] = {}
        for event in trace.events:
            if type(event) is Alloc:
                # An empty tensor never reaches the allocator.
                if event.block.size_bytes > 0:
                    index = len(self.blocks)
                    live_indices[event.block] = index
                    self.changes.append(index)
                    self.blocks.append(event.block)
            elif type(event) is Free or (type(event) is Retire and not until_reusable):
                if event.block in live_indices:
                    self.changes.append(~live_indices.pop(event.block))
            elif type(event) is Retire:
                if event.reclaimable and event.block in live_indices:
                    self.retirements.append((len(self.changes), live_indices[event.block]))
            elif type(event) is Phase:
                self._phase_starts.append((len(self.changes), event.name))
            elif type(event) is EmptyCache:
                self.changes.append(None)
            elif type(event) is Section and event.name in SMALLER_SECTIONS:
                break
            elif type(event) is Step and event.steady and self.steady_start is None:
                self.steady_start = len(self.changes)

    def levels(self, sizes: Sequence[int]) -> list[int]:
        """Return the bytes that are alive at each position, if the blocks have these sizes."""
        differences = []
        for change in self.changes:
            if change is None:
                differences.append(0)
            elif change >= 0:
                differences.append(sizes[change])
            else:
                differences.append(-sizes[~change])
        return list(accumulate(differences, initial=0))

    def phase_spans(self) -> Iterator[PhaseSpan]:
        """Yield each occurrence of a phase, except for the set-up, which is not reported."""
        ends = [start for start, _ in self._phase_starts[1:]]
        ends.append(len(self.changes))
        for (start, phase), end in zip(self._phase_starts, ends, strict=True):
            if phase != SETUP:
                yield PhaseSpan(phase, start, end)
