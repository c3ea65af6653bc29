"""The CPU meter: a few batches are recorded exactly, and resident memory (RSS) is watched for spikes in the others."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.torch_profiler import profiler_is_active
from lightning_memsize.inputs.host_memory import host_memory
from lightning_memsize.monitor.census import Census, take_census
from lightning_memsize.monitor.guard import Guard
from lightning_memsize.monitor.meters.cpu_hooks import HooksMeasurement
from lightning_memsize.monitor.meters.cpu_recording import Recording, RecordingResult
from lightning_memsize.monitor.meters.cpu_retained import RetainedMemory
from lightning_memsize.monitor.meters.cpu_schedule import RecordingSchedule, ReferenceBatch
from lightning_memsize.monitor.meters.cpu_spikes import SMALLEST_SPIKE_BYTES, SpikeDetector, is_spike
from lightning_memsize.monitor.meters.protocol import BatchInfo, PeakCallback
from lightning_memsize.monitor.meters.rss import ProcessMemory
from lightning_memsize.monitor.window import keep_highest
from lightning_memsize.records.trace import HOOKS

_CPU = torch.device("cpu")
# How long a reading of the host's available memory is used before it is read again.
_HOST_REFRESH_SECONDS = 2.0


@dataclass(slots=True)
class _RunningBatch:
    """A batch that is being measured. Exactly one of `reference`, `recording` and `census_peaks` is set."""

    info: BatchInfo
    reference: ReferenceBatch | None
    """The recorded batch that stands for this one."""
    start_bytes: int
    """The tensor memory when the batch began, from the reference or from a census."""
    high_rss_by_phase: dict[str, int | None]
    """Each phase that has run, with the RSS to which it raised `highest_rss_bytes`, or None if it did not."""
    start_rss_bytes: int = 0
    highest_rss_bytes: int = 0
    recording: Recording | None = None
    census_peaks: dict[str, int] | None = None
    """The highest census at each phase's end, for a batch that was to be recorded but cannot be."""
    heap_bytes: int = 0
    """What a recorded batch has allocated from the heap in all."""
    start_cost_seconds: float = 0.0
    """The time that the first census and the start of the recording took."""
    data: Any = None
    """The data that a recorded batch began with. Under `dataloader_iter` that is the previous batch, which outlives
    the step."""


class CpuMeter:
    """Measures the peak of tensor memory on the CPU, whose allocator has no counters. `Meter` describes the methods.

    A batch is measured in one of three ways, and its peaks are reported when it ends:

    - Recorded. A census gives the memory at the start, and a `Recording` every allocation and free from there on. That
      is exact but slow, so the `RecordingSchedule` picks few batches for it.
    - By reference. The batch repeats the peaks of the recorded batch that is most like it, unless the `SpikeDetector`
      finds that RSS rose far beyond them. Nearly all batches go this way, which must stay fast.
    - Approximated. The batch was to be recorded, but the profiler is in use or has failed. A census at each phase's
      end and the rise in RSS take the recording's place, and the meter is no longer exact.

    For example, a run of equal batches has its first eight recorded, and the ninth repeats the peaks of the eighth. If
    batch 34 makes a temporary tensor of 64 MiB, RSS shows that as a spike in its phase, and batch 35 is recorded. If
    that batch is as usual, the spike is reported with it. If it is far higher too, the run has changed for good, and
    its exact figures stand for both. RSS is then no good measure, since a heap that grows takes more than its tensors
    do.

    `RetainedMemory` follows what attributes hold and what grows out of a census's reach. Both are added to the peaks.
    """

    def __init__(self, trainer: Trainer, report_peak: PeakCallback, process: ProcessMemory, guard: Guard) -> None:
        self.is_exact = True
        self._trainer = trainer
        self._report_peak = report_peak
        self._process = process
        self._guard = guard
        self._schedule = RecordingSchedule()
        self._retained = RetainedMemory(trainer, process)
        self._spikes = SpikeDetector()
        # Lightning's PyTorchProfiler starts and stops on a schedule of its own, so nothing is recorded beside it.
        self._has_lightning_profiler = is_a(trainer.profiler, "PyTorchProfiler")  # type: ignore[attr-defined]

        self._running: _RunningBatch | None = None
        self._hooks: HooksMeasurement | None = None
        self._latest_recording: Recording | None = None
        """Kept for `close`: an exception can come between any two lines, and a lost recording would grow for ever."""
        self._last_reported: _RunningBatch | None = None
        """The last batch that was reported, if it went by reference and another like it need not be reported."""
        self._previous_batch_was_recorded = False
        self._unconfirmed_spikes: dict[str, int] = {}
        """The spikes that RSS showed in the last batch, by phase, to be reported unless the next has them too."""
        self._spiking_kind = ""
        """The kind of the batch that had those spikes."""
        self._usual_peak_bytes = 0
        """The peak that the last batch would have had without those spikes."""

        self._highest_bytes = 0
        """The highest peak since `take_reserved_bytes` was last called."""
        self._most_rss_bytes = 0
        """The size to which the process could grow, as last read from the host."""
        self._most_rss_expiry_time = 0.0

    def begin_batch(self, batch: BatchInfo, data: Any) -> None:
        reference = self._schedule.reference_for(batch)
        if reference is None:
            running = self._begin_recorded_batch(batch, data)
        else:
            running = _RunningBatch(batch, reference, reference.start_bytes + self._retained.attribute_bytes, {})
        self._running = running
        running.start_rss_bytes = self._process.restart()
        running.highest_rss_bytes = running.start_rss_bytes

    def _begin_recorded_batch(self, batch: BatchInfo, data: Any) -> _RunningBatch:
        start_time = time.perf_counter()
        census = Census(_CPU)
        census.add_training_state(self._trainer)
        census.add(data, whole_storages=False)
        self._retained.update(census)
        running = _RunningBatch(batch, reference=None, start_bytes=census.total_bytes, high_rss_by_phase={}, data=data)
        running.recording = self._start_recording(census)
        if running.recording is None:
            running.census_peaks = {}
        running.start_cost_seconds = time.perf_counter() - start_time
        return running

    def _start_recording(self, census: Census) -> Recording | None:
        """Return a new recording, or None if the profiler is in use or does not work."""
        if self._has_lightning_profiler or profiler_is_active():
            return None
        self._latest_recording = self._guard.run("Recording the CPU allocator", Recording, self._trainer, census)
        return self._latest_recording

    def read_peak(self, phase: str | None, *live_values: Any) -> None:
        high_rss_bytes = self._process.new_high_bytes()
        running = self._running
        if running is None:
            # A loop starts or ends, so no batch like the last one follows.
            self._report_spikes()
        if phase is None:
            return
        if running is None:
            # Outside a batch, only a checkpoint is measured here. `end_hooks` measures the hooks.
            if live_values:
                self._report(phase, take_census(self._trainer, _CPU, *live_values).total_bytes)
            return

        if high_rss_bytes is not None:
            running.high_rss_by_phase[phase] = high_rss_bytes
            running.highest_rss_bytes = high_rss_bytes
        elif phase not in running.high_rss_by_phase:
            running.high_rss_by_phase[phase] = None

        if running.recording is not None:
            running.recording.end_phase(phase)
        elif running.census_peaks is not None:
            keep_highest(running.census_peaks, phase, take_census(self._trainer, _CPU, *live_values).total_bytes)

    def end_batch(self, phase: str, *live_values: Any) -> None:
        self.read_peak(phase, *live_values)
        running = self._running
        if running is None:
            return
        self._running = None
        if running.info.kind == "train":
            self._retained.batches_since_update += 1

        if running.reference is None:
            peaks = self._end_recorded_batch(running, live_values)
            self._last_reported = None
            follows_a_spike = bool(self._unconfirmed_spikes) and running.info.kind == self._spiking_kind
            if follows_a_spike and is_spike(max(peaks.values()), self._usual_peak_bytes):
                self._unconfirmed_spikes.clear()
                # The heap takes some batches to settle, as it does at the start of a run.
                self._schedule.start_again(running.info.kind)
                self._spikes.expect_unsettled_heap(running.info.kind, max(peaks.values()) + running.heap_bytes)
            self._report_spikes()
        else:
            self._previous_batch_was_recorded = False
            # Most batches end here: they are like the last one reported, whose peaks are already in the window.
            last = self._last_reported
            if last is not None and last.reference is running.reference:
                has_same_phases = len(last.high_rss_by_phase) == len(running.high_rss_by_phase)
                if has_same_phases and running.highest_rss_bytes < last.highest_rss_bytes + SMALLEST_SPIKE_BYTES:
                    return
            peaks = self._peaks_by_reference(running, running.reference)
            self._last_reported = running

        non_tensor_bytes = running.highest_rss_bytes - max({**peaks, **self._unconfirmed_spikes}.values())
        self._spikes.add_batch(running.info.kind, running.start_rss_bytes, non_tensor_bytes)
        for measured_phase, peak_bytes in peaks.items():
            self._report(measured_phase, peak_bytes)

    def _end_recorded_batch(self, running: _RunningBatch, live_values: tuple[Any, ...]) -> dict[str, int]:
        """Return the peaks of a batch that has no reference, and make the batch the reference for others."""
        start_time = time.perf_counter()
        result = None
        if running.recording is not None:
            result = running.recording.finish()
        if result is None:
            peaks = self._approximate_peaks(running)
        else:
            peaks = result.peaks
            running.heap_bytes = result.heap_bytes
            if self._previous_batch_was_recorded and running.info.kind == "train":
                self._note_unreachable_growth(running, result, live_values)
        self._previous_batch_was_recorded = result is not None

        attribute_bytes = self._retained.attribute_bytes
        reference = ReferenceBatch(
            peaks={phase: peak_bytes - attribute_bytes for phase, peak_bytes in peaks.items()},
            start_bytes=running.start_bytes - attribute_bytes,
        )
        # Recording slows the allocations about as much as reading the events back takes, so the cost is doubled.
        overhead_seconds = running.start_cost_seconds + time.perf_counter() - start_time
        self._schedule.add(running.info, reference, 2 * overhead_seconds)
        return peaks

    def _note_unreachable_growth(
        self, running: _RunningBatch, result: RecordingResult, live_values: tuple[Any, ...]
    ) -> None:
        """Note how much of the memory that a recorded batch has left behind is missing from a new census."""
        end_bytes = take_census(self._trainer, _CPU, running.data, *live_values).total_bytes
        reachable_growth_bytes = end_bytes - running.start_bytes
        self._retained.unreachable_growths_bytes.append(result.net_bytes - reachable_growth_bytes)

    def _approximate_peaks(self, running: _RunningBatch) -> dict[str, int]:
        """Return peaks without the allocator's events: the census at each phase's end, or the rise in RSS if more."""
        self.is_exact = False
        census_peaks = running.census_peaks or {}
        # In the first batch of a kind, RSS mostly shows libraries being paged in.
        uses_rss = self._spikes.has_seen(running.info.kind)
        peaks = {}
        for phase, high_rss_bytes in running.high_rss_by_phase.items():
            peak_bytes = max(census_peaks.get(phase, 0), running.start_bytes)
            if uses_rss and high_rss_bytes is not None:
                rise_bytes = high_rss_bytes - running.start_rss_bytes
                peak_bytes = max(peak_bytes, running.start_bytes + rise_bytes)
            peaks[phase] = peak_bytes
        return peaks

    def _peaks_by_reference(self, running: _RunningBatch, reference: ReferenceBatch) -> dict[str, int]:
        """Return the reference's peaks for the phases that ran, and hold back any spikes that RSS shows."""
        attribute_bytes = self._retained.attribute_bytes
        peaks = {}
        for phase in running.high_rss_by_phase:
            if phase in reference.peaks:
                peaks[phase] = reference.peaks[phase] + attribute_bytes
            else:
                peaks[phase] = reference.start_bytes + attribute_bytes
                self._schedule.record_next_batch()

        spikes = self._spikes.find_spikes(
            running.info.kind,
            running.high_rss_by_phase,
            start_rss_bytes=running.start_rss_bytes,
            start_bytes=running.start_bytes,
            usual_peak_bytes=max(peaks.values()),
        )
        if spikes:
            self._unconfirmed_spikes = spikes
            self._spiking_kind = running.info.kind
            self._usual_peak_bytes = max(peaks.values())
            self._schedule.record_next_batch()
        return peaks

    def _report_spikes(self) -> None:
        while self._unconfirmed_spikes:
            self._report(*self._unconfirmed_spikes.popitem())

    def begin_hooks(self, *, record_allocations: bool) -> None:
        unfinished = self._hooks
        if unfinished is not None:
            self._hooks = None
            unfinished.cancel()
        recording = None
        if record_allocations and self._schedule.request_hook_recording():
            recording = self._start_recording(take_census(self._trainer, _CPU))
        self._hooks = HooksMeasurement(self._trainer, self._process, recording)

    def end_hooks(self, phase: str, arrived_bytes: int = 0) -> None:
        hooks = self._hooks
        if hooks is None:
            return
        self._hooks = None
        peak_bytes = hooks.finish(arrived_bytes, only_if_risen=phase == HOOKS)
        if peak_bytes is not None:
            self._report(phase, peak_bytes)

    def _report(self, phase: str, reachable_peak_bytes: int) -> None:
        peak_bytes = reachable_peak_bytes + self._retained.unreachable_bytes
        self._highest_bytes = max(self._highest_bytes, peak_bytes)
        self._report_peak(phase, peak_bytes)

    def retained_bytes(self) -> int:
        self._retained.update(Census(_CPU))
        # The new figures change the peaks of batches that go by reference, so the next one must be reported.
        self._last_reported = None
        return self._retained.attribute_bytes + self._retained.unreachable_bytes

    def take_reserved_bytes(self) -> int:
        """Return the highest peak since the last call. The CPU allocator has no cache, so it holds only the tensors."""
        # A new window starts here, and must get the peaks of the next batch.
        self._last_reported = None
        highest_bytes = self._highest_bytes
        self._highest_bytes = 0
        return highest_bytes

    def room_bytes(self, reserved_bytes: int) -> int:
        """Return the host's available memory when RSS was at its highest, which says more than `reserved_bytes`."""
        if time.perf_counter() > self._most_rss_expiry_time:
            self._most_rss_bytes = host_memory().available_bytes + self._process.current_bytes()
            self._most_rss_expiry_time = time.perf_counter() + _HOST_REFRESH_SECONDS
        return self._most_rss_bytes - self._process.highest_bytes()

    def close(self) -> None:
        recording = self._latest_recording
        self._latest_recording = None
        self._running = None
        self._hooks = None
        if recording is not None:
            recording.finish()
