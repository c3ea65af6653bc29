"""Seeded runs in which something happens that no plan can see, and the fewest forward passes that get through them.

Apart from asking whether it is being rehearsed, this file shares no code with the package.
"""

import contextlib
import functools
import logging
import math
import random
import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memsize import is_rehearsing
from tests import null_gpu
from tests.benchmarks import random_runs
from tests.benchmarks.random_runs import OPTIMIZERS, Network, Run
from tests.null_gpu.one_rank import OneRank
from tests.truth import QUIET

KINDS = ("long tail", "hidden scratch", "another process", "a later stage")
BATCHES = 80
HALVES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


@dataclass(frozen=True)
class Surprise:
    run: Run
    kind: str
    start: int
    end: int
    """The training batches between which it lasts. A long tail has no such bounds."""
    strength: float
    """From 0 to 1."""
    in_backward: bool
    is_hidden: bool = True
    """Whether the code keeps it from a rehearsal. Otherwise it goes by the batch's index, as a user's code would."""


class Batch(NamedTuple):
    """One batch of a real run, with what the surprise was doing at that time."""

    shape: tuple[int, ...]
    trains: bool
    is_on: bool
    taken_bytes: int
    updates: bool


def draw(seed):
    rng, run = random.Random(f"surprise {seed}"), random_runs.draw(seed)
    kind, start = KINDS[seed % len(KINDS)], rng.choice([0, rng.randint(1, BATCHES // 2)])
    ranks = rng.choice([1, 1, 2, 4])
    run = replace(
        run,
        strategy="single" if ranks == 1 else "ddp",
        ranks=ranks,
        action=rng.choice(["scale", "scale", "maximize"]),
        samples=run.batch_size * BATCHES * ranks,
        varies=run.varies or kind == "long tail",
    )
    leaves = kind == "another process" and rng.random() < 0.5
    end = start + rng.randint(5, BATCHES // 3) if leaves else BATCHES
    return Surprise(run, kind, start, end, rng.random(), in_backward=rng.random() < 0.5)


def loader(surprise, samples, batch_size, shuffle):
    run = surprise.run
    if surprise.kind != "long tail":
        return random_runs.loader(run, samples, batch_size, shuffle)
    rng, longest = random.Random(run.seed + samples), torch.zeros(4 * run.length, dtype=torch.long)
    # An image grows in two directions.
    spread = (0.4 + 0.3 * surprise.strength) / (2 if run.model == "convolutional" else 1)
    data = [longest[: max(int(run.length * rng.lognormvariate(-1.4, spread)), 8)] for _ in range(samples)]
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
    return DataLoader(data, batch_size, shuffle, collate_fn=pad)


class Surprising(Network):
    """Once it `is_on`, a kernel takes scratch memory, or the frozen lower layers begin to train."""

    def __init__(self, surprise):
        with torch.device("meta"):
            super().__init__(surprise.run)
        self.to_empty(device="cpu")
        self.surprise, self.is_on = surprise, False
        self.blocks[-1].register_forward_hook(self.after_last_block)
        self.switch(False)

    def switch(self, is_on):
        self.is_on = is_on
        # DDP reduces only the weights that it found trainable, so the layers are frozen by their context.
        self.is_frozen = self.surprise.kind == "a later stage" and not is_on

    def forward(self, tokens):
        with contextlib.ExitStack() as stack:
            if self.is_frozen:
                stack.enter_context(self.blocks[-1].register_forward_pre_hook(lambda _, args: args[0].detach()))
            return super().forward(tokens)

    def after_last_block(self, module, args, states):
        if not (self.is_on and self.surprise.kind == "hidden scratch"):
            return
        size_bytes, device = int(states.nbytes * (10 + 90 * self.surprise.strength)), states.device

        def take(*_):
            torch.empty(size_bytes, dtype=torch.uint8, device=device)

        if self.surprise.in_backward and states.requires_grad:
            states.register_hook(take)
        else:
            take()


class Module(pl.LightningModule):
    def __init__(self, surprise):
        super().__init__()
        self.surprise, self.network, self.taken_bytes = surprise, Surprising(surprise), 0
        # A list that is an attribute would be put back after a pass that fails.
        batches, passes = [], []
        self.batches, self.passes = lambda: batches, lambda: passes

    def on_train_batch_start(self, tokens, index):
        if not (self.surprise.is_hidden and is_rehearsing()):
            self.switch(self.surprise.start <= index < self.surprise.end)
        if not is_rehearsing():
            updates = (index + 1) % self.surprise.run.accumulate == 0
            self.batches().append(Batch(tuple(tokens.shape), True, self.network.is_on, self.taken_bytes, updates))

    def on_validation_batch_start(self, tokens, index):
        self.batches().append(Batch(tuple(tokens.shape), False, self.network.is_on, self.taken_bytes, False))

    def switch(self, is_on):
        if self.surprise.kind == "another process" and is_on != self.network.is_on:
            # It can only take what is free, as the cache is after a script has emptied it.
            torch.cuda.empty_cache()
            wanted_bytes = int(torch.cuda.mem_get_info()[0] * (0.2 + 0.4 * self.surprise.strength)) * is_on
            null_gpu.occupy(wanted_bytes - self.taken_bytes)
            self.taken_bytes = wanted_bytes
        self.network.switch(is_on)

    def training_step(self, tokens):
        self.passes().append(len(tokens))
        return self.network(tokens)

    def validation_step(self, tokens):
        self.log("loss", self.training_step(tokens), batch_size=len(tokens))

    def configure_optimizers(self):
        return OPTIMIZERS[self.surprise.run.optimizer](self.parameters())


def fit(surprise, *callbacks):
    """Train for one epoch. Returns the error that ended it or None, its batches, and the number of forward passes."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.manual_seed((run := surprise.run).seed)
    finds_unused = surprise.kind == "a later stage"
    trainer = pl.Trainer(
        **{**QUIET, "accelerator": "cuda", "num_sanity_val_steps": run.sanity_batches},
        devices=run.ranks,
        strategy="auto" if run.ranks == 1 else pl.strategies.DDPStrategy(find_unused_parameters=finds_unused),
        plugins=[OneRank(run.ranks)] if run.ranks > 1 else None,
        precision=run.precision,
        accumulate_grad_batches=run.accumulate,
        max_epochs=1,
        limit_val_batches=None if run.validation_size else 0,
        callbacks=list(callbacks),
    )
    module, failure = Module(surprise), None
    validation = loader(surprise, 8 * run.ranks * (run.validation_size or 1), run.validation_size or 1, False)
    try:
        trainer.fit(module, loader(surprise, run.samples, run.batch_size, True), validation)
    except RuntimeError as error:
        failure = " ".join([f"{type(error).__name__}: {str(error)[:200]}", *getattr(error, "__notes__", ())])
    return failure, module.batches(), len(module.passes())


class Oracle:
    """A plain loop that knows the future: it tries each batch in ever more micro-batches, from an empty cache."""

    def __init__(self, surprise):
        run = self.run = surprise.run
        self.network = Surprising(surprise).to("cuda", torch.bfloat16 if run.precision == "bf16-true" else None)
        if run.ranks > 1:
            OneRank(run.ranks)
            self.buckets = nn.parallel.DistributedDataParallel(self.network)
        self.optimizer = OPTIMIZERS[run.optimizer](self.network.parameters())
        self.taken_bytes, self.count, self.is_accumulating = 0, 1, False
        self.trained = functools.cache(self.find_trained)

    def find_trained(self, is_on):
        self.optimizer.zero_grad()
        self.step(torch.zeros(1, 8, dtype=torch.long, device="cuda"), trains=True)
        return [weight for weight in self.network.parameters() if weight.grad is not None]

    def start_afresh(self, with_gradients):
        """The gradients get memory of their own, so that they pin none of the activations' segments."""
        trained = self.trained(self.network.is_on) if with_gradients else ()
        self.optimizer.zero_grad()
        torch.cuda.empty_cache()
        for weight in trained:
            weight.grad = torch.empty_like(weight)

    def step(self, tokens, trains):
        half = HALVES.get(self.run.precision)
        with torch.autocast("cuda", half, enabled=bool(half)), torch.set_grad_enabled(trains):
            loss = self.network.train(trains)(tokens)
        if trains:
            loss.backward()

    def runs(self, batch, count):
        """Only the largest micro-batch is tried."""
        try:
            self.start_afresh(batch.trains and (count > 1 or self.is_accumulating))
            self.step(torch.zeros(batch.shape, dtype=torch.long, device="cuda").tensor_split(count)[0], batch.trains)
        except torch.OutOfMemoryError:
            return False
        return True

    def fewest(self, batch):
        """Return infinity if not even one sample fits."""
        self.start_afresh(with_gradients=False)
        null_gpu.occupy(batch.taken_bytes - self.taken_bytes)
        self.taken_bytes = batch.taken_bytes
        self.network.switch(batch.is_on)
        counts = sorted({math.ceil(batch.shape[0] / size) for size in range(1, batch.shape[0] + 1)})
        at = min(range(len(counts)), key=lambda index: abs(counts[index] - self.count))
        runs = functools.cache(lambda index: self.runs(batch, counts[index]))
        while at and runs(at - 1):
            at -= 1
        while at < len(counts) and not runs(at):
            at += 1
        if at == len(counts):
            return math.inf
        self.count, self.is_accumulating = counts[at], batch.trains and not batch.updates
        return self.count if not batch.updates or self.updates() else math.inf

    def updates(self):
        try:
            self.start_afresh(with_gradients=True)
            self.optimizer.step()
        except torch.OutOfMemoryError:
            return False
        return True


def fewest_passes(surprise, batches):
    return sum(map(Oracle(surprise).fewest, batches))
