"""Under "auto", a run that does not fit ends with the results of the unchanged run, and with its module as it was."""

import contextvars
import copy
import io
import pickle
import random
import re
import threading
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, IterableDataset

import lightning_memsize
from lightning_memsize import MemSizeCallback
from tests.auto.models import (
    Classifier,
    Contrastive,
    Gan,
    Language,
    Residual,
    UNet,
    assert_same_results,
    auto_with,
    convolution,
    fit,
    flat,
    savings_of,
    seeded,
)
from tests.plan.trainer.runs import memsize_warnings, trainer_with
from tests.truth import allocator_peak

MODELS = {
    "residual": (Classifier, 8),
    "flat": (flat, 8),
    "U-Net": (lambda: Classifier(UNet()), 8),
    "contrastive": (Contrastive, 8),
    "GAN": (Gan, 8),
    "language": (Language, 1),
}


def blocks_of(callback):
    return savings_of(callback)["checkpointed_blocks"]


@pytest.mark.parametrize("name", MODELS)
def test_a_run_keeps_its_results_within_the_budget(name):
    make, batch_size = MODELS[name]
    callback = auto_with(0.6, make, batch_size)
    _, warned = assert_same_results(make, callback, batch_size=batch_size)
    assert (warned, callback.estimate.fits, callback.estimate.batch_size) == ([], True, batch_size)
    assert blocks_of(callback)
    assert max(callback.measured.values()) == pytest.approx(callback.estimate.peak_bytes, rel=0.04)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
@pytest.mark.slow
def test_in_other_precisions(precision):
    callback = auto_with(0.6, Language, 1, precision)
    assert assert_same_results(Language, callback, batch_size=1, precision=precision)[1] == []
    assert blocks_of(callback)


@pytest.mark.slow
def test_a_run_that_fits_is_left_alone():
    callback = auto_with(1.05, Classifier)
    assert assert_same_results(Classifier, callback)[1] == []
    assert ("savings" in callback.state_dict(), callback.estimate.notes) == (False, ())


@pytest.mark.slow
def test_less_room_takes_more_compute_and_the_printed_code_does_the_same():
    shares = []
    for share in (0.85, 0.6, 0.45):
        fit(Classifier, callback := auto_with(share, Classifier))
        shares.append(savings_of(callback)["recomputed_share"])
    assert 0 < shares[0] < shares[1] < shares[2] < 1
    percent, code = re.search(r"repeats (\d+)% .* permanent: (.*)", callback.estimate.notes[0]).groups()
    assert int(percent) == round(100 * shares[2])

    module, loader = seeded(Classifier, 8)
    exec(code.split("; ")[0], {"self": module, "lightning_memsize": lightning_memsize})
    with allocator_peak() as peak:
        trainer_with().fit(module, loader)
    assert peak.bytes == pytest.approx(callback.estimate.peak_bytes, rel=0.1)


# What is cheapest.


def without_norms(*layers):
    return Classifier(
        nn.Sequential(nn.Conv2d(3, 8, 1), *(nn.Sequential(*layers, nn.Conv2d(8, 8, 1), nn.GELU()) for _ in range(6)))
    )


class Counts(Classifier):
    def __init__(self):
        super().__init__(without_norms().net)
        self.calls = 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return super().training_step(batch, batch_idx) * self.calls


class LogsAMaximum(Counts):
    def training_step(self, batch, batch_idx):
        self.log("brightest", batch[0].max())
        return Classifier.training_step(self, batch, batch_idx)


class Measures(Counts):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        self.mean(batch[1].float())
        self.log("mean", self.mean, on_epoch=True)
        return Classifier.training_step(self, batch, batch_idx)


@pytest.mark.parametrize(
    ("make", "is_exact"),
    [
        (without_norms, True),
        (Measures, True),
        (lambda: without_norms(nn.Dropout(0.1)), False),
        (Counts, False),
        (LogsAMaximum, False),
    ],
)
@pytest.mark.slow
def test_micro_batches_come_first_where_they_are_exact(make, is_exact):
    callback = auto_with(0.7, make)
    assert assert_same_results(make, callback)[1] == []
    assert (callback.estimate.batch_size < 8, not blocks_of(callback)) == (is_exact, is_exact)


class Wide(Classifier):
    """Its old gradients lie beside the one large tensor of its forward pass."""

    def __init__(self, reads_gradients=False):
        super().__init__(
            nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(768, 512), nn.Unflatten(1, (8, 8, 8)))
        )
        self.reads_gradients = reads_gradients

    def training_step(self, batch, batch_idx):
        torch.empty(2**21, device=self.device)
        gradient = self.net[2].weight.grad
        self.log("norm", gradient.norm() if self.reads_gradients and gradient is not None else 0.0)
        return super().training_step(batch, batch_idx)


@pytest.mark.slow
def test_gradients_are_cleared_early_unless_the_step_reads_them():
    callback = auto_with(0.95, Wide)
    assert assert_same_results(Wide, callback)[1] == []
    assert (savings_of(callback)["clears_gradients"], blocks_of(callback)) == (True, [])
    with pytest.raises(lightning_memsize.MemoryBudgetError):
        fit(lambda: Wide(reads_gradients=True), auto_with(0.95, Wide))


class KeepsLogits(Language):
    def training_step(self, batch, batch_idx):
        self.output = self.net(batch[0], labels=batch[0])
        return self.output.loss

    def on_train_batch_end(self, *args):
        self.log("logit", self.output.logits.mean() * 1000)


@pytest.mark.parametrize("kind", [Language, KeepsLogits])
@pytest.mark.slow
def test_a_large_vocabulary_gets_a_chunked_loss(kind):
    def make():
        return kind(vocabulary=4096)

    data = {"samples": 2, "length": 4096}
    callback = auto_with(0.65, make, 1, **data)
    assert assert_same_results(make, callback, batch_size=1, data_options=data)[1] == []
    assert savings_of(callback)["chunked_head"] == "net.lm_head"


@pytest.mark.slow
def test_where_nothing_exact_fits_it_scales_with_that_warning():
    _, _, warned = fit(
        Classifier, callback := auto_with(0.2, Classifier, 32, samples=64), batch_size=32, data_options={"samples": 64}
    )
    assert callback.estimate.fits and callback.estimate.batch_size < 32
    assert len(warned) == 1 and "BatchNorm now takes its statistics" in warned[0] and "dropout" in warned[0]


@pytest.mark.slow
def test_a_compiled_step_is_left_alone_and_told_why():
    def make():
        module = Classifier()
        module.net.compile(backend="aot_eager")
        return module

    _, _, warned = fit(make, callback := auto_with(0.7, Classifier))
    assert not blocks_of(callback) and "BatchNorm" in warned[0]
    assert any("Nothing is checkpointed, because the step is compiled" in note for note in callback.estimate.notes)


# Blocks with side effects.

CALLS = []


class WithEffect(Residual):
    def __init__(self, effect):
        super().__init__(8)
        self.effect, self.count, self.kept = effect, 0, []
        self.generator, self.numbers = torch.Generator().manual_seed(0), np.random.default_rng(0)
        self.register_buffer("average", torch.zeros(8))
        self.register_buffer("variance", torch.ones(8))

    def forward(self, x):
        return super().forward(self.effect(self, x).sin())


def counts(block, x):
    block.count += 1
    return x * block.count


def appends(block, x):
    block.kept.append(1)
    return x


def appends_to_a_global(block, x):
    CALLS.append(1)
    return x


def averages(block, x):
    block.average.lerp_(x.detach().mean((0, 2, 3)), 0.5)
    return x


EFFECTS = {
    "a counter": counts,
    "a list": appends,
    "a global": appends_to_a_global,
    "a buffer": averages,
    "a functional batch norm": lambda block, x: nn.functional.batch_norm(
        x, block.average, block.variance, training=True
    ),
    "its input": lambda block, x: x.mul_(2),
    "a generator of torch": lambda block, x: x * torch.rand(x.shape, generator=block.generator),
    "a generator of NumPy": lambda block, x: x * block.numbers.random(),
    "Python's generator": lambda block, x: x * random.random(),
}


def around(block):
    random.seed(0)
    CALLS.clear()
    return Classifier(nn.Sequential(nn.Conv2d(3, 8, 1), block, *(Residual(8) for _ in range(3))))


def is_inside_a_block(position, callback):
    """Return whether the whole of `net[position]` is recomputed."""
    spans = [re.fullmatch(r"net\[(\d+):(\d+)\]", name) for name in blocks_of(callback)]
    in_a_span = any(int(span[1]) <= position < int(span[2]) for span in spans if span)
    return in_a_span or f"net.{position}" in blocks_of(callback)


def lowest_budget(make):
    """Return a callback that has to checkpoint all that it can."""
    module, loader = seeded(make, 8)
    advice = lightning_memsize.estimate(module, next(iter(loader)), advice=True).advice
    budget = next(fix.required_bytes for fix in advice if fix.title == "Checkpointing")
    return MemSizeCallback(action="auto", budget=int(budget * 1.02), verbose=False)


@pytest.mark.parametrize("name", EFFECTS)
@pytest.mark.slow
def test_a_block_with_a_side_effect_is_not_checkpointed(name):
    def make():
        return around(WithEffect(EFFECTS[name]))

    callback = lowest_budget(make)
    module, warned = assert_same_results(make, callback)
    assert warned == [] and blocks_of(callback)
    # An input that is changed in place does no harm in a span that has made it.
    assert not is_inside_a_block(1, callback) or (name == "its input" and is_inside_a_block(0, callback))
    assert {module.net[1].count, len(module.net[1].kept), len(CALLS)} <= {0, 3}


@pytest.mark.slow
def test_the_same_block_without_one_is():
    def make():
        return around(WithEffect(lambda block, x: x))

    assert_same_results(make, callback := lowest_budget(make))
    assert is_inside_a_block(1, callback)


@pytest.mark.slow
def test_a_hook_fires_once():
    def make():
        module = around(Residual(8))
        module.net[1].inner[0].register_forward_hook(lambda *args: CALLS.append(1))
        return module

    assert_same_results(make, lowest_budget(make))
    assert len(CALLS) == 3


SCALE = 1.0
VARIABLE = contextvars.ContextVar("variable", default=1.0)
LOCAL = threading.local()


class Attention(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x).sin() * VARIABLE.get()


class GoesByAGlobal(nn.Module):
    def forward(self, x):
        return (x * SCALE).sin().sin()


class GoesByItsThread(nn.Module):
    def forward(self, x):
        return x.sin().sin().sin() if LOCAL.is_in_the_step else x


class InAContext(Classifier):
    """What its step sets for the forward pass has ended by the time of backward."""

    def __init__(self, layer):
        super().__init__(nn.Sequential(*convolution(3, 8), layer(), layer(), *(Residual(8) for _ in range(5))))

    def training_step(self, batch, batch_idx):
        global SCALE
        if isinstance(self.net[3], GoesByAGlobal):
            SCALE = 2.0
        token, LOCAL.is_in_the_step = VARIABLE.set(2.0), True
        with sdpa_kernel(SDPBackend.MATH):
            loss = super().training_step(batch, batch_idx)
        SCALE, LOCAL.is_in_the_step = 1.0, False
        VARIABLE.reset(token)
        return loss


@pytest.mark.parametrize("layer", [Attention, GoesByAGlobal, GoesByItsThread])
@pytest.mark.slow
def test_a_block_gets_the_context_that_it_had_or_is_left_out(layer):
    make = partial(InAContext, layer)
    callback = auto_with(0.7, make)
    assert assert_same_results(make, callback)[1] == []
    assert blocks_of(callback) and is_inside_a_block(3, callback) == (layer is Attention)


@pytest.mark.slow
def test_blocks_that_are_unfrozen_later_count():
    class Unfreezes(Classifier):
        def on_train_epoch_start(self):
            self.net[:-1].requires_grad_(self.current_epoch > 0)

    callback = auto_with(0.6, Classifier)
    assert assert_same_results(Unfreezes, callback, max_epochs=2)[1] == []
    assert max(callback.measured.values()) < callback.estimate.budget_bytes


# No mark.


class Looks(pl.Callback):
    def on_train_batch_end(self, trainer, module, *args):
        self.pickled = pickle.dumps(module.net)
        self.copied = copy.deepcopy(module.net)


@pytest.mark.slow
def test_between_steps_and_afterwards_the_module_is_as_it_was():
    plain, _, _ = fit(Classifier)
    module, _, _ = fit(Classifier, callback := auto_with(0.6, Classifier), looks := Looks())
    assert blocks_of(callback) and b"lightning_memsize" not in looks.pickled
    for net in (module.net, looks.copied):
        assert [vars(part).keys() for part in net.modules()] == [vars(part).keys() for part in plain.net.modules()]
    assert vars(module.trainer.strategy).keys() == vars(plain.trainer.strategy).keys()
    torch.export.save(torch.export.export(module.net.eval(), (torch.ones(2, 3, 8, 8),)), io.BytesIO())


# Validation and streams.


class Validated(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("validation", self.net(batch[0]).mean())


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


@pytest.mark.parametrize("form", [lambda data: data, Stream])
@pytest.mark.slow
def test_a_validation_that_is_too_large_is_cut_and_training_is_not(form):
    def run(*callbacks):
        module, loader = seeded(Validated, 8)
        trainer = trainer_with(*callbacks)
        with memsize_warnings() as warned:
            trainer.fit(module, DataLoader(form(loader.dataset), 8), DataLoader(form(module.data(96)), 96))
        return module.state_dict(), dict(trainer.callback_metrics), warned

    callback = auto_with(0.6, Classifier)
    *results, warned = run(callback)
    torch.testing.assert_close(results, list(run()[:2]), rtol=0, atol=1e-6)
    assert warned == [] and blocks_of(callback)
    assert max(callback.measured.values()) < callback.estimate.budget_bytes
