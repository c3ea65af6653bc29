"""What lasts from one batch of a loop to the next: its chooser, its counts, and what has been warned of."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from lightning.pytorch import Trainer

from lightning_memsize._compat.callbacks import has_hooks, taking_memory
from lightning_memsize._compat.classes import package_of
from lightning_memsize._compat.lightning_steps import module_internals
from lightning_memsize.micro_batches.chooser import Chooser, Loads
from lightning_memsize.micro_batches.defragmenting import defragment, state_tensors_of
from lightning_memsize.micro_batches.gpu_room import room_on
from lightning_memsize.micro_batches.held_logs import HeldLogs
from lightning_memsize.micro_batches.ranks import RankGroup
from lightning_memsize.micro_batches.snapshot import StateIndex
from lightning_memsize.records.additivity import Caveat
from lightning_memsize.records.step_plan import StepPlan
from lightning_memsize.records.trace import STEPS
from lightning_memsize.report import micro_batches as words


class Observer(Protocol):
    """What a loop tells the monitor."""

    def before_backward(self) -> None: ...

    def between_micro_batches(self) -> None: ...

    def count_batch(self, micro_batches: int, *, recovered: bool) -> None: ...

    def expect_shortage(self) -> None: ...

    def expect_other_peaks(self) -> None: ...

    def leak_so_far(self) -> str | None: ...


class Passed(NamedTuple):
    load: float
    """The highest of the batch's micro-batches."""
    was_emptied: bool = False
    """The cache was emptied before each."""


class LoopState:
    """The micro-batches of one role: training, validation, test or prediction."""

    def __init__(self, trainer: Trainer, role: str, observer: Observer, warn: Callable[[str], None]) -> None:
        self.trainer, self.role, self.observer = trainer, role, observer
        self.module: Any = trainer.lightning_module
        self.device = trainer.strategy.root_device
        self.step = STEPS.get(role, "validation_step")
        self.chooser = Chooser(StepPlan(), lambda: None, None)
        self.ranks = RankGroup(trainer, trains=role == "fit")
        self.logs = HeldLogs(self.module)
        self.batches = 0
        self.loads: Loads | None = None
        """Those of the batch that is about to run."""
        self.passed: Passed | None = None
        """Set when that batch has got through with no failure."""
        self.loss_weight = 1.0
        """A resized loader's batches do not all count alike."""
        self._on_warning = warn
        self._told: set[Caveat] = set()
        self._has_told_of_recovery = False
        self._index: StateIndex | None = None
        self._weights: list[torch.Tensor] | None = None

    def follow(self, chooser: Chooser) -> None:
        self.chooser, self._index, self.loads = chooser, None, None
        if chooser.plan.choice and chooser.plan.choice.cuts:
            self._told.update(chooser.plan.additivity.caveats)  # The plan's own warning has named them.

    def expect(self, loads: Loads) -> None:
        """Take the loads of the next batch. They are worked out before its step, as that may take a rehearsal."""
        self.loads, self.passed = loads, None
        if not self.chooser.fits_whole(loads):
            self.read_room(is_between_steps=True)

    def read_room(self, *, is_between_steps: bool) -> None:
        """More room than the plan has counted on is used only where running out of it would be survived."""
        plan, room = self.chooser.plan, room_on(self.device)
        if room is None:
            return
        if plan.peaks and not (plan.has_the_gpu and self.ranks.recover_alone):
            room = room._replace(size_bytes=min(room.size_bytes, plan.most_bytes))
        self.chooser.set_room(room if is_between_steps else room._replace(pinned_bytes=self.chooser.pinned_bytes))

    def defragment(self) -> None:
        """Pack the gradients and the optimizers' state on a GPU, unless the strategy has buffers that hold them."""
        if self.device.type != "cuda" or self.ranks.is_sharded:
            return
        tensors = state_tensors_of(self.trainer.optimizers)
        ddp = self.ranks.ddp
        if ddp is None or not ddp.gradient_as_bucket_view:
            tensors += [weight.grad for weight in self.weights if weight.grad is not None]
        defragment(tensors, self.device)

    def end_batch(self) -> Passed | None:
        self.loads = None
        return self.passed

    def end_epoch(self) -> None:
        """Callbacks may add or replace parts of the module between epochs."""
        self._index = self._weights = None
        self.ranks.end_loop()

    @property
    def index(self) -> StateIndex:
        if self._index is None:
            internals = module_internals(package_of(self.module))
            self._index = StateIndex(self.module, self.chooser.plan.additivity.written, internals)
        return self._index

    @property
    def weights(self) -> list[torch.Tensor]:
        """All that may get a gradient, which includes what the optimizer has from outside the module."""
        if self._weights is None:
            groups = (group for optimizer in self.trainer.optimizers for group in optimizer.param_groups)
            optimized = () if self.ranks.is_sharded else (weight for group in groups for weight in group["params"])
            self._weights = list(dict.fromkeys([*self.module.parameters(), *optimized]))
        return self._weights

    @property
    def are_outputs_read(self) -> bool:
        name = "train" if self.role == "fit" else self.step.removesuffix("_step")
        callbacks = taking_memory(self.trainer.callbacks)  # type: ignore[attr-defined]
        return self.role == "predict" or has_hooks(self.module, callbacks, f"on_{name}_batch_end")

    def tell(self, caveats: Iterable[Caveat], size: int, whole: int, failure: str | None) -> None:
        """Warn of the first recovery, and of each doubt once. `size` is that of the largest micro-batch."""
        news = [caveat for caveat in dict.fromkeys(caveats) if caveat not in self._told]
        self._told.update(news)
        parts = []
        if failure is not None and not self._has_told_of_recovery:
            self._has_told_of_recovery = True
            parts.append(words.recovered(self.role, self.trainer.global_step, failure, size, whole))
        if news and (parts or failure is not None or self.trainer.is_global_zero):
            parts.append(words.differs(size, whole, news))
        if parts:
            self.warn(" ".join(parts))

    def warn(self, message: str) -> None:
        self._on_warning(f"[rank {self.trainer.global_rank}] {message}" if self.trainer.world_size > 1 else message)
