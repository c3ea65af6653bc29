"""DDP, FSDP and FSDP2 against whole runs on the emulated GPU: python -m tests.benchmarks.strategy_runs [name ...]"""

import sys
from functools import partial

import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch.distributed.fsdp import BackwardPrefetch, CPUOffloadPolicy, MixedPrecision, MixedPrecisionPolicy

from lightning_memsize import estimate
from tests.memory.parallel.emulated import BLOCKS, Run, fsdp2, train
from tests.null_gpu.server import Emulator

SGD = partial(torch.optim.SGD, lr=0.1)
BF16 = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}


def ddp(**options):
    return partial(DDPStrategy, **options)


def fsdp(**options):
    return partial(FSDPStrategy, **{"auto_wrap_policy": BLOCKS, **options})


RUNS = {
    "ddp": Run(ddp()),
    "ddp sgd": Run(ddp(), optimizer=SGD, tokens=(2, 64)),
    "ddp view": Run(ddp(gradient_as_bucket_view=True), "bf16-mixed", tokens=(8, 512)),
    "ddp accumulate": Run(ddp(), accumulate=3, uneven=True),
    "ddp unused": Run(ddp(find_unused_parameters=True), frozen=2),
    "ddp static": Run(ddp(static_graph=True, bucket_cap_mb=5), "bf16-true", tied=True),
    "fsdp": Run(fsdp()),
    "fsdp few tokens": Run(fsdp(), width=1024, tokens=(1, 64), ranks=8),
    "fsdp uneven": Run(fsdp(), uneven=True, depth=9, width=1024, vocabulary=3001, ranks=3),
    "fsdp bf16-mixed": Run(fsdp(), "bf16-mixed", tied=True, validates=True),
    "fsdp bf16-true": Run(fsdp(), "bf16-true", width=1024, ranks=2),
    "fsdp 16-mixed": Run(fsdp(), "16-mixed", uneven=True),
    "fsdp fp32 reduce": Run(fsdp(mixed_precision=MixedPrecision(**BF16)), ranks=8),
    "fsdp bf16 reduce": Run(fsdp(mixed_precision=MixedPrecision(torch.bfloat16)), uneven=True, width=1024),
    "fsdp checkpointing": Run(fsdp(activation_checkpointing_policy=BLOCKS), tokens=(8, 512), vocabulary=1000),
    "fsdp one unit": Run(fsdp(auto_wrap_policy=None)),
    "fsdp grad op": Run(fsdp(sharding_strategy="SHARD_GRAD_OP"), validates=True),
    "fsdp no shard": Run(fsdp(sharding_strategy="NO_SHARD")),
    "fsdp no shard bf16": Run(fsdp(sharding_strategy="NO_SHARD", mixed_precision=MixedPrecision(torch.bfloat16))),
    "fsdp hybrid": Run(fsdp(sharding_strategy="HYBRID_SHARD", device_mesh=(2, 2))),
    "fsdp accumulate": Run(fsdp(), accumulate=3, optimizer=SGD),
    "fsdp frozen": Run(fsdp(), frozen=4),
    "fsdp forward prefetch": Run(fsdp(forward_prefetch=True), uneven=True),
    "fsdp late prefetch": Run(fsdp(backward_prefetch=BackwardPrefetch.BACKWARD_POST)),
    "fsdp unlimited": Run(fsdp(limit_all_gathers=False)),
    "fsdp offload": Run(fsdp(cpu_offload=True), tokens=(1, 64), ranks=2, optimizer=SGD),
    "fsdp offload bf16": Run(fsdp(cpu_offload=True, mixed_precision=MixedPrecision(**BF16)), optimizer=SGD),
    "fsdp2": fsdp2(),
    "fsdp2 uneven": fsdp2(3, uneven=True, depth=9, width=1024, vocabulary=3001, tokens=(1, 64)),
    "fsdp2 bf16": fsdp2(8, {"mp_policy": MixedPrecisionPolicy(**BF16)}),
    "fsdp2 no reshard": fsdp2(2, {"reshard_after_forward": False}, accumulate=2),
    "fsdp2 offload": fsdp2(4, {"offload_policy": CPUOffloadPolicy()}, optimizer=SGD),
}


def estimate_of(run):
    options = {"strategy": run.strategy(), "precision": run.precision, "accumulate_grad_batches": run.accumulate}
    return estimate(run.module(), run.batch(), device="A100-80GB", devices=run.ranks, **options)


def compare(runs, train, lags):
    """Print the errors, and return the peaks of the last of `lags`."""
    peaks = {}
    with Emulator() as emulator:
        for name, run in runs.items():
            result = estimate_of(run)
            line = f"{name:24}"
            for lag in lags:
                peak = peaks[name] = emulator.call(train, name, card="A100", count=run.ranks, lag=lag)
                errors = result.peak_bytes / peak["allocated"] - 1, result.reserved_bytes / peak["reserved"] - 1
                line += f" | lag {lag:d}: allocated {errors[0]:+6.1%} reserved {errors[1]:+6.1%}"
            print(line, flush=True)
    return peaks


def train_named(name):
    return train(RUNS[name])


if __name__ == "__main__":
    # The emulator's process finds a function by its module's name.
    from tests.benchmarks import strategy_runs

    compare({name: RUNS[name] for name in sys.argv[1:] or RUNS}, strategy_runs.train_named, (False, True))
