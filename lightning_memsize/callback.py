"""MemSizeCallback: passes Lightning's hooks to the preflight, which plans, and to the monitor, which measures."""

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
from lightning_memsize.inputs.data.scan import ScanLimits
from lightning_memsize.inputs.devices import check_device
from lightning_memsize.monitor.guard import Guard, warn
from lightning_memsize.monitor.phases import SANITY_CHECK
from lightning_memsize.monitor.run import MONITORING, Monitor, MonitoredPlan
from lightning_memsize.plan.callback_state import PICKLE_KEY, PICKLE_VERSION, choice_in, read_pickle, state_of
from lightning_memsize.plan.trainer import spawn
from lightning_memsize.plan.trainer.other_accelerators import is_supported, unsupported
from lightning_memsize.plan.trainer.outcome import Outcome
from lightning_memsize.plan.trainer.preflight import Preflight
from lightning_memsize.plan.trainer.request import PlanOptions, PlanRequest
from lightning_memsize.plan.trainer.scaling import restore_settings
from lightning_memsize.plan.workload import VALIDATION
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.report import printing
from lightning_memsize.result import Estimate, no_estimate
from lightning_memsize.units import parse_budget

Action = Literal["warn", "raise", "scale", "maximize"]
# A second base, so that Trainers of either package accept the callback. Hooks are typed as the first has them.
_StandaloneCallback: Any = pytorch_lightning.Callback
# In place of the preflight and the monitor outside a run.
_IDLE: Any = Silent()
# Attributes that a pickle holds in another form or not at all. Lightning adds the last two, bound to the module.
_NOT_STORED = {"estimate", "_arguments", "_options", "_choice", "_home", "_preflight", "_monitor", "log", "log_dict"}


class MemSizeCallback(Callback, _StandaloneCallback):
    """Estimates a run's memory before its weights move to the device, acts on that, and logs the measured peaks.

    Args:
        action: What to do when the run will not fit. "warn" goes on, "raise" stops with MemoryBudgetError, and
            "scale" runs each batch in the micro-batches that it needs, also after running out of memory. "maximize"
            does the same, and first grows the batch to the largest that fits.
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
        time_limit: The most seconds to spend on all planning of a run, or None. The run then starts with what is known.
        max_batch_size: With "scale" or "maximize", the most samples that a step of the main loop gets at once.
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
        scan_items: int = ScanLimits.items,
        scan_seconds: float = ScanLimits.seconds,
        time_limit: float | None = 300.0,
        max_batch_size: int | None = None,
        reset_peaks: bool = True,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        check_flags(verbose=verbose, advice=advice, formulas=formulas, reset_peaks=reset_peaks)
        check_counts(layers=layers, scan_items=scan_items)
        check_seconds(scan_seconds=scan_seconds, **({} if time_limit is None else {"time_limit": time_limit}))
        if device is not None:
            check_device(device)
        if isinstance(example_batch, torch.utils.data.DataLoader | torch.utils.data.Dataset):
            raise TypeError("example_batch takes one batch, such as next(iter(loader)), and not a loader or dataset.")
        self.verbose: bool = verbose
        self.reset_peaks: bool = reset_peaks
        self.estimate: Estimate | None = None
        self.measured: dict[str, int] = {}
        self._arguments: dict[str, Any] = arguments
        self._options: PlanOptions = PlanOptions(
            parse_choice(action, "action", get_args(Action)),
            None if budget is None else parse_budget(budget),
            device,
            example_batch,
            advice,
            ScanLimits(int(scan_items), float(scan_seconds)),
            time_limit,
            None if max_batch_size is None else positive_integer(max_batch_size, "max_batch_size"),
        )
        if max_batch_size is not None and not self._options.scales:
            raise ValueError(f'max_batch_size has no effect with action={action!r}. Use "scale" or "maximize".')
        self._choice: BatchChoice | None = None
        """Of the latest fit. It goes into checkpoints."""
        self._home: spawn.Address = spawn.Address.of(self)
        self._preflight: Preflight = _IDLE
        self._monitor: Monitor = _IDLE

    def __getstate__(self) -> dict[str, Any]:
        """Its arguments and results as plain data, and what a subclass keeps. A copy holds no run and no model."""
        own = {
            "format_version": PICKLE_VERSION,
            "arguments": self._arguments,
            "estimate": self.estimate and self.estimate.to_dict(),
            "choice": state_of(self._choice),
            **({"home": tuple(spawn.Address.of(self))} if spawn.is_starting_a_process() else {}),
        }
        return {**{name: value for name, value in vars(self).items() if name not in _NOT_STORED}, PICKLE_KEY: own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        own, attributes = read_pickle(state)
        MemSizeCallback.__init__(self, **own["arguments"])
        self.__dict__.update({name: value for name, value in attributes.items() if name not in _NOT_STORED})
        self.estimate = own["estimate"] and Estimate.from_dict(own["estimate"])
        self._choice = choice_in(own["choice"])
        self._home = spawn.Address(*own.get("home", self._home))

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if sum(isinstance(each, MemSizeCallback) for each in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise ValueError("A Trainer takes only one MemSizeCallback. Remove the others.")
        self._end_run()
        restore_settings(trainer)
        self.estimate, guard = None, Guard()
        device, is_named = trainer.strategy.root_device, self._options.device is not None
        if is_supported(device):
            self._monitor = guard.run(MONITORING, Monitor, trainer, self.measured, guard, self.reset_peaks) or _IDLE
        else:
            self.estimate = None if is_named else no_estimate(str(device), unsupported(device))
            if trainer.is_global_zero:
                warn(unsupported(device, plans_for_another=is_named))
        if is_supported(device) or is_named:
            request = PlanRequest(trainer, getattr(stage, "value", stage), self._options)
            self._preflight = Preflight(request, self._monitor, partial(self._act, trainer, guard))
        spawn.send_home(trainer, self._home, self, "estimate", "measured")

    def _act(self, trainer: Trainer, guard: Guard, outcome: Outcome) -> None:
        preflight, target = self._preflight, self._preflight.target
        choice = preflight.choices.get("fit") if self._options.scales else None
        self._choice = (choice and choice.delivered) if trainer.state.fn == "fit" else self._choice
        self.estimate = outcome.estimate or self.estimate
        live = target is not None and target.live and target.kind == trainer.strategy.root_device.type
        self._monitor.plan = MonitoredPlan(self.estimate, live, preflight.for_worst_case, choice, preflight.used_bytes)
        if outcome.foresees_shortage:
            self._monitor.expect_shortage()
        if outcome.report and outcome.estimate and self.verbose and trainer.is_global_zero:
            shown = int(self._arguments["layers"]), self._arguments["formulas"]
            guard.run("Printing the report", printing.show, outcome.estimate, *shown)
        if outcome.error:
            raise MemoryBudgetError(outcome.error)
        for message in outcome.warnings:
            warn(message)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        monitor = self._monitor
        monitor.end_run()
        self._forget_module()
        self._end_run()
        if self.verbose:
            monitor.summarise()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._forget_module()
        # Even where warnings are errors, the user's exception is the one that must come out.
        with suppress(MemSizeWarning):
            self._monitor.fail(exception)
        self._preflight.explain(exception)
        with suppress(MemSizeWarning):
            self._end_run()

    def _forget_module(self) -> None:
        """Drop the module's methods, which Lightning binds to every callback at the start of each run."""
        for name in ("log", "log_dict"):
            self.__dict__.pop(name, None)

    def _learn_from_batch(self, role: str) -> None:
        peak_bytes = None if self._monitor is _IDLE else self._monitor.step_peak_bytes()
        self._preflight.after_batch(role, peak_bytes, is_steady=bool(peak_bytes and self._monitor.is_steady))

    def _end_run(self) -> None:
        preflight, monitor = self._preflight, self._monitor
        self._preflight = self._monitor = _IDLE
        preflight.close()
        monitor.close()

    @override
    def state_dict(self) -> dict[str, Any]:
        return state_of(self._choice)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._monitor.checkpoint_dumped(checkpoint)
        self._preflight.checkpoint_dumped(checkpoint)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Read the saved choice. `load_state_dict` is not called for a checkpoint that was written without one."""
        self._monitor.checkpoint_loaded(checkpoint)
        if trainer.state.fn == "fit":
            saved = None
            try:
                saved = choice_in(checkpoint.get("callbacks", {}).get(self.state_key))
            except ValueError as error:
                warn(f"The batch size saved in this checkpoint is ignored. {error}")
            self._preflight.checkpoint_loaded(checkpoint, saved)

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
    """For the command, which takes a script's own callback as its defaults."""
    return callback._options  # noqa: SLF001


def _validation_phase(trainer: Trainer) -> str:
    return SANITY_CHECK if trainer.sanity_checking else "validation"


def _validation_role(trainer: Trainer) -> str:
    return VALIDATION if trainer.state.fn == "fit" else "validate"
