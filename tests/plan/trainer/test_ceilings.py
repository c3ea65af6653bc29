"""What stops "maximize" before the device's memory does."""

import lightning.pytorch as pl
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_memsize import MemSizeCallback
from tests.plan.trainer.runs import Net, Stream, dataset, memsize_warnings, run, scaler, trainer_with, weights


class Same(Dataset):
    def __init__(self, sample, count):
        self.sample, self.count = sample, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.sample

    def __getitems__(self, indices):
        return [self.sample] * len(indices)


class Mean(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def maximized(net, loader, steps):
    callback = MemSizeCallback(action="maximize", verbose=False)
    with memsize_warnings() as warned:
        trainer_with(callback, accelerator="cuda", max_steps=steps).fit(Mean(net), loader)
    assert callback.estimate.fits and not warned, warned
    return callback.estimate.batch_size, " ".join(callback.estimate.notes)


@pytest.mark.cuda(card="L4", mib=4096)
def test_attention_takes_65535_rows():
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    size, notes = maximized(layer, DataLoader(Same(torch.ones(4, 16), 200_000), 32), steps=1)
    assert size == 65_535 and "fused attention" in notes


@pytest.mark.cuda(card="H100")
def test_an_image_has_no_more_elements_than_32_bits_can_index():
    net = nn.Sequential(nn.Conv2d(1, 16, 1), nn.Upsample(scale_factor=16, mode="bilinear"))
    size, notes = maximized(net, DataLoader(Same(torch.ones(1, 16, 16), 200_000), 32), steps=1)
    assert size == (2**31 - 1) // (16 * 256 * 256) and "2**31" in notes


@pytest.mark.cuda(card="H100", mib=4_000_000)
@pytest.mark.parametrize("workers", [0, 4])
def test_the_host_holds_the_batches_that_are_ready(workers):
    sample = torch.ones(1024, 1024)
    size, notes = maximized(nn.Linear(1024, 1), DataLoader(Same(sample, 10**6), 1, num_workers=workers), steps=0)
    assert 1 < size * (2 * workers + 1) < psutil.virtual_memory().total / sample.nbytes
    assert "kept from growing further by the" in notes


def test_max_batch_size_caps_what_maximize_grows_to():
    callback = scaler(64, "maximize", max_batch_size=24)
    module, _ = run(lambda: (Net(), DataLoader(dataset(), 4)), callback)
    assert module.sizes == [24, 24, 16] and "by max_batch_size" in " ".join(callback.estimate.notes)


@pytest.mark.parametrize("action", ["scale", "maximize"])
@pytest.mark.parametrize("data", [dataset, Stream])
def test_a_batch_above_max_batch_size_is_cut_and_stays_the_same(action, data):
    plain, _ = run(lambda: (Net(), DataLoader(data(), 32)))
    module, _ = run(lambda: (Net(), DataLoader(data(), 32)), scaler(64, action, max_batch_size=12))
    assert module.sizes == [11, 11, 10] * 2
    torch.testing.assert_close(weights(module), weights(plain), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"action": "maximize", "max_batch_size": 0}, "max_batch_size"), ({"max_batch_size": 8}, "has no effect")],
)
def test_a_max_batch_size_that_cannot_be_meant_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        MemSizeCallback(**options)
