"""Quantized weights, Triton kernels, tensor parallelism and the like, against the real libraries on the emulated GPU.

    python -m tests.benchmarks.libraries [PATTERN ...]

Each workload is estimated twice: by `estimate()` in a process without a GPU, and by the callback in the run itself.
It prints library_results.md.
"""

import sys

from tests.benchmarks.accuracy import percent, spread, table
from tests.benchmarks.emulated_runs import live, matching, offline, on_the_emulator, truth
from tests.libraries.workloads import WORKLOADS
from tests.null_gpu.server import Emulator

LABELS = ("estimate(), no GPU", "callback")


def errors_of(emulator, name):
    """The true peak, and the error of each estimate."""
    peak_bytes = on_the_emulator(emulator, truth, name)[0]
    results = [offline(name), on_the_emulator(emulator, live, name)]
    if "compile" in results[1].overhead:  # With room to spare, the callback keeps the eager figure.
        results[1] = on_the_emulator(emulator, live, name, peak_bytes)
    assert all(result.method == "traced" for result in results), [result.notes for result in results]
    return peak_bytes, [result.peak_bytes / peak_bytes - 1 for result in results]


def main(patterns):
    rows, errors = [], []
    with Emulator() as emulator:
        for name in matching(WORKLOADS, patterns):
            peak_bytes, pair = errors_of(emulator, name)
            errors.append(pair)
            rows.append([name, f"{peak_bytes / 2**20:,.1f}", *map(percent, pair)])
            print(*rows[-1], file=sys.stderr)
    lines = [spread(*pair) for pair in zip(LABELS, zip(*errors, strict=True), strict=True)]
    print(table(["by", "count", "median error", "worst error"], lines), end="\n\n")
    print(table(["workload", "emulated peak, MiB", *LABELS], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
