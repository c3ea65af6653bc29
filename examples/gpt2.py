"""An ordinary training script to point the command at: GPT-2 small on random tokens, written for a GPU.

pip install ".[examples]"
lightning-memsize --gpu T4,L4,A100-40GB examples/gpt2.py
"""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

CONFIG = GPT2Config(use_cache=False)


class GPT2(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = None

    def configure_model(self):
        # Weights that are made here, and not in __init__, take no memory while planning.
        if self.model is None:
            self.model = GPT2LMHeadModel(CONFIG)

    def training_step(self, tokens, batch_idx):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=6e-4)


if __name__ == "__main__":
    loader = DataLoader(torch.randint(CONFIG.vocab_size, (512, 1024)), batch_size=8)
    pl.Trainer(accelerator="gpu", devices=1, precision="16-mixed", max_epochs=1).fit(GPT2(), loader)
