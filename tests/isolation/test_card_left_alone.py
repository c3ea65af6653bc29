"""What estimate() and the callback leave behind on a machine with a GPU."""

import functools
import gc
import os
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_memsize import GPU, MemSizeCallback, MemSizeWarning, estimate
from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.isolation.sealed import run_in_subprocess, run_sealed
from lightning_memsize.plan.estimator import evaluate
from lightning_memsize.records.job import Job
from tests.monitor.runs import Net, batches, trainer_with
from tests.null_gpu import has_context

BATCH = torch.ones(8, 32)
DEVICES = ("cpu", "L4", "H100", GPU("card", memory="16GiB", capability="8.9"))


def fork_is_bad():
    """Whether torch refuses a fork the GPU, or backward."""
    child = os.fork()
    if child == 0:
        try:
            torch.ones((), device="cuda")
            torch.ones((), requires_grad=True).backward()
            os._exit(0)
        finally:
            os._exit(1)
    return bool(os.waitpid(child, 0)[1])


@pytest.mark.cuda(card="L4", count=2)
def test_forked_ranks_train_after_estimates():
    results = [estimate(Net(), BATCH, device=device) for device in DEVICES]
    assert [result.method for result in results] == ["traced"] * len(DEVICES)
    assert results[1].device == "NVIDIA L4"
    assert not (torch.cuda.is_initialized() or has_context(0) or has_context(1) or fork_is_bad())
    strategy = DDPStrategy(start_method="fork", process_group_backend="gloo")
    trainer = trainer_with(accelerator="cuda", devices=2, strategy=strategy)
    trainer.fit(Net(), batches(4))
    assert "loss" in trainer.callback_metrics


@pytest.mark.cuda(card="L4")
@pytest.mark.slow
def test_once_forking_is_spoilt_the_figures_are_the_same_and_there_is_still_no_context():
    before = [estimate(Net(), BATCH, device=device).peak_bytes for device in DEVICES]
    torch.ones((), requires_grad=True).backward()
    assert fork_is_bad()
    assert [estimate(Net(), BATCH, device=device).peak_bytes for device in DEVICES] == before
    assert not has_context()


@pytest.mark.cuda(card="L4")
def test_our_own_questions_to_the_driver_are_asked_in_a_fork_or_else_here():
    here = os.getpid()
    assert run_in_subprocess(os.getpid) != here
    assert run_in_subprocess(lambda: torch.cuda.get_device_name(0)) == "NVIDIA L4"
    assert not torch.cuda.is_initialized()
    assert run_in_subprocess(lambda: os.getpid() == here or os._exit(1)) is True
    with pytest.raises(KeyError):
        run_in_subprocess(lambda: {}[0])
    with pytest.raises(ChildProcessError):
        os.wait()


@pytest.mark.cuda(card="L4")
def test_a_sealed_fork_works_without_its_parents_threads_after_a_backward():
    torch.ones((), device="cuda", requires_grad=True).backward()
    with pytest.warns(MemSizeWarning, match="ZeroDivisionError"):
        assert estimate(nn.Linear(4, 4), (2, 4), loss_fn=lambda module, batch: 1 / 0).method == "partial"
    torch.set_num_threads(3)
    assert torch.ones(1 << 20).sum() == 1 << 20  # Starts OpenMP's threads.
    seen = run_sealed(lambda: (torch.ones(1 << 20).sum().item(), torch.get_num_threads(), random.random()))
    assert seen == (1 << 20, 3, random.random())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert run_sealed(lambda: pool.submit(os.getpid).result()) != os.getpid()
    with pytest.raises(ChildProcessError):
        os.wait()


def cached_net():
    """A module whose step fills caches with and without a device in the key, on its device and on the host."""
    cache = {}
    keyed = functools.cache(lambda device: torch.arange(32.0, device=device))

    class Cached(Net):
        def loss(self, batch):
            if not cache:
                cache["made"] = torch.arange(32.0, device=batch.device) + 1
                cache["moved"] = torch.arange(32.0).to(self.device)
                cache["like"] = torch.ones_like(batch[0])
                cache["host"] = torch.arange(32.0) * 2
                cache["back"] = cache["made"].cpu()
            scale = cache["made"] + cache["moved"] + cache["like"] + cache["host"].to(batch.device)
            return super().loss(batch * scale * keyed(batch.device))

    return Cached(), cache, keyed


def assert_landed(cache, keyed, device):
    places = {name: str(tensor.device) for name, tensor in cache.items()}
    assert places == {"made": device, "moved": device, "like": device, "host": "cpu", "back": "cpu"}
    assert cache["moved"].tolist() == list(range(32))
    assert keyed.cache_info().currsize == 1
    assert str(keyed(torch.device(device)).device) == device


@pytest.mark.cuda(card="L4", count=2)
@pytest.mark.slow
def test_cached_tensors_land_where_the_run_is():
    for planned in (None, "A100-80GB", "cpu"):
        for options, device in (({"accelerator": "cuda", "devices": [1]}, "cuda:1"), ({}, "cpu")):
            module, cache, keyed = cached_net()
            callback = MemSizeCallback(device=planned, verbose=False, advice=planned == "cpu")
            trainer_with(callback, **options).fit(module, batches(2))
            assert callback.estimate.method == "traced"
            assert_landed(cache, keyed, device)
    for planned in ("A100-80GB", "cuda:0", "cpu"):
        module, cache, keyed = cached_net()
        assert estimate(module, BATCH, device=planned).method == "traced"
        assert (cache, keyed.cache_info().currsize) == ({}, 0)


def test_a_rehearsal_for_mps_fills_no_cache():
    module, cache, keyed = cached_net()
    job = Job(module, (BATCH,), replace(resolve_target("cpu"), kind="mps"))
    assert evaluate(job).estimate.method == "traced"
    assert (cache, keyed.cache_info().currsize) == ({}, 0)


class Failing(Net):
    def on_train_epoch_end(self):
        raise KeyError


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.slow
def test_the_callback_keeps_no_model_alive(accelerator):
    callback = MemSizeCallback(verbose=False)
    for kind, stage in ((Net, "fit"), (Failing, "fit"), (Net, "validate")):
        module = kind()
        weight = weakref.ref(module.layers[0].weight)
        try:
            getattr(trainer_with(callback, accelerator=accelerator, devices=1), stage)(module, batches(2))
        except KeyError:
            assert kind is Failing
        del module
        gc.collect()
        assert weight() is None
