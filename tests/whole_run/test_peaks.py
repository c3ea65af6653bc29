"""`peak_bytes` against the allocator's peak over a whole real run.

Estimates and runs are deterministic, so each case is held to its error in recorded_errors.json. After adding a case or
improving the estimate, record the errors again and read the file's diff:

    RECORD_ERRORS=1 pytest -m "" tests/whole_run/test_peaks.py

That takes the torch release of RECORDED_TORCH and a machine without a GPU. Leave out `-n`, since every case writes to
the same file. Other releases of torch and real GPUs allocate differently, and are held only to the wide band.
"""

import hashlib
import json
import os
import random
from pathlib import Path

import pytest
import torch

from lightning_memsize import MemSizeCallback
from lightning_memsize.monitor import window
from tests.null_gpu import is_emulated
from tests.null_gpu.one_rank import OneRank
from tests.truth import allocator_peak
from tests.whole_run.cases import CASES, NEED_VALUES, pruned_after_each_epoch

pytestmark = pytest.mark.filterwarnings("ignore:Memory leak:lightning_memsize.errors.MemSizeWarning")

RECORDED_ERRORS = Path(__file__).with_name("recorded_errors.json")
RECORDED_TORCH = "2.14."
# Half a percentage point, which leaves room for the scratch memory of another processor's kernels.
TOLERANCE = 0.005
# The wide band.
LOWEST_ERROR = -0.03
HIGHEST_ERROR = 0.25


def outcome_of(run):
    states = torch.get_rng_state(), *run.module.state_dict().values()
    return random.getstate(), [hashlib.sha256(state.numpy().tobytes()).digest() for state in states]


def peak_on_the_cpu(run):
    """Start the run, and return the most that its weights and its other tensors took at once."""
    weight_bytes = sum(weight.nbytes for weight in run.module.parameters())
    with allocator_peak() as peak:
        run.start()
    return weight_bytes + peak.bytes


def check(name, setting, estimate, true_bytes):
    """Check a case's estimate. `setting` is "cpu", "gpu" or the strategy of several GPUs."""
    error = estimate.peak_bytes / true_bytes - 1
    print(f"{name} on {estimate.device}: {error:+.1%}")
    assert LOWEST_ERROR <= error <= HIGHEST_ERROR, (name, estimate)
    assert estimate.fits and CASES[name][1] in " ".join(estimate.notes), (name, estimate)
    is_on_a_real_gpu = setting != "cpu" and not is_emulated()
    if is_on_a_real_gpu or not torch.__version__.startswith(RECORDED_TORCH):
        return
    recorded = json.loads(RECORDED_ERRORS.read_text())
    key = f"{setting}/{name}"
    if os.environ.get("RECORD_ERRORS") == "1":
        recorded[key] = round(error, 4)
        RECORDED_ERRORS.write_text(json.dumps(recorded, indent=1, sort_keys=True) + "\n")
    assert key in recorded, f"{key} has no recorded error. The top of this file says how to record it."
    # Whether DDP's first bucket outlives its rebuild depends on when NCCL's watchdog runs, so the truth has two values.
    bucket_share = estimate.breakdown["communication"] / true_bytes if setting == "ddp" else 0
    assert -TOLERANCE - bucket_share <= error - recorded[key] <= TOLERANCE + bucket_share, (name, estimate)


@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(name):
    alone = CASES[name][0]()
    true_bytes = peak_on_the_cpu(alone)
    expected = outcome_of(alone)
    beside = CASES[name][0]()
    callback = MemSizeCallback(verbose=False)
    beside.start(callback)
    check(name, "cpu", callback.estimate, true_bytes)
    assert outcome_of(beside) == expected


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="the estimate of a run with ModelPruning is too low")
@pytest.mark.slow
def test_pruning_on_the_cpu():
    # Pruning frees the first weights, which the profiler sees only if it saw them being made.
    with allocator_peak() as peak:
        pruned_after_each_epoch().start()
    callback = MemSizeCallback(verbose=False)
    pruned_after_each_epoch().start(callback)
    assert LOWEST_ERROR <= callback.estimate.peak_bytes / peak.bytes - 1 <= HIGHEST_ERROR


@pytest.mark.cuda
@pytest.mark.parametrize("name", [name for name in CASES if name not in NEED_VALUES])
def test_on_a_gpu(name):
    callback = MemSizeCallback(verbose=False, reset_peaks=False)
    CASES[name][0]().start(callback, accelerator="cuda", devices=1)
    check(name, "gpu", callback.estimate, torch.cuda.max_memory_allocated())
    assert max(callback.measured.values()) == torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("action", ["scale", "maximize"])
@pytest.mark.parametrize("name", ["loss_that_starts_at_a_step", "sizes_computed_from_the_epoch", "size_from_random"])
@pytest.mark.cuda(mib=700)
@pytest.mark.slow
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
    check(name, strategy, callback.estimate, torch.cuda.max_memory_allocated())
