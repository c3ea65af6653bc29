"""How far the process grows in real CPU training, beside `required_bytes`: python -m tests.resident_memory [CASE ...]

Linux only. The trace is the CPU allocator's own record, so this checks the allowance and not the rehearsal.
"""

import collections
import multiprocessing
import re
import sys
from pathlib import Path

import torch
from torch import nn

from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.memory.analysis.footprint import measure
from lightning_memsize.records.trace import Alloc, Block, Free, Trace


def stack(count, make):
    return nn.Sequential(*(layer for _ in range(count) for layer in make()))


CASES = {
    "mlp": (lambda: stack(12, lambda: (nn.Linear(1024, 1024), nn.ReLU())), (256, 1024)),
    "wide-mlp": (lambda: stack(2, lambda: (nn.Linear(4096, 4096), nn.ReLU())), (16, 4096)),
    "narrow-mlp": (lambda: stack(16, lambda: (nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64))), (20000, 64)),
    "cnn": (
        lambda: stack(8, lambda: (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())),
        (32, 16, 64, 64),
    ),
    "transformer": (
        lambda: stack(4, lambda: [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)]),
        (16, 128, 256),
    ),
}


def status_bytes(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def train(case, steps):
    build, shape = CASES[case]
    model = build()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        loss = model(torch.randn(shape)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model, optimizer


def recorded_trace(case):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        survivors = train(case, 2)
    del survivors
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    trace, live = Trace(), collections.defaultdict(list)
    for size in (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())):
        if size > 0:
            live[size].append(Block(size, "temporaries"))
            trace.events.append(Alloc(live[size][-1]))
        elif live[-size]:
            trace.events.append(Free(live[-size].pop()))
    return trace


def report(case):
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS") - status_bytes("RssFile")
    train(case, 8)
    # Library code that is paged in is not charged: the kernel can drop it.
    grown = status_bytes("VmHWM") - status_bytes("RssFile") - before
    footprint = measure(recorded_trace(case), resolve_target("cpu"))
    print(case, footprint.peak_bytes >> 20, grown >> 20, footprint.required_bytes >> 20, flush=True)


if __name__ == "__main__":
    # The first optimizer imports much of torch.
    torch.optim.AdamW([nn.Parameter(torch.ones(1))])
    print("case peak_mib grown_mib required_mib", flush=True)
    for name in sys.argv[1:] or CASES:
        # Each case needs a heap that no other has used.
        child = multiprocessing.get_context("fork").Process(target=report, args=(name,))
        child.start()
        child.join()
