"""Against whole runs on the emulated GPU: live for DDP and FSDP, and as recorded for DeepSpeed."""

import json
import sys
import time
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch

from lightning_memsize._compat.lightning_script import deepspeed_strategy_without_deepspeed
from tests.benchmarks import deepspeed_runs, strategy_runs
from tests.benchmarks.strategy_runs import SGD, ddp, estimate_of, fsdp
from tests.memory.parallel.emulated import Run, fsdp2, train

SIZES = {"width": 640, "depth": 5, "vocabulary": 5003, "tokens": (2, 192)}
RUNS = {
    "ddp": Run(ddp(), optimizer=SGD, **SIZES),
    "fsdp": Run(fsdp(), **SIZES),
    "fsdp accumulate": Run(fsdp(), accumulate=4, uneven=True, **SIZES),
    "fsdp2": fsdp2(**SIZES),
}
# Each DDP run with the error of its `peak_bytes` if NCCL's watchdog holds the first bucket throughout. The estimate
# leaves that bucket out once it is replaced, and when the watchdog lets go of it is a matter of chance.
DDP_RUNS = {
    "ddp small": (RUNS["ddp"], -0.202),
    "ddp": (strategy_runs.RUNS["ddp"], -0.127),
    "ddp sgd": (strategy_runs.RUNS["ddp sgd"], -0.229),
    "ddp view": (strategy_runs.RUNS["ddp view"], -0.098),
    "ddp accumulate": (strategy_runs.RUNS["ddp accumulate"], -0.121),
    "ddp static": (strategy_runs.RUNS["ddp static"], -0.124),
    # This one never replaces its buckets.
    "ddp unused": (strategy_runs.RUNS["ddp unused"], 0.0),
}
# The estimate is for the fullest rank, which in these is not the recorded one.
ANOTHER_RANK = {"1 offload": 0.10, "2 offload small": 0.07}


class WaitForTheWatchdog(pl.Callback):
    """Gives NCCL's watchdog, which looks every 100 ms, the time to find the first step's all-reduce done."""

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step <= 2:
            torch.cuda.synchronize()
            time.sleep(0.5)


@pytest.mark.cuda(card="A100", count=4, lag=True)
@pytest.mark.parametrize("name", ["fsdp", "fsdp accumulate", "fsdp2"])
@pytest.mark.slow
def test_sharded_peaks_on_a_device_that_lags(name):
    result, peaks = estimate_of(RUNS[name]), train(RUNS[name])
    assert result.peak_bytes == pytest.approx(peaks["allocated"], rel=0.03)
    assert result.reserved_bytes == pytest.approx(peaks["reserved"], rel=0.1)


@pytest.mark.cuda(card="A100", count=4, lag=True)
@pytest.mark.parametrize("name", DDP_RUNS)
def test_ddp_peaks_are_right_once_the_watchdog_has_run(name):
    run, _ = DDP_RUNS[name]
    peaks = train(run, [WaitForTheWatchdog()])
    assert estimate_of(run).peak_bytes == pytest.approx(peaks["allocated"], rel=0.01)


@pytest.mark.cuda(card="A100", count=4, lag=True)
@pytest.mark.parametrize("name", DDP_RUNS)
def test_required_covers_a_first_bucket_that_the_watchdog_still_holds(name):
    run, worst_error = DDP_RUNS[name]
    result = estimate_of(run)
    peaks = train(run)
    assert worst_error - 0.005 <= result.peak_bytes / peaks["allocated"] - 1 <= 0.005
    # The terms that are there for other purposes must not be what covers the bucket.
    other_bytes = result.overhead["context"] + result.overhead["nccl"] + result.overhead["margin"]
    assert result.required_bytes - other_bytes >= peaks["allocated"]


@pytest.mark.cuda(card="A100", count=4, lag=True)
@pytest.mark.parametrize("name", RUNS)
def test_a_run_survives_in_what_it_requires(name):
    result = estimate_of(RUNS[name])
    room_bytes = result.required_bytes - result.overhead["context"] - result.overhead["nccl"]
    torch.cuda.set_per_process_memory_fraction(room_bytes / torch.cuda.mem_get_info()[1])
    assert train(RUNS[name])["reserved"] <= room_bytes


class Uncompiled(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3):
        raise RuntimeError("This would compile a kernel")


@pytest.mark.parametrize("name", deepspeed_runs.RUNS)
def test_deepspeed_against_its_recorded_runs(name, monkeypatch):
    classes = {each: type(each, (Uncompiled,), {}) for each in ("FusedAdam", "DeepSpeedCPUAdam")}
    monkeypatch.setitem(sys.modules, "deepspeed.ops.adam", SimpleNamespace(__spec__=None, **classes))
    with deepspeed_strategy_without_deepspeed(pl):
        result = estimate_of(deepspeed_runs.RUNS[name])
    recorded = json.loads(deepspeed_runs.RECORDING.read_text())[name]
    assert result.fits
    assert -0.05 < result.peak_bytes / recorded["allocated"] - 1 < ANOTHER_RANK.get(name, 0.05)
