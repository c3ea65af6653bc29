"""The callback's options, its verdicts, and what it does when it fails itself."""

import copy
import os
import pickle
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

from lightning_memsize import MemoryBudgetError, MemSizeCallback, is_rehearsing
from lightning_memsize.plan import estimator
from lightning_memsize.plan.search import assessment
from lightning_memsize.plan.trainer import preflight, workloads
from tests.plan.trainer.runs import (
    Net,
    Steps,
    Validated,
    batch_of,
    budget_for,
    dataset,
    memsize_warnings,
    scaler,
    trainer_with,
)
from tests.truth import QUIET, fit_peak


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"action": "shrink"}, "'scale'"),
        ({"budget": 0.9}, "90%"),
        ({"budget": "24"}, "24GiB"),
        ({"device": "A1000000"}, "A1000000"),
        ({"device": 0}, "cuda:0"),
        ({"verbose": "no"}, "True or False"),
        ({"layers": -1}, "0 or more"),
        ({"scan_items": 2.5}, "whole number"),
        ({"scan_seconds": 0}, "above zero"),
        ({"example_batch": DataLoader([1])}, "one batch"),
    ],
)
def test_wrong_options_are_refused_with_what_would_be_right(options, hint):
    with pytest.raises((TypeError, ValueError), match=hint):
        MemSizeCallback(**options)


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
def test_the_estimate_is_printed_once_before_setup_and_matches_the_allocator(package, capsys):
    class Module(Steps, package.LightningModule):
        def configure_optimizers(self):
            if not is_rehearsing():
                self.printed = capsys.readouterr().out
            return super().configure_optimizers()

    module, callback = Module(), MemSizeCallback(action=" Warn ", layers=2)
    with memsize_warnings() as warned:
        trainer = package.Trainer(**QUIET, max_epochs=1, callbacks=callback)
        trainer.fit(module, DataLoader(dataset(96), 32))
    assert module.printed.strip() == callback.estimate.report(layers=2)
    assert "Fits" not in capsys.readouterr().out and not warned
    assert callback.estimate.peak_bytes == pytest.approx(fit_peak(Net, batch_of(32)), rel=0.01)
    assert not callback.estimate.advice and "setup" not in vars(trainer.strategy)


@pytest.mark.forks
def test_the_verdict_is_printed_once_and_before_the_advice_is_worked_out(capsys, monkeypatch):
    def printed():
        callback = MemSizeCallback(action="raise", budget="1000B")
        with pytest.raises(MemoryBudgetError):
            trainer_with(callback).fit(Net(), DataLoader(dataset(), 32))
        return capsys.readouterr().out, callback.estimate

    out, estimate = printed()
    assert estimate.advice and out == estimate.report() + "\n"

    monkeypatch.setattr(assessment, "fixes_for", lambda *args, **kwargs: os._exit(3))
    assert printed()[0].splitlines()[0] == out.splitlines()[0]


def test_warn_says_by_how_much_and_trains(capsys):
    module, callback = Net(), scaler(8, "warn")
    with memsize_warnings() as warned:
        trainer_with(callback).fit(module, DataLoader(dataset(), 32))
    assert len(warned) == 1 and "short by" in warned[0] and "batch_size=8, accumulate_grad_batches=4" in warned[0]
    assert module.sizes == [32, 32] and not capsys.readouterr().out


@pytest.mark.slow
def test_raise_stops_before_the_weights_move():
    module, trainer = Net(), trainer_with(scaler(4, "raise"), precision="64-true")
    with pytest.raises(MemoryBudgetError, match="short by"):
        trainer.fit(module, DataLoader(dataset(), 32))
    assert module.net[0].weight.dtype == torch.float32 and not trainer.optimizers
    assert "setup" not in vars(trainer.strategy)


def test_a_stream_that_will_not_fit_is_stopped_before_its_first_batch():
    module = Net()
    with pytest.raises(MemoryBudgetError, match="Batch size 32"):
        trainer_with(scaler(8, "raise")).fit(module, iter([batch_of(32)]))
    assert not module.sizes


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
@pytest.mark.parametrize("stream", [False, True])
def test_each_stage_gets_its_inference_estimate(stage, stream):
    callback = MemSizeCallback(verbose=False)
    loaders = [
        iter([batch_of(8)]) if stream else DataLoader(dataset(8), 8) for _ in range(1 if stage == "predict" else 2)
    ]
    getattr(trainer_with(callback), stage)(Validated(), loaders)
    assert (callback.estimate.method, callback.estimate.stage, callback.estimate.batch_size) == ("traced", stage, 8)
    assert callback.estimate.breakdown.get("gradients", 0) == 0


def test_a_named_gpu_is_planned_for_from_a_cpu_trainer():
    callback = MemSizeCallback(device="a100 80gb", budget="50%", verbose=False)
    with memsize_warnings() as warned:
        trainer_with(callback).fit(Net(), DataLoader(dataset(), 8))
    assert callback.estimate.device == "A100-80GB" and callback.estimate.fits and not warned
    assert 39 < callback.estimate.budget_bytes / 2**30 < 41


@pytest.mark.parametrize("action", ["warn", "raise", "scale", "maximize"])
def test_a_step_that_cannot_be_traced_warns_once_and_trains(action, capsys):
    class Untraceable(Net):
        def loss(self, batch):
            if is_rehearsing():
                raise NotImplementedError("needs the real thing")
            return super().loss(batch)

    module, callback = Untraceable(), MemSizeCallback(action=action)
    with memsize_warnings() as warned:
        trainer_with(callback).fit(module, DataLoader(dataset(), 32))
    assert len(warned) == 1 and "needs the real thing" in warned[0]
    assert (callback.estimate.method, callback.estimate.fits, module.sizes) == ("partial", None, [32, 32])
    assert capsys.readouterr().out.count("Cannot tell") == 1


def test_state_made_in_on_fit_start_is_rehearsed_at_the_first_batch():
    class Late(Net):
        def on_fit_start(self):
            self.scale = torch.ones(1)

        def loss(self, batch):
            return super().loss(batch) * self.scale.sum()

    callback = MemSizeCallback(verbose=False)
    with memsize_warnings() as warned:
        trainer_with(callback).fit(Late(), DataLoader(dataset(), 32))
    assert callback.estimate.method == "traced" and not warned


def test_a_step_that_takes_the_iterator_is_planned_but_not_scaled():
    class Pulling(Net):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0], 0)

    module, callback = Pulling(), MemSizeCallback(verbose=False)
    trainer_with(callback).fit(module, DataLoader(dataset(), 32))
    assert module.sizes == [32, 32] and callback.estimate.fits

    module = Pulling()
    with memsize_warnings() as warned:
        callback = MemSizeCallback(verbose=False, action="scale", budget=callback.estimate.required_bytes - 1)
        trainer_with(callback).fit(module, DataLoader(dataset(), 32))
    assert len(warned) == 1 and "dataloader_iter" in warned[0]
    assert module.sizes == [32, 32]


@pytest.mark.parametrize(
    ("owner", "name"), [(preflight, "resolve_target"), (workloads, "workload_of"), (estimator, "summarise")]
)
def test_a_failure_of_our_own_gives_a_partial_estimate_and_one_warning(owner, name, monkeypatch):
    def broken(*args, **kwargs):
        raise AttributeError("a private name is gone")

    module, callback = Net(), MemSizeCallback(action="scale")
    monkeypatch.setattr(owner, name, broken)
    with memsize_warnings() as warned:
        trainer_with(callback).fit(module, DataLoader(dataset(), 32))
    assert len(warned) == 1 and "a private name is gone" in warned[0]
    assert (callback.estimate.method, callback.estimate.fits, module.sizes) == ("partial", None, [32, 32])


@pytest.mark.parametrize("hook", ["setup", "on_train_batch_end"])
def test_no_patch_is_left_after_an_exception(hook):
    def fail(*args, **kwargs):
        if not is_rehearsing():
            raise KeyError("the user's own")

    module, trainer = Net(), trainer_with(scaler(8))
    module.batch_size = 32
    setattr(module, hook, fail)
    with pytest.raises(KeyError, match="the user's own"):
        trainer.fit(module, DataLoader(dataset(), 32))
    for owner in (trainer.strategy, trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop):
        assert not {"setup", "setup_data", "process_dataloader"} & set(vars(owner))
    assert module.batch_size == 32


def test_one_instance_for_each_trainer():
    class Subclass(MemSizeCallback):
        pass

    with pytest.raises(ValueError, match="only one MemSizeCallback"):
        trainer_with(MemSizeCallback(), Subclass()).fit(Net(), DataLoader(dataset(), 32))


class Pickling(Net):
    """Spawned loader workers get the whole Trainer when their dataset or collate function refers to it."""

    def train_dataloader(self):
        self.copies = pickle.loads(pickle.dumps(self.trainer)).callbacks[0], copy.deepcopy(self.trainer.callbacks[0])
        return DataLoader(dataset(32), 32)


def test_the_trainer_can_be_pickled_in_a_scaled_run():
    module, callback = Pickling(), scaler(10)
    trainer_with(callback).fit(module)
    assert module.sizes == [8] * 4
    assert all(each.estimate == callback.estimate for each in module.copies)


class Configured(Net):
    def train_dataloader(self):
        return DataLoader(dataset(length=32), 64)


@pytest.mark.parametrize("written", ["{bytes}", "{bytes} B", "{bytes:e}"])
def test_from_a_lightning_cli_yaml_file(written, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("run.yaml").write_text(f"""
trainer:
  callbacks:
    - class_path: lightning_memsize.MemSizeCallback
      init_args:
        action: scale
        budget: {written.format(bytes=budget_for(32, length=32))}
        device: cpu
        scan_seconds: 1
""")
    defaults = {**QUIET, "max_epochs": 1}
    cli = LightningCLI(
        Configured, args=["fit", "-c", "run.yaml"], trainer_defaults=defaults, seed_everything_default=False
    )
    assert (cli.model.sizes, cli.trainer.accumulate_grad_batches) == ([32, 32], 1)
    assert "action: scale" in Path("config.yaml").read_text()


def test_every_hook_is_one_that_lightning_calls():
    hooks = {name for name in vars(MemSizeCallback) if not name.startswith("_")}
    assert hooks <= set(vars(pl.Callback)) & set(vars(pytorch_lightning.Callback))
