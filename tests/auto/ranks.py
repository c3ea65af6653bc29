"""One of two real ranks on a CPU. The second has less room than the first."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from lightning_memsize.checkpointing import checkpointing
from tests.auto.models import Classifier, Contrastive, Residual, auto_with, fit, savings_of
from tests.auto.test_live import failing
from tests.memory.parallel.scenarios import FSDP2_RUNS_ON_CPU


class Sharded(Classifier):
    def configure_model(self):
        if self.device_mesh is not None:
            norms = [part for part in self.modules() if isinstance(part, nn.BatchNorm2d)]
            for module in [*norms, *(part for part in self.modules() if isinstance(part, Residual)), self.net]:
                fully_shard(module, mesh=self.device_mesh["data_parallel"])


def state_of(module):
    whole = {name: getattr(value, "full_tensor", value.clone)() for name, value in module.state_dict().items()}
    return {name: value.tolist() for name, value in whole.items()}


def compared(make, callback, strategy):
    (plain, _, _), (module, _, warned) = (fit(make, *each, strategy=strategy(), devices=2) for each in ((), [callback]))
    is_same = state_of(module) == state_of(plain)
    return {"is_same": is_same, "warned": warned, "blocks": savings_of(callback)["checkpointed_blocks"]}


def trained_under_fsdp1(blocks):
    """Lightning runs FSDP1 only on a GPU. With its mixed precision, each BatchNorm is a unit of its own."""
    torch.manual_seed(0)
    net = Classifier().net
    options = {"auto_wrap_policy": ModuleWrapPolicy({Residual}), "mixed_precision": MixedPrecision(torch.float32)}
    sharded = FullyShardedDataParallel(net, **options, use_orig_params=True, device_id=torch.device("cpu"))
    optimizer = torch.optim.SGD(sharded.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        with checkpointing(net, blocks):
            loss = sharded(torch.randn(4, 3, 8, 8)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [tensor.tolist() for tensor in (*sharded.parameters(), *sharded.buffers())]


if __name__ == "__main__":
    rank = int(os.environ.get("LOCAL_RANK", 0))
    share = (1.5, 0.7)[rank]
    scenarios = {
        "ddp": (Contrastive, auto_with(share, Contrastive), lambda: "ddp"),
        "one rank runs out": (failing("backward", rank), auto_with(1.5, Classifier), lambda: "ddp"),
    }
    if FSDP2_RUNS_ON_CPU:
        scenarios["fsdp2"] = (Sharded, auto_with(share, Classifier), lambda: ModelParallelStrategy(2, 1))
    results = {name: compared(*arguments) for name, arguments in scenarios.items()}
    blocks = ["[0:3]", "3", "4.inner[0:3]", "5.inner", "7.inner[1:5]"]
    results["fsdp1 is the same"] = trained_under_fsdp1(blocks) == trained_under_fsdp1([])
    Path(f"rank-{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
