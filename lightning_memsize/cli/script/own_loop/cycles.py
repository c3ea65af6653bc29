"""Dividing a script's training into update cycles, and finding the one that a long run repeats."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lightning_memsize.records.trace import Event
from lightning_memsize.rehearsal.growth import BatchGain
from lightning_memsize.rehearsal.tracing.hollow import Ledger

# How many steps one optimizer may take while another has yet to take one, as with a GAN's critic ratio.
_MOST_STEPS_PER_CYCLE = 12


@dataclass
class UpdateCycle:
    """The work from one step of every optimizer to the next. Positions are indices among the ledger's events."""

    start: int
    end: int
    """The position at which the cycle was completed. Until then it equals `start`."""
    backward_ends: list[int] = field(default_factory=list)
    """The position after each backward that has added to the weights' gradients."""
    batch_count: int = 0
    """The number of batches that were fetched from the first training loader."""
    step_count: int = 0
    """The number of optimizer steps, without those inside a backward or inside another optimizer's step."""

    @property
    def accumulation(self) -> int:
        """The number of batches whose gradients are summed, or 1 if the cycle is no plain gradient accumulation."""
        backward_count = len(self.backward_ends)
        # A loop without a loader fetches nothing.
        has_one_backward_per_batch = self.batch_count in (0, backward_count)
        if self.step_count <= 1 and has_one_backward_per_batch:
            return max(backward_count, 1)
        return 1


def bytes_left(events: list[Event]) -> int:
    """Return how much more the device holds after these events than before, apart from the training state."""
    return BatchGain.of(events, on_a_gpu=True).size_bytes


class UpdateCycles:
    """The update cycles of one rehearsal, and the count of optimizer steps that tells when a cycle is complete.

    A cycle is complete once every weight of the model that some optimizer trains has had a step. The first cycle makes
    the optimizers' state, so it is never the steady one that a long run repeats. The second is, unless it leaves
    tensors behind. Then the third is, which shows whether they pile up.
    """

    def __init__(self, root: nn.Module, ledger: Ledger) -> None:
        self.completed: list[UpdateCycle] = []
        self.current: UpdateCycle
        """The cycle in progress, from `begin` on."""
        self.steady_index: int | None = None
        """The index in `completed` of the cycle that a long run repeats, once that is known."""
        self._root = root
        self._ledger = ledger
        self._steps_by_optimizer: Counter[int] = Counter()
        """The number of steps in the current cycle, by the id of the optimizer."""
        self._running_optimizers: list[Any] = []
        """The optimizers whose `step` is running. There are several if one optimizer wraps another."""
        self._ids_in_running_step: set[int] = set()
        """The ids of all optimizers that have been called since the outermost running step began."""

    @property
    def is_steady(self) -> bool:
        """Whether the cycle that a long run repeats has been completed."""
        return self.steady_index is not None

    @property
    def has_stepped(self) -> bool:
        """Whether any optimizer has finished a step in the current cycle."""
        return bool(self._steps_by_optimizer)

    @property
    def is_in_a_step(self) -> bool:
        """Whether some optimizer's `step` is running."""
        return bool(self._running_optimizers)

    def begin(self) -> None:
        """Begin the first cycle, at the ledger's present position."""
        position = self._ledger.position()
        self.current = UpdateCycle(start=position, end=position)

    def enter_step(self, optimizer: Any) -> None:
        """Note that an optimizer's `step` has been called."""
        self._running_optimizers.append(optimizer)
        self._ids_in_running_step.add(id(optimizer))

    def exit_step(self) -> None:
        """Note that the innermost `step` has returned. After the outermost, each optimizer in it has had one step."""
        self._running_optimizers.pop()
        if not self._running_optimizers:
            self._steps_by_optimizer.update(self._ids_in_running_step)
            self._ids_in_running_step.clear()

    def idle_among(self, optimizers: list[Any]) -> list[Any]:
        """Return the optimizers that train some weight of the model which has had no step in the current cycle."""
        waiting_weights = set(map(id, self._root.parameters()))
        for optimizer in optimizers:
            if id(optimizer) in self._steps_by_optimizer:
                waiting_weights -= _trainable_weight_ids(optimizer)
        return [optimizer for optimizer in optimizers if _trainable_weight_ids(optimizer) & waiting_weights]

    def has_waited_long_enough(self) -> bool:
        """Return whether one optimizer has taken so many steps that the cycle should end without the idle ones."""
        return max(self._steps_by_optimizer.values()) >= _MOST_STEPS_PER_CYCLE

    def complete_current(self) -> None:
        """End the current cycle at the ledger's present position, and begin the next."""
        self._steps_by_optimizer.clear()
        position = self._ledger.position()
        self.current.end = position
        self.completed.append(self.current)
        self.current = UpdateCycle(start=position, end=position)

    def latest_can_be_steady(self) -> bool:
        """Return whether the cycle that has just been completed can stand for those of a long run."""
        if len(self.completed) == 2:
            return bytes_left(self._ledger.events[self.completed[-1].start :]) <= 0
        return len(self.completed) > 2

    def has_prefetched(self) -> bool:
        """Return whether the loop has fetched more batches than it would if every cycle were like the latest."""
        fetched_count = sum(cycle.batch_count for cycle in self.completed)
        return fetched_count > self.completed[-1].batch_count * len(self.completed)


def _trainable_weight_ids(optimizer: Any) -> set[int]:
    ids: set[int] = set()
    for group in optimizer.param_groups:
        ids.update(id(weight) for weight in group["params"] if weight.requires_grad)
    return ids
