"""The private functions through which all of torch's Python code reads and resets the CUDA allocator's peaks.

The public functions are often imported by name, so replacing those would miss callers. Each of them looks up one of
these names in `torch._C` at every call (torch/cuda/memory.py and torch/accelerator/memory.py).
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch

Stats = dict[str, Any]
"""The nested statistics of one device, as `torch.cuda.memory_stats_as_nested_dict` returns them."""

Read = Callable[[int], Stats]
"""A function that returns the statistics of the device with this index."""

Reset = Callable[[int], None]
"""A function that resets the peaks of the device with this index."""


def can_intercept() -> bool:
    """Return whether torch has the functions that read and reset the peaks. A build without CUDA does not."""
    return hasattr(torch._C, "_cuda_memoryStats") and hasattr(torch._C, "_cuda_resetPeakMemoryStats")


def allocator_functions() -> tuple[Read, Reset]:
    """Return the functions that read a device's statistics and reset its peaks. Both take the device's index."""
    return torch._C._cuda_memoryStats, torch._C._cuda_resetPeakMemoryStats


def intercept(on_read: Callable[[Read, int], Stats], on_reset: Callable[[Reset, int], None]) -> None:
    """Send all later reads and resets for CUDA to `on_read(original, index)` and `on_reset(original, index)`.

    The patches are never undone.
    """
    _replace("_cuda_memoryStats", on_read)
    _replace("_cuda_resetPeakMemoryStats", on_reset)
    # Older releases have no memory statistics in torch.accelerator.
    if not hasattr(torch._C, "_accelerator_getDeviceStats"):
        return
    # A plug-in's device can take CUDA's place in torch.accelerator.
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type == "cuda":
        _replace("_accelerator_getDeviceStats", on_read)
        _replace("_accelerator_resetPeakStats", on_reset)


def _replace(name: str, replacement: Callable[[Any, int], Any]) -> None:
    """Send calls of a function in `torch._C` to `replacement(original, index)`."""
    original = getattr(torch._C, name)

    # Dynamo skips torch's own frames, but would compile this one when a compiled step reads a counter.
    @torch.compiler.disable
    def call(index: int, /) -> Any:
        return replacement(original, index)

    functools.update_wrapper(call, original)
    Patch(Effect.CARRIED_PEAKS, torch._C, name, call)
