"""This module has MemSizeCallback, which passes Lightning's hooks on to the two objects that do its work.

For each call of fit, validate, test or predict, `setup` makes a `Preflight`, which plans the run, and a `Monitor`,
which measures it. Whenever the preflight has a result it calls `_act_on`, which gives the monitor the plan to compare
with, and prints, warns or raises. `teardown` or `on_exception` closes both. Between runs the callback holds only its
arguments and its latest results, and those are all that a pickle or a copy of it ever gets.
"""

from contextlib import suppress
from functools import partial
from typing import Any, Literal, get_args

import pytorch_lightning
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from typing_extensions import override

from lightning_memsize._compat.patching import Silent
from lightning_memsize.errors import MemoryBudgetError, MemSizeWarning
from lightning_memsize.gpus import GPU
from lightning_memsize.inputs.arguments import check_counts, check_flags, check_seconds, parse_choice, positive_integer
from lightning_memsize.inputs.data.scan_order import ScanLimits
from lightning_memsize.inputs.devices import check_device
from lightning_memsize.monitor.guard import Guard, warn
from lightning_memsize.monitor.phases import SANITY_CHECK
from lightning_memsize.monitor.run import MONITORING, Monitor, MonitoredPlan
from lightning_memsize.plan.callback_state import (
    PICKLE_KEY,
    PICKLE_VERSION,
    from_state,
    read_pickle,
    to_state,
)
from lightning_memsize.plan.trainer import spawn
from lightning_memsize.plan.trainer.changed_settings import restore_settings
from lightning_memsize.plan.trainer.other_accelerators import is_supported, neither_estimated_nor_measured, not_measured
from lightning_memsize.plan.trainer.outcome import Outcome
from lightning_memsize.plan.trainer.preflight import Preflight
from lightning_memsize.plan.trainer.request import PlanOptions, PlanRequest
from lightning_memsize.plan.workload import VALIDATION
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.savings import NO_SAVINGS
from lightning_memsize.report import printing
from lightning_memsize.report.wording import has_plenty_of_room
from lightning_memsize.result import Estimate, no_estimate
from lightning_memsize.units import parse_budget

Action = Literal["warn", "raise", "scale", "maximize", "auto"]
# The callback's second base class, so that Trainers of either package accept it. Hooks are typed as the first has them.
_StandaloneCallback: Any = pytorch_lightning.Callback
# The stand-in for a preflight or a monitor while there is none, as outside a run. It takes any call and does nothing.
_IDLE: Any = Silent()
# The methods of the LightningModule that Lightning binds to every callback at the start of each run.
_MODULE_METHODS = ("log", "log_dict")
# The attributes that a pickle holds in another form or not at all.
_NOT_STORED = {
    "estimate",
    "_arguments",
    "_options",
    "_choice",
    "_savings",
    "_home",
    "_preflight",
    "_monitor",
    *_MODULE_METHODS,
}


class MemSizeCallback(Callback, _StandaloneCallback):
    """Estimates a run's memory before its weights move to the device, acts on that, and logs the measured peaks.

    Args:
        action: What to do when the run will not fit. "warn" goes on, "raise" stops with MemoryBudgetError, and
            "scale" runs each batch in the micro-batches that it needs, also after running out of memory. "maximize"
            does the same, and first grows the batch to the largest that fits. "auto" first tries the changes that keep
            the results, such as checkpointing as few blocks as needed, and otherwise does as "scale".
        budget: Bytes, or a size such as "20GiB", or a share of the device such as "90%". By default, what is free.
        device: Plan for this device, such as "A100-80GB", whatever the Trainer runs on.
        example_batch: Plan for this batch, as the loader would yield it, in place of one from the loader.
        verbose: Print the report and the closing table, or a line for each if the run has plenty of room. Warnings
            are issued either way.
        advice: Work out what would save memory even when the run fits.
        layers: Add a per-layer table of this depth to the report.
        formulas: Add the rules of thumb to the report.
        scan_items: The most samples to read from each dataset in search of the largest. By default, all are read if
            their shapes could differ and the time will do. With 0, no loader is touched and the estimate waits for the
            first real batch.
        scan_seconds: The most time to spend on that, for each dataset.
        time_limit: The most seconds to spend on all planning of a run, or None. The run then starts with what is known.
        max_batch_size: With an action that scales, the most samples that a step of the main loop gets at once.
        reset_peaks: Measure peaks that set no record, too. The peaks that you read from torch stay true either way.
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
        scan_items: int | None = ScanLimits.items,
        scan_seconds: float = ScanLimits.seconds,
        time_limit: float | None = 300.0,
        max_batch_size: int | None = None,
        reset_peaks: bool = True,
    ) -> None:
        check_flags(verbose=verbose, advice=advice, formulas=formulas, reset_peaks=reset_peaks)
        check_counts(layers=layers)
        if scan_items is not None:
            check_counts(scan_items=scan_items)
        check_seconds(scan_seconds=scan_seconds)
        if time_limit is not None:
            check_seconds(time_limit=time_limit)
        if device is not None:
            check_device(device)
        if isinstance(example_batch, torch.utils.data.DataLoader | torch.utils.data.Dataset):
            raise TypeError("example_batch takes one batch, such as next(iter(loader)), and not a loader or dataset.")

        self.verbose: bool = verbose
        self.reset_peaks: bool = reset_peaks
        self.estimate: Estimate | None = None
        """The estimate of the latest run, once it has been planned."""
        self.measured: dict[str, int] = {}
        """The highest peak that has been measured in each phase, in bytes."""

        self._arguments: dict[str, Any] = {
            "action": action,
            "budget": budget,
            "device": device,
            "example_batch": example_batch,
            "verbose": verbose,
            "advice": advice,
            "layers": layers,
            "formulas": formulas,
            "scan_items": scan_items,
            "scan_seconds": scan_seconds,
            "time_limit": time_limit,
            "max_batch_size": max_batch_size,
            "reset_peaks": reset_peaks,
        }
        """Every argument as it was given. Unpickling calls `__init__` with these, so a new one belongs here too."""
        self._options: PlanOptions = PlanOptions(
            action=parse_choice(action, "action", get_args(Action)),
            budget=None if budget is None else parse_budget(budget),
            device=device,
            example_batch=example_batch,
            advice=advice,
            scan=ScanLimits(None if scan_items is None else int(scan_items), float(scan_seconds)),
            time_limit=time_limit,
            max_batch_size=_parse_max_batch_size(max_batch_size),
        )
        if max_batch_size is not None and not self._options.scales:
            raise ValueError(f'max_batch_size has no effect with action={action!r}. Use "scale", "maximize" or "auto".')

        self._choice: BatchChoice | None = None
        """The size of the training loader in the latest fit, under an action that scales. It goes into checkpoints."""
        self._savings = NO_SAVINGS
        """What "auto" has changed in the steps of the latest fit. It goes into checkpoints too."""
        self._home: spawn.RecipientId = spawn.register_recipient(self)
        """The user's own callback, of which this may be a copy. It gets the results of a run in a child process."""
        self._preflight: Preflight = _IDLE
        self._monitor: Monitor = _IDLE

    # Pickling and copying. `callback_state.py` describes the format.

    def __getstate__(self) -> dict[str, Any]:
        """Return the arguments and results as plain data, and a subclass's attributes. A copy holds no run or model."""
        payload = {
            "format_version": PICKLE_VERSION,
            "arguments": self._arguments,
            "estimate": None if self.estimate is None else self.estimate.to_dict(),
            "choice": to_state(self._choice, self._savings),
        }
        if spawn.is_starting_a_process():
            payload["home"] = tuple(spawn.register_recipient(self))
        return {**_stored_attributes(self.__dict__), PICKLE_KEY: payload}

    def __setstate__(self, state: dict[str, Any]) -> None:
        payload, attributes = read_pickle(state)
        MemSizeCallback.__init__(self, **payload["arguments"])
        self.__dict__.update(_stored_attributes(attributes))
        if payload["estimate"]:
            self.estimate = Estimate.from_dict(payload["estimate"])
        self._choice, self._savings = from_state(payload["choice"])
        if "home" in payload:
            self._home = spawn.RecipientId(*payload["home"])

    # The start and the end of a run.

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        instances = [callback for callback in callbacks if isinstance(callback, MemSizeCallback)]
        if len(instances) > 1:
            raise ValueError("A Trainer takes only one MemSizeCallback. Remove the others.")
        self._close_run()
        restore_settings(trainer)
        self.estimate = None

        guard = Guard()
        device = trainer.strategy.root_device
        if is_supported(device):
            monitor = guard.run(MONITORING, Monitor, trainer, self.measured, guard, self.reset_peaks)
            self._monitor = _IDLE if monitor is None else monitor
        else:
            self._report_unsupported_device(trainer)

        if is_supported(device) or self._options.device is not None:
            # Lightning passes the stage as a member of an enum.
            prints_report = self.verbose and trainer.is_global_zero
            request = PlanRequest(trainer, getattr(stage, "value", stage), self._options, prints_report)
            self._preflight = Preflight(request, self._monitor, partial(self._act_on, trainer, guard))
        spawn.send_after_run(trainer, self, ("estimate", "measured"), self._home)

    def _report_unsupported_device(self, trainer: Trainer) -> None:
        """Warn that the Trainer's device is not measured. Unless another is planned for, the estimate says so too."""
        device = trainer.strategy.root_device
        if self._options.device is None:
            message = neither_estimated_nor_measured(device)
            self.estimate = no_estimate(str(device), message)
        else:
            message = not_measured(device)
        if trainer.is_global_zero:
            warn(message)

    def _act_on(self, trainer: Trainer, guard: Guard, outcome: Outcome) -> None:
        """Store a result of planning and pass it to the monitor. Then print, raise or warn as the outcome says."""
        training_choice = None
        if self._options.scales:
            training_choice = self._preflight.choices.get("fit")
        if trainer.state.fn == "fit":
            self._choice = None if training_choice is None else training_choice.delivered
            self._savings = self._preflight.savings
        if outcome.estimate is not None:
            self.estimate = outcome.estimate

        self._monitor.plan = self._plan_for_monitor(trainer, training_choice)
        if outcome.foresees_shortage:
            self._monitor.expect_shortage()

        may_print = self.verbose and trainer.is_global_zero
        if may_print and outcome.prints_report and outcome.estimate is not None:
            details = int(self._arguments["layers"]), self._arguments["formulas"]
            if self._wants_one_line(outcome.estimate):
                guard.run("Printing the report", printing.show_verdict, outcome.estimate)
            else:
                guard.run("Printing the report", printing.show, outcome.estimate, *details, outcome.printed_lines)
        if outcome.error is not None:
            raise MemoryBudgetError(outcome.error)
        for message in outcome.warnings:
            warn(message)

    def _wants_one_line(self, estimate: Estimate | None) -> bool:
        """Return whether the run fits as it is with plenty of room, and no detail was asked for."""
        if estimate is None or any(self._arguments[name] for name in ("advice", "layers", "formulas")):
            return False
        is_changed = any(choice.changes for choice in self._preflight.choices.values()) or bool(self._preflight.savings)
        return bool(estimate.fits) and has_plenty_of_room(estimate.required_bytes, estimate) and not is_changed

    def _plan_for_monitor(self, trainer: Trainer, training_choice: BatchChoice | None) -> MonitoredPlan:
        preflight = self._preflight
        target = preflight.target
        is_for_own_device = target is not None and target.live and target.kind == trainer.strategy.root_device.type
        return MonitoredPlan(
            estimate=self.estimate,
            live=is_for_own_device,
            for_worst_case=preflight.for_worst_case,
            choice=training_choice,
            used_bytes=preflight.used_bytes,
        )

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        monitor = self._monitor
        monitor.end_run()
        is_brief = self._preflight is not _IDLE and self._wants_one_line(self.estimate)
        self._forget_module()
        self._close_run()
        if self.verbose:
            monitor.summarise(is_brief=is_brief)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._forget_module()
        oversized_batch_bytes = None
        if self._preflight is not _IDLE:
            with suppress(Exception):
                oversized_batch_bytes = self._preflight.oversized_batch_bytes()
        # Even where warnings are errors, the user's exception is the one that must come out.
        with suppress(MemSizeWarning):
            self._monitor.fail(exception, oversized_batch_bytes)
        self._preflight.explain(exception)
        with suppress(MemSizeWarning):
            self._close_run()

    def _forget_module(self) -> None:
        """Drop the module's methods that Lightning has bound to the callback, as they would keep the module alive."""
        for name in _MODULE_METHODS:
            self.__dict__.pop(name, None)

    def _close_run(self) -> None:
        """Close the preflight and the monitor, if there are any. Both are dropped even if closing raises."""
        preflight = self._preflight
        monitor = self._monitor
        self._preflight = _IDLE
        self._monitor = _IDLE
        preflight.close()
        monitor.close()

    # Checkpoints.

    @override
    def state_dict(self) -> dict[str, Any]:
        return to_state(self._choice, self._savings)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._monitor.checkpoint_dumped(checkpoint)
        self._preflight.checkpoint_dumped(checkpoint)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Read the saved choice. `load_state_dict` would not be called for a checkpoint that has none."""
        self._monitor.checkpoint_loaded(checkpoint)
        if trainer.state.fn != "fit":
            return
        saved_choice, saved_savings = None, NO_SAVINGS
        try:
            saved_choice, saved_savings = from_state(checkpoint.get("callbacks", {}).get(self.state_key))
        except ValueError as error:
            warn(f"The batch size saved in this checkpoint is ignored. {error}")
        self._preflight.checkpoint_loaded(checkpoint, saved_choice, saved_savings)

    # The hooks of the four loops. The monitor knows a loop by its phase, and the preflight by its role.
    #
    # At the start of a batch, the monitor's two calls enclose the preflight's. The preflight may plan or rehearse
    # there, which is no part of the step.

    def _learn_from_batch(self, role: str) -> None:
        """Give the preflight the measured peak of the batch that has just ended. This runs in every step."""
        monitor = self._monitor
        peak_bytes = None
        if monitor is not _IDLE:
            peak_bytes = monitor.step_peak_bytes()
        is_steady = bool(peak_bytes) and monitor.is_steady
        self._preflight.after_batch(role, peak_bytes, is_steady=is_steady)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitor.begin_fit()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitor.begin_training()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._monitor.batch_arrived(batch)
        self._preflight.before_batch("fit", batch, batch_idx)
        self._monitor.begin_batch("train", batch)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self._monitor.before_backward()

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitor.after_backward()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._monitor.before_optimizer_step()

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._monitor.end_training_batch(outputs, batch)
        self._learn_from_batch("fit")

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._preflight.end_epoch("fit")
        self._monitor.end_epoch()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitor.end_training()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitor.begin_evaluation(_validation_phase(trainer))

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._monitor.batch_arrived(batch)
        self._preflight.before_batch(_validation_role(trainer), batch, batch_idx)
        self._monitor.begin_batch(_validation_phase(trainer), batch, dataloader_idx)

    @override
    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._monitor.end_evaluation_batch(outputs, batch)
        self._learn_from_batch(_validation_role(trainer))

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._preflight.end_epoch(_validation_role(trainer))
        self._monitor.end_epoch()

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitor.end_evaluation(_validation_phase(trainer))

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitor.begin_evaluation("test")

    @override
    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._monitor.batch_arrived(batch)
        self._preflight.before_batch("test", batch, batch_idx)
        self._monitor.begin_batch("test", batch, dataloader_idx)

    @override
    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._monitor.end_evaluation_batch(outputs, batch)
        self._learn_from_batch("test")

    @override
    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._preflight.end_epoch("test")
        self._monitor.end_epoch()

    @override
    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitor.end_evaluation("test")

    @override
    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitor.begin_evaluation("predict")

    @override
    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._monitor.batch_arrived(batch)
        self._preflight.before_batch("predict", batch, batch_idx)
        self._monitor.begin_batch("predict", batch, dataloader_idx)

    @override
    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._monitor.end_evaluation_batch(outputs, batch)
        self._learn_from_batch("predict")

    @override
    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._preflight.end_epoch("predict")
        self._monitor.end_epoch()

    @override
    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitor.end_evaluation("predict")


def options_of(callback: MemSizeCallback) -> PlanOptions:
    """Return a callback's parsed options. The command takes those of a script's own callback as its defaults."""
    return callback._options  # noqa: SLF001


def _parse_max_batch_size(max_batch_size: int | None) -> int | None:
    if max_batch_size is None:
        return None
    return positive_integer(max_batch_size, "max_batch_size")


def _stored_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return those of a callback's attributes that a pickle holds as they are."""
    return {name: value for name, value in attributes.items() if name not in _NOT_STORED}


def _validation_phase(trainer: Trainer) -> str:
    """Return the monitor's name for the validation that is running, which tells the sanity check from the rest."""
    return SANITY_CHECK if trainer.sanity_checking else "validation"


def _validation_role(trainer: Trainer) -> str:
    """Return the preflight's name for the validation that is running, which tells a fit's from `Trainer.validate`."""
    return VALIDATION if trainer.state.fn == "fit" else "validate"
