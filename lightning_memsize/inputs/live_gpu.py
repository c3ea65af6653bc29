"""This module asks a GPU of this machine what it has free, and torch's allocator which settings it obeys."""

import os
import sys
from contextlib import suppress
from typing import Any

import torch

from lightning_memsize._compat.torch_cuda import allocator_snapshot
from lightning_memsize.inputs.host_memory import host_memory
from lightning_memsize.memory.allocator.settings import config_from, parse_settings


def is_integrated(device: Any) -> bool:
    """Return whether a GPU has no memory of its own and uses the host's, as that of a Jetson or a DGX Spark does."""
    return bool(getattr(torch.cuda.get_device_properties(device), "is_integrated", False))


def free_and_total_bytes(device: Any) -> tuple[int, int]:
    """Return what can still be allocated on a GPU, and all of its memory. Asking does not wait for the device."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    if is_integrated(device):
        # The driver counts the page cache as used, although the kernel drops that to make room.
        free_bytes = min(host_memory().available_bytes, total_bytes)
    elif sys.platform == "win32":
        # Under WDDM, CUDA leaves out what other programs hold. NVML knows, if its Python package is installed.
        with suppress(Exception):
            free_bytes = min(free_bytes, total_bytes - torch.cuda.device_memory_used(device))
    return free_bytes, total_bytes


def allocator_config(torch_version: tuple[int, int]) -> tuple[str, list[str]]:
    """Return the settings that the allocator obeys in this process, and the notes on them."""
    asked_for, notes = config_from(os.environ, torch_version, rocm=bool(torch.version.hip))
    wants_expandable = parse_settings(asked_for).expandable_segments
    config = asked_for
    if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native":
        config = _config_in_force()

    if sys.platform == "win32" and wants_expandable:
        # c10/cuda/CUDAAllocatorConfig.h turns it off where the driver API is not built in.
        config = _with_option(config, "expandable_segments:False")
        notes.append("torch ignores expandable_segments on Windows, and so does this estimate.")
    elif asked_for and parse_settings(asked_for) != parse_settings(config):
        notes.append(
            f"The allocator does not follow {asked_for!r}, and nor does this estimate. torch reads that variable only "
            "once, so restart the process or the notebook's kernel."
        )
    return config, notes


def _config_in_force() -> str:
    """Return the settings that torch has read at its start, or has been given since."""
    settings = allocator_snapshot()["allocator_settings"]
    config = str(settings["PYTORCH_CUDA_ALLOC_CONF"])
    # The text is only the latest that was set, and this option outlasts one that does not name it.
    is_expandable = bool(settings["expandable_segments"])
    if parse_settings(config).expandable_segments != is_expandable:
        return _with_option(config, f"expandable_segments:{is_expandable}")
    return config


def _with_option(config: str, option: str) -> str:
    return ",".join(filter(None, [config.rstrip(", "), option]))
