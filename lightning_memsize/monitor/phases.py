"""Turns Lightning's hooks into laps of a meter."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize._compat.lightning_run import is_accumulating
from lightning_memsize.batches import tensors_in
from lightning_memsize.monitor.meters.protocol import Batch, Meter
from lightning_memsize.records.trace import SETUP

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
        self._automatic = trainer.lightning_module.automatic_optimization
        self._first_global_step = 0
        self._epoch = -1
        self._trainable = 0

    def begin_loop(self, phase: str) -> None:
        self.settle()
        if self.current in (SETUP, CHECKPOINT_RESTORE):
            # Only now is the optimizers' state on the device.
            self._meter.lap(CHECKPOINT_RESTORE if self._trainer.ckpt_path else None)
        else:
            self._meter.lap(None)
        self.current, self.shapes = phase, []

    def end_loop(self, phase: str) -> None:
        """Take one more lap, as epoch-end hooks often concatenate every batch's results."""
        self.settle()
        self._meter.lap(phase)
        self.current, self.shapes = "forward", []

    def begin_batch(self, kind: str, data: Any, loader: int) -> None:
        if self._in_batch or self._saving:
            self.settle()
        tensors = tensors_in(data)
        size_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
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
        self.batch = Batch(kind, size_bytes, variant)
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

    def before_backward(self) -> None:
        # Whatever was open, a forward pass came last: LBFGS runs one after each of its updates.
        self._switch("forward", "backward")

    def after_backward(self) -> None:
        if not self._automatic:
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
            self._meter.lap(CHECKPOINT_SAVE, checkpoint)
            self._saving = True

    @property
    def name(self) -> str:
        return CHECKPOINT_SAVE if self._saving else self.current

    def settle(self) -> None:
        """Close what has had no closing hook."""
        self.end_batch()
        if self._saving:
            self._saving = False
            self._meter.lap(CHECKPOINT_SAVE)
