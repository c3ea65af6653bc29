"""Fine-tuning the model that the first argument names. The others say where it is loaded, and how."""

import sys

import lightning.pytorch as pl
import peft
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

NAME, PLACE, DTYPE, *ON = sys.argv[1:]
DATA = DataLoader(torch.ones(8, 256, dtype=torch.long), 2)


def load():
    model = AutoModelForCausalLM.from_pretrained(
        NAME,
        dtype=getattr(torch, DTYPE),
        device_map={"": 0} if "device_map" in ON else None,
        attn_implementation="eager" if "eager" in ON else "sdpa",
        quantization_config=BitsAndBytesConfig(load_in_4bit=True) if "4bit" in ON else None,
    )
    return (peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")) if "4bit" in ON else model).train()


class Tuned(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = load() if PLACE == "init" else None

    def configure_model(self):
        self.model = self.model or load()

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if PLACE == "loop":
    model = load()
    optimizer = torch.optim.AdamW(model.parameters())
    for tokens in DATA:
        model(tokens.cuda(), labels=tokens.cuda()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
else:
    pl.Trainer(accelerator="gpu", devices=1, max_epochs=1, logger=False, enable_checkpointing=False).fit(Tuned(), DATA)
