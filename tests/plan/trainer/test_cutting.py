"""Scaling what has no batch size to set, by cutting each batch inside its step."""

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset

from lightning_memsize import MemSizeCallback, MemSizeWarning, is_rehearsing
from lightning_memsize.inputs.cutting.joining import Joiner
from tests.plan.trainer.runs import (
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
    weights,
)
from tests.truth import fit_peak


def whole_batches(samples=75, size=32, length=16):
    return [[*pair] for pair in zip(*(each.split(size) for each in dataset(samples, length).tensors), strict=True)]


class Batches(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Deaf(DataLoader):
    def __iter__(self):
        return iter(whole_batches(64))


class CountsInSetup(Net):
    def setup(self, stage):
        self.steps = self.trainer.estimated_stepping_batches


class ReadsItsSize(Net):
    def __init__(self):
        super().__init__()
        self.batch_size = 32

    def loss(self, batch):
        return super().loss([batch[0].view(self.batch_size, 16, 4), batch[1]])


class PreparedLate(Net):
    def on_fit_start(self):
        if not is_rehearsing():
            self.scale = 2.0

    def loss(self, batch):
        return super().loss(batch) * self.scale


KINDS = {
    "stream": lambda: (Net(), DataLoader(Stream(75), 32)),
    "stream with a worker": lambda: (Net(), DataLoader(Stream(75), 32, num_workers=1)),
    "stream of batches": lambda: (Net(), DataLoader(Batches(whole_batches()), batch_size=None)),
    "batch_size=None": lambda: (Net(), DataLoader(whole_batches(), batch_size=None, shuffle=True)),
    "no DataLoader": lambda: (Net(), Batches(whole_batches(65))),
    "deaf subclass": lambda: (Net(), Deaf(dataset(), 32)),
    "counted in setup": lambda: (CountsInSetup(), DataLoader(dataset(75), 32)),
    "reads its size": lambda: (ReadsItsSize(), DataLoader(Stream(), 32)),
    "prepared in on_fit_start": lambda: (PreparedLate(), DataLoader(dataset(75), 32)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}], ids=["", "clip"])
def test_cutting_gives_the_weights_of_the_unscaled_run(kind, options):
    module, trainer = assert_same_experiment(KINDS[kind], fitting=ROOM, max_epochs=2, **options)
    assert trainer.accumulate_grad_batches == options.get("accumulate_grad_batches", 1)
    assert getattr(module, "batch_size", 32) == 32


@pytest.mark.slow
def test_under_a_schedule_of_accumulation_and_the_other_namespace():
    class Other(Steps, pytorch_lightning.LightningModule):
        pass

    others = [GradientAccumulationScheduler({0: 1, 1: 2})]
    make = lambda: (Net(), DataLoader(dataset(128), 32))  # noqa: E731
    assert_same_experiment(make, fitting=ROOM, others=others, max_epochs=2)
    assert_same_experiment(lambda: (Other(), DataLoader(Stream(), 32)), fitting=ROOM, package=pytorch_lightning)


@pytest.mark.slow
def test_the_estimate_is_the_allocators_peak():
    callback = scaler(ROOM)
    run(KINDS["stream"], callback)
    assert "is cut into 4 micro-batches of up to 8" in callback.estimate.notes[0]
    assert "effective batch stays 32" in callback.estimate.notes[0]
    batch, callback = batch_of(32), scaler(ROOM)
    peak_bytes = fit_peak(Net, batch, callbacks=[callback])
    assert callback.estimate.batch_size == 8
    assert callback.estimate.peak_bytes == pytest.approx(peak_bytes, rel=0.02)


@pytest.mark.slow
def test_hooks_and_logs_see_whole_batches():
    class Logging(Validated):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.log("train", batch[1].mean(), on_step=False, on_epoch=True)
            return {"loss": loss, "targets": batch[1], "names": [str(each) for each in batch[1].tolist()]}

        def validation_step(self, batch, batch_idx):
            self.log("validation", super().validation_step(batch, batch_idx))

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert len(outputs["targets"]) == len(outputs["names"]) == len(batch[1])
            assert is_rehearsing() or torch.equal(outputs["targets"], batch[1])
            self.losses = [*getattr(self, "losses", []), outputs["loss"].item()]

    def make():
        return Logging(), DataLoader(Stream(75), 32), DataLoader(Stream(141), 128)

    for sanity in (0, 2):
        plain, plain_trainer = run(make, num_sanity_val_steps=sanity)
        with memsize_warnings() as warned:
            module, trainer = run(make, callback := scaler(14), num_sanity_val_steps=sanity)
        assert not warned and callback.estimate.fits
        assert max(module.sizes) == 11 and max(module.eval_sizes) < 32
        assert module.losses == pytest.approx(plain.losses, abs=1e-6)
        torch.testing.assert_close(trainer.callback_metrics, plain_trainer.callback_metrics)


@pytest.mark.slow
def test_predictions_come_back_whole():
    module = Net()
    callback = MemSizeCallback(action="scale", budget=budget_for(20, stage="test"), verbose=False)
    with pytest.warns(MemSizeWarning, match="room for what predict.. keeps"):  # The stream has no length.
        predictions = trainer_with(callback).predict(module, DataLoader(Stream(75), 64))
    assert [len(each) for each in predictions] == [64, 11] and max(module.eval_sizes) == 16
    assert torch.equal(torch.cat(predictions), dataset(75).tensors[1])


def test_a_later_batch_that_is_larger_is_cut_finer():
    batches = [*whole_batches(32, length=4), *whole_batches(32, length=16), *whole_batches(32, length=30)]
    plain, _ = run(lambda: (Net(), Batches(batches)))
    with memsize_warnings() as warned:
        module, _ = run(lambda: (Net(), Batches(batches)), scaler(ROOM))
    assert not warned and module.sizes[:5] == [32, *[8] * 4] and max(module.sizes[5:]) == 5
    torch.testing.assert_close(weights(module), weights(plain), rtol=0, atol=1e-6)


@pytest.mark.slow
def test_maximize_cuts_a_stream_that_does_not_fit_and_leaves_one_that_does():
    assert [max(run(KINDS["stream"], scaler(size, "maximize"))[0].sizes) for size in (ROOM, 64)] == [8, 32]


class Stateful:
    def __init__(self):
        self.batches, self.position = whole_batches(160), 0

    def __iter__(self):
        while self.position < len(self.batches):
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize(("before", "after"), [(ROOM, ROOM), (ROOM, 5), (ROOM, None), (None, ROOM)])
@pytest.mark.slow
def test_resuming_in_the_middle_of_a_stream(before, after):
    def interrupted(first, second):
        saver = ModelCheckpoint(
            ".", every_n_train_steps=2, save_top_k=-1, filename="{step}", enable_version_counter=False
        )
        trainer_with(saver, *first, enable_checkpointing=True).fit(Net(), Stateful())
        trainer_with(*second).fit(module := Net(), Stateful(), ckpt_path="step=2.ckpt")
        return module

    plain, module = interrupted([], []), interrupted(*([scaler(size)] if size else [] for size in (before, after)))
    assert module.order == plain.order != [] and max(module.sizes) == {ROOM: 8, 5: 4, None: 32}[after]
    torch.testing.assert_close(weights(module), weights(plain), rtol=0, atol=1e-6)


def test_nothing_stays_on_the_trainer():
    module, trainer = run(KINDS["stream"], callback := scaler(ROOM))
    trainer.callbacks.remove(callback)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, DataLoader(Stream(), 32))
    assert module.sizes[-2:] == [32, 32]


def test_outputs_are_joined_and_predictions_lose_nothing():
    first, second = torch.ones(2, 3), torch.zeros(1, 3)
    outputs = [
        {"rows": first, "pair": [first, first], "names": ["a", "b"], "mean": torch.tensor(1.0), "tag": "x"},
        {"rows": second, "pair": [second, second], "names": ["c"], "mean": torch.tensor(4.0), "tag": "x"},
    ]
    guessed = []
    whole = Joiner([2, 1], on_unknown=guessed.append).join((), outputs)
    assert guessed == [("mean",)]
    assert whole["rows"].shape == whole["pair"][1].shape == (3, 3) and len(whole["pair"]) == 2
    assert (whole["names"], whole["mean"].item(), whole["tag"]) == (["a", "b", "c"], 2.0, "x")
    assert Joiner([2, 1], keeps_all=True).join((), outputs)["mean"] == [1.0, 4.0]
    ragged = [torch.ones(2, 5), torch.ones(1, 7)]
    assert [each.shape for each in Joiner([2, 1], keeps_all=True).join((), ragged)] == [(2, 5), (1, 7)]
