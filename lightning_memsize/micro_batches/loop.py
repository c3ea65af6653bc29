"""The state that lasts from one batch of a loop to the next: its chooser, its counts, and what has been warned of."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from lightning.pytorch import Trainer

from lightning_memsize._compat.callbacks import has_hooks, taking_memory
from lightning_memsize._compat.classes import package_of
from lightning_memsize._compat.lightning_steps import module_internals
from lightning_memsize.micro_batches.chooser import Chooser, Loads
from lightning_memsize.micro_batches.defragmenting import defragment, movable_state_of
from lightning_memsize.micro_batches.gpu_memory import AvailableMemory, available_memory
from lightning_memsize.micro_batches.held_logs import HeldLogs
from lightning_memsize.micro_batches.ranks import RankGroup
from lightning_memsize.micro_batches.savings import LiveSavings
from lightning_memsize.micro_batches.snapshot import StateIndex
from lightning_memsize.records.additivity import Caveat
from lightning_memsize.records.roles import batch_hooks_of, step_name_of
from lightning_memsize.records.step_plan import StepPlan
from lightning_memsize.report import micro_batches as words

_DEFRAGMENTING_WAIT_GROWTH = 2


class Observer(Protocol):
    """The part of the monitor that a loop reports to."""

    def before_backward(self) -> None:
        """Take note that a backward pass begins for which Lightning's hooks do not fire."""

    def between_micro_batches(self) -> None:
        """Take note that such a backward pass has ended."""

    def count_batch(self, micro_batches: int, *, recovered: bool) -> None:
        """Count a batch that has run in so many micro-batches, and whether it ran out of memory on the way."""

    def expect_shortage(self) -> None:
        """Stop warning of the budget and the prediction, since the user hears of running out of memory anyway."""

    def expect_larger_steps(self) -> None:
        """Take note that a step had a higher load than the estimate's, so that its peak does not judge the estimate."""

    def leak_so_far(self) -> str | None:
        """Return a description of the leak, if memory has been growing from step to step."""


class CompletedBatch(NamedTuple):
    """The record of a batch that has got through with no failure, to be held against its measured peak."""

    load: float
    """The highest load among the batch's micro-batches."""
    was_emptied: bool = False
    """Whether the cache was emptied before each micro-batch."""


class LoopState:
    """Everything that the batches of one role share. A role is training, validation, test or prediction.

    The planner hands over a Chooser through `follow`. For each batch, the callback's hooks then call `expect` before
    the step and `end_batch` after it. In between, a `BatchRun` runs the batch, and reads and updates this state.
    """

    def __init__(
        self, trainer: Trainer, role: str, observer: Observer, warn: Callable[[str], None], savings: LiveSavings
    ) -> None:
        self.trainer = trainer
        self.role = role
        self.observer = observer
        self.savings = savings
        self.module: Any = trainer.lightning_module
        self.device = trainer.strategy.root_device
        self.step_name = step_name_of(role)
        self.chooser = Chooser(StepPlan(), expected_size=lambda: None, rehearse=None)
        self.ranks = RankGroup(trainer, trains=role == "fit")
        self.logs = HeldLogs(self.module)
        self.batches_started = 0
        self.foreseen_loads: Loads | None = None
        """The loads of the batch that is about to run."""
        self.passed: CompletedBatch | None = None
        """The record of that batch, once it has got through with no failure."""
        self.loss_weight = 1.0
        """The factor on the running batch's loss, since the batches of a resized loader do not all count alike."""
        self._next_defragmenting = 0
        """The number of the first batch before which the loop may defragment again."""
        self._on_warning = warn
        self._reported_caveats: set[Caveat] = set()
        self._has_reported_recovery = False
        self._state_index: StateIndex | None = None
        self._weights: list[torch.Tensor] | None = None

    # The start and the end of batches and epochs.

    def follow(self, chooser: Chooser) -> None:
        """Cut the batches by this chooser, and its plan, from now on."""
        self.chooser = chooser
        self.foreseen_loads = None
        self._state_index = None
        plan = chooser.plan
        if plan.choice is not None and plan.choice.cuts:
            self._reported_caveats.update(plan.additivity.caveats)  # The plan's own warning has named them.

    def expect(self, loads: Loads) -> None:
        """Take the loads of the next batch. They are worked out before its step, as that may take a rehearsal."""
        self.foreseen_loads = loads
        self.passed = None
        if not self.chooser.fits_whole(loads):
            self.read_available_memory(is_between_steps=True)

    def end_batch(self) -> CompletedBatch | None:
        """Return the record of the batch that has just run, or None if it ran out of memory on the way."""
        self.foreseen_loads = None
        return self.passed

    def end_epoch(self) -> None:
        """Forget what was found in the module, since callbacks may add or replace parts of it between epochs."""
        self._state_index = None
        self._weights = None
        self.ranks.end_loop()

    # The GPU's memory.

    def read_available_memory(self, *, is_between_steps: bool) -> None:
        """Tell the chooser how much memory the GPU can give now."""
        available = available_memory(self.device)
        if available is None:
            return
        size_bytes, fragmented_bytes = available
        plan = self.chooser.plan
        # More memory than the plan has counted on is used only where running out of it would be survived.
        if plan.peaks:
            may_exceed_the_plan = plan.may_use_whole_gpu and self.ranks.can_recover_alone
            if not may_exceed_the_plan:
                size_bytes = min(size_bytes, plan.most_bytes)
        if not is_between_steps:
            # Within a step, the figure includes the free blocks beside activations, which go when those do.
            fragmented_bytes = self.chooser.fragmented_bytes
        self.chooser.set_available_memory(AvailableMemory(size_bytes, fragmented_bytes))

    def defragment_if_worthwhile(self) -> None:
        """Before a training batch that will be cut, defragment if much of the GPU is lost beside long-lived tensors.

        That takes a while, and the gaps may be beside tensors that cannot move, so it is tried ever more rarely.
        """
        is_worthwhile = self.chooser.plan.may_use_whole_gpu and self.chooser.is_notably_fragmented
        if not is_worthwhile or self.batches_started < self._next_defragmenting:
            return
        self._next_defragmenting = _DEFRAGMENTING_WAIT_GROWTH * self.batches_started
        self.defragment()
        self.read_available_memory(is_between_steps=True)

    def defragment(self) -> None:
        """Pack the gradients and the optimizers' state on a GPU, unless the strategy has buffers that hold them."""
        if self.device.type != "cuda" or self.ranks.is_sharded:
            return
        tensors = movable_state_of(self.trainer.optimizers)
        ddp = self.ranks.ddp
        if ddp is None or not ddp.gradient_as_bucket_view:
            tensors += [weight.grad for weight in self.weights if weight.grad is not None]
        defragment(tensors, self.device)

    # The module.

    @property
    def state_index(self) -> StateIndex:
        """The places where the module keeps state, as they were at the first use in this epoch."""
        if self._state_index is None:
            internals = module_internals(package_of(self.module))
            self._state_index = StateIndex(self.module, self.chooser.plan.additivity.written, internals)
        return self._state_index

    @property
    def weights(self) -> list[torch.Tensor]:
        """The tensors that may get a gradient, which include those that an optimizer has from outside the module."""
        if self._weights is None:
            weights = list(self.module.parameters())
            if not self.ranks.is_sharded:
                for optimizer in self.trainer.optimizers:
                    for group in optimizer.param_groups:
                        weights.extend(group["params"])
            self._weights = list(dict.fromkeys(weights))
        return self._weights

    @property
    def are_outputs_read(self) -> bool:
        """Whether the step's output reaches the user's code, as a prediction or in a hook at the end of the batch."""
        if self.role == "predict":
            return True
        _, end_hook = batch_hooks_of(self.role)
        callbacks = taking_memory(self.trainer.callbacks)  # type: ignore[attr-defined]
        return has_hooks(self.module, callbacks, end_hook)

    # Warnings.

    def report_batch(self, caveats: Iterable[Caveat], size: int, whole: int, failed_pass: str | None) -> None:
        """Warn of the loop's first recovery, and of each caveat once.

        The batch had `whole` samples, and its largest micro-batch `size`. `failed_pass` is "forward" or "backward" if
        the batch ran out of memory.
        """
        new_caveats = [caveat for caveat in dict.fromkeys(caveats) if caveat not in self._reported_caveats]
        self._reported_caveats.update(new_caveats)
        sentences = []
        if failed_pass is not None and not self._has_reported_recovery:
            self._has_reported_recovery = True
            sentences.append(words.recovered(self.role, self.trainer.global_step, failed_pass, size, whole))
        # The first rank speaks for all, except of what may have happened on this rank alone.
        may_be_alone = failed_pass is not None or any(caveat.comes_from_the_data for caveat in new_caveats)
        if new_caveats and (may_be_alone or self.trainer.is_global_zero):
            sentences.append(words.differs(size, whole, new_caveats))
        if sentences:
            self.warn(" ".join(sentences))

    def warn(self, message: str) -> None:
        """Give the user a warning, which names this rank if there are several."""
        if self.trainer.world_size > 1:
            message = f"[rank {self.trainer.global_rank}] {message}"
        self._on_warning(message)
