"""What the package costs in runs of several shapes, each beside its baseline: python -m tests.benchmarks.costs"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import transformers
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from lightning_memsize import MemSizeCallback, estimate
from tests.benchmarks.monitoring import Clock
from tests.benchmarks.speed import alone, quiet
from tests.monitor.runs import Net, batches, trainer_with
from tests.null_gpu.server import Emulator

STEPS = 500


def cpu_seconds():
    """Return the processor time of this process and of its children, which do the planning."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def fit_seconds(*callbacks, width):
    with tempfile.TemporaryDirectory() as folder:
        start = cpu_seconds()
        trainer_with(*callbacks, logger=TensorBoardLogger(folder), log_every_n_steps=50).fit(Net(width), batches(STEPS))
        return cpu_seconds() - start


def first_fit(is_watched, width=32):
    return fit_seconds(*[MemSizeCallback(verbose=False)] * is_watched, width=width)


def later_fits(widths):
    pairs = [(first_fit(True, width), first_fit(False, width)) for width in widths][1:]
    return [statistics.median(column) for column in zip(*pairs, strict=True)]


def sweep():
    yield "a fit of 500 small steps, CPU time", *alone(later_fits, [32] * 16)
    yield "the same, each with another width", *alone(later_fits, range(24, 40))
    pairs = [(alone(first_fit, True), alone(first_fit, False)) for _ in range(3)]
    yield "the first such fit of a process", *(statistics.median(column) for column in zip(*pairs, strict=True))


def seconds_in_hooks():
    quiet()
    callback = MemSizeCallback(verbose=False)
    clock = Clock(callback)
    trainer_with(clock, callback, accelerator="gpu", log_every_n_steps=50).fit(Net(), batches(STEPS + 10))
    return clock.in_hooks / STEPS, clock.seconds / STEPS


def hooks():
    from tests.benchmarks import costs  # Under its own name, by which the emulator finds the function.

    with Emulator() as emulator:
        yield "all hooks of a step on the emulated GPU, beside the step", *emulator.call(costs.seconds_in_hooks)


def seconds_for(module, batch, **options):
    start = time.perf_counter()
    assert estimate(module, batch, device="H100", **options).method == "traced"
    return time.perf_counter() - start


def generating(tokens):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128256, **sizes))
    prompt = torch.ones(4, 64, dtype=torch.long)
    return seconds_for(
        model, prompt, stage="predict", loss_fn=lambda model, x: model.generate(x, max_new_tokens=tokens)
    )


def layers(count):
    with torch.device("meta"):
        return seconds_for(nn.Sequential(*(nn.Linear(64, 64) for _ in range(count))), (8, 64))


def time_steps(count):
    def loss_of(cell, x):
        state = None
        for step in x.unbind(1):
            state = cell(step, state)
        return state.sum()

    return seconds_for(nn.RNNCell(64, 64), torch.ones(8, count, 64), loss_fn=loss_of)


def tensors(count):
    weights = nn.ParameterList(torch.ones(64) for _ in range(count))
    return seconds_for(weights, torch.ones(64), loss_fn=lambda weights, x: (torch.stack(list(weights)) * x).sum())


def tenfold(function, count):
    function(count)
    return function(10 * count), function(count)


def growth():
    yield "generate(), 1B model, 260 tokens against 26", *alone(tenfold, generating, 26)
    yield "5,000 layers against 500", *alone(tenfold, layers, 500)
    yield "10,000 time steps against 1,000", *alone(tenfold, time_steps, 1000)
    yield "5,000 parameter tensors against 500", *alone(tenfold, tensors, 500)


def table_seconds(cards):
    command = [sys.executable, "-m", "lightning_memsize", "--table", "--gpu", cards, "-m", "tests.benchmarks.lora_8b"]
    start = time.perf_counter()
    assert "Largest batch" in subprocess.run(command, capture_output=True, text=True).stdout
    return time.perf_counter() - start


def table():
    yield "the table for three cards, beside the second", table_seconds("L4,A100-40GB,H100"), table_seconds("A100-40GB")


if __name__ == "__main__":
    groups = {group.__name__: group for group in (sweep, hooks, growth, table)}
    for group in sys.argv[1:] or groups:
        for name, seconds, baseline in groups[group]():
            print(f"| {name} | {seconds:.3g} s | {baseline:.3g} s | {seconds / baseline:.2f} |", flush=True)
