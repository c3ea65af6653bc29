"""From a workload for each device to the printed plan and the exit status."""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict, fields
from functools import partial
from typing import TextIO

from lightning_memsize.cli.options import CommandError, Options
from lightning_memsize.cli.terminal import DOES_NOT_FIT, ERROR, FITS
from lightning_memsize.data.workload import Workload
from lightning_memsize.estimator import evaluate
from lightning_memsize.inputs.arguments import parse_precision
from lightning_memsize.inputs.devices import check_device
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.isolation.forking import apart
from lightning_memsize.progress import progress
from lightning_memsize.records.figures import Limits
from lightning_memsize.report import show
from lightning_memsize.report.gpu_table import show_comparison
from lightning_memsize.result import Estimate
from lightning_memsize.search.assessment import Advice, assess
from lightning_memsize.search.limits import limits_of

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


def plan(workloads: list[Workload], options: Options, stdout: TextIO, anew: Callable[[int], Row] | None) -> int:
    """Print the plan and return the exit status. `anew` plans all devices but the first, by their positions."""
    has_table = options.table or len(workloads) > 1
    rows = []
    for position, workload in enumerate(workloads):
        work = partial(_row_of, workload, options, has_table)
        # A loop of the script's own is rehearsed in forks anyway.
        rows.append(anew(position) if anew and position else work() if workload.job.own_loop else apart(work))
    with redirect_stdout(stdout):
        _print(rows, options)
    stdout.flush()
    _save_pictures([estimate for estimate, _ in rows], options)
    verdicts = {estimate.fits for estimate, _ in rows}
    return DOES_NOT_FIT if False in verdicts else ERROR if None in verdicts else FITS


def _row_of(workload: Workload, options: Options, has_table: bool) -> Row:
    name = workload.job.target.name
    with progress(f"Tracing a step for {name}"):
        result = evaluate(workload.at(options.batch_size) if options.batch_size else workload.job)
        advice: Advice = "always" if options.advice else "never" if has_table else "if_short"
        estimate = assess(result, workload, advice).estimate
    if not has_table:
        return estimate, None
    with progress(f"Searching for the largest batch, the longest sample and the fewest devices on {name}"):
        return estimate, Limits() if estimate.fits is None else limits_of(workload, result)


def run_anew(options: Options, environment: dict[str, str], folder: str, position: int) -> Row:
    """Plan one device in a process of its own, where the script is shown that one."""
    command = [sys.executable, "-m", "lightning_memsize", "--only", str(position), "--json", "--table", *options.argv]
    output = subprocess.run(command, env=environment, cwd=folder, stdout=subprocess.PIPE, check=False).stdout
    if not output:
        raise CommandError("the script could not be planned for one of the devices, for the reason above.")
    (row,) = json.loads(output)
    limits = {field.name: row.pop(field.name) for field in fields(Limits)}
    return Estimate.from_dict(row), Limits(**limits)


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
    if options.plot is None or options.only is not None:
        return
    for estimate in estimates:
        name = "".join(char if char.isalnum() else "-" for char in estimate.device)
        path = options.plot if len(estimates) == 1 else options.plot.with_stem(f"{options.plot.stem}-{name}")
        try:
            estimate.plot(path)
        except (OSError, ValueError) as error:
            raise CommandError(f"The picture could not be saved as {path}: {error}") from None
