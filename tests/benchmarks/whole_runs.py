"""The recorder's cases as whole `Trainer.fit` runs on the emulated GPU: python -m tests.benchmarks.whole_runs

It takes every case but the recurrent ones, since the emulator has no cuDNN to run them.
"""

import logging
import sys
import warnings

from lightning_memsize import estimate
from tests.benchmarks import gpu_truth
from tests.benchmarks.accuracy import percent, spread, table
from tests.benchmarks.gpu_cases import CASES
from tests.null_gpu.server import Emulator

CARDS = ("L4", "H100")
NAMES = [name for name in CASES if not name.startswith(("lstm", "gru"))]


def errors_of(name):
    import tests.null_gpu.values  # noqa: F401

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    case = CASES[name]
    module, batch = case.build(tiny=False)
    result = estimate(module, batch, device="cuda", precision=case.precision, accumulate_grad_batches=case.accumulate)
    measured = gpu_truth.measure(gpu_truth.CudaMeter(), case, module, batch)
    return [getattr(result, field) / measured[field] - 1 for field in ("peak_bytes", "reserved_bytes")]


def main():
    errors = []
    with Emulator() as emulator:
        for card in CARDS:
            for name in NAMES:
                errors.append(emulator.call(errors_of, name, card=card))
                print(card, name, *map(percent, errors[-1]), file=sys.stderr)
    lines = [
        spread(label, column)
        for label, column in zip(("allocated", "reserved"), zip(*errors, strict=True), strict=True)
    ]
    print(table(["peak", "count", "median error", "worst error"], lines))


if __name__ == "__main__":
    from tests.benchmarks import whole_runs  # So that its functions pickle under the module's own name.

    whole_runs.main()
