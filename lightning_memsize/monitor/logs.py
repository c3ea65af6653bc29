"""Writes windows, the report and the picture to the Trainer's loggers. docs/monitoring.md lists the keys."""

import importlib.util
import os
import textwrap
from contextlib import closing
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer

from lightning_memsize._compat.classes import is_a
from lightning_memsize.monitor.guard import Guard
from lightning_memsize.monitor.wandb_rows import joining_next_row
from lightning_memsize.monitor.window import Window
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.trace import PHASES
from lightning_memsize.report.picture import pixels_of
from lightning_memsize.result import Estimate
from lightning_memsize.units import MIB

_REPORT = "memsize/report"
_PICTURE = "memsize/timeline"
_BUDGET = "memsize/budget_mib"
_HEADROOM = "memsize/headroom_mib"
_MICRO_BATCHES, _RECOVERIES = "memsize/micro_batches", "memsize/recoveries"


class Logs:
    """Writes straight to the loggers, since `self.log` would change `callback_metrics` and `validate()`'s result."""

    def __init__(self, trainer: Trainer, guard: Guard) -> None:
        self._trainer = trainer
        self._guard = guard
        self._reported: Estimate | None = None
        self._chosen: BatchChoice | None = None
        self._run = object()
        self._step = -1
        self._written: dict[str, float] = {}

    def write(self, window: Window, step: int, estimate: Estimate | None, error_pct: float | None) -> None:
        metrics = metrics_of(window, estimate, error_pct)
        if step != self._step:
            self._step, self._written = step, {}
        # Training and validation can both write at one step. The second repeats a key only to make it worse.
        metrics = {key: value for key, value in metrics.items() if self._is_news(key, value)}
        self._written.update(metrics)
        self._log(metrics, step)

    def _is_news(self, key: str, value: float) -> bool:
        if key not in self._written:
            return True
        if key in (_MICRO_BATCHES, _RECOVERIES):
            return value > self._written[key]
        return value < self._written[key] - 1 if key == _HEADROOM else value > self._written[key] + 1

    def write_choice(self, choice: BatchChoice | None, step: int) -> None:
        """Log the chosen batch size once, since the hparams that Lightning logs keep the requested one."""
        if choice is None or choice == self._chosen:
            return
        self._chosen = choice
        accumulation = self._trainer.accumulate_grad_batches * choice.micro_batches
        self._log({"memsize/batch_size": choice.step_size, "memsize/accumulate_grad_batches": accumulation}, step)

    def _log(self, metrics: dict[str, float], step: int) -> None:
        for logger in self._trainer.loggers if metrics else ():
            values = {key: float(value) for key, value in metrics.items()}
            self._guard.run(f"Logging memory to {type(logger).__name__}", self._log_to, logger, values, step)

    def _log_to(self, logger: Any, values: dict[str, float], step: int) -> None:
        with joining_next_row(logger, (self._run, step)):
            logger.log_metrics(metrics=values, step=step)  # By name, as Lightning calls it.

    def flush(self) -> None:
        for logger in self._trainer.loggers:
            self._guard.run(f"Logging memory to {type(logger).__name__}", logger.save)

    def write_report(self, estimate: Estimate | None, step: int) -> None:
        if estimate is None or estimate is self._reported:
            return
        is_first, self._reported = self._reported is None, estimate
        for logger in self._trainer.loggers:
            name = type(logger).__name__
            if is_first and is_a(logger, "TensorBoardLogger"):
                self._guard.run(f"Logging the charts' layout to {name}", _write_layout, logger)
            self._guard.run(f"Logging the memory report to {name}", _write_text, logger, estimate, step)
            self._guard.run(f"Logging the memory picture to {name}", _write_picture, logger, estimate, step)


def metrics_of(window: Window, estimate: Estimate | None, error_pct: float | None) -> dict[str, float]:
    sizes = {}
    for phase, peak_bytes in window.peaks.items():
        sizes[f"memsize/peak_mib/{phase}"] = peak_bytes
        if estimate is not None and phase in estimate.phases:
            sizes[f"memsize/predicted_mib/{phase}"] = estimate.phases[phase]
    if estimate is not None and estimate.budget_bytes:
        sizes[_BUDGET] = estimate.budget_bytes
    sizes["memsize/reserved_mib"] = window.reserved_bytes
    if window.headroom_bytes is not None:
        sizes[_HEADROOM] = window.headroom_bytes
    if window.host_rss_bytes:
        sizes["memsize/host_rss_mib"] = window.host_rss_bytes
    metrics = {key: size_bytes / MIB for key, size_bytes in sizes.items()}
    if window.micro_batches:
        metrics |= {_MICRO_BATCHES: window.micro_batches, _RECOVERIES: window.recoveries}
    if error_pct is not None:
        metrics["memsize/prediction_error_pct"] = error_pct
    return metrics


def _write_text(logger: Any, estimate: Estimate, step: int) -> None:
    if is_a(logger, "WandbLogger"):
        with joining_next_row(logger, None):
            logger.log_text(key=_REPORT, columns=["report"], data=[[estimate.report()]], step=step)
    elif is_a(logger, "MLFlowLogger"):
        logger.experiment.log_text(logger.run_id, estimate.report(), f"{_REPORT}.txt")
    elif is_a(logger, "CometLogger"):
        logger.experiment.log_text(estimate.report(), step=step, metadata={"key": _REPORT})
    elif is_a(logger, "LitLogger"):
        logger.log_metadata({_REPORT: estimate.report()})
    elif is_a(logger, "NeptuneLogger"):  # Only older releases of Lightning can build one.
        logger.experiment[_REPORT] = estimate.report()
    elif hasattr(getattr(logger, "experiment", None), "add_text"):
        # TensorBoard renders Markdown. Nothing in an indented block can end it, as backticks could end a fence.
        logger.experiment.add_text(_REPORT, textwrap.indent(estimate.report(), "    "), step)


def _write_layout(logger: Any) -> None:
    """For the tab "Custom Scalars". TensorBoard keeps one layout for each run, so ours is in a run of its own."""
    folder = os.path.join(logger.log_dir, "memsize")
    if get_filesystem(folder).exists(folder):
        return
    charts = {"All phases, with the budget": ["Multiline", ["memsize/(peak|predicted)_mib/", _BUDGET]]}
    charts |= {phase: ["Multiline", [f"memsize/(peak|predicted)_mib/{phase}$"]] for phase in PHASES[:4]}
    with closing(type(logger.experiment)(folder)) as writer:
        writer.add_custom_scalars({"Memory in MiB: measured and predicted": charts})


def _write_picture(logger: Any, estimate: Estimate, step: int) -> None:
    if is_a(logger, "TensorBoardLogger") and estimate.timeline and importlib.util.find_spec("matplotlib"):
        logger.experiment.add_image(_PICTURE, pixels_of(estimate), step, dataformats="HWC")
