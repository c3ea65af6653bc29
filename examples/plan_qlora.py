"""Does QLoRA of an 8B Llama fit on a 24 GB card? Needs no GPU, no download and no room for the weights.

pip install ".[examples]"
python examples/plan_qlora.py
"""

import tempfile

import bitsandbytes
import lightning.pytorch as pl
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

from lightning_memsize import estimate

LLAMA_3_8B = LlamaConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    use_cache=False,
)
NF4 = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16
)


class QLoRA(pl.LightningModule):
    def __init__(self, checkpoint):
        super().__init__()
        self.checkpoint = checkpoint

    def configure_model(self):
        # An estimate reads only the config, and the tensors that are made here take no memory.
        base = AutoModelForCausalLM.from_pretrained(self.checkpoint, quantization_config=NF4, dtype=torch.bfloat16)
        base = prepare_model_for_kbit_training(base, gradient_checkpointing_kwargs={"use_reentrant": False})
        self.model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear")).train()

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return bitsandbytes.optim.PagedAdamW8bit([each for each in self.parameters() if each.requires_grad], lr=2e-4)


if __name__ == "__main__":
    tokens = torch.randint(LLAMA_3_8B.vocab_size, (1, 2048))
    with tempfile.TemporaryDirectory() as folder:
        LLAMA_3_8B.save_pretrained(folder)  # A name on the Hub will do as well.
        print(estimate(QLoRA(folder), tokens, device="RTX 4090", precision="bf16-mixed"))
