import csv
import logging
import sys
from pathlib import Path

import pytest
import torch
from lightning import Fabric
from lightning.fabric.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from lightning_memsize import MemSizeWarning, PeakLogger
from lightning_memsize.units import MIB


def two_steps(logger, device):
    peaks, logged = PeakLogger(logger), []
    kept = torch.ones(16 * MIB, dtype=torch.uint8, device=device)
    for step, size in enumerate((128, 64)):
        with peaks.phase("step"):
            with peaks.phase("forward"):
                torch.ones(size * MIB, dtype=torch.uint8, device=device)
            with peaks.phase("optimizer"):
                kept.zero_()
        torch.ones(256 * MIB, dtype=torch.uint8, device=device)
        logged.append(peaks.log(step))
    return logged, peaks.measured


@pytest.mark.cuda
def test_on_a_gpu_each_phase_has_its_own_peak():
    start = torch.cuda.memory_allocated() / MIB
    logged, measured = two_steps(None, "cuda")
    names = [f"memsize/peak_mib/{phase}" for phase in ("step", "forward", "optimizer")]
    assert [[step[name] - start for name in names] for step in logged] == [[144, 144, 16], [80, 80, 16]]
    assert measured["forward"] == (start + 144) * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="only on Linux is the top of a spike inferred from page faults")
def test_on_the_cpu_to_tensorboard():
    with SummaryWriter("board") as writer:
        two_steps(writer, "cpu")
    board = EventAccumulator("board").Reload()
    forward, optimizer = (
        [each.value for each in board.Scalars(f"memsize/peak_mib/{name}")] for name in ("forward", "optimizer")
    )
    assert [high - low for high, low in zip(forward, optimizer, strict=True)] == pytest.approx([128, 64], abs=8)


def test_to_fabric():
    fabric = Fabric(accelerator="cpu", loggers=CSVLogger("logs", flush_logs_every_n_steps=1))
    logged, _ = two_steps(fabric, "cpu")
    rows = csv.DictReader(next(Path("logs").rglob("metrics.csv")).read_text().splitlines())
    assert [{key: float(row[key]) for key in logged[0]} for row in rows] == logged


def test_a_logger_that_fails_does_not_end_the_run_and_a_wrong_one_is_refused():
    class Broken:
        def log_metrics(self, metrics, step):
            raise OSError("disk full")

    with pytest.warns(MemSizeWarning, match="disk full"):
        assert all(two_steps(Broken(), "cpu")[0])
    with pytest.raises(TypeError, match="not a RootLogger"):
        PeakLogger(logging.getLogger())
