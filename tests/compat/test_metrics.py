"""Each test fails when a private name of torchmetrics in _compat/metrics.py stops meaning what we rely on."""

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from lightning_memsize._compat import metrics
from tests.plan.trainer.runs import Net, dataset, trainer_with


def test_lightning_logs_a_metrics_step_value():
    class Logging(Net):
        def training_step(self, batch):
            assert self.total(torch.tensor(2.0)) == metrics.step_value_of(self.total) == 2
            with metrics.with_step_value(self.total, torch.tensor(7.0)):
                self.log("total", self.total)
            assert metrics.step_value_of(self.total) == 2
            return self.loss(batch)

    module = Logging()
    module.total = torchmetrics.SumMetric()
    trainer = trainer_with()
    trainer.fit(module, DataLoader(dataset(), 32))
    assert trainer.callback_metrics["total"] == 7


def test_a_local_metric_asks_no_other_rank():
    metric = torchmetrics.SumMetric(dist_sync_fn=pytest.fail, distributed_available_fn=lambda: True)
    metric.update(1)
    metrics.local_and_empty(metric).update(2)
    assert metric.compute() == 2
