"""MemSizeCallback: when to plan, and what to do about the result."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import torch

from lightning_memsize import report
from lightning_memsize.data.scan import Scan
from lightning_memsize.errors import MemoryBudgetError, MemSizeWarning
from lightning_memsize.inputs.arguments import parse_choice
from lightning_memsize.inputs.devices import GPU, check_device
from lightning_memsize.monitor.choice_log import ChoiceLog
from lightning_memsize.monitor.hooks import MeasuringCallback
from lightning_memsize.records.choice import Choice
from lightning_memsize.result import Estimate
from lightning_memsize.stored.callback_state import PICKLE_KEY, PICKLE_VERSION, choice_in, read_pickle, state_of
from lightning_memsize.trainer import spawn
from lightning_memsize.trainer.preflight import Options, Outcome, Preflight
from lightning_memsize.trainer.resume import Resume
from lightning_memsize.trainer.scaling import restore_settings
from lightning_memsize.trainer.setup_hook import SetupHook
from lightning_memsize.units import parse_budget

Action = Literal["warn", "raise", "scale", "maximize"]
# Attributes that a pickle holds in another form or not at all. Lightning adds the last two, bound to the module.
_NOT_STORED = {
    *("estimate", "_arguments", "_options", "_layers", "_formulas", "_choice", "_home", "_guard", "_session"),
    *("_preflight", "_resume", "_plan_is_live", "_planned_for_worst_case", "_undo_seam", "_choice_log"),
    *("_loss_weight", "log", "log_dict"),
}


class MemSizeCallback(MeasuringCallback):
    """Estimates a run's memory before its weights move to the device, acts on that, and logs the measured peaks.

    Args:
        action: What to do when the run will not fit. "warn" goes on, "raise" stops with MemoryBudgetError, and
            "scale" takes a smaller batch with more accumulation. "maximize" always takes the largest batch that fits.
        budget: Bytes, or a size such as "20GiB", or a share of the device such as "90%". By default, what is free.
        device: Plan for this device, such as "A100-80GB", whatever the Trainer runs on.
        example_batch: Plan for this batch, as the loader would yield it, in place of one from the loader.
        verbose: Print the report and the closing summary. Warnings are issued either way.
        advice: Work out what would save memory even when the run fits.
        layers: Add a per-layer table of this depth to the report.
        formulas: Add the rules of thumb to the report.
        scan_items: The most samples to read from each dataset in search of the largest. With 0, no loader is
            touched and the estimate waits for the first real batch.
        scan_seconds: The most time to spend on that, for each dataset.
        reset_peaks: Let the callback reset torch's peak counters, which it needs to tell the phases apart.
    """

    def __init__(
        self,
        *,
        action: Action = "warn",
        budget: int | float | str | None = None,
        device: str | torch.device | GPU | None = None,
        example_batch: Any = None,
        verbose: bool = True,
        advice: bool = False,
        layers: int = 0,
        formulas: bool = False,
        scan_items: int = Scan.items,
        scan_seconds: float = Scan.seconds,
        reset_peaks: bool = True,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        _check_flags(verbose=verbose, advice=advice, formulas=formulas, reset_peaks=reset_peaks)
        _check_counts(layers=layers, scan_items=scan_items)
        if isinstance(scan_seconds, bool) or not isinstance(scan_seconds, numbers.Real) or not scan_seconds > 0:
            raise ValueError(f"scan_seconds={scan_seconds!r} must be a number of seconds above zero, such as 2.")
        if device is not None:
            check_device(device)
        if isinstance(example_batch, torch.utils.data.DataLoader | torch.utils.data.Dataset):
            raise TypeError("example_batch takes one batch, such as next(iter(loader)), and not a loader or dataset.")
        super().__init__(verbose=verbose, reset_peaks=reset_peaks)
        self._arguments: dict[str, Any] = arguments
        self._options: Options = Options(
            parse_choice(action, "action", get_args(Action)),
            None if budget is None else parse_budget(budget),
            device,
            example_batch,
            advice,
            Scan(int(scan_items), float(scan_seconds)),
        )
        self._layers: int = int(layers)
        self._formulas: bool = formulas
        self._choice: Choice | None = None
        """Of the latest fit. It goes into checkpoints."""
        self._home: spawn.Address = spawn.Address.of(self)
        self._forget_run()

    def _forget_run(self) -> None:
        self._preflight: Preflight | None = None
        self._resume: Resume | None = None
        self._undo_seam: Callable[[], None] | None = None
        self._choice_log: ChoiceLog | None = None
        self._loss_weight = 1.0

    def __getstate__(self) -> dict[str, Any]:
        """Its arguments and results, as plain data. A copy belongs to no run, and holds no model."""
        own = {
            "format_version": PICKLE_VERSION,
            "arguments": self._arguments,
            "estimate": self.estimate and self.estimate.to_dict(),
            "choice": state_of(self._choice),
            **({"home": tuple(spawn.Address.of(self))} if spawn.is_starting_a_process() else {}),
        }
        return {**_stored_as_they_are(vars(self)), PICKLE_KEY: own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        own, attributes = read_pickle(state)
        MemSizeCallback.__init__(self, **own["arguments"])
        vars(self).update(_stored_as_they_are(attributes))
        self.estimate = own["estimate"] and Estimate.from_dict(own["estimate"])
        self._choice = choice_in(own["choice"])
        self._home = spawn.Address(*own.get("home", self._home))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if sum(isinstance(callback, MemSizeCallback) for callback in trainer.callbacks) > 1:
            raise ValueError("A Trainer takes only one MemSizeCallback. Remove the others.")
        self._end_run()
        restore_settings(trainer)
        super().setup(trainer, pl_module, stage)
        self.estimate = None
        preflight = self._preflight = Preflight(trainer, pl_module, trainer.state.fn.value, self._options)
        self._undo_seam = SetupHook(trainer, partial(self._plan, trainer), preflight.after_setup).remove
        spawn.send_home(trainer, self._home, self, "estimate", "measured")

    def _plan(self, trainer: Any) -> None:
        preflight, self._undo_seam = self._preflight, None
        assert preflight is not None
        outcome = preflight.at_seam(self._resume)
        self._resume = None
        if trainer.state.fn == "fit":
            self._choice = preflight.choice if self._options.resizes else None
            self._choice_log = ChoiceLog(trainer, self._choice) if self._choice else None
        self._act(trainer, outcome)

    def _act(self, trainer: Any, outcome: Outcome) -> None:
        preflight = self._preflight
        assert preflight is not None
        target = preflight.target
        self.estimate = outcome.estimate or self.estimate
        self._plan_is_live = target is not None and target.live and target.kind == trainer.strategy.root_device.type
        self._planned_for_worst_case = preflight.for_worst_case
        if outcome.report and self.verbose and trainer.is_global_zero:
            self._guard.run("Printing the report", report.show, self.estimate, self._layers, self._formulas)
        if outcome.error:
            raise MemoryBudgetError(outcome.error)
        for message in outcome.warnings:
            warnings.warn(message, MemSizeWarning, stacklevel=2)

    def _before_batch(self, trainer: Any, role: str, batch: Any) -> None:
        if self._preflight is not None and (outcome := self._preflight.at_batch(role, batch)):
            self._act(trainer, outcome)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._before_batch(trainer, "fit", batch)
        scaling = self._preflight and self._preflight.scaling
        self._loss_weight = scaling.start_batch(batch_idx) if scaling else 1.0
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        super().on_before_backward(trainer, pl_module, loss)
        if not math.isclose(self._loss_weight, 1.0) and loss.requires_grad:
            loss.register_hook(partial(torch.mul, other=self._loss_weight))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if self._choice_log is not None:
            self._guard.run("Logging the batch size", self._choice_log.after_batch)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._choice_log is not None:
            self._guard.run("Logging the batch size", self._choice_log.finish)
        super().on_train_end(trainer, pl_module)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._before_batch(trainer, "validation" if trainer.state.fn == "fit" else "validate", batch)
        super().on_validation_batch_start(trainer, pl_module, batch, batch_idx, dataloader_idx)

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._before_batch(trainer, "test", batch)
        super().on_test_batch_start(trainer, pl_module, batch, batch_idx, dataloader_idx)

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._before_batch(trainer, "predict", batch)
        super().on_predict_batch_start(trainer, pl_module, batch, batch_idx, dataloader_idx)

    def state_dict(self) -> dict[str, Any]:
        return state_of(self._choice)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        if self._preflight is not None and self._preflight.scaling is not None:
            self._preflight.scaling.as_requested(checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """`load_state_dict` would not do: it is not called for a checkpoint that was written without a choice."""
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        if trainer.state.fn != "fit" or self._preflight is None:
            return
        try:
            saved = choice_in(checkpoint.get("callbacks", {}).get(self.state_key))
        except ValueError as error:
            saved = None
            warnings.warn(f"The batch size saved in this checkpoint is ignored. {error}", MemSizeWarning, stacklevel=2)
        resume, choice = Resume.of(trainer, checkpoint, saved), self._preflight.choice
        if self._undo_seam is not None:
            self._resume = resume
        # FSDP and DeepSpeed load the checkpoint only after the size has been chosen.
        elif choice is not None and (doubt := resume.continue_with(choice)):
            warnings.warn(doubt, MemSizeWarning, stacklevel=2)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_run()
        super().teardown(trainer, pl_module, stage)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end_run()
        super().on_exception(trainer, pl_module, exception)

    def _end_run(self) -> None:
        if self._undo_seam is not None:
            self._undo_seam()
        if self._preflight is not None and self._preflight.scaling is not None:
            self._preflight.scaling.finish()
        self._forget_run()


def _check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool) and not (isinstance(value, numbers.Integral) and value in (0, 1)):
            raise TypeError(f"{name}={value!r} must be True or False.")


def _check_counts(**counts: object) -> None:
    for name, value in counts.items():
        if not isinstance(value, numbers.Integral) or int(value) < 0:
            raise ValueError(f"{name}={value!r} must be a whole number, 0 or more.")


def _stored_as_they_are(attributes: dict[str, Any]) -> dict[str, Any]:
    """`measured`, the public flags, and whatever a subclass keeps."""
    return {name: value for name, value in attributes.items() if name not in _NOT_STORED}
