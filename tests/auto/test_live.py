"""What "auto" does after the plan: more checkpointing when memory runs short, resuming, and several ranks."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch.utils.data import DataLoader, IterableDataset

from lightning_memsize import MemSizeCallback, MemSizeWarning, is_rehearsing
from lightning_memsize.monitor import window
from tests.auto.models import Classifier, Gan, Residual, assert_same_results, auto_with, fit, savings_of, seeded
from tests.benchmarks import auto
from tests.memory.parallel.scenarios import FSDP2_RUNS_ON_CPU
from tests.null_gpu.one_rank import OneRank
from tests.plan.trainer.runs import memsize_warnings, trainer_with
from tests.plan.trainer.test_ranks import launch

SAMPLE = Path(__file__).parents[1] / "samples" / "callback-state-v2.json"


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fail):
        ctx.fail = fail
        fail("forward")
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.fail("backward")
        return gradient, None


def failing(where, times):
    """Return a maker of modules that run out of memory so often in one pass of their second batch."""

    def make():
        module = Classifier()
        left = [times]

        def fail(name):
            has_callback = any(isinstance(each, MemSizeCallback) for each in module.trainer.callbacks)
            if not is_rehearsing() and has_callback and (name, module.global_step) == (where, 1) and left[0]:
                left[0] -= 1
                raise torch.OutOfMemoryError("CUDA out of memory.")

        # In backward, the last two blocks have their gradients by then.
        module.net[5].register_forward_hook(lambda block, args, output: Fails.apply(output, fail))
        return module

    return make


@pytest.mark.parametrize("share", [0.8, 1.2])
@pytest.mark.parametrize(("where", "times"), [("backward", 1), ("forward", 1), ("backward", 2)])
@pytest.mark.slow
def test_running_out_of_memory_takes_more_checkpointing(where, times, share):
    fit(failing(where, 0), planned := auto_with(share, Classifier))
    callback = auto_with(share, Classifier)
    _, warned = assert_same_results(failing(where, times), callback)
    assert len(warned) == 1 and "step 1 ran out of memory, and was run again with more checkpointing" in warned[0]
    assert savings_of(callback)["recomputed_share"] > savings_of(planned).get("recomputed_share", 0)


@pytest.mark.slow
def test_with_all_checkpointed_it_goes_on_as_scale_does():
    module, _, warned = fit(failing("forward", 4), auto_with(0.8, Classifier))
    assert module.trainer.global_step == 3
    assert "in micro-batches of up to 4 of its 8 samples" in warned[0] and "BatchNorm" in warned[0]


class Growing(IterableDataset):
    def __iter__(self):
        for side in (16, 16, 20, 16):
            yield Classifier.data(8, side).tensors


@pytest.mark.parametrize("make", [Classifier, Gan])
@pytest.mark.slow
def test_a_batch_that_is_larger_than_planned_gets_more_before_it_runs(make):
    def run(*callbacks):
        module, _ = seeded(make, 8)
        with memsize_warnings() as warned:
            trainer_with(*callbacks).fit(module, DataLoader(Growing(), None))
        return module.state_dict(), warned

    state, warned = run(callback := auto_with(1.1, make))
    torch.testing.assert_close(state, run()[0], rtol=0, atol=1e-6)
    assert len(warned) == 1 and "is larger than planned, and runs with more checkpointing" in warned[0]
    assert max(callback.measured.values()) < callback.estimate.budget_bytes


# Resuming.


def resumed_from(state, callback):
    module, _, _ = fit(Classifier)
    module.trainer.save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt", weights_only=True)
    torch.save({**checkpoint, "callbacks": {callback.state_key: state}}, "run.ckpt")
    trainer_with(callback, max_epochs=2).fit(*seeded(Classifier, 8), ckpt_path="run.ckpt")
    return callback.state_dict()


@pytest.mark.slow
def test_a_resumed_run_keeps_its_changes_even_with_more_room():
    module, _, _ = fit(Classifier, first := auto_with(0.6, Classifier))
    module.trainer.save_checkpoint("run.ckpt")
    second = auto_with(2, Classifier)
    trainer_with(second, max_epochs=2).fit(*seeded(Classifier, 8), ckpt_path="run.ckpt")
    assert second.state_dict() == first.state_dict() and first.state_dict()["format_version"] == 2
    assert second.estimate.peak_bytes == pytest.approx(first.estimate.peak_bytes, rel=0.01)


@pytest.mark.slow
def test_the_stored_sample_of_version_2_opens_whole():
    state = json.loads(SAMPLE.read_text())
    assert resumed_from(state, auto_with(2, Classifier)) == state


@pytest.mark.parametrize("blocks", [["net.gone"], ["net.4"]])
@pytest.mark.slow
def test_changes_that_no_longer_apply_or_are_too_few_are_chosen_anew(blocks):
    state = json.loads(SAMPLE.read_text())
    state["savings"]["checkpointed_blocks"] = blocks
    new_state = resumed_from(state, callback := auto_with(0.6, Classifier))
    assert callback.estimate.fits and len(new_state["savings"]["checkpointed_blocks"]) > 1


@pytest.mark.slow
def test_damaged_savings_cost_a_warning():
    state = json.loads(SAMPLE.read_text())
    state["savings"]["checkpointed_blocks"] = "net.4"
    with pytest.warns(MemSizeWarning, match="It is damaged: its savings are"):
        assert "savings" not in resumed_from(state, auto_with(2, Classifier))


@pytest.mark.slow
def test_two_real_ranks_take_the_same_changes_and_keep_their_results(tmp_path):
    first, second = launch(tmp_path, [Path(__file__).with_name("ranks.py")])
    for name in ("ddp", "fsdp2") if FSDP2_RUNS_ON_CPU else ("ddp",):
        assert first[name] == second[name] == {"is_same": True, "warned": [], "blocks": first[name]["blocks"]}
        assert first[name]["blocks"]
    assert first["fsdp1 is the same"] and second["fsdp1 is the same"]
    quiet, failed = first["one rank runs out"], second["one rank runs out"]
    assert quiet == {"is_same": True, "warned": [], "blocks": []}
    assert failed["is_same"] and "with more checkpointing" in failed["warned"][0]


# On the emulated GPU.


@pytest.mark.slow
def test_a_u_net_runs_on_a_smaller_card_and_repeats_less_than_the_best_subset(emulator):
    ((_, _, outcome, ours, best, every),) = auto.lines_of("3-D U-Net", emulator, shares=[0.8])
    assert outcome == "same results"
    assert float(ours[:-1]) <= float(best[:-1]) < float(every[:-1])


@pytest.mark.cuda(card="L4", mib=2400)
@pytest.mark.slow
def test_a_real_shortage_is_survived_whole():
    held_at_each_attempt = []

    class Crowded(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 1 and not is_rehearsing():
                torch.cuda.empty_cache()
                self.other = torch.empty(torch.cuda.mem_get_info()[0] - 900 * 2**20, dtype=torch.uint8, device="cuda")

        def training_step(self, batch, batch_idx):
            if batch_idx == 1 and not is_rehearsing():
                held_at_each_attempt.append(torch.cuda.memory_allocated())
            return super().training_step(batch, batch_idx)

    callback = MemSizeCallback(action="auto", verbose=False)
    module, _, warned = fit(Crowded, callback, accelerator="cuda", data_options={"side": 464})
    assert module.trainer.global_step == 3
    assert "with more checkpointing" in warned[0] and not any("differ" in text for text in warned)
    assert len(held_at_each_attempt) >= 3 and max(held_at_each_attempt) - held_at_each_attempt[0] < 2**20


@pytest.mark.cuda(card="L4", mib=3200, count=2)
@pytest.mark.parametrize("name", ["fsdp", "ddp"])
@pytest.mark.slow
def test_a_rank_of_several_fits(name, monkeypatch):
    for wait in ("_WAIT_SECONDS", "_LAST_WAIT_SECONDS"):
        monkeypatch.setattr(window, wait, 0)  # The other rank does not exist.
    strategy = FSDPStrategy(auto_wrap_policy={Residual}) if name == "fsdp" else name
    options = {"accelerator": "cuda", "devices": 2, "plugins": [OneRank(2)], "strategy": strategy}
    callback = MemSizeCallback(action="auto", verbose=False)
    _, _, warned = fit(Classifier, callback, data_options={"samples": 48, "side": 640}, **options)
    assert warned == [] and savings_of(callback)["checkpointed_blocks"] and callback.estimate.batch_size == 8
    assert max(callback.measured.values()) == pytest.approx(callback.estimate.peak_bytes, rel=0.03)
