"""A script for the tests in test_ranks.py. Each rank writes what it saw to a file of its own."""

import gc
import json
import os
import sys
from pathlib import Path

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from lightning_memsize import MemoryBudgetError, MemSizeCallback, is_rehearsing
from tests.memory.parallel.gloo import Settle, use_one_worker, without_broadcast
from tests.plan.trainer.runs import (
    ROOM,
    Net,
    Stream,
    batch_of,
    budget_for,
    dataset,
    memsize_warnings,
    trainer_with,
    uncuttable,
    weights,
)
from tests.truth import fit_peak, loader_of


def rank():
    return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")))


class OwnSignature(DataLoader):
    """Lightning builds it again from these arguments when it puts in its distributed sampler."""

    def __init__(self, data, rows, **options):
        super().__init__(data, **{**options, "batch_size": rows})


class Module(Net):
    def __init__(self, failing_rank=None):
        super().__init__()
        self.failing_rank = failing_rank

    def train_dataloader(self):
        return OwnSignature(dataset(150), 32)

    def loss(self, batch):
        if is_rehearsing() and rank() == self.failing_rank:
            raise NotImplementedError("not on this rank")
        return super().loss(batch)

    def on_train_end(self):
        Path(f"sizes-{self.global_rank}.json").write_text(json.dumps(self.sizes))


class Uncuttable(Module):
    def train_dataloader(self):
        return OwnSignature(dataset(150), 32, collate_fn=uncuttable)


class PreparesOnRankZero(Module):
    def on_fit_start(self):
        self.folder = "prepared"

    def train_dataloader(self):
        if self.trainer.is_global_zero:
            assert self.folder
        self.trainer.strategy.barrier()
        return super().train_dataloader()


class Streaming(Module):
    """Its validation step communicates, and the ranks' last batches differ in size."""

    def train_dataloader(self):
        return DataLoader(Stream(75 - 10 * self.global_rank), 32)

    def val_dataloader(self):
        return DataLoader(Stream(64), 64)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := super().training_step(batch, batch_idx), sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.all_gather(self.evaluate(batch))


def scenario(action=None, fitting=(), failing_rank=None, kind=Module, **options):
    callbacks = []
    if action:
        budget = budget_for(fitting[rank()], strategy="ddp", devices=2) if fitting[rank()] else 2048
        callbacks = [MemSizeCallback(action=action, budget=budget, verbose=False)]
    module, trainer, error = kind(failing_rank), trainer_with(*callbacks, **options), None
    with memsize_warnings() as warned:
        try:
            trainer.fit(module)
        except MemoryBudgetError as stop:
            error = str(stop)
    return {
        "sizes": module.sizes,
        "accumulation": trainer.accumulate_grad_batches,
        "weights": weights(module).tolist(),
        "warned": warned,
        "error": error,
        "planned": [[each.estimate.batch_size, each.estimate.method, list(each.measured)] for each in callbacks],
    }


class Wide(Net):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 512), torch.nn.Linear(512, 512), torch.nn.Linear(512, 1))

    def configure_optimizers(self):
        """Its peak is in the update. In backward, this model's one large gradient exists with or without views."""
        return torch.optim.Adam(self.parameters(), foreach=True)


def bucket_view_saving():
    """As advised, and as the allocator saw it."""
    callback, batch = MemSizeCallback(advice=True, verbose=False), batch_of(1)
    trainer_with(callback, strategy="ddp", devices=2, max_steps=0).fit(Wide(), loader_of(batch, 2))
    savings = {fix.title: callback.estimate.peak_bytes - fix.peak_bytes for fix in callback.estimate.advice}
    with without_broadcast():
        peaks = [
            fit_peak(Wide, batch, strategy=DDPStrategy(gradient_as_bucket_view=view), devices=2, callbacks=[Settle()])
            for view in (False, True)
        ]
    return savings.get("Bucket views"), peaks[0] - peaks[1]


SCENARIOS = {
    "plain": {},
    "budgets differ": {"action": "scale", "fitting": (19, ROOM)},
    "one rank fails": {"action": "scale", "fitting": (ROOM, 64), "failing_rank": 1},
    "resized": {"action": "scale", "fitting": (16, 8), "kind": Uncuttable},
    "resized though one rank fails": {"action": "scale", "fitting": (8, 64), "failing_rank": 1, "kind": Uncuttable},
    "maximize": {"action": "maximize", "fitting": (500, 40)},
    "maximize to the share": {"action": "maximize", "fitting": (500, 500)},
    "warn": {"action": "warn", "fitting": (64, 8)},
    "raise": {"action": "raise", "fitting": (64, 8)},
    "plain stream": {"kind": Streaming},
    "stream": {"action": "scale", "fitting": (64, 11), "kind": Streaming},
    "stream that one rank cannot plan": {"action": "scale", "fitting": (11, 64), "failing_rank": 1, "kind": Streaming},
    "data that fails before a barrier": {"action": "warn", "fitting": (64, 64), "kind": PreparesOnRankZero},
    "hopeless": {"action": "scale", "fitting": (8, 0)},
}

if __name__ == "__main__":
    gc.freeze()  # Spares each collection of garbage the imports.
    launch = sys.argv[1]
    if launch == "ddp":
        use_one_worker()
    if launch == "ddp_spawn":
        results = {"spawn": scenario("scale", (ROOM,), failing_rank=1, strategy=launch, devices=2)}
    else:
        shape = {"devices": 2} if launch == "ddp" else {"devices": 1, "num_nodes": 2}
        names = list(SCENARIOS)[: None if launch == "ddp" else 3]
        results = {name: scenario(**SCENARIOS[name], strategy="ddp", **shape) for name in names}
    if launch == "ddp":
        results["bucket views"] = bucket_view_saving()
    Path(f"rank-{rank()}.json").write_text(json.dumps(results))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
