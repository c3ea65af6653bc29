"""Run by test_ranks.py as each rank of a two-process gloo job. Writes what it saw to `rank<N>.json`."""

import gc
import json
import os
import warnings
from pathlib import Path

import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lightning_memsize.errors import MemSizeWarning
from lightning_memsize.monitor import window
from tests.memory.parallel.gloo import Settle, join, without_broadcast
from tests.monitor.runs import MIB, Net, Rows, monitor, trainer_with
from tests.truth import allocator_peak, loader_of


class Uneven(Net):
    def loss(self, batch):
        if self.global_rank == 1 and (self.global_step == 2 or not self.training):
            torch.ones(32 * MIB, dtype=torch.uint8)
        return super().loss(batch)


class Sharded(Net):
    def configure_model(self):
        for layer in self.layers[::2]:
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


STRATEGIES = {
    "ddp": (lambda: Net(512, torch.optim.SGD), DDPStrategy),
    "bucket views": (lambda: Net(512, torch.optim.SGD), lambda: DDPStrategy(gradient_as_bucket_view=True)),
    "fsdp2": (lambda: Sharded(512), lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)),
}


def run(make, callbacks, validation_batches=0, strategy="ddp", **options):
    torch.manual_seed(0)
    trainer = trainer_with(*callbacks, strategy=strategy, devices=2, use_distributed_sampler=False, **options)
    batch = torch.randn(8, 32) + trainer.global_rank
    trainer.fit(model := make(), loader_of(batch, 6), loader_of(batch, validation_batches) or None)
    return [getattr(weight, "_local_tensor", weight).detach().numpy().sum(dtype=float) for weight in model.parameters()]


def main():
    gc.freeze()  # Spares each measurement a collection over everything that was imported.
    warnings.simplefilter("error", MemSizeWarning)
    rank = int(os.environ["LOCAL_RANK"])
    join(Path("store").resolve(), rank)
    # The machine that runs the tests may be busy.
    window._WAIT_SECONDS = window._LAST_WAIT_SECONDS = 60
    result = {}
    for name, (make, strategy) in STRATEGIES.items():
        if name == "fsdp2" and not hasattr(torch.cpu.Stream, "record_event"):
            continue
        with allocator_peak() as peak, without_broadcast():
            expected = run(make, [Settle()], strategy=strategy())
        callback = monitor()
        weights = run(make, [callback], strategy=strategy())
        result[name] = [max(callback.measured.values()), peak.bytes, weights == expected]

    logger = Rows()
    run(Uneven, [monitor()], validation_batches=1 + 2 * rank, logger=logger, log_every_n_steps=2)
    result["forward"] = list(logger.series("memsize/peak_mib/forward").values())
    result["validation"] = list(logger.series("memsize/peak_mib/validation").values())

    # Rank 1 has no monitor at all, which would hang any collective.
    window._WAIT_SECONDS = window._LAST_WAIT_SECONDS = 0.05
    logger = Rows()
    run(Net, [] if rank else [monitor()], logger=logger, log_every_n_steps=2)
    result["alone"] = logger.steps("memsize/peak_mib/forward")
    Path(f"rank{rank}.json").write_text(json.dumps(result))
    torch.distributed.barrier()


if __name__ == "__main__":
    main()
