"""The recorder, and the replay of what it has recorded on real GPUs."""

import dataclasses
import importlib.metadata
import json
from pathlib import Path

import pytest
import torch

from lightning_memsize import GPU
from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.plan.estimator import evaluate
from lightning_memsize.records.job import Job
from tests.benchmarks import gpu_truth, record
from tests.benchmarks.gpu_cases import CASES

RECORDINGS = {path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("recordings/*.json")}
RECORDED = [
    (stem, name) for stem, each in RECORDINGS.items() for name in each["cases"] if "measured" in each["cases"][name]
]
NONE_YET = pytest.param(None, None, marks=pytest.mark.skip(reason="no recording from a real GPU has been committed"))


def release(version):
    return tuple(int(part) for part in version.split(".")[:2])


def replay(recording, name, *, tiny=False):
    """Estimate a recorded case again with today's rules, for the card and the torch release that it ran on."""
    case, device = CASES[name], "cpu"
    if recording["accelerator"] == "cuda":
        device = GPU(*(recording[key] for key in ("name", "total_bytes", "capability", "multiprocessors")))
    target = dataclasses.replace(
        resolve_target(device),
        torch_version=release(recording["versions"]["torch"]),
        cudnn_version=recording.get("cudnn"),
    )
    with torch.device("meta"):
        module, batch = case.build(tiny)
    options = {"precision": case.precision, "accumulate_grad_batches": case.accumulate}
    return evaluate(Job(module, (batch,), target, validation_batches=(batch,), **options)).estimate


def assert_close(estimate, measured):
    assert estimate["method"] == "traced", estimate["notes"]
    assert estimate["peak_bytes"] == pytest.approx(measured["peak_bytes"], rel=0.01)
    assert estimate["phases"] == pytest.approx(measured["phases"], rel=0.02)


@pytest.mark.parametrize(("stem", "name"), RECORDED or [NONE_YET])
def test_recordings_from_real_gpus(stem, name, monkeypatch):
    recording, library = RECORDINGS[stem], CASES[name].library
    assert recording["accelerator"] == "cuda", "output of --cpu is no recording"
    assert not recording["emulated"], "the emulator never counts as a GPU"
    result = recording["cases"][name]
    pytest.importorskip(library)
    if library == "transformers" and release(importlib.metadata.version(library)) != release(result["library_version"]):
        pytest.skip(f"recorded with transformers {result['library_version']}, whose models may save other tensors")
    for variable, value in recording["environment"].items():
        monkeypatch.setenv(variable, value)
    estimate = replay(recording, name)
    assert_close(estimate.to_dict(), result["measured"])
    # A named card is charged for its context, which a memory fraction leaves out.
    required_bytes = estimate.required_bytes - estimate.overhead.get("context", 0)
    assert all(required_bytes > each["limit_bytes"] for each in result["verdicts"] if not each["survived"])


@pytest.mark.filterwarnings("ignore:.*short by:lightning_memsize.errors.MemSizeWarning")
@pytest.mark.slow
def test_the_recorder_end_to_end_on_the_cpu(tmp_path):
    assert record.main([str(tmp_path / "new folder"), "--cpu", "--cases", "mlp", "mlp-d*"]) == 0
    (path,) = (tmp_path / "new folder").iterdir()
    recording = json.loads(path.read_text())
    assert list(recording["cases"]) == ["mlp", "mlp-double"]
    for name, result in recording["cases"].items():
        assert_close(result["predicted"], result["measured"])
        assert_close(replay(recording, name, tiny=True).to_dict(), result["measured"])
        assert [(each["fits"], each["survived"]) for each in result["verdicts"]] == [(True, None), (False, None)]


@pytest.mark.filterwarnings("ignore:.*short by:lightning_memsize.errors.MemSizeWarning")
@pytest.mark.slow
def test_a_case_that_fails_is_recorded_and_the_rest_still_run(tmp_path, monkeypatch):
    monkeypatch.setitem(CASES, "mlp", dataclasses.replace(CASES["mlp"], precision="7-true"))
    assert record.main([str(tmp_path), "--cpu", "--cases", "mlp", "mlp-double"]) == 1
    cases = json.loads(next(tmp_path.glob("*.json")).read_text())["cases"]
    assert "7-true" in cases["mlp"]["error"]
    assert "measured" in cases["mlp-double"]


def test_an_unknown_case_is_refused_with_the_known_ones(tmp_path, capsys):
    with pytest.raises(SystemExit):
        record.main([str(tmp_path), "--cpu", "--cases", "resnet"])
    assert "resnet50, " in capsys.readouterr().err


def test_the_cases_cover_every_precision():
    assert len(CASES) >= 20
    precisions = {"32-true", "64-true", "16-true", "bf16-true", "16-mixed", "bf16-mixed"}
    assert {case.precision for case in CASES.values()} == precisions


@pytest.mark.parametrize("name", CASES)
def test_every_case_traces_at_full_size_and_fits_a_24_gb_card(name):
    pytest.importorskip(CASES[name].library)
    card = {"name": "H100", "total_bytes": "22GiB", "capability": (9, 0), "multiprocessors": 132}
    estimate = replay({**card, "accelerator": "cuda", "versions": {"torch": "2.11.0"}}, name)
    assert estimate.fits, estimate.notes


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*short by:lightning_memsize.errors.MemSizeWarning")
@pytest.mark.parametrize("name", ["mlp", "encoder", "gpt2-accumulated", "llama-checkpointed"])
@pytest.mark.slow
def test_live_estimates_and_verdicts(name):
    result = record.record_case(gpu_truth.CudaMeter(), CASES[name])
    assert_close(result["predicted"], result["measured"])
    assert [(each["fits"], each["survived"]) for each in result["verdicts"]] == [(True, True), (False, False)]


@pytest.mark.cuda
@pytest.mark.slow
def test_a_live_estimate_takes_no_gpu_memory_and_agrees_with_a_described_card():
    from lightning_memsize import estimate

    module, batch = CASES["mlp"].build(tiny=False)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    live = estimate(module, batch, device="cuda")
    assert torch.cuda.max_memory_allocated() == before
    assert live.peak_bytes == replay(record.describe(gpu_truth.CudaMeter()), "mlp").peak_bytes
