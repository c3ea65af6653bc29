"""`PeakLogger`, which measures the peaks of a loop that has no Trainer and logs them under the callback's keys."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from lightning_memsize._compat.patching import ignore
from lightning_memsize.isolation.state import flags
from lightning_memsize.monitor.guard import MEASURING, Guard
from lightning_memsize.monitor.logs import metrics_of
from lightning_memsize.monitor.meters.accelerators import CudaMeter, MpsMeter
from lightning_memsize.monitor.meters.rss_meter import RssMeter
from lightning_memsize.monitor.window import Window, keep_highest

_PhaseMeter = CudaMeter | MpsMeter | RssMeter
# A meter is given one phase for each reading, but several can be open here. `_add_peak` ignores this name.
_OPEN_PHASES = "open phases"


class PeakLogger:
    """Measures the peak of each phase of your own loop, and logs it.

    Wrap each part of the step in `with peaks.phase(name):`, and call `peaks.log(step)` whenever you log.

    Args:
        logger: A Fabric, a Lightning logger, a TensorBoard SummaryWriter, or a W&B run. With None, `log` only returns
            the peaks.
        device: By default the current GPU once the process uses one, and otherwise the CPU, where a peak is the
            resident memory of the whole process.
    """

    def __init__(self, logger: Any = None, device: str | torch.device | None = None) -> None:
        self.measured: dict[str, int] = {}
        """The highest peak of each phase so far, in bytes."""
        self._write = _writer_for(logger)
        self._requested_device = None if device is None else torch.device(device)
        if self._requested_device is not None and self._requested_device.type not in ("cuda", "mps", "cpu"):
            raise ValueError(f'device={device!r} cannot be measured. Use "cuda", "cuda:1", "mps" or "cpu".')
        self._guard = Guard()
        self._window = Window()
        self._open_phases: list[str] = []
        # The meter is made at the first reading, and again whenever the device in use has changed.
        self._meter: _PhaseMeter | None = None
        self._metered_device: torch.device | None = None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Count what happens in the block towards this phase, and towards any phase that the block is nested in."""
        self._guard.run(MEASURING, self._read_peak)
        self._open_phases.append(name)
        try:
            yield
        finally:
            self._guard.run(MEASURING, self._read_peak, ends_all_phases=len(self._open_phases) == 1)
            self._open_phases.pop()

    def log(self, step: int) -> dict[str, float]:
        """Write the highest peaks since the last call, in MiB, and return them."""
        window = self._window
        self._window = Window()
        if not window.peaks or self._meter is None:
            return {}
        window.reserved_bytes = self._meter.take_reserved_bytes()
        metrics = metrics_of(window, estimate=None, error_pct=None)
        self._guard.run("Logging memory", self._write, metrics, step)
        return metrics

    @torch.compiler.disable
    def _read_peak(self, *, ends_all_phases: bool = False) -> None:
        """Count the peak since the last reading towards the phases that are open."""
        if flags.rehearsing:
            return
        device = self._requested_device or _device_in_use()
        if self._meter is None or device != self._metered_device:
            self._meter = self._meter_for(device)
            self._metered_device = device
        self._meter.read_peak(_OPEN_PHASES)
        if ends_all_phases and isinstance(self._meter, RssMeter):
            self._meter.pause()

    def _meter_for(self, device: torch.device) -> _PhaseMeter:
        if device.type == "cuda":
            return CudaMeter(device, self._add_peak, reset_peaks=True)
        if device.type == "mps":
            return MpsMeter(self._add_peak)
        return RssMeter(self._add_peak)

    def _add_peak(self, _: str, peak_bytes: int) -> None:
        for phase in self._open_phases:
            keep_highest(self._window.peaks, phase, peak_bytes)
            keep_highest(self.measured, phase, peak_bytes)


def _device_in_use() -> torch.device:
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        return torch.device("mps")
    return torch.device("cpu")


def _writer_for(logger: Any) -> Callable[[dict[str, float], int], None]:
    """Return a function that writes metrics at a step to this logger."""
    if logger is None:
        return ignore
    if hasattr(logger, "add_scalar"):
        return partial(_write_scalars, logger)
    # A logger of the standard library has a `log` method too, but takes no metrics.
    if not isinstance(logger, logging.Logger):
        # These are the methods of a Fabric, a Lightning logger and a W&B run.
        for name in ("log_dict", "log_metrics", "log"):
            method = getattr(logger, name, None)
            if callable(method):
                return partial(_write_dict, method)
    raise TypeError(
        f"logger must be a Fabric, a Lightning logger, a SummaryWriter or a W&B run, not a {type(logger).__name__}."
    )


def _write_scalars(summary_writer: Any, metrics: dict[str, float], step: int) -> None:
    for key, value in metrics.items():
        summary_writer.add_scalar(key, value, step)


def _write_dict(method: Callable[..., object], metrics: dict[str, float], step: int) -> None:
    method(metrics, step=step)
