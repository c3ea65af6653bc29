"""What torch reports about the GPU, against the same program in a process that measures nothing."""

import pickle
import threading
from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import DeviceStatsMonitor
from torch.cuda import max_memory_allocated, reset_peak_memory_stats

from lightning_memsize import MemSizeCallback, PeakLogger
from tests.monitor.runs import MIB, Net, Rows, batches, monitor, trainer_with


def spike(mib):
    torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def all_that_torch_reports():
    reports = [dict(torch.cuda.memory_stats()), torch.cuda.memory_summary(), max_memory_allocated()]
    if hasattr(torch.accelerator, "memory_stats"):
        reports.append(dict(torch.accelerator.memory_stats()))
    return reports


class Reading(Callback):
    def __init__(self, reset):
        self.reports = []
        self.reset = reset

    def read(self, *args):
        self.reports.append(all_that_torch_reports())

    on_train_start = on_train_batch_start = on_after_backward = on_validation_batch_end = on_train_end = read

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.read()
        if self.reset and batch_idx == 1:
            getattr(torch, self.reset).reset_peak_memory_stats()


def two_fits(options, reset):
    spike(50)
    reading, logger = Reading(reset), Rows()
    for rows in (4096, 512):
        callbacks = [DeviceStatsMonitor(), reading]
        if options is not None:
            callbacks.append(MemSizeCallback(verbose=False, time_limit=None, **options))
        trainer = trainer_with(*callbacks, accelerator="cuda", logger=logger, log_every_n_steps=1)
        trainer.fit(Net(2048), batches(4, rows), batches(2, rows))
        reading.read()
    reset_peak_memory_stats()
    spike(3)
    reading.read()
    logged = [row for _, row in logger.rows if any(key.startswith("DeviceStatsMonitor") for key in row)]
    return reading.reports, logged


@pytest.mark.parametrize("reset", [None, "cuda", "accelerator"])
@pytest.mark.slow
def test_every_statistic_is_what_it_would_be_without_the_callback(emulator, reset):
    if reset == "accelerator" and not hasattr(torch.accelerator, "memory_stats"):
        reset = "cuda"
    reports, logged = emulator.call(two_fits, {}, reset)
    true_reports, truly_logged = emulator.call(two_fits, None, reset)
    assert reports == true_reports
    assert logged == truly_logged
    assert logged


def own_loop(is_measured):
    peaks = PeakLogger(device="cuda")
    torch.cuda.memory._set_allocator_settings("max_split_size_mb:32")
    reports = []
    for mib in (200, 30, 0):
        with peaks.phase("step") if is_measured else nullcontext():
            spike(mib)
            pool = torch.cuda.MemPool()
            with torch.cuda.use_mem_pool(pool):
                spike(mib)
            del pool
            torch.cuda.empty_cache()
        reports.append(all_that_torch_reports())
    return reports


def test_oversize_blocks_and_private_pools_keep_their_peaks_under_a_peak_logger(emulator):
    reports = emulator.call(own_loop, True)
    assert reports == emulator.call(own_loop, False)
    assert reports[-1][0]["oversize_segments.peak"] > 0


@pytest.mark.cuda
def test_neither_the_users_reset_nor_another_meter_takes_a_peak_from_a_phase():
    peaks = PeakLogger()

    class Resetting(Net):
        def loss(self, batch):
            spike(300)
            with peaks.phase("inner"):
                spike(100)
                reset_peak_memory_stats()
            return super().loss(batch)

        def backward(self, loss):
            spike(200)
            reset_peak_memory_stats()
            loss.backward()

    callback = monitor()
    torch.ones(1, device="cuda")
    with peaks.phase("fit"):
        trainer_with(callback, accelerator="cuda", devices=1).fit(Resetting(), batches(3))
    level = callback.measured["optimizer"]
    found = [callback.measured["forward"], callback.measured["backward"], peaks.measured["inner"]]
    assert [(peak - level) / MIB for peak in found] == pytest.approx([300, 200, 100], abs=2)
    assert peaks.measured["fit"] == callback.measured["forward"]
    assert max_memory_allocated() < level + 100 * MIB


@pytest.mark.cuda
def test_meters_on_other_threads_never_lower_a_peak():
    reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    spike(64)
    readings = set()

    def measure():
        peaks = PeakLogger()
        for _ in range(300):
            with peaks.phase("idle"):
                readings.add(max_memory_allocated())

    threads = [threading.Thread(target=measure) for _ in range(3)]
    peaks = PeakLogger()
    with peaks.phase("all"):
        spike(32)
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert readings == {start + 64 * MIB}
    assert peaks.measured["all"] >= start + 32 * MIB


@pytest.mark.cuda
def test_an_unpickled_peak_logger_goes_on_measuring():
    peaks = PeakLogger(device="cuda")
    with peaks.phase("first"):
        spike(16)
    peaks = pickle.loads(pickle.dumps(peaks))
    with peaks.phase("second"):
        spike(64)
        reset_peak_memory_stats()
    assert peaks.measured["second"] >= 64 * MIB


@pytest.mark.cuda(card="L4")
def test_a_rehearsed_reset_is_not_carried_out():
    class Resetting(Net):
        def on_train_start(self):
            self.peak_at_start = max_memory_allocated()

        def loss(self, batch):
            reset_peak_memory_stats()
            return super().loss(batch)

    spike(64)
    model = Resetting()
    trainer_with(MemSizeCallback(verbose=False), accelerator="cuda").fit(model, batches(2))
    assert model.peak_at_start == 64 * MIB


@pytest.mark.cuda(card="L4")
def test_without_reset_peaks_nothing_is_replaced_or_reset():
    read, reset = torch._C._cuda_memoryStats, torch._C._cuda_resetPeakMemoryStats
    spike(256)
    trainer_with(monitor(reset_peaks=False), accelerator="cuda").fit(Net(), batches(2))
    assert (torch._C._cuda_memoryStats, torch._C._cuda_resetPeakMemoryStats) == (read, reset)
    assert read(0)["allocated_bytes"]["all"]["peak"] == 256 * MIB


def compiled_steps(is_measured):
    graphs, readings = [], []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    @torch.compile(backend=backend)
    def step(x, resets):
        y = x.repeat(64).sum()
        reading = torch.cuda.max_memory_allocated(), torch.cuda.memory_stats()["active_bytes.all.peak"]
        if hasattr(torch.accelerator, "memory_stats"):
            reading += (torch.accelerator.max_memory_allocated(),)
        if resets:
            torch.cuda.reset_peak_memory_stats()
        return y + 1, reading

    peaks = PeakLogger(device="cuda")
    x = torch.ones(MIB, device="cuda")
    for index in range(4):
        with peaks.phase("step") if is_measured else nullcontext():
            readings.append(step(x, index == 2)[1])
        readings.append(max_memory_allocated())
    return graphs, readings, dict(torch._dynamo.utils.counters["frames"])


@pytest.mark.slow
def test_a_compiled_step_that_reads_the_counters_has_the_same_graphs_and_readings(emulator):
    assert emulator.call(compiled_steps, True) == emulator.call(compiled_steps, False)
