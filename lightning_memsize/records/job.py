"""Job: everything that an estimate depends on. Asking "what if" is `dataclasses.replace` on one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from lightning_memsize.records.batch_recipes import BatchRecipe
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.edits import ModuleEdit, OptimizerEdit
from lightning_memsize.records.notes import Failure, Framework, Note, Omission
from lightning_memsize.records.parallelism import Parallelism
from lightning_memsize.records.schedule import EpochProfile, RunSchedule
from lightning_memsize.records.target import Target
from lightning_memsize.records.trace import STEPS, Block, Stage
from lightning_memsize.units import Budget

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class LazyBatch:
    """A batch that is built once inside the rehearsal, where stacking or indexing real samples costs no memory."""

    recipe: BatchRecipe
    epoch: EpochProfile = field(default_factory=EpochProfile)
    """Of the loader that it stands for."""
    size: int | None = None


@dataclass(frozen=True, eq=False)
class LoopSettings:
    """What a rehearsal takes over from the user's Trainer."""

    arguments: dict[str, Any]
    """Clipping and limits, as `Trainer` takes them."""
    datamodule: Any
    callbacks: tuple[Any, ...]
    loaders: tuple[Any, Any]
    """Of training and validation. They exist only from the first batch on."""
    epoch: int
    validates_between_steps: bool
    """Validation never interrupts accumulation."""
    step: int = 0
    known: dict[str, EpochProfile] = field(default_factory=dict)
    """By role, what the Trainer knows of a loop without reading its loader."""
    validations: float = 1.0
    """In each epoch. A negative number is the batches between two."""
    keeps_predictions: bool = False
    saves: Literal["nothing", "weights", "all"] = "nothing"
    """What goes into checkpoints."""
    may_stop_early: bool = False


class RunProgress(NamedTuple):
    """How far the real run has come, so that a rehearsal does what is left and nothing twice."""

    reached: Literal["nothing", "set-up", "sanity check", "main loop"] = "nothing"
    """By "set-up" `configure_model` has run, by the sanity check `on_fit_start`, and then every start hook."""
    batch_is_transferred: bool = False
    """The job's `batches` come from `on_*_batch_start`, so the transfer hooks have run on them."""


class ScriptLoop(NamedTuple):
    """A training loop that a script has written itself, and that runs the steps in Lightning's place."""

    framework: Framework
    precisions: tuple[str, ...]
    """The precisions that the loop can be switched to."""


@dataclass(frozen=True, eq=False)
class Job:
    """A run to estimate. The module and the batches are the user's own. Only a rehearsal's process changes them."""

    module: torch.nn.Module
    batches: tuple[Any, ...]
    """One training batch, or one batch for each loader of another stage. None at all gives a partial estimate."""
    target: Target
    budget: Budget | None = None
    stage: Stage = "fit"
    validation_batches: tuple[Any, ...] = ()
    """In `fit`, one batch for each validation loader."""
    sanity_batches: int = 2
    """How many of those run before training."""
    validation_fallback: Omission | None = None
    """If set, validation that has no batches or fails on them is left out with this note, and is no failure."""
    unread: Failure | None = None
    """Why `batches` is empty."""
    batch_size: int | None = None
    """Read from the batch when left out."""
    stretch: Fraction = Fraction(1)
    """By how much every batch's sequences, or the sides of its images, are lengthened."""
    cut: BatchChoice | None = None
    """How each of `batches` is cut inside its step. `accumulate_grad_batches` then counts the micro-batches."""
    validation_cut: BatchChoice | None = None
    precision: str = "32-true"
    precision_plugin: Any = None
    """It applies while its own `precision` is the job's."""
    parallelism: Parallelism = field(default_factory=Parallelism)
    accumulate_grad_batches: int = 1
    loop: LoopSettings | None = None
    """None without a Trainer."""
    progress: RunProgress = field(default_factory=RunProgress)
    script_loop: ScriptLoop | None = None
    on_the_gpu: tuple[Block, ...] = ()
    """What a script has put there before its Trainer starts, weights included."""
    gpu_index: int = 0
    """The number of the GPU that the step is shown, which is the one that the real run takes."""
    optimizer: Callable[[Iterable[torch.nn.Parameter]], torch.optim.Optimizer] | None = None
    loss_fn: Callable[[Any, Any], torch.Tensor] | None = None
    edits: tuple[ModuleEdit, ...] = ()
    optimizer_edit: OptimizerEdit | None = None
    clear_gradients_first: bool = False
    """Drop the last step's gradients before forward, not after it as Lightning does."""
    notes: tuple[Note, ...] = ()

    def edited(self, edit: ModuleEdit) -> Job:
        """Return the same job with one more edit of the module, after those that it has."""
        return replace(self, edits=(*self.edits, edit))

    @property
    def schedule(self) -> RunSchedule:
        training, inference = (self.batches, self.validation_batches) if self.stage == "fit" else ((), self.batches)
        accumulate = self.accumulate_grad_batches if self.accumulates else 1
        role = "validation" if self.stage == "fit" else self.stage
        schedule = RunSchedule(
            self._epoch(next(iter(training), None), "fit"), tuple(self._epoch(batch, role) for batch in inference)
        )
        schedule = replace(schedule, accumulate=accumulate, sanity_batches=self.sanity_batches)
        if self.loop is None:
            return schedule
        epochs, steps = (self.loop.arguments[name] for name in ("max_epochs", "max_steps"))
        return replace(schedule, epochs=max(epochs, 0), steps=max(steps, 0))

    def _epoch(self, batch: Any, role: str) -> EpochProfile:
        epoch = batch.epoch if isinstance(batch, LazyBatch) else EpochProfile()
        known = self.loop.known.get(role, epoch) if self.loop else epoch
        return replace(epoch, length=epoch.length or known.length, queues=epoch.queues or known.queues)

    def takes_iterator(self, step: str = "") -> bool:
        """Whether that step, by default the stage's own, fetches its batches itself."""
        method = getattr(self.module, step or STEPS[self.stage], None)
        return method is not None and "dataloader_iter" in inspect.signature(method).parameters

    @property
    def framework(self) -> Framework | None:
        return self.script_loop.framework if self.script_loop else None

    @property
    def accumulates(self) -> bool:
        """Whether `accumulate_grad_batches` has any effect."""
        return self.stage == "fit" and getattr(self.module, "automatic_optimization", True)
