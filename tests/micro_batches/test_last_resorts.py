"""Runs on the emulated GPU in which one sample fits only if nothing is in its way."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback, MemSizeWarning, is_rehearsing
from lightning_memsize.monitor import window
from tests.null_gpu.one_rank import OneRank
from tests.truth import QUIET

MIB = 2**20


class Scratching(pl.LightningModule):
    """Takes scratch memory that no rehearsal sees, in MiB by the index of the batch."""

    def __init__(self, width, scratch):
        super().__init__()
        self.layer, self.scratch = nn.Linear(width, width), scratch

    def training_step(self, batch, index):
        if not is_rehearsing():
            torch.empty(self.scratch.get(index, 0) * MIB, dtype=torch.uint8, device=self.device)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(module, **settings):
    callback = MemSizeCallback(action="scale", verbose=False)
    trainer = pl.Trainer(**{**QUIET, "accelerator": "cuda", **settings}, max_epochs=1, callbacks=[callback])
    trainer.fit(module, DataLoader(torch.zeros(24, module.layer.in_features), 2))
    return trainer


@pytest.mark.filterwarnings("ignore:The memory prediction was off")
@pytest.mark.cuda(card="L4", mib=2600)
@pytest.mark.slow
def test_state_that_has_settled_in_a_large_segment_is_moved_out_of_the_way():
    # The optimizer's moments are made while the first scratch's segment is in the cache, and so inside it.
    module = Scratching(2048, {0: 1000, 5: 1500})
    with pytest.warns(MemSizeWarning, match="out of memory"):
        trainer = fit(module)
    state = trainer.optimizers[0].state[module.layer.weight]
    assert trainer.global_step == 12 and state["step"] == 12 and state["exp_avg"].shape == (2048, 2048)


@pytest.mark.cuda(card="L4", mib=8000, count=2, lag=True)
@pytest.mark.parametrize("accumulation", [1, 3])
def test_ddps_first_buckets_are_gone_once_it_has_rebuilt_them(monkeypatch, accumulation):
    monkeypatch.setattr(window, "_WAIT_SECONDS", 0)
    monkeypatch.setattr(window, "_LAST_WAIT_SECONDS", 0)
    levels = {}

    class Watched(Scratching):
        def training_step(self, batch, index):
            levels[index] = torch.cuda.memory_allocated()
            return super().training_step(batch, index)

    fit(Watched(4096, {}), devices=2, strategy="ddp", plugins=[OneRank(2)], accumulate_grad_batches=accumulation)
    # The weights, their gradients, the buckets and two moments take 64 MiB each.
    assert levels[accumulation] < 5.5 * 64 * MIB
