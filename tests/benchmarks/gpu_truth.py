"""What a real `Trainer.fit` takes, by torch's own counters. This file shares no code with the package."""

import copy
import gc
from contextlib import contextmanager

import lightning.pytorch as pl
import torch

from tests.truth import QUIET, loader_of

PHASES = ("forward", "backward", "optimizer", "validation")


class CudaMeter:
    accelerator = "cuda"

    def start(self, phase):
        """End the running phase and begin the next."""
        peak_bytes = torch.cuda.max_memory_allocated() - self.leftover_bytes
        self.peaks[self.phase] = max(self.peaks.get(self.phase, 0), peak_bytes)
        self.reserved_bytes = max(self.reserved_bytes, torch.cuda.max_memory_reserved())
        torch.cuda.reset_peak_memory_stats()
        self.phase = phase

    @contextmanager
    def running(self):
        self.clear()
        self.phase, self.peaks, self.reserved_bytes = "setup", {}, 0
        self.leftover_bytes = torch.cuda.memory_allocated()  # cuDNN's dropout state outlives its run.
        yield
        self.start("setup")

    def clear(self):
        """As near to a new process as torch allows."""
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    @contextmanager
    def limited(self, limit_bytes):
        """Yields the budget that an estimator must be told, because it cannot find the limit for itself."""
        self.clear()
        total_bytes = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min((limit_bytes + torch.cuda.memory_reserved()) / total_bytes, 1.0))
        try:
            yield None
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


class CpuMeter:
    """For trying the recorder out. It reads the CPU allocator's events, and cannot make a run fail."""

    accelerator = "cpu"

    def start(self, phase):
        with torch.profiler.record_function(f"phase {phase}"):
            pass

    @contextmanager
    def running(self):
        gc.collect()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
            yield
        phase, level, self.peaks = "setup", 0, {}
        for event in sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
            if event.name().startswith("phase "):
                phase = event.name().split()[1]
            elif event.name() == "[memory]":
                level += event.nbytes()
            self.peaks[phase] = max(self.peaks.get(phase, 0), level)
        self.reserved_bytes = max(self.peaks.values())

    @contextmanager
    def limited(self, limit_bytes):
        yield limit_bytes


class PhaseMarks(pl.Callback):
    def __init__(self, meter):
        self.meter = meter

    def on_train_batch_start(self, *args):
        self.meter.start("forward")

    def on_before_backward(self, *args):
        self.meter.start("backward")

    def on_before_optimizer_step(self, *args):
        self.meter.start("optimizer")

    def on_train_batch_end(self, *args):
        self.meter.start("between")

    def on_validation_batch_start(self, *args):
        self.meter.start("validation")

    def on_validation_end(self, *args):
        self.meter.start("between")


def fit(meter, case, module, batch, callback):
    """Train a copy of the module. Returns whether it got through without running out of memory."""
    # GradScaler skips steps until its scale has come down, and until then the optimizer has no state.
    steps = (12 if case.precision == "16-mixed" else 4) * case.accumulate
    options = {"precision": case.precision, "accumulate_grad_batches": case.accumulate, "callbacks": [callback]}
    trainer = pl.Trainer(**{**QUIET, "accelerator": meter.accelerator}, devices=1, max_epochs=1, **options)
    try:
        trainer.fit(copy.deepcopy(module), loader_of(batch, steps), loader_of(batch, 1))
    except RuntimeError as error:
        # The second is how a convolution reports that no plan's workspace could be allocated.
        if not isinstance(error, torch.OutOfMemoryError) and "unable to find an engine" not in str(error):
            raise
        return False
    return True


def measure(meter, case, module, batch):
    """The peaks of a run with nothing of ours in it, or None if the device is too small for it."""
    with meter.running():
        survived = fit(meter, case, module, batch, PhaseMarks(meter))
    phases = {phase: meter.peaks.get(phase) for phase in PHASES}
    peaks = {"peak_bytes": max(meter.peaks.values()), "reserved_bytes": meter.reserved_bytes, "phases": phases}
    return peaks if survived else None
