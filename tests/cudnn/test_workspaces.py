"""Convolutions' workspaces, as the installed cuDNN gives them for a GPU that is not there."""

import dataclasses
import re
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from lightning_memsize import estimate
from lightning_memsize._compat.torch_cuda import cudnn_version
from lightning_memsize.cudnn import backend, client, server
from lightning_memsize.cudnn.convolution import Convolution
from lightning_memsize.cudnn.device import describe
from lightning_memsize.gpus import KNOWN_GPUS, named_gpu
from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.isolation import forking
from lightning_memsize.isolation.sealed import run_sealed
from lightning_memsize.plan.estimator import evaluate
from lightning_memsize.records.job import Job
from lightning_memsize.units import GIB, MIB
from tests.benchmarks import calls, record_calls
from tests.rehearsal.kernels.cuda_traces import meta

needs_cudnn = pytest.mark.skipif(not client.can_plan_for(named_gpu("L4")), reason="needs cuDNN 9.8 or later")
FEATURES = (32, 64, 64, 64)
FEATURE_BYTES = 32 * MIB


@pytest.fixture(autouse=True)
def no_earlier_answers(monkeypatch):
    monkeypatch.setattr(client, "_answers", {})


def planned(device="L4"):
    """The peak is inside the convolution."""
    layer = nn.Conv2d(64, 64, 3, padding=1)
    return estimate(layer, meta(*FEATURES), device=device, precision="16-true", stage="predict")


def has_note(result):
    return any("rule of thumb" in note for note in result.notes)


@needs_cudnn
def test_the_numbers_are_those_of_cudnns_header():
    (path,) = Path(torch.__file__).parents[1].glob("nvidia/cudnn/include/cudnn_graph.h")
    header = re.sub(r"/\*.*?\*/|//[^\n]*", "", path.read_text(), flags=re.DOTALL)
    numbers = {}
    for body in re.findall(r"typedef enum \{(.*?)\}", header, flags=re.DOTALL):
        number = -1
        for name, given in re.findall(r"(CUDNN_\w+)(?:\s+CUDNN_DEPRECATED_ENUM)?(?:\s*=\s*(\w+))?", body):
            number = numbers[name] = numbers.get(given) or (int(given, 0) if given[:1].isdigit() else number + 1)
    patterns = {
        backend.Kind: "CUDNN_BACKEND_{}_DESCRIPTOR",
        backend.Attribute: "CUDNN_ATTR_{}",
        backend.Type: "CUDNN_TYPE_{}",
        backend.DataType: "CUDNN_DATA_{}",
        backend.HeuristicsMode: "CUDNN_HEUR_MODE_{}",
        backend.NumericalNote: "CUDNN_NUMERICAL_NOTE_{}",
    }
    ours = {pattern.format(member.name): member.value for kind, pattern in patterns.items() for member in kind}
    ours["CUDNN_CROSS_CORRELATION"] = backend.CROSS_CORRELATION
    assert ours == {name: numbers[name] for name in ours}


def recorded_here(kind, seeds):
    record_calls.start_the_libraries()
    return record_calls.recording_of(kind, [record_calls.record(kind, seed) for seed in seeds])


@pytest.mark.parametrize(
    "card", [pytest.param(card, marks=pytest.mark.cuda(card=card)) for card in ("H100", "A100", "L4", "B200")]
)
def test_the_plan_is_the_one_that_torch_itself_takes(card):
    """Both sides ask the same cuDNN. This checks the question and the order of plans, and not cuDNN's answers."""
    passes = calls.passes_in(recorded_here("convolution", range(1000, 1040)))
    passes = [each for each in passes if each.call["dtype"] != "float64"]
    assert sum(len(each.recorded) > 1 for each in passes) > 40
    assert [each for each in passes if each.is_missed] == []


@pytest.mark.parametrize("card", [pytest.param(card, marks=pytest.mark.cuda(card=card)) for card in ("H100", "A100")])
def test_the_rule_for_attention_gives_what_cudnn_asks_for(card):
    passes = calls.passes_in(recorded_here("attention", range(1000, 1030)))
    passes = [each for each in passes if each.call["queries"] > 1]
    assert len(passes) > 30 and [each for each in passes if each.is_missed] == []


@needs_cudnn
def test_every_listed_gpu_that_cudnn_supports_has_plans_down_to_one_without_a_workspace():
    def ask_all():
        sizes = {}
        for gpu in filter(client.can_plan_for, KNOWN_GPUS):
            shapes = FEATURES, (64, 64, 3, 3), FEATURES, (1, 1), (1, 1), (1, 1)
            sizes[gpu.name] = client.workspaces_of(Convolution(describe(gpu), "forward", "float16", False, *shapes))
        return sizes

    sizes = run_sealed(ask_all)
    assert len(sizes) >= len(KNOWN_GPUS) - 3
    assert {name: falling[-1] for name, falling in sizes.items()} == dict.fromkeys(sizes, 0)
    assert sizes["H100"][0] == pytest.approx(FEATURE_BYTES, rel=0.01)  # The input and the output, transposed.


@needs_cudnn
@pytest.mark.parametrize("can_fork", [True, pytest.param(False, id="spawned")])
def test_the_server_ends_with_the_plan_and_the_users_process_keeps_its_answers(monkeypatch, can_fork):
    monkeypatch.setattr(forking, "IS_SUPPORTED", can_fork)
    before = {process.pid for process in psutil.process_iter()}
    first = planned()
    assert not has_note(first) and first.breakdown["workspace"] >= FEATURE_BYTES
    others = [each for each in psutil.process_iter(["cmdline", "cwd"]) if each.pid not in before]
    servers = [each for each in others if server.__name__ in " ".join(each.info["cmdline"] or ())]
    assert psutil.wait_procs([each for each in servers if each.info["cwd"] == str(Path.cwd())], timeout=5)[1] == []
    assert {convolution.direction for convolution in client._answers} == {"forward"}
    if can_fork:
        monkeypatch.setattr(sys, "executable", "no such program")
        assert planned() == first


@needs_cudnn
@pytest.mark.parametrize("program", ["import os; os.abort()", "print('not a list')"])
def test_a_server_that_fails_leaves_the_rule_of_thumb_and_a_note(monkeypatch, program):
    exact = planned()
    client._answers.clear()
    monkeypatch.setattr(client, "_PROGRAM", program)
    rough = planned()
    assert rough.method == "traced" and has_note(rough)
    assert rough.peak_bytes == pytest.approx(exact.peak_bytes, rel=0.02)


def test_a_gpu_that_cudnn_has_dropped_gets_the_rule_of_thumb(monkeypatch):
    monkeypatch.setattr(client, "cudnn_version", lambda: 91900)
    assert has_note(planned("V100-16GB"))


def test_a_workspace_can_be_capped_and_is_not_required(monkeypatch):
    uncapped = planned()
    monkeypatch.setenv("CUDNN_CONV_WSCAP_DBG", "1")
    capped = planned()
    assert uncapped.peak_bytes == pytest.approx(capped.peak_bytes + FEATURE_BYTES, rel=0.02)
    assert uncapped.required_bytes == pytest.approx(capped.required_bytes, rel=0.005)


@pytest.mark.parametrize(
    ("release", "cudnn", "unfolds"),
    [((2, 9), None, True), ((2, 9), 91002, True), ((2, 10), 91002, False), ((2, 8), 91002, False)],
)
def test_some_releases_run_a_16_bit_conv3d_without_cudnn(release, cudnn, unfolds):
    """A real GPU took 8.53 GiB with torch 2.9.1, in pytorch/pytorch#166643. 2.10.0 selects cuDNN again."""

    class Twice(nn.Conv3d):
        def forward(self, volume):
            return super().forward(volume), super().forward(volume)

    target = dataclasses.replace(resolve_target("A100-80GB"), torch_version=release, cudnn_version=cudnn)
    layer = Twice(96, 96, 3, dtype=torch.bfloat16, device="meta")
    job = Job(layer, (meta(1, 96, 6, 626, 626, dtype=torch.bfloat16),), target, stage="predict")
    peak_bytes = evaluate(job).estimate.peak_bytes
    assert peak_bytes == pytest.approx(8.53 * GIB, rel=0.02) if unfolds else peak_bytes < 2 * GIB


@pytest.mark.parametrize(("release", "unfolds"), [((2, 6), True), ((2, 8), False)])
def test_an_old_cudnn_gets_no_sample_of_more_than_two_billion_elements(release, unfolds):
    """A real GPU took 9.26 GiB, in pytorch/pytorch#132300."""
    target = dataclasses.replace(resolve_target("H100"), torch_version=release, cudnn_version=None)
    layer = nn.Conv3d(3, 128, 3, padding=1, dtype=torch.bfloat16, device="meta")
    job = Job(layer, (meta(1, 3, 24, 740, 1316, dtype=torch.bfloat16),), target, stage="predict")
    peak_bytes = evaluate(job).estimate.peak_bytes
    assert (peak_bytes == pytest.approx(9.26 * GIB, rel=0.01)) == unfolds


@pytest.mark.cuda(card="L4")
def test_the_version_is_read_without_the_driver():
    version = cudnn_version()
    assert not torch.cuda.is_initialized()
    assert version == torch.backends.cudnn.version()
