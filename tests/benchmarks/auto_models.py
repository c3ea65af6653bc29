"""The ten workloads of `auto.py`, with the blocks that a user would checkpoint. They share no code with the package."""

from collections.abc import Callable
from dataclasses import dataclass

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn


class Training(pl.LightningModule):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss_of = net, loss

    def training_step(self, batch):
        return self.loss_of(self.net, batch)

    def configure_optimizers(self):
        return [torch.optim.AdamW(self.parameters())]

    def plain_step(self, batch, optimizers):
        """One step without a Trainer, with the gradients cleared first."""
        optimizers[0].zero_grad()
        self.training_step(batch).backward()
        optimizers[0].step()


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Conv2d(3, 64, 1), *(double(2, 64, 64) for _ in range(4)), nn.Conv2d(64, 3, 1))
        halving = [nn.Sequential(double(2, 64, 64), nn.AvgPool2d(2)) for _ in range(3)]
        self.critic = nn.Sequential(nn.Conv2d(3, 64, 1), *halving, nn.Conv2d(64, 1, 1))

    def training_step(self, batch):
        self.plain_step(batch, self.optimizers(), self.manual_backward)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.generator, self.critic)]

    def plain_step(self, batch, optimizers, backward=torch.Tensor.backward):
        fake = self.generator(torch.randn_like(batch[0]))
        optimizers[1].zero_grad()
        backward(F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(batch[0])).mean())
        optimizers[1].step()
        optimizers[0].zero_grad()
        backward(F.softplus(-self.critic(fake)).mean())
        optimizers[0].step()


def double(dims, inputs, outputs):
    convolution, norm = {2: (nn.Conv2d, nn.BatchNorm2d), 3: (nn.Conv3d, nn.BatchNorm3d)}[dims]
    halves = [(convolution(width, outputs, 3, padding=1), norm(outputs), nn.ReLU(True)) for width in (inputs, outputs)]
    return nn.Sequential(*halves[0], *halves[1])


class UNet3d(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(double(3, *widths) for widths in ((1, 32), (32, 64), (64, 128), (128, 256)))
        self.up = nn.ModuleList(double(3, 3 * width, width) for width in (128, 64, 32))
        self.out = nn.Conv3d(32, 4, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            x = block(F.max_pool3d(x, 2) if skips else x)
            skips.append(x)
        skips.pop()
        for block in self.up:
            x = block(torch.cat([skips.pop(), F.interpolate(x, scale_factor=2)], 1))
        return self.out(x)


def torchvision(name):
    from torchvision.models import get_model

    return Training(get_model(name), classify)


def vgg():
    """torchvision's layers are one flat Sequential. `stages` are the same layers, grouped as a user would."""
    module = torchvision("vgg16_bn")
    layers = list(module.net.features)
    ends = [index + 1 for index, layer in enumerate(layers) if isinstance(layer, nn.MaxPool2d)]
    module.stages = [nn.Sequential(*layers[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
    return module


def classify(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1])


def clip():
    from transformers import CLIPConfig, CLIPModel

    config = CLIPConfig(text_config={"num_hidden_layers": 4}, vision_config={"num_hidden_layers": 4, "patch_size": 16})
    return Training(CLIPModel(config), lambda net, batch: net(batch[1], batch[0], return_loss=True).loss)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "num_attention_heads": 16}
    net = LlamaForCausalLM(LlamaConfig(max_position_embeddings=16384, use_cache=False, **sizes))
    return Training(net, lambda net, batch: net(batch[0], labels=batch[0]).loss)


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    net = BertForSequenceClassification(BertConfig(num_hidden_layers=8))
    return Training(net, lambda net, batch: net(batch[0], labels=batch[1]).loss)


def labels(*shape):
    return torch.zeros(shape, dtype=torch.long)


def images(count, side=224):
    return lambda: (torch.zeros(count, 3, side, side), labels(count))


def of_class(*names):
    return lambda module: [part for part in module.modules() if type(part).__name__ in names]


def stages_of_vgg(module):
    module.net.features = nn.Sequential(*module.stages)
    return module.stages


@dataclass
class Workload:
    make: Callable
    batch: Callable
    blocks: Callable
    """A function from the module to its blocks."""
    head: str | None = None
    """The layer whose loss may be chunked."""


WORKLOADS = {
    "ResNet-18": Workload(lambda: torchvision("resnet18"), images(384), of_class("BasicBlock")),
    "ResNet-50": Workload(lambda: torchvision("resnet50"), images(128), of_class("Bottleneck")),
    "VGG-16": Workload(vgg, images(96), stages_of_vgg),
    "MobileNetV2": Workload(lambda: torchvision("mobilenet_v2"), images(128), of_class("InvertedResidual")),
    "ConvNeXt-T": Workload(lambda: torchvision("convnext_tiny"), images(96), of_class("CNBlock")),
    "3-D U-Net": Workload(
        lambda: Training(UNet3d(), classify),
        lambda: (torch.zeros(1, 1, 160, 160, 160), labels(1, 160, 160, 160)),
        lambda module: [*module.net.down, *module.net.up],
    ),
    "CLIP": Workload(clip, lambda: (torch.zeros(192, 3, 224, 224), labels(192, 77)), of_class("CLIPEncoderLayer")),
    "GAN": Workload(Gan, images(96, 128), lambda module: [*module.generator[1:5], *module.critic[1:4]]),
    "Llama": Workload(llama, lambda: (labels(1, 16384),), of_class("LlamaDecoderLayer"), head="net.lm_head"),
    "BERT": Workload(bert, lambda: (labels(48, 512), labels(48)), of_class("BertLayer")),
}
