"""Does a run survive the batch size that was chosen for it? python -m tests.benchmarks.verdicts [--runs N]

Each seeded run trains on an emulated GPU of its own, with "maximize" or "scale". Runs without the callback then look
for the largest size that survives: by bisection to 3%, or for a batch that is cut among its fewer micro-batches.
"""

import argparse
import math
import os
import statistics
import sys
from dataclasses import dataclass, replace

from lightning_memsize import MemoryBudgetError, MemSizeCallback
from lightning_memsize.micro_batches.chooser import Chooser
from lightning_memsize.monitor import window
from tests.benchmarks import random_runs
from tests.benchmarks.accuracy import table
from tests.benchmarks.random_runs import Run, draw, survives
from tests.null_gpu.server import Emulator

# The tests, and the work on the model, use the seeds below these.
FIRST_SEED = 300_000
RESOLUTION = 1.03


@dataclass(frozen=True)
class Result:
    run: Run
    fits: bool | None
    survived: bool
    chosen: int | None
    validation_size: int
    note: str
    largest: int | None = None
    recovered: bool = False
    """Whether it ran out of memory on the way, and went on."""


def failures_from_now_on():
    """Return a list that gets an entry for each micro-batch that runs out of memory in this process.

    The allocator's own count also has the errors after which torch has settled for a smaller workspace of cuDNN's.
    """
    failures, record_failure = [], Chooser.record_failure

    def counting(chooser, load, *args, **kwargs):
        failures.append(load)
        record_failure(chooser, load, *args, **kwargs)

    Chooser.record_failure = counting
    return failures


def planned(run):
    # The other ranks do not exist, so there are no peaks of theirs to wait for.
    window._WAIT_SECONDS = window._LAST_WAIT_SECONDS = 0
    callback, recoveries = MemSizeCallback(action=run.action, verbose=False), failures_from_now_on()
    try:
        survived, module = random_runs.fit(run, callback)
    except MemoryBudgetError as error:
        return Result(run, False, False, None, run.validation_size, str(error))
    estimate = callback.estimate
    result = Result(run, estimate.fits, survived, estimate.batch_size, module.validation_size, " ".join(estimate.notes))
    return replace(result, recovered=survived and bool(recoveries))


def largest_that_survives(emulator, result):
    run = replace(result.run, validation_size=result.validation_size)
    is_cut = run.action == "scale" or result.chosen < run.batch_size

    def survives_at(size):
        accumulate = run.accumulate * (math.ceil(run.batch_size / size) if is_cut else 1)
        return emulator.call(survives, replace(run, batch_size=size, accumulate=accumulate), **run.device)

    low = result.chosen
    if is_cut:
        sizes = {math.ceil(run.batch_size / count) for count in range(1, run.batch_size + 1)}
        for size in sorted(size for size in sizes if size > low):
            if not survives_at(size):
                break
            low = size
        return low
    most = -(-run.samples // run.ranks)
    while low < most and survives_at(high := min(int(low * 1.25) + 1, most)):
        low = high
    while low < most and high > max(low * RESOLUTION, low + 1):
        low, high = (middle, high) if survives_at(middle := (low + high) // 2) else (low, middle)
    return low


def judge(emulator, seed, *, search=True):
    run = draw(seed)
    result = emulator.call(planned, run, **run.device)
    if search and result.fits and result.survived:
        return replace(result, largest=largest_that_survives(emulator, result))
    return result


def summary(results):
    groups = {
        "all": results,
        **{f'"{action}"': [each for each in results if each.run.action == action] for action in ("maximize", "scale")},
        "changing lengths": [each for each in results if each.run.varies],
        **{name: [each for each in results if each.run.strategy == name] for name in ("ddp", "fsdp", "fsdp2")},
    }
    rows = []
    for name, group in groups.items():
        fitting = [each for each in group if each.fits]
        shares = [each.chosen / each.largest for each in fitting if each.largest]
        figures = [f"{statistics.median(shares):.0%}", f"{min(shares):.0%}"] if shares else ["", ""]
        counts = (
            len(group),
            len(fitting),
            sum(each.recovered for each in fitting),
            sum(not each.survived for each in fitting),
        )
        rows.append([name, *map(str, counts), *figures])
    return table(
        ["runs", "count", '"Fits"', "then recovered", "then died", "median share of the largest", "lowest"], rows
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--no-search", action="store_true", help="only check that the chosen size survives")
    options = parser.parse_args()
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # The allocator logs every retry.
    results = []
    with Emulator(__name__) as emulator:
        for seed in range(options.first_seed, options.first_seed + options.runs):
            results.append(result := judge(emulator, seed, search=not options.no_search))
            outcome = "OUT OF MEMORY" if result.fits and not result.survived else "" if result.fits else result.note
            print(*vars(result.run).values(), "->", result.chosen, "of", result.largest, outcome, file=sys.stderr)
    print(summary(results))


if __name__ == "__main__":
    from tests.benchmarks import verdicts  # So that its functions pickle under the module's own name.

    verdicts.main()
