"""Estimates against the CPU allocator's own events over a real `Trainer.fit`: the tables of cpu_results.md.

python -m tests.benchmarks.cpu_accuracy [--seeds N]
"""

import argparse
import logging
import warnings

import torch

from tests.benchmarks.accuracy import percent, spread, table
from tests.rehearsal.kernels.cpu_cases import CASES
from tests.rehearsal.kernels.cpu_random import FAMILIES, random_run

VARIANTS = {
    "fp32": {},
    "accumulation, clipping, validation": {"accumulate_grad_batches": 3, "gradient_clip_val": 1.0, "validate": True},
    "bf16-mixed": {"precision": "bf16-mixed"},
}


def named():
    for name, build in CASES.items():
        case = build()
        errors = [percent(case.error(**options)) if case.takes(options) else "" for options in VARIANTS.values()]
        yield [name, f"{case.real_bytes() / 2**20:.1f}", *errors]


def drawn(seeds):
    for family in FAMILIES:
        errors = [case.error(**options) for case, options in (random_run(family, seed) for seed in seeds)]
        yield [*spread(family, errors), str(sum(abs(error) > 0.03 for error in errors))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=40, help="random models of each family")
    # The tests, and the work on the rules, use the seeds below these.
    seeds = range(100_000, 100_000 + parser.parse_args().seeds)
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads\n")
    print(table(["model", "measured MiB", *VARIANTS], named()), end="\n\n", flush=True)
    print(table(["family", "count", "median error", "worst error", "beyond 3%"], drawn(seeds)))


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    main()
