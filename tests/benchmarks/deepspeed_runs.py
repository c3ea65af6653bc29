"""DeepSpeed against whole runs of the real one on the emulated GPU.

`python -m tests.benchmarks.deepspeed_runs` needs DeepSpeed, and rewrites the recording that the tests read.
"""

import importlib
import json
from functools import partial, partialmethod
from pathlib import Path

import torch
from lightning.pytorch.strategies import DeepSpeedStrategy

from tests.benchmarks.strategy_runs import compare
from tests.memory.parallel import emulated
from tests.memory.parallel.emulated import Run


def zero(stage, **options):
    return partial(DeepSpeedStrategy, stage=stage, **options)


def configured(stage, optimizer=None, **options):
    config = {"zero_optimization": {"stage": stage, **options}, "zero_allow_untested_optimizer": True}
    config |= {"optimizer": {"type": optimizer, "params": {"lr": 1e-3}}} if optimizer else {}
    return lambda: DeepSpeedStrategy(config=dict(config))


def fused_adam(parameters):
    return importlib.import_module("deepspeed.ops.adam").FusedAdam(parameters)


def cpu_adam(parameters):
    return importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam(parameters)


RECORDING = Path(__file__).with_suffix(".json")
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
SMALL = {"reduce_bucket_size": 5_000_000}
OFFLOAD = {"offload_optimizer": True}
BOTH = {"offload_optimizer": True, "offload_parameters": True}
HALF = "bf16-mixed"
RUNS = {
    "1": Run(zero(1), HALF),
    "1 small fused": Run(zero(1, **SMALL), HALF, optimizer=fused_adam),
    "1 small accumulate": Run(zero(1, **SMALL), "32-true", accumulate=2, uneven=True),
    "1 offload": Run(zero(1, **OFFLOAD, **SMALL), HALF, optimizer=cpu_adam),
    "2": Run(zero(2), "16-mixed"),
    "2 small": Run(zero(2, **SMALL), HALF, tokens=(1, 64)),
    "2 small fused": Run(zero(2, **SMALL), "16-mixed", tokens=(1, 64), optimizer=fused_adam, ranks=2),
    "2 small accumulate": Run(zero(2, **SMALL), HALF, accumulate=3, tied=True, optimizer=SGD),
    "2 config": Run(configured(2, "AdamW", **SMALL), HALF, optimizer=None, frozen=2),
    "2 offload": Run(zero(2, **OFFLOAD), HALF, optimizer=cpu_adam),
    "2 offload small": Run(zero(2, **OFFLOAD, **SMALL), HALF, optimizer=cpu_adam, tokens=(1, 64), accumulate=2),
    "3": Run(zero(3), HALF),
    "3 small": Run(zero(3, **SMALL), HALF, tokens=(1, 64)),
    "3 small fused": Run(zero(3, **SMALL), "16-mixed", optimizer=fused_adam, uneven=True, accumulate=2),
    "3 init": Run(zero(3, **SMALL), "bf16-true", optimizer=fused_adam, late=True, tied=True),
    "3 config": Run(
        configured(
            3,
            "Adam",
            stage3_max_live_parameters=1e7,
            stage3_max_reuse_distance=2e7,
            stage3_prefetch_bucket_size=5e6,
            **SMALL,
        ),
        HALF,
        optimizer=None,
    ),
    "3 offload": Run(zero(3, **OFFLOAD, **SMALL), HALF, optimizer=cpu_adam),
    "3 offload both": Run(zero(3, **BOTH, **SMALL), HALF, optimizer=cpu_adam, late=True),
    "0": Run(configured(0), HALF),
}


class NoKernels:
    def __getattr__(self, name):
        return lambda *args, **kwargs: 0


def train(run, callbacks=()):
    """The optimizers' compiled kernels work in place, so they are not built."""
    from deepspeed.ops import op_builder
    from deepspeed.runtime.zero import stage3, stage_1_and_2

    for builder in (op_builder.FusedAdamBuilder, op_builder.CPUAdamBuilder):
        builder.load = lambda *args, **kwargs: NoKernels()
    # Gradients are stale memory here, which must not count as an overflow and skip the step.
    stage3.is_invalid_grad_norm = stage_1_and_2.is_invalid_grad_norm = lambda norm: False
    for cls in (stage3.DeepSpeedZeroOptimizer_Stage3, stage_1_and_2.DeepSpeedZeroOptimizer):
        cls.has_overflow = partialmethod(lambda self, check, *a, **k: check(self, *a, **k) and False, cls.has_overflow)
    return emulated.train(run, callbacks)


def train_named(name):
    return train(RUNS[name])


if __name__ == "__main__":
    from tests.benchmarks import deepspeed_runs

    RECORDING.write_text(json.dumps(compare(RUNS, deepspeed_runs.train_named, (True,)), indent=1) + "\n")
