"""The CPU's peak between two batches, where the user's hooks and other callbacks run."""

import torch
from lightning.pytorch import Trainer

from lightning_memsize.monitor.census import take_census
from lightning_memsize.monitor.meters.cpu_recording import Recording
from lightning_memsize.monitor.meters.rss import ProcessMemory
from lightning_memsize.records.trace import HOOKS, NOTABLE_HOOK_BYTES
from lightning_memsize.units import MIB

_CPU = torch.device("cpu")
# A smaller rise in resident memory need not be a tensor.
_SMALLEST_SPIKE_BYTES = 8 * MIB


class HooksMeasurement:
    """The measurement of the hooks between two batches, from when the object is made until `finish` or `cancel`.

    With a `recording` that succeeds, the peak is exact. Otherwise only a spike in resident memory (RSS) is noticed.
    """

    def __init__(self, trainer: Trainer, process: ProcessMemory, recording: Recording | None) -> None:
        self._trainer = trainer
        self._process = process
        self._recording = recording
        self._start_rss_bytes = process.restart()

    def finish(self, arrived_bytes: int, *, only_if_risen: bool) -> int | None:
        """Return the peak of tensor memory, or None if there is none to report.

        A batch of `arrived_bytes` has been loaded meanwhile, and does not count as a rise. With `only_if_risen`, even
        an exact peak is reported only after a notable rise.
        """
        high_rss_bytes = self._process.new_high_bytes()
        if self._recording is not None:
            self._recording.end_phase(HOOKS)
            result = self._recording.finish()
            if result is not None and HOOKS in result.peaks:
                peak_bytes = result.peaks[HOOKS]
                rise_bytes = peak_bytes - self._recording.start_bytes - arrived_bytes
                if only_if_risen and rise_bytes <= NOTABLE_HOOK_BYTES:
                    return None
                return peak_bytes

        if high_rss_bytes is None:
            return None
        # Only memory that has come and gone is a spike. What is still resident may be a library that was loaded, and if
        # it is a tensor, the census has it.
        spike_bytes = high_rss_bytes - max(self._start_rss_bytes, self._process.current_bytes())
        if spike_bytes - arrived_bytes <= _SMALLEST_SPIKE_BYTES:
            return None
        return take_census(self._trainer, _CPU).total_bytes + spike_bytes

    def cancel(self) -> None:
        """End the measurement without a result."""
        if self._recording is not None:
            self._recording.finish()
