"""How fast the package is, each row beside its peer in the same run: python -m tests.benchmarks.speed

Takes about 20 minutes on two cores, most of it the peers'. Name rows to run only those. Linux only.
"""

import argparse
import logging
import multiprocessing
import resource
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from unittest import mock

import lightning.pytorch as pl
import psutil
import torch
import transformers
from lightning.pytorch.tuner import Tuner, batch_size_scaling
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback, estimate
from lightning_memsize.rehearsal import attempt
from tests.benchmarks import monitoring
from tests.truth import QUIET
from tests.witness import Witness

GIB = 2**30
CAP_BYTES = 6 * GIB


def alone(function, *args):
    """In a process of its own, so that no row inherits another's caches or memory."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"), initializer=quiet) as pool:
        return pool.submit(function, *args).result()


def quiet():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def llama(layers=32):
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": layers}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8)
    )


def language_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def timer(layers=32, batch_size=1, accumulate=1):
    """A function that estimates such a Llama, and returns the seconds that it took."""
    with torch.device("meta"):
        model = llama(layers)
    tokens = torch.randint(128256, (batch_size, 2048))
    options = {"optimizer": torch.optim.AdamW, "loss_fn": language_loss, "accumulate_grad_batches": accumulate}

    def seconds():
        start = time.perf_counter()
        assert estimate(model, tokens, device="H100", **options).method == "traced"
        return time.perf_counter() - start

    return seconds


def first_estimate():
    """Seconds for the first call in a process, and the MiB that an estimate adds to it and its children."""
    seconds = timer()
    before = shared_out_bytes()
    first = seconds()
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(seconds)
        while not second.done():
            with suppress(psutil.Error):
                peak = max(peak, shared_out_bytes())
    return first, (peak - before) / 2**20


def shared_out_bytes():
    """Return the memory of this process and its children, in which a page that they share counts once."""
    process = psutil.Process()
    return sum(member.memory_full_info().pss for member in (process, *process.children(recursive=True)))


def against_the_plain_one(*args):
    """Median seconds of each. They take turns, so that a drift in the machine's speed falls on both."""
    varied, plain = timer(*args), timer()
    return [statistics.median(column) for column in zip(*((varied(), plain()) for _ in range(5)), strict=True)]


def mem_tracker():
    with FakeTensorMode():
        model, tokens = llama(), torch.randint(128256, (1, 2048))
        optimizer, tracker = torch.optim.AdamW(model.parameters()), MemTracker()
        start = time.perf_counter()
        tracker.track_external(model, optimizer, tokens)
        with tracker:
            for _ in range(2):
                loss = language_loss(model, tokens)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                tracker.reset_mod_stats()
        return time.perf_counter() - start


def estimating():
    first, mib = alone(first_estimate)
    peer = alone(mem_tracker)
    yield (
        "8B Llama, first call",
        f"{first:.2f} s, {mib:.0f} MiB",
        f"MemTracker {peer:.1f} s",
        f"{peer / first:.0f} x faster",
    )
    for name, args in (
        ("ten times the layers", (320,)),
        ("ten times the batch", (32, 10)),
        ("accumulating 64", (32, 1, 64)),
    ):
        seconds, base = alone(against_the_plain_one, *args)
        yield name, f"{seconds:.2f} s", f"ours {base:.2f} s", f"{seconds / base:.2f} x as long"


class Sized(pl.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.batch_size = 2
        if name == "ResNet-50":
            self.model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
            self.sample = {"pixel_values": torch.randn(3, 224, 224), "labels": torch.tensor(1)}
        else:
            self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
            self.sample = dict.fromkeys(("input_ids", "labels"), torch.randint(50257, (128,)))

    def train_dataloader(self):
        return DataLoader([self.sample] * 10_000, self.batch_size)

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Chosen(Exception):
    pass


class StopOnceChosen(pl.Callback):
    def on_fit_start(self, trainer, pl_module):
        raise Chosen


def our_search(name):
    module, callback = Sized(name), MemSizeCallback(action="maximize", budget=CAP_BYTES, verbose=False)
    trainer = pl.Trainer(callbacks=[callback, StopOnceChosen()], **QUIET)
    sizes = Witness()
    rehearse = attempt.attempt

    def counted(job, manner):
        sizes.append(job.batch_size)
        return rehearse(job, manner)

    with mock.patch.object(attempt, "attempt", counted):
        start = time.perf_counter()
        try:
            trainer.fit(module)
        except Chosen:
            seconds = time.perf_counter() - start
    size = callback.estimate.batch_size
    assert callback.estimate.fits and size in sizes
    return seconds, size, len(sizes)


def tuner_search(name):
    with open("/proc/self/status") as status:
        in_use = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmData"))
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + CAP_BYTES, resource.RLIM_INFINITY))
    module = Sized(name)
    known = batch_size_scaling.is_oom_error
    # oneDNN reports a failed allocation in words that Lightning does not know.
    batch_size_scaling.is_oom_error = lambda error: known(error) or "could not create a primitive" in str(error)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        size = Tuner(pl.Trainer(default_root_dir=folder, **QUIET)).scale_batch_size(module, mode="binsearch")
        return time.perf_counter() - start, size


def tuner_in_a_process(name, tries=3):
    """Running out of memory in native code sometimes kills the Tuner's process."""
    for _ in range(tries - 1):
        with suppress(BrokenProcessPool):
            return alone(tuner_search, name)
    return alone(tuner_search, name)


def searching():
    for name in ("ResNet-50", "GPT-2 small"):
        seconds, size, traces = alone(our_search, name)
        peer, peer_size = tuner_in_a_process(name)
        ours = f"{seconds:.1f} s, {traces} traces, size {size}"
        yield f"batch size for {name}", ours, f"Tuner {peer:.0f} s, size {peer_size}", f"{peer / seconds:.0f} x faster"


def measuring():
    cost = alone(monitoring.step_overhead)
    ours = f"{cost.in_hooks_us:.0f} µs in hooks, {cost.in_hooks_us / cost.step_ms / 10:.2f}% of a step"
    yield "monitoring", ours, f"{cost.step_ms:.0f} ms steps", f"{cost.slower_pct:+.1f}% ± {cost.error_pct:.1f}"
    held = alone(monitoring.own_memory)
    first, last = min(held), max(held)
    baseline = f"{held[first] / 1024:.1f} KiB at step {first:,}"
    yield "own memory", f"{held[last] / 1024:.1f} KiB at step {last:,}", baseline, f"{held[last] - held[first]:+,} B"


if __name__ == "__main__":
    groups = {group.__name__: group for group in (estimating, searching, measuring)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=" ".join(groups))
    print(f"torch {torch.__version__}, Lightning {pl.__version__}, {torch.get_num_threads()} threads\n")
    print("| work | ours | peer or baseline | result |\n|---|---|---|---|")
    for group in parser.parse_args().rows or groups:
        for row in groups[group]():
            print("| " + " | ".join(row) + " |", flush=True)
