"""The model of growth: what each batch of a loop leaves behind, carried over the batches that are not rehearsed.

Lightning's loop and a script's own use it alike, and it reads nothing but events:

1. `BatchGain` is the net effect of one batch, such as a tensor of 4 KiB that is appended to a list.
2. `StandIns` makes one block for what the other batches would leave. With 1,000 batches, of which 4 have run, that is
   a block of 996 times 4 KiB. It is freed when the real tensor is.
3. Code that then joins the list finds it shorter than it really is. The `enlarge_` functions give what that code has
   made its true size. They differ in how they can tell such a block, since only Lightning's lists can be lengthened.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lightning_memsize.memory.allocator.caching import MIN_BLOCK_BYTES
from lightning_memsize.memory.trace_reading import lasting_blocks, net_effect
from lightning_memsize.records.trace import Alloc, Block, Event, Free
from lightning_memsize.units import KIB, round_up

MANY_BATCHES = 10_000
"""The most batches that a loop of unknown length is taken to have."""
PRIME_LENGTH = 251
"""The most batches in a list when a loop's end hooks run. It is a prime, so that it shows in shapes made from that."""

# Growth is counted if it comes to this much, and to this share of what is held anyway.
_LEAST_BYTES = 256 * KIB
_LEAST_SHARE = 0.005
# These are made once or replaced, and so are no growth.
_TRAINING_STATE = ("parameters", "gradients", "optimizer_state", "workspace")
_JOINING_OPS = ("cat", "stack")


class BlockKind(NamedTuple):
    """What the blocks that different batches leave in the same place have in common."""

    dtype: str
    source: str
    size_bytes: int


def kind_of(block: Block) -> BlockKind:
    return BlockKind(block.dtype, block.source, block.size_bytes)


class Share(NamedTuple):
    """The part of a batch's gain that is of one kind."""

    kind: BlockKind
    blocks: int
    unit_bytes: int
    """What the device takes for each of the `blocks`."""


@dataclass(frozen=True)
class BatchGain:
    """What one batch leaves behind on the device, apart from the training state."""

    counts: Counter[BlockKind] = field(default_factory=Counter)
    """How many more blocks of each kind there are after the batch. A count is negative if there are fewer."""
    on_a_gpu: bool = False

    @classmethod
    def of(cls, events: Iterable[Event], *, on_a_gpu: bool) -> "BatchGain":
        counts: Counter[BlockKind] = Counter()
        for event in net_effect(events):
            if isinstance(event, Alloc | Free) and event.block.category not in _TRAINING_STATE:
                counts[kind_of(event.block)] += 1 if type(event) is Alloc else -1
        return cls(counts, on_a_gpu)

    @property
    def size_bytes(self) -> int:
        """The net gain, which is negative for a batch that frees more than it leaves."""
        return sum(self._taken_bytes(kind) * count for kind, count in self.counts.items())

    @property
    def line(self) -> str:
        """The line of the user's code that leaves the most, or nothing if there is no gain."""
        if not self.counts:
            return ""
        return max(self.counts, key=lambda kind: kind.size_bytes * self.counts[kind]).source

    def shares(self) -> list[Share]:
        """Return the gain by kind.

        A line such as `seen = torch.cat([seen, new])` frees one block and leaves a larger one. Its share is the
        difference between the two.
        """
        by_line: defaultdict[tuple[str, str], list[Share]] = defaultdict(list)
        for kind, count in self.counts.items():
            by_line[kind.dtype, kind.source].append(Share(kind, count, self._taken_bytes(kind)))
        shares = []
        for parts in by_line.values():
            gained = [part for part in parts if part.blocks > 0]
            net_bytes = sum(part.blocks * part.unit_bytes for part in parts)
            if all(part.blocks >= 0 for part in parts):
                shares += gained
            elif net_bytes > 0:
                largest = max(gained, key=lambda part: part.unit_bytes)
                shares.append(Share(largest.kind, 1, net_bytes))
        return shares

    def _taken_bytes(self, kind: BlockKind) -> int:
        return round_up(kind.size_bytes, MIN_BLOCK_BYTES) if self.on_a_gpu else kind.size_bytes


def is_worth_counting(grown_bytes: float, events: Iterable[Event]) -> bool:
    """Return whether this much growth matters, beside what is held after these events."""
    if grown_bytes < _LEAST_BYTES:
        return False
    return grown_bytes >= _LEAST_SHARE * sum(block.size_bytes for block in lasting_blocks(events))


def stand_in_for(block: Block, unit_bytes: int, count: int) -> Block:
    """Return one block in place of so many like this one."""
    return replace(block, size_bytes=unit_bytes * max(count, 0), category="buffers", unit_bytes=unit_bytes)


class StandIns:
    """The blocks that stand for batches which were not run. Each lasts as long as one real block of its kind."""

    def __init__(self) -> None:
        self._by_real_block: dict[Block, list[Block]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_real_block)

    def add(self, real: Block, unit_bytes: int, count: int) -> Alloc:
        """Return the allocation of a stand-in for so many blocks like the real one."""
        block = stand_in_for(real, unit_bytes, count)
        self._by_real_block.setdefault(real, []).append(block)
        return Alloc(block)

    def release(self, real: Block) -> list[Free]:
        """Forget the stand-ins of a block that is still alive, and return their frees."""
        return [Free(block) for block in self._by_real_block.pop(real, ())]

    def with_frees(self, events: Iterable[Event]) -> list[Event]:
        """Return the events with each stand-in freed right after its real block."""
        completed: list[Event] = []
        for event in events:
            completed.append(event)
            if type(event) is Free:
                completed += [Free(block) for block in self._by_real_block.get(event.block, ())]
        return completed


def enlarge_by_prime(events: Iterable[Event], scale: float, batch_dimensions: Container[int]) -> None:
    """Enlarge what these events make of lists that have PRIME_LENGTH batches, and would have `scale` times as many.

    A length among the `batch_dimensions`, such as that of 250 classes, is near the prime only by chance.
    """
    if scale == 1:
        return
    for event in events:
        if type(event) is not Alloc:
            continue
        block = event.block
        new_lengths = [size for size in block.shape if size not in batch_dimensions]
        long_dimensions = sum(map(_is_near_a_multiple_of_the_prime, new_lengths))
        # A kernel's scratch memory has no shape, and is taken to follow its input.
        is_scratch = not block.shape and not block.dtype and block.category == "temporaries"
        block.size_bytes = int(block.size_bytes * scale ** (1 if is_scratch else long_dimensions))


def _is_near_a_multiple_of_the_prime(size: int) -> bool:
    """Differences between neighbours are one shorter than a multiple, and cumulative curves one longer."""
    return size >= PRIME_LENGTH - 1 and (size + 1) % PRIME_LENGTH <= 2


def enlarge_by_joins(events: Sequence[Event], since: int, gain: BatchGain, scale: float) -> None:
    """Enlarge the tensors that join what a few batches have left, and those that are as long as such a tensor.

    They are looked for from the position `since` on, among the blocks of a new kind that no module has made. The real
    loop has `scale` times as many batches.
    """
    usual = {kind_of(event.block) for event in events[:since] if type(event) is Alloc}
    later = [event.block for event in events[since:] if type(event) is Alloc]
    candidates = [block for block in later if block.shape and not block.module and kind_of(block) not in usual]
    batch_sizes = _sizes_of_one_batch(gain)
    joined = [
        block
        for block in candidates
        if block.name in _JOINING_OPS and any(block.size_bytes % size_bytes == 0 for size_bytes in batch_sizes)
    ]
    # A tensor that each batch lengthens ends as long as the longest that its line makes.
    longest_by_line: dict[str, int] = {}
    for block in joined:
        longest_by_line[block.source] = max(longest_by_line.get(block.source, 0), block.shape[0])
    scale_by_length = {block.shape[0]: scale * longest_by_line[block.source] / block.shape[0] for block in joined}
    for block in candidates:
        block.size_bytes = int(block.size_bytes * scale_by_length.get(block.shape[0], 1))


def _sizes_of_one_batch(gain: BatchGain) -> set[int]:
    """Return the sizes that one batch's part of a joined tensor may have: of a block, or of what one has grown by."""
    sizes = {kind.size_bytes for kind, count in gain.counts.items() if count}
    return {larger - smaller for larger in sizes for smaller in (0, *sizes) if larger > smaller}
