"""From the script's Trainer, once its setup hooks have run, to the printed plan and the exit status."""

from __future__ import annotations

import importlib.util
import itertools
import json
import warnings
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any, TextIO

import torch

from lightning_memsize._compat.classes import package_of
from lightning_memsize.callback import MemSizeCallback
from lightning_memsize.cli.hardware import Hardware
from lightning_memsize.cli.options import CommandError, Options
from lightning_memsize.cli.terminal import DOES_NOT_FIT, ERROR, FITS, progress
from lightning_memsize.data.scan import Scan
from lightning_memsize.data.workload import Workload, workload_of
from lightning_memsize.estimator import evaluate
from lightning_memsize.inputs.arguments import parse_precision
from lightning_memsize.inputs.devices import Device, check_device, resolve_target
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.report import show
from lightning_memsize.report.gpu_table import show_comparison
from lightning_memsize.report.messages import worst_batch
from lightning_memsize.result import Estimate
from lightning_memsize.search.batch_size import largest_batch
from lightning_memsize.search.fixes import advise

# A modest card, so that a forgotten --gpu errs towards "does not fit". It has bf16 and flash attention, as larger
# cards do, so the tensor figures hold for those too.
_ASSUMED_GPU = "L4"


def check_options(options: Options) -> None:
    """Refuse a wrong option before the script spends minutes loading its data."""
    try:
        for name in options.gpus:
            check_device(name)
        if options.precision:
            parse_precision(options.precision)
        if options.strategy:
            parallelism_of(options.strategy, options.devices or 1)
    except ValueError as error:
        raise CommandError(str(error)) from None
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--plot needs matplotlib, from the plot extra: pip install 'lightning-memsize[plot]'")


def plan(trainer: Any, hardware: Hardware, callback: MemSizeCallback | None, options: Options, stdout: TextIO) -> int:
    """`callback` is the script's own. Its settings are the defaults for the command's options."""
    module = trainer.lightning_module
    own = (callback or MemSizeCallback())._options  # noqa: SLF001
    notes = list(hardware.guesses)
    devices: list[Device] = [*options.gpus] or [own.device or hardware.device or _ASSUMED_GPU]
    if not (options.gpus or own.device or hardware.device):
        notes.insert(0, f"The script asks for a GPU and there is none here, so {_ASSUMED_GPU} is assumed. Use --gpu.")
    if own.resizes:
        notes.append(f'This is for the batch size as requested, before the callback\'s action="{own.action}".')
    if any(isinstance(each, package_of(trainer).callbacks.BatchSizeFinder) for each in trainer.callbacks):
        notes.append("This is for the batch size as requested. Lightning's batch size finder was not run.")
    try:
        targets = [resolve_target(device, _host_bytes(module), hardware.devices) for device in devices]
    except ValueError as error:
        raise CommandError(str(error)) from None
    with progress("Reading the data"), warnings.catch_warnings():
        # Lightning's loaders use torch calls that are deprecated, which is no news about this plan.
        warnings.simplefilter("ignore", FutureWarning)
        workload = workload_of(
            trainer,
            module,
            targets[0],
            budget=options.budget or own.budget,
            example_batch=own.example_batch,
            consume_streams=True,
            # Nothing will train, so a loader that the callback must leave alone may be read.
            scan=own.scan if own.scan.items else Scan(),
        )
    if options.batch_size and workload.batch_size is None:
        raise CommandError(f"--batch-size cannot be applied. {workload.unread or 'The batch holds no tensor.'}")
    notes += [workload.unread] if workload.unread else []
    workload = workload.replace(
        parallelism=hardware.parallelism, run_start_hooks=True, notes=(*notes, *workload.job.notes)
    )

    estimates, largest_batches = [], []
    for target in targets:
        on_target = workload.replace(target=target)
        if target.kind == "cpu" and workload.job.precision == "16-mixed":
            # As Lightning does on a CPU.
            on_target = on_target.replace(precision="bf16-mixed")
        estimates.append(_estimate(on_target, options, alone=len(targets) == 1))
        if len(targets) > 1:
            largest_batches.append(_largest(on_target, estimates[-1], options))

    with redirect_stdout(stdout):
        _print(estimates, largest_batches, options)
    stdout.flush()
    _save_pictures(estimates, options)
    verdicts = {estimate.fits for estimate in estimates}
    return DOES_NOT_FIT if False in verdicts else ERROR if None in verdicts else FITS


def _host_bytes(module: torch.nn.Module) -> int:
    tensors = itertools.chain(module.parameters(), module.buffers())
    return sum(
        tensor.numel() * tensor.element_size()
        for tensor in tensors
        if not torch.nn.parameter.is_lazy(tensor) and tensor.is_cpu
    )


def _estimate(workload: Workload, options: Options, *, alone: bool) -> Estimate:
    job = workload.at(options.batch_size) if options.batch_size else workload.job
    with progress(f"Tracing a step for {job.target.name}"):
        estimate = evaluate(job)
        if workload.main and workload.main.varies and estimate.method == "traced":
            first = evaluate(replace(job, batches=workload.main.batches(job.batch_size, first=True)))
            if first.method == "traced":
                estimate = replace(estimate, notes=(*estimate.notes, worst_batch(workload.main, estimate, first)))
    if options.advice or (estimate.fits is False and alone):
        with progress(f"Trying what would save memory on {job.target.name}"):
            return replace(estimate, advice=advise(job, estimate, workload))
    return estimate


def _largest(workload: Workload, estimate: Estimate, options: Options) -> int | None:
    with progress(f"Searching for the largest batch on {estimate.device}"):
        largest = largest_batch(workload, None if options.batch_size else estimate)
    if largest is not None:
        return largest.batch_size
    return 0 if estimate.method == "traced" and estimate.fits is False else None


def _print(estimates: list[Estimate], largest_batches: list[int | None], options: Options) -> None:
    if options.json and len(estimates) == 1:
        print(json.dumps(estimates[0].to_dict()))
    elif options.json:
        pairs = zip(estimates, largest_batches, strict=True)
        print(json.dumps([{**estimate.to_dict(), "largest_batch_size": largest} for estimate, largest in pairs]))
    elif len(estimates) == 1:
        show(estimates[0], options.layers, options.formulas)
    else:
        show_comparison(estimates, largest_batches, options.layers, options.formulas)


def _save_pictures(estimates: list[Estimate], options: Options) -> None:
    if options.plot is None:
        return
    for estimate in estimates:
        name = "".join(char if char.isalnum() else "-" for char in estimate.device)
        path = options.plot if len(estimates) == 1 else options.plot.with_stem(f"{options.plot.stem}-{name}")
        try:
            estimate.plot(path)
        except (OSError, ValueError) as error:
            raise CommandError(f"The picture could not be saved as {path}: {error}") from None
