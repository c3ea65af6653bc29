"""Fine-tune distilgpt2 on the Python language reference, which ships with Python, within a memory budget.

Needs the `examples` extra, and downloads about 350 MB from huggingface.co on the first run.
"""

import argparse
from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_memsize import MemSizeCallback

MODEL = "distilbert/distilgpt2"


class Paragraphs(pl.LightningDataModule):
    """Padded to the longest in each batch, so that memory differs from step to step."""

    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        paragraphs = (" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n"))
        texts = list(dict.fromkeys(text for text in paragraphs if len(text) > 80))
        self.samples = [{"input_ids": ids} for ids in self.tokenizer(texts, truncation=True, max_length=96).input_ids]

    def collate(self, samples):
        batch = self.tokenizer.pad(samples, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    def train_dataloader(self):
        return DataLoader(self.samples[16:], self.batch_size, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(self.samples[:16], self.batch_size, collate_fn=self.collate)


class LanguageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).train()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss/train", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("loss/validation", self.model(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="2.5GiB")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()

    pl.seed_everything(0)
    trainer = pl.Trainer(
        callbacks=[MemSizeCallback(action="scale", budget=options.budget)],
        logger=TensorBoardLogger("lightning_logs", name="distilgpt2"),
        max_steps=options.steps,
        val_check_interval=10,
        log_every_n_steps=1,
        enable_checkpointing=False,
    )
    trainer.fit(LanguageModel(), Paragraphs(options.batch_size))
