"""From a workload for each device to the printed plan and the exit status."""

import importlib.util
import json
from dataclasses import asdict

from lightning_memsize.cli.options import CommandError, Options
from lightning_memsize.cli.terminal import DOES_NOT_FIT, ERROR, FITS
from lightning_memsize.inputs.arguments import parse_precision
from lightning_memsize.inputs.devices import check_device
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.plan.estimator import evaluate
from lightning_memsize.plan.search.assessment import Advice, assess
from lightning_memsize.plan.search.limits import limits_of
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.figures import Limits
from lightning_memsize.report.gpu_table import show_comparison
from lightning_memsize.report.printing import show
from lightning_memsize.report.progress import progress
from lightning_memsize.result import Estimate

Row = tuple[Estimate, Limits | None]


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


def show_plan(rows: list[Row], options: Options) -> int:
    """Print the plan, save its pictures, and return the exit status."""
    _print(rows, options)
    _save_pictures([estimate for estimate, _ in rows], options)
    verdicts = {estimate.fits for estimate, _ in rows}
    return DOES_NOT_FIT if False in verdicts else ERROR if None in verdicts else FITS


def row_of(workload: Workload, options: Options) -> Row:
    name = workload.job.target.name
    with progress(f"Tracing a step for {name}"):
        job = workload.at(options.batch_size) if options.batch_size else workload.job
        result = evaluate(job, workload.options)
        advice: Advice = "always" if options.advice else "never" if options.table else "if_short"
        estimate = assess(result, workload, advice).estimate
    if not options.table:
        return estimate, None
    with progress(f"Searching for the largest batch, the longest sample and the fewest devices on {name}"):
        return estimate, Limits() if estimate.fits is None else limits_of(workload, result)


def _print(rows: list[Row], options: Options) -> None:
    estimates, limits = [estimate for estimate, _ in rows], [each for _, each in rows if each]
    if options.json and limits:
        print(json.dumps([estimate.to_dict() | asdict(each) for estimate, each in zip(estimates, limits, strict=True)]))
    elif options.json:
        print(json.dumps(estimates[0].to_dict()))
    elif limits:
        show_comparison(estimates, limits, options.layers, options.formulas)
    else:
        show(estimates[0], options.layers, options.formulas)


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
