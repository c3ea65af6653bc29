"""What micro-batches ask of the device that they run on. Only CUDA answers."""

import gc
import time
from typing import NamedTuple

import torch

from lightning_memsize._compat.gpu_state import gpu_state, requested_bytes

# NCCL's watchdog looks for finished collectives every 0.1 seconds, and only then lets go of their tensors.
_WATCHDOG_SECONDS = 0.25


class Room(NamedTuple):
    size_bytes: int
    """What torch's allocator has of the card and could still get."""
    pinned_bytes: int = 0
    """The gaps beside live tensors. Emptying the cache does not free them, and a large tensor cannot use them."""


def room_on(device: torch.device) -> Room | None:
    """Asking does not wait for the device."""
    if device.type != "cuda":
        return None
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    allowed_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(device))
    size_bytes = min(free_bytes + stats["reserved_bytes"]["all"]["current"], allowed_bytes)
    return Room(size_bytes, stats["inactive_split_bytes"]["all"]["current"])


def needed_bytes(error: BaseException, device: torch.device) -> int | None:
    """Return what the allocator would have held if the request that failed had gone through."""
    text = " ".join(str(error).split())
    request_bytes = requested_bytes(text)
    state = gpu_state(text, device, ranks=1) if request_bytes and device.type == "cuda" else None
    return state.allocated_bytes + request_bytes if state else None


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def settle(device: torch.device) -> None:
    """Wait until the card has done its work, and what was held for that is free."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        time.sleep(_WATCHDOG_SECONDS)


def empty_cache(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device.type).empty_cache()


def free_memory(device: torch.device) -> None:
    """After a failure, let go of what reference cycles hold, and of the cache, which CUDA's libraries cannot use."""
    gc.collect()
    empty_cache(device)
