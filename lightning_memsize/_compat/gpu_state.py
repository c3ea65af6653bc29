"""Who held how much of a GPU when an allocation on it failed.

Most figures are read from the message of torch's out-of-memory error (c10/cuda/CUDACachingAllocator.cpp), such as:

    CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 22.03 GiB of which 1.50 GiB is free.
    Including non-PyTorch memory, this process has 20.53 GiB memory in use. Of the allocated memory 19.00 GiB is
    allocated by PyTorch, and 1.25 GiB is reserved by PyTorch but unallocated.
"""

import re
from typing import NamedTuple

import torch

from lightning_memsize.units import GIB, KIB, MIB

_SIZE = r"([\d.]+) (bytes|[KMG]i?B)"
_BYTES_BY_FIRST_LETTER = {"b": 1, "K": KIB, "M": MIB, "G": GIB}
# A CUDA context stays below this, and so do NCCL's buffers. More outside the allocator points at another process.
_MOST_OVERHEAD_BYTES = 3 * GIB // 2
_LEAST_CONTEXT_BYTES = 256 * MIB
# The message gives GiB to two decimals.
_ROUNDING_BYTES = 16 * MIB


class GpuState(NamedTuple):
    """How a GPU's memory was divided between torch's allocator, the rest of this process, and other processes."""

    total_bytes: int
    free_bytes: int
    """The memory that was free on the GPU, whether or not the memory fraction lets this process have it."""
    allocated_bytes: int
    """The memory of live tensors."""
    cached_bytes: int
    """The memory that torch's allocator had reserved, and that no tensor was using."""
    outside_bytes: int
    """The memory that this process held outside torch's allocator."""
    others_bytes: int
    """The memory that other processes held."""
    is_listed: bool
    """Whether the driver listed this process's share. If not, a rule of thumb splits outside from others' memory."""
    allowed_bytes: int
    """The limit that the memory fraction sets, or 0 if the message names none."""

    @property
    def reserved_bytes(self) -> int:
        """The memory that torch's allocator had taken from the driver."""
        return self.allocated_bytes + self.cached_bytes

    @property
    def others_at_most_bytes(self) -> int:
        """The most that other processes can have held, if the rule of thumb gave this process too much."""
        if self.is_listed or not self.others_bytes:
            return self.others_bytes
        return self.others_bytes + self.outside_bytes - _LEAST_CONTEXT_BYTES


class _Counters(NamedTuple):
    """The figures that both the error's message and the live allocator can give. See `GpuState` for their meaning."""

    total_bytes: int
    free_bytes: int
    allocated_bytes: int
    cached_bytes: int


def gpu_state(text: str, device: torch.device, ranks: int) -> GpuState | None:
    """Return the state of the GPU at the error whose message is `text`, or None if it cannot be learnt.

    The message is preferred, since it was written before the unwinding freed any tensors. If it has no figures, the
    GPU is asked as it is now. `ranks` is the number of ranks in the run.
    """
    counters = _counters_in_message(text)
    if counters is None:
        counters = _current_counters(device)
    if counters is None:
        return None

    used_bytes = counters.total_bytes - counters.free_bytes
    reserved_bytes = counters.allocated_bytes + counters.cached_bytes
    listed_bytes = _listed_process_bytes(text, reserved_bytes, used_bytes)
    guessed_bytes = _guessed_process_bytes(reserved_bytes, used_bytes, ranks)
    process_bytes = guessed_bytes if listed_bytes is None else listed_bytes
    return GpuState(
        total_bytes=counters.total_bytes,
        free_bytes=counters.free_bytes,
        allocated_bytes=counters.allocated_bytes,
        cached_bytes=counters.cached_bytes,
        outside_bytes=max(0, process_bytes - reserved_bytes),
        others_bytes=max(0, used_bytes - process_bytes),
        is_listed=listed_bytes is not None,
        allowed_bytes=_size_in(rf"{_SIZE} allowed", text),
    )


def requested_bytes(text: str) -> int:
    """Return the size of the allocation that failed, or 0 if the error's message does not give it."""
    return _size_in(rf"(?:[Tt]ried to allocate|Invalid buffer size:) {_SIZE}", text)


def _counters_in_message(text: str) -> _Counters | None:
    # The pattern also allows for the misspelling "capacty".
    total_bytes = _size_in(rf"total capac[it]+y of {_SIZE}", text)
    if not total_bytes:
        return None
    return _Counters(
        total_bytes=total_bytes,
        free_bytes=_size_in(rf"of which {_SIZE} is free", text),
        allocated_bytes=_size_in(rf"{_SIZE} is allocated by PyTorch", text),
        cached_bytes=_size_in(rf"{_SIZE} is reserved by PyTorch but unallocated", text),
    )


def _current_counters(device: torch.device) -> _Counters | None:
    if device.type != "cuda":
        return None
    try:
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    except RuntimeError:  # After some errors, CUDA answers nothing more.
        return None
    allocated_bytes = torch.cuda.memory_allocated(device)
    cached_bytes = torch.cuda.memory_reserved(device) - allocated_bytes
    return _Counters(total_bytes, free_bytes, allocated_bytes, cached_bytes)


def _listed_process_bytes(text: str, reserved_bytes: int, used_bytes: int) -> int | None:
    """Return this process's entry in the driver's list of processes, or None if the message has no credible one.

    An entry is credible if it lies between what the allocator has reserved and what is in use on the whole GPU. WSL
    lists 16 EiB for each process, and a GH200 can list 0.
    """
    if process_bytes := _size_in(rf"this process has {_SIZE} memory in use", text):
        entries = [process_bytes]
    else:
        # In a container the list has the host's process ids, so torch does not recognise its own.
        entries = [_bytes_of(match) for match in re.finditer(rf"Process \d+ has {_SIZE}", text)]
    credible_sizes = range(reserved_bytes - _ROUNDING_BYTES, used_bytes + _ROUNDING_BYTES)
    credible_entries = [entry for entry in entries if entry in credible_sizes]
    if not credible_entries or 0 in credible_entries:
        return None
    return min(credible_entries)


def _guessed_process_bytes(reserved_bytes: int, used_bytes: int, ranks: int) -> int:
    """Return the most that this process is likely to hold: its allocator's memory, a context, and NCCL's buffers."""
    overhead_bytes = _MOST_OVERHEAD_BYTES
    if ranks > 1:
        overhead_bytes += _MOST_OVERHEAD_BYTES
    return min(used_bytes, reserved_bytes + overhead_bytes)


def _size_in(pattern: str, text: str) -> int:
    """Return the bytes of the size in the first match of a pattern that contains `_SIZE`, or 0 if nothing matches."""
    match = re.search(pattern, text)
    return _bytes_of(match) if match else 0


def _bytes_of(match: re.Match[str]) -> int:
    number, unit = match.groups()
    return round(float(number) * _BYTES_BY_FIRST_LETTER[unit[0]])
