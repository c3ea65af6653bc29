"""A script to point the command at: LoRA on an 8B Llama."""

import lightning.pytorch as pl
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

CONFIG = LlamaConfig(
    vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=8192, use_cache=False
)


class Tuned(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = get_peft_model(LlamaForCausalLM(CONFIG), LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(parameter for parameter in self.parameters() if parameter.requires_grad)


if __name__ == "__main__":
    loader = DataLoader(torch.randint(CONFIG.vocab_size, (512, 1024)), batch_size=2)
    pl.Trainer(accelerator="gpu", devices=1, precision="bf16-true", max_epochs=1).fit(Tuned(), loader)
