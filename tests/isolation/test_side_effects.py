"""Whatever user code does, and wherever, a run with the callback ends in the same world as one without."""

import functools
import inspect
import os
import random
import warnings
from contextlib import ExitStack

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.core.hooks import DataHooks, ModelHooks
from torch.utils.data import DataLoader, Dataset, Sampler, default_collate

from lightning_memsize import MemSizeCallback, MemSizeWarning
from lightning_memsize.isolation import forking, landlock
from tests.isolation.side_effects import EFFECTS, World
from tests.truth import QUIET
from tests.witness import Witness

# With this one, Lightning takes the module to be unfinished.
NOT_OVERRIDDEN = {"configure_sharded_model"}
MODULE_HOOKS = [
    *(name for name in (*vars(ModelHooks), *vars(DataHooks)) if not name.startswith("_")),
    *("training_step", "validation_step", "forward", "backward", "configure_optimizers", "optimizer_step"),
    *("optimizer_zero_grad", "configure_gradient_clipping", "on_save_checkpoint"),
]
CALLBACK_HOOKS = [name for name, value in vars(pl.Callback).items() if inspect.isfunction(value)]


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.5))

    def forward(self, inputs):
        return self.net(inputs).square().mean()

    def training_step(self, batch, batch_idx):
        return self(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self):
        return self.make_loader()

    def val_dataloader(self):
        return self.make_loader()


class Samples(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(4) + index


class Order(Sampler):
    def __len__(self):
        return 4

    def __iter__(self):
        return iter(random.sample(range(4), 4))


class Collate:
    def __call__(self, samples):
        return default_collate(samples)


PLACES = {
    Module: [name for name in MODULE_HOOKS if name not in NOT_OVERRIDDEN and callable(getattr(Module, name))],
    pl.Callback: CALLBACK_HOOKS,
    Samples: ["__getitem__"],
    Order: ["__iter__"],
    Collate: ["__call__"],
}


def draw(seed, *, connects):
    """Return the side effects of each place. With `connects`, one of the module's steps also uses the network."""
    generator = random.Random(seed)
    drawn = {(owner, name): generator.sample(EFFECTS, 2) for owner, names in PLACES.items() for name in names}
    if connects:
        drawn[Module, generator.choice(["training_step", "validation_step", "on_train_epoch_end"])].append("connect")
    return drawn


def acting(owner, drawn, world, planned):
    """Return a subclass whose methods first have their side effects, and tell `planned` if they run in a child."""

    def with_effects(name):
        method = getattr(owner, name)
        is_told = False

        @functools.wraps(method)
        def act(*args, **kwargs):
            nonlocal is_told
            if os.getpid() != world.pid and not is_told:
                planned.append(f"{owner.__name__}.{name}")
                is_told = True
            for effect in drawn[owner, name]:
                getattr(world, effect)()
            return method(*args, **kwargs)

        del act.__wrapped__  # Lightning would unwrap it, and find that nothing is overridden.
        act.__signature__ = inspect.signature(method)
        return act

    return type(owner.__name__, (owner,), {name: with_effects(name) for name in PLACES[owner]})


def world_after(folder, drawn, planned, *callbacks):
    folder.mkdir()
    os.chdir(folder)
    pl.seed_everything(0, verbose=False)
    with ExitStack() as stack:
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        world = World(stack)
        module, callback, samples, order, collate = (acting(owner, drawn, world, planned)() for owner in PLACES)
        module.make_loader = lambda: DataLoader(samples, 2, sampler=order, collate_fn=collate)
        options = {**QUIET, "max_epochs": 2, "num_sanity_val_steps": 1, "reload_dataloaders_every_n_epochs": 1}
        pl.Trainer(callbacks=[callback, *callbacks], **options).fit(module)
        snapshot = world.snapshot()
        world.finalized.clear()
    snapshot["weights"] = {name: value.tolist() for name, value in module.state_dict().items()}
    snapshot["warnings"] = [str(each.message) for each in caught if str(each.message).startswith("warning ")]
    return snapshot, [str(each.message) for each in caught if each.category is MemSizeWarning]


@pytest.fixture(autouse=True)
def no_lasting_seed(monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")


def compare(tmp_path, drawn):
    """Assert that the two worlds are equal. Return the estimate, its warnings and the places that planning ran."""
    planned, callback = Witness(), MemSizeCallback(verbose=False)
    expected, _ = world_after(tmp_path / "without", drawn, planned)
    found, warned = world_after(tmp_path / "with", drawn, planned, callback)
    for part in expected:
        assert found[part] == expected[part], part
    return callback.estimate, warned, set(planned)


# LIGHTNING_MEMSIZE_SEEDS=200 tries more.
SEEDS = range(int(os.environ.get("LIGHTNING_MEMSIZE_SEEDS", "6")))
MUST_BE_PLANNED = {
    *("Module.train_dataloader", "Module.val_dataloader", "Samples.__getitem__", "Collate.__call__"),
    *("Module.configure_optimizers", "Module.training_step", "Module.validation_step", "Module.optimizer_step"),
    *("Module.on_train_epoch_end", "Module.on_after_backward", "Callback.on_train_batch_end"),
    *("Callback.on_validation_epoch_end", "Callback.on_train_start"),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("protection", ["Landlock", "seccomp"])
def test_side_effects_in_every_hook(seed, protection, tmp_path, monkeypatch):
    if protection == "seccomp":
        monkeypatch.setattr(landlock, "version", lambda: 0)
    estimate, warned, planned = compare(tmp_path, draw(f"{protection} {seed}", connects=False))
    assert (estimate.method, warned) == ("traced", []), estimate.notes
    assert planned >= MUST_BE_PLANNED


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
@pytest.mark.slow
def test_side_effects_before_a_use_of_the_network(seed, tmp_path):
    estimate, _, planned = compare(tmp_path, draw(seed, connects=True))
    assert "uses the network" in " ".join(estimate.notes)
    assert "Module.training_step" in planned


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 6])
@pytest.mark.slow
def test_side_effects_in_a_new_process(seed, tmp_path, monkeypatch):
    """Much of this world cannot be pickled, so the estimate may be partial."""
    monkeypatch.setattr(forking, "IS_SUPPORTED", False)
    estimate, _, planned = compare(tmp_path, draw(seed, connects=False))
    assert estimate.breakdown["parameters"] > 0
    assert "Module.train_dataloader" in planned
