"""`action="auto"` on an emulated GPU with less memory than a run needs. It prints auto_results.md.

    python -m tests.benchmarks.auto [NAME ...]

What it recomputes is counted with torch's own formulas for FLOPs, and held against every subset of the model's blocks.
"""

import itertools
import logging
import sys
import warnings
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import lightning.pytorch as pl
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import flop_registry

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


class Subset(NamedTuple):
    extra_flops: float
    indices: tuple
    peak_bytes: int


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
    fixed_bytes = estimate.overhead.get("context", 0)
    limit_bytes = estimate.peak_bytes * (estimate.budget_bytes - fixed_bytes) / (estimate.required_bytes - fixed_bytes)
    return tuple(Run(outcome, callback.state_dict().get("savings", {}), estimate.peak_bytes, limit_bytes))


class FlopCounter(TorchDispatchMode):
    """torch's own counter has hooks on every module's output, and so would materialize a chunked head's logits."""

    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket in flop_registry:
            self.flops += flop_registry[func.overloadpacket](*args, **kwargs or {}, out_val=result)
        return result


class Steps:
    """A workload in a plain loop, with the blocks that one would checkpoint by hand."""

    def __init__(self, name):
        self.module = build(name).cuda()
        self.batch = [tensor.cuda() for tensor in WORKLOADS[name].batch()]
        self.optimizers = self.module.configure_optimizers()
        self.workload = WORKLOADS[name]
        self.head = self.workload.head and self.module.get_submodule(self.workload.head)

    @cached_property
    def blocks(self):
        """Asking for these may regroup the layers, and so rename them."""
        return [*self.workload.blocks(self.module), *([self.head] if self.head else [])]

    def flops(self):
        with FlopCounter() as counter:
            self.module.plain_step(self.batch, self.optimizers)
        return counter.flops

    def peak_bytes(self):
        self.module.plain_step(self.batch, self.optimizers)  # This gives the optimizers their state.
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


def subsets_of(name):
    """Return subsets of the blocks, the cheapest first. Where they are too many, return only that of all blocks."""
    steps = Steps(name)
    plain_flops = steps.flops()

    def measured(indices, measure):
        with checkpointed([steps.blocks[index] for index in indices], steps.head):
            return measure()

    every = tuple(range(len(steps.blocks)))
    if len(every) > MOST_BLOCKS_FOR_BRUTE_FORCE:
        return [(measured(every, steps.flops) / plain_flops - 1, every, measured(every, steps.peak_bytes))]
    costs = [measured([index], steps.flops) / plain_flops - 1 for index in every]
    subsets = [subset for count in range(len(every) + 1) for subset in itertools.combinations(every, count)]
    return sorted((sum(costs[index] for index in each), each, measured(each, steps.peak_bytes)) for each in subsets)


def finishes(name, indices):
    """Return whether a plain loop gets through four steps on this card, with these blocks checkpointed."""
    try:
        steps = Steps(name)
        with checkpointed([steps.blocks[index] for index in indices], steps.head):
            for _ in range(4):
                steps.module.plain_step(steps.batch, steps.optimizers)
    except torch.OutOfMemoryError:
        return False
    return True


def lines_of(name, emulator, shares=SHARES):
    from tests.benchmarks import auto  # The emulator's process cannot import functions of __main__.

    needed = emulator.call(auto.needed_mib, name, card="H100")
    subsets = [Subset(*each) for each in emulator.call(auto.subsets_of, name, card="H100")]
    for share in shares:
        mib = int(share * needed)
        run = Run(*emulator.call(auto.run_with_auto, name, card="H100", mib=mib))
        keeps_results = run.outcome.startswith("same")

        def fits(subset, run=run, mib=mib, keeps_results=keeps_results):
            if keeps_results:
                return subset.peak_bytes <= run.limit_bytes
            # The plan's allowances are then those of micro-batches, so the subset is tried on the card itself.
            may_fit = subset.peak_bytes <= mib * MIB
            return may_fit and emulator.call(auto.finishes, name, subset.indices, card="H100", mib=mib)

        ours = f"{emulator.call(auto.extra_flops_of, name, run.savings, card='H100'):.1%}" if keeps_results else ""
        best = "too many"
        if len(subsets) > 1:
            best = next((f"{subset.extra_flops:.1%}" for subset in subsets if fits(subset)), "none fits")
        whole = max(subsets, key=lambda subset: len(subset.indices))
        every = f"{whole.extra_flops:.1%}" + ("" if fits(whole) else ", does not fit")
        line = [name, f"{share:.0%} of {needed / 1024:.1f} GiB", run.outcome, ours, best, every]
        print(line, file=sys.stderr, flush=True)
        yield line


def main():
    with Emulator("lightning_memsize.callback", "tests.benchmarks.auto", "torchvision") as emulator:
        lines = [line for name in sys.argv[1:] or WORKLOADS for line in lines_of(name, emulator)]
    print(table(["model", "card", "outcome", '"auto"', "best subset", "every block"], lines))


if __name__ == "__main__":
    main()
