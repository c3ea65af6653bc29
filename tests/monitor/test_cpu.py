"""The CPU meter against the allocator's events over a separate, whole run."""

import itertools
import multiprocessing
import os
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.profilers import PyTorchProfiler
from torch import nn
from torch.utils.data import DataLoader

from lightning_memsize.errors import MemSizeWarning
from lightning_memsize.monitor.census import Census
from lightning_memsize.monitor.meters import cpu
from lightning_memsize.monitor.meters.cpu_recording import Recording
from lightning_memsize.monitor.meters.rss import ProcessMemory
from tests.monitor.runs import MIB, Net, Rows, batches, fit, monitor, planned, trainer_with
from tests.truth import allocator_peak, fit_peak, loader_of

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's RSS high-water mark")


class Transformer(Net):
    def __init__(self):
        super().__init__()
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 128, batch_first=True), 2)


class Manual(Net):
    """Two optimizers, one of them used raw, with gradients cleared before forward."""

    def __init__(self):
        super().__init__(256)
        self.critic = nn.Linear(256, 512)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers()
        first.zero_grad()
        self.manual_backward(self.loss(batch))
        first.step()
        second.zero_grad()
        self.manual_backward(self.critic(self.layers(batch).detach()).sum())
        second.optimizer.step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.layers.parameters()), torch.optim.Adam(self.critic.parameters())


class Skipping(Net):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 0 else self.loss(batch)


class Iterating(Net):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class Sparse(Net):
    def __init__(self):
        super().__init__(optimizer=torch.optim.SparseAdam)
        self.layers = nn.Embedding(4096, 64, sparse=True)


def lbfgs(parameters, lr):
    return torch.optim.LBFGS(parameters, max_iter=3, history_size=4, tolerance_grad=0, tolerance_change=0)


CASES = {
    "weights dominate": (lambda: Net(512), torch.ones(8, 32), {}),
    "accumulation": (lambda: Net(128), torch.ones(512, 32), {"accumulate_grad_batches": 6}),
    "transformer": (Transformer, torch.ones(8, 32, 32), {"gradient_clip_val": 1.0}),
    "autocast": (lambda: Net(256), torch.ones(64, 32), {"precision": "bf16-mixed"}),
    "manual": (Manual, torch.ones(256, 32), {}),
    "lbfgs": (lambda: Net(256, lbfgs), torch.ones(64, 32), {}),
    "skipped step": (lambda: Skipping(256), torch.ones(256, 32), {}),
    "dataloader_iter": (lambda: Iterating(256), torch.ones(256, 32), {}),
    "sparse": (Sparse, torch.arange(2048), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_highest_phase_is_the_allocators_peak(case):
    make, batch, options = CASES[case]
    truth = fit_peak(make, batch, steps=4, **options)
    callback = fit(make(), loader_of(batch, 4 * options.get("accumulate_grad_batches", 1)), **options)
    assert set(callback.measured) == {"forward", "backward", "optimizer"}
    assert max(callback.measured.values()) == pytest.approx(truth, rel=0.001)


class Remembering(Net):
    def training_step(self, batch, batch_idx):
        self.last = batch
        return self.loss(batch)


@pytest.mark.parametrize(
    ("make", "batch"), [(Sparse, torch.arange(2048)), (lambda: Remembering(64), torch.ones(512, 32))]
)
def test_a_batch_that_lives_until_the_next_step_is_not_taken_for_a_leak(make, batch, monkeypatch):
    # The meter believes in memory that it cannot reach only as far as the process grows, so let it seem to.
    resident = iter(range(1024 * MIB, 2**50, MIB))
    monkeypatch.setattr(ProcessMemory, "current_bytes", lambda self: next(resident))
    callback = fit(make(), loader_of(batch, 8))
    assert max(callback.measured.values()) == pytest.approx(fit_peak(make, batch, steps=8), rel=0.001)


def test_validation_is_measured_on_top_of_the_training_state():
    model = Net(256)
    callback = fit(model, batches(3), batches(4, rows=4096), num_sanity_val_steps=2)
    with allocator_peak() as peak, torch.no_grad():
        model.loss(torch.ones(4096, 32))
    state = 3 * sum(parameter.nbytes for parameter in model.parameters())
    assert callback.measured["validation"] == pytest.approx(state + peak.bytes, rel=0.01)


@pytest.mark.parametrize("make", [lambda: Net(256), Manual])
def test_a_larger_batch_late_in_the_run_is_recorded(make):
    rows = [16] * 25 + [512] + [16] * 14
    logger = Rows()
    loader = DataLoader(rows, batch_size=None, collate_fn=lambda count: torch.ones(count, 32))
    callback = fit(make(), loader, logger=logger, log_every_n_steps=10)
    assert max(callback.measured.values()) == pytest.approx(fit_peak(make, torch.ones(512, 32)), rel=0.01)
    backward = logger.series("memsize/peak_mib/backward")
    assert backward[39] == pytest.approx(backward[19], rel=0.01)
    assert backward[29] > 1.2 * backward[19]


@pytest.mark.parametrize("step", [7, pytest.param(33, marks=linux)])
def test_a_spike_between_two_log_steps_is_logged_once(step):
    class Spiking(Net):
        def loss(self, batch):
            if self.global_step == step:
                torch.ones(64 * MIB, dtype=torch.uint8)
            return super().loss(batch)

    logger = Rows()
    fit(Spiking(), batches(50), logger=logger, log_every_n_steps=10)
    forward = logger.series("memsize/peak_mib/forward")
    assert forward.pop(step // 10 * 10 + 9) == pytest.approx(64, rel=0.03)
    assert max(*forward.values(), *logger.series("memsize/peak_mib/backward").values()) < 1


@linux
@pytest.mark.parametrize("first_step", [24, 29])
def test_a_loss_that_starts_later_is_logged_as_it_is_and_not_as_the_heap_grows(first_step):
    class SecondLoss(Net):
        def loss(self, batch):
            loss = super().loss(batch)
            if self.global_step >= first_step:
                # The process grows by far more than the tensors ever hold at once.
                pinned = []
                for mib in range(8, 24, 2):
                    pinned.append(bytearray(b"x") * 2 * MIB)
                    torch.ones(mib * MIB, dtype=torch.uint8)
            return loss

    logger = Rows()
    callback = fit(SecondLoss(), batches(12), max_epochs=3, logger=logger, log_every_n_steps=1)
    assert max(logger.series("memsize/peak_mib/forward").values()) == pytest.approx(22, rel=0.02)
    assert max(callback.measured.values()) == pytest.approx(22 * MIB, rel=0.02)


def test_unfreezing_is_followed():
    class Thawing(Net):
        def on_train_epoch_start(self):
            self.layers[2].requires_grad_(self.current_epoch > 0)

    callback = fit(Thawing(256), batches(12), max_epochs=2)
    assert max(callback.measured.values()) == pytest.approx(fit_peak(lambda: Net(256), torch.ones(8, 32)), rel=0.01)


def test_recording_prints_nothing_and_leaves_nothing_behind(capfd):
    class Dropping(Net):
        def training_step(self, batch, batch_idx):
            self.older.clear()
            return self.loss(batch)

    model = Dropping()
    model.older = [torch.ones(1) for _ in range(1500)]
    start = torch.autograd.profiler._enable_profiler
    fit(model, batches(3))
    assert "unknown size" not in capfd.readouterr().err
    assert torch.autograd.profiler._enable_profiler is start
    with torch.profiler.profile() as profiler:
        torch.ones(1)
    assert "aten::ones" in {event.name for event in profiler.events()}


@pytest.mark.parametrize("failing_call", range(4))
def test_no_recording_outlives_a_run_in_which_the_meter_is_interrupted(monkeypatch, failing_call):
    calls = itertools.count()

    def clock():
        if next(calls) == failing_call:
            raise SystemExit("preempted")
        return time.perf_counter()

    monkeypatch.setattr(cpu, "time", SimpleNamespace(perf_counter=clock))
    with pytest.raises(SystemExit, match="preempted"):
        trainer_with(monitor()).fit(Net(), batches(8))
    assert not torch.autograd._profiler_enabled()


def test_a_profiler_around_the_fit_is_unharmed():
    truth = fit_peak(lambda: Net(256), torch.ones(8, 32))
    logger, callback = Rows(), monitor(planned({"forward": 100 * MIB}))
    assert fit_peak(lambda: Net(256), torch.ones(8, 32), callbacks=[callback], logger=logger) == truth
    assert callback.measured["optimizer"] >= 4 * 4 * 256 * 256
    assert logger.steps("memsize/peak_mib/forward")
    assert not logger.steps("memsize/prediction_error_pct")


@pytest.mark.parametrize("wait", [0, 2])
def test_a_profiler_that_starts_inside_a_recorded_batch_gets_its_trace(wait):
    counts = []

    class Stepping(Net):
        def training_step(self, batch, batch_idx):
            profiler.step()
            return self.loss(batch)

    def count(profiler):
        counts.append(sum(event.name == "aten::linear" for event in profiler.events()))

    schedule = torch.profiler.schedule(wait=wait, warmup=1, active=2, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=count) as profiler:
        callback = fit(Stepping(), batches(7))
    assert counts == [4]
    assert callback.measured["backward"] > 0


def test_lightnings_profiler_is_unharmed(tmp_path):
    profiler = PyTorchProfiler(dirpath=tmp_path, filename="profile", export_to_chrome=False, row_limit=100)
    callback = fit(Net(), batches(6), profiler=profiler)
    assert "aten::linear" in (tmp_path / "fit-profile.txt").read_text()
    assert callback.measured["backward"] > 0


@linux
def test_a_process_forked_during_a_recorded_batch_does_not_record():
    class Forking(Callback):
        def on_before_backward(self, trainer, pl_module, loss):
            assert torch.autograd._profiler_enabled()
            child = multiprocessing.get_context("fork").Process(
                target=lambda: sys.exit(torch.autograd._profiler_enabled())
            )
            child.start()
            child.join(60)
            assert child.exitcode == 0

    trainer_with(monitor(), Forking()).fit(Net(), batches(1))


def test_a_torch_without_the_profiler_call_still_gets_a_census(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_enable_profiler_legacy")
    with pytest.warns(MemSizeWarning, match="Recording the CPU allocator failed") as caught:
        callback = fit(Net(256), batches(4))
    assert sum(issubclass(item.category, MemSizeWarning) for item in caught) == 1
    assert callback.measured["optimizer"] >= 4 * 4 * 256 * 256


def test_a_recording_that_cannot_start_watches_no_storage(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_enable_profiler_legacy")
    ignored_errors = []
    monkeypatch.setattr(sys, "unraisablehook", ignored_errors.append)
    census = Census(torch.device("cpu"))
    census.add(torch.ones(8))
    # The traceback keeps the unfinished recording from the garbage collector.
    with pytest.raises(AttributeError) as _caught:
        Recording(SimpleNamespace(model=None), census)
    census.storages.clear()
    assert not ignored_errors


def test_batches_that_a_step_fetches_itself_are_not_taken_for_a_leak():
    """Each is allocated in one recording and freed after the next, which looked like growth whenever RSS rose."""
    ballast = []

    class Growing(Iterating):
        def training_step(self, dataloader_iter):
            ballast.append(os.urandom(MIB))
            return super().training_step(dataloader_iter)

    batch = torch.ones(256, 32)
    truth = fit_peak(lambda: Iterating(256), batch, steps=6)
    assert max(fit(Growing(256), loader_of(batch, 6)).measured.values()) == pytest.approx(truth, rel=0.001)
