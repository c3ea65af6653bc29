"""A `Job` is all that an estimate knows of a run. Asking "what if" is `dataclasses.replace` on one.

A role names a loop: it is the stage for the stage's own loop, and "validation" for the validation inside `fit`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from lightning_memsize.records.batch_recipes import BatchRecipe
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.edits import ModuleEdit, OptimizerEdit, SaveInSteps
from lightning_memsize.records.notes import Failure, Framework, Note, Omission
from lightning_memsize.records.parallelism import Parallelism
from lightning_memsize.records.savings import Savings
from lightning_memsize.records.schedule import EpochProfile, RunSchedule
from lightning_memsize.records.target import Target
from lightning_memsize.records.trace import STEPS, Block, Stage
from lightning_memsize.units import Budget

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class LazyBatch:
    """A batch that is built only inside the rehearsal, where stacking or indexing real samples costs no memory."""

    recipe: BatchRecipe
    """What the batch is built from."""
    epoch: EpochProfile = field(default_factory=EpochProfile)
    """What a pass over the batch's loader is like."""
    size: int | None = None
    """The batch size of the batch's loader, or of the first if it combines several. It is None if not known."""
    input_bytes: int = 0
    """About the size of the batch's tensors, or 0 if that is not known."""


class Ranks(NamedTuple):
    """The numbers of one process of a run, under the names that the Trainer has for them."""

    global_rank: int = 0
    local_rank: int = 0
    node_rank: int = 0


@dataclass(frozen=True, eq=False)
class LoopSettings:
    """What a rehearsal takes over from the user's Trainer."""

    arguments: dict[str, Any]
    """The keyword arguments for the rehearsal's own Trainer, such as those for clipping and the run's limits."""
    datamodule: Any
    """The user's LightningDataModule, or None."""
    callbacks: tuple[Any, ...]
    """All of the Trainer's callbacks."""
    loaders: tuple[Any, Any]
    """The Trainer's `train_dataloader` and `val_dataloaders`, each of which is None until its loop has set it up."""
    epoch: int
    """The Trainer's `current_epoch`."""
    validates_between_steps: bool
    """Whether validation always follows an optimizer step, and so never interrupts gradient accumulation."""
    step: int = 0
    """The Trainer's `global_step`."""
    known: dict[str, EpochProfile] = field(default_factory=dict)
    """The length and the queues of each loop, by role, as far as the Trainer knows them without reading a loader."""
    validations_per_epoch: float = 1.0
    """How often validation runs, such as 0.5 for every other epoch, unless there are `batches_between_validations`."""
    batches_between_validations: int | None = None
    """The Trainer's `val_check_interval`, if that is a number of batches."""
    keeps_predictions: bool = False
    """Whether `predict` keeps the outputs of all batches, to return them or for a prediction writer."""
    saves: Literal["nothing", "weights", "all"] = "nothing"
    """What goes into checkpoints."""
    may_stop_early: bool = False
    """Whether the run may well end before its last epoch, because a callback can stop it or it has no set limit."""


class RunProgress(NamedTuple):
    """How far the real run has come, so that a rehearsal does what is left and nothing twice."""

    reached: Literal["nothing", "set-up", "sanity check", "main loop"] = "nothing"
    """The point that the run has reached.

    By "set-up" `configure_model` has run, by "sanity check" `on_fit_start` too, and by "main loop" every start hook.
    """
    batch_is_transferred: bool = False
    """Whether the job's `batches` come from `on_*_batch_start`, so that the transfer hooks have run on them."""


class ScriptLoop(NamedTuple):
    """A training loop that a script has written itself, and that runs the steps in Lightning's place."""

    framework: Framework
    """The library that the loop is written with, which decides how advice is worded."""
    precisions: tuple[str, ...]
    """The precisions that the loop can be switched to."""


@dataclass(frozen=True, eq=False)
class Job:
    """A run to estimate. The module and the batches are the user's own. Only a rehearsal's process changes them.

    A job starts as the run that the user asked for. A search then makes variants of it, such as
    ``replace(job, precision="bf16-mixed")`` or ``job.edited(ChunkLoss("head"))``, and estimates each. A batch in a job
    is either a real one or a `LazyBatch`.
    """

    module: torch.nn.Module
    """The LightningModule or plain module that is run."""
    batches: tuple[Any, ...]
    """One training batch, or one batch for each loader of another stage. A job with none gets a partial estimate."""
    target: Target
    """The device that the run is planned for."""
    budget: Budget | None = None
    """The memory that the run may use, or None for all that the target has free."""
    stage: Stage = "fit"
    """The call of the Trainer that is estimated."""
    validation_batches: tuple[Any, ...] = ()
    """One batch for each loader of the validation inside `fit`."""
    loaders: dict[str, Any] = field(default_factory=dict)
    """The `Loaders` that the batches are from, by role. The rehearsal shows them to hooks, which may change them."""
    sanity_batches: int = 2
    """The number of validation batches that the sanity check runs before training."""
    validation_fallback: Omission | None = None
    """The note that stands for validation if that has no batches.

    If there is such a note, a validation step that cannot be traced is left out too, and the estimate does not fail.
    """
    unread: Failure | None = None
    """The reason why `batches` is empty, if that is known."""
    batch_size: int | None = None
    """The batch size of `batches`, which with a `cut` is that of a micro-batch. With None it is read from the batch."""
    stretch: Fraction = Fraction(1)
    """The factor by which every batch's sequences, or the sides of its images, are lengthened."""
    cut: BatchChoice | None = None
    """How each of `batches` is cut inside its step. `accumulate_grad_batches` then counts the micro-batches."""
    validation_cut: BatchChoice | None = None
    """How each of `validation_batches` is cut inside its step."""
    precision: str = "32-true"
    """The precision, by the full name that Trainer gives it."""
    precision_plugin: Any = None
    """The user's precision plugin, if any. It applies if it has the job's `precision` and belongs to no strategy."""
    parallelism: Parallelism = field(default_factory=Parallelism)
    """How the run is spread over devices."""
    ranks: Ranks | None = None
    """Which of the run's processes this is, or None if the estimate is for all of them."""
    accumulate_grad_batches: int = 1
    """The number of batches whose gradients go into one optimizer step."""
    loop: LoopSettings | None = None
    """The settings of the user's Trainer, or None if there is no Trainer."""
    progress: RunProgress = field(default_factory=RunProgress)
    """How far the real run has come."""
    script_loop: ScriptLoop | None = None
    """The script's own training loop, or None if the steps are run in Lightning's way."""
    on_the_gpu: tuple[Block, ...] = ()
    """The blocks that a script has put on the GPU before its Trainer starts, weights included."""
    gpu_index: int = 0
    """The index of the GPU that the step is shown, which is the one that the real run takes."""
    optimizer: Callable[[Iterable[torch.nn.Parameter]], torch.optim.Optimizer] | None = None
    """The function that builds a plain module's optimizer from its parameters, or None for AdamW."""
    loss_fn: Callable[[Any, Any], torch.Tensor] | None = None
    """The function from a plain module and a batch to the loss, or None for the output's `loss` or its sum."""
    edits: tuple[ModuleEdit, ...] = ()
    """The changes that the rehearsal makes to the module, in order."""
    optimizer_edit: OptimizerEdit | None = None
    """The change that the rehearsal makes to the optimizers."""
    clear_gradients_first: bool = False
    """Whether the last step's gradients are dropped before forward, and not after it as Lightning does."""
    notes: tuple[Note, ...] = ()
    """The notes from putting the job together, which its estimate passes on."""

    def edited(self, edit: ModuleEdit) -> Job:
        """Return the same job with one more edit of the module, after those that it has."""
        return replace(self, edits=(*self.edits, edit))

    def with_savings(self, savings: Savings) -> Job:
        """Return the same job with these savings in its steps."""
        if not savings:
            return self
        clears_gradients = self.clear_gradients_first or savings.clears_gradients
        return replace(self.edited(SaveInSteps(savings)), clear_gradients_first=clears_gradients)

    @property
    def schedule(self) -> RunSchedule:
        """The order and the sizes of the run's batches, as far as they are known before a rehearsal."""
        if self.stage == "fit":
            training_batch = self.batches[0] if self.batches else None
            inference = tuple(self._epoch_of(batch, "validation") for batch in self.validation_batches)
        else:
            training_batch = None
            inference = tuple(self._epoch_of(batch, self.stage) for batch in self.batches)
        schedule = RunSchedule(
            training=self._epoch_of(training_batch, "fit"),
            inference=inference,
            accumulate=self.accumulate_grad_batches if self.accumulates else 1,
            sanity_batches=self.sanity_batches,
        )
        if self.loop is None:
            return schedule
        # Trainer has -1 for no limit.
        max_epochs = self.loop.arguments["max_epochs"]
        if max_epochs > 0:
            schedule = replace(schedule, epochs=max_epochs)
        max_steps = self.loop.arguments["max_steps"]
        if max_steps > 0:
            schedule = replace(schedule, steps=max_steps)
        return schedule

    def _epoch_of(self, batch: Any, role: str) -> EpochProfile:
        """Return the epoch of a batch's loader. What the batch does not tell of it is taken from the Trainer."""
        epoch = batch.epoch if isinstance(batch, LazyBatch) else EpochProfile()
        if self.loop is None or role not in self.loop.known:
            return epoch
        from_trainer = self.loop.known[role]
        return replace(epoch, length=epoch.length or from_trainer.length, queues=epoch.queues or from_trainer.queues)

    def takes_iterator(self, step: str | None = None) -> bool:
        """Return whether the method named `step`, by default the stage's own, fetches its batches itself."""
        method = getattr(self.module, step or STEPS[self.stage], None)
        # Lightning itself goes by the name of this parameter.
        return method is not None and "dataloader_iter" in inspect.signature(method).parameters

    @property
    def framework(self) -> Framework | None:
        """The library that a script's own loop is written with, or None if there is no such loop."""
        if self.script_loop is None:
            return None
        return self.script_loop.framework

    @property
    def accumulates(self) -> bool:
        """Whether `accumulate_grad_batches` has any effect."""
        return self.stage == "fit" and getattr(self.module, "automatic_optimization", True)
