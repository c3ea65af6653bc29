"""The Lightning hooks that drive measuring."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import lightning.pytorch as pl
import pytorch_lightning

from lightning_memsize.errors import MemSizeWarning
from lightning_memsize.monitor.guard import Guard
from lightning_memsize.monitor.phases import SANITY_CHECK, Phases
from lightning_memsize.monitor.run import Plan, Session
from lightning_memsize.result import Estimate

_MONITORING = "Monitoring memory"


class MeasuringCallback(pl.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Measures, logs and diagnoses. A subclass supplies `estimate`.

    Trainers and modules are typed Any because they come from either of Lightning's two packages.
    """

    def __init__(self, *, verbose: bool, reset_peaks: bool = True) -> None:
        self.verbose = verbose
        self.reset_peaks = reset_peaks
        self.estimate: Estimate | None = None
        self.measured: dict[str, int] = {}
        self._plan_is_live = True
        self._planned_for_worst_case = False
        self._guard = Guard()
        self._session: Session | None = None

    def _current_plan(self) -> Plan:
        return Plan(self.estimate, self._plan_is_live, self._planned_for_worst_case)

    def _tell(self, event: Callable[..., None], *args: Any) -> None:
        if self._session is not None:
            try:
                self._guard.run(_MONITORING, event, self._session, *args)
            finally:
                if _MONITORING in self._guard.failed:
                    self._close_session()

    def _close_session(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            self._guard.run("Ending the memory measurements", session.close)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close_session()
        self._guard = Guard()
        arguments = (trainer, self._current_plan, self.measured, self._guard, self.reset_peaks)
        self._session = self._guard.run(_MONITORING, Session, *arguments)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self.verbose:
            self._tell(Session.summarise)
        self._close_session()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Even where warnings are errors, the user's exception is the one that must come out.
        with suppress(MemSizeWarning):
            self._tell(Session.fail, exception)
        with suppress(MemSizeWarning):
            self._close_session()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._tell(Session.measure, Phases.checkpoint_loaded, checkpoint)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._tell(Session.measure, Phases.checkpoint_dumped, checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._tell(Session.begin_training)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._tell(Session.begin_batch, "train", batch)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self._within_step(Phases.before_backward)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._within_step(Phases.after_backward)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._within_step(Phases.before_optimizer_step)

    def _within_step(self, event: Callable[[Phases], None]) -> None:
        if self._session is not None:
            self._session.measure_within_step(event)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._tell(Session.end_training_batch, outputs, batch)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._tell(Session.measure, Phases.settle)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._tell(Session.end_training)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._tell(Session.measure, Phases.begin_loop, _validation_phase(trainer))

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._tell(Session.begin_batch, _validation_phase(trainer), batch, dataloader_idx)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._tell(Session.measure, Phases.end_batch, batch, outputs)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            self._tell(Session.measure, Phases.end_loop, SANITY_CHECK)
        elif trainer.state.fn == "fit":
            self._tell(Session.end_validation_in_fit)
        else:
            self._tell(Session.end_evaluation, "validation")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._tell(Session.measure, Phases.begin_loop, "test")

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._tell(Session.begin_batch, "test", batch, dataloader_idx)

    def on_test_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._tell(Session.measure, Phases.end_batch, batch, outputs)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._tell(Session.end_evaluation, "test")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._tell(Session.measure, Phases.begin_loop, "predict")

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._tell(Session.begin_batch, "predict", batch, dataloader_idx)

    def on_predict_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._tell(Session.measure, Phases.end_batch, batch, outputs)

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        self._tell(Session.end_evaluation, "predict")


def _validation_phase(trainer: Any) -> str:
    return SANITY_CHECK if trainer.sanity_checking else "validation"
