"""`estimate()` and `Estimate`, as a user calls and stores them."""

import dataclasses
import json
import pickle

import pytest
import pytorch_lightning
import torch
from torch import nn

import lightning_memsize
from lightning_memsize import Estimate, estimate
from tests.rehearsal.cases import Lit, error_of, mlp, rows, squared
from tests.truth import allocator_peak, fit_peak

WEIGHTS = sum(weight.nbytes for weight in mlp().parameters())


def loss_fn(module, batch):
    return module(batch).square().mean()


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 0.01),
        ({"accumulate_grad_batches": 4}, 0.01),
        ({"precision": "64-true"}, 0.01),
        ({"precision": "bf16-mixed"}, 0.03),
        ({"precision": "bf16-true"}, 0.03),
        ({"precision": "16-true"}, 0.03),
    ],
    ids=str,
)
def test_matches_a_real_fit(options, tolerance):
    result, error = error_of(lambda: Lit(mlp(), squared), rows(512), **options)
    assert abs(error) < tolerance
    assert sum(result.breakdown.values()) == result.peak_bytes == max(result.phases.values())
    assert (list(result.phases), result.batch_size) == (["forward", "backward", "optimizer"], 512)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda weights, lr: torch.optim.SGD(weights, lr),
        lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.9, weight_decay=0.1),
        lambda weights, lr: torch.optim.Adam(weights, lr, amsgrad=True),
        lambda weights, lr: torch.optim.AdamW(weights, lr, foreach=True),
        lambda weights, lr: torch.optim.AdamW(weights, lr, fused=True),
        torch.optim.Adagrad,
        torch.optim.RMSprop,
        torch.optim.Adafactor,
        torch.optim.NAdam,
        torch.optim.RAdam,
        torch.optim.ASGD,
        torch.optim.Rprop,
    ],
)
def test_any_optimizer(optimizer):
    assert abs(error_of(lambda: Lit(mlp(), squared, optimizer), rows(8))[1]) < 0.01
    assert estimate(Lit(mlp(), squared, optimizer), rows(8), device="L4").method == "traced"


class Evaluated(Lit):
    def validation_step(self, batch, batch_idx):
        self.net(batch.repeat(16, 1))

    def test_step(self, batch):
        self.net(batch)

    def forward(self, batch):
        return self.net(batch)


def test_validation_sits_on_top_of_the_training_state():
    result = estimate(Evaluated(mlp(), squared), rows(256))
    assert result.phases["validation"] == result.peak_bytes
    assert result.peak_bytes == pytest.approx(
        fit_peak(lambda: Evaluated(mlp(), squared), rows(256), validate=True), 0.01
    )
    assert result.breakdown["gradients"] == 0
    assert result.breakdown["optimizer_state"] == pytest.approx(2 * WEIGHTS, 0.001)


def test_validation_that_needs_another_batch_is_left_out_with_a_note():
    class Paired(Lit):
        def validation_step(self, batch):
            self.net(batch["inputs"])

    result = estimate(Paired(mlp(), squared), rows(8))
    assert (result.method, "validation" in result.phases) == ("traced", False)
    assert 'stage="validate"' in result.notes[0]


@pytest.mark.parametrize("stage", ["test", "predict"])
def test_inference_holds_no_training_state(stage):
    with allocator_peak() as truth, torch.inference_mode():
        mlp()(rows().clone())
    result = estimate(Evaluated(mlp(), squared), rows(), stage=stage)
    assert result.phases == {stage: result.peak_bytes}
    assert result.peak_bytes == pytest.approx(truth.bytes, 0.01)


@pytest.mark.slow
def test_plain_meta_and_standalone_modules_agree():
    class Standalone(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            return squared(self, batch)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            steps = self.trainer.estimated_stepping_batches
            return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)]

    with torch.device("meta"):
        on_meta = mlp()
    expected = estimate(Lit(mlp(), squared), rows(), device="L4").peak_bytes
    for module, batch in ((mlp(), rows()), (on_meta, rows().to("meta")), (mlp(), (1024, 128))):
        assert estimate(module, batch, device="L4", optimizer=torch.optim.AdamW, loss_fn=loss_fn).peak_bytes == expected
    assert estimate(Standalone(), rows(), device="L4").peak_bytes == expected
    with torch.inference_mode(), torch.device("meta"):
        assert estimate(on_meta, (1024, 128), device="L4", loss_fn=loss_fn).peak_bytes == expected


def test_a_plain_module_needs_nothing_but_a_batch():
    result = estimate(nn.Sequential(nn.Embedding(100, 128), mlp()), (4, 16))
    assert (result.method, result.batch_size) == ("traced", 4)
    assert sum("assumed" in note for note in result.notes) == 2
    assert estimate(mlp(), (rows(), torch.zeros(1024))).method == "traced"


def test_tied_and_frozen_weights_count_once_and_without_state():
    net = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
    net[1].weight = net[0].weight
    net[2].requires_grad_(False)
    parts, size = estimate(net, (1, 64), loss_fn=loss_fn).breakdown, 64 * 64 * 4
    assert (parts["parameters"], parts["gradients"], parts["optimizer_state"]) == (2 * size, size, 2 * size + 4)


def test_fits_is_required_against_budget():
    needed = estimate(mlp(), rows()).required_bytes
    assert [estimate(mlp(), rows(), budget=budget).fits for budget in (needed, needed - 1)] == [True, False]


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ({"precision": 16}, {"precision": "16-mixed"}),
        ({"precision": " BF16_true"}, {"precision": "bf16-true"}),
        ({"devices": [0, 3]}, {"devices": 2, "strategy": "ddp"}),
        ({"devices": "0, 3"}, {"devices": 2}),
        ({"stage": "Predict"}, {"stage": "predict"}),
    ],
    ids=str,
)
def test_options_as_people_type_them(typed, clean):
    assert estimate(mlp(), rows(8), device="t4", **typed) == estimate(mlp(), rows(8), device="T4", **clean)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "'16-mixed'"),
        ({"stage": "train"}, "'fit'"),
        ({"devices": 0}, "1 or more"),
        ({"devices": "two"}, "whole number"),
        ({"accumulate_grad_batches": 1.5}, "whole number"),
        ({"budget": 0.9}, "90%"),
        ({"device": "H1000"}, "H100"),
        ({"optimizer": "adam"}, "function"),
        ({"batch": (0, 128)}, "positive"),
        ({"batch": torch.utils.data.DataLoader([1])}, "one batch"),
        ({"module": Lit(mlp(), squared), "loss_fn": loss_fn}, "plain modules"),
        ({"module": mlp}, "nn.Module"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_wrong_options_say_what_would_be_right(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimate(**{"module": mlp(), "batch": rows(8), **options})


@pytest.mark.slow
def test_an_estimate_is_frozen_and_survives_storage():
    result = estimate(mlp(), rows(), device="T4", advice=True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.fits = True
    assert pickle.loads(pickle.dumps(result)) == result
    assert json.loads(json.dumps(result.to_dict())) == result.to_dict()
    assert Estimate.from_dict(json.loads(json.dumps(result.to_dict()))) == result
    assert str(result) == result.report()


def test_every_public_name_imports():
    assert [
        getattr(lightning_memsize, name).__name__ for name in lightning_memsize.__all__
    ] == lightning_memsize.__all__


def test_functions_that_name_the_module_reach_its_copy():
    model = mlp()
    named = estimate(
        model,
        rows(64),
        optimizer=lambda _: torch.optim.AdamW(model.parameters()),
        loss_fn=lambda _, batch: loss_fn(model, batch),
    )
    assert named.breakdown == estimate(model, rows(64), loss_fn=loss_fn).breakdown


def test_an_optimizer_over_other_weights_does_not_fit():
    weights = list(mlp().parameters())
    with pytest.warns(lightning_memsize.MemSizeWarning, match="parameters that it is given"):
        assert estimate(mlp(), rows(64), optimizer=lambda _: torch.optim.AdamW(weights)).fits is None


@pytest.mark.parametrize("device", ["cpu", "L4"])
def test_counts_a_teacher_that_the_loss_holds(device):
    teacher = mlp().requires_grad_(False)
    result = estimate(mlp(), rows(64), device=device, loss_fn=lambda model, x: (model(x) - teacher(x)).sum())
    assert result.breakdown["buffers"] == WEIGHTS


@pytest.mark.parametrize(
    "criterion", [nn.MSELoss(), nn.functional.cross_entropy, "mse"], ids=["module", "function", "name"]
)
def test_refuses_a_criterion_as_loss_fn(criterion):
    with pytest.raises(TypeError, match="the module and the batch"):
        estimate(mlp(), rows(8), loss_fn=criterion)


@pytest.mark.parametrize(("stage", "hook"), [("validate", "validation_step"), ("test", "test_step")])
def test_refuses_a_stage_without_its_step(stage, hook):
    with pytest.raises(ValueError, match=hook):
        estimate(Lit(mlp(), squared), rows(8), stage=stage)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript compiler")
def test_a_torchscript_module_as_the_root():
    assert estimate(torch.jit.trace(mlp(), rows(8)), rows(8)).method == "traced"


def test_a_capturable_optimizer():
    result = estimate(mlp(), rows(8), device="L4", optimizer=lambda weights: torch.optim.Adam(weights, capturable=True))
    assert result.method == "traced"


def test_says_why_a_frozen_module_has_no_training_step():
    with pytest.warns(lightning_memsize.MemSizeWarning, match="no output needs a gradient"):
        estimate(mlp().requires_grad_(False), rows(8))


def test_a_shape_becomes_tokens_past_a_table_of_positions():
    model = nn.Sequential(nn.Embedding(10, 8))
    model.positions = nn.Parameter(torch.zeros(8))
    assert estimate(model, tuple(torch.tensor([4, 5]).numpy())).method == "traced"


def test_notes_what_it_leaves_out():
    class Masked(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x)

    class WithSetup(Lit):
        def setup(self, stage):
            self.head = nn.Linear(128, 10)

    assert "required arguments" in " ".join(estimate(Masked(128, 4), (rows(8), rows(8))).notes)
    assert "setup()" in " ".join(estimate(WithSetup(mlp(), squared), rows(8)).notes)
    assert "setup()" not in " ".join(estimate(Lit(mlp(), squared), rows(8)).notes)
    assert "but not T4" in estimate(mlp(), (4_000_000, 128), device="T4", budget="80GiB").notes[0]


def test_batch_size_of_unstacked_samples():
    batch = ([torch.ones(3, 128)] * 2, [{"boxes": torch.ones(5, 4)}] * 2)
    assert estimate(Lit(mlp(), lambda module, batch: squared(module, batch[0][0])), batch).batch_size == 2
