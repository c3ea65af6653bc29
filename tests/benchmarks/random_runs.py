"""Seeded random training runs for a GPU, and running one for real. This file shares no code with the package."""

import logging
import random
import warnings
from dataclasses import dataclass
from functools import partial

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from tests.null_gpu.one_rank import OneRank
from tests.truth import QUIET

OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "fused": partial(torch.optim.AdamW, fused=True),
    "SGD": partial(torch.optim.SGD, momentum=0.9),
}


@dataclass(frozen=True)
class Run:
    model: str
    width: int
    depth: int
    length: int
    """Of the longest sequence, or the side of the largest image."""
    classes: int
    varies: bool
    optimizer: str
    precision: str
    strategy: str
    ranks: int
    accumulate: int
    action: str
    batch_size: int
    validation_size: int
    """Zero for no validation."""
    sanity_batches: int
    samples: int
    card: str
    mib: int
    seed: int

    @property
    def device(self):
        """The settings of the emulated GPU. With several ranks it lags, as a busy card does."""
        return {"card": self.card, "mib": self.mib, "count": self.ranks, "lag": self.ranks > 1}


def draw(seed):
    rng = random.Random(seed)
    model = rng.choice(["language", "language", "encoder", "convolutional", "mlp"])
    card = rng.choice(["T4", "L4", "A100", "H100"])
    strategy = rng.choice(["single"] * 5 + ["ddp", "ddp", "fsdp", "fsdp2"])
    halves = ["16-mixed"] if card == "T4" else ["16-mixed", "bf16-mixed", "bf16-true"]
    # Neither version of FSDP takes Lightning's plain gradient scaler here.
    precision = rng.choice(["32-true", *(name for name in halves if "fsdp" not in strategy or name != "16-mixed")])
    batch_size = rng.choice([96, 120, 128, 180, 240, 256])
    ranks = 1 if strategy == "single" else rng.choice([2, 4, 8])
    return Run(
        model,
        width=rng.choice([64, 96, 128] if model == "convolutional" else [512, 768, 1024]),
        depth=rng.randint(2, 4),
        length=rng.choice([96, 128, 160] if model == "convolutional" else [256, 384, 512]),
        classes=rng.choice([8192, 16384, 32000, 50257]) if model == "language" else rng.choice([10, 1000]),
        varies=rng.random() < 0.4,
        optimizer=rng.choice(list(OPTIMIZERS)),
        precision=precision,
        strategy=strategy,
        ranks=ranks,
        accumulate=rng.choice([1, 1, 2, 4]),
        action=rng.choice(["maximize", "scale"]),
        batch_size=batch_size,
        validation_size=int(batch_size * rng.choice([0, 0.25, 0.4, 0.7, 1, 2])),
        sanity_batches=rng.choice([2, 2, 2, 0]),
        samples=rng.randint(700, 1100) * ranks,
        card=card,
        mib=rng.randint(3000, 8000),
        seed=seed,
    )


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def block_of(run):
    width = run.width
    if run.model == "convolutional":
        layers = (nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, width, 1))
        return Residual(*layers)
    if run.model == "mlp":
        return Residual(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
    return nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True, norm_first=run.seed % 2 == 0)


class Network(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.kind = run.model
        self.stem = nn.Conv2d(1, run.width, 3) if run.model == "convolutional" else nn.Embedding(run.classes, run.width)
        self.blocks = nn.Sequential(*(block_of(run) for _ in range(run.depth)))
        self.head = nn.Linear(run.width, run.classes)

    def forward(self, tokens):
        if self.kind == "convolutional":
            images = (tokens[:, None, :, None] + tokens[:, None, None, :]).to(self.stem.weight.dtype)
            return F.cross_entropy(self.head(self.blocks(self.stem(images)).mean((2, 3))), tokens[:, 0])
        states = self.blocks(self.stem(tokens))
        if self.kind == "language":
            return F.cross_entropy(self.head(states).flatten(0, 1), tokens.flatten())
        return F.cross_entropy(self.head(states.mean(1)), tokens[:, 0])


class Module(pl.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.validation_size = run, 0
        with torch.device("meta"):
            self.network = Network(run)
        self.network.to_empty(device="cpu")

    def configure_model(self):
        for part in (*self.network.blocks, self.network) if self.run.strategy == "fsdp2" else ():
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, tokens):
        return self.network(tokens)

    def validation_step(self, tokens):
        self.validation_size = max(self.validation_size, len(tokens))
        self.log("loss", self.network(tokens), batch_size=len(tokens))

    def configure_optimizers(self):
        return OPTIMIZERS[self.run.optimizer](self.parameters())


def loader(run, samples, batch_size, shuffle):
    rng, longest = random.Random(run.seed + samples), torch.zeros(run.length, dtype=torch.long)
    shares = [min(rng.lognormvariate(-0.9, 0.45), 1) if run.varies else 1 for _ in range(samples)]
    data = [longest[: max(int(run.length * share), 8)] for share in shares]
    return DataLoader(data, batch_size, shuffle, collate_fn=partial(nn.utils.rnn.pad_sequence, batch_first=True))


def strategy_of(run):
    return {
        "single": lambda: "auto",
        "ddp": DDPStrategy,
        "fsdp": lambda: FSDPStrategy(auto_wrap_policy={Residual, nn.TransformerEncoderLayer}),
        "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=run.ranks, tensor_parallel_size=1),
    }[run.strategy]()


def fit(run, *callbacks):
    """Train for two epochs. Returns whether it survived, and the module."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.manual_seed(run.seed)
    trainer = pl.Trainer(
        **{**QUIET, "accelerator": "cuda", "num_sanity_val_steps": run.sanity_batches},
        devices=run.ranks,
        strategy=strategy_of(run),
        plugins=[OneRank(run.ranks)] if run.ranks > 1 else None,
        precision=run.precision,
        accumulate_grad_batches=run.accumulate,
        max_epochs=2,
        limit_val_batches=None if run.validation_size else 0,
        callbacks=list(callbacks),
    )
    module, validation = Module(run), loader(run, run.samples // 2, run.validation_size or 1, False)
    try:
        trainer.fit(module, loader(run, run.samples, run.batch_size, True), validation)
    except torch.OutOfMemoryError:
        return False, module
    return True, module


def survives(run):
    return fit(run)[0]
