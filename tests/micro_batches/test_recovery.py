"""A run that runs out of memory at random ops, against the same run with no failure and no callback."""

import gc
import os
import random
import weakref

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback, is_rehearsing
from tests.micro_batches.faults import (
    Classifier,
    Everywhere,
    Remembering,
    Rows,
    failing_at,
    out_of_memory,
    random_faults,
)
from tests.plan.trainer.runs import Net, Validated, dataset, memsize_warnings, trainer_with, weights

RECOVERED = "ran out of memory"


def scale(action="scale"):
    return MemSizeCallback(action=action, verbose=False)


def fit(failing, *callbacks, make=Classifier, **options):
    module, logger = make(), Remembering()
    trainer = trainer_with(*callbacks, logger=logger, log_every_n_steps=1, **options)
    with failing_at(failing) as faults, memsize_warnings() as warned:
        trainer.fit(module, DataLoader(Rows(70), 16), DataLoader(Rows(20), 12))
    return module, logger, faults, warned


def assert_alike(module, logger, plain, plain_logger):
    torch.testing.assert_close(module.record(), plain.record(), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(logger.rows, plain_logger.rows, rtol=1e-6, atol=1e-6)


SETTINGS = {
    "plain": {},
    "accumulating": {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5},
    "checkpointing": {"accumulate_grad_batches": 2, "make": lambda: Classifier(checkpointing="hooks")},
    "reentrant": {"accumulate_grad_batches": 2, "make": lambda: Classifier(checkpointing="reentrant")},
    "scaler": {"accumulate_grad_batches": 2, "scaler": True},
    "profiler": {"profiler": "simple"},
    "everywhere": {"make": Everywhere},
}


def settings(name):
    options = dict(SETTINGS[name])
    if options.pop("scaler", False):
        plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        plugin.autocast_context_manager = lambda: torch.autocast("cpu", enabled=False)  # Rounding would hide a fault.
        options["plugins"] = [plugin]
    return options


@pytest.mark.parametrize("seed", range(int(os.environ.get("LIGHTNING_MEMSIZE_SEEDS", "1"))))
@pytest.mark.parametrize("name", SETTINGS)
def test_weights_metrics_logs_hooks_and_outputs_are_those_of_a_run_with_no_failure(name, seed):
    plain, plain_logger, counted, _ = fit((), max_epochs=2, **settings(name))
    failing = random_faults(counted.counts, f"{name} {seed}")
    module, logger, faults, warned = fit(failing, scale(), max_epochs=2, **settings(name))
    assert faults.raised >= 5
    assert_alike(module, logger, plain, plain_logger)
    assert 1 <= len(warned) <= 2 and all(RECOVERED in text and "differ" not in text for text in warned), warned
    assert 0 < logger.last("memsize/recoveries") <= faults.raised
    assert max(row.get("memsize/micro_batches", 0) for row in logger.ours) > 1


@pytest.mark.slow
def test_with_no_failure_the_run_is_the_same_to_the_bit():
    def make():
        return Classifier(lambda: nn.Sequential(nn.BatchNorm1d(40), nn.Dropout()))

    plain, plain_logger, *_ = fit((), make=make, accumulate_grad_batches=2)
    module, logger, _, warned = fit((), scale(), make=make, accumulate_grad_batches=2)
    torch.testing.assert_close([module.record(), logger.rows], [plain.record(), plain_logger.rows], rtol=0, atol=0)
    assert not warned and (logger.last("memsize/micro_batches"), logger.last("memsize/recoveries")) == (1, 0)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_evaluation_recovers(stage):
    def run(failing, *callbacks):
        module = Classifier()
        with failing_at(failing) as faults, memsize_warnings() as warned:
            options = {} if stage == "predict" else {"verbose": False}
            result = getattr(trainer_with(*callbacks), stage)(module, DataLoader(Rows(70), 16), **options)
        names = [each.pop() for each in map(list, result)] if stage == "predict" else None
        return [[each[0] for each in result] if names else result, module.record()], names, faults, warned

    plain, plain_names, counted, _ = run(())
    result, names, faults, warned = run(random_faults(counted.counts, 0), scale())
    assert faults.raised >= 3 and names == plain_names
    torch.testing.assert_close(result, plain, rtol=1e-6, atol=1e-6)
    assert len(warned) == 1 and "differ" not in warned[0], warned


class Drawing(Net):
    """It draws from every generator, and fails once in its second batch, before or after it has."""

    def __init__(self, where):
        super().__init__()
        self.where, self.has_failed, self.norm = where, False, nn.BatchNorm1d(16)
        self.own, self.draws = torch.Generator().manual_seed(0), []

    def fail_at(self, where):
        if (self.where, self.global_step, self.has_failed, is_rehearsing()) == (where, 1, False, False):
            self.has_failed = True
            raise out_of_memory()

    def loss(self, batch):
        self.fail_at("start")
        self.draws += [
            random.random(),
            np.random.randn(),
            torch.rand(()).item(),
            torch.rand((), generator=self.own).item(),
        ]
        hidden = self.net[0](self.norm(batch[0]))
        hidden.register_hook(lambda _: self.fail_at("backward"))
        loss = (self.net[1:](hidden).mean((1, 2)) - batch[1]).square().mean()
        self.fail_at("end")
        return loss


def drawing(where):
    pl.seed_everything(0, verbose=False)
    with memsize_warnings() as warned:
        trainer_with(scale(), max_steps=2).fit(module := Drawing(where), DataLoader(dataset(), 32))
    return module, warned


def test_random_states_and_batch_norm_do_not_depend_on_how_far_the_attempt_got():
    (early, _), (late, warned) = drawing("start"), drawing("end")
    assert early.draws == late.draws and late.norm.num_batches_tracked == 3
    torch.testing.assert_close(early.state_dict(), late.state_dict(), rtol=0, atol=0)
    assert len(warned) == 1 and "BatchNorm" in warned[0] and "random draws" in warned[0]


def test_a_forward_pass_stands_when_its_backward_pass_fails():
    (plain, _), (module, warned) = drawing(None), drawing("backward")
    assert module.draws == plain.draws and "in backward" in warned[0]
    torch.testing.assert_close(dict(module.norm.named_buffers()), dict(plain.norm.named_buffers()), rtol=0, atol=0)


class Cramped(Validated):
    """Its step fails on more than so many samples."""

    def __init__(self, most, error=out_of_memory):
        super().__init__()
        self.most, self.error, sizes = most, error, []
        self.tried = lambda: sizes  # A list that is an attribute would be put back after each failure.

    def loss(self, batch):
        self.tried().append(len(batch[0]))
        if len(batch[0]) > self.most and not is_rehearsing():
            raise self.error()
        return super().loss(batch)


@pytest.mark.parametrize(
    "error",
    [
        lambda: torch.OutOfMemoryError("XPU out of memory"),
        lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        lambda: RuntimeError("GET was unable to find an engine to execute this computation"),
        lambda: RuntimeError("MPS backend out of memory (MPS allocated: 17.00 GB)"),
        lambda: torch.empty(2**60),
    ],
)
def test_each_library_s_words_for_it_are_understood(error):
    trainer_with().fit(plain := Net(), DataLoader(dataset(), 32))
    with memsize_warnings() as warned:
        trainer_with(scale(), limit_val_batches=0).fit(module := Cramped(20, error), DataLoader(dataset(), 32))
    assert module.order == plain.order and len(warned) == 1
    torch.testing.assert_close(weights(module), weights(plain), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("most", "fewest"), [(31, 2), (11, 3), (7, 5), (1, 32)])
def test_a_lasting_shortage_costs_few_passes_beyond_the_fewest(most, fewest):
    with memsize_warnings():
        trainer_with(scale(), limit_val_batches=0, max_epochs=30).fit(
            module := Cramped(most), DataLoader(dataset(), 32)
        )
    assert len(module.tried()) <= 1.1 * 60 * fewest


def test_one_failure_does_not_slow_the_batches_after_it():
    with memsize_warnings():
        trainer_with(scale(), max_epochs=2).fit(module := Drawing("end"), DataLoader(dataset(), 32))
    assert module.sizes == [32, 16, 16, 32, 32]


@pytest.mark.parametrize("action", ["warn", "raise"])
def test_the_other_actions_let_it_through(action):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        trainer_with(scale(action), limit_val_batches=0).fit(module := Cramped(20), DataLoader(dataset(), 32))
    assert module.tried() == [32] and "micro-batches" not in " ".join(caught.value.__notes__)


def test_another_error_is_not_tried_again():
    module = Cramped(20, lambda: RuntimeError("CUDA error: an illegal memory access was encountered"))
    with pytest.raises(RuntimeError, match="illegal"):
        trainer_with(scale(), limit_val_batches=0).fit(module, DataLoader(dataset(), 32))
    assert module.tried() == [32] and "log" not in vars(module)


class Manual(Cramped):
    def __init__(self, most):
        super().__init__(most)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class InTheUpdate(Net):
    def on_before_optimizer_step(self, optimizer):
        if not is_rehearsing():
            raise out_of_memory()


@pytest.mark.parametrize(
    ("module", "collate", "cause"),
    [
        (Cramped(0), None, "not even one sample fits"),
        (Cramped(20), lambda samples: [*torch.utils.data.default_collate(samples), torch.ones(3)], "cannot be cut"),
        (Manual(20), None, "manual optimization"),
        (InTheUpdate(), None, "outside the forward and backward"),
    ],
)
def test_what_cannot_be_survived_raises_the_original_error_with_the_cause(module, collate, cause):
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 2\.00 GiB") as caught:
        trainer_with(scale(), limit_val_batches=0).fit(module, DataLoader(dataset(), 32, collate_fn=collate))
    assert sum(cause in note for note in caught.value.__notes__) == 1 and not module.global_step


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_the_activations_are_gone_before_the_next_attempt(where):
    alive, held = [], []

    class Holding(Net):
        def loss(self, batch):
            alive.append([each() is not None for each in held])
            hidden = self.net[:2](batch[0])
            held.append(weakref.ref(hidden.untyped_storage()))
            output = self.net[2](hidden.sin())
            self.last_loss = (output.mean((1, 2)) - batch[1]).square().mean()
            if len(batch[0]) > 16 and not is_rehearsing():
                fail = lambda *_: (_ for _ in ()).throw(out_of_memory())  # noqa: E731
                output.register_hook(fail) if where == "backward" else fail()
            return self.last_loss

    gc.collect()
    with memsize_warnings():
        trainer_with(scale(), max_steps=1).fit(Holding(), DataLoader(dataset(), 32))
    assert alive == [[], [False], [False, False]]


def test_a_batch_that_the_step_changes_in_place_is_put_back():
    class Normalising(Cramped):
        def loss(self, batch):
            return super().loss([batch[0].mul_(2), batch[1]])

    trainer_with(limit_val_batches=0).fit(plain := Normalising(32), DataLoader(dataset(), 32))
    with memsize_warnings() as warned:
        trainer_with(scale(), limit_val_batches=0).fit(module := Normalising(9), DataLoader(dataset(), 32))
    torch.testing.assert_close(weights(module), weights(plain), rtol=0, atol=1e-6)
    assert "differ" not in warned[0]


def test_what_cannot_be_undone_is_named():
    class Counting(Cramped):
        def __init__(self):
            super().__init__(20)
            self.calls = 0
            self.register_buffer("bank", torch.zeros(5_000_000))

        def loss(self, batch):
            self.calls += 1
            self.bank.add_(1)
            return super().loss(batch)

    with memsize_warnings() as warned:
        trainer_with(scale(), limit_val_batches=0, max_steps=1).fit(Counting(), DataLoader(dataset(), 32))
    assert len(warned) == 1 and "`calls` and `bank` are changed by the attempt" in warned[0]


def test_a_step_reads_what_it_has_just_logged():
    class Reading(Net):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch))
            assert is_rehearsing() or self.trainer.callback_metrics["loss"] == loss
            return loss

    (trainer := trainer_with(scale())).fit(Reading(), DataLoader(dataset(), 32))
    assert trainer.global_step == 2


class NeedsItsSize(Cramped):
    def loss(self, batch):
        return super().loss([batch[0].view(32, 16, 4), batch[1]])


def test_a_step_that_fails_on_a_micro_batch_gets_its_batch_whole_again():
    with pytest.raises(torch.OutOfMemoryError) as caught:
        trainer_with(scale(), limit_val_batches=0).fit(NeedsItsSize(20), DataLoader(dataset(), 32))
    assert any("fails on a part of its batch, with RuntimeError: shape" in note for note in caught.value.__notes__)
