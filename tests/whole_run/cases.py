"""Runs whose peak comes after the first steps. Each case builds one, with nothing from the package."""

import copy
import math
import random
from collections import deque
from dataclasses import dataclass, field

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAUROC, BinaryAveragePrecision

from tests.truth import QUIET

CASES = {}
# Their sizes depend on values that kernels compute, which the emulated GPU does not have.
NEED_VALUES = ("counter_in_a_buffer", "metric_that_keeps_predictions", "masks_that_select")


@dataclass
class Run:
    module: pl.LightningModule
    train: object = None
    validation: object = None
    options: dict = field(default_factory=dict)
    stage: str = "fit"

    def start(self, *callbacks, **options):
        settings = {**QUIET, "max_epochs": 3, "num_sanity_val_steps": 2, **self.options, **options}
        settings["callbacks"] = [*callbacks, *settings.get("callbacks", ())]
        loaders = (self.train, self.validation) if self.stage == "fit" else (self.train,)
        trainer = pl.Trainer(**settings)
        getattr(trainer, self.stage)(self.module, *loaders)
        return trainer


def case(says):
    """Register a function that builds a Run. Its report must hold `says`."""

    def register(build):
        def seeded():
            for seed in (random.seed, np.random.seed, torch.manual_seed):
                seed(0)
            return build()

        CASES[build.__name__] = seeded, says
        return seeded

    return register


def samples(batches, size=64):
    return DataLoader(torch.randn(batches * size, 16), size)


class Base(pl.LightningModule):
    def __init__(self, width=2048):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(16, width), nn.GELU())
        self.head = nn.Linear(width, 16)
        self.kept = []

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, x, index):
        return self(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(weight for weight in self.parameters() if weight.requires_grad)


class Deep(Base):
    def __init__(self):
        super().__init__(1024)
        self.backbone = nn.Sequential(nn.Linear(16, 1024), *(nn.Linear(1024, 1024) for _ in range(3)))


class Collects(Base):
    def validation_step(self, x, index, dataloader_idx=0):
        self.kept.append(self.backbone(x))

    def on_validation_epoch_end(self):
        self.log("mean", torch.cat(self.kept).mean())
        self.kept.clear()


@case("self.kept keeps 512 KiB from each validation batch")
def validation_outputs():
    return Run(Collects(), samples(3), samples(40))


@case("at the end of each validation epoch")
def many_validation_outputs():
    return Run(Collects(512), samples(3), samples(600, 16), {"max_epochs": 1})


@case("self.kept")
def two_validation_loaders():
    return Run(Collects(), samples(3), [samples(50, 16), samples(12, 128)])


@case("after 30 batches")
def limited_validation():
    return Run(Collects(), samples(3), samples(100), {"limit_val_batches": 0.3})


class ClearsAtTheStart(Base):
    def training_step(self, x, index):
        return self(x.repeat(4, 1)).square().mean()

    def validation_step(self, x, index):
        self.kept.append(self.backbone(x))

    def on_validation_epoch_start(self):
        self.kept.clear()


@case("self.kept")
def outputs_of_the_sanity_check_under_training():
    options = {"max_epochs": 1, "num_sanity_val_steps": -1}
    return Run(ClearsAtTheStart(), samples(4), samples(20), options)


@case("self.kept")
def outputs_of_a_validation_within_the_only_epoch():
    return Run(ClearsAtTheStart(), samples(4), samples(20), {"max_epochs": 1, "val_check_interval": 0.5})


@case("self.kept keeps 512 KiB from each training batch")
def feature_bank():
    class Bank(Base):
        def training_step(self, x, index):
            self.kept.append(self.backbone(x).detach())
            return super().training_step(x, index)

        def on_train_epoch_end(self):
            self.bank = torch.cat(self.kept)[::100].clone()
            self.kept = []

    return Run(Bank(), samples(50), options={"accumulate_grad_batches": 4})


@case("after 20 batches")
def feature_bank_that_the_steps_cut_short():
    run = feature_bank()
    run.options.update(max_steps=5, max_epochs=-1)
    return run


@case("")
def validation_that_never_comes():
    return Run(Collects(), samples(3), samples(40), {"check_val_every_n_epoch": 5})


@case("self.bank")
def bank_that_is_one_tensor():
    class Bank(Base):
        def on_train_epoch_start(self):
            self.bank = torch.empty(0, 2048, device=self.device)

        def training_step(self, x, index):
            self.bank = torch.cat([self.bank, self.backbone(x).detach()])
            return super().training_step(x, index)

    return Run(Bank(), samples(30), options={"max_epochs": 2})


@case("self.kept")
def queue_with_a_limit():
    class Queue(Base):
        def training_step(self, x, index):
            self.kept.append(self.backbone(x).detach())
            return super().training_step(x, index)

    module = Queue()
    module.kept = deque(maxlen=20)
    return Run(module, samples(60))


@case("self.kept")
def buffer_that_is_flushed():
    class Flushes(Base):
        def training_step(self, x, index):
            self.kept.append(self.backbone(x).detach())
            if index % 25 == 24:
                self.kept.clear()
            return super().training_step(x, index)

    return Run(Flushes(), samples(100), options={"max_epochs": 1})


@case("self.kept")
def losses_with_their_graphs():
    class Graphs(Base):
        def training_step(self, x, index):
            self.kept.append({"spread": self.backbone(x).std()})
            return super().training_step(x, index)

        def on_train_epoch_end(self):
            self.log("spread", torch.stack([each["spread"] for each in self.kept]).mean())
            self.kept.clear()

    return Run(Graphs(), samples(30))


class Pixels(pl.LightningModule):
    def __init__(self, metric, logs):
        super().__init__()
        self.net, self.metric, self.logs = nn.Conv2d(1, 1, 1), metric, logs
        nn.init.ones_(self.net.weight)

    def training_step(self, x, index):
        return self.net(x).square().mean()

    def validation_step(self, x, index):
        self.metric.update(self.net(x).sigmoid(), (x > 0).long())
        if self.logs:
            self.log("score", self.metric)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def images(batches):
    return DataLoader(torch.randn(batches * 8, 1, 64, 64), 8)


@case("self.metric.")
def metric_that_keeps_predictions():
    return Run(Pixels(BinaryAUROC(validate_args=False), logs=True), images(2), images(20), {"max_epochs": 2})


@case("Memory leak: self.metric.")
def metric_that_is_never_reset():
    metric = BinaryAveragePrecision(validate_args=False)
    return Run(Pixels(metric, logs=False), images(2), images(4), {"max_epochs": 10})


@case("Memory leak: self.kept")
def list_that_is_never_cleared():
    class Leaks(Base):
        def on_train_batch_end(self, output, x, index):
            self.kept.append(self.backbone(x).detach())

    return Run(Leaks(), samples(8), options={"max_epochs": 9})


@case("Memory leak: self.kept")
def leak_in_validation_within_one_epoch():
    class Leaks(Base):
        def validation_step(self, x, index):
            self.kept.append(self.backbone(x))

    return Run(Leaks(), samples(12), samples(10), {"max_epochs": 1, "val_check_interval": 3})


@case("Memory leak: self.kept")
def training_on_top_of_a_leak_in_validation():
    class Leaks(Base):
        def training_step(self, x, index):
            return self(x.repeat(8, 1)).square().mean()

        def validation_step(self, x, index):
            self.kept.append(self.backbone(x))

    return Run(Leaks(), samples(12), samples(10), {"max_epochs": 1, "val_check_interval": 3})


@case("self.kept")
def list_cleared_when_the_next_epoch_starts():
    class Clears(Base):
        def on_validation_epoch_start(self):
            self.kept = []

        def validation_step(self, x, index):
            self.kept.append(self.backbone(x))

    return Run(Clears(), samples(3), samples(30), {"max_epochs": 5})


@case("Gathers.tracker.items")
def callback_that_collects():
    class Tracker:
        def __init__(self):
            self.items = {"features": []}

    class Gathers(pl.Callback):
        def __init__(self):
            self.tracker = Tracker()

        def on_train_batch_end(self, trainer, module, output, x, index):
            self.tracker.items["features"].append(module.backbone(x).detach())

        def on_train_epoch_end(self, trainer, module):
            features = torch.cat(self.tracker.items["features"])
            module.log("similarity", (features @ features.T).mean())
            self.tracker = Tracker()

    return Run(Base(256), samples(40), options={"callbacks": [Gathers()]})


@case("return_predictions=False")
def predictions():
    class Predicts(Base):
        def predict_step(self, x, index):
            return self.backbone(x)

    return Run(Predicts(), samples(40), stage="predict")


@case("from epoch 2, when backbone is unfrozen")
def backbone_finetuning():
    return Run(Deep(), samples(3), options={"callbacks": [pl.callbacks.BackboneFinetuning(2)], "max_epochs": 4})


@case("from epoch 3, when backbone.1 is unfrozen")
def gradual_unfreezing():
    class Gradual(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.backbone)

        def finetune_function(self, module, epoch, optimizer):
            if epoch in range(1, 4):
                self.unfreeze_and_add_param_group(module.backbone[-epoch], optimizer)

    return Run(Deep(), samples(3), options={"callbacks": [Gradual()], "max_epochs": 6})


class Frozen(Deep):
    def __init__(self):
        super().__init__()
        self.backbone.requires_grad_(False)
        self.count = 0

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@case("")
def unfrozen_by_a_start_hook():
    class Starts(Frozen):
        def on_train_start(self):
            self.backbone.requires_grad_(True)

    return Run(Starts(), samples(3))


@case("when backbone is unfrozen")
def unfrozen_by_a_count_of_epochs():
    class Counts(Frozen):
        def on_train_epoch_end(self):
            self.count += 1
            self.backbone.requires_grad_(self.count >= 3)

    return Run(Counts(), samples(3), options={"max_epochs": 6})


@case("later")
def unfrozen_by_a_count_of_batches():
    class Counts(Frozen):
        def on_train_batch_start(self, x, index):
            self.count += 1
            self.backbone.requires_grad_(self.count > 9)

    return Run(Counts(), samples(5))


@case("")
def average_made_by_a_start_hook():
    class Averages(Deep):
        def on_fit_start(self):
            self.average = copy.deepcopy(self.backbone).requires_grad_(False)

    return Run(Averages(), samples(3))


@case("at step 13")
def loss_that_starts_at_a_step():
    class Perceptual(Base):
        def training_step(self, x, index):
            loss = super().training_step(x, index)
            return loss + self(x.repeat(20, 1)).abs().mean() if self.global_step > 12 else loss

    return Run(Perceptual(), samples(5), options={"max_epochs": -1, "max_steps": 16})


@case("")
def loss_that_would_start_after_the_end():
    run = loss_that_starts_at_a_step()
    run.options["max_steps"] = 12
    return run


@case("by epoch 2")
def discriminator_that_starts_later():
    class Gan(Base):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.critic = nn.Sequential(nn.Linear(16, 4096), *(nn.GELU() for _ in range(12)), nn.Linear(4096, 1))

        def training_step(self, x, index):
            for optimizer, net in zip(self.optimizers(), (self, self.critic), strict=True):
                if net is self or self.current_epoch >= 2:
                    optimizer.zero_grad()
                    self.manual_backward(net(x).square().mean())
                    optimizer.step()

        def configure_optimizers(self):
            own = [*self.backbone.parameters(), *self.head.parameters()]
            return torch.optim.Adam(own), torch.optim.Adam(self.critic.parameters())

    return Run(Gan(), samples(4), options={"max_epochs": 4})


@case("by epoch 4")
def sizes_computed_from_the_epoch():
    class Grows(Base):
        def training_step(self, x, index):
            return self(x.repeat(2 + 3 * self.current_epoch, 1)).square().mean()

    return Run(Grows(), samples(3), options={"max_epochs": 5})


@case("by epoch 2, when the loader")
def loader_that_is_built_again():
    class Reloads(Base):
        def train_dataloader(self):
            return DataLoader(torch.zeros(1, 1, 16).expand(24, (16, 64, 200)[self.current_epoch], 16), 8)

    return Run(Reloads(), options={"reload_dataloaders_every_n_epochs": 1})


@case("from epoch 2, when gradients start to accumulate")
def accumulation_schedule():
    class Sgd(Deep):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    return Run(Sgd(), samples(8), options={"callbacks": [pl.callbacks.GradientAccumulationScheduler({2: 4})]})


def _random_size(draw):
    class Scales(Base):
        def training_step(self, x, index):
            return self(x.repeat(draw(), 1)).square().mean()

    return Run(Scales(), samples(12))


@case("random choice at")
def size_from_random():
    return _random_size(lambda: random.choice([1, 2, 12, 3]))


@case("random choice at")
def size_from_numpy():
    return _random_size(lambda: 12 if np.random.rand() < 0.3 else 1)


@case("random choice")
def size_from_torch():
    return _random_size(lambda: 4 * int(torch.randint(1, 4, ())))


@case("")
def stochastic_weight_averaging():
    return Run(Deep(), samples(3), options={"callbacks": [pl.callbacks.StochasticWeightAveraging(0.01, 2)]})


@case("")
def moving_average_in_a_callback():
    class Average(pl.Callback):
        def on_train_start(self, trainer, module):
            self.weights = [weight.detach().clone() for weight in module.parameters()]

        @torch.no_grad()
        def on_train_batch_end(self, trainer, module, *_):
            for average, weight in zip(self.weights, module.parameters(), strict=True):
                average.lerp_(weight, 0.01)

    return Run(Deep(), samples(3), options={"callbacks": [Average()]})


def pruned_after_each_epoch():
    """Return a run whose estimate is known to be too low, and which is therefore not among the CASES."""
    torch.manual_seed(0)
    pruning = pl.callbacks.ModelPruning("l1_unstructured", amount=0.5, use_global_unstructured=False)
    return Run(Deep(), samples(3), options={"callbacks": [pruning]})


class Preview(pl.Callback):
    @torch.no_grad()
    def draw(self, module):
        module(torch.randn(3000, 16, device=module.device))


@case("by epoch 1")
def preview_every_few_steps():
    class Steps(Preview):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step % 7 == 0:
                self.draw(module)

    return Run(Base(), samples(5), options={"callbacks": [Steps()]})


@case("")
def preview_at_the_first_batch_of_each_epoch():
    class First(Preview):
        def on_train_batch_start(self, trainer, module, x, index):
            if index == 0:
                self.draw(module)

    return Run(Deep(), samples(4), options={"callbacks": [First()]})


@case("by epoch 3")
def preview_every_few_epochs():
    class Epochs(Preview):
        def on_train_epoch_end(self, trainer, module):
            if (trainer.current_epoch + 1) % 4 == 0:
                self.draw(module)

    return Run(Base(), samples(2), options={"callbacks": [Epochs()], "max_epochs": 5})


@case("at step 29")
def counter_that_the_step_sets_up():
    class Counts(Base):
        def training_step(self, x, index):
            self.calls = getattr(self, "calls", 0) + 1
            return self(x.repeat(4 if self.calls > 25 else 1, 1)).square().mean()

    return Run(Counts(), samples(10))


@case("at step 19")
def counter_in_a_submodule():
    class Warms(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x.repeat(4 if self.calls > 15 else 1, 1)

    module = Base()
    module.backbone.insert(0, Warms())
    return Run(module, samples(20), options={"max_epochs": 1})


@case("at step 19")
def counter_in_a_buffer():
    class Counts(Base):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros((), dtype=torch.long))

        def training_step(self, x, index):
            self.calls += 1
            return self(x.repeat(4 if self.calls > 15 else 1, 1)).square().mean()

    return Run(Counts(), samples(20), options={"max_epochs": 1})


@case("at step 7")
def threshold_from_numpy():
    class Window(Base):
        def training_step(self, x, index):
            is_inside = self.global_step >= np.ceil(6.5) and self.global_step < np.int64(12)
            return self(x.repeat(4 if is_inside else 1, 1)).square().mean()

    return Run(Window(), samples(8))


@case("later")
def step_that_numpy_compares():
    class Hidden(Base):
        def training_step(self, x, index):
            return self(x.repeat(4 if np.greater(self.global_step, 20) else 1, 1)).square().mean()

    return Run(Hidden(), samples(8))


@case("at step 29")
def batch_index_that_goes_into_a_function():
    class Ramp(Base):
        def training_step(self, x, index):
            return self(x.repeat(1 + math.isqrt(index), 1)).square().mean()

    return Run(Ramp(), samples(30))


@case("from epoch 1, when backbone is unfrozen")
def unfreezing_at_the_end_of_an_epoch():
    class Thaws(Deep):
        def on_train_epoch_end(self):
            if self.current_epoch + 1 >= 1:
                self.backbone.requires_grad_(True)

        def configure_optimizers(self):
            self.backbone.requires_grad_(False)
            return torch.optim.AdamW(self.parameters())

    return Run(Thaws(), samples(3))


@case("by epoch 5")
def fraction_that_each_epoch_raises():
    class Curriculum(Base):
        def __init__(self):
            super().__init__()
            self.share = 0.2

        def training_step(self, x, index):
            return self(x[: int(self.share * len(x))]).square().mean()

        def on_train_epoch_end(self):
            self.share += 0.15

    return Run(Curriculum(), samples(3, 512), options={"max_epochs": 6})


_GLOBAL_GENERATOR = np.random.default_rng(0)


def _sometimes_larger(draw):
    class Draws(Base):
        def __init__(self):
            super().__init__()
            self.new, self.legacy, self.own = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)

        def training_step(self, x, index):
            return self(x.repeat(4 if draw(self) else 1, 1)).square().mean()

    return Run(Draws(), samples(40))


@case("random choice")
def draw_from_a_numpy_generator():
    return _sometimes_larger(lambda module: module.new.random() < 0.1)


@case("random choice")
def draw_from_a_random_state():
    return _sometimes_larger(lambda module: module.legacy.randint(12) == 11)


@case("random choice")
def draw_from_a_python_generator():
    return _sometimes_larger(lambda module: module.own.random() < 0.1)


@case("random choice")
def draw_from_a_global_generator():
    _GLOBAL_GENERATOR.bit_generator.state = np.random.PCG64(0).state
    return _sometimes_larger(lambda module: _GLOBAL_GENERATOR.integers(10) == 0)


@case("")
def draw_from_bernoulli():
    return _sometimes_larger(lambda module: torch.bernoulli(torch.tensor(0.08)))


@case("the model keeps getting more weights")
def weights_that_grow_every_few_steps():
    class Points(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.points = nn.Parameter(torch.zeros(10_000, 16))

        def training_step(self, x, index):
            return (self.points.exp() * x.mean()).mean()

        def on_train_batch_end(self, *args):
            if self.global_step % 5 == 0:
                self.points = nn.Parameter(torch.cat([self.points.data, self.points.data[: len(self.points) // 2]]))
                self.trainer.strategy.optimizers = [self.configure_optimizers()]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    return Run(Points(), samples(11))


class Merges(Deep):
    def merged(self):
        return [weight.repeat(8, 1) for weight in self.parameters() if weight.dim() == 2]


@case("in on_save_checkpoint")
def copy_for_the_checkpoint():
    class AtSave(Merges):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["sizes"] = [len(weight) for weight in self.merged()]

    return Run(AtSave(), samples(3), options={"enable_checkpointing": True})


@case("in on_train_end")
def copy_at_the_end_of_training():
    class AtEnd(Merges):
        def on_train_end(self):
            self.merged()

    return Run(AtEnd(), samples(3))


@case("at the end of each validation epoch")
def outputs_with_a_width_near_the_prime():
    return Run(Collects(250), samples(3), samples(900, 16), {"max_epochs": 1})


def _graphs(sizes, batch_size, **options):
    return Run(
        Base(512), DataLoader([torch.randn(size, 16) for size in sizes], batch_size, collate_fn=torch.cat, **options)
    )


@case("")
def few_large_graphs_in_order():
    return _graphs([900 if index % 50 < 3 else 20 for index in range(100)], 16)


@case("")
def shuffled_molecules():
    return _graphs([int(random.lognormvariate(3.5, 0.5)) for _ in range(1500)], 64, shuffle=True)


@case("")
def graphs_sorted_by_size():
    return _graphs(sorted(random.randint(5, 150) for _ in range(900)), 30)


@case("values in a batch")
def lengths_that_trim_the_batch():
    class Trims(Base):
        def training_step(self, batch, index):
            x, lengths = batch
            return self(x[:, : lengths.max()]).square().mean()

    lengths = torch.tensor([10] * 20 + [200] * 4)
    return Run(Trims(), DataLoader(TensorDataset(torch.randn(24, 200, 16), lengths), 8))


@case("values in a batch")
def masks_that_select():
    class Selects(Base):
        def training_step(self, batch, index):
            return F.mse_loss(self(chosen := batch["x"][~batch["padding"]]), chosen)

    lengths = [5] * 48 + [random.randint(10, 60) for _ in range(192)]
    data = [{"x": torch.randn(60, 16), "padding": torch.arange(60) >= length} for length in lengths]
    return Run(Selects(), DataLoader(data, 48))
