"""Meters for CUDA and MPS. They read the allocator's host-side counters, so nothing waits for the device."""

from typing import Any

import torch

from lightning_memsize._compat.torch_peaks import can_intercept
from lightning_memsize.monitor.meters.cuda_peaks import PeakReader
from lightning_memsize.monitor.meters.protocol import Batch, Record
from lightning_memsize.records.trace import HOOKS, NOTABLE_HOOK_BYTES


class CudaMeter:
    """Reads the allocator's peaks at each lap. Unless it may reset them, a peak is exact only if it sets a record."""

    def __init__(self, device: torch.device, record: Record, *, reset_peaks: bool) -> None:
        reset_peaks = reset_peaks and can_intercept()
        self.exact = reset_peaks
        self._device = device if device.index is None else device.index  # torch takes a number more quickly.
        self._record = record
        self._reset_peaks = reset_peaks
        self._reader = PeakReader() if reset_peaks else None
        self._allocated = _Counter()
        self._reserved = _Counter()
        self._reserved_bytes = 0
        self._batch_bytes = 0
        self.lap(None)
        self._reserved_bytes = self._reserved.current_bytes

    def begin_batch(self, batch: Batch, data: Any) -> None:
        # No reading here: fetching and moving the batch count as part of the phase that follows.
        self._batch_bytes = batch.size_bytes

    def lap(self, phase: str | None, *passing: Any) -> None:
        peak_bytes = self._read()
        if phase is not None and peak_bytes is not None:
            self._record(phase, peak_bytes)

    def begin_hooks(self, *, closely: bool) -> None:
        pass

    def end_hooks(self, phase: str, arrived_bytes: int = 0) -> None:
        start_bytes = self._allocated.current_bytes
        peak_bytes = self._read() or 0
        if phase != HOOKS or peak_bytes - start_bytes - arrived_bytes > NOTABLE_HOOK_BYTES:
            self._record(phase, peak_bytes)

    def _read(self) -> int | None:
        stats = self._stats()
        if not stats:
            return None
        peak_bytes = self._allocated.advance(stats["allocated_bytes"]["all"], self._reset_peaks)
        reserved_bytes = self._reserved.advance(stats["reserved_bytes"]["all"], self._reset_peaks)
        self._reserved_bytes = max(self._reserved_bytes, reserved_bytes)
        return peak_bytes

    def _stats(self) -> dict[str, Any]:
        """Return the allocator's statistics, which are empty until CUDA is initialised."""
        if self._reader is None:
            # memory_stats() flattens and sorts the same dict in Python.
            return torch.cuda.memory_stats_as_nested_dict(self._device)
        return self._reader.take(self._device if isinstance(self._device, int) else None)

    def end_batch(self, phase: str, *passing: Any) -> None:
        self.lap(phase)

    def resident_bytes(self) -> int:
        return self._allocated.current_bytes - self._batch_bytes

    def take_reserved_bytes(self) -> int:
        reserved_bytes, self._reserved_bytes = max(self._reserved_bytes, self._reserved.current_bytes), 0
        return reserved_bytes

    def room_bytes(self, reserved_bytes: int) -> int:
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
        allowed_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(self._device))
        return min(free_bytes + self._reserved.current_bytes, allowed_bytes) - reserved_bytes

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()


class _Counter:
    """One of the allocator's statistics, from lap to lap."""

    def __init__(self) -> None:
        self.current_bytes = 0
        self._peak_bytes = 0

    def advance(self, stat: dict[str, int], resets: bool) -> int:
        """The peak since the last lap. A counter that is never reset shows it only if it is a record."""
        known = resets or stat["peak"] != self._peak_bytes
        peak_bytes = max(stat["peak"] if known else stat["current"], self.current_bytes)
        self.current_bytes, self._peak_bytes = stat["current"], stat["peak"]
        return peak_bytes


class MpsMeter:
    """Reads the level at each phase's two ends, a lower bound, since `torch.mps` keeps no peak."""

    exact = False

    def __init__(self, record: Record) -> None:
        self._record = record
        self._allocated_bytes = 0
        self._batch_bytes = 0
        self._reserved_bytes = 0

    def begin_batch(self, batch: Batch, data: Any) -> None:
        self._batch_bytes = batch.size_bytes
        self.lap(None)

    def lap(self, phase: str | None, *passing: Any) -> None:
        before, self._allocated_bytes = self._allocated_bytes, torch.mps.current_allocated_memory()
        self._reserved_bytes = max(self._reserved_bytes, torch.mps.driver_allocated_memory())
        if phase is not None:
            self._record(phase, max(before, self._allocated_bytes))

    def begin_hooks(self, *, closely: bool) -> None:
        pass

    def end_hooks(self, phase: str, arrived_bytes: int = 0) -> None:
        rise_bytes = torch.mps.current_allocated_memory() - self._allocated_bytes - arrived_bytes
        self.lap(phase if rise_bytes > NOTABLE_HOOK_BYTES else None)

    def end_batch(self, phase: str, *passing: Any) -> None:
        self.lap(phase)

    def resident_bytes(self) -> int:
        return self._allocated_bytes - self._batch_bytes

    def take_reserved_bytes(self) -> int:
        reserved_bytes, self._reserved_bytes = max(self._reserved_bytes, torch.mps.driver_allocated_memory()), 0
        return reserved_bytes

    def room_bytes(self, reserved_bytes: int) -> int:
        return torch.mps.recommended_max_memory() - reserved_bytes

    def close(self) -> None:
        pass
