"""The CPU meter: a few batches are recorded exactly, and resident memory is watched for spikes in all the others."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from lightning_memsize._compat.allocator_events import profiler_is_active
from lightning_memsize.host_memory import host_memory
from lightning_memsize.monitor.census import Census, resident
from lightning_memsize.monitor.guard import Guard
from lightning_memsize.monitor.meter import CHECKPOINT_RESTORE, CHECKPOINT_SAVE, Batch, Record
from lightning_memsize.monitor.process import ProcessMemory
from lightning_memsize.monitor.sample import Reading, Sample
from lightning_memsize.monitor.sampling import Known, Sampling
from lightning_memsize.units import KIB, MIB

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_CPU = torch.device("cpu")
# The heap's slack moves from step to step. A rise in RSS smaller than both of these is not taken for a tensor.
_SPIKE_BYTES, _SPIKE_SHARE = 4 * MIB, 0.25
_RECENT_BATCHES = 16
# Lightning's own bookkeeping keeps a few scalars from each step to the next.
_BOOKKEEPING_BYTES = 4 * KIB
_HOST_REFRESH_SECONDS = 2.0


@dataclass
class _Running:
    batch: Batch
    known: Known | None
    """What stands for this batch. Without it, a census was taken and gave `start_bytes`."""
    start_bytes: int
    sample: Sample | None = None
    cost_seconds: float = 0.0
    start_rss_bytes: int = 0
    rss_bytes: dict[str, int] = field(default_factory=dict)
    """The high-water mark, for each phase that raised it."""
    levels: dict[str, int] = field(default_factory=dict)
    """Each phase that ran, with the census at its end if nothing better is known."""


class CpuMeter:
    def __init__(self, trainer: Trainer, record: Record, process: ProcessMemory, guard: Guard) -> None:
        self.exact = True
        self._trainer = trainer
        self._record = record
        self._process = process
        self._guard = guard
        self._sampling = Sampling()
        self._kept = _Kept(trainer, process)
        self._running: _Running | None = None
        self._recent: dict[str, deque[tuple[int, int]]] = {}
        self._follows_sample = False
        self._highest_bytes = 0
        self._ceiling_bytes = 0
        self._ceiling_expires = 0.0
        # Lightning's PyTorchProfiler starts and stops on a schedule of its own.
        profiler = trainer.profiler  # type: ignore[attr-defined]
        self._profiler_configured = any(kind.__name__ == "PyTorchProfiler" for kind in type(profiler).__mro__)

    def begin_batch(self, batch: Batch, data: Any) -> None:
        known = self._sampling.stand_in(batch)
        if known is not None:
            self._running = _Running(batch, known, known.start_bytes + self._kept.attribute_bytes)
        else:
            started = time.perf_counter()
            census = Census(_CPU)
            census.add_training_state(self._trainer)
            census.add(data, whole=False)
            self._kept.count(census)
            self._running = _Running(batch, None, census.total_bytes)
            if not self._profiler_configured and not profiler_is_active():
                self._running.sample = self._guard.run("Recording the CPU allocator", Sample, self._trainer, census)
            self._running.cost_seconds = time.perf_counter() - started
        self._running.start_rss_bytes = self._process.restart()

    def lap(self, phase: str | None, *passing: Any) -> None:
        high_bytes = self._process.high_bytes()
        running = self._running
        if running is None:
            if phase in (CHECKPOINT_SAVE, CHECKPOINT_RESTORE) and phase and passing:
                self._report(phase, resident(self._trainer, _CPU, *passing).total_bytes)
        elif phase is not None:
            if high_bytes > max(running.rss_bytes.values(), default=0):
                running.rss_bytes[phase] = high_bytes
            level_bytes = 0
            if running.sample is not None:
                running.sample.lap(phase)
            elif running.known is None:
                level_bytes = resident(self._trainer, _CPU, *passing).total_bytes
            running.levels[phase] = max(running.levels.get(phase, 0), level_bytes)

    def end_batch(self, phase: str, *passing: Any) -> None:
        self.lap(phase, *passing)
        running, self._running = self._running, None
        if running is None:
            return
        started = time.perf_counter()
        reading = running.sample.finish() if running.sample is not None else None
        if running.known is not None:
            peaks = self._carried(running, running.known)
        else:
            peaks = reading.peaks if reading is not None else self._approximated(running)
            self._note_what_stayed(running, reading, passing)
            held_bytes = self._kept.attribute_bytes
            known = Known({name: peak - held_bytes for name, peak in peaks.items()}, running.start_bytes - held_bytes)
            cost_seconds = running.cost_seconds + time.perf_counter() - started
            # Recording slows the allocations about as much as reading the events back takes.
            self._sampling.add(running.batch, known, 2 * cost_seconds)
        self._follows_sample = reading is not None
        recent = self._recent.setdefault(running.batch.kind, deque(maxlen=_RECENT_BATCHES))
        recent.append((running.start_rss_bytes, max(running.rss_bytes.values(), default=0) - max(peaks.values())))
        for name, peak_bytes in peaks.items():
            self._report(name, peak_bytes)
        self._kept.batches += running.batch.kind == "train"

    def _carried(self, running: _Running, known: Known) -> dict[str, int]:
        """The stand-in's peaks, raised where resident memory rose beyond what recent batches explain."""
        held_bytes = self._kept.attribute_bytes
        peaks = {phase: known.peaks.get(phase, known.start_bytes) + held_bytes for phase in running.levels}
        if peaks.keys() - known.peaks.keys():
            self._sampling.record_next()
        usual_bytes = max(peaks.values())
        starts, others = zip(*self._recent[running.batch.kind], strict=True)
        # What is not tensors: libraries, the heap's slack, and whatever arrived between two batches.
        other_bytes = max(others) + max(0, running.start_rss_bytes - max(starts))
        for phase, rss_bytes in running.rss_bytes.items():
            peak_bytes = rss_bytes - other_bytes
            if peak_bytes - usual_bytes > max(_SPIKE_BYTES, _SPIKE_SHARE * usual_bytes):
                peaks[phase] = max(peak_bytes, running.start_bytes + rss_bytes - running.start_rss_bytes)
                self._sampling.record_next()
        return peaks

    def _approximated(self, running: _Running) -> dict[str, int]:
        """Without the allocator's events: the census at each phase's end, or the rise in RSS if that is more."""
        self.exact = False
        peaks = {phase: max(level_bytes, running.start_bytes) for phase, level_bytes in running.levels.items()}
        # In the first batch, RSS mostly shows libraries being paged in.
        if running.batch.kind in self._recent:
            for phase, rss_bytes in running.rss_bytes.items():
                peaks[phase] = max(peaks[phase], running.start_bytes + rss_bytes - running.start_rss_bytes)
        return peaks

    def _note_what_stayed(self, running: _Running, reading: Reading | None, passing: tuple[Any, ...]) -> None:
        if reading is not None and self._follows_sample and running.batch.kind == "train":
            reachable_bytes = resident(self._trainer, _CPU, *passing).total_bytes - running.start_bytes
            self._kept.unreachable_per_batch.append(reading.net_bytes - reachable_bytes)

    def _report(self, phase: str, peak_bytes: int) -> None:
        peak_bytes += self._kept.unreachable_bytes
        self._highest_bytes = max(self._highest_bytes, peak_bytes)
        self._record(phase, peak_bytes)

    def resident_bytes(self) -> int:
        self._kept.count(Census(_CPU))
        return self._kept.attribute_bytes + self._kept.unreachable_bytes

    def take_reserved_bytes(self) -> int:
        """The CPU allocator keeps no cache, so its hold is the tensors themselves."""
        highest_bytes, self._highest_bytes = self._highest_bytes, 0
        return highest_bytes

    def room_bytes(self, reserved_bytes: int) -> int:
        if time.perf_counter() > self._ceiling_expires:
            self._ceiling_bytes = host_memory().available_bytes + self._process.current_bytes()
            self._ceiling_expires = time.perf_counter() + _HOST_REFRESH_SECONDS
        return self._ceiling_bytes - self._process.highest_bytes()

    def close(self) -> None:
        running, self._running = self._running, None
        if running is not None and running.sample is not None:
            running.sample.finish()


class _Kept:
    """What outlives a batch, besides the training state."""

    def __init__(self, trainer: Trainer, process: ProcessMemory) -> None:
        self.attribute_bytes = 0
        self.unreachable_bytes = 0
        """Held by autograd graphs, globals or closures. It is projected from what recorded batches left behind."""
        self.unreachable_per_batch: deque[int] = deque(maxlen=3)
        self.batches = 0
        self._trainer = trainer
        self._process = process
        self._graphs = 0
        self._rss_bytes = 0

    def count(self, census: Census) -> None:
        if not census.storages:
            # An attribute that only names weights, such as a list of parameters, holds nothing of its own.
            for parameter in self._trainer.lightning_module.parameters():
                census.add(parameter)
        graphs = census.graphs
        self.attribute_bytes = sum(holder.size_bytes for holder in census.add_attributes(self._trainer))
        graphs = census.graphs - graphs
        rss_bytes = self._process.current_bytes()
        rate_bytes = min(self.unreachable_per_batch) if len(self.unreachable_per_batch) > 1 else 0
        if graphs < self._graphs or rate_bytes < _BOOKKEEPING_BYTES:
            self.unreachable_bytes = 0
        elif graphs > self._graphs:
            self.unreachable_bytes += rate_bytes * self.batches
        else:
            # With no growing set of graphs to vouch for it, believe only as much as the process really grew.
            grown_bytes = min(rate_bytes * self.batches, rss_bytes - self._rss_bytes)
            self.unreachable_bytes = max(0, self.unreachable_bytes + grown_bytes)
        self.batches, self._graphs, self._rss_bytes = 0, graphs, rss_bytes
