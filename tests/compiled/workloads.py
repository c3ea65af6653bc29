"""Compiled runs. This file shares no code with the package."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.libraries.workloads import (
    Decoder,
    Inference,
    Task,
    Workload,
    listed_in,
    llama,
    mean,
    mlp,
    next_token,
    own_loss,
    tokens,
)

COMPILED = {}
workload = partial(listed_in, COMPILED)


@workload("MLP")
@workload("MLP, reduce-overhead", mode="reduce-overhead")
def perceptron(**options):
    return Workload(Task(torch.compile(mlp(), **options), mean), torch.randn(8192, 2048))


@workload("whole LightningModule")
def whole_module():
    return Workload(torch.compile(Task(Decoder(), next_token)), tokens(4, 1024))


@workload("decoder, autocast", "bf16-mixed")
@workload("decoder, dynamic=True", "bf16-true", dynamic=True)
@workload("decoder, reduce-overhead", "bf16-true", mode="reduce-overhead")
def decoder(precision, **options):
    return Workload(Task(torch.compile(Decoder(), **options), next_token), tokens(8, 1024), precision)


@workload("decoder, changing lengths")
def changing_lengths():
    others = tokens(8, 640), tokens(8, 800)
    return Workload(Task(torch.compile(Decoder()), next_token), tokens(8, 1024), "bf16-true", others=others)


@workload("decoder, DDP")
def replicated():
    return Workload(Task(torch.compile(Decoder()), next_token), tokens(4, 1024), "bf16-mixed", replicas=2)


@workload("blocks, in configure_model")
@workload("blocks, FSDP2", mesh=(4, 1))
def blocks(mesh=None):
    def configure(task):
        for block in task.model.blocks:
            block.compile()
        for module in (*task.model.blocks, task.model) if mesh else ():
            torch.distributed.fsdp.fully_shard(module, mesh=task.device_mesh["data_parallel"])

    return Workload(Task(Decoder(), next_token, configure=configure), tokens(8, 1024), "bf16-true", mesh=mesh)


@torch.compile
def head_and_loss(hidden, weight, targets):
    return F.cross_entropy(F.linear(hidden, weight).float().flatten(0, 1), targets.flatten())


@workload("loss function")
def loss_function():
    def loss(model, batch):
        return head_and_loss(model.blocks(model.embedding(batch)), model.head.weight, batch)

    return Workload(Task(Decoder(), loss), tokens(8, 1024), "bf16-true")


class Broken(Decoder):
    def forward(self, batch):
        hidden = self.blocks[0](self.embedding(batch))
        self.is_padded = bool(batch.min() == 0)
        hidden = self.blocks[1](hidden)
        torch._dynamo.graph_break()
        return self.head(self.blocks[2](hidden))


class Checkpointed(Decoder):
    def forward(self, batch):
        hidden = self.embedding(batch)
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return self.head(hidden)


@workload("graph breaks", Broken)
@workload("checkpointing", Checkpointed)
def variant(kind):
    return Workload(Task(torch.compile(kind()), next_token), tokens(8, 1024), "bf16-mixed")


class Budgeted(Task):
    def training_step(self, batch):
        with torch._functorch.config.patch(activation_memory_budget=0.4):
            return super().training_step(batch)


@workload("activation_memory_budget")
def budgeted():
    return Workload(Budgeted(torch.compile(Decoder()), next_token), tokens(8, 1024), "bf16-true")


@workload("Llama")
@workload("Llama, aot_eager", "32-true", backend="aot_eager")
def language_model(precision="bf16-mixed", **options):
    return Workload(Task(torch.compile(llama(torch.float32), **options), own_loss), tokens(4, 1024), precision)


@workload("inference")
def inference():
    return Workload(Inference(torch.compile(Decoder()), next_token), tokens(8, 1024), "bf16-true", "validate")


@workload("ConvNeXt")
@workload("ResNet", residual=True)
def convolutional(residual=False):
    from torchvision.models import convnext, resnet

    if residual:
        model = nn.Sequential(nn.Conv2d(3, 64, 4, 4), *(resnet.BasicBlock(64, 64) for _ in range(3)))
    else:
        model = convnext.ConvNeXt([convnext.CNBlockConfig(96, 192, 2), convnext.CNBlockConfig(192, None, 1)])
    return Workload(Task(torch.compile(model), mean), torch.randn(32, 3, 224, 224), "bf16-mixed")
