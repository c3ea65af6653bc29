"""The predicted allocations in the format of torch's memory snapshots."""

import itertools
import pickle
from pathlib import Path

import pytest
import torch

from lightning_memsize import estimate
from tests.whole_run.cases import Base


def snapshot_of(module, batch):
    result = estimate(module, batch, device="L4", snapshot="step.pickle")
    return result, pickle.loads(Path("step.pickle").read_bytes())


def test_the_history_rises_to_the_peak_and_names_the_users_lines():
    result, snapshot = snapshot_of(Base(), torch.randn(4096, 16))
    [history] = snapshot["device_traces"]

    signs = {"alloc": 1, "free_completed": -1}
    levels = itertools.accumulate(event["size"] * signs.get(event["action"], 0) for event in history)
    assert max(levels) == pytest.approx(result.peak_bytes, 0.02)
    innermost_frames = [event["frames"][0] for event in history if event["action"] == "alloc"]
    gelu = next(frame for frame in innermost_frames if frame["name"] == "gelu [4096, 2048] float32")
    assert (Path(gelu["filename"]).name, gelu["line"]) == ("cases.py", Base.forward.__code__.co_firstlineno + 1)


def test_torchs_own_readers_take_it():
    _, snapshot = snapshot_of(Base(), torch.randn(64, 16))
    assert all(sum(block["size"] for block in each["blocks"]) == each["total_size"] for each in snapshot["segments"])
    assert "total_reserved" in torch.cuda._memory_viz.segsum(snapshot)
    assert "cudaMalloc" in torch.cuda._memory_viz.trace(snapshot)


@pytest.mark.parametrize(("path", "error"), [(".", ValueError), (True, TypeError)])
def test_a_path_that_cannot_be_written_is_refused(path, error):
    with pytest.raises(error, match="snapshot="):
        estimate(Base(), torch.randn(8, 16), snapshot=path)
