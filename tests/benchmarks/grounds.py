"""Does a run that is told "Fits" survive what is in its own code and data? python -m tests.benchmarks.grounds

The runs are those of `surprises`, under "raise", with nothing hidden from the rehearsal and no other process. Each
trains at about the largest batch size that gets "Fits".
"""

import argparse
import os
import sys
from collections import Counter
from dataclasses import replace

import lightning.pytorch as pl

from lightning_memsize import MemSizeCallback, is_rehearsing
from lightning_memsize.monitor import window
from lightning_memsize.plan.trainer.outcome import Announcer
from tests.benchmarks import surprised_runs
from tests.benchmarks.accuracy import table
from tests.benchmarks.surprised_runs import BATCHES
from tests.null_gpu.server import Emulator

FIRST_SEED = 700_000
# Half of the runs with a long tail read no more samples than this, as if they were slow to load.
FEW_SAMPLES = 256


class StopsAtTheStart(pl.Callback):
    def on_fit_start(self, trainer, module):
        if not is_rehearsing():
            raise RuntimeError("stopped")


def at_size(surprise, size):
    run = surprise.run
    validation_size = min(run.validation_size, size)
    run = replace(run, batch_size=size, validation_size=validation_size, samples=size * BATCHES * run.ranks)
    return replace(surprise, run=run, is_hidden=False)


def attempt(surprise, scan_items, trains):
    """Return the estimate, and the error that ended the run or None."""
    # The other ranks do not exist, so there are no peaks of theirs to wait for.
    window._WAIT_SECONDS = window._LAST_WAIT_SECONDS = 0
    callback = MemSizeCallback(action="raise" if trains else "warn", verbose=False, scan_items=scan_items)
    # Advice takes long, and has no bearing on the verdict.
    Announcer.advice_wanted = lambda *_: "never"
    failure, _, _ = surprised_runs.fit(surprise, callback, *[StopsAtTheStart()] * (not trains))
    return callback.estimate, failure


def judge(emulator, surprise, scan_items):
    """Return the batch size, and what became of the run."""
    device = surprise.run.device
    fitting, too_large = 0, 4 * surprise.run.batch_size
    while too_large - fitting > max(fitting // 16, 1):
        size = round((max(fitting, 1) * too_large) ** 0.5)
        size = min(max(size, fitting + 1), too_large - 1)
        estimate, _ = emulator.call(attempt, at_size(surprise, size), scan_items, False, **device)
        fitting, too_large = (size, too_large) if estimate.fits else (fitting, size)
    # The callback that stops a run changes its plan a little, so the real one may still be refused.
    for size in range(fitting, 0, -1):
        estimate, failure = emulator.call(attempt, at_size(surprise, size), scan_items, True, **device)
        if estimate.fits:
            return size, "finished" if failure is None else failure.partition(":")[0]
    return 0, "never fits"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=48, help="how many seeds, of which a quarter are left out")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    options = parser.parse_args()
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # The allocator logs every retry.
    outcomes = Counter()
    with Emulator(__name__) as emulator:
        for seed in range(options.first_seed, options.first_seed + options.runs):
            surprise = surprised_runs.draw(seed)
            if surprise.kind == "another process":
                continue
            reads_few = surprise.kind == "long tail" and seed % 8 == 0
            size, outcome = judge(emulator, surprise, FEW_SAMPLES if reads_few else None)
            kind = surprise.kind + f", {FEW_SAMPLES} read" * reads_few
            outcomes[kind, outcome] += 1
            print(seed, kind, surprise.run.model, surprise.run.strategy, size, outcome, file=sys.stderr)
    print(table(["surprise", "outcome", "runs"], [[*key, str(count)] for key, count in sorted(outcomes.items())]))


if __name__ == "__main__":
    from tests.benchmarks import grounds  # So that its functions pickle under the module's own name.

    grounds.main()
