"""Small modules whose step is given as a function, and the two figures that tests compare."""

import lightning.pytorch as pl
import torch
from torch import nn

from lightning_memsize import estimate
from tests.truth import fit_peak, fresh


class Lit(pl.LightningModule):
    def __init__(self, net, step, optimizer=torch.optim.AdamW):
        super().__init__()
        self.net, self.step, self.make_optimizer = net, step, optimizer

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    def configure_optimizers(self):
        return self.make_optimizer([weight for weight in self.parameters() if weight.requires_grad], lr=1e-4)


def mlp(width=128, hidden=512, outputs=128):
    return nn.Sequential(
        nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, outputs)
    )


def squared(module, batch):
    return module.net(batch).square().mean()


def rows(count=1024, width=128):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(0))


def error_of(make, batch, copy=fresh, steps=3, **options):
    """The estimate, and its relative error against the CPU allocator over a real fit."""

    def seeded():
        torch.manual_seed(0)
        return make()

    result = estimate(seeded(), batch, **options)
    assert result.method == "traced", result.notes
    truth = fit_peak(seeded, batch, copy=copy, steps=steps, **options)
    return result, result.peak_bytes / truth - 1
