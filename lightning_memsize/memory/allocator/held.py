"""The memory that the process already holds on a live GPU, and that the trace does not count."""

from collections.abc import Collection

from lightning_memsize.memory.allocator.caching import SMALL_REQUEST_BYTES
from lightning_memsize.records.target import UNLISTED_ADDRESS, Segment, SegmentBlock
from lightning_memsize.records.trace import Alloc, Block, Event, Free, Trace

HELD_BLOCK_NAME = "already on the GPU"
"""The name under which that memory appears among the largest tensors."""


def held_blocks(segments: Collection[Segment], trace: Trace) -> set[SegmentBlock]:
    """Return the blocks in use in the live allocator's segments, without those that the trace allocates as well.

    The trace allocates the module's own tensors. It also allocates the libraries' workspaces, which an earlier run may
    have left for this one. A block is taken for such a workspace if it has that size and the step does not use it.
    """
    if not segments:
        return set()
    unmatched_workspace_sizes = _workspace_sizes(trace)
    held = set()
    for segment in segments:
        for block in segment.blocks:
            is_free = block.requested_bytes == 0
            if is_free or block.address in trace.counted_addresses:
                continue
            if block.address == UNLISTED_ADDRESS:
                held.add(block._replace(size_bytes=max(block.size_bytes - trace.counted_bytes, 0)))
                continue
            has_workspace_size = block.requested_bytes in unmatched_workspace_sizes
            if has_workspace_size and block.address not in trace.used_addresses:
                unmatched_workspace_sizes.remove(block.requested_bytes)
            else:
                held.add(block)
    return held


def _workspace_sizes(trace: Trace) -> list[int]:
    """Return the size of each workspace that the trace cannot do without."""
    blocks = (event.block for event in trace.events if type(event) is Alloc)
    return [block.size_bytes for block in blocks if block.category == "workspace" and not block.fallback_bytes]


def events_that_rebuild(segments: Collection[Segment], held: Collection[SegmentBlock]) -> list[Event]:
    """Return events that leave an empty allocator with the `held` blocks in use, and the same free space between them.

    Only a fixed segment is laid out as it is on the GPU. Of any other, just the held blocks are allocated.
    """
    unlisted = [block for block in held if block.address == UNLISTED_ADDRESS]
    if unlisted:
        return [
            Alloc(Block(block.size_bytes, "buffers", name=HELD_BLOCK_NAME)) for block in unlisted if block.size_bytes
        ]
    events: list[Event] = []
    spacers = []
    for segment in segments:
        if not any(segment_block in held for segment_block in segment.blocks):
            continue
        if segment.is_fixed:
            # Allocating and freeing the segment's whole size caches it, so that its blocks are cut from it.
            size_bytes = sum(segment_block.size_bytes for segment_block in segment.blocks)
            whole_segment = Block(size_bytes, "buffers", stream=segment.stream)
            events += [Alloc(whole_segment), Free(whole_segment)]
        for segment_block in segment.blocks:
            block = Block(segment_block.size_bytes, "buffers", name=HELD_BLOCK_NAME, stream=segment.stream)
            if segment_block in held:
                events.append(Alloc(block))
            elif segment.is_fixed and segment_block.size_bytes > SMALL_REQUEST_BYTES:
                # A spacer keeps the next held block in its place. A smaller one would go to the small pool.
                events.append(Alloc(block))
                spacers.append(block)
    events.extend(map(Free, spacers))
    return events
