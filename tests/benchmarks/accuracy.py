"""Estimates against other people's measurements on real GPUs. It prints published_results.md.

    python -m tests.benchmarks.accuracy [PATTERN ...]

A pattern such as "xmem/*" picks rows by id. Some need the `accuracy` extra, and none a GPU or a download.
Each compiled row takes minutes.
"""

import argparse
import fnmatch
import json
import statistics
import sys
from dataclasses import dataclass
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

from lightning_memsize import Estimate
from lightning_memsize.plan.estimator import evaluate
from lightning_memsize.rehearsal.options import RehearsalOptions
from tests.benchmarks.sources import build

MIB = 2**20
ROWS = json.loads(Path(__file__).with_name("published.json").read_text())
PHASES = ("forward", "backward", "optimizer")


@dataclass(frozen=True)
class Result:
    row: dict
    estimate: Estimate

    @property
    def source(self):
        return self.row["id"].partition("/")[0]

    @property
    def allocated(self):
        return "allocated" in self.row["metric"]

    @property
    def compared(self):
        """An eager run that did not run out of memory."""
        return not self.row["compile"] and not self.row.get("oom")

    @property
    def estimated_bytes(self):
        if self.row["metric"] == "memory_allocated":
            return sum(self.estimate.timeline[-1].breakdown.values())
        if self.allocated:
            return self.estimate.peak_bytes
        context_bytes = self.row["also"]["cuda_context"] if self.row["metric"] == "nvml_used" else 0
        return self.estimate.reserved_bytes + context_bytes

    def error_of(self, size_bytes):
        return size_bytes / self.row["measured_bytes"] - 1

    @property
    def error(self):
        return self.error_of(self.estimated_bytes)

    @property
    def phase_errors(self):
        peaks = dict(self.row["also"])
        if "loss_peak" in peaks:  # Our forward phase includes the loss.
            peaks["forward_peak"] = max(peaks["forward_peak"], peaks["loss_peak"])
        return {
            name: self.estimate.phases[name] / peaks[f"{name}_peak"] - 1 for name in PHASES if f"{name}_peak" in peaks
        }


def rows_matching(*patterns):
    return [row for row in ROWS if any(fnmatch.fnmatchcase(row["id"], pattern) for pattern in patterns)]


def run(row):
    estimate = evaluate(build(row), RehearsalOptions(follows_compile="always")).estimate
    if estimate.method != "traced" or "compile" in estimate.overhead:
        raise RuntimeError(f"{row['id']}: {estimate.notes}")
    return Result(row, estimate)


def percent(error):
    return f"{round(error, 4) + 0.0:+.2%}"  # Adding zero turns -0.0 into 0.0.


def table(header, lines):
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines))


def spread(label, errors):
    worst = max(errors, key=abs)
    return [label, str(len(errors)), f"{statistics.median(map(abs, errors)):.2%}", percent(worst)]


def by_source(label, results):
    """Each source counts once in the median, so that one model in many variants does not decide it."""
    sources = {result.source for result in results}
    medians = [statistics.median(abs(each.error) for each in results if each.source == source) for source in sources]
    worst = max(results, key=lambda result: abs(result.error))
    return [label, str(len(results)), str(len(sources)), f"{statistics.median(medians):.2%}", percent(worst.error)]


def summary(results):
    eager = [result for result in results if result.compared]
    training = [result for result in eager if result.row["optimizer"]]
    groups = {
        "Whole training runs, allocated": [r for r in training if r.allocated],
        "Whole training runs, reserved or nvidia-smi": [r for r in training if not r.allocated],
        "Single layers and forward passes": [r for r in eager if not r.row["optimizer"]],
        "Compiled runs": [r for r in results if r.row["compile"]],
        "The same, against the eager estimate": [run({**r.row, "compile": None}) for r in results if r.row["compile"]],
    }
    lines = [by_source(label, group) for label, group in groups.items() if group]
    xmem = [result for result in eager if result.source == "xmem"]
    steps = [r for r in training if r.allocated and r.row["strategy"] == "single"]
    others = {
        "xMem's runs, with zero_grad before forward": [r.error for r in xmem],
        "The same, with zero_grad after forward": [run({**r.row, "clears_late": True}).error for r in xmem],
        "The same, by xMem": [r.error_of(r.row["also"]["xmem_estimate"]) for r in xmem],
        "The same, by DNNMem": [r.error_of(r.row["also"]["dnnmem_estimate"]) for r in xmem],
        "Training runs on one GPU, allocated": [r.error for r in steps],
    }
    for name in steps[0].estimate.formulas if steps else ():
        others[f"The same, by the rule `{name}`"] = [r.error_of(r.estimate.formulas[name]) for r in steps]
    compared = [spread(label, errors) for label, errors in others.items() if errors]
    return (
        table(["runs", "count", "sources", "median error", "worst error"], lines)
        + "\n\n"
        + table(["runs", "count", "median error", "worst error"], compared)
    )


def remarks(result):
    row = result.row
    if row.get("oom"):
        return f"ran out of memory, so a lower bound; estimated `fits={result.estimate.fits}`"
    if row["compile"]:
        return f"compiled with torch {row['torch'] or 'of an unknown release'}"
    if result.source == "xmem":
        return f"xMem {result.error_of(row['also']['xmem_estimate']):+.2%}"
    return ", ".join(f"{name} {percent(error)}" for name, error in result.phase_errors.items())


def details(source, results):
    lines = [
        [
            f"[{result.row['id'].partition('/')[2]}]({result.row['source_url']})"
            if not index
            else result.row["id"].partition("/")[2],
            result.row["grade"],
            "allocated" if result.allocated else "nvidia-smi" if "nvml" in result.row["metric"] else "reserved",
            f"{result.row['measured_bytes'] / MIB:,.1f}",
            f"{result.estimated_bytes / MIB:,.1f}",
            percent(result.error),
            remarks(result),
        ]
        for index, result in enumerate(results)
    ]
    return f"### {source}\n\n" + table(["run", "grade", "metric", "measured MiB", "estimated MiB", "error", ""], lines)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    patterns = parser.parse_args(arguments).patterns
    if not (rows := rows_matching(*patterns)):
        parser.error(f"no row's id matches {' '.join(patterns)}. Ids look like {ROWS[0]['id']}.")
    results = []
    for row in rows:
        results.append(run(row))
        print(f"{row['id']:52} {results[-1].error:+7.2%}  {remarks(results[-1])}", file=sys.stderr)
    print(f"Rehearsed with torch {version('torch')} and transformers {version('transformers')}.\n")
    print(summary(results))
    for source, group in groupby(results, key=lambda result: result.source):
        print("\n" + details(source, list(group)))


if __name__ == "__main__":
    main()
