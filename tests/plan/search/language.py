"""A language model with large logits, and a run of it with advice applied as its words say."""

import re

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_memsize import checkpoint_blocks, chunk_loss
from tests.null_gpu.one_rank import OneRank

VOCABULARY = 32768


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


class Language(pl.LightningModule):
    def __init__(self, width, advice=""):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.blocks, self.advice = nn.ModuleList(Block(width) for _ in range(6)), advice
        if "chunk_loss(self.head)" in advice:
            chunk_loss(self.head)
        for call in re.findall(r"checkpoint_blocks\(.*?\)", advice):
            eval(call, {"checkpoint_blocks": checkpoint_blocks, "self": self})

    def on_train_batch_start(self, batch, batch_idx):
        if "self.zero_grad()" in self.advice:
            self.zero_grad()

    def training_step(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).view(-1, VOCABULARY), tokens.view(-1))

    def validation_step(self, tokens):
        self.training_step(tokens)

    def configure_optimizers(self):
        if "AdamW8bit" in self.advice:
            import bitsandbytes

            return bitsandbytes.optim.AdamW8bit(self.parameters())
        return torch.optim.AdamW(self.parameters(), fused="fused=True" in self.advice or None)


def loader(batch_size, length):
    return DataLoader(torch.ones(32, length, dtype=torch.long, device="cpu"), batch_size)


def peak_with(advice, width, batch_size, length, ranks=1):
    """Call it on the emulated GPU. None if the run is out of memory."""

    def setting(pattern, default):
        return next(iter(re.findall(pattern, advice)), default)

    if "expandable_segments:True" in advice:
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    trainer = pl.Trainer(
        devices=ranks,
        plugins=[OneRank(ranks)] if ranks > 1 else None,
        strategy=FSDPStrategy(auto_wrap_policy={Block}) if "auto_wrap_policy={Block}" in advice else "auto",
        precision=setting(r'precision="(.*?)"', "32-true"),
        accumulate_grad_batches=int(setting(r"accumulate_grad_batches=(\d+)", 1)),
        max_epochs=2,
        **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
    )
    sizes = (setting(rf"{before}batch_size=(\d+)", batch_size) for before in ("(?<!validation )", "validation "))
    with torch.device("meta"):
        module = Language(width, advice)
    try:
        trainer.fit(module.to_empty(device="cpu"), *(loader(int(size), length) for size in sizes))
    except torch.OutOfMemoryError:
        return None
    return torch.cuda.max_memory_allocated()
