"""The files beside a run's logs: the plan, and what an out-of-memory error leaves."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_memsize import Estimate, MemSizeCallback, is_rehearsing
from tests.monitor.runs import MIB, Net, batches, fit
from tests.monitor.test_oom import account_of


class Hoards(Net):
    def training_step(self, batch, batch_idx):
        if batch_idx == 2 and not is_rehearsing():
            self.bank = [torch.empty(MIB, device=self.device) for _ in range(5)]
            scores = torch.empty(3, MIB, device=self.device)
            scores.new_empty(1 << 58)
        return self.loss(batch)


def run_out_of_memory(**options):
    with pytest.raises(RuntimeError, match="allocate") as caught:
        fit(Hoards(), batches(4), None, MemSizeCallback(verbose=False), **options)
    return caught.value


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_error_names_a_folder_with_the_owners_of_the_memory(accelerator, caplog):
    error = run_out_of_memory(logger=CSVLogger("logs"), accelerator=accelerator, devices=1)

    folder = Path("logs/lightning_logs/version_0/memsize/oom-step2-rank0")
    assert folder.as_posix() in account_of(error, caplog).replace("\\", "/")
    assert "Cause: shortage" in (folder / "account.txt").read_text()
    assert (folder / "batch.txt").read_text() == "[8, 32]\n"
    rows = [" ".join(line.split()) for line in (folder / "tensors.txt").read_text().splitlines()]
    assert "20.0 MiB self.bank 5 tensors of up to 4.00 MiB" in rows
    [scores] = [row for row in rows if row.startswith("12.0 MiB scores in training_step")]
    assert "test_evidence.py:" in scores and scores.endswith(f"[3, {MIB}] float32")
    assert (folder / "snapshot.pickle").exists() == (accelerator == "cuda")


@pytest.mark.cuda
def test_torchs_own_reader_finds_the_owners_in_the_snapshot():
    run_out_of_memory(accelerator="cuda", devices=1, default_root_dir="root")
    snapshot = pickle.loads(Path("root/memsize/oom-step2-rank0/snapshot.pickle").read_bytes())

    assert "total_allocated" in torch.cuda._memory_viz.segsum(snapshot)
    history = snapshot["device_traces"][0]
    sizes = [event["size"] for event in history if event["frames"] and event["frames"][0]["name"] == "self.bank"]
    assert sizes == [4 * MIB] * 5


def test_a_folder_that_cannot_be_written_leaves_the_error_as_it_is(caplog):
    Path("memsize").write_text("a file of the user's")
    account = account_of(run_out_of_memory(), caplog)
    assert "Cause: shortage" in account and "could not be saved" in account
    assert Path("memsize").read_text() == "a file of the user's"


def test_the_plan_is_saved_beside_the_logs():
    callback = fit(Net(), batches(2), None, MemSizeCallback(verbose=False), logger=CSVLogger("logs"))
    saved = json.loads(Path("logs/lightning_logs/version_0/memsize/plan-fit.json").read_text())
    assert Estimate.from_dict(saved) == callback.estimate


def test_a_run_without_a_logger_leaves_no_file():
    fit(Net(), batches(2), None, MemSizeCallback(verbose=False))
    assert not list(Path().iterdir())
