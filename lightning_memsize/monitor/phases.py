"""Turns Lightning's hooks into laps of a meter."""

from functools import cache, partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize._compat.callbacks import has_hooks, taking_memory
from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.lightning_run import is_accumulating, is_last_batch
from lightning_memsize.inputs.batches import bytes_of, tensor_bytes, tensors_in
from lightning_memsize.monitor.meters.protocol import Batch, Meter
from lightning_memsize.records.trace import HOOKS, SETUP

SANITY_CHECK = "sanity_check"
CHECKPOINT_SAVE = "checkpoint_save"
CHECKPOINT_RESTORE = "checkpoint_restore"
SETTLED_STEPS = 20
"""Optimizer steps are counted up to here."""
_SHAPES_KEPT = 4


class Phases:
    """Tracks the phase. A hook may be missing (a raw `backward()`) or repeated (LBFGS, several optimizers)."""

    def __init__(self, trainer: Trainer, meter: Meter) -> None:
        self.current = SETUP
        self.batch: Batch | None = None
        """The latest, whether or not it is still running."""
        self.shapes: list[tuple[int, ...]] = []
        self.optimizer_steps = 0
        self._trainer = trainer
        self._meter = meter
        self._in_batch = False
        self._saving = False
        self._micro_batches = 0
        self.is_automatic = trainer.lightning_module.automatic_optimization
        self._first_global_step = 0
        self._epoch = -1
        self._trainable = 0
        self._in_hooks: str | None = None
        """The phase of the user's hooks that are running between two batches."""
        module, callbacks = trainer.lightning_module, taking_memory(trainer.callbacks)  # type: ignore[attr-defined]
        self._has_hooks = cache(partial(has_hooks, module, callbacks))
        self._work: dict[str, tuple[bool, bool]] = {}
        self._has_metrics = any(is_a(part, "Metric") for part in module.modules())

    def begin_loop(self, phase: str) -> None:
        was_open = self._in_hooks
        self.settle()
        if self.current in (SETUP, CHECKPOINT_RESTORE):
            # Only now is the optimizers' state on the device.
            self._meter.lap(CHECKPOINT_RESTORE if self._trainer.ckpt_path else None)
        elif not was_open:
            self._meter.end_hooks(HOOKS)
        self.current, self.shapes = phase, []
        loop = _loop_of(phase)
        self._begin_hooks(phase, closely=self._has_hooks(f"on_{loop}_start", f"on_{loop}_epoch_start"))

    def begin_fit(self) -> None:
        """The weights are on the device, and the start hooks are next."""
        if not self._trainer.ckpt_path and self._has_hooks("on_fit_start", "on_train_start", "on_validation_start"):
            self._meter.lap(None)
            self._begin_hooks("forward", closely=True)

    def end_epoch(self) -> None:
        """The module's hook is next, and then the metrics are computed."""
        is_cut_short = self._in_batch
        self.settle()
        if self.current not in (SETUP, CHECKPOINT_RESTORE):
            has_work = self._work_after(self.current)[0]
            self._begin_hooks(self.current, closely=has_work and not is_cut_short, often=has_work)

    def _work_after(self, phase: str) -> tuple[bool, bool]:
        """Whether the user's code runs after the last batch of this phase, and whether it may after any."""
        if phase not in self._work:
            loop = _loop_of(phase)
            next_start = ["on_train_epoch_start"] if loop == "train" else []
            keeps = self._has_metrics or phase == "predict"
            self._work[phase] = (
                keeps or self._has_hooks(f"on_{loop}_epoch_end", f"on_{loop}_end", *next_start),
                self._has_hooks(f"on_{loop}_batch_end", "on_validation_start"),
            )
        return self._work[phase]

    def end_loop(self, phase: str) -> None:
        """Take one more lap, as epoch-end hooks often concatenate every batch's results."""
        self.settle()
        self._meter.lap(phase if phase != "forward" else None)
        if phase != SANITY_CHECK and self._has_hooks(f"on_{_loop_of(phase)}_end"):
            self._begin_hooks(phase, closely=True)
        else:
            following = "on_train_start" if phase == SANITY_CHECK else "on_train_epoch_end"
            self._begin_hooks("forward", closely=self._trainer.state.fn == "fit" and self._has_hooks(following))
        self.current, self.shapes = "forward", []

    def _begin_hooks(self, phase: str, *, closely: bool, often: bool = False) -> None:
        """Those of an evaluation loop count towards its phase. With neither flag, the user has none here."""
        self._in_hooks = HOOKS if phase == "forward" else phase
        if closely or often:
            self._meter.begin_hooks(closely=closely)

    def _end_hooks(self, arrived_bytes: int = 0) -> None:
        if (phase := self._in_hooks) is not None:
            self._in_hooks = None
            self._meter.end_hooks(phase, arrived_bytes)

    @property
    def is_open(self) -> bool:
        """Whether there is anything to `settle`."""
        return bool(self._in_batch or self._saving or self._in_hooks)

    def batch_arrived(self, data: Any) -> None:
        self.settle(tensor_bytes(data))

    def begin_batch(self, kind: str, data: Any, loader: int) -> None:
        tensors = tensors_in(data)
        self.shapes = [tensor.shape for tensor in tensors[:_SHAPES_KEPT] if not tensor.is_nested]
        if kind == "train" and self._epoch != self._trainer.current_epoch:
            self._notice_unfreezing()
        # Optimizer state and DDP's final buckets exist from the third step on.
        stage = min(self.optimizer_steps, 2)
        if kind == "train":
            steps = not is_accumulating(self._trainer)
            variant = (self._trainable, stage, self._micro_batches == 0, int(steps))
            self._micro_batches = 0 if steps else self._micro_batches + 1
        else:
            variant = (self._trainable, stage, self._micro_batches == 0, loader)
        self.batch = Batch(kind, bytes_of(tensors), variant)
        self.current, self._in_batch = "forward" if kind == "train" else kind, True
        self._meter.begin_batch(self.batch, data)

    def _notice_unfreezing(self) -> None:
        """Count steps anew once weights are unfrozen, which brings new gradients and optimizer state."""
        self._epoch = self._trainer.current_epoch
        trainable = sum(parameter.requires_grad for parameter in self._trainer.lightning_module.parameters())
        if trainable != self._trainable:
            self._trainable, self.optimizer_steps, self._first_global_step = trainable, 0, self._trainer.global_step

    def end_batch(self, *passing: Any) -> None:
        if not self._in_batch or self.batch is None:
            return
        self._in_batch = False
        self._meter.end_batch(self.current, *passing)
        if self.batch.kind == "train":
            self.current = "forward"
            if self.optimizer_steps < SETTLED_STEPS:
                self.optimizer_steps = self._trainer.global_step - self._first_global_step
        ends_with_work, is_followed = self._work_after(self.current)
        # Metrics are computed, and the callbacks that are listed before ours called, before we hear of the end.
        closely = ends_with_work and is_last_batch(self._trainer)
        if closely or is_followed:
            self._begin_hooks(self.current, closely=closely, often=True)

    def before_backward(self) -> None:
        # Whatever was open, a forward pass came last: LBFGS runs one after each of its updates.
        self._switch("forward", "backward")

    def after_backward(self) -> None:
        """Under manual optimization. Otherwise backward lasts until the optimizer's step or the batch's end."""
        self._switch("backward", "forward")

    def before_optimizer_step(self) -> None:
        if self.current != "optimizer":
            self._switch(self.current, "optimizer")

    def after_optimizer_step(self) -> None:
        self._switch("optimizer", "forward")

    def _switch(self, ended: str, following: str) -> None:
        if self._in_batch and self.current in ("forward", "backward", "optimizer"):
            self._meter.lap(ended)
            self.current = following

    def checkpoint_loaded(self, checkpoint: dict[str, Any]) -> None:
        self.current = CHECKPOINT_RESTORE
        self._meter.lap(CHECKPOINT_RESTORE, checkpoint)

    def checkpoint_dumped(self, checkpoint: dict[str, Any]) -> None:
        """Open the saving phase. The file is written after this hook and none follows, so it lasts until the next."""
        if not self._in_batch:
            self._end_hooks()
            self._meter.lap(CHECKPOINT_SAVE, checkpoint)
            self._saving = True

    @property
    def name(self) -> str:
        return CHECKPOINT_SAVE if self._saving else self._in_hooks or self.current

    def settle(self, arrived_bytes: int = 0) -> None:
        """Close what has had no closing hook."""
        self.end_batch()
        self._end_hooks(arrived_bytes)
        if self._saving:
            self._saving = False
            self._meter.lap(CHECKPOINT_SAVE)


def _loop_of(phase: str) -> str:
    """Its name in Lightning's hooks."""
    return "validation" if phase == SANITY_CHECK else "train" if phase == "forward" else phase
