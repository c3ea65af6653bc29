"""The growth of the host's memory, in the main process and in real loader workers."""

import gc
import mmap
import os
import random
import re
import signal
import sys

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback
from lightning_memsize.inputs.host_memory import slurm_limit_bytes
from lightning_memsize.monitor.diagnosis import host_growth
from lightning_memsize.monitor.diagnosis.trend import Trend
from lightning_memsize.monitor.meters.host import HostUseReader, read_host_use
from tests.monitor.runs import MIB, Net, Rows, trainer_with
from tests.plan.trainer.runs import memsize_warnings

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's proportional sizes")


@pytest.fixture(autouse=True)
def readings_by_steps_alone(monkeypatch):
    """A step here takes a millisecond, and a busy machine would put the readings anywhere."""
    monkeypatch.setattr(host_growth, "_FREE_SECONDS", 1000)


def touched(size_bytes):
    """Return new private pages, where the heap might have reused those that an earlier test has freed."""
    pages = mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY)
    pages.write(bytes(size_bytes))
    return pages


class Cached:
    """Keeps 256 KiB for each sample that has been read, and so 2 MiB for each batch of 8."""

    def __init__(self, batches, dies_at=None):
        self.length, self.dies_at, self.cache = 8 * batches, dies_at, {}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.dies_at and torch.utils.data.get_worker_info():
            os.kill(os.getpid(), signal.SIGKILL)
        if index not in self.cache:
            self.cache[index] = touched(MIB // 4)
        return torch.ones(32)


def warnings_of(data, budget, *, stage="fit", workers=0, module=None, **options):
    callback = MemSizeCallback(budget=budget, verbose=False, scan_items=8)
    with memsize_warnings() as warned:
        getattr(trainer_with(callback, **options), stage)(module or Net(), DataLoader(data, 8, num_workers=workers))
    return warned


def steps_left(warning):
    return int(re.search(r"in about ([\d,]+) steps", warning)[1].replace(",", ""))


@pytest.mark.parametrize(
    ("stage", "workers", "place"),
    [("fit", 0, "the main process"), ("fit", 2, "the loader's workers"), ("predict", 0, "the main process")],
)
def test_growth_is_warned_of_in_time_with_its_place(stage, workers, place):
    logger = Rows()
    (warning,) = warnings_of(Cached(250), "400MiB", stage=stage, workers=workers, logger=logger)
    assert f"per step in {place}," in warning
    assert float(re.search(r"by ([\d.]+) MiB", warning)[1]) == pytest.approx(2, rel=0.15)
    assert 60 < steps_left(warning) < 200
    if stage == "fit":
        total, of_workers = (list(logger.series(f"memsize/{key}").values()) for key in ("host_mib", "host_workers_mib"))
        assert total[3] - total[1] == pytest.approx(200, rel=0.2)
        assert of_workers[3] - of_workers[1] == pytest.approx(200 * bool(workers), abs=40)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_cache_that_fills_once_or_in_each_epoch_and_has_room_is_no_alarm(workers):
    assert warnings_of(Cached(100), "320MiB", workers=workers, max_epochs=5) == []


@pytest.mark.slow
def test_a_little_in_each_epoch_adds_up():
    figures = []

    class Plotting(Net):
        def on_train_epoch_end(self):
            figures.append(touched(6 * MIB))

    (warning,) = warnings_of([torch.ones(32)] * 80, "250MiB", module=Plotting(), max_epochs=50)
    assert "the main process" in warning and 100 < steps_left(warning) < 400


@pytest.mark.slow
def test_a_slurm_jobs_limit_counts(monkeypatch):
    gc.collect()  # Planning would, and so make room out of an earlier test's cache.
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(read_host_use().total_bytes // MIB + 300))
    (warning,) = warnings_of(Cached(250), None)
    assert steps_left(warning) < 150


@pytest.mark.parametrize(
    ("variables", "limit_mib"),
    [({"MEM_PER_CPU": "500", "CPUS_ON_NODE": "6"}, 3000), ({"MEM_PER_NODE": "0"}, None), ({"MEM_PER_CPU": "1"}, None)],
)
def test_slurms_ways_to_give_a_limit(monkeypatch, variables, limit_mib):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert slurm_limit_bytes() == (limit_mib and limit_mib * MIB)


@linux_only
@pytest.mark.slow
def test_the_error_of_a_killed_worker_names_the_growth():
    # Which error comes depends on whether torch notices the death before it fetches the worker's last batch.
    with pytest.raises((RuntimeError, ConnectionError, EOFError)) as raised:
        warnings_of(Cached(250, dies_at=8 * 120), "300MiB", workers=2)
    assert "per step in the loader's workers" in " ".join(raised.value.__notes__)


@linux_only
def test_a_reading_is_repeated_only_until_the_size_changes(monkeypatch):
    monkeypatch.setattr("multiprocessing.active_children", list)  # Other tests may have left workers.
    sizes = iter([1, 1, 2])
    reader = HostUseReader(lambda: next(sizes))
    first = reader.read()
    held = np.ones(100 * MIB, np.uint8)
    assert reader.read() == first
    assert reader.read().main_bytes - first.main_bytes == pytest.approx(held.nbytes, rel=0.1)


@linux_only
def test_shared_pages_count_once_and_mapped_files_not_at_all(tmp_path):
    np.ones(100 * MIB, np.uint8).tofile(tmp_path / "data")
    before = read_host_use()
    shared, mapped = np.ones(600 * MIB, np.uint8), np.memmap(tmp_path / "data", mode="r")
    forked = {"num_workers": 2, "multiprocessing_context": "fork"}
    iterator = iter(DataLoader(range(6), **forked, collate_fn=lambda _: int(shared.max() + mapped.max())))
    assert [next(iterator) for _ in range(2)] == [2] * 2
    assert sum(child.memory_info().rss for child in psutil.Process().children()) > 1200 * MIB
    use = read_host_use()
    assert use.main_bytes - before.main_bytes == pytest.approx(600 * MIB, rel=0.05)
    # Each worker copies a part of the interpreter's own heap. Other tests may have left workers of their own.
    assert use.worker_bytes - before.worker_bytes < 600 * MIB


@pytest.mark.parametrize(
    ("size_mib", "rate_mib"),
    [
        (lambda step: 0.01 * step, 0.01),
        (lambda step: max(step - 90_000, 0), 1),
        (lambda step: 0.01 * step + step % 1000 * 0.02, 0.01),
        (lambda step: 500 * (step > 50_000), None),
        (lambda step: min(step, 5000), None),
        (lambda step: 0, None),
    ],
    ids=["slow", "late", "under a sawtooth", "one jump", "bounded", "noise"],
)
def test_a_trend_over_a_long_run(size_mib, rate_mib):
    trend, noise = Trend(), random.Random(0)
    for step in range(0, 100_000, 25):
        trend.add(step, int((size_mib(step) + 10 * noise.random()) * MIB))
    rates = [rise.bytes_per_step / MIB for rise in trend.rises()]
    assert bool(rates) == bool(rate_mib)
    assert all(rate == pytest.approx(rate_mib, rel=0.2) for rate in rates)
