"""Small real runs for the monitor's tests."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import Logger
from torch import nn

from lightning_memsize import MemSizeCallback
from lightning_memsize.callback import _IDLE
from lightning_memsize.monitor.run import MonitoredPlan
from lightning_memsize.result import Estimate
from tests.truth import QUIET, loader_of

MIB = 1 << 20


class Net(pl.LightningModule):
    def __init__(self, width=32, optimizer=torch.optim.Adam):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.optimizer_class = optimizer

    def loss(self, batch):
        return self.layers(batch).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), lr=1e-3)


class Rows(Logger):
    """A logger that keeps what it is given."""

    name = "rows"
    version = 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, params):
        pass

    def steps(self, key):
        return [step for step, row in self.rows if key in row]

    def series(self, key):
        return {step: row[key] for step, row in self.rows if key in row}


def batches(count, rows=8):
    return loader_of(torch.ones(rows, 32), count)


def trainer_with(*callbacks, **options):
    return pl.Trainer(**{**QUIET, "max_epochs": 1, "callbacks": list(callbacks), **options})


class Unplanned(MemSizeCallback):
    """Only measures, against the estimate that it is given."""

    plan_fields = {}

    def setup(self, trainer, pl_module, stage):
        given = self.estimate
        super().setup(trainer, pl_module, stage)
        self._preflight.close()
        self._preflight, self.estimate, self._monitor.plan = _IDLE, given, MonitoredPlan(given, **self.plan_fields)


def monitor(estimate=None, **options):
    callback = Unplanned(**{"verbose": False, **options})
    callback.estimate = estimate
    return callback


def fit(module, train, validation=None, callback=None, **options):
    callback = callback or monitor()
    trainer_with(callback, **options).fit(module, train, validation)
    return callback


def planned(phases, **fields):
    peak = max(phases.values())
    defaults = {"budget_bytes": 1 << 40, "fits": True, "method": "traced", "notes": (), "batch_size": 8}
    return Estimate(peak, peak, peak, phases=phases, breakdown={"parameters": peak}, **{**defaults, **fields})
