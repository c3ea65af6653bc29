"""The tests with made-up counters check the meters' logic only. Those marked `cuda` check them against a GPU."""

import gc

import pytest
import torch

from lightning_memsize.inputs import live_gpu
from lightning_memsize.monitor.meters import accelerators
from lightning_memsize.monitor.meters.accelerators import CudaMeter, MpsMeter
from lightning_memsize.monitor.meters.protocol import BatchInfo
from lightning_memsize.monitor.run import Monitor
from tests import null_gpu
from tests.monitor.runs import MIB, Net, Rows, batches, fit, monitor, trainer_with


class Counters:
    def __init__(self, monkeypatch):
        self.current = self.peak = self.resets = 0
        monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", self.stats)
        monkeypatch.setattr(accelerators, "can_intercept", lambda: True)
        monkeypatch.setattr(accelerators, "PeakReader", lambda: self)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (800 * MIB - self.current, 1000 * MIB))
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)
        monkeypatch.setattr(live_gpu, "is_integrated", lambda device: False)

    def go(self, *levels_mib):
        self.current, self.peak = levels_mib[-1] * MIB, max(self.peak, max(levels_mib) * MIB)

    def stats(self, device):
        stat = {"all": {"current": self.current, "peak": self.peak}}
        return {"allocated_bytes": stat, "reserved_bytes": stat}

    def take(self, device):
        stats = self.stats(device)
        self.peak = self.current
        self.resets += 1
        return stats

    def close(self):
        pass


@pytest.mark.parametrize("reset_peaks", [True, False])
def test_cuda_counters_are_split_into_phases(reset_peaks, monkeypatch):
    counters = Counters(monkeypatch)
    monkeypatch.setattr(
        Monitor,
        "_meter_for",
        lambda self, device, reset_peaks: CudaMeter(device, self._peaks.add, reset_peaks=reset_peaks),
    )

    class Scripted(Net):
        def loss(self, batch):
            counters.go(90 if self.global_step == 2 else 50, 30)
            return super().loss(batch)

        def backward(self, loss):
            counters.go(40, 10)
            loss.backward()

        def configure_gradient_clipping(self, *args, **kwargs):
            counters.go(20, 10)

    logger = Rows()
    callback = fit(Scripted(), batches(6), None, monitor(reset_peaks=reset_peaks), logger=logger, log_every_n_steps=2)
    expected = (90, 40, 20) if reset_peaks else (90, 30, 10)
    assert tuple(callback.measured[phase] / MIB for phase in ("forward", "backward", "optimizer")) == expected
    assert logger.series("memsize/peak_mib/forward") == {1: 50, 3: 90, 5: 50 if reset_peaks else 30}
    assert logger.series("memsize/headroom_mib")[3] == 800 - 90
    assert bool(counters.resets) == reset_peaks


def test_mps_takes_a_record_where_torch_keeps_one(monkeypatch):
    records = iter([500, 500, 900, 900])
    monkeypatch.setattr(torch.accelerator, "max_memory_allocated", lambda: next(records), raising=False)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 10)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 1000)
    peaks = {}
    meter = MpsMeter(peaks.__setitem__)
    for phase in ("forward", "backward", "optimizer"):
        meter.read_peak(phase)
    assert peaks == {"forward": 10, "backward": 900, "optimizer": 10}


def test_mps_takes_the_higher_end_of_each_phase(monkeypatch):
    levels = iter([0, 10, 50, 20])
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: next(levels))
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 70)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 100)
    peaks = {}
    meter = MpsMeter(peaks.__setitem__)
    meter.begin_batch(BatchInfo("train", 5, ()), None)
    meter.read_peak("forward")
    meter.end_batch("backward")
    assert peaks == {"forward": 50, "backward": 50}
    assert (meter.retained_bytes(), meter.room_bytes(meter.take_reserved_bytes())) == (15, 30)


@pytest.mark.cuda
@pytest.mark.parametrize("reset_peaks", [True, False])
def test_the_highest_phase_is_max_memory_allocated(reset_peaks):
    def run(*callbacks):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        trainer_with(*callbacks, accelerator="cuda", devices=1).fit(Net(2048), batches(4, rows=4096))
        return torch.cuda.max_memory_allocated()

    truth, callback = run(), monitor(reset_peaks=reset_peaks)
    users_reading = run(callback)
    assert max(callback.measured.values()) == pytest.approx(truth, rel=0.01)
    assert users_reading == truth


@pytest.mark.cuda(real=True)
def test_the_cuda_meter_never_synchronises():
    meter = CudaMeter(torch.device("cuda", 0), lambda phase, size: None, reset_peaks=True)
    torch.ones(1, device="cuda")
    torch.cuda._sleep(2_000_000_000)
    meter.end_batch("forward")
    meter.room_bytes(meter.take_reserved_bytes())
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.cuda(lag=True)
def test_measuring_adds_no_wait_for_the_device():
    def waits_in(*callbacks):
        before = null_gpu.waits()
        trainer_with(*callbacks, accelerator="cuda", logger=Rows(), log_every_n_steps=1).fit(Net(), batches(6))
        return null_gpu.waits() - before

    assert waits_in() == waits_in(monitor()) > 0
