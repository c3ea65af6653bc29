"""With action="warn", a run is bit for bit the one without the callback, whatever its data holds."""

import itertools
import random
import threading
import weakref

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Sampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
)

from lightning_memsize import MemSizeCallback
from tests.monitor.runs import Rows
from tests.plan.trainer.runs import Validated, batch_of, dataset, memsize_warnings, trainer_with, weights

GLOBAL_GENERATOR = np.random.default_rng(0)


class Drawn(Dataset):
    """Each sample's target comes from `draw`."""

    def __init__(self, draw=None):
        self.own = (random.Random(1), np.random.default_rng(2), torch.Generator().manual_seed(3))
        self.reads = torch.zeros(1)
        self.lock = threading.Lock()
        self.draw = draw

    def __len__(self):
        return 12

    def __getitem__(self, index):
        with self.lock:
            self.reads += 1
        python, numpy, generator = self.own
        own = python.random() + numpy.random() + torch.rand((), generator=generator).item() + self.reads.item() / 99
        shared = random.random() + np.random.rand() + torch.rand(()).item() + GLOBAL_GENERATOR.random()
        return torch.ones(16, 4), torch.tensor((own + shared + (self.draw() if self.draw else 0)) / 9).float()


class Lines(Dataset):
    def __init__(self):
        with open("numbers.txt", "w") as file:
            file.writelines(f"{index / 999}\n" for index in range(999))
        self.file = open("numbers.txt")  # noqa: SIM115

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.ones(16, 4), torch.tensor(float(self.file.readline()))


class Counting(Lines):
    def __init__(self):
        self.numbers = (index / 99 for index in itertools.count())

    def __getitem__(self, index):
        return torch.ones(16, 4), torch.tensor(next(self.numbers))


class Changing(Dataset):
    """Changes each sample in place, where it is stored."""

    def __init__(self, rows):
        self.rows, self.nested = rows, (torch.ones(12, 16, 4),)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        row, inputs = self.rows[index], self.nested[0][index]
        row[0] += 0.25
        inputs /= 2
        return inputs, torch.tensor(float(row[0]))


class Shuffling(Sampler):
    def __init__(self, order):
        self.order, self.generator = order, np.random.default_rng(4)

    def __len__(self):
        return 12

    def __iter__(self):
        self.generator.shuffle(self.order)
        return iter(int(index) % 12 for index in self.order[:12])


class Stream(IterableDataset):
    def __init__(self):
        self.source = Drawn()

    def __iter__(self):
        return (self.source[index] for index in range(12))


class Reusing(DataLoader):
    """Keeps one iterator for all epochs, as timm's MultiEpochsDataLoader does."""

    def __init__(self, *args):
        super().__init__(*args)
        self.batches = itertools.cycle(super().__iter__())

    def __iter__(self):
        return itertools.islice(self.batches, len(self))


class Splitting(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.generator, self.calls, self.order = torch.Generator().manual_seed(5), 0, list(range(20_000))

    def train_dataloader(self):
        self.calls += 1
        random.shuffle(self.order)
        start = int(torch.randint(5, (), generator=self.generator)) + self.calls
        return DataLoader(Subset(dataset(), [index % 64 for index in self.order[start : start + 12]]), 4)

    def val_dataloader(self):
        return DataLoader(Drawn(), 4)


def popping_collate(generator):
    def collate(samples):
        targets = torch.tensor([sample.pop("target") + generator.random() for sample in samples])
        return default_collate(samples)["inputs"], targets

    return collate


LOADERS = {
    "shuffled": lambda: DataLoader(dataset(12), 4, shuffle=True),
    "own generator": lambda: DataLoader(dataset(12), 4, shuffle=True, generator=torch.Generator().manual_seed(6)),
    "weighted": lambda: DataLoader(dataset(12), 4, sampler=WeightedRandomSampler([1.0] * 12, 12)),
    "sampler with a list": lambda: DataLoader(dataset(12), 4, sampler=Shuffling(list(range(20_000)))),
    "sampler with a large array": lambda: DataLoader(dataset(12), 4, sampler=Shuffling(np.arange(200_000))),
    "random dataset": lambda: DataLoader(Drawn(), 4),
    "closure over a generator": lambda: DataLoader(Drawn(random.Random(7).random), 4),
    "nested": lambda: DataLoader(Subset(ConcatDataset([Drawn(), Drawn()]), range(6, 18)), 4, shuffle=True),
    "persistent workers": lambda: DataLoader(
        Drawn(), 4, shuffle=True, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    ),
    "open file": lambda: DataLoader(Lines(), 4),
    "collate that pops": lambda: DataLoader(
        [{"inputs": torch.ones(16, 4), "target": index / 12} for index in range(12)],
        4,
        collate_fn=popping_collate(random.Random(8)),
    ),
    "changes a large tensor": lambda: DataLoader(Changing(torch.zeros(12, 50_000)), 4),
    "changes a large array": lambda: DataLoader(Changing(np.zeros((12, 50_000))), 4),
    "changes a long list": lambda: DataLoader(Changing([{0: 0.0} for _ in range(20_000)]), 4),
    "changes a short list": lambda: DataLoader(Changing([torch.zeros(1) for _ in range(12)]), 4),
    "changes a long dict": lambda: DataLoader(Changing({index: torch.zeros(1) for index in range(999)}), 4),
    "whole batches": lambda: DataLoader([batch_of(4)] * 3, batch_size=None, shuffle=True),
    "CombinedLoader": lambda: CombinedLoader({"a": DataLoader(Drawn(), 4), "b": DataLoader(Drawn(), 3, shuffle=True)}),
    "hook with state": Splitting,
    "dataset over an iterator": lambda: DataLoader(Counting(), 4),
    "one-shot sampler": lambda: DataLoader(dataset(12), batch_sampler=([index, 0] for index in range(12))),
    "kept iterator": lambda: Reusing(dataset(12), 4),
    "stream": lambda: DataLoader(Stream(), 4),
    "one-shot generator": lambda: (default_collate([Drawn()[0]] * 4) for _ in range(3)),
    "CombinedLoader with a stream": lambda: {"a": DataLoader(Stream(), 4), "b": DataLoader(Drawn(), 4)},
}
READ_AT_FIRST_BATCH = list(LOADERS)[list(LOADERS).index("stream") :]


class Noisy(Validated):
    def on_fit_start(self):
        self.draws = [torch.rand(()).item()]
        self.early = next((each.estimate for each in self.trainer.callbacks if isinstance(each, MemSizeCallback)), None)

    def training_step(self, batch, batch_idx):
        batch = batch["a"] if isinstance(batch, dict) else batch
        return super().training_step([torch.dropout(batch[0], 0.1, True), batch[1]], batch_idx)


def outcome(kind, *callbacks):
    pl.seed_everything(0, verbose=False)
    GLOBAL_GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state
    module, data = Noisy(), LOADERS[kind]()
    # The collate function empties the samples, so they last for one epoch.
    trainer = trainer_with(*callbacks, max_epochs=1 if kind == "collate that pops" else 2, num_sanity_val_steps=1)
    trainer.fit(module, data, *([] if isinstance(data, Splitting) else [DataLoader(Drawn(), 4)]))
    states = random.random(), np.random.rand(), torch.rand(()).item(), GLOBAL_GENERATOR.random()
    return module, (weights(module).tolist(), module.order, module.draws, states, getattr(data, "calls", None))


@pytest.fixture(autouse=True)
def no_lasting_seed(monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")


@pytest.mark.parametrize("kind", LOADERS)
def test_weights_data_order_and_random_states_are_identical(kind):
    _, expected = outcome(kind)
    callback = MemSizeCallback(verbose=False)
    with memsize_warnings() as warned:
        module, found = outcome(kind, callback)
    assert found == expected
    assert not warned
    assert module.early.method == ("partial" if kind in READ_AT_FIRST_BATCH else "traced")
    assert callback.estimate.method == "traced" and callback.estimate.fits
    assert "validation" in callback.estimate.phases


def test_scan_items_zero_touches_no_loader():
    calls = []

    class Watched(pl.LightningDataModule):
        def train_dataloader(self):
            type(self).calls.append("hook")
            return DataLoader(dataset(8), 4)

    Watched.calls = calls
    callback = MemSizeCallback(scan_items=0, verbose=False)
    trainer_with(callback, limit_val_batches=0).fit(Noisy(), Watched())
    assert calls == ["hook"] and callback.estimate.method == "traced"


def test_no_sample_outlives_the_plan():
    class Tracked(Drawn):
        alive = weakref.WeakValueDictionary()

        def __getitem__(self, index):
            sample = super().__getitem__(index)
            self.alive[id(sample[0])] = sample[0]
            return sample

    class Checking(Noisy):
        def on_fit_start(self):
            self.left = len(Tracked.alive)

    module = Checking()
    trainer_with(MemSizeCallback(verbose=False)).fit(module, DataLoader(Tracked(), 4), DataLoader(Tracked(), 4))
    assert module.left == 0


def test_a_hook_changes_nothing_through_its_trainer():
    class Reaching(pl.LightningDataModule):
        def train_dataloader(self):
            self.trainer.lightning_module.order.append("built")
            self.trainer.datamodule.calls = getattr(self, "calls", 0) + 1
            self.trainer.logger.log_metrics({"samples": 8}, 0)
            return DataLoader(dataset(8), 4)

    module, data, logger = Noisy(), Reaching(), Rows()
    trainer_with(MemSizeCallback(verbose=False), logger=logger, limit_val_batches=0).fit(module, data)
    assert module.early.method == "traced"
    assert (module.order.count("built"), data.calls, logger.steps("samples")) == (1, 1, [0])
