"""A rehearsal leaves the module, the process and everything that the step can reach as it found them."""

import builtins
import copy
import functools
import gc
import logging
import os
import random
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import TensorDataset
from torch.utils.tensorboard import SummaryWriter

from lightning_memsize import MemSizeWarning, estimate, is_rehearsing
from lightning_memsize.isolation import watchdog
from tests.rehearsal.cases import Lit, mlp, rows, squared
from tests.truth import allocator_peak
from tests.witness import Witness

DEVICES = pytest.mark.parametrize("device", ["cpu", "H100"])

# Python 3.12 counts a few hundred objects as frozen, and not always the same number.
IMMORTAL = 1000 if sys.version_info[:2] == (3, 12) else 0


def traced(step, net=None, device="cpu", **attributes):
    module = Lit(net or mlp(), step)
    for name, value in attributes.items():
        setattr(module, name, value)
    result = estimate(module, rows(16), device=device)
    assert result.method == "traced", result.notes
    return module


def partial(module):
    with pytest.warns(MemSizeWarning) as caught:
        result = estimate(module, rows(16))
    assert len(caught) == 1
    assert (result.method, result.fits) == ("partial", None)
    assert result.notes[0] in str(caught[0].message)
    return result


def process_state():
    owners = (builtins, torch, torch.cuda, torch.autograd, torch.autocast, torch.Tensor, logging.Logger)
    patchable = [(name, value) for owner in owners for name, value in vars(owner).items() if callable(value)]
    return (
        {name: value for name, value in patchable if hasattr(value, "__wrapped__") or name in ("print", "save")},
        torch._C._dispatch_dump("aten::dropout"),
        torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack(),
        len(nn.modules.module._global_forward_hooks) + len(nn.modules.module._global_forward_pre_hooks),
        (torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), is_rehearsing()),
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        (threading.active_count(), max(gc.get_freeze_count(), IMMORTAL)),
    )


@DEVICES
@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
@pytest.mark.filterwarnings("ignore::lightning_memsize.MemSizeWarning")
def test_the_process_is_as_it_was(device, ending):
    gc.unfreeze()  # The count of frozen objects would fall as they die.
    processes = Witness()

    class Noisy(Lit):
        def training_step(self, batch, batch_idx):
            processes.append(os.getpid())
            torch.manual_seed(random.getrandbits(8) + np.random.randint(8))
            loss = squared(self, batch)
            if ending:
                raise ending
            return loss

    module, batch = Noisy(mlp(), None), rows(16)
    estimate(Lit(mlp(), squared), batch, device=device)
    before = process_state()
    result = estimate(module, batch, device=device, precision="bf16-mixed")
    assert result.method == ("partial" if ending else "traced")
    assert process_state() == before
    assert processes
    assert not any(map(psutil.pid_exists, processes))


@DEVICES
def test_the_module_and_batch_are_as_they_were(device):
    def step(module, batch):
        module.outputs.append(batch.mul_(2))
        module.counts["steps"] += 1
        module.array += 1
        module.running += batch.mean()
        module.metric.update(batch.mean())
        noise = module.rng.random() + module.python_rng.random() + torch.rand(2, generator=module.generator).sum()
        with module.lock:
            module.file.write("rehearsed")
        module.writer.add_scalar("loss", 1.0)
        return squared(module, batch) * noise

    module, batch = Lit(nn.Sequential(mlp(), nn.BatchNorm1d(128)), step), rows(16)
    module.outputs, module.counts, module.array, module.running = [], {"steps": 0}, np.zeros(3), torch.zeros(())
    module.rng, module.python_rng, module.generator = np.random.default_rng(0), random.Random(0), torch.Generator()
    module.metric, module.lock, module.writer = torchmetrics.MeanMetric(), threading.Lock(), SummaryWriter("board")
    weights, names, generator = copy.deepcopy(module.state_dict()), set(vars(module)), module.generator.get_state()
    with open("notes.txt", "w") as module.file:
        assert estimate(module, batch, device=device, precision="bf16-true").method == "traced"
        assert module.file.tell() == 0

    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    assert all(weight.grad is None for weight in module.parameters())
    assert (module.outputs, module.counts, module.array.sum(), module.running) == ([], {"steps": 0}, 0, 0)
    assert module.rng.random() == np.random.default_rng(0).random()
    assert module.python_rng.random() == random.Random(0).random()
    assert torch.equal(module.generator.get_state(), generator)
    assert (module.metric.update_count, set(vars(module)), module.device.type) == (0, names | {"file"}, "cpu")
    assert torch.equal(batch, rows(16))


def test_hooks_that_close_over_the_module_change_nothing():
    module, seen = Lit(mlp(), lambda module, batch: squared(module, batch) + module.features[-1].sum()), []
    module.features = []

    def keep(store, layer, inputs, output):
        store.append(output)

    module.net[0].register_forward_hook(lambda layer, inputs, output: module.features.append(output))
    module.net[2].register_forward_hook(functools.partial(keep, seen))
    module.net[0].weight.register_hook(seen.append)
    assert estimate(module, rows(16)).method == "traced"
    assert (module.features, seen) == ([], [])


COUNTER, TOTAL, SCALE, LOSSES = torch.zeros(()), torch.zeros(()), nn.Parameter(torch.ones(128)), []


@functools.cache
def causal_mask(size):
    return torch.ones(size, size).tril() * torch.arange(size)


def test_global_tensors_keep_their_values_and_gradients():
    def step(module, batch):
        loss = squared(module, batch * SCALE[None])
        COUNTER.add_(1)
        assert COUNTER.item() >= 1
        TOTAL.add_(loss)
        return loss

    traced(step)
    assert (COUNTER.item(), TOTAL.item(), TOTAL.requires_grad, SCALE.grad) == (0, 0, False, None)


TEACHER = mlp()


@DEVICES
def test_a_global_model_keeps_its_weights(device):
    class Student(Lit):
        def training_step(self, batch, batch_idx):
            TEACHER.to(self.device, torch.float64).requires_grad_(False)
            TEACHER[0].bias.data = self.net[0].bias.data.double()
            return (self.net(batch) - TEACHER(batch.double())).square().mean()

    before = copy.deepcopy(TEACHER.state_dict())
    assert estimate(Student(mlp(), None), rows(16), device=device).method == "traced"
    torch.testing.assert_close(TEACHER.state_dict(), before, rtol=0, atol=0)
    assert all(weight.requires_grad for weight in TEACHER.parameters())


def test_every_layer_of_a_long_list_is_hollowed():
    module = traced(lambda module, batch: module.net[-1](batch).sum(), nn.ModuleList(nn.PReLU() for _ in range(600)))
    assert estimate(module, rows(16), precision="64-true").breakdown["parameters"] == 600 * 8
    assert module.net[-1].weight.dtype == torch.float32


@DEVICES
def test_no_tensor_outlives_the_step(device):
    def step(module, batch):
        loss = squared(module, causal_mask(16).to(batch.device) @ batch)
        LOSSES.append(loss)
        return loss

    causal_mask.cache_clear()
    traced(step, device=device)
    assert (causal_mask.cache_info().currsize, LOSSES) == (0, [])


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


@pytest.mark.forks
def test_no_weight_or_dataset_is_copied():
    def step(module, batch):
        loss = squared(module, batch + module.data[3][0])
        grown.append(private_bytes() - before)
        return loss

    module, grown = Lit(mlp(hidden=4096), step), Witness()
    module.data, module.array = TensorDataset(rows(1 << 17)), np.ones(1 << 23)
    batch = rows(4096)
    estimate(Lit(mlp(), squared), batch)
    before = private_bytes()
    with allocator_peak() as peak:
        assert estimate(module, batch).method == "traced"
    assert peak.bytes < 100_000
    # A fork starts with its parent's pages, and every copy would add to them.
    assert max(grown) < 32 << 20


def test_a_rehearsal_is_silent_and_says_what_it_is(capfd, caplog, tmp_path):
    answers = Witness()

    class Chatty(Lit):
        def training_step(self, batch, batch_idx):
            answers.append(is_rehearsing())
            print(batch)
            logging.getLogger("user").warning("step")
            torch.save(self.state_dict(), "weights.pt")
            self.trainer.save_checkpoint("last.ckpt")
            self.logger.experiment.add_image("inputs", batch)
            return squared(self, batch)

    assert estimate(Chatty(mlp(), None), rows(16)).method == "traced"
    assert (set(answers), is_rehearsing()) == ({True}, False)
    assert (capfd.readouterr(), caplog.records, list(tmp_path.iterdir())) == (("", ""), [], [])


def test_other_threads_run_real_tensors_meanwhile():
    results, rehearsed = [], Witness()

    def elsewhere():
        while not rehearsed:
            time.sleep(0.01)
        with torch.autocast("cpu", torch.bfloat16):
            results.append((is_rehearsing(), nn.functional.dropout(torch.ones(4), 0.5).softmax(0).sum().item()))
        Path("answered").touch()

    class Threaded(Lit):
        def training_step(self, batch, batch_idx):
            rehearsed.append(True)
            while not Path("answered").exists():
                time.sleep(0.01)
            return squared(self, batch)

    threading.Thread(target=elsewhere, daemon=True).start()
    assert estimate(Threaded(mlp(), None), rows(16), device="H100", precision="16-mixed").method == "traced"
    assert results == [(False, pytest.approx(1))]


@pytest.mark.forks
def test_an_iterator_is_not_consumed():
    module = Lit(mlp(), lambda module, batch: squared(module, batch) * next(module.schedule))
    module.schedule = (step for step in range(1, 100))
    assert estimate(module, rows(16)).method == "traced"
    assert next(module.schedule) == 1


def test_a_failure_names_its_cause_and_keeps_the_static_terms():
    def step(module, batch):
        return module.net(batch[:, :5])

    module = Lit(mlp(), step)
    result, weights = partial(module), sum(weight.nbytes for weight in module.parameters())
    assert f"aten::addmm at {__file__}:{step.__code__.co_firstlineno + 1}" in result.notes[0]
    assert (result.breakdown["parameters"], result.breakdown["gradients"]) == (weights, weights)
    assert result.breakdown["optimizer_state"] == pytest.approx(2 * weights, rel=1e-3)
    with pytest.warns(MemSizeWarning):
        assert estimate(module, rows(16), budget=weights).fits is False


def test_lbfgs_is_partial():
    note = partial(Lit(mlp(), squared, torch.optim.LBFGS)).notes[0]
    assert "LBFGS" in note
    assert "cases.py:" in note


def test_a_length_that_the_model_predicts_is_partial():
    def step(module, batch):
        output = module.net(batch)
        return output.repeat_interleave(output[:, 0].exp().round().long().clamp(min=1), dim=0).square().mean()

    assert "predicted by the model" in partial(Lit(mlp(), step)).notes[0]


def test_flags_that_the_step_sets_do_not_last():
    def step(module, batch):
        torch.autograd.set_detect_anomaly(True, check_nan=False)
        torch.use_deterministic_algorithms(True, warn_only=True)
        return squared(module, batch)

    assert estimate(Lit(mlp(), step), rows()).method == "traced"
    assert not torch.is_anomaly_enabled() and not torch.are_deterministic_algorithms_enabled()


@pytest.mark.forks
def test_an_extension_without_shapes_is_partial():
    with torch.library._scoped_library("extension", "FRAGMENT") as library:
        library.define("fused(Tensor x) -> Tensor")
        library.impl("fused", lambda x: pytest.fail("ran on made-up data"), "CUDA")
        note = partial(Lit(mlp(), lambda module, batch: squared(module, torch.ops.extension.fused(batch)))).notes[0]
    assert f"extension::fused at {__file__}:" in note


def spins(module, batch):
    while True:
        try:  # noqa: SIM105
            sum(range(100))
        except Exception:
            pass


def never_converges(module, batch):
    while (loss := module.net(batch).mean()) > 1e-9:
        pass
    return loss


@pytest.mark.parametrize("step", [spins, never_converges])
@pytest.mark.slow
def test_a_step_that_never_ends_is_cut_off(step, monkeypatch):
    monkeypatch.setattr(watchdog, "SECONDS_PER_BATCH", 2)
    monkeypatch.setattr(watchdog, "OPS_PER_BATCH", 2000)
    note = partial(Lit(mlp(), step)).notes[0]
    assert "2 s or 2,000 ops" in note
    assert f"{__file__}:" in note


@pytest.mark.slow
def test_nothing_crashes_the_process():
    """Each step reaches a tensor's memory in a way that could kill the process, at once or at a later collection."""
    script = """
        import copy, ctypes, gc, pickle, warnings, torch, torchmetrics
        from concurrent.futures import ThreadPoolExecutor
        from lightning_memsize import estimate
        from tests.rehearsal.cases import Lit, mlp, rows, squared

        warnings.simplefilter("ignore")
        pool, kept = ThreadPoolExecutor(1), []
        hazards = [
            lambda x: copy.deepcopy(torch.tensor(0.0)),
            lambda x: copy.deepcopy(mlp()),
            lambda x: torchmetrics.MeanMetric()(x.mean()),
            lambda x: pickle.dumps(x),
            lambda x: ctypes.memset(x.data_ptr(), 1, 64),
            lambda x: ctypes.memset(x.untyped_storage().data_ptr(), 1, 64),
            lambda x: torch.from_dlpack(x.detach()).zero_(),
            lambda x: x.detach().apply_(lambda value: 1.0),
            lambda x: x.untyped_storage().resize_(0),
            lambda x: x.untyped_storage().fill_(1),
            lambda x: pool.submit(lambda: (x.detach() + 1).sum().item()).result(),
            lambda x: pool.submit(lambda: x.detach().zero_()).result(),
            lambda x: kept.append(x.detach().expand(1000, -1, -1).clone()),
            lambda x: torch.Tensor([x.sum(), x.mean()]),
            lambda x: torch.nested.as_nested_tensor([x, x[:2]], layout=torch.jagged).sin(),
        ]
        for hazard in hazards:
            class Risky(Lit):
                def training_step(self, batch, batch_idx):
                    try:
                        hazard(self.net(batch))
                    except Exception:
                        pass
                    return squared(self, batch)

            for device in ("cpu", "T4"):
                estimate(Risky(mlp(), None), rows(8), device=device)
        gc.collect()
        print(sum(tensor.sum().item() for tensor in kept), "survived")
    """
    paths = f"import sys; sys.path[:0] = {sys.path!r}\n"
    done = subprocess.run([sys.executable, "-c", paths + textwrap.dedent(script)], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[-1:]) == (0, ["survived"]), done.stderr
