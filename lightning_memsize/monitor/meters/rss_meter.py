"""The CPU meter of `PeakLogger`, for which a peak is the resident memory (RSS) of the whole process."""

import weakref

from lightning_memsize.monitor.meters.protocol import PeakCallback
from lightning_memsize.monitor.meters.rss import ProcessMemory


class RssMeter:
    """Reports the highest RSS between two readings. It has only the methods of `Meter` that `PeakLogger` calls."""

    def __init__(self, report_peak: PeakCallback) -> None:
        self._report_peak = report_peak
        self._process = ProcessMemory(samples=True)
        self._start_bytes = 0
        """The RSS at the last reading."""
        self._highest_bytes = 0
        # Nobody closes a PeakLogger, so the sampling thread and the files go when the meter does.
        weakref.finalize(self, self._process.close, waits=False)

    def read_peak(self, phase: str) -> None:
        """Count the peak since the last reading towards `phase`."""
        high_bytes = self._process.new_high_bytes() or 0
        peak_bytes = max(self._start_bytes, high_bytes, self._process.current_bytes())
        if peak_bytes:
            self._report_peak(phase, peak_bytes)
        else:
            # The system does not tell the current size, which leaves only the kernel's high-water mark.
            self._report_peak(phase, self._process.highest_bytes())
        self._start_bytes = self._process.restart()
        self._highest_bytes = max(self._highest_bytes, peak_bytes)

    def pause(self) -> None:
        """Let the sampling thread end, unless another reading comes soon."""
        self._process.pause()

    def take_reserved_bytes(self) -> int:
        """Return the highest peak since the last call."""
        highest_bytes = self._highest_bytes
        self._highest_bytes = 0
        return highest_bytes
