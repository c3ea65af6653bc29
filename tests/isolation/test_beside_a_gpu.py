"""Planning in a process that uses a GPU. The child is forked or spawned beside it, and never touches the card."""

import ctypes
import gc
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_memsize import MemSizeCallback, estimate, is_rehearsing
from lightning_memsize._compat.torch_fork import has_autograd_threads
from lightning_memsize.isolation import forking, landlock, seal
from lightning_memsize.isolation.sealed import run_sealed
from lightning_memsize.units import MIB
from tests.monitor.runs import Net, batches, trainer_with
from tests.plan.trainer.runs import memsize_warnings
from tests.witness import Witness

# The emulator's counters are read, so these tests take it even where there is a real card.
pytestmark = pytest.mark.cuda(card="L4")


def fit(module, data=None, **options):
    callback = MemSizeCallback(verbose=False, time_limit=None, **options)
    trainer = trainer_with(callback, accelerator="cuda", devices=1)
    trainer.fit(module, batches(2) if data is None else data)
    assert trainer.global_step == 2
    return callback.estimate


def run_backward():
    torch.ones((), device="cuda", requires_grad=True).square().backward()
    assert has_autograd_threads()


def activity():
    """Return the launches, the waits and the free bytes of the card. A fork starts with its parent's figures."""
    driver = ctypes.CDLL("libcuda.so.1")
    free_bytes = ctypes.c_size_t()
    driver.cudaMemGetInfo(ctypes.byref(free_bytes), ctypes.byref(ctypes.c_size_t()))
    return driver.null_gpu_launches(), driver.null_gpu_waits(), free_bytes.value


class Telling(Net):
    """Tells the command line of the process that rehearses it."""

    def __init__(self):
        super().__init__(width=512)
        self.commands = Witness()

    def on_train_start(self):
        if is_rehearsing():
            self.commands.append(psutil.Process().cmdline())


def test_a_second_fit_is_traced_in_a_fork(monkeypatch):
    assert not has_autograd_threads()
    first = fit(Telling())
    assert has_autograd_threads()
    for version in (landlock.version, lambda: 0):
        monkeypatch.setattr(landlock, "version", version)
        module = Telling()
        second = fit(module)
        assert first.method == second.method == "traced"
        assert second.breakdown["activations"] == first.breakdown["activations"] > 0
        assert second.peak_bytes == first.peak_bytes
        assert module.commands[0] == psutil.Process().cmdline()


class Weighted(Telling):
    """Its shapes follow from values that are on the card from the start."""

    def __init__(self):
        super().__init__()
        self.register_buffer("columns", torch.tensor(5))
        self.class_weight = torch.ones(5, device="cuda")
        self.seen = Witness()
        self.cuda()

    def loss(self, batch):
        inputs, labels = batch
        logits = self.layers(inputs)[:, : int(self.columns)]
        if is_rehearsing():
            self.seen.append((tuple(logits.shape), self.class_weight.tolist()))
        return nn.functional.cross_entropy(logits, labels, weight=self.class_weight)


def samples(device):
    return TensorDataset(torch.ones(16, 32, device=device), torch.zeros(16, dtype=torch.long, device=device))


@pytest.mark.slow
def test_without_a_plain_fork_a_second_fit_is_traced_in_a_new_process(monkeypatch):
    run_backward()
    module = Weighted()
    data = DataLoader(samples("cuda"), 8)
    fit(module, data)
    forked = fit(module, data)
    module.seen.clear()
    module.commands.clear()
    monkeypatch.setattr(forking, "has_plain_fork", lambda: False)
    spawned = fit(module, data)
    assert module.commands[0] != psutil.Process().cmdline()
    assert module.seen[0] == ((8, 5), [1.0] * 5)
    assert spawned.method == "traced"
    assert replace(spawned, budget_bytes=0) == replace(forked, budget_bytes=0)


@pytest.mark.parametrize("has_run_backward", [False, True], ids=["fork", "_Fork"])
def test_values_on_the_card_come_from_the_parent(has_run_backward):
    if has_run_backward:
        run_backward()
    module = Weighted()
    result = fit(module, DataLoader(samples("cuda"), 8))
    assert (result.method, result.batch_size) == ("traced", 8)
    assert module.seen[0] == ((8, 5), [1.0] * 5)
    batch = samples("cuda")[:4]
    module.seen.clear()
    assert estimate(module, batch, device="cuda", stage="validate").method == "traced"
    assert module.seen[0] == ((4, 5), [1.0] * 5)


def test_the_lengths_of_samples_on_the_card_are_read():
    class Ragged(Dataset):
        def __init__(self):
            self.lengths = torch.tensor([4, 48], device="cuda")
            self.rows = torch.ones(64, 32, device="cuda")

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.rows[: self.lengths[index]]

    shapes = Witness()

    class Seeing(Net):
        def loss(self, batch):
            if is_rehearsing():
                shapes.append(tuple(batch.shape))
            return super().loss(batch)

    assert fit(Seeing(), DataLoader(Ragged(), 1)).method == "traced"
    assert max(shapes) == (1, 48, 32)


@pytest.mark.parametrize("has_run_backward", [False, True], ids=["fork", "_Fork"])
def test_the_child_launches_nothing_and_frees_nothing(has_run_backward):
    seen = Witness()
    kept = {name: torch.ones(32 * MIB, dtype=torch.uint8, device="cuda") for name in ("data", "hook", "step")}
    stream = torch.cuda.Stream()
    event = torch.cuda.Event()
    event.record()
    if has_run_backward:
        run_backward()
    at_the_fork = []

    def use_the_card(name):
        if seal.current() is None:
            return
        kept.pop(name, None)
        gc.collect()
        torch.cuda.empty_cache()
        (torch.ones(4, device="cuda") + torch.ones(4).cuda()).sum()
        with suppress(RuntimeError):  # Data code is refused this.
            torch.cuda.synchronize()
        event.record(stream)
        event.synchronize()
        stream.synchronize()
        seen.append((name, activity()))

    class Busy(Weighted):
        def train_dataloader(self):
            use_the_card("data")
            return DataLoader(samples("cuda"), 8)

        def on_train_epoch_end(self):
            use_the_card("hook")

        def on_before_optimizer_step(self, optimizer):
            use_the_card("step")

    fork_with = forking.fork_with

    def noting_fork(function):
        if seal.current() is None:
            at_the_fork[:] = [activity()]
        return fork_with(function)

    callback = MemSizeCallback(verbose=False, time_limit=None)
    with pytest.MonkeyPatch.context() as patches, memsize_warnings() as warned:
        patches.setattr(forking, "fork_with", noting_fork)
        trainer_with(callback, accelerator="cuda", devices=1).fit(Busy())
    assert set(seen) == {(name, at_the_fork[0]) for name in ("data", "hook", "step")}
    assert callback.estimate.method == "traced"
    assert not [text for text in warned if "partial" in text]
    assert len(kept) == 3


class Graphed(Net):
    def capture(self):
        self.static_input = torch.zeros(8, 32, device="cuda")
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.static_output = self.static_input * 2

    def loss(self, batch):
        self.static_input.copy_(batch)
        launches = activity()[0]
        self.graph.replay()
        self.replays.append((is_rehearsing(), activity()[0] - launches))
        return super().loss(self.static_output)


@pytest.mark.filterwarnings("ignore:The memory prediction was off")
@pytest.mark.parametrize("moment", ["before the fit", "on_train_start"])
def test_a_cuda_graph_is_replayed_only_by_the_real_run(moment):
    module = Graphed()
    module.replays = Witness()
    if moment == "on_train_start":
        module.on_train_start = module.capture
    else:
        module.capture()
    assert fit(module).method == "traced"
    assert {launches for is_rehearsed, launches in module.replays if is_rehearsed} == {0}
    assert [launches for is_rehearsed, launches in module.replays if not is_rehearsed] == [1, 1]
    module.capture()
    launches = activity()[0]
    module.graph.replay()
    assert activity()[0] == launches + 1


def test_a_graph_is_not_replayed_outside_a_rehearsal_either():
    module = Graphed()
    module.capture()

    def replay():
        module.graph.replay()
        return activity()

    before = activity()
    assert run_sealed(replay) == before
