"""The CPU meter: a few batches are recorded exactly, and resident memory is watched for spikes in all the others."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.torch_profiler import profiler_is_active
from lightning_memsize.inputs.host_memory import host_memory
from lightning_memsize.monitor.census import Census, resident
from lightning_memsize.monitor.guard import Guard
from lightning_memsize.monitor.meters.cpu_hooks import Gap
from lightning_memsize.monitor.meters.cpu_kept import Kept
from lightning_memsize.monitor.meters.cpu_recording import Sample
from lightning_memsize.monitor.meters.cpu_sampling import Known, Sampling
from lightning_memsize.monitor.meters.protocol import Batch, Record
from lightning_memsize.monitor.meters.rss import ProcessMemory
from lightning_memsize.monitor.window import raise_to
from lightning_memsize.records.trace import HOOKS
from lightning_memsize.units import MIB

_CPU = torch.device("cpu")
# The heap's slack moves from step to step. A rise in RSS smaller than both of these is not taken for a tensor.
_SPIKE_BYTES, _SPIKE_SHARE = 4 * MIB, 0.25
_RECENT_BATCHES = 16
_HOST_REFRESH_SECONDS = 2.0


@dataclass(slots=True)
class _Running:
    batch: Batch
    known: Known | None
    """What stands for this batch. Without it, a census was taken and gave `start_bytes`."""
    start_bytes: int
    rss_bytes: dict[str, int]
    """Each phase that ran, with the high-water mark if it raised that."""
    start_rss_bytes: int = 0
    high_rss_bytes: int = 0
    sample: Sample | None = None
    levels: dict[str, int] | None = None
    """The census at each phase's end, when the batch is neither recorded nor stood for."""
    cost_seconds: float = 0.0
    data: Any = None
    """What a recorded batch began with. Under `dataloader_iter` that is the previous batch, which outlives the step."""


class CpuMeter:
    def __init__(self, trainer: Trainer, record: Record, process: ProcessMemory, guard: Guard) -> None:
        self.exact = True
        self._trainer = trainer
        self._record = record
        self._process = process
        self._guard = guard
        self._sampling = Sampling()
        self._kept = Kept(trainer, process)
        self._running: _Running | None = None
        self._gap: Gap | None = None
        self._latest_sample: Sample | None = None
        """An exception can come between any two lines, and a recording that is lost would grow for ever."""
        # For each kind of batch: RSS at the start, and the highest RSS less the tensors' peak.
        self._recent: dict[str, deque[tuple[int, int]]] = {}
        self._reported: tuple[Known | None, int, int] = (None, 0, 0)
        self._follows_sample = False
        self._highest_bytes = 0
        self._ceiling_bytes = 0
        self._ceiling_expires = 0.0
        # Lightning's PyTorchProfiler starts and stops on a schedule of its own.
        self._profiler_configured = is_a(trainer.profiler, "PyTorchProfiler")  # type: ignore[attr-defined]

    def begin_batch(self, batch: Batch, data: Any) -> None:
        known = self._sampling.recorded_like(batch)
        if known is not None:
            running = _Running(batch, known, known.start_bytes + self._kept.attribute_bytes, {})
        else:
            running = self._begin_recording(batch, data)
        self._running = running
        running.start_rss_bytes = running.high_rss_bytes = self._process.restart()

    def _begin_recording(self, batch: Batch, data: Any) -> _Running:
        started = time.perf_counter()
        census = Census(_CPU)
        census.add_training_state(self._trainer)
        census.add(data, whole=False)
        self._kept.count(census)
        running = _Running(batch, None, census.total_bytes, {}, data=data)
        running.sample = self._sample(census)
        if running.sample is None:
            running.levels = {}
        running.cost_seconds = time.perf_counter() - started
        return running

    def _sample(self, census: Census) -> Sample | None:
        if self._profiler_configured or profiler_is_active():
            return None
        self._latest_sample = self._guard.run("Recording the CPU allocator", Sample, self._trainer, census)
        return self._latest_sample

    def begin_hooks(self, *, closely: bool) -> None:
        self._drop_gap()
        sample = self._sample(resident(self._trainer, _CPU)) if closely and self._sampling.takes_hooks() else None
        self._gap = Gap(self._trainer, self._process, sample)

    def end_hooks(self, phase: str, arrived_bytes: int = 0) -> None:
        gap, self._gap = self._gap, None
        if gap is not None and (peak_bytes := gap.finish(arrived_bytes, if_risen=phase == HOOKS)) is not None:
            self._report(phase, peak_bytes)

    def _drop_gap(self) -> None:
        gap, self._gap = self._gap, None
        if gap is not None:
            gap.drop()

    def lap(self, phase: str | None, *passing: Any) -> None:
        high_bytes = self._process.new_high_bytes()
        running = self._running
        if phase is None:
            return
        if running is None:
            if passing:  # A checkpoint.
                self._report(phase, resident(self._trainer, _CPU, *passing).total_bytes)
            return
        if high_bytes:
            running.rss_bytes[phase] = running.high_rss_bytes = high_bytes
        elif phase not in running.rss_bytes:
            running.rss_bytes[phase] = 0
        if running.sample is not None:
            running.sample.lap(phase)
        elif running.levels is not None:
            raise_to(running.levels, phase, resident(self._trainer, _CPU, *passing).total_bytes)

    def end_batch(self, phase: str, *passing: Any) -> None:
        self.lap(phase, *passing)
        running, self._running = self._running, None
        if running is None:
            return
        self._kept.batches += running.batch.kind == "train"
        if running.known is None:
            peaks = self._end_recording(running, passing)
        else:
            self._follows_sample = False
            # Most batches end here: they are like the one before, which is already in the window.
            known, phases, high_bytes = self._reported
            same = known is running.known and phases == len(running.rss_bytes)
            if same and running.high_rss_bytes < high_bytes + _SPIKE_BYTES:
                return
            peaks = self._carried(running, running.known)
        self._reported = (running.known, len(running.rss_bytes), running.high_rss_bytes)
        recent = self._recent.setdefault(running.batch.kind, deque(maxlen=_RECENT_BATCHES))
        recent.append((running.start_rss_bytes, running.high_rss_bytes - max(peaks.values())))
        for name, peak_bytes in peaks.items():
            self._report(name, peak_bytes)

    def _end_recording(self, running: _Running, passing: tuple[Any, ...]) -> dict[str, int]:
        started = time.perf_counter()
        reading = running.sample.finish() if running.sample is not None else None
        peaks = reading.peaks if reading is not None else self._approximated(running)
        if reading is not None and self._follows_sample and running.batch.kind == "train":
            reachable_bytes = resident(self._trainer, _CPU, running.data, *passing).total_bytes - running.start_bytes
            self._kept.unreachable_per_batch.append(reading.net_bytes - reachable_bytes)
        self._follows_sample = reading is not None
        held_bytes = self._kept.attribute_bytes
        known = Known({name: peak - held_bytes for name, peak in peaks.items()}, running.start_bytes - held_bytes)
        # Recording slows the allocations about as much as reading the events back takes.
        self._sampling.add(running.batch, known, 2 * (running.cost_seconds + time.perf_counter() - started))
        return peaks

    def _carried(self, running: _Running, known: Known) -> dict[str, int]:
        """The recorded batch's peaks, raised where resident memory rose beyond what recent batches explain."""
        held_bytes = self._kept.attribute_bytes
        peaks = {phase: known.peaks.get(phase, known.start_bytes) + held_bytes for phase in running.rss_bytes}
        if peaks.keys() - known.peaks.keys():
            self._sampling.record_next()
        usual_bytes = max(peaks.values())
        limit_bytes = usual_bytes + max(_SPIKE_BYTES, _SPIKE_SHARE * usual_bytes)
        starts, others = zip(*self._recent[running.batch.kind], strict=True)
        # What is not tensors: libraries, the heap's slack, and whatever arrived between two batches.
        other_bytes = max(others) + max(0, running.start_rss_bytes - max(starts))
        for phase, rss_bytes in running.rss_bytes.items():
            if not rss_bytes:
                continue
            # The first misses a spike after the process has shrunk; the second, one that fills the heap's slack.
            by_level = rss_bytes - other_bytes
            by_rise = running.start_bytes + rss_bytes - running.start_rss_bytes
            if by_level > limit_bytes or by_rise > limit_bytes + 2 * usual_bytes:
                peaks[phase] = max(by_level, by_rise)
                self._sampling.record_next()
        return peaks

    def _approximated(self, running: _Running) -> dict[str, int]:
        """Without the allocator's events: the census at each phase's end, or the rise in RSS if that is more."""
        self.exact = False
        levels = running.levels or {}
        peaks = {phase: max(levels.get(phase, 0), running.start_bytes) for phase in running.rss_bytes}
        # In the first batch, RSS mostly shows libraries being paged in.
        if running.batch.kind in self._recent:
            for phase, rss_bytes in running.rss_bytes.items():
                peaks[phase] = max(peaks[phase], running.start_bytes + rss_bytes - running.start_rss_bytes)
        return peaks

    def _report(self, phase: str, peak_bytes: int) -> None:
        peak_bytes += self._kept.unreachable_bytes
        self._highest_bytes = max(self._highest_bytes, peak_bytes)
        self._record(phase, peak_bytes)

    def resident_bytes(self) -> int:
        self._kept.count(Census(_CPU))
        self._reported = (None, 0, 0)
        return self._kept.attribute_bytes + self._kept.unreachable_bytes

    def take_reserved_bytes(self) -> int:
        """The CPU allocator keeps no cache, so its hold is the tensors themselves."""
        self._reported = (None, 0, 0)
        highest_bytes, self._highest_bytes = self._highest_bytes, 0
        return highest_bytes

    def room_bytes(self, reserved_bytes: int) -> int:
        if time.perf_counter() > self._ceiling_expires:
            self._ceiling_bytes = host_memory().available_bytes + self._process.current_bytes()
            self._ceiling_expires = time.perf_counter() + _HOST_REFRESH_SECONDS
        return self._ceiling_bytes - self._process.highest_bytes()

    def close(self) -> None:
        sample = self._latest_sample
        self._latest_sample = self._running = self._gap = None
        if sample is not None:
            sample.finish()
