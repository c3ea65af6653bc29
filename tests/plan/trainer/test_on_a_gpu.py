"""Verdicts in live runs on the emulated GPU, where the truth is whether the real allocator gets through."""

import itertools
import random

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback, estimate
from lightning_memsize.calibration import NCCL_GROWTH_BYTES
from lightning_memsize.monitor import run, window
from tests import null_gpu
from tests.memory.parallel import emulated
from tests.truth import QUIET

GIB = 2**30
OUTSIDE = {}


class Language(pl.LightningModule):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(192, 6, 768, batch_first=True)
        self.net = nn.Sequential(nn.Embedding(12_000, 192), layer, nn.Linear(192, 12_000))

    def training_step(self, tokens):
        loss = F.cross_entropy(self.net(tokens).flatten(0, 1), tokens.flatten())
        return loss + OUTSIDE["teacher"](loss.detach().expand(1, 4096)).sum() if OUTSIDE else loss

    def validation_step(self, tokens):
        self.training_step(tokens)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def padded(lengths, batch_size):
    samples = [torch.zeros(length, dtype=torch.long) for length in lengths]
    return DataLoader(samples, batch_size, collate_fn=lambda batch: nn.utils.rnn.pad_sequence(batch, True))


def maximized(train, validation=None, **options):
    callback = MemSizeCallback(action="maximize", verbose=False, **options)
    settings = {"accelerator": "cuda", "num_sanity_val_steps": 2, "limit_val_batches": 3 if validation else 0}
    pl.Trainer(**{**QUIET, **settings}, max_epochs=2, callbacks=[callback]).fit(Language(), train, validation)
    assert callback.estimate.fits
    return callback


@pytest.mark.cuda(mib=3500)
@pytest.mark.parametrize("validation_size", [13, 37, 59])
@pytest.mark.slow
def test_validation_of_another_size_leaves_gaps_that_are_allowed_for(validation_size):
    callback = maximized(padded([256] * 400, 8), padded([256] * 300, validation_size))
    assert max(callback.measured.values()) > 0.6 * callback.estimate.budget_bytes


@pytest.mark.cuda(mib=3500)
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_batches_of_changing_length_survive(seed):
    rng = random.Random(seed)
    callback = maximized(padded([min(int(rng.lognormvariate(5, 0.5)) + 1, 448) for _ in range(1500)], 8))
    assert any("expandable_segments:True" in note for note in callback.estimate.notes)


@pytest.mark.cuda(mib=4096)
@pytest.mark.parametrize("holder", ["dataset", "teacher"])
@pytest.mark.slow
def test_what_the_process_holds_for_the_run_is_counted_and_is_no_leftover(holder):
    rows = torch.zeros(256, GIB // 8 // 256 if holder == "dataset" else 256, dtype=torch.long)
    rows = rows.cuda() if holder == "dataset" else rows
    if holder == "teacher":
        layers = (nn.Linear(4096, 4096, device="cuda") for _ in range(16))
        OUTSIDE["teacher"] = nn.Sequential(*layers).requires_grad_(False)
    callback = maximized(DataLoader(rows[:, :256], 8))
    assert callback.estimate.breakdown["buffers"] == pytest.approx(GIB, rel=0.01)
    assert callback.estimate.peak_bytes == pytest.approx(max(callback.measured.values()), rel=0.02)


@pytest.mark.cuda(mib=6000)
@pytest.mark.slow
def test_a_budget_is_never_more_than_is_free():
    null_gpu.occupy(2 * GIB)
    result = maximized(padded([256] * 400, 8), budget="90%").estimate
    assert result.budget_bytes == (6000 - 2048 - 500) * 2**20
    assert any("less than the one that was given" in note for note in result.notes)


@pytest.mark.cuda(count=4)
@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_shards_and_nccl_are_counted_once(name, monkeypatch):
    monkeypatch.setattr(window, "_WAIT_SECONDS", 0)  # The other ranks do not exist.
    monkeypatch.setattr(window, "_LAST_WAIT_SECONDS", 0)
    monkeypatch.setattr(run, "warn", (warned := []).append)
    callback = MemSizeCallback(verbose=False)
    emulated.train(emulated.fsdp2() if name == "fsdp2" else emulated.Run(pl.strategies.DDPStrategy), [callback])
    assert callback.estimate.breakdown["buffers"] < 2**20
    assert callback.estimate.overhead["nccl"] == NCCL_GROWTH_BYTES
    # Whether NCCL's watchdog lets go of DDP's first buckets in time is a matter of chance.
    late_bytes = callback.estimate.breakdown["communication"] if name == "ddp" else 0
    peak_bytes, measured_bytes = callback.estimate.peak_bytes, max(callback.measured.values())
    assert 0.98 * peak_bytes < measured_bytes < min(1.02 * peak_bytes + late_bytes, callback.estimate.required_bytes)
    assert warned == []


def test_a_counter_is_rehearsed_and_stays_where_it_was():
    class Counting(Language):
        def training_step(self, tokens):
            return super().training_step(tokens) * next(self.steps)

    module = Counting()
    module.steps = itertools.count(1)
    assert estimate(module, torch.zeros(2, 8, dtype=torch.long)).method == "traced"
    assert next(module.steps) == 1
