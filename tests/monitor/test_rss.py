"""Peaks of resident memory that lie below the kernel's high-water mark, and that mark itself."""

import gc
import json
import mmap
import multiprocessing
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from lightning_memsize import MemSizeCallback, PeakLogger
from lightning_memsize.monitor.meters.rss_counters import RssCounters
from tests.monitor.runs import MIB, Net, Rows, batches, fit, monitor, trainer_with

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and fork")

SCRIPT = """
import json, resource, sys
import torch
from lightning_memsize import MemSizeCallback, PeakLogger
from tests.monitor.runs import MIB, Net, batches, trainer_with

def marks():
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, int(status["VmHWM"].split()[0]) / 1024

class Reading(Net):
    def on_train_end(self):
        readings.append(marks())

torch.ones(512 * MIB, dtype=torch.uint8)
readings = [marks()]
trainer_with(MemSizeCallback(verbose=False)).fit(Reading(), batches(20))
with PeakLogger().phase("step"):
    readings.append(marks())
readings.append(marks())
print(json.dumps(readings))
"""


def fresh_pages(mib):
    """A tensor in pages of its own. malloc may serve any size from a hole in the heap that is resident already."""
    return torch.frombuffer(mmap.mmap(-1, mib * MIB, access=mmap.ACCESS_COPY), dtype=torch.uint8)


def spike(mib):
    fresh_pages(mib).fill_(1)


def slow_spike(mib):
    """A spike that lasts the 10 ms which the sampler needs, however fast the machine. It drops right from its top."""
    for part in fresh_pages(mib).split(8 * MIB):
        time.sleep(0.005)
        part.fill_(1)


def samplers():
    return [thread for thread in threading.enumerate() if thread.name == "lightning-memsize-rss"]


def wait_for_samplers():
    for thread in samplers():
        thread.join(10)
    assert not samplers()


def rise_mib(peaks, work):
    with peaks.phase("work"):
        work()
    with peaks.phase("idle"):
        pass
    logged = peaks.log(0)
    return logged["memsize/peak_mib/work"] - logged["memsize/peak_mib/idle"]


@pytest.fixture
def earlier_record():
    spike(400)


@linux
@pytest.mark.slow
def test_the_kernels_mark_stays_what_it_was_before_anything_was_measured():
    root = Path(__file__).parents[2]
    # A process inherits the ru_maxrss of the one that starts it, so a small shell comes in between.
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", SCRIPT]
    output = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout
    before, *later = json.loads(output.splitlines()[-1])
    assert later == [before] * 3


@linux
@pytest.mark.parametrize(("make_spike", "mib"), [(slow_spike, 40), (spike, 128)])
def test_a_phase_below_an_earlier_record_has_its_own_peak(earlier_record, make_spike, mib):
    assert rise_mib(PeakLogger(device="cpu"), lambda: make_spike(mib)) == pytest.approx(mib, abs=3)


@linux
def test_memory_that_is_taken_and_freed_many_times_counts_once(earlier_record):
    def churn():
        for _ in range(8):
            spike(40)

    assert 37 < rise_mib(PeakLogger(device="cpu"), churn) < 60


@linux
def test_spikes_in_an_unrecorded_batch_and_in_a_hook_are_found_below_an_earlier_record(earlier_record):
    class Spiking(Net):
        def loss(self, batch):
            if self.global_step == 33:
                spike(64)
            return super().loss(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 25:
                spike(96)

    logger = Rows()
    callback = fit(Spiking(), batches(50), logger=logger, log_every_n_steps=10)
    forward = logger.series("memsize/peak_mib/forward")
    assert forward.pop(39) == pytest.approx(64, rel=0.03)
    assert max(forward.values()) < 1
    assert callback.measured["hooks"] == pytest.approx(96 * MIB, rel=0.03)


def test_without_proc_the_size_comes_from_psutil(earlier_record, monkeypatch):
    def hold():
        held = fresh_pages(200).fill_(1)
        time.sleep(0.1)
        del held

    monkeypatch.setattr(RssCounters, "_open", lambda self, name: None)
    assert rise_mib(PeakLogger(device="cpu"), hold) == pytest.approx(200, abs=8)
    logger = Rows()
    fit(Net(), batches(2), logger=logger, log_every_n_steps=1)
    assert min(logger.series("memsize/host_rss_mib").values()) > 50


@pytest.mark.parametrize(("reset_peaks", "fails"), [(True, False), (True, True), (False, False)])
def test_the_thread_ends_with_the_run(reset_peaks, fails):
    counts = []

    class Counting(Callback):
        def on_before_backward(self, trainer, pl_module, loss):
            counts.append(len(samplers()))
            if fails:
                raise KeyError

    wait_for_samplers()
    trainer = trainer_with(monitor(reset_peaks=reset_peaks), Counting())
    if fails:
        with pytest.raises(KeyError):
            trainer.fit(Net(), batches(2))
    else:
        trainer.fit(Net(), batches(2))
    assert set(counts) == {1 if reset_peaks else 0}
    assert not samplers()


@pytest.mark.slow
def test_a_peak_loggers_thread_ends_after_its_last_phase_and_returns_for_the_next():
    wait_for_samplers()
    peaks = PeakLogger(device="cpu")
    for _ in range(2):
        with peaks.phase("outer"):
            with peaks.phase("inner"):
                pass
            time.sleep(0.7)
            assert len(samplers()) == 1
        wait_for_samplers()


def test_a_peak_logger_that_is_dropped_within_a_phase_leaves_no_thread():
    phase = PeakLogger(device="cpu").phase("step")
    phase.__enter__()
    del phase
    gc.collect()
    wait_for_samplers()


@linux
def test_a_forked_child_measures_itself():
    peaks = PeakLogger(device="cpu")

    def in_the_child():
        spike(200)
        sys.exit(round(rise_mib(peaks, lambda: spike(64))))

    with peaks.phase("parent"):
        child = multiprocessing.get_context("fork").Process(target=in_the_child)
        child.start()
        child.join(60)
    assert child.exitcode == pytest.approx(64, abs=4)


def test_a_module_that_owns_a_running_peak_logger_is_rehearsed():
    class Owning(Net):
        def loss(self, batch):
            with self.peaks.phase("loss"):
                return super().loss(batch)

    model = Owning()
    model.peaks = PeakLogger(device="cpu")
    callback = MemSizeCallback(verbose=False)
    with model.peaks.phase("fit"):
        trainer_with(callback).fit(model, batches(3))
    assert callback.estimate.method == "traced"
    assert model.peaks.measured["fit"] >= model.peaks.measured["loss"] > 0
    wait_for_samplers()
