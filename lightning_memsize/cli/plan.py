"""From the script's Trainer, once its setup hooks have run, to the printed plan and the exit status."""

import importlib.util
import json
import warnings
from contextlib import redirect_stdout
from functools import partial
from typing import Any, TextIO

from lightning_memsize._compat.classes import package_of
from lightning_memsize.callback import MemSizeCallback, options_of
from lightning_memsize.cli.hardware import Hardware
from lightning_memsize.cli.options import CommandError, Options
from lightning_memsize.cli.terminal import DOES_NOT_FIT, ERROR, FITS, progress
from lightning_memsize.data.scan import Scan
from lightning_memsize.data.workload import Workload, workload_of
from lightning_memsize.estimator import Evaluation, evaluate
from lightning_memsize.gpus import find_card
from lightning_memsize.inputs.arguments import parse_precision
from lightning_memsize.inputs.devices import Device, bytes_on_host, check_device, resolve_target
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.isolation.forking import apart
from lightning_memsize.report import show
from lightning_memsize.report.gpu_table import show_comparison
from lightning_memsize.report.sentences import sentence
from lightning_memsize.result import Estimate
from lightning_memsize.search.assessment import Advice, assess
from lightning_memsize.search.batch_size import largest_batch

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
    """Print the plan and return the exit status. The script's own `callback` gives the defaults."""
    own = options_of(callback or MemSizeCallback())
    notes = list(hardware.guesses)
    devices: list[Device] = [*_distinct(options.gpus)] or [own.device or hardware.device or _ASSUMED_GPU]
    if not (options.gpus or own.device or hardware.device):
        notes.insert(0, f"The script asks for a GPU and there is none here, so {_ASSUMED_GPU} is assumed. Use --gpu.")
    if own.resizes:
        notes.append(f'This is for the batch size as requested, before the callback\'s action="{own.action}".')
    if any(isinstance(each, package_of(trainer).callbacks.BatchSizeFinder) for each in trainer.callbacks):
        notes.append("This is for the batch size as requested. Lightning's batch size finder was not run.")
    try:
        targets = [
            resolve_target(device, bytes_on_host(trainer.lightning_module), hardware.devices) for device in devices
        ]
    except ValueError as error:
        raise CommandError(str(error)) from None
    with progress("Reading the data"), warnings.catch_warnings():
        # Lightning's loaders use torch calls that are deprecated, which is no news about this plan.
        warnings.simplefilter("ignore", FutureWarning)
        workload = workload_of(
            trainer,
            targets[0],
            budget=options.budget or own.budget,
            example_batch=own.example_batch,
            consume_streams=True,
            # Nothing will train, so a loader that the callback must leave alone may be read.
            scan=own.scan if own.scan.items else Scan(),
        )
    if options.batch_size and workload.batch_size is None:
        cause = sentence(workload.job.unread or "The batch holds no tensor.")
        raise CommandError(f"--batch-size cannot be applied. {cause}")
    workload = workload.replace(parallelism=hardware.parallelism, notes=(*notes, *workload.job.notes))
    workload = workload.replace(stands_alone=True, follows_compile="always")
    pairs = [apart(partial(_plan_for, workload.replace(target=each), options, len(targets) > 1)) for each in targets]
    estimates, largest_batches = [estimate for estimate, _ in pairs], [largest for _, largest in pairs]

    with redirect_stdout(stdout):
        _print(estimates, largest_batches, options)
    stdout.flush()
    _save_pictures(estimates, options)
    verdicts = {estimate.fits for estimate in estimates}
    return DOES_NOT_FIT if False in verdicts else ERROR if None in verdicts else FITS


def _plan_for(workload: Workload, options: Options, is_compared: bool) -> tuple[Estimate, int | None]:
    """For one device: the estimate and, if it is compared with others, the largest batch."""
    with progress(f"Tracing a step for {workload.job.target.name}"):
        result = evaluate(workload.at(options.batch_size) if options.batch_size else workload.job)
        advice: Advice = "always" if options.advice else "never" if is_compared else "if_short"
        estimate = assess(result, workload, advice).estimate
    return estimate, _largest(workload, result, options) if is_compared else None


def _distinct(names: list[str]) -> list[str]:
    """The first spelling of each device."""
    spellings: dict[object, str] = {}
    for name in names:
        spellings.setdefault(find_card(name) or "".join(name.lower().split()).removesuffix(":0"), name)
    return list(spellings.values())


def _largest(workload: Workload, known: Evaluation, options: Options) -> int | None:
    estimate = known.estimate
    with progress(f"Searching for the largest batch on {estimate.device}"):
        largest = largest_batch(workload, None if options.batch_size else known)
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
