"""Quantized weights, Triton kernels, tensor parallelism and the like, against the real libraries on the emulated GPU.

    python -m tests.benchmarks.libraries [PATTERN ...]

Each workload is estimated twice: by `estimate()` in a process without a GPU, and by the callback in the run itself.
"""

import fnmatch
import gc
import logging
import sys
import warnings

import lightning.pytorch as pl
import torch

from lightning_memsize import MemSizeCallback, MemSizeWarning, estimate
from tests.benchmarks.accuracy import percent, spread, table
from tests.libraries.workloads import WORKLOADS
from tests.null_gpu.one_rank import OneRank
from tests.null_gpu.server import Emulator
from tests.truth import QUIET, loader_of

CARD = "L4"


def offline(name):
    """The estimate for a named card."""
    run = WORKLOADS[name]()
    options = {"precision": run.precision, "stage": run.stage, "strategy": run.strategy(), "devices": run.ranks}
    return estimate(run.module, run.batch, device=CARD, **options)


def _run(name, callbacks):
    import tests.null_gpu.values  # noqa: F401

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", MemSizeWarning)
    run = WORKLOADS[name]()
    is_plugin = not isinstance(run.precision, str)
    trainer = pl.Trainer(
        **{**QUIET, "accelerator": "cuda"},
        devices=run.ranks,
        strategy=run.strategy(),
        precision=None if is_plugin else run.precision,
        plugins=[*[run.precision] * is_plugin, *([OneRank(run.ranks)] if run.mesh else [])],
        callbacks=callbacks,
        max_epochs=1,
        use_distributed_sampler=False,
        # A quantized weight cannot be used in inference mode.
        inference_mode=False,
    )
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    getattr(trainer, run.stage)(run.module, loader_of(run.batch, 6 if run.stage == "fit" else 2))


def true_peak(name):
    _run(name, [])
    return torch.cuda.max_memory_allocated()


def live(name):
    """The callback's estimate, in a run that then goes on to its end."""
    callback = MemSizeCallback(verbose=False)
    _run(name, [callback])
    return callback.estimate


def on_the_emulator(emulator, function, name):
    return emulator.call(function, name, card=CARD, count=4)


def main(patterns):
    names = [name for name in WORKLOADS if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or "*")]
    rows, errors = [], []
    with Emulator() as emulator:
        for name in names:
            truth = on_the_emulator(emulator, true_peak, name)
            results = offline(name), on_the_emulator(emulator, live, name)
            errors.append([result.peak_bytes / truth - 1 for result in results])
            rows.append([name, f"{truth / 2**20:,.1f}", *map(percent, errors[-1])])
            print(*rows[-1], file=sys.stderr)
    labels = ("estimate(), no GPU", "callback")
    print(table(["workload", "emulated peak, MiB", *labels], rows), end="\n\n")
    lines = [spread(*pair) for pair in zip(labels, zip(*errors, strict=True), strict=True)]
    print(table(["by", "count", "median error", "worst error"], lines))


if __name__ == "__main__":
    from tests.benchmarks import libraries  # So that its functions pickle under the module's own name.

    libraries.main(sys.argv[1:])
