"""Cutting a trace into parts that can each be played on their own, any number of times."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_memsize.memory.trace_reading import lasting_blocks, net_effect, spans_of
from lightning_memsize.records.trace import Alloc, Block, EmptyCache, Event, Free, NeedsWorkspace, Phase, Retire, Step

BlockKey = tuple[str, str, str, int, int]
"""The category, name, module, size and stream of a block, which its counterparts in other batches share."""


class BatchEvents(NamedTuple):
    """The events of one rehearsed batch."""

    step: Step
    events: list[Event]


@dataclass
class SectionEvents:
    """The events of one section of a trace."""

    opening: list[Event] = field(default_factory=list)
    """The events that come before the section's first batch."""
    batches: list[BatchEvents] = field(default_factory=list)

    def parts(self) -> list[list[Event]]:
        """Return the opening, and then the events of each batch."""
        return [self.opening, *(batch.events for batch in self.batches)]


def sections_of(events: list[Event]) -> defaultdict[str, SectionEvents]:
    """Return the phases and the events that matter to the allocator, by section. A missing section reads as empty."""
    sections: defaultdict[str, SectionEvents] = defaultdict(SectionEvents)
    freed: set[Block] = set()
    retired_in: dict[Block, list[Event]] = {}
    for span in spans_of(events):
        part: list[Event] = []
        if span.step is None:
            sections[span.section] = SectionEvents(opening=part)
        else:
            sections[span.section].batches.append(BatchEvents(span.step, part))

        for event in events[span.start : span.end]:
            if isinstance(event, (Alloc, Free, NeedsWorkspace, Retire)):
                block = event.block
                if not block.size_bytes or block in freed:
                    continue
                # Other streams finish with a batch's blocks before the next batch, whichever that is. So a block's Free
                # goes to the part that retired the block.
                retired_in.get(block, part).append(event)
                if type(event) is Free:
                    freed.add(block)
                elif type(event) is Retire:
                    retired_in[block] = part
            elif isinstance(event, (Phase, EmptyCache)):
                part.append(event)
    return sections


def keys_of_replaced_blocks(
    all_parts: Iterable[list[Event]], repeated_parts: Iterable[list[Event]]
) -> dict[Block, BlockKey]:
    """Return a key for each block that one part leaves behind, and whose like a repeated part frees.

    Gradients are such blocks. The trace shows a batch freeing those of the batch that was rehearsed before it. When the
    batch is played after any other, it has to free that one's gradients instead, and finds them by their keys.
    """
    keys = {}
    for part in repeated_parts:
        for event in net_effect(part):
            if type(event) is Free:
                keys[event.block] = _key_of(event.block)
    freed_keys = set(keys.values())
    for part in all_parts:
        for block in lasting_blocks(part):
            key = _key_of(block)
            if key in freed_keys:
                keys[block] = key
    return keys


def _key_of(block: Block) -> BlockKey:
    return block.category, block.name, block.module, block.size_bytes, block.stream
