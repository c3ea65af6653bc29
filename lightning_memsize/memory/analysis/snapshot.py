"""Memory in the format of `torch.cuda.memory._snapshot()`, which the viewer at pytorch.org/memory_viz opens."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_memsize.memory.allocator.allocation_order import AllocationOrder
from lightning_memsize.memory.allocator.caching import CachingAllocator, Chunk
from lightning_memsize.memory.allocator.settings import AllocatorSettings
from lightning_memsize.records.trace import Block, Trace

Snapshot = dict[str, Any]
"""Plain data with the keys "segments" and "device_traces", as torch documents them."""

# The viewer tells addresses apart by their text, and JavaScript's numbers are exact up to 2**53.
_FIRST_ADDRESS = 0x7F00_0000_0000


def frame(name: str, source: str = "") -> dict[str, Any]:
    """Return one line of the stack that the viewer shows for a tensor. `source` is a ``file:line``, or empty."""
    filename, _, line = source.rpartition(":")
    return {"filename": filename, "line": int(line or 0), "name": name}


def event(action: str, address: int, size_bytes: int, stream: int, frames: Sequence[Any] = ()) -> dict[str, Any]:
    """Return one entry of a device's trace."""
    return {"action": action, "addr": address, "size": size_bytes, "stream": stream, "frames": list(frames)}


def predicted_snapshot(trace: Trace) -> Snapshot:
    """Return the history of a trace's allocations, with the segments that the default allocator would put them in."""
    return _History().of(AllocationOrder(trace))


class _History:
    """Replays an order through the model of the allocator, and writes down what torch's recorder would."""

    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = []
        self._segments: list[dict[str, Any]] = []
        self._next_address = _FIRST_ADDRESS
        self._stream = 0
        """The stream of the block that is being allocated."""
        self._allocator = CachingAllocator(AllocatorSettings(), self._place_segment)

    def of(self, order: AllocationOrder) -> Snapshot:
        phase_starts = {span.start: span.phase for span in order.phase_spans()}
        phase = "set-up"
        live: dict[int, tuple[Chunk, dict[str, Any]]] = {}
        for position, change in enumerate(order.changes):
            phase = phase_starts.get(position, phase)
            if change is None:
                continue  # The cache is never emptied here, so that every segment is in the last state too.
            if change >= 0:
                live[change] = self._allocate(order.blocks[change], phase)
            else:
                self._free(*live.pop(~change))
        self._fill_segments(list(live.values()))
        return {"segments": self._segments, "device_traces": [self._events]}

    def _place_segment(self, size_bytes: int) -> int:
        address = self._next_address
        self._next_address += size_bytes
        self._events.append(event("segment_alloc", address, size_bytes, self._stream))
        self._segments.append({"device": 0, "address": address, "total_size": size_bytes, "stream": self._stream})
        return address

    def _allocate(self, block: Block, phase: str) -> tuple[Chunk, dict[str, Any]]:
        self._stream = block.stream
        segments_before = len(self._segments)
        chunk = self._allocator.allocate(block.size_bytes, block.stream)
        assert chunk is not None, "nothing is refused without a limit"
        if len(self._segments) > segments_before:
            self._segments[-1]["segment_type"] = "small" if chunk.pool.small else "large"
        allocation = event("alloc", chunk.address, block.size_bytes, block.stream, _frames_of(block, phase))
        self._events.append(allocation)
        return chunk, allocation

    def _free(self, chunk: Chunk, allocation: dict[str, Any]) -> None:
        self._allocator.free(chunk)
        for action in ("free_requested", "free_completed"):
            self._events.append({**allocation, "action": action})

    def _fill_segments(self, live: list[tuple[Chunk, dict[str, Any]]]) -> None:
        """Give each segment its blocks as they are at the end: the live ones, and the gaps between them."""
        highest_first = sorted(live, key=lambda pair: pair[0].address, reverse=True)
        for segment in self._segments:
            address = segment["address"]
            end = address + segment["total_size"]
            blocks = []
            while highest_first and highest_first[-1][0].address < end:
                chunk, allocation = highest_first.pop()
                blocks.append(_block(address, chunk.address - address))
                blocks.append(_block(chunk.address, chunk.size_bytes, allocation))
                address = chunk.address + chunk.size_bytes
            blocks.append(_block(address, end - address))
            segment["blocks"] = [block for block in blocks if block["size"]]
            used_bytes = sum(block["size"] for block in blocks if block["state"] != "inactive")
            segment.update(allocated_size=used_bytes, active_size=used_bytes, segment_pool_id=(0, 0), frames=[])


def _block(address: int, size_bytes: int, allocation: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return a block of a segment, which is free unless it has an allocation."""
    block = {"address": address, "size": size_bytes, "requested_size": size_bytes, "state": "inactive", "frames": []}
    if allocation is not None:
        block.update(requested_size=allocation["size"], state="active_allocated", frames=allocation["frames"])
    return block


def _frames_of(block: Block, phase: str) -> list[dict[str, Any]]:
    """Return what is known of a block as a stack, innermost first: the op and its line, the module, and the phase."""
    description = block.name
    if block.shape:
        description += f" {list(block.shape)} {block.dtype}"
    frames = [frame(description, block.source)]
    if block.module:
        frames.append(frame(f"in {block.module}"))
    frames.append(frame(f"{block.category.replace('_', ' ')}, from {phase}"))
    return frames


def as_file(snapshot: Snapshot) -> bytes:
    """Return a snapshot's pickle, in the protocol that the viewer's own unpickler knows."""
    return pickle.dumps(snapshot, protocol=4)


def save_snapshot(snapshot: Snapshot, path: Path) -> None:
    """Write a snapshot to a file, and make its folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(as_file(snapshot))
