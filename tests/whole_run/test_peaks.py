"""`peak_bytes` against the allocator's peak over a whole real run."""

import hashlib
import random

import pytest
import torch

from lightning_memsize import MemSizeCallback
from lightning_memsize.monitor import window
from tests.null_gpu.one_rank import OneRank
from tests.truth import allocator_peak
from tests.whole_run.cases import CASES, NEED_VALUES

pytestmark = pytest.mark.filterwarnings("ignore:Memory leak:lightning_memsize.errors.MemSizeWarning")


def outcome_of(run):
    states = torch.get_rng_state(), *run.module.state_dict().values()
    return random.getstate(), [hashlib.sha256(each.numpy().tobytes()).digest() for each in states]


def check(name, estimate, true_bytes):
    print(f"{name} on {estimate.device}: {estimate.peak_bytes / true_bytes - 1:+.1%}")
    assert 0.97 * true_bytes <= estimate.peak_bytes <= 1.25 * true_bytes, (name, estimate)
    assert estimate.fits and CASES[name][1] in " ".join(estimate.notes), (name, estimate)


@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(name):
    alone, callback = CASES[name][0](), MemSizeCallback(verbose=False)
    weight_bytes = sum(weight.nbytes for weight in alone.module.parameters())
    with allocator_peak() as peak:
        alone.start()
    expected = outcome_of(alone)
    beside = CASES[name][0]()
    beside.start(callback)
    check(name, callback.estimate, weight_bytes + peak.bytes)
    assert outcome_of(beside) == expected


@pytest.mark.cuda
@pytest.mark.parametrize("name", [name for name in CASES if name not in NEED_VALUES])
def test_on_a_gpu(name):
    callback = MemSizeCallback(verbose=False, reset_peaks=False)
    CASES[name][0]().start(callback, accelerator="cuda", devices=1)
    check(name, callback.estimate, torch.cuda.max_memory_allocated())
    assert max(callback.measured.values()) == torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("action", ["scale", "maximize"])
@pytest.mark.parametrize("name", ["loss_that_starts_at_a_step", "sizes_computed_from_the_epoch", "size_from_random"])
@pytest.mark.cuda(mib=700)
def test_the_batch_is_sized_for_the_later_stage(name, action, lasting_workspaces):
    run, callback = CASES[name][0](), MemSizeCallback(action=action, verbose=False)
    run.train = torch.utils.data.DataLoader(torch.randn(4096, 16), 1024)
    trainer = run.start(callback, accelerator="cuda", devices=1)
    assert callback.estimate.fits and callback.estimate.batch_size < 1024 and trainer.state.finished
    assert max(callback.measured.values()) > 0.5 * callback.estimate.budget_bytes
    assert not torch.cuda.memory_stats()["num_ooms"]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", ["validation_outputs", "loss_that_starts_at_a_step", "feature_bank"])
@pytest.mark.cuda(count=2)
def test_with_several_ranks(name, strategy, monkeypatch):
    for wait in ("_WAIT_SECONDS", "_LAST_WAIT_SECONDS"):
        monkeypatch.setattr(window, wait, 0)
    run, callback = CASES[name][0](), MemSizeCallback(verbose=False, reset_peaks=False)
    options = {"strategy": strategy, "devices": 2, "plugins": [OneRank(2)], "use_distributed_sampler": False}
    run.start(callback, accelerator="cuda", **options)
    check(name, callback.estimate, torch.cuda.max_memory_allocated())
