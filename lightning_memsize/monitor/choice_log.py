"""Logging the chosen batch size once, since the hparams that Lightning logs keep the requested one."""

from __future__ import annotations

from typing import Any

from lightning_memsize._compat.lightning_run import is_accumulating, logger_step
from lightning_memsize.records.choice import Choice


class ChoiceLog:
    """Writes at the first step that the user's metrics are logged at, or at the end of a shorter run."""

    def __init__(self, trainer: Any, choice: Choice) -> None:
        self._trainer = trainer
        self._choice = choice
        self._step: int | None = None
        self._written = False

    def after_batch(self) -> None:
        if self._written:
            return
        self._step, every = logger_step(self._trainer), self._trainer.log_every_n_steps
        if every and (self._step + 1) % every == 0 and not is_accumulating(self._trainer):
            self._write()

    def finish(self) -> None:
        if not self._written:
            self._write()

    def _write(self) -> None:
        trainer, self._written = self._trainer, True
        metrics = {
            "memsize/batch_size": float(self._choice.batch_size),
            "memsize/accumulate_grad_batches": float(trainer.accumulate_grad_batches),
        }
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.log_metrics(dict(metrics), logger_step(trainer) if self._step is None else self._step)
