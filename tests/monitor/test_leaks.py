import random
import re
from collections import deque
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import CatMetric

from lightning_memsize.errors import MemSizeWarning
from lightning_memsize.monitor.diagnosis.leaks import LeakWatch
from tests.monitor.runs import MIB, Net, batches, fit

KEPT = []


class Keeping(Net):
    def __init__(self, keep):
        super().__init__(optimizer=torch.optim.SGD)
        self.keep = keep
        self.outputs = []
        self.metric = CatMetric()

    def training_step(self, batch, batch_idx):
        output = self.layers(batch)
        self.keep(self, output)
        return output.sum()


def leak_warning(keep, **options):
    with pytest.warns(MemSizeWarning) as caught:
        callback = fit(Keeping(keep), batches(200, rows=512), **options)
    (message,) = [str(item.message) for item in caught if issubclass(item.category, MemSizeWarning)]
    return message, callback


def assert_no_leak(module, loader, **options):
    """No warning comes, although the watch did look at the level throughout the run."""
    with mock.patch.object(LeakWatch, "_take_reading", autospec=True, side_effect=LeakWatch._take_reading) as looks:
        fit(module, loader, **options)
    assert looks.call_count >= 7


@pytest.mark.parametrize(
    ("keep", "blame"),
    [
        (lambda self, output: self.outputs.append(output), "self.outputs holds .* keep their autograd graph"),
        (lambda self, output: self.outputs.append({"y": output.detach()}), "self.outputs holds .* no autograd graph"),
        (lambda self, output: self.metric.update(output.detach().flatten()), r"self.metric.value .*self.metric.reset"),
    ],
)
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_leak_is_named_once_with_its_rate(keep, blame, accelerator):
    message, callback = leak_warning(keep, accelerator=accelerator, devices=1)
    assert re.search(rf"grows by 64.0 KiB per step.* about [\d,]+ steps. {blame}", message)
    assert callback.measured["forward"] > 10 * MIB


def test_a_scalar_whose_graph_holds_the_memory_is_named():
    message, _ = leak_warning(lambda self, output: self.outputs.append(output.exp().mean()))
    assert re.search(r"grows by 64.0 KiB per step.*self.outputs holds .* keep their autograd graph", message)


def test_a_global_is_named():
    try:
        message, _ = leak_warning(lambda self, output: KEPT.append(output.detach().repeat(16, 1)))
    finally:
        KEPT.clear()
    assert "KEPT holds" in message


def test_a_list_that_each_epoch_clears_is_no_leak():
    class Clearing(Keeping):
        def on_train_epoch_end(self):
            self.outputs.clear()

    # Each look at the level falls one step later in an epoch of this length.
    assert_no_leak(
        Clearing(lambda self, output: self.outputs.append(output.detach())), batches(24, rows=2048), max_epochs=9
    )


def test_a_deque_that_is_still_filling_is_no_leak():
    module = Keeping(lambda self, output: self.outputs.append(output.detach()))
    module.outputs = deque(maxlen=300)
    assert_no_leak(module, batches(200, rows=512))


def test_a_bounded_buffer_is_no_leak():
    def keep(self, output):
        self.outputs = [*self.outputs[-99:], output.detach()]

    assert_no_leak(Keeping(keep), batches(200, rows=256))


@pytest.mark.parametrize("order", [list, sorted])
def test_variable_lengths_are_no_leak(order):
    def keep(self, output):
        self.outputs = output.detach().repeat(64, 1)

    rows = order(random.Random(0).choices(range(1, 400), k=200))
    assert_no_leak(Keeping(keep), DataLoader(rows, batch_size=None, collate_fn=lambda count: torch.ones(count, 32)))


def test_a_running_total_is_named():
    def keep(self, output):
        self.total = getattr(self, "total", 0) + output.repeat(16, 1).exp().mean()

    assert "graph is kept by self.total" in leak_warning(keep)[0]


class Collecting(Keeping):
    def __init__(self, clears):
        super().__init__(lambda self, output: self.outputs.append(output.detach()))
        self.clears = clears

    def on_train_epoch_end(self):
        if self.clears:
            self.outputs.clear()


def test_a_list_that_a_long_epoch_clears_is_no_leak():
    assert_no_leak(Collecting(clears=True), batches(200, rows=512), max_epochs=2)


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_list_that_an_epoch_hook_names_and_keeps_is_a_leak(epochs):
    with pytest.warns(MemSizeWarning, match="self.outputs holds"):
        fit(Collecting(clears=False), batches(200, rows=512), max_epochs=epochs)


def test_a_list_that_is_cleared_through_a_helper_is_no_leak():
    class Delegating(Collecting):
        def forget(self):
            self.outputs.clear()

        def on_train_epoch_end(self):
            self.forget()

    assert_no_leak(Delegating(clears=True), batches(200, rows=512), max_epochs=2)


def test_a_metric_that_lightning_resets_is_no_leak():
    class Mean(CatMetric):
        def compute(self):
            return super().compute().mean()

    def keep(self, output):
        self.metric.update(output.detach().flatten())
        self.log("mean", self.metric, on_step=False, on_epoch=True)

    module = Keeping(keep)
    module.metric = Mean()
    assert_no_leak(module, batches(200, rows=512), max_epochs=2)
