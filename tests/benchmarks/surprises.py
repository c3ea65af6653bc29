"""Do runs with surprises reach their end, and at what cost? python -m tests.benchmarks.surprises [--runs N]

Each seeded run trains on an emulated GPU of its own. A plain loop then finds the fewest forward passes for its batches.
"""

import argparse
import math
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

from lightning_memsize import MemSizeCallback
from lightning_memsize.monitor import window
from tests.benchmarks import surprised_runs
from tests.benchmarks.accuracy import table
from tests.benchmarks.surprised_runs import BATCHES, KINDS, Surprise, draw, fewest_passes
from tests.benchmarks.verdicts import failures_from_now_on
from tests.null_gpu.server import Emulator

# The tests, and the work on the choice of micro-batches, use the seeds below these.
FIRST_SEED = 600_000


@dataclass(frozen=True)
class Result:
    surprise: Surprise
    failure: str | None
    passes: int
    """Those that failed count too."""
    fewest: float
    """Infinite if there is a batch of which not even one sample fits."""
    errors: int
    """How often a micro-batch ran out of memory."""


def scaled(surprise):
    # The other ranks do not exist, so there are no peaks of theirs to wait for.
    window._WAIT_SECONDS = window._LAST_WAIT_SECONDS = 0
    failures = failures_from_now_on()
    found = surprised_runs.fit(surprise, MemSizeCallback(action=surprise.run.action, verbose=False))
    return *found, len(failures)


def judge(emulator, seed):
    surprise = draw(seed)
    failure, batches, passes, errors = emulator.call(scaled, surprise, **surprise.run.device)
    fewest = emulator.call(fewest_passes, surprise, batches, **surprise.run.device)
    # The oracle leaves out DDP's first steps, and has no batches if the run was refused.
    singly = replace(surprise, run=replace(surprise.run, batch_size=1, validation_size=0, samples=BATCHES))
    if failure and emulator.call(surprised_runs.fit, singly, **surprise.run.device)[0]:
        fewest = math.inf
    return Result(surprise, failure, passes, fewest, errors)


def judge_all(seeds):
    results = []
    with Emulator(__name__) as emulator:
        for seed in seeds:
            results.append(result := judge(emulator, seed))
            run, figures = result.surprise.run, f"{result.passes} of {result.fewest}, {result.errors} errors"
            names = run.seed, result.surprise.kind, run.model, run.strategy, run.action, "varies" * run.varies
            print(*names, "->", figures, result.failure or "", file=sys.stderr)
    return results


def summary(results):
    groups = {
        "all": results,
        **{kind: [each for each in results if each.surprise.kind == kind] for kind in KINDS},
        "DDP": [each for each in results if each.surprise.run.ranks > 1],
    }
    rows = []
    for name, group in groups.items():
        possible = [each for each in group if each.failure is None or each.fewest < math.inf]
        finished = [each for each in possible if each.failure is None]
        ratios = [each.passes / each.fewest for each in finished if each.fewest < math.inf]
        figures = [f"{statistics.median(ratios):.2f}", f"{max(ratios):.2f}"] if ratios else ["", ""]
        counts = len(group), len(possible), len(finished), sum(each.errors > 0 for each in finished)
        rows.append([name, *map(str, counts), *figures])
    return table(["runs", "count", "one sample fits", "finished", "after an OOM", "median passes", "worst"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--jobs", type=int, default=1, help="how many runs go side by side")
    options = parser.parse_args()
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # The allocator logs every retry.
    seeds = range(options.first_seed, options.first_seed + options.runs)
    share = math.ceil(options.runs / options.jobs)
    with ProcessPoolExecutor(options.jobs) as pool:
        shares = pool.map(judge_all, (seeds[start : start + share] for start in range(0, options.runs, share)))
        print(summary([result for results in shares for result in results]))


if __name__ == "__main__":
    from tests.benchmarks import surprises  # So that its functions pickle under the module's own name.

    surprises.main()
