"""The runs that the recorder measures. They have random weights and data. This file shares no code with the package."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils.rnn import pack_padded_sequence


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def own_loss(model, batch):
    return model(**batch).loss


def labelled(inputs):
    return inputs, torch.randint(10, (len(inputs),), device="cpu")


def text(count, length, *, padded=False):
    tokens = torch.randint(1, 100, (count, length), device="cpu")
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    if padded:
        batch["attention_mask"] = torch.ones_like(tokens)
        batch["attention_mask"][1:, length // 2 :] = 0
    return batch


# Each of these returns a model, a batch and a loss function. `size(full, tiny)` picks one of two sizes.


def mlp(size):
    width = size(4096, 64)
    layers = [layer for _ in range(6) for layer in (nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1))]
    return nn.Sequential(*layers), labelled(torch.randn(size(8192, 256), width)), classify


def vision(name, count, size, *, channels_last=False):
    from torchvision.models import get_model

    model, pixels = get_model(name, num_classes=10), size(224, 32)
    if channels_last:
        model = model.to(memory_format=torch.channels_last)
    return model, labelled(torch.randn(size(count, 2), 3, pixels, pixels)), classify


def vit(size):
    from torchvision.models import VisionTransformer

    pixels, width = size(224, 32), size(768, 48)
    model = VisionTransformer(pixels, 16, size(12, 2), size(12, 2), width, 4 * width, num_classes=10)
    return model, labelled(torch.randn(size(64, 8), 3, pixels, pixels)), classify


def gpt2(size, *, attention="sdpa"):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = size({"n_layer": 6}, {"n_layer": 2, "n_embd": 48, "vocab_size": 200})
    config = GPT2Config(**sizes, use_cache=False, attn_implementation=attention)
    return GPT2LMHeadModel(config), text(size(8, 2), size(512, 32)), own_loss


def bert(size):
    from transformers import BertConfig, BertForMaskedLM

    tiny = {"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 96, "vocab_size": 200}
    config = BertConfig(**size({"num_hidden_layers": 6}, tiny))
    return BertForMaskedLM(config), text(size(16, 2), size(500, 32), padded=True), own_loss


def llama(size, *, checkpointed=False, lora=False, padded=False):
    from transformers import LlamaConfig, LlamaForCausalLM

    width = size(1024, 64)
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    config = LlamaConfig(
        vocab_size=size(16000, 200),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=size(6, 2),
        use_cache=False,
        **heads,
    )
    model = LlamaForCausalLM(config)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"], lora_dropout=0.1))
    return model, text(size(8, 2), size(1024, 32), padded=padded), own_loss


def encoder(size):
    width = size(512, 32)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, size(6, 2)), nn.RMSNorm(width), nn.Flatten())
    return model, labelled(torch.randn(size(32, 4), size(512, 32), width)), classify


def normed_convolutions(convolution, inputs, outputs):
    first, second = convolution(inputs, outputs, 3, padding=1), convolution(outputs, outputs, 3, padding=1)
    return nn.Sequential(first, nn.GroupNorm(8, outputs), nn.SiLU(), second, nn.GroupNorm(8, outputs), nn.SiLU())


class UNet(nn.Module):
    def __init__(self, dims, widths):
        super().__init__()
        convolution, transposed = getattr(nn, f"Conv{dims}d"), getattr(nn, f"ConvTranspose{dims}d")
        pairs = list(itertools.pairwise(widths))
        self.stem, self.head = normed_convolutions(convolution, 1, widths[0]), convolution(widths[0], 10, 1)
        self.shrink = nn.ModuleList(convolution(narrow, narrow, 2, stride=2) for narrow, _ in pairs)
        self.down = nn.ModuleList(normed_convolutions(convolution, narrow, wide) for narrow, wide in pairs)
        self.grow = nn.ModuleList(transposed(wide, narrow, 2, stride=2) for narrow, wide in pairs[::-1])
        self.up = nn.ModuleList(normed_convolutions(convolution, 2 * narrow, narrow) for narrow, _ in pairs[::-1])

    def forward(self, x):
        x, skipped = self.stem(x), []
        for shrink, down in zip(self.shrink, self.down, strict=True):
            skipped.append(x)
            x = down(shrink(x))
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([grow(x), skipped.pop()], 1))
        return self.head(x).flatten(2).mean(2)


def unet(dims, count, side, size):
    model = UNet(dims, size((32, 64, 128, 256), (8, 16)))
    return model, labelled(torch.randn(size(count, 2), 1, *[size(side, 8)] * dims)), classify


class Recurrent(nn.Module):
    def __init__(self, layers, packed):
        super().__init__()
        self.layers, self.packed = layers, packed

    def forward(self, x):
        if self.packed:
            lengths = torch.linspace(x.size(1), x.size(1) // 2, len(x)).long()
            x = pack_padded_sequence(x, lengths, batch_first=True)
        state = self.layers(x)[1]
        return (state[0] if isinstance(state, tuple) else state)[-1]


def recurrent(kind, size, *, packed=False, **options):
    width = size(512, 32)
    model = Recurrent(kind(width, width, 3, batch_first=True, **options), packed)
    return model, labelled(torch.randn(size(128, 8), size(256, 12), width)), classify


class Module(pl.LightningModule):
    def __init__(self, model, loss, optimizer):
        super().__init__()
        self.model, self.loss, self.optimizer = model.train(), loss, optimizer

    def training_step(self, batch):
        return self.loss(self.model, batch)

    def validation_step(self, batch):
        self.loss(self.model, batch)

    def configure_optimizers(self):
        return self.optimizer([weight for weight in self.parameters() if weight.requires_grad], lr=1e-5)


@dataclass(frozen=True)
class Case:
    workload: Callable
    precision: str
    optimizer: Callable = optim.AdamW
    accumulate: int = 1
    library: str = "torch"
    """The package that defines the model. Another release of it may save other tensors."""

    def build(self, tiny):
        model, batch, loss = self.workload(lambda full, small: small if tiny else full)
        return Module(model, loss, self.optimizer), batch


momentum, fused = partial(optim.SGD, momentum=0.9), partial(optim.AdamW, fused=True)
Vision, Language = partial(Case, library="torchvision"), partial(Case, library="transformers")

CASES = {
    "mlp": Case(mlp, "32-true", optim.Adam),
    "mlp-double": Case(mlp, "64-true", optim.RMSprop),
    "mlp-half": Case(mlp, "16-true", optim.SGD),
    "resnet50": Vision(partial(vision, "resnet50", 64), "32-true", momentum),
    "resnet50-channels-last": Vision(partial(vision, "resnet50", 64, channels_last=True), "16-mixed", momentum),
    "vgg11": Vision(partial(vision, "vgg11", 64), "32-true", optim.SGD),
    "mnasnet": Vision(partial(vision, "mnasnet1_0", 64), "32-true", optim.Adam),
    "convnext": Vision(partial(vision, "convnext_tiny", 64), "bf16-mixed"),
    "vgg16-mixed": Vision(partial(vision, "vgg16", 96), "16-mixed", momentum),
    "resnext": Vision(partial(vision, "resnext50_32x4d", 48), "bf16-mixed", momentum),
    "efficientnet": Vision(partial(vision, "efficientnet_b0", 64), "16-mixed"),
    "unet-1d": Case(partial(unet, 1, 32, 32768), "32-true"),
    "unet-2d": Case(partial(unet, 2, 8, 512), "bf16-mixed"),
    "unet-3d": Case(partial(unet, 3, 1, 128), "32-true"),
    "unet-3d-mixed": Case(partial(unet, 3, 2, 96), "bf16-mixed"),
    "vit": Vision(vit, "32-true", optim.Adagrad),
    "vit-mixed": Vision(vit, "bf16-mixed", fused),
    "encoder": Case(encoder, "bf16-true"),
    "gpt2": Language(gpt2, "32-true"),
    "gpt2-eager-attention": Language(partial(gpt2, attention="eager"), "16-mixed"),
    "gpt2-accumulated": Language(gpt2, "bf16-mixed", fused, accumulate=4),
    "bert-padded": Language(bert, "bf16-mixed"),
    "llama": Language(llama, "bf16-true", fused),
    "llama-grouped-fp32": Language(llama, "32-true", optim.Adafactor),
    "llama-checkpointed": Language(partial(llama, checkpointed=True), "bf16-mixed"),
    "llama-lora": Language(partial(llama, lora=True, padded=True), "bf16-mixed"),
    "lstm": Case(partial(recurrent, nn.LSTM), "32-true", optim.Adam),
    "lstm-bidirectional": Case(partial(recurrent, nn.LSTM, bidirectional=True, dropout=0.1), "16-mixed"),
    "gru-packed": Case(partial(recurrent, nn.GRU, packed=True), "32-true", optim.RMSprop),
}
