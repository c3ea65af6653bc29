"""Each test fails when a private Lightning name in _compat/lightning_steps.py stops meaning what we rely on."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeWarning, estimate
from lightning_memsize._compat import lightning_steps
from lightning_memsize._compat.classes import package_of
from lightning_memsize.micro_batches.snapshot import copies_of, put_back
from tests.plan.trainer.runs import Net, dataset, trainer_with
from tests.rehearsal.cases import Lit, mlp, rows, squared
from tests.truth import QUIET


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

    real = Module()
    by_hand = Module()
    options = {**QUIET, "max_epochs": 1, "accumulate_grad_batches": 2, "limit_val_batches": 0}
    package.Trainer(**options).fit(real, Data())
    trainer = package.Trainer(**options)
    assert package_of(trainer) is package_of(by_hand) is package
    lightning_steps.attach(trainer, by_hand, Data(), torch.device("cpu"), batches=100)
    trainer.strategy.setup_optimizers(trainer)
    for index in range(4):
        lightning_steps.set_batch_index(trainer, index)
        lightning_steps.train_on(trainer, lightning_steps.transfer(trainer, torch.ones(2), 0), index, index)
    assert torch.equal(by_hand.weight, real.weight)
    assert trainer.num_training_batches == 100
    assert lightning_steps.infer_on(trainer, "validation_step", torch.ones(2), (0,)) == 2


def test_entry_point_callbacks_come_from_one_function(package, monkeypatch):
    callback = package.Callback()
    monkeypatch.setattr(*lightning_steps.entry_point_loader(package), lambda *args: [callback])
    assert callback in package.Trainer(**QUIET).callbacks


@pytest.mark.parametrize("name", ["_construct_storage_from_data_pointer", "_parse_dispatch_key"])
@pytest.mark.forks
def test_a_release_without_a_private_name_costs_only_the_trace(name, monkeypatch):
    monkeypatch.delattr(torch._C, name)
    module = Lit(mlp(), squared)
    with pytest.warns(MemSizeWarning, match=name) as caught:
        result = estimate(module, rows(8))
    assert (len(caught), result.method, result.fits) == (1, "partial", None)
    assert result.breakdown["gradients"] == sum(weight.nbytes for weight in module.parameters())


def test_the_placeholder_for_no_optimizer_is_left_out():
    trainer = pl.Trainer(**QUIET, max_steps=1)
    with pytest.warns(UserWarning, match="no optimizer"):
        trainer.fit(Lit(mlp(), squared, lambda *args, **kwargs: None), iter([rows(1)]))
    assert (len(trainer.optimizers), lightning_steps.real_optimizers(trainer)) == (1, [])


def test_the_parts_of_a_closure_run_one_by_one_and_logs_can_be_put_back():
    seen = []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            for reduce in ("mean", "sum", "max"):
                self.log(reduce, batch.mean(), on_step=False, on_epoch=True, reduce_fx=reduce)
            return {"loss": self.weight * batch.sum(), "size": len(batch)}

        def on_before_backward(self, loss):
            seen.append(lightning_steps.running_hook(self))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    def make(original, kwargs, *args):
        closure = original(kwargs, *args)
        parts = lightning_steps.StepParts(trainer, closure, kwargs)

        def run():
            before = copies_of(lightning_steps.logged_state(lightning_steps.results_of(trainer)))
            parts.step(parts.batch + 100)
            put_back(before)
            result = parts.result_of(parts.step(parts.batch[:3]))
            seen.append(parts.zero_grad is not None and parts.zero_grad() is None)
            parts.backward(result.closure_loss)
            return result

        closure.closure = run
        return closure

    module = Module()
    trainer = pl.Trainer(**QUIET, max_epochs=1, accumulate_grad_batches=2)
    owner, name = lightning_steps.closure_maker(trainer)
    setattr(owner, name, partial(make, getattr(owner, name)))
    trainer.fit(module, DataLoader(torch.arange(4.0).repeat(2), 4))
    assert module.weight.item() == -3 and seen == [True, "on_before_backward", False, "on_before_backward"]
    assert {name: value.item() for name, value in trainer.callback_metrics.items()} == {"mean": 1, "sum": 2, "max": 1}


def test_hooks_are_called_through_two_functions(monkeypatch):
    called_hooks = []

    def record(original, trainer, hook, *args, **kwargs):
        called_hooks.append(hook)
        return original(trainer, hook, *args, **kwargs)

    for owner, name in lightning_steps.hook_callers(pl):
        monkeypatch.setattr(owner, name, partial(record, getattr(owner, name)))
    trainer_with().fit(Net(), DataLoader(dataset(), 64))
    assert called_hooks.count("on_before_backward") == 2


def test_log_takes_its_defaults_from_the_hook_that_we_name():
    class Module(Net):
        def training_step(self, batch):
            with lightning_steps.logging_from(self, "on_train_epoch_end"):
                self.log("size", float(len(batch[0])))
            assert lightning_steps.running_hook(self) == "training_step"
            return self.loss(batch)

    trainer = trainer_with()
    trainer.fit(Module(), DataLoader(dataset(6), 4))
    # From the step, the last value would be logged. From the epoch's end, it is the mean over the samples.
    assert trainer.callback_metrics["size"].item() == pytest.approx((4 * 4 + 2 * 2) / 6)


def test_saving_hyperparameters_adds_only_internals(package):
    class Module(package.LightningModule):
        def __init__(self, width=1):
            super().__init__()
            self.save_hyperparameters()
            self.count = 0

    other_names = vars(Module()).keys() - lightning_steps.module_internals(package)
    # `_hparams_name` is a string or None, so it holds nothing that a step could change.
    assert other_names - {"_hparams_name"} == {"count"}
