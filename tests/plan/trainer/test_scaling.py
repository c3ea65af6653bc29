"""action="scale" and "maximize" against the same run without the callback."""

import math
import os

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from packaging.version import Version
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from lightning_memsize import MemoryBudgetError, MemSizeCallback, estimate, is_rehearsing
from tests.plan.trainer.runs import (
    RESIZED,
    ROOM,
    Net,
    Steps,
    Stream,
    Validated,
    assert_same_experiment,
    batch_of,
    budget_for,
    dataset,
    memsize_warnings,
    run,
    scaler,
    trainer_with,
    uncuttable,
)


class Data(pl.LightningDataModule):
    def __init__(self, batch_size=32, samples=64, collate=None):
        super().__init__()
        self.batch_size, self.data, self.collate = batch_size, dataset(samples), collate

    def train_dataloader(self):
        return DataLoader(self.data, self.batch_size, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(self.data, self.batch_size)


class HparamsData(pl.LightningDataModule):
    def __init__(self, batch_size=32):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(dataset(), self.hparams.batch_size, shuffle=True)


class BuiltInSetup(Data):
    def setup(self, stage):
        self.loader = super().train_dataloader()

    def train_dataloader(self):
        return self.loader


class OwnsItsData(Net):
    def __init__(self, batch_size=32):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(dataset(), self.hparams.batch_size, shuffle=True, drop_last=True)

    def loss(self, batch):
        return super().loss([batch[0].view(self.hparams.batch_size, 16, 4), batch[1]])


class OwnSignature(DataLoader):
    def __init__(self, data, rows):
        super().__init__(data, batch_size=rows, shuffle=True)


class Doubling(DataLoader):
    def __iter__(self):
        for inputs, targets in super().__iter__():
            yield inputs * 2, targets


class Reversed:
    """A batch sampler that is none of torch's, and has no `batch_size`."""

    def __init__(self, samples, rows):
        self.batches = [list(range(start, min(start + rows, samples))) for start in range(0, samples, rows)]

    def __iter__(self):
        return reversed(self.batches)

    def __len__(self):
        return len(self.batches)


class Paired(Net):
    def training_step(self, batch, batch_idx):
        assert len(batch["b"][0]) == math.ceil(len(batch["a"][0]) / 2)
        return super().training_step(batch["a"], batch_idx) + batch["b"][1].mean() * self.net[2].bias.sum()


def pair():
    return {"a": DataLoader(dataset(), 32), "b": DataLoader(dataset(32), 16)}


KINDS = {
    "datamodule": lambda: (Net(), Data()),
    "datamodule hparams": lambda: (Net(), HparamsData()),
    "from_datasets": lambda: (Net(), pl.LightningDataModule.from_datasets(dataset(), batch_size=32)),
    "built in setup": lambda: (Net(), BuiltInSetup()),
    "module hparams": lambda: (OwnsItsData(), None),
    "passed to fit": lambda: (Net(), DataLoader(dataset(), 32, shuffle=True)),
    "subclass": lambda: (Net(), OwnSignature(dataset(), 32)),
    "subclass with __iter__": lambda: (Net(), Doubling(dataset(), 32, shuffle=True)),
    "batch_sampler": lambda: (
        Net(),
        DataLoader(dataset(), batch_sampler=BatchSampler(RandomSampler(range(64)), 32, False)),
    ),
    "custom batch_sampler": lambda: (Net(), DataLoader(dataset(), batch_sampler=Reversed(64, 32))),
    "dict": lambda: (Paired(), pair()),
    "CombinedLoader": lambda: (Paired(), CombinedLoader(pair(), "min_size")),
}


# Their two loaders have different sizes, so that their batches cannot be cut.
PAIRS = ("dict", "CombinedLoader")


@pytest.mark.parametrize("kind", KINDS)
def test_scaling_gives_the_weights_of_the_unscaled_run(kind):
    _, trainer = assert_same_experiment(KINDS[kind], is_resized=kind in PAIRS, max_epochs=2)
    assert trainer.accumulate_grad_batches == (4 if kind in PAIRS else 1)


@pytest.mark.parametrize("kind", KINDS)
def test_maximize_resizes_every_kind_of_loader(kind):
    size = 12 if kind in PAIRS else 48
    callback = scaler(size, "maximize", max_batch_size=size)
    module, trainer = run(KINDS[kind], callback)
    assert module.sizes == [size] * (64 // size) + [64 % size] * (kind != "module hparams")
    assert trainer.accumulate_grad_batches == 1
    assert f"effective batch changed from 32 to {size}" in callback.estimate.notes[0]


def test_maximize_cuts_a_batch_that_is_too_large_already():
    plain, _ = run(KINDS["datamodule"])
    module, trainer = run(KINDS["datamodule"], scaler(ROOM, "maximize"))
    assert module.sizes == [8] * 8 and module.order == plain.order and trainer.global_step == 2


@pytest.mark.slow
def test_a_loader_is_resized_if_its_batches_do_not_fit_by_themselves():
    class Light(Net):
        def loss(self, batch):
            return super().loss([batch[0][:, :1], batch[1]])

    budget = estimate(Light(), batch_of(8, length=4096), accumulate_grad_batches=2).required_bytes + 4096
    with memsize_warnings() as warned:
        callback = MemSizeCallback(action="scale", budget=budget, verbose=False)
        module, trainer = run(lambda: (Light(), DataLoader(dataset(length=4096), 32)), callback)
    assert module.sizes == [8] * 8 and trainer.accumulate_grad_batches == 4
    assert len(warned) == 1 and RESIZED in warned[0]


@pytest.mark.parametrize(("action", "size", "collate"), [("scale", 8, uncuttable), ("maximize", 64, None)])
def test_what_runs_once_for_each_batch_of_a_resized_loader_is_named(action, size, collate):
    class Hooked(Net):
        def on_train_batch_start(self, *args):
            pass

    class Average(pl.Callback):
        def on_train_batch_end(self, *args):
            pass

    with memsize_warnings() as warned:
        run(lambda: (Hooked(), Data(collate=collate)), scaler(size, action), Average())
    assert len(warned) == 1 and "`on_train_batch_start`" in warned[0] and "`Average.on_train_batch_end`" in warned[0]
    assert ("collate_fn" in warned[0]) == (action == "scale")


@pytest.mark.parametrize(
    ("samples", "loader", "options"),
    [
        (75, {}, {}),
        (65, {}, {"accumulate_grad_batches": 2}),
        (90, {"drop_last": True}, {}),
        (72, {"generator": True}, {}),
        (75, {"num_workers": 1, "persistent_workers": True}, {}),
        (160, {}, {"limit_train_batches": 3, "val_check_interval": 2}),
        (160, {}, {"limit_train_batches": 0.5}),
        (160, {}, {"val_check_interval": 0.3}),
        (100, {}, {"val_check_interval": 4}),
        (100, {}, {"val_check_interval": 2}),
        (100, {}, {"val_check_interval": 3, "check_val_every_n_epoch": None}),
        (160, {}, {"max_steps": 7}),
        (64, {}, {"reload_dataloaders_every_n_epochs": 1}),
        (96, {}, {"overfit_batches": 2}),
    ],
    ids=str,
)
def test_short_batches_and_settings_that_count_batches_mean_what_they_did(samples, loader, options):
    def make():
        extra = {"generator": torch.Generator().manual_seed(3)} if "generator" in loader else loader
        return (
            Validated(),
            DataLoader(dataset(samples), 32, shuffle=True, collate_fn=uncuttable, **extra),
            DataLoader(dataset(8), 4),
        )

    module, _ = assert_same_experiment(make, is_resized=True, max_epochs=2, **options)
    assert set(module.eval_sizes) == {4}


@pytest.mark.parametrize("counting", ["estimated", "loader", "loader over accumulation", "every other step"])
def test_schedules_and_learning_rates_stay_the_same(counting):
    class Scheduled(Net):
        def configure_optimizers(self):
            trainer = self.trainer
            rate = 0.002 * trainer.datamodule.batch_size
            if counting.startswith("loader"):
                steps = len(trainer.datamodule.train_dataloader()) * trainer.max_epochs
                steps //= trainer.accumulate_grad_batches if "accumulation" in counting else 1
            else:
                steps = trainer.estimated_stepping_batches
            optimizer = torch.optim.SGD(self.parameters(), lr=rate)
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
            frequency = 2 if counting == "every other step" else 1
            return [optimizer], [{"scheduler": schedule, "interval": "step", "frequency": frequency}]

    make = lambda: (Scheduled(), Data(samples=128, collate=uncuttable))  # noqa: E731
    _, trainer = assert_same_experiment(make, is_resized=True, max_epochs=2)
    assert trainer.lr_scheduler_configs[0].scheduler.total_steps == 8


@pytest.mark.slow
def test_a_prime_size_is_cut_exactly_and_else_takes_the_nearest_split():
    assert_same_experiment(lambda: (Net(), DataLoader(dataset(72), 37)), 13, fitting=16)
    callback = scaler(10)
    with memsize_warnings() as warned:
        module, trainer = run(lambda: (Net(), DataLoader(dataset(72), 37, collate_fn=uncuttable)), callback)
    assert (set(module.sizes), trainer.accumulate_grad_batches) == ({9}, 4)
    assert len(warned) == 1 and "effective batch changed from 37 to 36" in warned[0]
    assert "from 37 to 36" in callback.estimate.notes[0]


class Normed(Net):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(1)

    def loss(self, batch):
        return (self.norm(self.net(batch[0]).mean(1))[:, 0] - batch[1]).square().mean()


@pytest.mark.slow
def test_batch_norm_is_named_and_never_left_with_one_sample():
    with memsize_warnings() as warned:
        module, _ = run(lambda: (Normed(), DataLoader(dataset(41), 32)), scaler(ROOM))
    assert module.sizes == [8, 8, 8, 8, 9]
    assert len(warned) == 1 and "BatchNorm" in warned[0]
    module, _ = run(lambda: (Normed(), DataLoader(dataset(41), 2)), scaler(10, "maximize"))
    assert module.sizes == [9, 9, 9, 9, 5]


@pytest.mark.parametrize(("fitting", "expected"), [(20, [20, 20, 20, 4]), (500, [64])])
def test_maximize_grows_no_further_than_the_dataset(fitting, expected):
    callback = scaler(fitting, "maximize")
    module, _ = run(lambda: (Validated(), Data(batch_size=4)), callback, val_check_interval=16)
    assert module.sizes == expected
    assert set(module.eval_sizes) == {4}
    assert not estimate(Net(), batch_of(max(expected) + 1), budget=callback.estimate.budget_bytes).fits or expected == [
        64
    ]


def test_a_run_that_fits_is_left_alone():
    loader = DataLoader(dataset(), 32)
    _, trainer = run(lambda: (Net(), loader), scaler(64))
    assert trainer.train_dataloader is loader and trainer.accumulate_grad_batches == 1


@pytest.mark.slow
def test_validation_is_sized_on_its_own_batches():
    callback = scaler(12)
    loaders = DataLoader(dataset(), 8), [DataLoader(dataset(256), 128), DataLoader(dataset(256), 64)]
    module, trainer = run(lambda: (Validated(), *loaders), callback, limit_val_batches=1)
    assert set(module.sizes) == {8} and trainer.accumulate_grad_batches == 1
    assert sum(module.eval_sizes) == 128 + 64 and 1 < max(module.eval_sizes) < 32
    assert callback.estimate.fits


@pytest.mark.slow
def test_test_and_predict_are_sized_on_their_own_batches():
    class Writer(BasePredictionWriter):
        indices = ()

        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
            self.indices += (batch_indices,)

    module, writer = Net(), Writer()
    callback = MemSizeCallback(action="scale", budget=budget_for(18, stage="test"), verbose=False)
    trainer = trainer_with(callback, writer, limit_test_batches=1)
    trainer.test(module, DataLoader(dataset(128), 64), verbose=False)
    assert module.eval_sizes == [16] * 4 and list(callback.estimate.phases) == ["test"]
    predictions = trainer.predict(module, DataLoader(dataset(), 64))
    assert torch.equal(torch.cat(predictions), dataset().tensors[1])
    assert list(writer.indices) == [list(range(64))]


@pytest.mark.filterwarnings(f"ignore:.*{RESIZED}")
@pytest.mark.parametrize("data", [lambda: Data(collate=uncuttable), lambda: BuiltInSetup(collate=uncuttable), None])
@pytest.mark.slow
def test_a_second_fit_does_not_compound(data):
    module, data = (Net(), data()) if data else KINDS["CombinedLoader"]()
    trainer = trainer_with(scaler(8), limit_train_batches=1)
    trainer.fit(module, data)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, data)
    assert (trainer.accumulate_grad_batches, trainer.global_step) == (4, 2)
    another = trainer_with(scaler(16), limit_train_batches=1)
    another.fit(module, data)
    assert module.sizes == [8] * 8 + [16] * 2 and another.accumulate_grad_batches == 2
    trainer_with(limit_train_batches=1).fit(module, data)
    assert module.sizes[10:] == [32]


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: (Manual(), Data()), "manual optimization"),
        (lambda: (Manual(), DataLoader(Stream(), 32)), "manual optimization"),
        (lambda: (Net(), DataLoader([[*batch_of(32), torch.ones(3)]] * 2, batch_size=None)), "cannot be cut"),
    ],
)
@pytest.mark.slow
def test_where_scaling_would_be_wrong_it_names_the_size_to_set(make, cause):
    callback = scaler(8)
    with memsize_warnings() as warned:
        module, trainer = run(make, callback)
    assert module.sizes == [32, 32] and trainer.accumulate_grad_batches == 1
    assert len(warned) == 1 and cause in warned[0] and "batch_size=8" in warned[0] and "short by" in warned[0], warned
    assert callback.estimate.fits is False and callback.estimate.batch_size == 32


@pytest.mark.parametrize("action", ["scale", "maximize"])
@pytest.mark.parametrize("loader", [DataLoader(dataset(), 32), DataLoader(Stream(), 32)], ids=["map", "stream"])
@pytest.mark.parametrize("budget", [2048, "20KiB"])
@pytest.mark.slow
def test_when_no_size_fits_the_run_stops(action, loader, budget):
    module = Net()
    with pytest.raises(MemoryBudgetError, match="No batch size helps"):
        trainer_with(MemSizeCallback(action=action, budget=budget, verbose=False)).fit(module, loader)
    assert not module.sizes


def test_accumulation_goes_back_when_the_real_loader_cannot_be_resized():
    class TwoFaced(Data):
        def train_dataloader(self):
            return DataLoader(Stream(), 32) if os.getpid() == self.real_process else super().train_dataloader()

        def setup(self, stage):
            super().setup(stage)
            self.real_process = os.getpid()

    with memsize_warnings() as warned:
        module, trainer = run(lambda: (Net(), TwoFaced()), callback := scaler(64, "maximize"), limit_train_batches=1)
    assert (module.sizes, trainer.accumulate_grad_batches, trainer.datamodule.batch_size) == ([32], 1, 32)
    assert any("goes back to 32" in text for text in warned)
    assert callback.state_dict()["batch_size"] == 32


def test_a_loader_that_is_reloaded_at_another_size_keeps_the_proportion():
    class Shrinking(Data):
        def train_dataloader(self):
            return DataLoader(
                self.data, self.batch_size // (self.trainer.current_epoch + 1), shuffle=True, collate_fn=uncuttable
            )

    options = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}
    module, _ = assert_same_experiment(lambda: (Net(), Shrinking()), is_resized=True, **options)
    assert module.sizes == [8] * 8 + [4] * 16


@pytest.mark.filterwarnings(f"ignore:.*{RESIZED}")
@pytest.mark.slow
def test_a_learning_rate_search_before_fit_does_not_compound():
    module, data, trainer = Net(), Data(collate=uncuttable), trainer_with(scaler(8))
    Tuner(trainer).lr_find(module, data, num_training=2, update_attr=False)
    trainer.fit(module, data)
    assert (set(module.sizes), trainer.accumulate_grad_batches, trainer.global_step) == ({8}, 4, 2)


@pytest.mark.slow
def test_a_step_that_needs_its_size_is_not_scaled():
    class Fixed(Net):
        def loss(self, batch):
            return super().loss([batch[0].view(32, 16, 4), batch[1]])

    with memsize_warnings() as warned:
        module, _ = run(lambda: (Fixed(), Data()), scaler(8))
    assert module.sizes == [32, 32]
    assert len(warned) == 1 and "fails at other sizes" in warned[0]


@pytest.mark.slow
def test_a_validation_step_that_cannot_be_traced_does_not_stop_scaling():
    class Untraceable(Net):
        def validation_step(self, batch, batch_idx):
            if is_rehearsing():
                raise NotImplementedError("only for real")

    with memsize_warnings() as warned:
        module, _ = run(lambda: (Untraceable(), Data()), scaler(ROOM))
    assert set(module.sizes) == {8}
    assert len(warned) == 1 and "only for real" in warned[0]


def test_an_example_batch_is_planned_for_and_shorter_ones_are_cut_less():
    callback = scaler(ROOM, example_batch=batch_of(32, length=32))
    module, trainer = run(KINDS["passed to fit"], callback)
    assert callback.estimate.batch_size == 4 and set(module.sizes) == {8} and trainer.global_step == 2


@pytest.mark.parametrize("every", [1, 50])
def test_the_choice_is_logged_once(every):
    class Rows(CSVLogger):
        rows = ()

        def log_metrics(self, metrics, step=None):
            self.rows += ((step, metrics),)

    logger = Rows(".")
    run(KINDS["datamodule"], scaler(ROOM), logger=logger, log_every_n_steps=every)
    choice = {"memsize/batch_size": 8, "memsize/accumulate_grad_batches": 4}
    assert [row for row in logger.rows if "memsize/batch_size" in row[1]] == [(0 if every == 1 else 1, choice)]


def test_scaling_under_the_other_namespace():
    class Other(Steps, pytorch_lightning.LightningModule):
        def train_dataloader(self):
            return DataLoader(dataset(), 32, shuffle=True)

    assert_same_experiment(lambda: (Other(),), package=pytorch_lightning)


@pytest.mark.filterwarnings(f"ignore:.*{RESIZED}")
def test_a_schedule_from_the_length_of_the_trainers_loader():
    class Scheduled(Net):
        def configure_optimizers(self):
            self.trainer.fit_loop.setup_data()
            self.steps = len(self.trainer.train_dataloader) // self.trainer.accumulate_grad_batches
            return super().configure_optimizers()

    module = Scheduled()
    trainer_with(scaler(8)).fit(module, DataLoader(dataset(64), 32, collate_fn=uncuttable))
    assert (module.sizes, module.steps) == ([8] * 8, 2)


@pytest.mark.skipif(Version(pl.__version__) < Version("2.6"), reason="this Lightning has no time-based validation")
@pytest.mark.filterwarnings(f"ignore:.*{RESIZED}")
@pytest.mark.slow
def test_validation_by_the_clock():
    module, loader = Validated(), DataLoader(dataset(64), 32, collate_fn=uncuttable)
    trainer_with(callback := scaler(8), val_check_interval="00:00:10:00").fit(module, loader, loader)
    assert callback.estimate.method == "traced" and module.sizes == [8] * 8
