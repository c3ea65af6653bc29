"""`action="auto"` on an emulated GPU with less memory than a run needs. It prints auto_results.md.

    python -m tests.benchmarks.auto [NAME ...]

What it recomputes is counted by torch's own FLOP counter, and held against every subset of the model's blocks.
"""

import itertools
import logging
import sys
import warnings
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import lightning.pytorch as pl
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lightning_memsize import MemoryBudgetError, MemSizeCallback, checkpoint_blocks, chunk_loss
from tests.benchmarks.accuracy import table
from tests.benchmarks.auto_models import WORKLOADS
from tests.null_gpu.server import Emulator
from tests.truth import QUIET

MIB = 2**20
SHARES = (0.8, 0.6, 0.4)
MOST_BLOCKS_FOR_BRUTE_FORCE = 9


class Run(NamedTuple):
    outcome: str
    savings: dict
    peak_bytes: int
    limit_bytes: float
    """The highest allocated peak that the card has room for, with the plan's allowances."""


def build(name):
    import tests.null_gpu.values  # noqa: F401

    logging.disable(logging.WARNING)
    with torch.device("meta"):
        module = WORKLOADS[name].make()
    return module.to_empty(device="cpu")


def fit(name, *callbacks):
    batches = torch.utils.data.DataLoader([WORKLOADS[name].batch()] * 4, batch_size=None)
    module = build(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pl.Trainer(**{**QUIET, "accelerator": "cuda"}, max_epochs=1, callbacks=list(callbacks)).fit(module, batches)
    return [str(warning.message) for warning in caught]


def needed_mib(name):
    """Return what the unchanged run takes of a large card."""
    fit(name)
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return (total_bytes - free_bytes - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()) / MIB


def run_with_auto(name):
    callback = MemSizeCallback(action="auto", verbose=False)
    try:
        warned = " ".join(fit(name, callback))
        outcome = "same results"
        if "differ from" in warned or "now goes by" in warned:
            outcome = 'as "scale"'
        elif "ran out of memory" in warned:
            outcome = "same results, after an OOM"
    except (MemoryBudgetError, torch.OutOfMemoryError) as error:
        outcome = type(error).__name__
    estimate = callback.estimate
    # After a fall-back these are the allowances of micro-batches, which have less fragmentation than checkpointing.
    fixed_bytes = estimate.overhead.get("context", 0)
    limit_bytes = estimate.peak_bytes * (estimate.budget_bytes - fixed_bytes) / (estimate.required_bytes - fixed_bytes)
    return tuple(Run(outcome, callback.state_dict().get("savings", {}), estimate.peak_bytes, limit_bytes))


class Steps:
    """A workload in a plain loop on a large card, whose optimizers have their state."""

    def __init__(self, name):
        self.module = build(name).cuda()
        self.batch = [tensor.cuda() for tensor in WORKLOADS[name].batch()]
        self.optimizers = self.module.configure_optimizers()
        self.module.plain_step(self.batch, self.optimizers)

    def flops(self):
        with FlopCounterMode(display=False) as counter:
            self.module.plain_step(self.batch, self.optimizers)
        return counter.get_total_flops()

    def peak_bytes(self):
        torch.cuda.reset_peak_memory_stats()
        self.module.plain_step(self.batch, self.optimizers)
        return torch.cuda.max_memory_allocated()


@contextmanager
def checkpointed(blocks, head):
    for block in blocks:
        if block is head:
            chunk_loss(head)
        else:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    yield
    for block in blocks:
        del block.forward


def extra_flops_of(name, savings):
    """Return what the savings of "auto" add to a step's FLOPs, as a share of them."""
    steps = Steps(name)
    plain_flops = steps.flops()
    if savings.get("checkpointed_blocks"):
        checkpoint_blocks(steps.module, *savings["checkpointed_blocks"])
    if savings.get("chunked_head"):
        chunk_loss(steps.module.get_submodule(savings["chunked_head"]))
    return steps.flops() / plain_flops - 1


def subsets_of(name, limits_bytes):
    """Return the extra FLOPs and the peak with every block, and for each limit the FLOPs of the cheapest subset."""
    steps, workload = Steps(name), WORKLOADS[name]
    head = workload.head and steps.module.get_submodule(workload.head)
    blocks = [*workload.blocks(steps.module), *([head] if head else [])]
    plain_flops = steps.flops()

    def measured(subset, measure):
        with checkpointed(subset, head):
            return measure()

    every = measured(blocks, steps.flops) / plain_flops - 1, measured(blocks, steps.peak_bytes)
    if len(blocks) > MOST_BLOCKS_FOR_BRUTE_FORCE:
        return every, None
    costs = {block: measured([block], steps.flops) / plain_flops - 1 for block in blocks}
    subsets = [subset for count in range(len(blocks) + 1) for subset in itertools.combinations(blocks, count)]
    best = {}
    for subset in sorted(subsets, key=lambda subset: sum(map(costs.get, subset))):
        peak_bytes = measured(subset, steps.peak_bytes)
        for limit_bytes in limits_bytes:
            if peak_bytes <= limit_bytes:
                best.setdefault(limit_bytes, sum(map(costs.get, subset)))
        if len(best) == len(set(limits_bytes)):
            break
    return every, [best.get(limit_bytes) for limit_bytes in limits_bytes]


def lines_of(name, emulator, shares=SHARES):
    from tests.benchmarks import auto  # The emulator's process cannot import functions of __main__.

    mib = emulator.call(auto.needed_mib, name, card="H100")
    runs = [Run(*emulator.call(auto.run_with_auto, name, card="H100", mib=int(share * mib))) for share in shares]
    limits_bytes = [run.limit_bytes for run in runs]
    (every_flops, every_bytes), best = emulator.call(auto.subsets_of, name, limits_bytes, card="H100")
    for index, (share, run) in enumerate(zip(shares, runs, strict=True)):
        ours = ""
        if run.outcome.startswith("same"):
            ours = f"{emulator.call(auto.extra_flops_of, name, run.savings, card='H100'):.1%}"
        subset = "too many"
        if best is not None:
            subset = "none fits" if best[index] is None else f"{best[index]:.1%}"
        every = f"{every_flops:.1%}" + ("" if every_bytes <= run.limit_bytes else ", does not fit")
        line = [name, f"{share:.0%} of {mib / 1024:.1f} GiB", run.outcome, ours, subset, every]
        print(line, file=sys.stderr, flush=True)
        yield line


def main():
    with Emulator("lightning_memsize.callback", "tests.benchmarks.auto", "torchvision") as emulator:
        lines = [line for name in sys.argv[1:] or WORKLOADS for line in lines_of(name, emulator)]
    print(table(["model", "card", "outcome", '"auto"', "best subset", "every block"], lines))


if __name__ == "__main__":
    main()
