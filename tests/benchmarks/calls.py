"""The rules for cuDNN and cuFFT against recordings of single calls: python -m tests.benchmarks.calls [FILE ...]

`record_calls` writes the files, and the default is all in recordings/. A pass's figure is the most that it has
allocated at once, its results included. With --misses, each pass that is off by more than 2% and 1 MiB is printed.
"""

import argparse
import dataclasses
import gzip
import itertools
import json
import statistics
from pathlib import Path
from typing import NamedTuple

import torch

from lightning_memsize import GPU
from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import Alloc, Free
from lightning_memsize.rehearsal.rehearse import rehearse
from tests.benchmarks import library_calls
from tests.benchmarks.accuracy import table

RECORDINGS = sorted(Path(__file__).parent.glob("recordings/*.json.gz"))
MIB = 2**20
# A tensor of this many bytes is made before and after each pass, to mark it in the trace.
MARK_BYTES = 7717
CALLS_IN_A_REHEARSAL = 50


class Pass(NamedTuple):
    seed: int
    call: dict
    name: str
    recorded: list[int]
    rehearsed: list[int]

    @property
    def excess_bytes(self):
        return peak_of(self.rehearsed) - peak_of(self.recorded)

    @property
    def error(self):
        """As a share of the recorded peak, or of 1 MiB where that is less."""
        return self.excess_bytes / max(peak_of(self.recorded), MIB)

    @property
    def is_missed(self):
        return abs(self.error) > 0.02 and abs(self.excess_bytes) > MIB


def peak_of(sizes):
    return max(itertools.accumulate(sizes, initial=0))


def load(path):
    return json.loads(gzip.decompress(Path(path).read_bytes()))


def target_of(recording):
    gpu = GPU(*(recording[key] for key in ("name", "total_bytes", "capability", "multiprocessors")))
    release = tuple(int(part) for part in recording["torch"].split(".")[:2])
    return dataclasses.replace(resolve_target(gpu), torch_version=release, cudnn_version=recording["cudnn"])


def rehearsed_sizes(kind, calls, target):
    """Return the sizes that each pass of these calls allocates in a rehearsal, as `record_calls` writes them."""

    def run_all(model, batch):
        # As in the recording, cuBLAS has its workspaces already.
        torch.autograd.grad(model(batch).sum(), model.weight)
        for call in calls:
            with library_calls.settings_of(call):
                for run in library_calls.passes_of(kind, call, "cuda").values():
                    torch.empty(MARK_BYTES, dtype=torch.uint8, device="cuda")
                    result = run()
                    torch.empty(MARK_BYTES, dtype=torch.uint8, device="cuda")
                    del result
        return model(batch).sum()

    trace = rehearse(Job(torch.nn.Linear(8, 8), (torch.ones(8, 8),), target, loss_fn=run_all))
    assert trace.failure is None, trace.failure
    parts = [[]]
    for event in trace.events:
        if isinstance(event, Alloc | Free) and event.block.size_bytes != MARK_BYTES:
            parts[-1].append(event.block.size_bytes if isinstance(event, Alloc) else -event.block.size_bytes)
        elif isinstance(event, Alloc):
            parts.append([])
    return parts[1::2]


def passes_in(recording, most_calls=None):
    entries = [entry for entry in recording["calls"] if "error" not in entry][:most_calls]
    passes = []
    for start in range(0, len(entries), CALLS_IN_A_REHEARSAL):
        some = entries[start : start + CALLS_IN_A_REHEARSAL]
        rehearsed = iter(rehearsed_sizes(recording["kind"], [entry["call"] for entry in some], target_of(recording)))
        for entry in some:
            passes += [Pass(entry["seed"], entry["call"], *each, next(rehearsed)) for each in entry["passes"].items()]
    return [each for each in passes if each.name != "gradient"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, default=RECORDINGS)
    parser.add_argument("--misses", action="store_true")
    options = parser.parse_args()
    rows = []
    for path in options.files:
        recording = load(path)
        passes = passes_in(recording)
        missed = [each for each in passes if each.is_missed]
        for each in missed if options.misses else ():
            print(each.seed, each.name, *each.call.values(), f"{each.error:+.0%}", each.recorded, each.rehearsed)
        errors = [each.error for each in passes]
        low = sum(each.error < 0 for each in missed)
        card = recording["name"] + ", emulated" * recording["emulated"]
        figures = f"{statistics.median(map(abs, errors)):.2%}", f"{min(errors):+.0%}, {max(errors):+.0%}"
        rows.append([recording["kind"], card, str(len(passes)), str(low), str(len(missed) - low), *figures])
    print(table(["calls", "GPU", "passes", "too low", "too high", "median error", "worst errors"], rows))


if __name__ == "__main__":
    main()
