"""The bytes inside tensors and arrays: which are sent, and the memory that the receiver puts them in.

They travel beside the pickle, and are chosen once the whole graph is known. Only then is it clear which storages
belong to weights, and the smallest can go first, so that a dataset does not crowd out a batch.
"""

import ctypes
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_memsize._compat.zeros import map_zeros
from lightning_memsize.units import MIB

LARGEST_KEPT_BYTES = 64 * MIB
_ALIGNMENT_BYTES = 64  # c10/core/alignment.h
_ORIGIN = "_memsize_origin"


class Span(NamedTuple):
    """The bytes that one tensor or array uses, within the storage or the array that owns them."""

    owner: Any
    start: int
    stop: int
    needs_values: bool
    """Whether zeros would mislead, as they would for lengths, masks and tokens."""


@dataclass
class Memory:
    """What the receiver is told of one storage, or one array that owns its data."""

    size_bytes: int
    origin: tuple[str, int] | None
    positions: dict[tuple[int, int], int] = field(default_factory=dict)
    """For the start and stop of each range that was sent, where its bytes are in the stream."""

    def is_whole(self) -> bool:
        """Tell whether every byte was sent."""
        return self.size_bytes == 0 or (0, self.size_bytes) in self.positions


class Manifest(NamedTuple):
    """Each memory, and for each span the index of its memory, or None if it lacks values that it needs."""

    memories: list[Memory]
    indices: list[int | None]


def bounds_of(array: np.ndarray) -> tuple[int, int]:
    """Return the address of an array's first byte, and the address after its last one."""
    first = array.ctypes.data
    if array.size == 0:
        return first, first
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low = first + sum(min(reach, 0) for reach in reaches)
    high = first + sum(max(reach, 0) for reach in reaches)
    return low, high + array.itemsize


def write_contents(stream: io.BytesIO, spans: Sequence[Span], weights: set[int], room_bytes: int) -> Manifest:
    """Append as many of the spans' values as there is room for. `weights` has the ids of storages to leave out."""
    owners = {id(span.owner): span.owner for span in spans}
    index_of = {key: index for index, key in enumerate(owners)}
    memories = [Memory(_size_of(owner), _origin_of(owner)) for owner in owners.values()]
    indices: list[int | None] = [index_of[id(span.owner)] for span in spans]
    ranges = [_range_to_send(span) for span in spans]
    end = stream.tell() + room_bytes
    for number in sorted(range(len(spans)), key=lambda number: ranges[number][1] - ranges[number][0]):
        span = spans[number]
        start, stop = ranges[number]
        memory = memories[index_of[id(span.owner)]]
        # FSDP frees the storages of tensors that it will fill again.
        memory.size_bytes = max(memory.size_bytes, span.stop)
        if id(span.owner) in weights or start >= stop or (start, stop) in memory.positions:
            continue
        if stop - start > LARGEST_KEPT_BYTES and not span.needs_values:
            continue
        position = stream.tell()
        if position + stop - start <= end and _write_range(stream, span.owner, start, stop):
            memory.positions[start, stop] = position
        elif span.needs_values:
            indices[number] = None
    return Manifest(memories, indices)


def _size_of(owner: Any) -> int:
    if isinstance(owner, np.ndarray):
        low, high = bounds_of(owner)
        return high - low
    return owner.nbytes()


def _origin_of(owner: Any) -> tuple[str, int] | None:
    if isinstance(owner, np.ndarray) or owner.device.type == "cpu":
        return None
    return owner.device.type, owner.data_ptr()


def _range_to_send(span: Span) -> tuple[int, int]:
    """Return all of a small owner, and of a large one only the part in use, such as a batch cut from a dataset."""
    size_bytes = _size_of(span.owner)
    if size_bytes <= LARGEST_KEPT_BYTES:
        return 0, size_bytes
    return span.start, min(span.stop, size_bytes)


def _write_range(stream: io.BytesIO, owner: Any, start: int, stop: int) -> bool:
    """Append a range of bytes, and tell whether it could be read."""
    if isinstance(owner, np.ndarray):
        address = bounds_of(owner)[0] + start
        stream.write((ctypes.c_char * (stop - start)).from_address(address))
        return True
    # A copy of contiguous bytes needs no temporary on a GPU. `numpy()` would mark the storage as not resizable.
    try:
        source = torch.empty(0, dtype=torch.uint8, device=owner.device).set_(owner)
        for piece in source[start:stop].split(LARGEST_KEPT_BYTES):
            buffer = bytearray(len(piece))
            torch.frombuffer(buffer, dtype=torch.uint8).copy_(piece)
            stream.write(buffer)
    except RuntimeError:
        return False
    return True


def read_contents(data: bytes, manifest: Manifest) -> list[torch.UntypedStorage | None]:
    """Return a CPU storage for each span. Bytes that were not sent are zeros, and take no memory until written to."""
    partial = [memory for memory in manifest.memories if not memory.is_whole()]
    zeros = map_zeros(sum(_aligned(memory.size_bytes) for memory in partial), writable=True) if partial else None
    source = np.frombuffer(data, np.uint8).ctypes.data
    offset = 0
    storages = []
    for memory in manifest.memories:
        if memory.is_whole():
            storage = torch.UntypedStorage(memory.size_bytes)
        else:
            window = torch.frombuffer(zeros, dtype=torch.uint8, count=memory.size_bytes, offset=offset)
            storage = window.untyped_storage()
            offset += _aligned(memory.size_bytes)
        for (start, stop), position in memory.positions.items():
            ctypes.memmove(storage.data_ptr() + start, source + position, stop - start)
        if memory.origin is not None:
            setattr(storage, _ORIGIN, memory.origin)
        storages.append(storage)
    return [None if index is None else storages[index] for index in manifest.indices]


def _aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _ALIGNMENT_BYTES


def origin_of_storage(storage: torch.UntypedStorage) -> tuple[str, int] | None:
    """Return the device type and the address that a received storage had in the sender, if not on the CPU there."""
    return getattr(storage, _ORIGIN, None)
