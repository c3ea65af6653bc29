"""Who held how much of a GPU when an allocation on it failed."""

import re
from typing import NamedTuple

import torch

from lightning_memsize.units import GIB, KIB, MIB

SIZE = r"([\d.]+) (bytes|[KMG]i?B)"
_UNITS = {"b": 1, "K": KIB, "M": MIB, "G": GIB}
# A context stays below this, and so do NCCL's buffers. More outside the allocator points at someone else.
_OWN_OVERHEAD_BYTES = 3 * GIB // 2
_LEAST_CONTEXT_BYTES = 256 * MIB
# The message gives GiB to two decimals.
_ROUNDING_BYTES = 16 * MIB


class GpuState(NamedTuple):
    total_bytes: int
    free_bytes: int
    """Free on the card, whether or not the memory fraction lets this process have it."""
    allocated_bytes: int
    cached_bytes: int
    outside_bytes: int
    """This process's, outside torch's allocator."""
    others_bytes: int
    is_listed: bool
    """The driver told this process's share. Otherwise the last two are split by a rule of thumb."""
    allowed_bytes: int
    """The memory fraction's limit, or 0."""

    @property
    def reserved_bytes(self) -> int:
        return self.allocated_bytes + self.cached_bytes

    @property
    def others_at_most_bytes(self) -> int:
        if self.is_listed or not self.others_bytes:
            return self.others_bytes
        return self.others_bytes + self.outside_bytes - _LEAST_CONTEXT_BYTES


def gpu_state(text: str, device: torch.device, ranks: int) -> GpuState | None:
    """From the message (c10/cuda/CUDACachingAllocator.cpp), which is older than the unwinding, or else as it is now."""
    if total_bytes := size_in(rf"total capac[it]+y of {SIZE}", text):
        free_bytes = size_in(rf"of which {SIZE} is free", text)
        allocated_bytes = size_in(rf"{SIZE} is allocated by PyTorch", text)
        cached_bytes = size_in(rf"{SIZE} is reserved by PyTorch but unallocated", text)
    elif device.type == "cuda":
        try:
            free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        except RuntimeError:  # After some errors, CUDA answers nothing more.
            return None
        allocated_bytes = torch.cuda.memory_allocated(device)
        cached_bytes = torch.cuda.memory_reserved(device) - allocated_bytes
    else:
        return None
    used_bytes, reserved_bytes = total_bytes - free_bytes, allocated_bytes + cached_bytes
    listed_bytes = _own_bytes(text, reserved_bytes, used_bytes)
    own_bytes = listed_bytes or min(used_bytes, reserved_bytes + _OWN_OVERHEAD_BYTES * (2 if ranks > 1 else 1))
    return GpuState(
        total_bytes,
        free_bytes,
        allocated_bytes,
        cached_bytes,
        outside_bytes=max(0, own_bytes - reserved_bytes),
        others_bytes=max(0, used_bytes - own_bytes),
        is_listed=bool(listed_bytes),
        allowed_bytes=size_in(rf"{SIZE} allowed", text),
    )


def _own_bytes(text: str, reserved_bytes: int, used_bytes: int) -> int:
    """This process's entry in the driver's list, or 0. WSL lists 16 EiB for each process, and a GH200 can list 0."""
    own_bytes = size_in(rf"this process has {SIZE} memory in use", text)
    # In a container the list has the host's process ids, so torch does not recognise its own.
    entries = [own_bytes] if own_bytes else [_bytes(entry) for entry in re.finditer(rf"Process \d+ has {SIZE}", text)]
    possible = range(reserved_bytes - _ROUNDING_BYTES, used_bytes + _ROUNDING_BYTES)
    return min((entry for entry in entries if entry in possible), default=0)


def requested_bytes(text: str) -> int:
    """Return the size of the allocation that failed, or 0 if the message has none."""
    return size_in(rf"(?:[Tt]ried to allocate|Invalid buffer size:) {SIZE}", text)


def size_in(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    return _bytes(match) if match else 0


def _bytes(match: re.Match[str]) -> int:
    return round(float(match[1]) * _UNITS[match[2][0]])
