"""What "scale" adds to a step in which nothing is cut: python -m tests.benchmarks.uncut

Whole fits differ by more than that from one to the next. So in one fit on the emulated GPU, every other batch bypasses
the micro-batches, and the medians of the two kinds are compared. Monitoring is in both.
"""

import itertools
import statistics
import time
from unittest import mock

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback
from lightning_memsize.micro_batches import runner
from lightning_memsize.plan.trainer.batches import LiveBatches
from tests.benchmarks.accuracy import table
from tests.benchmarks.speed import quiet
from tests.null_gpu.server import Emulator
from tests.plan.trainer.runs import trainer_with

STEPS, LENGTHS = 2000, 40


class Language(pl.LightningModule):
    def __init__(self, layers):
        super().__init__()
        blocks = (nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(layers))
        self.net = nn.Sequential(nn.Embedding(100, 64), *blocks, nn.Linear(64, 100))
        ends = []
        self.ends = lambda: ends

    def training_step(self, batch):
        self.log("loss", loss := self.net(batch["input_ids"]).mean())
        return loss

    def on_train_batch_end(self, *args):
        self.ends().append(time.perf_counter())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


def microseconds(layers):
    """Return the time of a bypassed step, what the others take beyond that, and how much of it is for choosing."""
    quiet()
    module, choosing = Language(layers), []
    closures, before_batch = runner._Closures.__call__, LiveBatches.before_batch

    def make_closure(self, make, *args):
        return make(*args) if len(module.ends()) % 2 else closures(self, make, *args)

    def choose(*args):
        if not len(module.ends()) % 2:
            start = time.perf_counter()
            before_batch(*args)
            choosing.append(time.perf_counter() - start)

    names = ("input_ids", "attention_mask", "labels")
    batches = [dict.fromkeys(names, torch.ones(8, 20 + at // 2 % LENGTHS, dtype=torch.long)) for at in range(STEPS)]
    trainer = trainer_with(MemSizeCallback(action="scale", verbose=False), accelerator="gpu")
    with (
        mock.patch.object(runner._Closures, "__call__", make_closure),
        mock.patch.object(LiveBatches, "before_batch", choose),
    ):
        trainer.fit(module, DataLoader(batches, batch_size=None))
    steps = [end - start for start, end in itertools.pairwise(module.ends())]
    bypassed, scaled = statistics.median(steps[::2]), statistics.median(steps[1::2])
    return [round(1e6 * seconds) for seconds in (bypassed, scaled - bypassed, statistics.median(choosing))]


if __name__ == "__main__":
    from tests.benchmarks import uncut  # Under its own name, by which the emulator finds the function.

    with Emulator() as emulator:
        rows = [[str(each) for each in (layers, *emulator.call(uncut.microseconds, layers))] for layers in (0, 3)]
    print(table(["transformer layers", "the step, µs", "added", "of that, choosing"], rows))
