"""A workload's true peaks on the emulated GPU, and its two estimates: without a GPU, and in the run itself."""

import contextlib
import fnmatch
import gc
import logging
import time
import warnings

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback, MemSizeWarning, estimate, is_rehearsing
from tests.compiled.workloads import COMPILED
from tests.libraries.workloads import WORKLOADS
from tests.null_gpu.one_rank import OneRank
from tests.truth import QUIET

CARD = "L4"
ALL = WORKLOADS | COMPILED


def matching(names, patterns):
    return [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or "*")]


def on_the_emulator(emulator, function, *args):
    return emulator.call(function, *args, card=CARD, count=4)


def offline(name):
    """The estimate for a named card."""
    run = ALL[name]()
    options = {"precision": run.precision, "stage": run.stage, "strategy": run.strategy(), "devices": run.ranks}
    return estimate(run.module, run.batch, device=CARD, **options)


class Pause(pl.Callback):
    """NCCL's watchdog lets go of a bucket every 100 ms, and a step here takes less than a real one."""

    def on_train_batch_end(self, *args):
        time.sleep(0.25)


def _run(name, callbacks):
    import tests.null_gpu.values  # noqa: F401

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "(?!.*short by)", MemSizeWarning)
    run = ALL[name]()
    is_plugin = not isinstance(run.precision, str)
    trainer = pl.Trainer(
        **{**QUIET, "accelerator": "cuda"},
        devices=run.ranks,
        strategy=run.strategy(),
        precision=None if is_plugin else run.precision,
        plugins=[*[run.precision] * is_plugin, *([OneRank(run.ranks)] if run.ranks > 1 else [])],
        callbacks=[*callbacks, *[Pause()] * (run.replicas > 1)],
        max_epochs=1,
        use_distributed_sampler=False,
        # A quantized weight cannot be used in inference mode.
        inference_mode=False,
    )
    batches = ([*run.others, run.batch] * 6)[: 6 if run.stage == "fit" else 2]
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    getattr(trainer, run.stage)(run.module, DataLoader(batches, batch_size=None))


def truth(name):
    """The allocated and the reserved peak and the seconds of a run with nothing of ours in it, and no cache."""
    from torch._inductor.utils import fresh_cache

    started = time.perf_counter()
    with fresh_cache():
        _run(name, [])
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), time.perf_counter() - started


class Stop(pl.Callback):
    def on_train_start(self, trainer, module):
        if not is_rehearsing():
            raise StopIteration

    on_validation_start = on_train_start


def live(name, budget=None):
    """The callback's estimate. Under a `budget` the run is then stopped, and otherwise it goes on to its end."""
    callback = MemSizeCallback(verbose=False, budget=budget, advice=False)
    with contextlib.suppress(StopIteration):
        _run(name, [callback, *[Stop()] * bool(budget)])
    return callback.estimate
