"""Each test fails when a private Lightning name in _compat/lightning_steps.py stops meaning what we rely on."""

import importlib
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeWarning, estimate
from lightning_memsize._compat import lightning_steps
from lightning_memsize._compat import lightning_steps as shell
from lightning_memsize._compat.classes import package_of
from tests.rehearsal.cases import Lit, mlp, rows, squared
from tests.truth import QUIET


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def package(request):
    return importlib.import_module(request.param)


def test_steps_by_hand_match_a_real_fit(package):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(2))

        def training_step(self, batch, batch_idx):
            return (self.weight * batch).square().sum() * (batch_idx + 1)

        def validation_step(self, batch):
            return batch.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    class Data(package.LightningDataModule):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=None)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch * 2

    real, by_hand = Module(), Module()
    options = {**QUIET, "max_epochs": 1, "accumulate_grad_batches": 2, "limit_val_batches": 0}
    package.Trainer(**options).fit(real, Data())
    trainer = package.Trainer(**options)
    assert package_of(trainer) is package_of(by_hand) is package
    shell.attach(trainer, by_hand, Data(), torch.device("cpu"), batches=100)
    trainer.strategy.setup_optimizers(trainer)
    for index in range(4):
        shell.set_batch_index(trainer, index)
        shell.train_on(trainer, shell.transfer(trainer, torch.ones(2), 0), index, index)
    assert torch.equal(by_hand.weight, real.weight)
    assert trainer.num_training_batches == 100
    assert shell.infer_on(trainer, "validation_step", torch.ones(2), (0,)) == 2


def test_entry_point_callbacks_come_from_one_function(package, monkeypatch):
    callback = package.Callback()
    monkeypatch.setattr(*shell.entry_point_loader(package), lambda *args: [callback])
    assert callback in package.Trainer(**QUIET).callbacks


@pytest.mark.parametrize("name", ["_construct_storage_from_data_pointer", "_parse_dispatch_key"])
def test_a_release_without_a_private_name_costs_only_the_trace(name, monkeypatch):
    monkeypatch.delattr(torch._C, name)
    module = Lit(mlp(), squared)
    with pytest.warns(MemSizeWarning, match=name) as caught:
        result = estimate(module, rows(8))
    assert (len(caught), result.method, result.fits) == (1, "partial", None)
    assert result.breakdown["gradients"] == sum(weight.nbytes for weight in module.parameters())


def test_the_placeholder_for_no_optimizer_is_left_out():
    trainer = importlib.import_module("lightning.pytorch").Trainer(**QUIET, max_steps=1)
    with pytest.warns(UserWarning, match="no optimizer"):
        trainer.fit(Lit(mlp(), squared, lambda *args, **kwargs: None), iter([rows(1)]))
    assert (len(trainer.optimizers), shell.real_optimizers(trainer)) == (1, [])


def test_a_closure_over_pieces_clears_once_and_logs_are_weighed_by_piece():
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            self.log("mean", batch.mean(), on_step=False, on_epoch=True)
            return {"loss": self.weight * batch.sum(), "size": len(batch)}

        def on_train_batch_end(self, outputs, *args):
            self.outputs = outputs

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    def run(batch, step):
        for index, piece in enumerate(batch.split(3)):
            lightning_steps.weigh_logs_by(trainer, piece)
            loss, extra = step(piece, index == 0)
        return loss, extra

    module, trainer = Module(), pl.Trainer(**QUIET, max_epochs=1)
    owner, name = lightning_steps.closure_maker(trainer)
    setattr(owner, name, partial(lightning_steps.closure_over_pieces, run, getattr(owner, name)))
    trainer.fit(module, DataLoader(torch.arange(4.0).repeat(2), 4))
    assert (module.weight.item(), module.outputs["size"], trainer.callback_metrics["mean"].item()) == (-12, 1, 1.5)
