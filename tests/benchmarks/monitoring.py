"""What monitoring costs: python -m tests.benchmarks.monitoring"""

import gc
import logging
import statistics
import tempfile
import time
import tracemalloc
import warnings
from dataclasses import dataclass

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_memsize import MemSizeCallback
from tests.monitor.runs import Net, batches, trainer_with
from tests.truth import loader_of

WARM_UP_STEPS = 10


@dataclass(frozen=True)
class Overhead:
    step_ms: float
    """Without the callback."""
    slower_pct: float
    """Mean over pairs of whole fits, with and without."""
    error_pct: float
    """Its standard error, which is the machine's noise."""
    in_hooks_us: float
    """Time inside the callback's hooks in each step. Noise hardly moves it."""


class Transformer(Net):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.TransformerEncoder(layer, 4))


class Clock(Callback):
    """Times the steps after the first ten, and the share of that spent in another callback's hooks."""

    def __init__(self, watched):
        self.hook_seconds = 0.0
        for name in dir(Callback) if watched else ():
            if name.startswith("on_") and getattr(type(watched), name) is not getattr(Callback, name):
                setattr(watched, name, self.timed(getattr(watched, name)))

    def timed(self, hook):
        def call(*args, **kwargs):
            start = time.perf_counter()
            hook(*args, **kwargs)
            self.hook_seconds += time.perf_counter() - start

        return call

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == WARM_UP_STEPS:
            self.start, self.hook_seconds = time.perf_counter(), 0.0

    def on_train_epoch_end(self, trainer, pl_module):
        self.seconds, self.in_hooks = time.perf_counter() - self.start, self.hook_seconds


def timed_fit(callback, rows, steps):
    torch.manual_seed(0)
    clock = Clock(callback)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_with(clock, *filter(None, [callback]), logger=CSVLogger(folder))
        trainer.fit(Transformer(), loader_of(torch.randn(rows, 32, 32), WARM_UP_STEPS + steps))
    return clock


def step_overhead(*, step_ms=24, steps=100, pairs=40):
    """Fits of a small transformer whose batch is sized so that a step takes about `step_ms`."""
    rows = 8
    for _ in range(3):
        seconds = min(timed_fit(None, rows, 20).seconds for _ in range(3)) / 20
        rows = max(1, round(rows * step_ms / (1000 * seconds)))
    plain, watched = [], []
    for index in range(2 * pairs):
        # ABBA order, so that a drift in the machine's speed falls on both alike.
        if index % 4 in (1, 2):
            watched.append(timed_fit(MemSizeCallback(verbose=False), rows, steps))
        else:
            plain.append(timed_fit(None, rows, steps))
    slower = [100 * (one.seconds / other.seconds - 1) for one, other in zip(watched, plain, strict=True)]
    return Overhead(
        step_ms=1000 * statistics.median(clock.seconds for clock in plain) / steps,
        slower_pct=statistics.mean(slower),
        error_pct=statistics.stdev(slower) / pairs**0.5,
        in_hooks_us=1e6 * statistics.median(clock.in_hooks for clock in watched) / steps,
    )


def own_memory(*, steps=10_000, points=5):
    """Bytes held by objects that the package's code allocated, by step."""
    held = {}

    class Weighing(Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            if trainer.global_step % (steps // points) == 0:
                gc.collect()
                ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/lightning_memsize/*")])
                held[trainer.global_step] = sum(trace.size for trace in ours.traces)

    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_with(MemSizeCallback(verbose=False), Weighing(), logger=CSVLogger(folder))
        tracemalloc.start()
        try:
            trainer.fit(Net(), batches(steps))
        finally:
            tracemalloc.stop()
    return held


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print(step_overhead())
    print(own_memory())
