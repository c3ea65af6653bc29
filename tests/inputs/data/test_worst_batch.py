"""Data whose shapes vary: planning for the largest samples, and noticing a batch that is larger still."""

import re

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

from lightning_memsize import MemSizeCallback
from lightning_memsize.inputs.data.building import build_batch
from lightning_memsize.inputs.data.scan import profile_of
from lightning_memsize.inputs.data.scan_order import ScanLimits
from lightning_memsize.units import format_bytes
from tests.plan.trainer.runs import Net, Ragged, Validated, batch_of, budget_for, memsize_warnings, pad, trainer_with
from tests.truth import fit_peak
from tests.witness import Witness


def ragged(lengths, size=8):
    return DataLoader(Ragged(lengths), size, collate_fn=pad)


def test_the_plan_is_for_a_long_sample_late_in_the_epoch():
    callback = MemSizeCallback(verbose=False)
    trainer_with(callback, max_steps=1).fit(Net(), ragged([16] * 190 + [128] + [16] * 9))
    worst, first = (fit_peak(Net, batch_of(8, length)) for length in (128, 16))
    assert callback.estimate.peak_bytes == pytest.approx(worst, rel=0.01)
    note = callback.estimate.notes[0]
    assert "all 200 samples seen" in note and format_bytes(callback.estimate.peak_bytes) in note
    assert float(re.search(r"first batch peaks at ([\d.]+) KiB", note)[1]) * 1024 == pytest.approx(first, rel=0.01)


@pytest.mark.slow
def test_scaling_keeps_the_worst_batch_within_the_budget():
    callback = MemSizeCallback(action="scale", budget=budget_for(4, length=128), verbose=False)
    module = Net()
    with memsize_warnings() as warned:
        trainer_with(callback).fit(module, ragged([16] * 60 + [128] + [16] * 3, 32))
    assert module.sizes[0] == 32 and max(module.sizes[1:]) <= 4 and not warned


def test_the_scan_is_bounded_and_spread_over_the_dataset():
    class Recorded(Ragged):
        read = Witness()

        def __getitem__(self, index):
            self.read.append(index)
            return super().__getitem__(index)

    loader = DataLoader(Recorded(range(1, 1001)), 8, collate_fn=pad)
    profile = profile_of(loader, ScanLimits(items=40))
    assert profile.seen == len(Recorded.read) <= 40 and profile.samples == 1000
    assert {index // 100 for index in Recorded.read} == set(range(10))
    assert build_batch(profile.worst(3))[0].shape == (3, 1000, 4)
    assert profile_of(loader, ScanLimits(seconds=0)).seen == 2


def test_each_field_is_padded_to_its_own_longest():
    pairs = [(torch.ones(9), torch.ones(2)), (torch.ones(3), torch.ones(7)), (torch.ones(2), torch.ones(2))]

    def collate(samples):
        return [pad_sequence(field, batch_first=True) for field in zip(*samples, strict=True)]

    source, target = build_batch(profile_of(DataLoader(pairs, 1, collate_fn=collate), ScanLimits()).worst(5))
    assert (source.shape, target.shape) == ((5, 9), (5, 7))


def test_text_is_measured_after_it_is_tokenised():
    def tokenise(texts):
        return pad_sequence([torch.ones(len(text.split())) for text in texts], batch_first=True)

    loader = DataLoader(["one", "incomprehensibilities", "a b c d"], 2, collate_fn=tokenise)
    batch = build_batch(profile_of(loader, ScanLimits()).worst(4))
    assert batch.shape == (4, 4)
    assert not batch.all(), "without any padding, attention may skip its mask"


def test_batches_filled_up_to_a_number_of_tokens_are_taken_whole():
    batches = [list(range(16)), [16, 17], list(range(18, 26)), [26]]
    loader = DataLoader(Ragged([4] * 16 + [40] * 2 + [8] * 9), batch_sampler=batches, collate_fn=pad)
    profile = profile_of(loader, ScanLimits())
    assert profile.size == 16
    assert [build_batch(profile.worst(size))[0].shape[:2] for size in (16, 8)] == [(2, 40), (1, 40)]


def test_an_example_batch_declares_the_worst_case_and_the_dataset_is_left_alone():
    class Guarded(Ragged):
        opened = False

        def __getitem__(self, index):
            assert Guarded.opened
            return super().__getitem__(index)

    class Opening(Net):
        def on_fit_start(self):
            Guarded.opened = True

    callback = MemSizeCallback(example_batch=batch_of(8, 128), verbose=False)
    with memsize_warnings() as warned:
        trainer_with(callback).fit(Opening(), DataLoader(Guarded([16] * 32), 8, collate_fn=pad))
    assert callback.estimate.peak_bytes == pytest.approx(fit_peak(Net, batch_of(8, 128)), rel=0.01)
    assert not warned


class Growing(IterableDataset):
    def __init__(self, *lengths):
        self.lengths = lengths

    def __iter__(self):
        return (batch_of(8, length) for length in self.lengths)


def test_a_larger_batch_that_will_not_fit_is_announced_once_before_it_runs():
    module = Net()
    callback = MemSizeCallback(budget=budget_for(8, length=64), verbose=False)
    loader = DataLoader(Growing(16, 20, 48, 60, 128, 256), batch_size=None)
    with pytest.warns(match="larger than planned") as caught:
        module.on_train_batch_start = lambda *_: counts.append(sum("than planned" in str(w.message) for w in caught))
        counts = []
        trainer_with(callback).fit(module, loader)
    assert counts[-6:] == [0, 0, 0, 0, 1, 1]
    assert "8x128x4" in next(str(w.message) for w in caught if "than planned" in str(w.message))


def test_a_larger_validation_batch_is_announced():
    callback = MemSizeCallback(budget=budget_for(8), scan_items=2, verbose=False)
    with memsize_warnings() as warned:
        trainer_with(callback).fit(Validated(), ragged([16] * 8), ragged([16] * 12 + [200] + [16] * 11))
    assert callback.estimate.fits
    assert len(warned) == 1 and "validation batch (8x200x4) is larger than planned" in warned[0]


@pytest.mark.parametrize("sanity", [0, 1])
@pytest.mark.parametrize("training", [ragged([16] * 8), DataLoader(Growing(16), batch_size=None)])
@pytest.mark.slow
def test_a_validation_stream_joins_the_estimate_at_its_first_batch(training, sanity):
    callback = MemSizeCallback(budget=budget_for(8), verbose=False)
    with memsize_warnings() as warned:
        validation = DataLoader(Growing(200), batch_size=None)
        trainer_with(callback, num_sanity_val_steps=sanity).fit(Validated(), training, validation)
    assert callback.estimate.fits is False
    assert callback.estimate.phases["validation"] == callback.estimate.peak_bytes
    assert len(warned) == 1 and "short by" in warned[0]
