"""Whole Trainer runs as one rank of several on the emulated GPU. This file shares no code with the package."""

import gc
import logging
import warnings
from dataclasses import dataclass, field
from functools import partial

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests.null_gpu.one_rank import OneRank


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.qkv(self.first(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.second(x))))


class Gated(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate, self.up = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))


BLOCKS = {Attention, Gated}


class Network(nn.Module):
    def __init__(self, width, depth, vocabulary, uneven, tied, frozen):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        blocks = (Gated(width, width * (1 + 3 * index % 5)) if uneven else Attention(width) for index in range(depth))
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.head.weight = self.embedding.weight
        self.blocks[:frozen].requires_grad_(False)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


@dataclass
class Run:
    strategy: partial
    precision: str = "32-true"
    ranks: int = 4
    width: int = 768
    depth: int = 6
    vocabulary: int = 8000
    tokens: tuple = (4, 256)
    uneven: bool = False
    tied: bool = False
    frozen: int = 0
    accumulate: int = 1
    validates: bool = False
    clip: float | None = None
    optimizer: partial | None = field(default_factory=lambda: partial(torch.optim.AdamW))
    shard: dict | None = None
    """The arguments of `fully_shard`."""
    late: bool = False
    """The network is built in `configure_model`."""

    def batch(self):
        return torch.zeros(self.tokens, dtype=torch.long)

    def module(self):
        return (Validating if self.validates else Late if self.late else Language)(self)


class Language(pl.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run = run
        self.network = None
        if not run.late:
            self.build()

    def build(self):
        run = self.run
        self.network = Network(run.width, run.depth, run.vocabulary, run.uneven, run.tied, run.frozen)

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.network(batch).flatten(0, 1), batch.flatten())

    def configure_optimizers(self):
        return self.run.optimizer and self.run.optimizer([each for each in self.parameters() if each.requires_grad])


class Late(Language):
    def configure_model(self):
        if self.network is None:
            self.build()
            if self.run.shard is not None:
                for module in [*self.network.blocks, self.network]:
                    fully_shard(module, mesh=self.device_mesh["data_parallel"], **self.run.shard)


class Validating(Language):
    def validation_step(self, batch, index):
        self.training_step(batch, index)


class BackToHost(pl.Callback):
    """Lightning moves FSDP2's shards to the device, where offloading refuses to find them."""

    def on_fit_start(self, trainer, module):
        module.network.cpu()


def fsdp2(ranks=4, shard=None, **options):
    strategy = partial(ModelParallelStrategy, data_parallel_size=ranks, tensor_parallel_size=1)
    return Run(strategy, ranks=ranks, shard=shard or {}, late=True, **options)


def train(run, callbacks=(), steps=4):
    """The peaks of allocated and of reserved memory, in a run in which the host never asks for a value."""
    logging.disable(logging.WARNING)
    # What only a collection frees would make the peak depend on chance.
    gc.disable()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = pl.Trainer(
            accelerator="cuda",
            devices=run.ranks,
            plugins=[OneRank(run.ranks)],
            strategy=run.strategy(),
            precision=run.precision,
            accumulate_grad_batches=run.accumulate,
            gradient_clip_val=run.clip,
            callbacks=[*callbacks, *[BackToHost()] * ("offload_policy" in (run.shard or {}))],
            max_epochs=1 + run.validates,
            enable_model_summary=False,
            use_distributed_sampler=False,
            **quiet,
        )
        rows = torch.utils.data.DataLoader(run.batch().repeat(steps * run.accumulate, 1), batch_size=run.tokens[0])
        trainer.fit(run.module(), rows, rows if run.validates else None)
    return {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
