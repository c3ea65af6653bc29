"""Small modules, data and Trainers for the planning tests."""

import contextlib
import functools
import warnings

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate

from lightning_memsize import MemSizeCallback, MemSizeWarning, estimate
from tests.truth import QUIET

LENGTH, WIDTH = 16, 4


class Steps:
    """Activations outweigh the weights, so memory follows the batch size."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(WIDTH, 128), nn.Tanh(), nn.Linear(128, 1))
        self.sizes, self.order, self.eval_sizes, self.validated_at = [], [], [], []

    def loss(self, batch):
        return (self.net(batch[0]).mean((1, 2)) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        self.sizes.append(len(batch[0]))
        self.order.extend(batch[1].tolist())
        return self.loss(batch)

    def evaluate(self, batch):
        self.eval_sizes.append(len(batch[0]))
        return self.loss(batch)

    def on_validation_start(self):
        self.validated_at.append(self.global_step)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return self.evaluate(batch)

    def predict_step(self, batch, batch_idx):
        self.evaluate(batch)
        return batch[1]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Net(Steps, pl.LightningModule):
    pass


class Validated(Net):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.evaluate(batch)


def dataset(samples=64, length=LENGTH):
    """Each target is different, so the targets tell the order of the data."""
    inputs = torch.randn(samples, length, WIDTH, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, torch.arange(samples) / samples)


class Ragged(Dataset):
    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return torch.ones(self.lengths[index], WIDTH), index / len(self.lengths)


def pad(samples):
    inputs, targets = zip(*samples, strict=True)
    return pad_sequence(inputs, batch_first=True), torch.tensor(targets)


def batch_of(size, length=LENGTH):
    return [torch.ones(size, length, WIDTH), torch.ones(size)]


@functools.cache
def budget_for(size, length=LENGTH, **options):
    """A budget that a batch of this size fits, and one a fifth larger does not."""
    options = {"accumulate_grad_batches": 2, **options}
    return int(estimate(Net(), batch_of(size, length), **options).required_bytes * 1.03)


def scaler(size, action="scale", **options):
    return MemSizeCallback(action=action, budget=budget_for(size), verbose=False, **options)


# A micro-batch of 8 fits this budget beside its whole batch of 32, and one of 11 does not.
ROOM = 10


def uncuttable(samples):
    """A `collate_fn` whose batches can only be made smaller by the loader."""
    return [*default_collate(samples), torch.ones(3)]


RESIZED = "now goes by the loader's new batches"


def trainer_with(*callbacks, package=pl, **options):
    return package.Trainer(**{**QUIET, "max_epochs": 1, **options}, callbacks=list(callbacks))


def weights(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()


@contextlib.contextmanager
def memsize_warnings():
    """Yields a list that afterwards holds the text of each MemSizeWarning."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught if warning.category is MemSizeWarning]


class Stream(IterableDataset):
    def __init__(self, samples=64):
        self.tensors = dataset(samples).tensors

    def __iter__(self):
        return zip(*self.tensors, strict=True)


def run(make, *callbacks, **options):
    module, *data = make()
    torch.manual_seed(7)
    trainer = trainer_with(*callbacks, **options)
    trainer.fit(module, *data)
    return module, trainer


def assert_same_experiment(make, size=8, *, others=(), fitting=None, is_resized=False, **options):
    plain, plain_trainer = run(make, *others, **options)
    callback = scaler(fitting or (size if is_resized else ROOM))
    with memsize_warnings() as warned:
        module, trainer = run(make, callback, *others, **options)
    assert [RESIZED in text for text in warned] == [True] * is_resized, warned
    assert max(module.sizes) == callback.estimate.batch_size == size
    assert callback.estimate.fits
    assert module.order == plain.order
    assert trainer.global_step == plain_trainer.global_step
    assert trainer.estimated_stepping_batches == plain_trainer.estimated_stepping_batches
    assert module.validated_at == plain.validated_at
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)
    return module, trainer
