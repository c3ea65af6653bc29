"""What the process already holds on a live card, and the trace does not count."""

from collections.abc import Collection, Iterator

from lightning_memsize.memory.allocator.caching import SMALL_REQUEST_BYTES
from lightning_memsize.records.target import Segment, SegmentBlock
from lightning_memsize.records.trace import Alloc, Block, Event, Free, Trace

HELD = "already on the GPU"


def held_pieces(segments: Collection[Segment], trace: Trace) -> set[SegmentBlock]:
    """Without the module's own tensors, and the libraries' workspaces that an earlier run left for this one."""
    allocated = (event.block for event in trace.events if type(event) is Alloc) if segments else ()
    workspaces = [block.size_bytes for block in allocated if block.category == "workspace" and not block.optional]
    held = set()
    for piece in (piece for segment in segments for piece in segment.pieces if piece.requested_bytes):
        if piece.address in trace.counted_addresses:
            continue
        if piece.requested_bytes in workspaces and piece.address not in trace.used_addresses:
            workspaces.remove(piece.requested_bytes)
        else:
            held.add(piece)
    return held


def layout_of(segments: Collection[Segment], held: Collection[SegmentBlock]) -> Iterator[Event]:
    """Events that leave an empty allocator with these pieces in use, and the same gaps beside them."""
    gaps = []
    for segment in segments:
        if not any(piece in held for piece in segment.pieces):
            continue
        if segment.is_fixed:
            whole = Block(sum(piece.size_bytes for piece in segment.pieces), "buffers", stream=segment.stream)
            yield from (Alloc(whole), Free(whole))
        for piece in segment.pieces:
            block = Block(piece.size_bytes, "buffers", name=HELD, stream=segment.stream)
            if piece in held:
                yield Alloc(block)
            elif segment.is_fixed and piece.size_bytes > SMALL_REQUEST_BYTES:
                gaps.append(block)
                yield Alloc(block)
    yield from map(Free, gaps)
