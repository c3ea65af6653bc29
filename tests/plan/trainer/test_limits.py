"""Runs whose length or precision is not what it seems at first."""

import itertools

import pytest
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, Sampler

from lightning_memsize import MemSizeCallback
from tests.plan.trainer.runs import ROOM, Net, Validated, dataset, scaler, trainer_with


class Endless(Sampler):
    def __iter__(self):
        return itertools.cycle(range(64))


def test_an_endless_sampler_is_scaled():
    module = Net()
    trainer_with(scaler(ROOM), max_steps=2).fit(module, DataLoader(dataset(), 32, sampler=Endless()))
    assert module.sizes == [8] * 8


@pytest.mark.parametrize("drop_last", [False, True])
def test_maximize_leaves_a_fractional_limit_one_batch(drop_last):
    module, callback = Net(), MemSizeCallback(action="maximize", verbose=False)
    trainer_with(callback, limit_train_batches=0.1).fit(module, DataLoader(dataset(105), 2, drop_last=drop_last))
    assert module.sizes == [10]


def test_maximize_leaves_validation_that_follows_one_batch():
    module, callback = Validated(), MemSizeCallback(action="maximize", verbose=False)
    module.batch_size = 2
    trainer_with(callback, limit_val_batches=0.25).fit(module, DataLoader(dataset(), 2), DataLoader(dataset(16), 2))
    assert set(module.sizes) == set(module.eval_sizes) == {4}


@pytest.mark.filterwarnings("ignore:.*AMP with fp16")
@pytest.mark.parametrize(
    ("device", "options", "planned"),
    [
        ("T4", {"precision": "16-mixed"}, "16-mixed"),
        ("T4", {"plugins": [MixedPrecision("bf16-mixed", "cpu")]}, "bf16-mixed"),
        ("L4", {"precision": "bf16-mixed"}, "bf16-mixed"),
    ],
)
def test_a_card_without_bfloat16_is_planned_in_fp16_from_a_cpu(device, options, planned):
    callback = MemSizeCallback(device=device, verbose=False)
    trainer_with(callback, max_steps=1, **options).fit(Net(), DataLoader(dataset(), 4))
    assert callback.estimate.method == "traced" and f", {planned}," in callback.estimate.report()
    assert any("no native bfloat16" in note for note in callback.estimate.notes) == (planned == "16-mixed")
