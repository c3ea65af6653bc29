"""Compiled runs against the real `torch.compile` on the emulated GPU: python -m tests.benchmarks.compiled [PATTERN ...]

The estimate is `estimate()`'s, in a process without a GPU. Where lengths change it is the callback's, which reads the
loader. Its time is set against that of the real six steps, with empty caches. It prints compiled_results.md.
"""

import statistics
import sys
import time

from tests.benchmarks.accuracy import percent, spread, table
from tests.benchmarks.emulated_runs import live, matching, offline, on_the_emulator, truth
from tests.compiled.workloads import COMPILED
from tests.null_gpu.server import Emulator


def errors_of(emulator, name):
    """The true peak, the errors of the allocated and the reserved peak, and the share of the real run's time."""
    allocated_bytes, reserved_bytes, seconds = on_the_emulator(emulator, truth, name)
    started = time.perf_counter()
    result = on_the_emulator(emulator, live, name, allocated_bytes) if "changing" in name else offline(name)
    share = (time.perf_counter() - started) / seconds
    assert "compile" not in result.overhead, result.notes
    return allocated_bytes, result.peak_bytes / allocated_bytes - 1, result.reserved_bytes / reserved_bytes - 1, share


def main(patterns):
    rows, results = [], []
    with Emulator() as emulator:
        for name in matching(COMPILED, patterns):
            peak_bytes, allocated, reserved, share = errors_of(emulator, name)
            results.append((allocated, reserved, share))
            rows.append([name, f"{peak_bytes / 2**20:,.1f}", percent(allocated), percent(reserved), f"{share:.2f}"])
            print(*rows[-1], file=sys.stderr)
    allocated, reserved, shares = zip(*results, strict=True)
    times = ["time", str(len(shares)), f"{statistics.median(shares):.2f}", f"{max(shares):.2f}"]
    lines = [spread("allocated", allocated), spread("reserved", reserved), times]
    print(table(["", "count", "median", "worst"], lines), end="\n\n")
    print(table(["workload", "emulated peak, MiB", "allocated", "reserved", "time"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
