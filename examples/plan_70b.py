"""Which GPUs does it take to train a 70B Llama? Needs no GPU, no download and no room for the weights.

pip install ".[examples]"
python examples/plan_70b.py
"""

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import FSDPStrategy
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from lightning_memsize import estimate

LLAMA_3_70B = LlamaConfig(
    vocab_size=128_256,
    hidden_size=8192,
    intermediate_size=28_672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    use_cache=False,
)
CLUSTERS = [("A100-80GB", 16), ("H100", 32), ("B200", 8)]


class Llama(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = LlamaForCausalLM(LLAMA_3_70B)

    def training_step(self, tokens, batch_idx):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


def main():
    # Tensors on the meta device have a shape and a dtype, and no storage.
    with torch.device("meta"):
        module = Llama()
    tokens = torch.randint(LLAMA_3_70B.vocab_size, (1, 4096))
    strategy = FSDPStrategy(auto_wrap_policy={LlamaDecoderLayer}, activation_checkpointing_policy={LlamaDecoderLayer})
    for gpu, devices in CLUSTERS:
        plan = estimate(module, tokens, device=gpu, devices=devices, strategy=strategy, precision="bf16-mixed")
        print(plan, end="\n\n")


if __name__ == "__main__":
    main()
