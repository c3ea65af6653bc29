"""Building an AllocationOrder from parts of a trace, each of which may be played many times and in any sequence."""

import math
from collections import defaultdict, deque
from dataclasses import replace

from lightning_memsize.memory.allocator.allocation_order import AllocationOrder
from lightning_memsize.memory.allocator.caching import segment_bytes
from lightning_memsize.memory.allocator.sections import BlockKey
from lightning_memsize.memory.allocator.shrinking import Shrinking
from lightning_memsize.records.trace import Alloc, Block, EmptyCache, Event, Free, NeedsWorkspace, Phase, Retire, Trace


class OrderBuilder:
    """Appends the allocations and frees of each part that is played to `order`.

    A part that is played twice allocates its blocks twice, so the builder keeps the live copies of each block, and a
    Free ends the oldest copy. Blocks that `keys` gives the same key count as copies of each other, which lets a batch
    free the gradients of whichever batch came before it. A Free with no live copy is skipped. A block without a key is
    not allocated again while it is alive: it is one that a run makes only once, such as the optimizer's state.
    """

    def __init__(self, keys: dict[Block, BlockKey], shrinking: Shrinking) -> None:
        self.order = AllocationOrder(Trace())
        self._keys = keys
        self._shrinking = shrinking
        # The indices in `order.blocks` of the live copies, oldest first, by the block's key or else by the block.
        self._live_copies: defaultdict[Block | BlockKey, deque[int]] = defaultdict(deque)

    def play(self, events: list[Event], share: float = 1.0, *, updates: bool = True) -> None:
        """Append a part, for a batch of this share of the planned size.

        Unless the batch `updates` the weights, the allocations of the optimizer's phase are left out.
        """
        # The loop runs for every change of every draw, so what it uses is looked up once.
        blocks = self.order.blocks
        changes = self.order.changes
        keys = self._keys
        live_copies = self._live_copies
        allocates = True
        # The copy that each Retire ended, if any. By the time of the Free, the key may belong to the block's successor.
        retired_copies: dict[Block, int | None] = {}

        for event in events:
            if type(event) is Alloc or type(event) is NeedsWorkspace:
                if not allocates:
                    continue
                block = event.block
                copies = live_copies[keys.get(block, block)]
                if copies and block not in keys:
                    continue
                if block.unit_bytes:
                    block = _as_whole_segments(block)
                elif share != 1:
                    block = self._shrinking.shrink(block, share)
                copies.append(len(blocks))
                changes.append(len(blocks))
                blocks.append(block)
            elif type(event) is Free:
                block = event.block
                if block in retired_copies:
                    index = retired_copies.pop(block)
                    if index is not None:
                        changes.append(~index)
                elif copies := live_copies[keys.get(block, block)]:
                    changes.append(~copies.popleft())
            elif type(event) is Retire:
                block = event.block
                copies = live_copies[keys.get(block, block)]
                index = copies.popleft() if copies else None
                retired_copies[block] = index
                if event.reclaimable and index is not None:
                    self.order.retirements.append((len(changes), index))
            elif type(event) is Phase:
                allocates = updates or event.name != "optimizer"
            elif type(event) is EmptyCache:
                changes.append(None)

    def postpone_frees(self) -> list[int]:
        """Remove and return the frees of retired blocks among the frees that the order ends with.

        The caller appends them again at the point where a device that lags has caught up.
        """
        order = self.order
        retired_indices = {index for _, index in order.retirements}
        postponed = []
        remaining = []
        while order.changes:
            change = order.changes[-1]
            if change is None or change >= 0:
                break
            order.changes.pop()
            if ~change in retired_indices:
                postponed.append(change)
            else:
                remaining.append(change)
        order.changes += remaining
        end = len(order.changes)
        order.retirements = [(min(position, end), index) for position, index in order.retirements]
        return postponed


def _as_whole_segments(block: Block) -> Block:
    """Enlarge a block that stands for many equal ones to the size of the segments that those would fill."""
    one_segment_bytes = segment_bytes(block.unit_bytes)
    unit_count = block.size_bytes // block.unit_bytes
    units_per_segment = one_segment_bytes // block.unit_bytes
    segment_count = math.ceil(unit_count / units_per_segment)
    return replace(block, size_bytes=segment_count * one_segment_bytes)
