"""The monitor sees what the plan did not."""

import warnings

import lightning.pytorch as pl
import pytest
import torch

from lightning_memsize import MemSizeCallback, MemSizeWarning, is_rehearsing
from tests.truth import allocator_peak
from tests.whole_run.cases import CASES, Base, Run, samples

MIB = 2**20
HOOKS = ("on_train_start", "on_train_epoch_start", "on_train_batch_end", "on_train_epoch_end", "on_train_end")
HOOKS += ("on_validation_start", "on_validation_batch_end", "on_validation_epoch_end", "on_validation_end")


class Validates(Base):
    def validation_step(self, x, index):
        self(x)


def unforeseen(hook, size_bytes):
    def spike(self, trainer, module, *args):
        if not is_rehearsing() and (trainer.current_epoch >= 1 or hook == "on_train_start"):
            torch.ones(size_bytes // 4, device=module.device)

    return type("Spike", (pl.Callback,), {hook: spike})()


def warnings_of(run, *callbacks, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.start(*callbacks, **options)
    return [str(each.message) for each in caught if each.category is MemSizeWarning]


def check_spike(hook, ours_first, **options):
    callback = MemSizeCallback(budget="100MiB", verbose=False)
    both = [callback, unforeseen(hook, 128 * MIB)][:: 1 if ours_first else -1]
    said = warnings_of(Run(Validates(), samples(3), samples(2)), *both, **options)
    assert callback.estimate.fits and 120 * MIB < max(callback.measured.values()) < 150 * MIB
    assert sum("has passed the budget of 100 MiB" in each for each in said) == 1, said


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_peak_in_any_hook_is_measured_and_warned_of_once(hook, ours_first):
    check_spike(hook, ours_first)


@pytest.mark.cuda
@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.slow
def test_likewise_on_a_gpu(ours_first):
    for hook in HOOKS:
        check_spike(hook, ours_first, accelerator="cuda", devices=1)


@pytest.mark.cuda
def test_headroom_that_is_nearly_gone(lasting_workspaces):
    callback = MemSizeCallback(budget="400MiB", verbose=False)
    spike = unforeseen("on_train_epoch_end", 378 * MIB)
    said = warnings_of(Run(Base(), samples(3)), callback, spike, accelerator="cuda", devices=1)
    assert len(said) == 1 and " in hooks, by step 6, leaves " in said[0] and "of the budget of 400 MiB" in said[0]


@pytest.mark.parametrize("name", ["metric_that_keeps_predictions", "feature_bank", "predictions"])
@pytest.mark.slow
def test_the_end_of_an_epoch_is_measured_exactly_on_a_cpu(name):
    alone, callback = CASES[name][0](), MemSizeCallback(verbose=False)
    with allocator_peak() as peak:
        alone.start()
    CASES[name][0]().start(callback)
    assert max(callback.measured.values()) == pytest.approx(peak.bytes, 0.04)


def test_no_larger_batch_is_suggested_while_a_later_stage_is_to_come():
    assert warnings_of(CASES["backbone_finetuning"][0](), MemSizeCallback(verbose=False)) == []


def test_a_leak_in_short_epochs_is_told_while_there_is_time():
    class Leaks(Base):
        def validation_step(self, x, index):
            self.kept += [] if is_rehearsing() else [self.backbone(x)]

    callback = MemSizeCallback(budget="30MiB", verbose=False)
    said = warnings_of(Run(Leaks(), samples(2), samples(6), {"max_epochs": 4}), callback)
    leaks = [each for each in said if each.startswith("Memory leak")]
    assert len(leaks) == 1 and "3.00 MiB from one validation to the next" in leaks[0] and "self.kept" in leaks[0]
    assert int(leaks[0].partition("about ")[2].split()[0]) >= 4
