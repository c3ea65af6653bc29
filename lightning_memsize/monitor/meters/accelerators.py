"""The meters for CUDA and MPS. They read the allocator's counters on the host, so nothing waits for the device.

`protocol.Meter` describes their methods.
"""

from typing import Any

import torch

from lightning_memsize._compat.torch_peaks import can_intercept
from lightning_memsize.inputs.live_gpu import free_and_total_bytes
from lightning_memsize.monitor.meters.cuda_peaks import PeakReader
from lightning_memsize.monitor.meters.protocol import BatchInfo, PeakCallback
from lightning_memsize.records.trace import HOOKS, NOTABLE_HOOK_BYTES


class CudaMeter:
    """Reads the CUDA allocator's peaks at the end of each phase.

    With `reset_peaks`, each reading also resets them, through a `PeakReader` so that nobody else sees the reset, and
    every peak is exact. Without, a peak is exact only if it is the highest so far. Any other phase gets the higher of
    the allocated memory at its start and at its end.
    """

    def __init__(self, device: torch.device, report_peak: PeakCallback, *, reset_peaks: bool) -> None:
        self.is_exact = reset_peaks and can_intercept()
        # torch takes an index more quickly than a device.
        self._device = device if device.index is None else device.index
        self._device_index: int | None = device.index
        self._report_peak = report_peak
        self._reader = PeakReader() if self.is_exact else None
        self._allocated = _Statistic(is_reset=self.is_exact)
        self._reserved = _Statistic(is_reset=self.is_exact)
        self._highest_reserved_bytes = 0
        """The highest reserved memory since `take_reserved_bytes` was last called."""
        self._batch_bytes = 0
        # The first reading discards the peaks from before the meter was made.
        self._read()
        self._highest_reserved_bytes = self._reserved.current_bytes

    def begin_batch(self, batch: BatchInfo, data: Any) -> None:
        # There is no reading here: fetching and moving the batch count as part of the phase that follows.
        self._batch_bytes = batch.size_bytes

    def read_peak(self, phase: str | None, *live_values: Any) -> None:
        peak_bytes = self._read()
        if phase is not None and peak_bytes is not None:
            self._report_peak(phase, peak_bytes)

    def end_batch(self, phase: str, *live_values: Any) -> None:
        self.read_peak(phase)

    def begin_hooks(self, *, record_allocations: bool) -> None:
        pass

    def end_hooks(self, phase: str, arrived_bytes: int = 0) -> None:
        start_bytes = self._allocated.current_bytes
        peak_bytes = self._read() or 0
        rise_bytes = peak_bytes - start_bytes - arrived_bytes
        if phase != HOOKS or rise_bytes > NOTABLE_HOOK_BYTES:
            self._report_peak(phase, peak_bytes)

    def _read(self) -> int | None:
        """Return the peak of allocated memory since the last reading, or None until CUDA is initialised."""
        if self._reader is None:
            # memory_stats() would flatten and sort the same dict in Python.
            stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        else:
            stats = self._reader.take(self._device_index)
        if not stats:
            return None
        peak_bytes = self._allocated.advance(stats["allocated_bytes"]["all"])
        reserved_bytes = self._reserved.advance(stats["reserved_bytes"]["all"])
        self._highest_reserved_bytes = max(self._highest_reserved_bytes, reserved_bytes)
        return peak_bytes

    def retained_bytes(self) -> int:
        return self._allocated.current_bytes - self._batch_bytes

    def take_reserved_bytes(self) -> int:
        reserved_bytes = max(self._highest_reserved_bytes, self._reserved.current_bytes)
        self._highest_reserved_bytes = 0
        return reserved_bytes

    def room_bytes(self, reserved_bytes: int) -> int:
        free_bytes, total_bytes = free_and_total_bytes(self._device)
        reachable_bytes = free_bytes + self._reserved.current_bytes
        allowed_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(self._device))
        return min(reachable_bytes, allowed_bytes) - reserved_bytes

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()


class _Statistic:
    """Follows one of the allocator's statistics, such as allocated bytes, from one reading to the next."""

    def __init__(self, *, is_reset: bool) -> None:
        self.current_bytes = 0
        """The value at the last reading."""
        self._last_peak_bytes = 0
        self._is_reset = is_reset
        """Whether the allocator's peak is reset at each reading."""

    def advance(self, stat: dict[str, int]) -> int:
        """Take the next reading, and return the highest value that is known to have occurred since the last."""
        # A peak that is never reset belongs to the time since the last reading only if it has changed.
        if self._is_reset or stat["peak"] != self._last_peak_bytes:
            peak_bytes = max(stat["peak"], self.current_bytes)
        else:
            peak_bytes = max(stat["current"], self.current_bytes)
        self.current_bytes = stat["current"]
        self._last_peak_bytes = stat["peak"]
        return peak_bytes


class MpsMeter:
    """Reports the true peak of a phase that sets a record, where torch keeps one for MPS, and never resets that.

    Any other phase gets the higher of the allocated memory at its two ends, which is a lower bound.
    """

    is_exact = False

    def __init__(self, report_peak: PeakCallback) -> None:
        self._report_peak = report_peak
        self._allocated = _Statistic(is_reset=False)
        self._has_peaks = True
        """Whether torch may have statistics for MPS. That is known after the first reading."""
        self._batch_bytes = 0
        self._highest_reserved_bytes = 0
        # The first reading discards the record from before the meter was made.
        self._read()

    def begin_batch(self, batch: BatchInfo, data: Any) -> None:
        self._batch_bytes = batch.size_bytes
        self.read_peak(None)

    def read_peak(self, phase: str | None, *live_values: Any) -> None:
        peak_bytes = self._read()
        if phase is not None:
            self._report_peak(phase, peak_bytes)

    def _read(self) -> int:
        """Return the highest allocated memory that is known to have occurred since the last reading."""
        self._highest_reserved_bytes = max(self._highest_reserved_bytes, torch.mps.driver_allocated_memory())
        record_bytes = 0
        if self._has_peaks:
            try:
                record_bytes = torch.accelerator.max_memory_allocated()
            except (AttributeError, RuntimeError):  # Older releases have no such function, or none for MPS.
                self._has_peaks = False
        return self._allocated.advance({"current": torch.mps.current_allocated_memory(), "peak": record_bytes})

    def end_batch(self, phase: str, *live_values: Any) -> None:
        self.read_peak(phase)

    def begin_hooks(self, *, record_allocations: bool) -> None:
        pass

    def end_hooks(self, phase: str, arrived_bytes: int = 0) -> None:
        start_bytes = self._allocated.current_bytes
        peak_bytes = self._read()
        if peak_bytes - start_bytes - arrived_bytes > NOTABLE_HOOK_BYTES:
            self._report_peak(phase, peak_bytes)

    def retained_bytes(self) -> int:
        return self._allocated.current_bytes - self._batch_bytes

    def take_reserved_bytes(self) -> int:
        reserved_bytes = max(self._highest_reserved_bytes, torch.mps.driver_allocated_memory())
        self._highest_reserved_bytes = 0
        return reserved_bytes

    def room_bytes(self, reserved_bytes: int) -> int:
        return torch.mps.recommended_max_memory() - reserved_bytes

    def close(self) -> None:
        pass
