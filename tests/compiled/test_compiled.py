import os
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback, estimate
from tests.benchmarks.compiled import errors_of
from tests.libraries.workloads import Task, mean
from tests.null_gpu import library
from tests.null_gpu.server import Emulator
from tests.truth import QUIET
from tests.witness import Witness

pytestmark = pytest.mark.skipif(bool(library.obstacle()), reason=library.obstacle() or "")
MIB = 2**20


@pytest.mark.parametrize("name", ["blocks, FSDP2", "MLP, reduce-overhead"])
@pytest.mark.slow
def test_against_the_real_compile(name):
    with Emulator() as emulator:
        _, allocated, reserved, _ = errors_of(emulator, name)
    assert abs(allocated) < 0.01
    assert abs(reserved) < 0.1


@pytest.mark.slow
def test_layers_share_one_attention_mask_as_in_the_real_compile(lasting_workspaces):
    def peak_bytes(layers):
        @torch.compile(backend="aot_eager")
        def loss(model, x):
            mask = torch.ones(2048, 2048, dtype=torch.bool, device=x.device).tril()
            for _ in range(layers):
                x = nn.functional.scaled_dot_product_attention(model(x), x, x, mask)
            return x.sum()

        return estimate(nn.Linear(8, 8), torch.ones(1, 1, 2048, 8), device="L4", loss_fn=loss).peak_bytes

    assert peak_bytes(4) < peak_bytes(1) + 4 * MIB


class Chain(nn.Module):
    """Eager mode keeps every link for backward, and a compiled graph only the first."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(256, 256)

    def forward(self, x):
        return self.first(x).sin().cos().sin().cos().sin().cos()


BATCH = torch.ones(2**14, 256)


def fit(*callbacks):
    trainer = pl.Trainer(**{**QUIET, "accelerator": "cuda"}, devices=1, max_epochs=1, callbacks=list(callbacks))
    trainer.fit(Task(torch.compile(Chain()), mean), DataLoader([BATCH] * 5, batch_size=None))


def real_compile(budget):
    """What the real compile leaves behind, and the callback's estimate."""
    from torch._inductor.utils import fresh_cache

    callbacks = [MemSizeCallback(verbose=False, budget=budget)] if budget else []
    with fresh_cache():
        fit(*callbacks)
        folder = os.environ["TORCHINDUCTOR_CACHE_DIR"]
        files = sorted(path.read_text().replace(folder, "") for path in Path(folder).rglob("*.py"))
    entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(Chain.forward.__code__)
    guards = [[part.split("(")[0] for part in entry.guard_manager.code_parts] for entry in entries]
    counters = {name: dict(torch._dynamo.utils.counters[name]) for name in ("frames", "stats", "graph_break")}
    return (files, guards, counters), callbacks[0].estimate if budget else None


@pytest.mark.slow
def test_the_callback_follows_compile_only_in_doubt_and_the_real_one_is_unchanged():
    with Emulator() as emulator:
        alone, _ = emulator.call(real_compile, None)
        _, eager = emulator.call(real_compile, "4GiB")
        followed, compiled = emulator.call(real_compile, eager.required_bytes - 1)
    assert alone[0] and alone[1]
    assert followed == alone
    assert eager.fits and eager.overhead["compile"] == eager.peak_bytes // 4
    assert compiled.fits and "compile" not in compiled.overhead
    assert compiled.peak_bytes < 0.8 * eager.peak_bytes


@pytest.mark.slow
def test_it_needs_no_compiler_and_leaves_dynamo_unused(tmp_path):
    script = (
        "import torch; from lightning_memsize import estimate; from tests.compiled.test_compiled import BATCH, Chain; "
        "result = estimate(torch.compile(Chain()), BATCH, device='L4'); "
        "print(result.overhead.get('compile'), torch._dynamo.convert_frame.FRAME_COUNTER)"
    )
    root, cache = Path(__file__).parents[2], tmp_path / "cache"
    environment = {**os.environ, "PATH": "", "TORCHINDUCTOR_CACHE_DIR": str(cache), "PYTHONPATH": str(root)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split() == ["None", "0"]
    assert not any(cache.rglob("*.*"))


@pytest.mark.slow
def test_what_torch_has_learnt_of_this_machine_does_not_hold_for_the_card():
    torch.utils._triton.has_triton()
    assert "compile" not in estimate(torch.compile(Chain()), BATCH, device="L4").overhead


def test_a_branch_on_the_batch_goes_the_real_way():
    @torch.compile
    def loss(model, batch):
        hidden = model(batch.float())
        return (hidden.repeat(64, 1).sin() if batch.max() > 6 else hidden).cumsum(0)

    def peak_bytes(value):
        batch = torch.full((1024, 256), value)
        result = estimate(nn.Linear(256, 256), batch, device="L4", loss_fn=lambda *args: loss(*args).sum())
        assert "compile" not in result.overhead
        return result.peak_bytes

    assert peak_bytes(7) > peak_bytes(6) + 48 * MIB


@pytest.mark.parametrize("device", ["L4", "cpu"])
def test_another_backend_is_never_called_and_gets_the_eager_figure_with_room(device):
    calls = Witness()
    eager = estimate(Chain(), BATCH, device=device)
    module = torch.compile(Chain(), backend=lambda graph, inputs: calls.append(graph) or graph)
    result = estimate(module, BATCH, device=device, budget=eager.required_bytes)
    assert (result.peak_bytes, result.fits, len(calls)) == (eager.peak_bytes, False, 0)
    assert any("could not be followed" in note for note in result.notes)


@pytest.mark.slow
def test_compiling_is_advised_with_its_saving():
    with torch.device("meta"):
        module = nn.Sequential(Chain(), Chain())
    result = estimate(module, (2**17, 256), device="L4", advice=True)
    (fix,) = (fix for fix in result.advice if fix.title == "Compile the model")
    assert fix.setting == "call compile() on each Chain"
    assert fix.peak_bytes < 0.6 * result.peak_bytes
