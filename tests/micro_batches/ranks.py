"""A script for test_ranks.py: two real processes, of which one or both run out of memory."""

import gc
import json
import os
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, TensorDataset

from lightning_memsize import MemSizeCallback, is_rehearsing
from lightning_memsize.micro_batches import ranks
from tests.micro_batches.faults import Classifier, Remembering, Rows, failing_at, out_of_memory, random_faults
from tests.plan.trainer.runs import Net, dataset, memsize_warnings, trainer_with

RANK = int(os.environ.get("LOCAL_RANK", "0"))


class Synced(Classifier):
    def training_step(self, batch):
        output = super().training_step(batch)
        self.log("synced", output["loss"], sync_dist=True)
        return output


class WithUnused(Synced):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(3, 3)


# Buckets of 1 KiB, so that some are on their way when a backward pass fails.
SMALL = {"bucket_cap_mb": 0.001}
ALONE = {
    "plain": (Synced, SMALL, 1),
    "accumulating": (Synced, SMALL, 2),
    "bucket views": (Synced, {**SMALL, "gradient_as_bucket_view": True}, 2),
    "unused": (WithUnused, {**SMALL, "find_unused_parameters": True}, 2),
    "reentrant": (lambda: Synced(checkpointing="reentrant"), SMALL, 1),
    "hook": (Synced, {**SMALL, "ddp_comm_hook": allreduce_hook}, 1),
    "static graph": (Synced, {**SMALL, "static_graph": True}, 1),
}


def difference(first, second):
    try:
        torch.testing.assert_close(first, second, rtol=1e-6, atol=1e-6)
    except AssertionError as error:
        return str(error)
    return None


def fails_alone(name):
    """Each rank fails at ops of its own, in forward or in backward."""
    make, options, accumulate = ALONE[name]

    def fit(failing, *callbacks):
        module, logger, strategy = make(), Remembering(), DDPStrategy(**options)
        settings = {"logger": logger, "log_every_n_steps": 1, "accumulate_grad_batches": accumulate}
        trainer = trainer_with(*callbacks, strategy=strategy, devices=2, max_epochs=2, **settings)
        with failing_at(failing) as faults, memsize_warnings() as warned:
            trainer.fit(module, DataLoader(Rows(140), 16), DataLoader(Rows(40), 12))
        return [module.record(), logger.rows], faults, warned

    plain, counted, _ = fit(())
    failing = random_faults(counted.counts, f"{name} {RANK}")
    if name == "static graph":
        failing[0] = set()
    result, faults, warned = fit(failing, MemSizeCallback(action="scale", verbose=False))
    return {"difference": difference(result, plain), "raised": faults.raised, "warned": warned}


class Lopsided(Net):
    """Rank 1 has batches of one sample, so it needs spare micro-batches. Its first backward pass fails."""

    def __init__(self, fails):
        super().__init__()
        self.failures = iter([fails and RANK == 1])

    def backward(self, loss):
        if not is_rehearsing() and next(self.failures, False):
            raise out_of_memory()
        loss.backward()


def a_spare_fails():
    def fit(*callbacks):
        trainer = trainer_with(*callbacks, strategy="ddp", devices=2, max_epochs=1, limit_train_batches=2)
        with memsize_warnings():
            trainer.fit(module := Lopsided(bool(callbacks)), DataLoader(dataset(64), 1 if RANK else 12))
        return list(module.parameters()), module.sizes

    plain, _ = fit()
    weights, sizes = fit(MemSizeCallback(action="scale", max_batch_size=4, verbose=False))
    return {"difference": difference(weights, plain), "sizes": sizes}


class Cramped(Net):
    """On some ranks, its forward pass fails on more than 10 samples, from the second batch on."""

    def __init__(self, cramped=()):
        super().__init__()
        self.is_cramped = RANK in cramped

    def loss(self, batch):
        hidden = self.net[0](batch[0])
        if self.is_cramped and self.global_step and len(hidden) > 10 and not is_rehearsing():
            raise out_of_memory()
        return (self.net[1:](hidden).mean((1, 2)) - batch[1]).square().mean()


class Gathering(Cramped):
    def loss(self, batch):
        self.all_gather(torch.ones(()))
        return super().loss(batch)


class Sharded(Cramped):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in (self.net[0], self.net[2], self):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


class HoldingBack(Sharded):
    """FSDP2 reduces only before an optimizer step, and the batch that fails has an unreduced one before it."""

    def on_train_batch_start(self, batch, batch_idx):
        ends_accumulation = batch_idx % 2 == 1
        self.set_requires_gradient_sync(ends_accumulation)
        self.is_cramped = ends_accumulation


class Prompted(pl.LightningModule):
    """Its step communicates, and its loss is a mean over the tokens that have labels."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(7, 7)

    def training_step(self, batch):
        tokens, labels = batch
        self.all_gather(torch.ones(()))
        return nn.functional.cross_entropy(self.embedding(tokens).flatten(0, 1), labels.flatten())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def a_micro_batch_has_no_tokens():
    """On rank 1, the middle third of the second batch has no labels."""
    tokens = torch.randint(7, (24, 5), generator=torch.Generator().manual_seed(RANK))
    labels = tokens.roll(1, 1)
    labels[:, 0] = -100
    if RANK == 1:
        labels[16:20] = -100

    def fit(*callbacks):
        trainer = trainer_with(*callbacks, strategy="ddp", devices=2, max_epochs=1, use_distributed_sampler=False)
        with memsize_warnings() as warned:
            trainer.fit(module := Prompted(), DataLoader(TensorDataset(tokens, labels), 12))
        return list(module.parameters()), warned

    plain, _ = fit()
    weights, warned = fit(MemSizeCallback(action="scale", max_batch_size=4, verbose=False))
    return {"difference": difference(weights, plain), "warned": warned}


def in_step(kind, cramped, *callbacks):
    strategy = ModelParallelStrategy(2, 1, process_group_backend="gloo") if issubclass(kind, Sharded) else "ddp"
    trainer = trainer_with(*callbacks, strategy=strategy, devices=2, accumulate_grad_batches=2, max_epochs=2)
    with memsize_warnings():
        trainer.fit(module := kind(cramped), DataLoader(dataset(250), 32))
    return module, [each.full_tensor() if issubclass(kind, Sharded) else each for each in module.parameters()]


def fail_together(kind):
    _, plain = in_step(kind, ())
    module, weights = in_step(kind, (0, 1), MemSizeCallback(action="scale", verbose=False))
    return {"difference": difference(weights, plain), "sizes": module.sizes}


def cannot_go_on(kind, cramped):
    ranks._WAIT_SECONDS = 1
    try:
        in_step(kind, cramped, MemSizeCallback(action="scale", verbose=False))
    except RuntimeError as error:
        return {"type": type(error).__name__, "notes": getattr(error, "__notes__", [])}
    return None


if __name__ == "__main__":
    gc.freeze()  # Each recovery collects garbage, and need not go through the imports.
    kind = {"gathering": Gathering, "fsdp2": Sharded, "holding back": HoldingBack}.get(sys.argv[1])
    if sys.argv[1] == "spare":
        results = a_spare_fails()
    elif sys.argv[1] == "no tokens":
        results = a_micro_batch_has_no_tokens()
    elif kind is HoldingBack:
        results = cannot_go_on(kind, (0, 1))
    elif kind is None:
        results = {name: fails_alone(name) for name in sys.argv[2:] or ALONE}
    else:
        results = {"together": fail_together(kind), "alone": cannot_go_on(kind, (1,))}
    Path(f"rank-{RANK}.json").write_text(json.dumps(results))
    if kind is None:
        torch.distributed.barrier()
    elif RANK == 1:
        # The other rank must get its error while this process lives on, as in a notebook.
        while not Path("rank-0.json").exists():
            time.sleep(0.05)
