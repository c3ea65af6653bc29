"""Verdicts, notes and peaks for other people's libraries: python -m tests.benchmarks.third_party [PATTERN ...]

Each run trains twice on the CPU, with ample room: once under the profiler, for the true peak, and once with the
callback.
"""

import contextlib
import logging
import multiprocessing
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor

import lightning.pytorch as pl
import pytorch_lightning
import torch
from torch.utils._pytree import tree_leaves

from lightning_memsize import MemSizeCallback, MemSizeWarning
from tests.benchmarks.accuracy import percent, spread, table
from tests.benchmarks.emulated_runs import matching
from tests.truth import allocator_peak
from tests.zoo.library_runs import RUNS

OPTIONS = {"accelerator": "cpu", "devices": 1, "enable_progress_bar": False, "enable_model_summary": False}


def tensors_of(batch):
    """A batch may hold objects with attributes or slots, as a graph is."""
    for leaf in tree_leaves(batch):
        if torch.is_tensor(leaf):
            yield leaf
        else:
            names = [*getattr(leaf, "__dict__", ()), *getattr(leaf, "__slots__", ())]
            yield from filter(torch.is_tensor, (getattr(leaf, name, None) for name in names))


class TruePeak(pl.Callback, pytorch_lightning.Callback):
    """The module's tensors, and the most that the allocator hands out beyond them. The dataset is left out."""

    def setup(self, trainer, module, stage):
        self.stack = contextlib.ExitStack()
        storages = [tensor.untyped_storage() for tensor in (*module.parameters(), *module.buffers())]
        self.bytes = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        self.peak = self.stack.enter_context(allocator_peak())
        self.numpy_bytes = 0

    def on_train_batch_start(self, trainer, module, batch, index):
        """The allocator does not see tensors in NumPy's memory, whose storages cannot be resized."""
        in_numpy = sum(tensor.nbytes for tensor in tensors_of(batch) if not tensor.untyped_storage().resizable())
        self.numpy_bytes = max(self.numpy_bytes, in_numpy)

    def teardown(self, trainer, module, stage):
        self.stack.close()
        self.bytes += self.peak.bytes + self.numpy_bytes

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        return TruePeak, ()


def train(name, callback):
    logging.disable(logging.WARNING)
    pl.seed_everything(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        RUNS[name]({**OPTIONS, "callbacks": [callback]})


def true_peak(name):
    warnings.simplefilter("ignore")
    train(name, truth := TruePeak())
    return truth.bytes


def planned(name):
    """The callback's estimate, and its warnings."""
    callback = MemSizeCallback(verbose=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", MemSizeWarning)
        train(name, callback)
    return callback.estimate, [str(each.message) for each in caught if each.category is MemSizeWarning]


def in_a_fork(function, name):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, name).result()


def main():
    rows, errors, plain = [], [], 0
    for name in matching(RUNS, sys.argv[1:]):
        try:
            truth = in_a_fork(true_peak, name)
            estimate, warned = in_a_fork(planned, name)
        except Exception:
            print(name, traceback.format_exc(), file=sys.stderr)
            rows.append([name, "did not run", "", "", ""])
            continue
        remarks = [*estimate.notes, *warned]
        errors.append(estimate.peak_bytes / truth - 1)
        plain += bool(estimate.fits) and not remarks
        verdict = {True: "Fits", False: "Does not fit", None: "Cannot tell"}[estimate.fits]
        rows.append([name, verdict, str(len(remarks)), f"{truth / 2**20:,.0f}", percent(errors[-1])])
        print(*rows[-1], *(f"\n    {remark}" for remark in remarks), file=sys.stderr)
    print(table(["run", "verdict", "notes and warnings", "peak, MiB", "error"], rows))
    print(f'\n{plain} of {len(rows)} got "Fits" and nothing else.\n')
    print(table(["peak", "count", "median error", "worst error"], [spread("allocated", errors)]))


if __name__ == "__main__":
    from tests.benchmarks import third_party  # So that its functions pickle under the module's own name.

    third_party.main()
