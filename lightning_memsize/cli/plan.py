"""From a workload for each device to the printed plan and the exit status.

`rows_of` runs in the script's sealed process, and `show_plan` in the command's own.
"""

import importlib.util
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from rich.text import Text

from lightning_memsize.cli.options import CommandError, Options
from lightning_memsize.cli.terminal import DOES_NOT_FIT, ERROR, FITS
from lightning_memsize.inputs.arguments import parse_precision
from lightning_memsize.inputs.devices import check_device
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.isolation.channel import in_users_process
from lightning_memsize.isolation.time_limit import TimeLimit, is_out_of_time
from lightning_memsize.memory.analysis.snapshot import Snapshot, save_snapshot
from lightning_memsize.plan.estimator import Evaluation, evaluate
from lightning_memsize.plan.search.assessment import AdviceMode, Assessment, assess_without_advice, with_advice
from lightning_memsize.plan.search.limits import limits_of
from lightning_memsize.plan.search.worst_batch import with_rivals_ranked, with_tails
from lightning_memsize.plan.trainer.later_test import with_later_test
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.figures import Limits
from lightning_memsize.report.early import EarlyReport
from lightning_memsize.report.gpu_table import show_comparison, show_verdict_before_comparison
from lightning_memsize.report.lines import print_lines
from lightning_memsize.report.messages import CUT_SHORT
from lightning_memsize.report.printing import show
from lightning_memsize.report.progress import progress
from lightning_memsize.result import Estimate


class Row(NamedTuple):
    """The plan for one device."""

    estimate: Estimate
    limits: Limits | None
    """The largest batch and the other limits. They are searched for only if the table is to be shown."""
    snapshot: Snapshot | None = None
    printed_lines: int = 0
    """How many lines of its report have been printed already."""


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


def rows_of(workloads: list[Workload], options: Options) -> list[Row]:
    """Make the estimate for each workload's device, with the advice and the limits that the options ask for.

    Every verdict is found, and printed, before any of the slower parts.
    """
    with TimeLimit(options.time_limit).running():
        verdicts = [_verdict_of(workload, options) for workload in workloads]
        rows = [_row_of(verdict, options) for verdict in verdicts]
        return _with_limits(rows, verdicts) if options.table else rows


class _Verdict(NamedTuple):
    """One device's estimate, before its advice and its limits."""

    workload: Workload
    """The workload with its worst batches."""
    baseline: Evaluation
    """The estimate of that workload, from which the searches for limits start."""
    assessment: Assessment


def _verdict_of(workload: Workload, options: Options) -> _Verdict:
    with progress(f"Tracing a step for {workload.job.target.name}"):
        workload = with_tails(with_rivals_ranked(workload))
        job = workload.job
        if options.batch_size is not None:
            job = workload.at(options.batch_size)
        result = evaluate(job, replace(workload.options, wants_snapshot=options.snapshot is not None))
        assessment = assess_without_advice(result, workload)
    if options.table and not options.json:
        in_users_process(show_verdict_before_comparison, assessment.shown.with_final_verdict().estimate)
    return _Verdict(workload, result, assessment)


def _row_of(verdict: _Verdict, options: Options) -> Row:
    """Return a device's row with its advice, and no limits."""
    workload = verdict.workload
    early = EarlyReport()
    prints_early = not (options.table or options.json)
    with progress(f"Looking for what would save memory on {workload.job.target.name}"):
        advised = with_advice(verdict.assessment, workload, _when_to_advise(options), early if prints_early else None)
        advised = with_later_test(advised, workload.scan)
    return Row(advised.estimate, None, advised.snapshot, early.line_count)


def _with_limits(rows: list[Row], verdicts: list[_Verdict]) -> list[Row]:
    """Return the rows with the limits of each device that has a verdict."""
    known = [index for index, row in enumerate(rows) if row.estimate.fits is not None]
    with progress("Searching for the largest batch, the longest sample and the fewest devices"):
        found = limits_of([(verdicts[index].workload, verdicts[index].baseline) for index in known])
    if is_out_of_time():
        # A search that was cut short has found a size that fits, but not the largest.
        return [_cut_short(row) for row in rows]
    limits_by_index = dict(zip(known, found, strict=True))
    return [row._replace(limits=limits_by_index.get(index, Limits())) for index, row in enumerate(rows)]


def _cut_short(row: Row) -> Row:
    notes = tuple(dict.fromkeys([*row.estimate.notes, CUT_SHORT]))
    return row._replace(estimate=replace(row.estimate, notes=notes), limits=Limits())


def _when_to_advise(options: Options) -> AdviceMode:
    if options.advice:
        return "always"
    if options.table:
        return "never"
    return "if_short"


def show_plan(rows: list[Row], options: Options) -> int:
    """Print the plan, save its files, and return the exit status."""
    estimates = [row.estimate for row in rows]
    # Either every row has limits, or there is one row and it has none.
    limits = [row.limits for row in rows if row.limits is not None]
    if limits:
        _print_table(estimates, limits, options)
    else:
        _print_report(rows[0], options)
    _save_files(rows, options)
    return _exit_status(estimates)


def _print_table(estimates: list[Estimate], limits: list[Limits], options: Options) -> None:
    if options.json:
        pairs = zip(estimates, limits, strict=True)
        print(json.dumps([estimate.to_dict() | asdict(device_limits) for estimate, device_limits in pairs]))
    else:
        print_lines([Text()])  # This parts the table from the verdicts above it.
        show_comparison(estimates, limits, options.layers, options.formulas)


def _print_report(row: Row, options: Options) -> None:
    if options.json:
        print(json.dumps(row.estimate.to_dict()))
    else:
        show(row.estimate, options.layers, options.formulas, row.printed_lines)


def _save_files(rows: list[Row], options: Options) -> None:
    """Save the picture and the snapshot of each row, where the options ask for them."""
    for row in rows:
        if options.plot is not None:
            path = _path_for(row, options.plot, len(rows))
            try:
                row.estimate.plot(path)
            except (OSError, ValueError) as error:
                raise CommandError(f"The picture could not be saved as {path}: {error}") from None
        if options.snapshot is not None and row.snapshot is not None:
            path = _path_for(row, options.snapshot, len(rows))
            try:
                save_snapshot(row.snapshot, path)
            except OSError as error:
                raise CommandError(f"The snapshot could not be saved as {path}: {error}") from None


def _path_for(row: Row, path: Path, row_count: int) -> Path:
    """Return the file for one row. With several rows, each file's name ends in its device's."""
    if row_count == 1:
        return path
    device_name = "".join(char if char.isalnum() else "-" for char in row.estimate.device)
    return path.with_stem(f"{path.stem}-{device_name}")


def _exit_status(estimates: list[Estimate]) -> int:
    verdicts = {estimate.fits for estimate in estimates}
    if False in verdicts:
        return DOES_NOT_FIT
    if None in verdicts:
        return ERROR
    return FITS
