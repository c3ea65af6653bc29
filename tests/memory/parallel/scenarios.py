"""Runs that are both measured on two real processes and estimated. This file shares no code with the package."""

from dataclasses import dataclass, field
from functools import partial

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed import all_gather
from torch.distributed.fsdp import BackwardPrefetch, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch.distributed.optim import ZeroRedundancyOptimizer

WIDTH = 192
# Older releases lack the streams that FSDP2 calls on the CPU.
FSDP2_RUNS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(64, WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(4)))
        self.head = nn.Linear(WIDTH, 501)

    def forward(self, x):
        return self.head(self.layers(self.stem(x)))


class Model(pl.LightningModule):
    def __init__(self, optimizer="adam", unused=False, frozen=False, shard=None, root="net"):
        super().__init__()
        self.net = Net()
        self.spare = nn.Linear(WIDTH, 8 * WIDTH) if unused else None
        self.optimizer, self.shard, self.root = optimizer, shard, root
        if frozen:
            self.net.layers[1].requires_grad_(False)
            self.net.layers[2].up.requires_grad_(False)

    def configure_model(self):
        if self.shard is not None:
            for module in [*self.net.layers, *([] if self.root is None else [self.get_submodule(self.root)])]:
                fully_shard(module, mesh=self.device_mesh["data_parallel"], **self.shard)

    def forward(self, batch):
        return self.net(batch).square().mean()

    def training_step(self, batch, index):
        return self(batch)

    def validation_step(self, batch, index):
        self(batch)

    def configure_optimizers(self):
        if self.optimizer == "zero":
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, foreach=True)
        if self.optimizer == "sgd":
            return torch.optim.SGD(self.parameters(), lr=0.01)
        return torch.optim.Adam(self.parameters(), foreach=self.optimizer == "foreach")


class Talkative(Model):
    """Uses collectives as contrastive losses and metrics do."""

    def training_step(self, batch, index):
        world_size = dist.get_world_size()
        features = self.net(batch)
        everyone = self.all_gather(features, sync_grads=True)
        assert everyone.shape == (world_size, *features.shape)
        pieces = [torch.empty_like(features) for _ in range(world_size)]
        all_gather(pieces, features.detach())
        lengths = [None] * world_size
        dist.all_gather_object(lengths, len(batch))
        assert lengths == [len(batch)] * world_size
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        dist.barrier()
        return (everyone.flatten(0, 1) @ torch.cat(pieces).T).mean()


@dataclass
class Scenario:
    strategy: partial
    model: dict = field(default_factory=dict)
    rows: int = 32
    accumulate: int = 1
    stage: str = "fit"

    @property
    def can_run(self):
        return FSDP2_RUNS_ON_CPU or "shard" not in self.model

    def batch(self):
        return torch.randn(self.rows, 64)


def ddp(**options):
    return partial(DDPStrategy, **options)


def fsdp(**options):
    return partial(FSDPStrategy, **{"auto_wrap_policy": {Layer}, **options})


FSDP2 = partial(ModelParallelStrategy, data_parallel_size=2, tensor_parallel_size=1)
SGD = {"optimizer": "sgd"}
BF16 = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
SCENARIOS = {
    "ddp": Scenario(ddp()),
    "ddp sgd": Scenario(ddp(), SGD, rows=256),
    "ddp view": Scenario(ddp(gradient_as_bucket_view=True), {"optimizer": "foreach"}),
    "ddp view sgd": Scenario(ddp(gradient_as_bucket_view=True), SGD),
    "ddp view activations": Scenario(ddp(gradient_as_bucket_view=True), rows=512),
    "ddp accumulate": Scenario(ddp(), rows=256, accumulate=2),
    "ddp view accumulate": Scenario(ddp(gradient_as_bucket_view=True), rows=512, accumulate=3),
    "ddp unused": Scenario(ddp(find_unused_parameters=True), {"unused": True}),
    "ddp unused view": Scenario(ddp(find_unused_parameters=True, gradient_as_bucket_view=True), {"unused": True}),
    "ddp frozen": Scenario(ddp(), {"frozen": True}),
    "ddp validate": Scenario(ddp(), stage="validate"),
    "zero": Scenario(ddp(), {"optimizer": "zero"}),
    "fsdp2": Scenario(FSDP2, {"shard": {}}),
    "fsdp2 foreach": Scenario(FSDP2, {"shard": {}, "optimizer": "foreach"}),
    "fsdp2 activations": Scenario(FSDP2, {"shard": {}}, rows=512),
    "fsdp2 no reshard": Scenario(FSDP2, {"shard": {"reshard_after_forward": False}}, rows=128),
    "fsdp2 accumulate": Scenario(FSDP2, {"shard": {}}, rows=128, accumulate=2),
    "fsdp2 bf16": Scenario(FSDP2, {"shard": {"mp_policy": MixedPrecisionPolicy(**BF16)}}, rows=64),
    "fsdp2 frozen": Scenario(FSDP2, {"shard": {}, "frozen": True}),
    "fsdp2 validate": Scenario(FSDP2, {"shard": {}}, stage="validate"),
    "fsdp2 whole module": Scenario(FSDP2, {"shard": {}, "root": ""}, rows=256),
    "fsdp2 no root": Scenario(FSDP2, {"shard": {}, "root": None}, rows=64),
    "fsdp2 sgd": Scenario(FSDP2, {"shard": {}, **SGD}),
    "fsdp sgd": Scenario(fsdp(), SGD),
    "fsdp": Scenario(fsdp()),
    "fsdp foreach": Scenario(fsdp(), {"optimizer": "foreach"}),
    "fsdp one unit": Scenario(fsdp(auto_wrap_policy=None)),
    "fsdp by size": Scenario(fsdp(auto_wrap_policy=partial(size_based_auto_wrap_policy, min_num_params=100_000))),
    "fsdp activations": Scenario(fsdp(), rows=512),
    "fsdp checkpointing": Scenario(fsdp(activation_checkpointing_policy={Layer}), rows=512),
    "fsdp shard grad op": Scenario(fsdp(sharding_strategy="SHARD_GRAD_OP"), rows=128),
    "fsdp no shard": Scenario(fsdp(sharding_strategy="NO_SHARD")),
    "fsdp accumulate": Scenario(fsdp(), rows=128, accumulate=2),
    "fsdp bf16": Scenario(fsdp(mixed_precision=MixedPrecision(**BF16)), rows=64),
    "fsdp frozen": Scenario(fsdp(), {"frozen": True}),
    "fsdp forward prefetch": Scenario(fsdp(forward_prefetch=True)),
    "fsdp late prefetch": Scenario(fsdp(backward_prefetch=BackwardPrefetch.BACKWARD_POST)),
    "fsdp both prefetches": Scenario(fsdp(forward_prefetch=True, backward_prefetch=BackwardPrefetch.BACKWARD_POST)),
}
IN_CALLBACK = ("ddp view", "zero", "fsdp2", "fsdp2 bf16")
