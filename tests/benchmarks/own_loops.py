"""Scripts with loops of their own: the command's plan beside the same script on the emulated GPU.

python -m tests.benchmarks.own_loops [name ...]
"""

import io
import json
import os
import runpy
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.null_gpu.one_rank import OneRank
from tests.null_gpu.server import Emulator

LOOPS = Path(__file__).parents[1] / "cli" / "loops"
CARD = "L4"


class Row(NamedTuple):
    script: str
    arguments: str = ""
    ranks: int = 0
    """As under torchrun."""


ROWS = {
    "plain": Row("classifier"),
    "autocast and a scaler": Row("classifier", "amp"),
    "accumulation": Row("classifier", "accumulate"),
    "data on the GPU": Row("classifier", "data_on_gpu"),
    "DataParallel on one GPU": Row("classifier", "data_parallel"),
    "validation before training": Row("classifier", "baseline"),
    "large validation batch": Row("classifier", "large_validation"),
    "the same, after 20 steps": Row("classifier", "large_validation by_steps"),
    "collected validation outputs": Row("classifier", "collect"),
    "kept training outputs": Row("classifier", "keep"),
    "GAN": Row("gan"),
    "Fabric": Row("language", "fabric 32-true auto"),
    "Fabric, 16-mixed": Row("language", "fabric 16-mixed auto"),
    "Fabric, bf16-true": Row("language", "fabric bf16-true auto"),
    "Fabric, DDP": Row("language", "fabric bf16-mixed ddp", 2),
    "Fabric, FSDP": Row("language", "fabric bf16-mixed fsdp", 4),
    "transformers' Trainer": Row("language", "transformers"),
    "torchrun, DDP": Row("language", "torchrun", 2),
    "torchrun, FSDP": Row("language", "torchrun fsdp", 4),
    "torchrun, FSDP2": Row("language", "torchrun fsdp2", 4),
}


def command_of(row):
    return [str(LOOPS / f"{row.script}.py"), *row.arguments.split()]


def real_peak(command, ranks=0):
    """Call it on the emulated GPU."""
    if ranks:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
        OneRank(ranks)
        # NCCL's watchdog lets go of DDP's first bucket within 100 ms, and a step here takes less than a real one.
        register_optimizer_step_post_hook(lambda *_: time.sleep(0.12))
    sys.argv, os.environ["USE_HUB_KERNELS"] = command, "NO"  # The plan is for transformers' own layers.
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        os.chdir(folder)
        runpy.run_path(command[0], run_name="__main__")
    return torch.cuda.max_memory_allocated()


def planned(command, ranks=0, *options):
    from lightning_memsize.cli import main

    with redirect_stdout(out := io.StringIO()):
        main(["--json", "--gpu", CARD, *(["--devices", str(ranks)] if ranks else []), *options, *command])
    return json.loads(out.getvalue())


def error_of(row, emulator):
    plan = planned(command_of(row), row.ranks)
    peak_bytes = emulator.call(real_peak, command_of(row), row.ranks, card=CARD, count=row.ranks or 1)
    return plan["peak_bytes"] / peak_bytes - 1, plan


def main(names):
    errors = []
    with Emulator() as emulator, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in names or ROWS:
            error, plan = error_of(ROWS[name], emulator)
            errors.append(abs(error))
            print(f"{name:<30} {error:+7.2%}  {plan['strategy']}, {plan['precision']}", *plan["notes"], flush=True)
    print(f"median {statistics.median(errors):.2%}, worst {max(errors):.2%}")


if __name__ == "__main__":
    from tests.benchmarks import own_loops  # Under its own name, by which the emulator finds `real_peak`.

    own_loops.main(sys.argv[1:])
