"""`PeakLogger`: measured peaks for a loop that has no Trainer, under the callback's keys."""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_memsize._compat.patching import ignore
from lightning_memsize.isolation.state import is_rehearsing
from lightning_memsize.monitor.guard import Guard
from lightning_memsize.monitor.logs import metrics_of
from lightning_memsize.monitor.meters.accelerators import CudaMeter, MpsMeter
from lightning_memsize.monitor.meters.rss import ProcessMemory
from lightning_memsize.monitor.window import Window, raise_to

_MEASURING = "Measuring memory"


class PeakLogger:
    """Measures the peak of each phase of your own loop, and logs it.

    Args:
        logger: A Fabric, a Lightning logger, a TensorBoard SummaryWriter, or a W&B run. None only returns them.
        device: By default the current GPU once the process uses one, and otherwise the CPU, where a peak is the
            resident memory of the whole process.
    """

    def __init__(self, logger: Any = None, device: str | torch.device | None = None) -> None:
        self.measured: dict[str, int] = {}
        """The highest peak of each phase so far, in bytes."""
        self._write = _writer_for(logger)
        self._device = None if device is None else torch.device(device)
        if self._device and self._device.type not in ("cuda", "mps", "cpu"):
            raise ValueError(f'device={device!r} cannot be measured. Use "cuda", "cuda:1", "mps" or "cpu".')
        self._guard, self._window = Guard(), Window()
        self._meters: dict[torch.device, CudaMeter | MpsMeter | _HostMeter] = {}
        self._open: list[str] = []

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Count what happens inside towards this phase. One that is inside another counts towards both."""
        self._guard.run(_MEASURING, self._lap)
        self._open.append(name)
        try:
            yield
        finally:
            self._guard.run(_MEASURING, self._lap, is_last=len(self._open) == 1)
            self._open.pop()

    def log(self, step: int) -> dict[str, float]:
        """Write the highest peaks since the last call, in MiB, and return them."""
        window, self._window = self._window, Window()
        if not window.peaks:
            return {}
        window.reserved_bytes = max(meter.take_reserved_bytes() for meter in self._meters.values())
        metrics = metrics_of(window, None, None)
        self._guard.run("Logging memory", self._write, metrics, step)
        return metrics

    @torch.compiler.disable
    def _lap(self, *, is_last: bool = False) -> None:
        """Count the time since the last lap towards the open phases. After a lap that `is_last`, none is open."""
        if is_rehearsing():
            return
        device = self._device or _device_in_use()
        if device not in self._meters:
            if device.type == "cuda":
                self._meters = {device: CudaMeter(device, self._record, reset_peaks=True)}
            else:
                self._meters = {device: (MpsMeter if device.type == "mps" else _HostMeter)(self._record)}
        meter = self._meters[device]
        meter.lap("")
        if is_last and isinstance(meter, _HostMeter):
            meter.rest()

    def _record(self, _: str, peak_bytes: int) -> None:
        for phase in self._open:
            raise_to(self._window.peaks, phase, peak_bytes)
            raise_to(self.measured, phase, peak_bytes)


class _HostMeter:
    def __init__(self, record: Callable[[str, int], None]) -> None:
        self._record = record
        self._process = ProcessMemory(samples=True)
        self._start_bytes = self._highest_bytes = 0
        weakref.finalize(self, self._process.close, waits=False)

    def lap(self, phase: str) -> None:
        peak_bytes = max(self._start_bytes, self._process.new_high_bytes(), self._process.current_bytes())
        self._record(phase, peak_bytes or self._process.highest_bytes())
        self._start_bytes, self._highest_bytes = self._process.restart(), max(self._highest_bytes, peak_bytes)

    def rest(self) -> None:
        self._process.rest()

    def take_reserved_bytes(self) -> int:
        highest_bytes, self._highest_bytes = self._highest_bytes, 0
        return highest_bytes


def _device_in_use() -> torch.device:
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() and torch.mps.current_allocated_memory() else "cpu")


def _writer_for(logger: Any) -> Callable[[dict[str, float], int], object]:
    if logger is None:
        return ignore
    if hasattr(logger, "add_scalar"):
        return lambda metrics, step: [logger.add_scalar(key, value, step) for key, value in metrics.items()]
    for name in ("log_dict", "log_metrics", "log"):
        if callable(write := getattr(logger, name, None)) and not isinstance(logger, logging.Logger):
            return lambda metrics, step, write=write: write(metrics, step=step)  # type: ignore[misc]
    raise TypeError(
        f"logger must be a Fabric, a Lightning logger, a SummaryWriter or a W&B run, not a {type(logger).__name__}."
    )
