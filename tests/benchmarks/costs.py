"""What the package costs in runs of several shapes, each beside its baseline: python -m tests.benchmarks.costs"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import lightning.pytorch as pl
import torch
import transformers
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from lightning_memsize import MemSizeCallback, estimate
from tests.benchmarks.monitoring import Clock
from tests.benchmarks.speed import Chosen, Sized, StopOnceChosen, alone, quiet
from tests.monitor.runs import Net, batches, trainer_with
from tests.null_gpu.server import Emulator
from tests.truth import QUIET

STEPS = 500
LORA_8B = ("-m", "tests.benchmarks.lora_8b")
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}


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


def command(*arguments):
    """Return the command's processor time, and the wall time until its first line and until its end."""
    start, start_cpu = time.perf_counter(), cpu_seconds()
    with subprocess.Popen([sys.executable, "-m", "lightning_memsize", *arguments], **PIPES) as process:
        assert "needs" in process.stdout.readline()
        first_line = time.perf_counter() - start
        process.stdout.read()
    return cpu_seconds() - start_cpu, first_line, time.perf_counter() - start


def table():
    three, one = (command("--table", "--gpu", cards, *LORA_8B) for cards in ("L4,A100-40GB,H100", "A100-40GB"))
    yield "the table for three cards, beside the second, CPU time", three[0], one[0]
    yield "its first verdict, beside its end", *three[1:]


def verdict():
    for name, script in (("GPT-2", ["examples/gpt2.py"]), ("8B with LoRA", ["--batch-size", "4", *LORA_8B])):
        _, first_line, end = command("--gpu", "RTX 4060", "--advice", *script)
        yield f"the verdict with --advice for {name}, beside the end", first_line, end


def planning_seconds(name, batch_size, **options):
    module = Sized(name)
    module.batch_size = batch_size
    callback = MemSizeCallback(device="RTX 4060", verbose=False, **options)
    start = cpu_seconds()
    with suppress(Chosen):
        pl.Trainer(callbacks=[callback, StopOnceChosen()], **QUIET).fit(module)
    return cpu_seconds() - start


def against_one_estimate(name, batch_size, options):
    """One estimate is the planning of the same batch with ample room. The first also pays for the imports."""
    _, *estimates = (planning_seconds(name, batch_size, budget="1TiB") for _ in range(4))
    return planning_seconds(name, batch_size, **options), statistics.median(estimates)


def searches():
    for name, batch_size in (("GPT-2 small", 64), ("ResNet-50", 128)):
        yield f"advice for {name}, CPU time", *alone(against_one_estimate, name, batch_size, {})
        for action in ("scale", "auto"):
            yield f'"{action}" for {name}', *alone(against_one_estimate, name, batch_size, {"action": action})
        yield f'"maximize" for {name}', *alone(against_one_estimate, name, 2, {"action": "maximize"})
    options = {"budget": "2GiB"}
    yield "advice for GPT-2 small that takes several changes", *alone(against_one_estimate, "GPT-2 small", 64, options)


if __name__ == "__main__":
    groups = {group.__name__: group for group in (sweep, hooks, growth, table, verdict, searches)}
    for group in sys.argv[1:] or groups:
        for name, seconds, baseline in groups[group]():
            print(f"| {name} | {seconds:.3g} s | {baseline:.3g} s | {seconds / baseline:.2f} |", flush=True)
