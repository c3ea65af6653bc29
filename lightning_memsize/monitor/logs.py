"""Writing windows, the report and the picture to the Trainer's loggers. docs/monitoring.md lists the keys."""

import importlib.util
import json
import os
import posixpath
import textwrap
from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize._compat.classes import is_a
from lightning_memsize.monitor.charts import Charts
from lightning_memsize.monitor.files import FOLDER, write_files
from lightning_memsize.monitor.guard import Guard
from lightning_memsize.monitor.wandb_rows import joining_next_row
from lightning_memsize.monitor.window import Window
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.report.picture import pixels_of
from lightning_memsize.result import Estimate
from lightning_memsize.units import MIB

_REPORT_KEY = "memsize/report"
_PICTURE_KEY = "memsize/timeline"
_BUDGET_KEY = "memsize/budget_mib"
_HEADROOM_KEY = "memsize/headroom_mib"
_HOST_HEADROOM_KEY = "memsize/host_headroom_mib"
_MICRO_BATCHES_KEY = "memsize/micro_batches"
_RECOVERIES_KEY = "memsize/recoveries"
_CHARTING = "Charting memory in TensorBoard"

# How much worse a size in MiB or a percentage must be to be logged a second time at one step.
_NOTABLE_CHANGE = 1


class LogWriter:
    """Writes one run's values to the Trainer's loggers. A logger that fails is reported once and then left out.

    Values go straight to the loggers, since `self.log` would change `callback_metrics` and the result of `validate()`.
    """

    def __init__(self, trainer: Trainer, guard: Guard) -> None:
        self._trainer = trainer
        self._guard = guard
        self._run_id = object()
        """Tells this run's steps from those of another run with the same logger."""
        self._logged_estimate: Estimate | None = None
        self._logged_choice: BatchChoice | None = None
        self._latest_step: int | None = None
        self._logged_at_latest_step: dict[str, float] = {}
        self._charts: dict[int, Charts] = {}
        """The charts of each TensorBoardLogger, by its id. The Trainer's loggers can change, as its Tuner's do."""

    def write_window(self, window: Window, step: int, estimate: Estimate | None, error_pct: float | None) -> None:
        """Log a window beside its prediction.

        Training and validation can both write at one step. The second write repeats a key only if its value is worse.
        """
        if step != self._latest_step:
            self._latest_step = step
            self._logged_at_latest_step = {}
        all_metrics = metrics_of(window, estimate, error_pct)
        metrics = {key: value for key, value in all_metrics.items() if self._is_new_or_worse(key, value)}
        self._logged_at_latest_step.update(metrics)
        if metrics:
            self._log(metrics, step)
            self._chart(window, step, estimate)

    def _chart(self, window: Window, step: int, estimate: Estimate | None) -> None:
        for logger in self._trainer.loggers:
            if is_a(logger, "TensorBoardLogger"):
                charts = self._charts.setdefault(id(logger), Charts(logger))
                self._guard.run(_CHARTING, charts.add, window, step, estimate)

    def _is_new_or_worse(self, key: str, value: float) -> bool:
        if key not in self._logged_at_latest_step:
            return True
        logged = self._logged_at_latest_step[key]
        if key in (_MICRO_BATCHES_KEY, _RECOVERIES_KEY):
            return value > logged
        if key in (_HEADROOM_KEY, _HOST_HEADROOM_KEY):
            return value < logged - _NOTABLE_CHANGE
        return value > logged + _NOTABLE_CHANGE

    def write_choice(self, choice: BatchChoice | None, step: int) -> None:
        """Log each chosen batch size once, since the hparams that Lightning logs keep the requested one."""
        if choice is None or choice == self._logged_choice:
            return
        self._logged_choice = choice
        accumulation = self._trainer.accumulate_grad_batches * choice.micro_batches
        self._log({"memsize/batch_size": choice.step_size, "memsize/accumulate_grad_batches": accumulation}, step)

    def _log(self, metrics: dict[str, float], step: int) -> None:
        for logger in self._trainer.loggers:
            # Each logger gets a dict of its own, which it may change.
            values = {key: float(value) for key, value in metrics.items()}
            self._guard.run(f"Logging memory to {type(logger).__name__}", self._log_to, logger, values, step)

    def _log_to(self, logger: Any, values: dict[str, float], step: int) -> None:
        with joining_next_row(logger, (self._run_id, step)):
            # The arguments are passed by name, as Lightning passes them.
            logger.log_metrics(metrics=values, step=step)

    def flush(self) -> None:
        """Have each logger save what it has buffered."""
        for logger in self._trainer.loggers:
            self._guard.run(f"Logging memory to {type(logger).__name__}", logger.save)
        self.close()

    def close(self) -> None:
        """Close the files of TensorBoard's charts."""
        for charts in self._charts.values():
            self._guard.run("Closing TensorBoard's charts of memory", charts.close)

    def write_report(self, estimate: Estimate | None, step: int) -> None:
        """Log an estimate's report and picture, unless that estimate was the last one logged."""
        if estimate is None or estimate is self._logged_estimate:
            return
        self._logged_estimate = estimate
        for logger in self._trainer.loggers:
            name = type(logger).__name__
            self._guard.run(f"Logging the memory report to {name}", _write_text, logger, estimate, step)
            self._guard.run(f"Logging the memory picture to {name}", _write_picture, logger, estimate, step)
        self._guard.run("Saving the memory plan", _write_plan, self._trainer, estimate)


def folder_beside_logs(trainer: Trainer) -> str | None:
    """Return the folder for our files in the first logger's that has one. Only rank zero knows a logger's version.

    `Trainer.log_dir` would broadcast.
    """
    for logger in trainer.loggers:
        if isinstance(log_dir := logger.log_dir, str | os.PathLike):
            return posixpath.join(os.fspath(log_dir), FOLDER)
    return None


def _write_plan(trainer: Trainer, estimate: Estimate) -> None:
    if (folder := folder_beside_logs(trainer)) is not None:
        write_files(folder, {f"plan-{estimate.stage}.json": json.dumps(estimate.to_dict()).encode()})


def metrics_of(window: Window, estimate: Estimate | None, error_pct: float | None) -> dict[str, float]:
    """Return the keys and values to log for a window and its prediction, with sizes in MiB."""
    metrics: dict[str, float] = {}
    for phase, peak_bytes in window.peaks.items():
        metrics[f"memsize/peak_mib/{phase}"] = peak_bytes / MIB
        if estimate is not None and phase in estimate.phases:
            metrics[f"memsize/predicted_mib/{phase}"] = estimate.phases[phase] / MIB
    if estimate is not None and estimate.budget_bytes:
        metrics[_BUDGET_KEY] = estimate.budget_bytes / MIB
    metrics["memsize/reserved_mib"] = window.reserved_bytes / MIB
    if window.headroom_bytes is not None:
        metrics[_HEADROOM_KEY] = window.headroom_bytes / MIB
    if window.host_rss_bytes:
        metrics["memsize/host_rss_mib"] = window.host_rss_bytes / MIB
    if window.host_headroom_bytes is not None:
        metrics["memsize/host_mib"] = window.host_bytes / MIB
        metrics["memsize/host_workers_mib"] = window.host_worker_bytes / MIB
        metrics[_HOST_HEADROOM_KEY] = window.host_headroom_bytes / MIB
    if window.micro_batches:
        metrics[_MICRO_BATCHES_KEY] = window.micro_batches
        metrics[_RECOVERIES_KEY] = window.recoveries
    if error_pct is not None:
        metrics["memsize/prediction_error_pct"] = error_pct
    return metrics


def _write_text(logger: Any, estimate: Estimate, step: int) -> None:
    """Log the report in the way that this logger takes text, if it has one."""
    if is_a(logger, "WandbLogger"):
        with joining_next_row(logger, None):
            logger.log_text(key=_REPORT_KEY, columns=["report"], data=[[estimate.report()]], step=step)
    elif is_a(logger, "MLFlowLogger"):
        logger.experiment.log_text(logger.run_id, estimate.report(), f"{_REPORT_KEY}.txt")
    elif is_a(logger, "CometLogger"):
        logger.experiment.log_text(estimate.report(), step=step, metadata={"key": _REPORT_KEY})
    elif is_a(logger, "LitLogger"):
        logger.log_metadata({_REPORT_KEY: estimate.report()})
    elif is_a(logger, "NeptuneLogger"):  # Only older releases of Lightning can build one.
        logger.experiment[_REPORT_KEY] = estimate.report()
    elif hasattr(getattr(logger, "experiment", None), "add_text"):
        # TensorBoard renders Markdown. The report is an indented code block, which no backticks in it can end.
        logger.experiment.add_text(_REPORT_KEY, textwrap.indent(estimate.report(), "    "), step)


def _write_picture(logger: Any, estimate: Estimate, step: int) -> None:
    if is_a(logger, "TensorBoardLogger") and estimate.timeline and importlib.util.find_spec("matplotlib"):
        logger.experiment.add_image(_PICTURE_KEY, pixels_of(estimate), step, dataformats="HWC")
