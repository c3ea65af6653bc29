"""One of two real ranks. Run as a module with FOLDER and RANK, it writes what it measured to FOLDER/RANK.json."""

import contextlib
import gc
import json
import os
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import FullyShardedDataParallel

from lightning_memsize import MemSizeCallback, estimate
from tests.memory.parallel.gloo import Settle, join, without_broadcast
from tests.memory.parallel.scenarios import IN_CALLBACK, SCENARIOS, Model, Talkative
from tests.truth import QUIET, allocator_peak, loader_of

STEPS = 3


def trainer_for(scenario, **options):
    return pl.Trainer(
        **QUIET,
        devices=2,
        strategy=scenario.strategy(),
        max_epochs=1,
        limit_val_batches=2 if scenario.stage == "validate" else 0,
        accumulate_grad_batches=scenario.accumulate,
        use_distributed_sampler=False,
        **options,
    )


def fsdp_peak(scenario, strategy):
    """Lightning refuses FSDPStrategy on the CPU, so this wraps as it would and runs its order of calls."""
    batch = scenario.batch()
    with allocator_peak() as peak:
        module = Model(**scenario.model)
        wrapped = FullyShardedDataParallel(
            module,
            device_id=torch.device("cpu"),
            mixed_precision=strategy.mixed_precision,
            sharding_strategy=strategy.sharding_strategy,
            **strategy.kwargs,
        )
        if strategy._activation_checkpointing_kwargs:
            apply_activation_checkpointing(wrapped, **strategy._activation_checkpointing_kwargs)
        optimizer = module.configure_optimizers()
        for _ in range(STEPS):
            for index in range(scenario.accumulate):
                with wrapped.no_sync() if index < scenario.accumulate - 1 else contextlib.nullcontext():
                    loss = wrapped(batch.clone())
                    if index == 0:
                        optimizer.zero_grad()
                    loss.backward()
            optimizer.step()
    return peak.bytes


def peak_of(scenario):
    if isinstance(strategy := scenario.strategy(), FSDPStrategy):
        return fsdp_peak(scenario, strategy)
    trainer = trainer_for(scenario, callbacks=[Settle()])
    loader = loader_of(scenario.batch(), STEPS * scenario.accumulate)
    with allocator_peak() as peak:
        if scenario.stage == "fit":
            with without_broadcast():  # It is the peak of the validate scenario.
                trainer.fit(Model(**scenario.model), loader)
        else:
            trainer.validate(Model(**scenario.model), loader, verbose=False)
    return peak.bytes


def with_callback(scenario):
    def weights_after(callbacks):
        torch.manual_seed(0)
        module = Model(**scenario.model)
        trainer_for(scenario, callbacks=callbacks).fit(module, loader_of(scenario.batch(), 2))
        return [getattr(weight, "to_local", weight.detach)() for weight in module.parameters()]

    callback = MemSizeCallback(verbose=False)
    unharmed = all(map(torch.equal, weights_after([callback]), weights_after([])))
    return {"estimate": callback.estimate.to_dict(), "measured": dict(callback.measured), "unharmed": unharmed}


def rehearse_alone(rank):
    """Had rank 0's rehearsal communicated, its first collective would have been paired with rank 1's sum."""
    result = estimate(Talkative(), torch.randn(4, 64), strategy="ddp", devices=2).to_dict() if rank == 0 else None
    total = torch.tensor([rank + 10.0])
    dist.all_reduce(total)
    return {"estimate": result, "total": total.item()}


def main(folder, rank):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    # Spares each measurement a collection over everything that was imported.
    gc.freeze()
    join(folder / "store", rank)
    scenarios = {name: scenario for name, scenario in SCENARIOS.items() if scenario.can_run}
    results = {
        "peaks": {name: peak_of(scenario) for name, scenario in scenarios.items()},
        "callback": {name: with_callback(scenarios[name]) for name in IN_CALLBACK if name in scenarios},
        "alone": rehearse_alone(rank),
    }
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
