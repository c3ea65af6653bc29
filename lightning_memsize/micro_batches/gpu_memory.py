"""Measuring and freeing the memory of the device that micro-batches run on.

Only CUDA gives figures and is waited for. The cache is emptied on other accelerators too.
"""

import gc
import time
from typing import NamedTuple

import torch

from lightning_memsize._compat.gpu_state import gpu_state, requested_bytes
from lightning_memsize.inputs.live_gpu import free_and_total_bytes

# NCCL's watchdog looks for finished collectives every 0.1 seconds, and only then lets go of their tensors.
_WATCHDOG_SECONDS = 0.25


class AvailableMemory(NamedTuple):
    """The part of a GPU's memory that torch's allocator can use at one moment."""

    size_bytes: int
    """The memory that the allocator has reserved, and that which it could still get."""
    fragmented_bytes: int = 0
    """The free blocks beside live tensors. Emptying the cache does not release them, and no large tensor fits there."""


def available_memory(device: torch.device) -> AvailableMemory | None:
    """Return what torch can use of a CUDA device, and None for any other. Asking does not wait for the device."""
    if device.type != "cuda":
        return None
    free_bytes, total_bytes = free_and_total_bytes(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved_bytes = stats["reserved_bytes"]["all"]["current"]
    fragmented_bytes = stats["inactive_split_bytes"]["all"]["current"]
    allowed_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(device))
    return AvailableMemory(min(free_bytes + reserved_bytes, allowed_bytes), fragmented_bytes)


def needed_bytes(error: BaseException, device: torch.device) -> int | None:
    """Return what the allocator would have held if the request that failed had gone through, or None if unknown."""
    message = " ".join(str(error).split())
    request_bytes = requested_bytes(message)
    if not request_bytes or device.type != "cuda":
        return None
    state = gpu_state(message, device, ranks=1)
    if state is None:
        return None
    return state.allocated_bytes + request_bytes


def wait_for_current_stream(device: torch.device) -> None:
    """Wait until the GPU has done the work that is queued on the current stream."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def wait_until_idle(device: torch.device) -> None:
    """Wait until the GPU has done the work of all streams, and the tensors that were held for that work are free."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        time.sleep(_WATCHDOG_SECONDS)


def empty_cache(device: torch.device) -> None:
    """Give the allocator's unused memory back to the driver."""
    if device.type != "cpu":
        torch.get_device_module(device.type).empty_cache()


def free_memory(device: torch.device) -> None:
    """After a failure, let go of what reference cycles hold, and of the cache, which CUDA's libraries cannot use."""
    gc.collect()
    empty_cache(device)
