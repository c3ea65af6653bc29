"""A run that is too large for its budget: first a warning, then a scaled batch. No download and no GPU."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_memsize import MemSizeCallback


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 64)
        layer = nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=256, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(64, 2)

    def training_step(self, batch):
        tokens, labels = batch
        loss = nn.functional.cross_entropy(self.head(self.encoder(self.embed(tokens)).mean(dim=1)), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def train(action, steps):
    pl.seed_everything(0, verbose=False)
    tokens = torch.randint(1000, (256 * steps, 64))
    loader = DataLoader(TensorDataset(tokens, (tokens.float().mean(dim=1) > 500).long()), batch_size=256)
    trainer = pl.Trainer(
        callbacks=[MemSizeCallback(action=action, budget="128MiB")],
        logger=TensorBoardLogger("lightning_logs", name=f"quickstart-{action}"),
        accelerator="cpu",
        max_epochs=1,
        log_every_n_steps=2,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), loader)


if __name__ == "__main__":
    print('\n=== action="warn": the run goes ahead as written ===\n', flush=True)
    train("warn", steps=4)
    print('\n=== action="scale": each batch in micro-batches that fit ===\n', flush=True)
    train("scale", steps=12)
    print("\nSee the measured peaks with: tensorboard --logdir lightning_logs")
