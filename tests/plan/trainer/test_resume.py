"""Resuming a scaled run, against resuming the same run without the callback."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback
from lightning_memsize._compat.lightning_loaders import repeats_last_batch
from lightning_memsize.plan.callback_state import STATE_VERSION
from tests.plan.trainer.runs import (
    RESIZED,
    ROOM,
    Net,
    dataset,
    memsize_warnings,
    scaler,
    trainer_with,
    uncuttable,
    weights,
)

pytestmark = pytest.mark.filterwarnings(f"ignore:.*{RESIZED}")
SAVED_STATE = json.loads((Path(__file__).parents[2] / "samples" / "callback-state-v1.json").read_text())


class Resumable(DataLoader):
    position = 0

    def __iter__(self):
        for index, batch in enumerate(super().__iter__()):
            if index >= self.position:
                self.position = (index + 1) % len(self)
                yield batch

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def interrupted(first, second, loader=DataLoader, step=2, samples=160, edit=None, collates=(uncuttable, uncuttable)):
    """Train for `step` steps of an epoch of five, then finish two epochs from that checkpoint.

    By default the batches cannot be cut, so that the loader is resized, as earlier releases did with any loader.
    """
    saver = ModelCheckpoint(f"saved-{len(first)}", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer_with(saver, *first, enable_checkpointing=True).fit(
        Net(), loader(dataset(samples), 32, collate_fn=collates[0])
    )
    path = Path(saver.dirpath) / f"step={step}.ckpt"
    if edit:
        checkpoint = torch.load(path)
        edit(checkpoint)
        torch.save(checkpoint, path)
    module, trainer = Net(), trainer_with(*second, max_epochs=2)
    trainer.fit(module, loader(dataset(samples), 32, collate_fn=collates[1]), ckpt_path=path)
    return module, trainer


@pytest.mark.parametrize(
    ("before", "after", "size", "options"),
    [
        (8, 8, 8, {}),
        (8, 33, 32, {}),
        (8, ROOM, 8, {"collates": (uncuttable, None)}),
        (8, 16, 8, {"collates": (uncuttable, None), "loader": Resumable}),
        (ROOM, 19, 16, {"collates": (None, None), "loader": Resumable}),
        (16, 4, 4, {}),
        (None, 8, 8, {}),
        (8, "warn", 32, {}),
        (8, 8, 8, {"step": 5}),
        (None, 8, 8, {"step": 5}),
        (8, "warn", 32, {"step": 5, "samples": 140}),
        (8, 16, 8, {"loader": Resumable}),
        (None, "warn", 32, {"loader": Resumable}),
    ],
)
@pytest.mark.slow
def test_a_resumed_run_sees_the_data_that_it_would_without_us(before, after, size, options):
    plain, plain_trainer = interrupted([], [], **options)
    second = MemSizeCallback(verbose=False) if after == "warn" else scaler(after)
    module, trainer = interrupted([scaler(before)] if before else [], [second], **options)
    assert max(module.sizes) == size and second.estimate.batch_size == size
    assert module.order == plain.order
    assert trainer.global_step == plain_trainer.global_step
    torch.testing.assert_close(weights(module), weights(plain), rtol=0, atol=1e-6)


def test_scaling_starts_from_the_end_of_an_epoch_with_a_short_last_batch():
    plain, plain_trainer = interrupted([], [], step=5, samples=140)
    module, trainer = interrupted([], [scaler(8)], step=5, samples=140)
    assert module.order[-140:] == plain.order[-140:] and len(module.order) <= len(plain.order)
    assert trainer.global_step == plain_trainer.global_step


@pytest.mark.slow
def test_a_loader_that_saved_its_position_keeps_its_size():
    with memsize_warnings() as warned:
        module, _ = interrupted([scaler(16)], [scaler(4)], Resumable)
    assert set(module.sizes) == {16} and len(module.order) == 96 + 160
    assert sum("the loader's position" in text for text in warned) == 1


@pytest.mark.slow
def test_its_batches_are_cut_further_where_they_can_be():
    module, _ = interrupted([scaler(16)], [scaler(5)], Resumable, collates=(uncuttable, None))
    assert set(module.sizes) == {4} and len(module.order) == 96 + 160


def test_resuming_such_a_loader_unscaled_is_warned_about():
    with memsize_warnings() as warned:
        interrupted([scaler(16)], [MemSizeCallback(verbose=False)], Resumable)
    assert "may lose or repeat data" in warned[-1]


@pytest.mark.slow
def test_maximize_resumes_at_the_size_that_it_chose():
    module, trainer = interrupted([scaler(20, "maximize")], [scaler(40, "maximize")])
    assert module.sizes == [20] * (14 + repeats_last_batch(trainer)) and trainer.accumulate_grad_batches == 1


@pytest.mark.slow
def test_the_state_of_the_first_format_is_written_and_read():
    def swap(checkpoint):
        assert checkpoint["callbacks"]["MemSizeCallback"] == SAVED_STATE
        checkpoint["callbacks"]["MemSizeCallback"] = SAVED_STATE

    module, trainer = interrupted([scaler(8)], [scaler(64)], Resumable, edit=swap)
    assert (set(module.sizes), trainer.accumulate_grad_batches) == ({8}, 4)


@pytest.mark.slow
def test_a_later_format_is_ignored_with_a_warning():
    def from_the_future(checkpoint):
        checkpoint["callbacks"]["MemSizeCallback"] = {"format_version": STATE_VERSION + 1}

    with memsize_warnings() as warned:
        interrupted([scaler(32)], [scaler(32)], edit=from_the_future)
    assert len(warned) == 1 and f"format_version {STATE_VERSION + 1}" in warned[0]


def test_checkpoints_hold_the_requested_hparams():
    class Saving(Net):
        def __init__(self, batch_size=32):
            super().__init__()
            self.save_hyperparameters()

        def on_train_end(self):
            assert self.hparams.batch_size == 8
            self.trainer.save_checkpoint("last.ckpt")

    module = Saving()
    trainer_with(scaler(8)).fit(module, DataLoader(dataset(), 32, collate_fn=uncuttable))
    assert Saving.load_from_checkpoint("last.ckpt").hparams.batch_size == module.hparams.batch_size == 32
