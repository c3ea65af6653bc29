"""Working out from Lightning's hooks which phase is running, and having the meter read each phase's peak at its end."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_memsize._compat.callbacks import has_hooks, taking_memory
from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.lightning_run import is_accumulating, is_last_batch
from lightning_memsize.inputs.batches import bytes_of, tensor_bytes, tensors_in
from lightning_memsize.monitor.meters.protocol import BatchInfo, Meter
from lightning_memsize.records.trace import HOOKS, SETUP

SANITY_CHECK = "sanity_check"
CHECKPOINT_SAVE = "checkpoint_save"
CHECKPOINT_RESTORE = "checkpoint_restore"
MOST_COUNTED_STEPS = 20
"""The number of optimizer steps at which `PhaseTracker` stops counting them.

That is enough to reach the steady state after the steps that a GradScaler skips at first.
"""

_BEFORE_THE_FIRST_LOOP = (SETUP, CHECKPOINT_RESTORE)
_TRAINING_PHASES = ("forward", "backward", "optimizer")
# A batch that is a list of samples may have thousands of tensors, and this is paid for in every step.
_SHAPES_KEPT = 64


class _UserCode(NamedTuple):
    """Whether the user's code, which may take memory, runs at each point of one loop outside its batches."""

    at_start: bool
    after_any_batch: bool
    after_last_batch: bool
    at_end: bool
    after_loop: bool
    """Whether the fit goes on with such code once this loop is over."""


class PhaseTracker:
    """Follows the run through its phases, and tells the meter where each one ends.

    A loop is named by the phase in which its batches begin: "forward" for training, and otherwise "sanity_check",
    "validation", "test" or "predict". Only a training batch has more than one phase. A hook may be missing (a raw
    `backward()`) or repeated (LBFGS, several optimizers), so no method relies on which one was called before.

    Three things can be open, in that Lightning may call no hook at their end: a batch, which an epoch that is cut short
    abandons; the user's hooks between two batches; and saving a checkpoint. Whichever event comes next ends them, by
    `close_open_phases`. Hooks count as "hooks" during training, and towards the loop's phase during evaluation.

    For example, a module with an `on_train_batch_end` hook gets these calls:

        event                   call of the meter           running afterwards
        begin_batch             begin_batch                 forward
        before_backward         read_peak("forward")        backward
        before_optimizer_step   read_peak("backward")       optimizer
        end_batch               end_batch("optimizer"),     hooks
                                begin_hooks
        batch_arrived           end_hooks("hooks")          forward
    """

    def __init__(self, trainer: Trainer, meter: Meter) -> None:
        module = trainer.lightning_module
        self.has_automatic_optimization = module.automatic_optimization
        self.latest_batch: BatchInfo | None = None
        """The latest batch, whether or not it is still running."""
        self.batch_shapes: list[tuple[int, ...]] = []
        """The shapes of the tensors in the latest batch of the running loop."""
        self.optimizer_steps = 0
        """The optimizer steps since the number of trainable parameters last changed, up to `MOST_COUNTED_STEPS`."""
        self._trainer = trainer
        self._meter = meter

        self._phase = SETUP
        """The phase of the running batch, or between batches the name of the loop."""
        self._is_in_batch = False
        self._is_saving = False
        self._hooks_phase: str | None = None
        """The phase that the running hooks count towards, or None if no hooks are open."""

        self._accumulated_batches = 0
        """The number of training batches since the last optimizer step."""
        self._trainable_count = 0
        self._trainable_counted_in_epoch: int | None = None
        self._first_global_step = 0
        """The Trainer's `global_step` at which `optimizer_steps` was zero."""

        callbacks = taking_memory(trainer.callbacks)  # type: ignore[attr-defined]
        self._has_hooks = partial(has_hooks, module, callbacks)
        """Returns whether the module, or a callback that may take memory, has any of the named hooks."""
        has_metrics = any(is_a(submodule, "Metric") for submodule in module.modules())
        self._user_code_in = cache(partial(_find_user_code, self._has_hooks, has_metrics))
        """Returns the `_UserCode` of a loop. The answer is cached, because it is needed after every batch."""

    @property
    def running_phase(self) -> str:
        """The phase that an allocation at this moment would count towards."""
        if self._is_saving:
            return CHECKPOINT_SAVE
        if self._hooks_phase is not None:
            return self._hooks_phase
        return self._phase

    @property
    def has_open_phase(self) -> bool:
        """Whether `close_open_phases` has anything to do."""
        return self._is_in_batch or self._is_saving or self._hooks_phase is not None

    def close_open_phases(self, arrived_bytes: int = 0) -> None:
        """End whatever has had no closing hook. `arrived_bytes` is the size of a batch that was loaded meanwhile."""
        self.end_batch()
        self._end_hooks(arrived_bytes)
        if self._is_saving:
            self._is_saving = False
            self._meter.read_peak(CHECKPOINT_SAVE)

    # Loops and epochs.

    def begin_fit(self) -> None:
        """Start measuring the hooks at the start of a fit. The weights are on the device by now."""
        if self._trainer.ckpt_path:
            return
        if self._has_hooks("on_fit_start", "on_train_start", "on_validation_start"):
            self._meter.read_peak(None)
            self._begin_hooks("forward", has_user_code=True, record_allocations=True)

    def begin_loop(self, loop: str) -> None:
        """End whatever came before a loop, and start measuring the hooks at its start."""
        had_open_hooks = self._hooks_phase is not None
        self.close_open_phases()
        if self._phase in _BEFORE_THE_FIRST_LOOP:
            # Restoring lasts until here, since only now is the optimizers' state on the device. Setup is not reported.
            self._meter.read_peak(CHECKPOINT_RESTORE if self._trainer.ckpt_path else None)
        elif not had_open_hooks:
            # Whatever has run since the last reading must not be charged to the new loop.
            self._meter.end_hooks(HOOKS)
        self._phase = loop
        self.batch_shapes = []
        has_user_code = self._user_code_in(loop).at_start
        self._begin_hooks(loop, has_user_code=has_user_code, record_allocations=has_user_code)

    def end_epoch(self) -> None:
        """Start measuring the end of an epoch. The module's hook comes next, and then the metrics are computed."""
        is_cut_short = self._is_in_batch
        self.close_open_phases()
        if self._phase in _BEFORE_THE_FIRST_LOOP:
            return
        has_user_code = self._user_code_in(self._phase).after_last_batch
        record_allocations = has_user_code and not is_cut_short
        self._begin_hooks(self._phase, has_user_code=has_user_code, record_allocations=record_allocations)

    def end_loop(self, loop: str) -> None:
        """End a loop, and start measuring the hooks that follow it."""
        self.close_open_phases()
        # An evaluation loop gets one more reading, as epoch-end hooks often concatenate every batch's results.
        self._meter.read_peak(None if loop == "forward" else loop)

        user_code = self._user_code_in(loop)
        if loop != SANITY_CHECK and user_code.at_end:
            self._begin_hooks(loop, has_user_code=True, record_allocations=True)
        else:
            has_user_code = self._trainer.state.fn == "fit" and user_code.after_loop
            self._begin_hooks("forward", has_user_code=has_user_code, record_allocations=has_user_code)
        self._phase = "forward"
        self.batch_shapes = []

    # Batches. These methods run in every step.

    def batch_arrived(self, data: Any) -> None:
        """End whatever ran since the last batch, without taking the new batch for memory that a hook allocated."""
        self.close_open_phases(tensor_bytes(data))

    def begin_batch(self, kind: str, data: Any, loader_index: int) -> None:
        """Start a batch. `kind` is "train", or the phase of an evaluation loop."""
        tensors = tensors_in(data)
        self.batch_shapes = [tensor.shape for tensor in tensors[:_SHAPES_KEPT] if not tensor.is_nested]
        is_training = kind == "train"
        if is_training and self._trainable_counted_in_epoch != self._trainer.current_epoch:
            self._notice_unfreezing()

        # The variant is whatever sets a batch's memory apart from that of others, besides its data. Optimizer state and
        # DDP's final buckets exist from the third step on, so all steps from there on are alike.
        steps_taken = min(self.optimizer_steps, 2)
        starts_accumulation = self._accumulated_batches == 0
        if is_training:
            ends_in_optimizer_step = not is_accumulating(self._trainer)
            variant: tuple[int, ...] = (self._trainable_count, steps_taken, starts_accumulation, ends_in_optimizer_step)
            if ends_in_optimizer_step:
                self._accumulated_batches = 0
            else:
                self._accumulated_batches += 1
        else:
            variant = (self._trainable_count, steps_taken, starts_accumulation, loader_index)

        self.latest_batch = BatchInfo(kind, bytes_of(tensors), variant)
        self._phase = "forward" if is_training else kind
        self._is_in_batch = True
        self._meter.begin_batch(self.latest_batch, data)

    def _notice_unfreezing(self) -> None:
        """Count steps anew once weights are frozen or unfrozen, which changes the gradients and optimizer state."""
        trainer = self._trainer
        self._trainable_counted_in_epoch = trainer.current_epoch
        trainable = [parameter for parameter in trainer.lightning_module.parameters() if parameter.requires_grad]
        if len(trainable) != self._trainable_count:
            self._trainable_count = len(trainable)
            self.optimizer_steps = 0
            self._first_global_step = trainer.global_step

    def before_backward(self) -> None:
        """End a forward pass, whichever phase was running: LBFGS runs one after each of its updates."""
        self._switch_phase("forward", "backward")

    def after_backward(self) -> None:
        """End a backward pass that another forward pass may follow, as under manual optimization."""
        self._switch_phase("backward", "forward")

    def before_optimizer_step(self) -> None:
        """Start the optimizer's phase. Under manual optimization, both Lightning and the optimizer may announce it."""
        if self._phase != "optimizer":
            self._switch_phase(self._phase, "optimizer")

    def after_optimizer_step(self) -> None:
        """End the optimizer's phase under manual optimization."""
        self._switch_phase("optimizer", "forward")

    def _switch_phase(self, ended: str, following: str) -> None:
        """Count the peak since the last reading towards `ended`, if a training batch is running."""
        if self._is_in_batch and self._phase in _TRAINING_PHASES:
            self._meter.read_peak(ended)
            self._phase = following

    def end_batch(self, *live_values: Any) -> None:
        """End the running batch, if there is one. `live_values` are the batch and the step's outputs, if at hand."""
        if not self._is_in_batch or self.latest_batch is None:
            return
        self._is_in_batch = False
        self._meter.end_batch(self._phase, *live_values)
        if self.latest_batch.kind == "train":
            self._phase = "forward"
            if self.optimizer_steps < MOST_COUNTED_STEPS:
                self.optimizer_steps = self._trainer.global_step - self._first_global_step

        # Measuring the epoch's end starts here, because Lightning computes metrics and calls the callbacks that are
        # listed before ours before it tells us of that end.
        user_code = self._user_code_in(self._phase)
        epoch_end_follows = user_code.after_last_batch and is_last_batch(self._trainer)
        if epoch_end_follows or user_code.after_any_batch:
            self._begin_hooks(self._phase, has_user_code=True, record_allocations=epoch_end_follows)

    # Checkpoints.

    def checkpoint_loaded(self, checkpoint: dict[str, Any]) -> None:
        """Start the phase of restoring, which lasts until the first loop begins."""
        self._phase = CHECKPOINT_RESTORE
        self._meter.read_peak(CHECKPOINT_RESTORE, checkpoint)

    def checkpoint_dumped(self, checkpoint: dict[str, Any]) -> None:
        """Start the phase of saving, unless a batch is running.

        The file is written after this hook, and no hook follows the writing. So the phase lasts until the next event.
        """
        if not self._is_in_batch:
            self._end_hooks()
            self._meter.read_peak(CHECKPOINT_SAVE, checkpoint)
            self._is_saving = True

    # The user's hooks.

    def _begin_hooks(self, loop: str, *, has_user_code: bool, record_allocations: bool) -> None:
        """Open the hooks between two batches. The meter is spared the work of starting if no user's code will run."""
        self._hooks_phase = HOOKS if loop == "forward" else loop
        if has_user_code:
            self._meter.begin_hooks(record_allocations=record_allocations)

    def _end_hooks(self, arrived_bytes: int = 0) -> None:
        phase = self._hooks_phase
        if phase is not None:
            self._hooks_phase = None
            self._meter.end_hooks(phase, arrived_bytes)


def _find_user_code(has_any_hook: Callable[..., bool], has_metrics: bool, loop: str) -> _UserCode:
    name = _name_in_hooks(loop)
    epoch_end_hooks = [f"on_{name}_epoch_end", f"on_{name}_end"]
    if name == "train":
        epoch_end_hooks.append("on_train_epoch_start")
    # Metrics and predictions are collected from all batches and joined at the end, without any hook.
    joins_results = has_metrics or loop == "predict"
    hook_after_loop = "on_train_start" if loop == SANITY_CHECK else "on_train_epoch_end"
    return _UserCode(
        at_start=has_any_hook(f"on_{name}_start", f"on_{name}_epoch_start"),
        after_any_batch=has_any_hook(f"on_{name}_batch_end", "on_validation_start"),
        after_last_batch=joins_results or has_any_hook(*epoch_end_hooks),
        at_end=has_any_hook(f"on_{name}_end"),
        after_loop=has_any_hook(hook_after_loop),
    )


def _name_in_hooks(loop: str) -> str:
    """Return the word for a loop in the names of Lightning's hooks, such as "train" in `on_train_start`."""
    if loop == "forward":
        return "train"
    if loop == SANITY_CHECK:
        return "validation"
    return loop
