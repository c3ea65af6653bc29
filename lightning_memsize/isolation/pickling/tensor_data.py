"""This module chooses which bytes of tensors and arrays are sent, and makes the storages that receive them.

The bytes travel beside the pickle, and are chosen once the whole graph is known. Only then is it clear which storages
belong to weights, and the smallest can go first, so that a dataset does not crowd out a batch.

An *owner* is a storage, or a NumPy array that is no view of another. Each owner becomes one CPU storage of its full
size in the receiver, which holds zeros wherever no bytes were sent.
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

# A larger owner is sent only in the parts that are used, and a larger part only if its values are needed.
_LARGE_BYTES = 64 * MIB
# A storage is copied to the stream in chunks of this size.
_CHUNK_BYTES = 64 * MIB
_ALIGNMENT_BYTES = 64  # c10/core/alignment.h
# The attribute in which a received storage keeps its `location_in_sender`.
_LOCATION_ATTRIBUTE = "_memsize_origin"


class StorageLocation(NamedTuple):
    """Where a storage is in the user's process."""

    device_type: str
    address: int
    """The address on the device, which is meaningful only on a CUDA device."""


class UsedBytes(NamedTuple):
    """The range of bytes that one tensor or array uses within its owner."""

    owner: Any
    start: int
    stop: int
    needs_values: bool
    """Whether zeros would mislead, as they would for lengths, masks and tokens."""


@dataclass
class SentOwner:
    """What the receiver is told of one owner."""

    size_bytes: int
    location: StorageLocation | None
    """Where the owner is in the sender, or None if it is in the host's memory."""
    stream_positions: dict[tuple[int, int], int] = field(default_factory=dict)
    """The position in the stream of each range that was sent, by the range's start and stop within the owner."""

    def is_complete(self) -> bool:
        """Tell whether every byte was sent."""
        return self.size_bytes == 0 or (0, self.size_bytes) in self.stream_positions


class Manifest(NamedTuple):
    """The description of all the bytes that `write_tensor_data` has written."""

    owners: list[SentOwner]
    owner_indices: list[int | None]
    """The index in `owners` for each `UsedBytes`, or None for one whose values were needed and could not be sent."""


def spanned_items(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the number of items from a tensor's first to its last in memory, with any that its strides skip."""
    if 0 in shape:
        return 0
    last_index = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return last_index + 1


def address_range_of(array: np.ndarray) -> tuple[int, int]:
    """Return the lowest address of an array's bytes, and the address after the highest. Strides may be negative."""
    first_item_address = array.ctypes.data
    if array.size == 0:
        return first_item_address, first_item_address
    lowest = first_item_address
    highest = first_item_address
    for size, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            lowest += (size - 1) * stride
        else:
            highest += (size - 1) * stride
    return lowest, highest + array.itemsize


# Sending.


def write_tensor_data(
    stream: io.BytesIO, usages: Sequence[UsedBytes], weight_storage_ids: set[int], room_bytes: int
) -> Manifest:
    """Append the values of as many tensors and arrays as there is room for, the smallest first, but of no weights."""
    sent_owners: list[SentOwner] = []
    index_by_owner_id: dict[int, int] = {}
    for usage in usages:
        if id(usage.owner) not in index_by_owner_id:
            index_by_owner_id[id(usage.owner)] = len(sent_owners)
            sent_owners.append(SentOwner(_size_bytes_of(usage.owner), _device_location_of(usage.owner)))
    owner_indices: list[int | None] = [index_by_owner_id[id(usage.owner)] for usage in usages]

    ranges = [_range_to_send(usage) for usage in usages]
    range_sizes = [stop - start for start, stop in ranges]
    stream_limit = stream.tell() + room_bytes
    for usage_index in sorted(range(len(usages)), key=range_sizes.__getitem__):
        usage = usages[usage_index]
        start, stop = ranges[usage_index]
        size_bytes = stop - start
        sent_owner = sent_owners[index_by_owner_id[id(usage.owner)]]
        # A tensor may reach beyond its storage: FSDP frees the storages of tensors that it will fill again.
        sent_owner.size_bytes = max(sent_owner.size_bytes, usage.stop)

        is_weight = id(usage.owner) in weight_storage_ids
        is_sent_already = (start, stop) in sent_owner.stream_positions
        if is_weight or is_sent_already or size_bytes <= 0:
            continue
        if size_bytes > _LARGE_BYTES and not usage.needs_values:
            continue
        position = stream.tell()
        has_room = position + size_bytes <= stream_limit
        if has_room and _write_range(stream, usage.owner, start, stop):
            sent_owner.stream_positions[start, stop] = position
        elif usage.needs_values:
            owner_indices[usage_index] = None
    return Manifest(sent_owners, owner_indices)


def _size_bytes_of(owner: Any) -> int:
    if isinstance(owner, np.ndarray):
        start_address, stop_address = address_range_of(owner)
        return stop_address - start_address
    return owner.nbytes()


def _device_location_of(owner: Any) -> StorageLocation | None:
    if isinstance(owner, np.ndarray) or owner.device.type == "cpu":
        return None
    return StorageLocation(owner.device.type, owner.data_ptr())


def _range_to_send(usage: UsedBytes) -> tuple[int, int]:
    """Return all of a small owner, and of a large one only the part in use, such as a batch cut from a dataset."""
    owner_bytes = _size_bytes_of(usage.owner)
    if owner_bytes <= _LARGE_BYTES:
        return 0, owner_bytes
    return usage.start, min(usage.stop, owner_bytes)


def _write_range(stream: io.BytesIO, owner: Any, start: int, stop: int) -> bool:
    """Append a range of an owner's bytes, and tell whether the range could be read."""
    if isinstance(owner, np.ndarray):
        owner_address, _ = address_range_of(owner)
        byte_array_type = ctypes.c_char * (stop - start)
        stream.write(byte_array_type.from_address(owner_address + start))
        return True
    # A copy of contiguous bytes needs no temporary on a GPU. `numpy()` would mark the storage as not resizable.
    try:
        all_bytes = torch.empty(0, dtype=torch.uint8, device=owner.device).set_(owner)
        for chunk in all_bytes[start:stop].split(_CHUNK_BYTES):
            buffer = bytearray(len(chunk))
            torch.frombuffer(buffer, dtype=torch.uint8).copy_(chunk)
            stream.write(buffer)
    except RuntimeError:
        return False
    return True


# Receiving.


def read_tensor_data(data: bytes, manifest: Manifest) -> list[torch.UntypedStorage | None]:
    """Return a CPU storage for each `UsedBytes` that was written, or None for one that lacks values that it needs.

    Bytes that were not sent are zeros, and take no memory until they are written to.
    """
    storages = _new_storages(manifest.owners)
    data_address = np.frombuffer(data, np.uint8).ctypes.data
    for owner, storage in zip(manifest.owners, storages, strict=True):
        for (start, stop), position in owner.stream_positions.items():
            ctypes.memmove(storage.data_ptr() + start, data_address + position, stop - start)
        if owner.location is not None:
            setattr(storage, _LOCATION_ATTRIBUTE, owner.location)
    return [None if index is None else storages[index] for index in manifest.owner_indices]


def _new_storages(owners: list[SentOwner]) -> list[torch.UntypedStorage]:
    """Return a storage for each owner. Those that will not be filled completely lie in one mapping of zeros."""
    zeros_bytes = sum(_aligned(owner.size_bytes) for owner in owners if not owner.is_complete())
    zeros = map_zeros(zeros_bytes, writable=True) if zeros_bytes > 0 else None
    offset_in_zeros = 0
    storages = []
    for owner in owners:
        if owner.is_complete():
            storages.append(torch.UntypedStorage(owner.size_bytes))
        else:
            window = torch.frombuffer(zeros, dtype=torch.uint8, count=owner.size_bytes, offset=offset_in_zeros)
            storages.append(window.untyped_storage())
            offset_in_zeros += _aligned(owner.size_bytes)
    return storages


def _aligned(size_bytes: int) -> int:
    """Round a size up to a multiple of the alignment of torch's CPU allocator."""
    padding_bytes = -size_bytes % _ALIGNMENT_BYTES
    return size_bytes + padding_bytes


def location_in_sender(storage: torch.UntypedStorage) -> StorageLocation | None:
    """Return where a received storage was in the sender, or None if it was on the CPU there or was not received."""
    return getattr(storage, _LOCATION_ATTRIBUTE, None)
