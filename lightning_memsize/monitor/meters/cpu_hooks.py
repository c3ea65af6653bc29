"""The CPU's peak between two batches, where the user's hooks and other callbacks run."""

import torch
from lightning.pytorch import Trainer

from lightning_memsize.monitor.census import resident
from lightning_memsize.monitor.meters.cpu_recording import Sample
from lightning_memsize.monitor.meters.rss import ProcessMemory
from lightning_memsize.records.trace import HOOKS, NOTABLE_HOOK_BYTES
from lightning_memsize.units import MIB

_CPU = torch.device("cpu")
# A smaller rise in resident memory need not be a tensor.
_SPIKE_BYTES = 8 * MIB


class Gap:
    """Starts when it is made. With a `sample` it is exact, and otherwise it goes by resident memory."""

    def __init__(self, trainer: Trainer, process: ProcessMemory, sample: Sample | None) -> None:
        self._trainer, self._process, self._sample = trainer, process, sample
        self._rss_bytes = process.restart()

    def finish(self, arrived_bytes: int, *, if_risen: bool) -> int | None:
        """The peak, as far as it is known."""
        high_bytes = self._process.new_high_bytes()
        if self._sample is not None:
            self._sample.lap(HOOKS)
            if (reading := self._sample.finish()) is not None and HOOKS in reading.peaks:
                rise_bytes = reading.peaks[HOOKS] - self._sample.start_bytes - arrived_bytes
                return reading.peaks[HOOKS] if rise_bytes > NOTABLE_HOOK_BYTES or not if_risen else None
        # What is still resident may be a library that was loaded. If it is a tensor, the census has it.
        passing_bytes = high_bytes - max(self._rss_bytes, self._process.current_bytes()) if high_bytes else 0
        if passing_bytes - arrived_bytes <= _SPIKE_BYTES:
            return None
        return resident(self._trainer, _CPU).total_bytes + passing_bytes

    def drop(self) -> None:
        if self._sample is not None:
            self._sample.finish()
