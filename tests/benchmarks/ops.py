"""The estimate of one op's training step against its allocated peak on an emulated GPU.

    python -m tests.benchmarks.ops [pattern] [--cards T4 H100] [--sweep | --forward-sweep] [--all]

It prints the rows outside the target and a summary for each card. The table fails if any row is outside.
"""

import argparse
import gc
import multiprocessing
import re
import statistics
import sys
import warnings
from functools import partial
from typing import NamedTuple

from tests.null_gpu.server import Emulator

LOWEST, HIGHEST = -2, 10
# What the emulator cannot tell, as (pattern of "card case precision", reason). These rows are printed, and left out
# of the figures. They may be too high, and still fail the table if they are too low.
MAY_BE_HIGH = (
    (r"\w+ optim.SparseAdam .*", "the number of distinct rows depends on values, and is zero here"),
    (r"\w+ to_sparse#.*", "the number of entries depends on values, and is whatever was in memory here"),
)


class Row(NamedTuple):
    name: str
    precision: str
    estimated_bytes: int
    peak_bytes: int
    traced: bool

    @property
    def error(self):
        return 100 * (self.estimated_bytes / self.peak_bytes - 1)

    def is_within(self, highest=HIGHEST):
        return self.traced and LOWEST <= self.error <= highest

    def __str__(self):
        sizes = f"{self.estimated_bytes / 2**20:9.1f} {self.peak_bytes / 2**20:9.1f} MiB"
        return f"{self.name:50} {self.precision:10} {sizes} {self.error:+7.1f}%{'' if self.traced else ' not traced'}"


def row_of(name, case, precision):
    from tests.benchmarks.ops_steps import compare

    result, peak_bytes = compare(case, precision)
    return Row(name, precision, result.peak_bytes, peak_bytes, result.method == "traced")


def _prepare():
    warnings.simplefilter("ignore")
    gc.collect()
    gc.freeze()


def _table(pattern):
    from tests.benchmarks.ops_steps import PRECISIONS
    from tests.benchmarks.ops_table import CASES

    _prepare()
    names = [name for name in CASES if re.search(pattern, name)]
    return [tuple(row_of(name, CASES[name], precision)) for name in names for precision in PRECISIONS], []


def _peak_rows(name, *, forward_only=False):
    from tests.benchmarks.ops_sweep import cases_of

    rows = []
    for label, case in cases_of(name, forward_only=forward_only).items():
        try:
            rows.append(tuple(row_of(label, case, "32-true")))
        except RuntimeError:  # The op checks values, which the emulator does not have.
            continue
    return rows


def _sweep_in_child(rows_of, names, connection):
    for name in names:
        connection.send(rows_of(name))


def forward_sweep(pattern):
    from tests.benchmarks.ops_sweep import all_ops

    return sweep(pattern, partial(_peak_rows, forward_only=True), all_ops())


def sweep(pattern, rows_of=_peak_rows, ops=None):
    """The rows, and the ops that have none. An op that crashes or stalls the emulator ends only a fork."""
    from tests.benchmarks.ops_sweep import differentiable_ops

    names, rows, left_out = [name for name in ops or differentiable_ops() if re.search(pattern, name)], [], []
    _prepare()
    while names:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=_sweep_in_child, args=(rows_of, names, theirs))
        child.start()
        theirs.close()
        while names:
            name, found = names.pop(0), None
            try:
                found = ours.recv() if ours.poll(20) else None
            except EOFError:
                found = None
            rows += found or []
            left_out += [] if found else [name]
            if found is None:
                break
        child.kill()
        child.join()
    return rows, left_out


def report(card, rows, show_all):
    """Print them, and say whether all are within the target."""
    counted, missed = [], []
    for row in rows:
        label = f"{card} {row.name} {row.precision}"
        reason = next((reason for pattern, reason in MAY_BE_HIGH if re.fullmatch(pattern, label)), None)
        is_within = row.is_within(float("inf") if reason else HIGHEST)
        counted += [] if reason else [row.error]
        missed += [] if is_within else [row]
        if show_all or reason or not is_within:
            print(f"{card:5} {row}" + (f"  (left out: {reason})" if reason else ""))
    if counted:
        low, high = sum(error < LOWEST for error in counted), sum(error > HIGHEST for error in counted)
        print(
            f"{card}: {len(counted)} rows, {sum(abs(error) <= 2 for error in counted)} within 2%, {low} too low, "
            f"{high} too high, {sum(not row.traced for row in rows)} not traced. Median size of error "
            f"{statistics.median(map(abs, counted)):.2f}%, worst {min(counted):+.1f}% and {max(counted):+.1f}%.",
            flush=True,
        )
    return not missed


def main():
    from tests.benchmarks import ops  # The emulator's process cannot import functions of __main__.

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose names match")
    parser.add_argument("--cards", nargs="+", default=["T4", "A100", "H100"])
    parser.set_defaults(rows=ops._table)
    for flag, rows, description in (
        ("--sweep", ops.sweep, "torch's own list of ops; needs expecttest"),
        ("--forward-sweep", ops.forward_sweep, "the same with no backward, and with the ops that have none"),
    ):
        parser.add_argument(flag, dest="rows", action="store_const", const=rows, help=description)
    parser.add_argument("--all", action="store_true", help="print every row")
    options, passed = parser.parse_args(), True
    with Emulator() as emulator:
        for card in options.cards:
            rows, left_out = emulator.call(options.rows, options.pattern, card=card)
            passed &= report(card, [Row(*row) for row in rows], options.all)
            if left_out:
                print(f"{len(left_out)} ops have no case that runs here: {' '.join(left_out)}")
    return 0 if passed or options.rows is not ops._table else 1


if __name__ == "__main__":
    sys.exit(main())
