"""Batches that a short look at the data would miss: long tails, long and narrow ones, drawn sizes, and later epochs."""

import itertools
import random
import time

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from lightning_memsize import MemSizeCallback
from lightning_memsize.inputs.data.building import build_batch
from lightning_memsize.inputs.data.scan import profile_of
from lightning_memsize.inputs.data.scan_order import ScanLimits
from lightning_memsize.inputs.data.summed_sizes import Sampling, worst_total
from lightning_memsize.inputs.data.tails import enlarged
from tests.benchmarks.tails import ratios
from tests.inputs.data.test_worst_batch import ragged
from tests.plan.trainer.runs import (
    WIDTH,
    Net,
    Ragged,
    Validated,
    batch_of,
    budget_for,
    memsize_warnings,
    pad,
    trainer_with,
)
from tests.truth import allocator_peak, fit_peak
from tests.witness import Witness


def long_tailed(count, seed=0):
    generator = random.Random(seed)
    return [round(generator.lognormvariate(4, 0.5)) + 1 for _ in range(count)]


def planned(module, *data, **options):
    callback = MemSizeCallback(verbose=False, **options)
    with memsize_warnings():
        trainer_with(callback, max_steps=1).fit(module, *data)
    return callback.estimate


def whole_run(make_module, make_data, epochs):
    """The estimate of a run, and the allocator's peak over a second one."""
    callback = MemSizeCallback(verbose=False)
    pl.seed_everything(0, verbose=False)
    trainer_with(callback, max_epochs=epochs).fit(make_module(), make_data())
    data = make_data()
    with allocator_peak() as peak:
        trainer_with(max_epochs=epochs).fit(make_module(), data)
    return callback.estimate, peak.bytes


# Long tails.


@pytest.mark.parametrize("others", [long_tailed(2000), [16] * 2000])
def test_a_dataset_that_is_quick_to_read_is_read_whole(others):
    profile = profile_of(ragged([*others[:777], 900, *others[777:]]), ScanLimits(seconds=60))
    assert profile.seen == 2001 and profile.tail is None
    assert build_batch(profile.worst(8))[0].shape == (8, 900, WIDTH)


def test_samples_that_cannot_differ_are_not_read_whole():
    assert profile_of(DataLoader(Ragged([16] * 5000), 8), ScanLimits(seconds=60)).seen <= 256


def test_a_slow_dataset_is_read_for_no_longer_than_allowed():
    class Slow(Ragged):
        read = Witness()

        def __getitem__(self, index):
            self.read.append(index)
            time.sleep(0.001)
            return super().__getitem__(index)

    profile = profile_of(DataLoader(Slow(long_tailed(100_000)), 8, collate_fn=pad), ScanLimits(seconds=0.3))
    assert len(Slow.read) <= 300 and profile.tail.at_most.growth > 1


def test_the_tail_of_a_dataset_that_was_read_in_part_is_planned_for():
    lengths = long_tailed(20_000)
    callback = MemSizeCallback(scan_items=256, verbose=False)
    trainer_with(callback, max_steps=1).fit(Net(), ragged(lengths))
    worst = fit_peak(Net, batch_of(8, max(lengths)))
    assert worst < callback.estimate.peak_bytes < 2.5 * worst and callback.estimate.fits
    assert any("of 20,000 training samples were read" in note for note in callback.estimate.notes)

    # The likely sample fits this budget, and one that is merely possible does not.
    close = planned(Net(), ragged(lengths), scan_items=256, budget=callback.estimate.required_bytes + 1024)
    assert close.fits is None and "Raise scan_seconds" in close.missing[0]


@pytest.mark.slow
def test_the_tail_of_validation_is_planned_for():
    lengths = long_tailed(20_000)
    callback = MemSizeCallback(scan_items=256, verbose=False)
    trainer_with(callback, limit_val_batches=1).fit(Validated(), ragged([4] * 8), ragged(lengths))
    assert callback.estimate.phases["validation"] > 2 * 8 * max(lengths) * 128 * 4
    assert any("validation samples were read" in note for note in callback.estimate.notes)


def test_a_fit_to_two_samples_makes_up_nothing_huge():
    tail = profile_of(ragged([1] + [1000] * 9999), ScanLimits(seconds=1e-9)).tail
    assert tail.likely.growth == 1 and tail.at_most.growth == pytest.approx(8)


def test_lengths_that_were_truncated_have_no_tail():
    lengths = long_tailed(20_000)
    assert profile_of(ragged([min(length, 100) for length in lengths]), ScanLimits(256)).tail is None

    def truncate(samples):
        return pad([(inputs[:limit], target) for inputs, target in samples])

    limit = build_batch(profile_of(ragged(lengths), ScanLimits(256)).worst(1))[0].shape[1]
    assert profile_of(DataLoader(Ragged(lengths), 8, collate_fn=truncate), ScanLimits(256)).tail is None


@pytest.mark.parametrize(("room", "fits"), [(1.2, None), (100, True)])
def test_a_tail_that_the_model_cannot_take_is_no_grounds_near_the_limit(room, fits):
    lengths = long_tailed(20_000)
    longest_read = build_batch(profile_of(ragged(lengths), ScanLimits(256)).worst(1))[0].shape[1]

    class WithPositions(Net):
        def loss(self, batch):
            return super().loss([batch[0] + torch.zeros(longest_read, 1)[: batch[0].shape[1]], batch[1]])

    callback = MemSizeCallback(scan_items=256, budget=int(room * budget_for(8, longest_read)), verbose=False)
    with memsize_warnings():
        trainer_with(callback, max_steps=1).fit(WithPositions(), ragged(lengths))
    assert callback.estimate.fits is fits and callback.estimate.method == "traced"
    assert any("is for the largest of them" in note for note in callback.estimate.notes)


@pytest.mark.slow
@pytest.mark.parametrize("can_be_cut", [True, False])
def test_under_scale_only_batches_that_cannot_be_cut_leave_room_for_the_tail(can_be_cut):
    lengths = long_tailed(20_000)
    collate = pad if can_be_cut else lambda samples: [*pad(samples), torch.ones(3)]
    loader = DataLoader(Ragged(lengths), 16, collate_fn=collate)
    longest_read = build_batch(profile_of(loader, ScanLimits(256)).worst(1))[0].shape[1]
    callback = MemSizeCallback(action="scale", scan_items=256, budget=budget_for(17, longest_read), verbose=False)
    with memsize_warnings():
        trainer_with(callback, max_steps=1).fit(Net(), loader)
    assert (callback.estimate.batch_size == 16) is can_be_cut


def test_a_dataset_of_whole_batches_has_a_tail_too():
    loader = DataLoader(long_tailed(5000), batch_size=None, collate_fn=lambda length: batch_of(4, length))
    inputs, targets = build_batch(profile_of(loader, ScanLimits(256)).tail.at_most.worst(4))
    assert inputs.shape[::2] == (4, WIDTH) and inputs.shape[1] > max(long_tailed(5000)) and targets.shape == (4,)


def test_a_sample_grows_where_samples_differ_and_keeps_what_divides_its_lengths():
    def sample(side, words):
        return {"image": np.ones((3, side, side)), "ids": [7] * words, "text": "ab " * words, "label": torch.ones(5)}

    larger = enlarged(sample(96, 10), [sample(32, 3), sample(64, 4)], growth=2)
    assert larger["image"].shape == (3, 160, 160) and larger["label"].shape == (5,)
    assert larger["ids"] == [7] * 15 and larger["text"] == "ab " * 15
    assert enlarged(sample(96, 10), [sample(96, 10)], growth=2) is None


@pytest.mark.parametrize("lengths", ["log-normal", "gamma", "uniform", "log-normal, truncated"])
def test_the_extrapolated_length_is_seldom_below_the_true_one(lengths):
    found = ratios(lengths, read=4096, datasets=40)
    assert (found < 1).mean() <= 0.1 and np.median(found) < 2


@pytest.mark.parametrize(("count", "spread"), [(64, 0.35), (16, 0.9), (4, 0.5)])
def test_the_likely_total_of_concatenated_samples_is_the_median_over_shuffled_runs(count, spread):
    generator = np.random.default_rng(0)
    sizes = generator.lognormal(4, spread, 2048).astype(int) + 1
    runs = [max(generator.permutation(sizes).reshape(-1, count).sum(1).max() for _ in range(3)) for _ in range(300)]
    sampling = Sampling(len(sizes), epochs=3, in_order=False, shuffled=True)
    likely = worst_total(dict(enumerate(sizes)), count, sampling, is_likely=True)
    assert likely == pytest.approx(np.median(runs), rel=0.02)
    assert np.mean(runs > np.float64(worst_total(dict(enumerate(sizes)), count, sampling))) < 0.02


# Ranking batches by their peak.


class Attention(Net):
    def loss(self, batch):
        states = self.net[0](batch[0])
        return ((states @ states.mT).softmax(-1) @ states).mean()


def test_a_long_and_narrow_batch_is_planned_for_if_it_needs_more():
    batches = [list(range(start, start + 16)) for start in range(0, 64, 16)]
    batches.insert(2, [64])
    loader = DataLoader(Ragged([64] * 64 + [1000]), batch_sampler=batches, collate_fn=pad)
    assert planned(Attention(), loader).peak_bytes == pytest.approx(fit_peak(Attention, batch_of(1, 1000)), rel=0.01)
    assert planned(Net(), loader).peak_bytes == pytest.approx(fit_peak(Net, batch_of(16, 64)), rel=0.01)


def test_a_tail_does_not_take_the_place_of_a_rival_that_needs_more():
    shapes = [(1, 1000), *((32, length // 4 + 20) for length in long_tailed(5000))]
    loader = DataLoader(shapes, batch_size=None, collate_fn=lambda shape: batch_of(*shape))
    assert planned(Attention(), loader, scan_items=256).peak_bytes >= 0.99 * fit_peak(Attention, batch_of(1, 1000))


@pytest.mark.slow
def test_at_a_batch_size_of_one_the_longest_of_each_field_is_tried():
    def collate(samples):
        return [pad_sequence(field, batch_first=True) for field in zip(*samples, strict=True)]

    def pair(length, unused):
        return torch.ones(length, WIDTH), torch.ones(unused)

    loader = DataLoader([pair(8, 10), pair(8, 50_000), pair(400, 10)], 1, collate_fn=collate)
    truth = fit_peak(Attention, collate([pair(400, 10)]))
    assert planned(Attention(), loader).peak_bytes == pytest.approx(truth, rel=0.01)


# Sizes that `collate_fn` draws.

SIZES = (32, 16, 256, 64, 32, 32)
DRAWS = {
    "random": lambda: lambda: random.choice(SIZES),
    "torch": lambda: lambda: SIZES[torch.randint(len(SIZES), ())],
    "a generator of its own": lambda: lambda generator=np.random.default_rng(0): int(generator.choice(SIZES)),  # noqa: B008
    "a count of calls": lambda: itertools.cycle(np.repeat(SIZES, 5).tolist()).__next__,
}


@pytest.mark.parametrize("kind", DRAWS)
def test_the_largest_size_that_collate_fn_draws_is_planned_for(kind):
    draw = DRAWS[kind]()

    def collate(samples):
        inputs, targets = pad(samples)
        return inputs[:, :1].repeat(1, draw(), 1), targets

    callback = MemSizeCallback(verbose=False)
    trainer_with(callback, max_steps=1).fit(Net(), DataLoader(Ragged([1] * 64), 8, collate_fn=collate))
    assert callback.estimate.peak_bytes == pytest.approx(fit_peak(Net, batch_of(8, 256)), rel=0.01)


# Loaders that hooks change.


class Resizable(Dataset):
    length = 16

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.ones(self.length, WIDTH), torch.tensor(1.0)


class Data(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.training, self.validation = Resizable(), Resizable()

    def train_dataloader(self):
        return DataLoader(self.training, 8)

    def val_dataloader(self):
        return DataLoader(self.validation, 8)


CHANGES = {
    "the loader's dataset": lambda trainer, value: setattr(trainer.train_dataloader.dataset, "length", 16 * value),
    "the datamodule's dataset": lambda trainer, value: setattr(trainer.datamodule.training, "length", 16 * value),
    "the batch size": lambda trainer, value: setattr(trainer.train_dataloader.batch_sampler, "batch_size", value + 7),
    "validation": lambda trainer, value: setattr(trainer.val_dataloaders.dataset, "length", 64 * value),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_loader_that_a_hook_changes_is_planned_for_as_it_is_at_its_largest(change):
    class Progressive(Validated):
        def on_train_epoch_start(self):
            CHANGES[change](self.trainer, [1, 4, 9][self.current_epoch])

    estimate, truth = whole_run(Progressive, Data, epochs=3)
    assert estimate.peak_bytes == pytest.approx(truth, rel=0.02)


@pytest.mark.slow
def test_a_hook_that_only_looks_at_the_loader_gets_no_note():
    class Looking(Validated):
        def on_train_epoch_start(self):
            self.samples = len(self.trainer.train_dataloader.dataset)

    estimate, truth = whole_run(Looking, Data, epochs=2)
    assert not estimate.notes and estimate.peak_bytes == pytest.approx(truth, rel=0.02)


# The test that follows a fit.


class WithTest(Data):
    def __init__(self, length):
        super().__init__()
        self.test_length = length

    def setup(self, stage):
        if stage == "test":
            self.test = Resizable()
            self.test.length = self.test_length

    def test_dataloader(self):
        return DataLoader(self.test, 8)


@pytest.mark.parametrize(("length", "is_short"), [(512, True), (16, False)])
def test_a_test_that_will_not_fit_is_warned_of_before_the_fit(length, is_short):
    callback = MemSizeCallback(action="raise", budget=budget_for(16), verbose=False)
    data = WithTest(length)
    with memsize_warnings() as warned:
        trainer_with(callback).fit(Validated(), data)
    assert callback.estimate.fits and not hasattr(data, "test")
    assert ["trainer.test() will not fit" in text for text in warned] == [True] * is_short
    assert bool(callback.estimate.notes) is is_short


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "has_note"), [(lambda: budget_for(8), True), (lambda: None, False)])
def test_a_test_loader_that_cannot_be_read_costs_at_most_a_note(budget, has_note):
    class Broken(Data):
        def test_dataloader(self):
            raise FileNotFoundError("test.csv")

    callback = MemSizeCallback(budget=budget(), verbose=False)
    trainer_with(callback).fit(Validated(), Broken())
    assert callback.estimate.fits
    assert any("test loader could not be planned" in note for note in callback.estimate.notes) is has_note
