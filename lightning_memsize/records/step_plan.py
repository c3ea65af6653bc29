"""A `StepPlan` is what the live run knows of one loop's step, to choose the micro-batches of each batch."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lightning_memsize.records.additivity import Additivity
from lightning_memsize.records.choice import BatchChoice

BatchForm = Literal["stacked", "listed", "samples"]
"""How a batch holds its samples.

- "stacked": along the first dimension of every tensor, or as the graphs of a PyG batch.
- "listed": as the items of its fields, like a detector's list of images beside its list of targets.
- "samples": as its own items, as `collate_fn=list` gives them.
"""
SampleSize = tuple[int, ...]
"""The number of elements in each of one sample's tensors."""
SampleSizes = tuple[tuple[int, SampleSize], ...]
"""The samples of a batch in order. Each entry is a number of samples, with the size that each of them has."""


class StepInputs(NamedTuple):
    """What a rehearsed step was given."""

    form: BatchForm | None
    """How the batch holds its samples, or None if it cannot be cut."""
    micro_batches: tuple[SampleSizes, ...]
    """The samples of each micro-batch that was run. A batch that was not cut is its own only micro-batch."""
    input_bytes: int
    """The size of the whole batch, which stays on the device while its micro-batches run."""


class RehearsedPeak(NamedTuple):
    """What a step took in one rehearsal."""

    samples: SampleSizes
    """The samples that the step was given."""
    size_bytes: int
    """The step's peak, beyond its inputs and what the run holds anyway."""


@dataclass(frozen=True)
class StepPlan:
    """What planning has learned of one loop's step. The default is for a step that could not be rehearsed."""

    additivity: Additivity = field(default_factory=Additivity.unchecked)
    """How the results of micro-batches add up to those of the whole batch."""
    planned: StepInputs | None = None
    """The batch that the estimate is for."""
    choice: BatchChoice | None = None
    """How the batch of the estimate is resized or cut."""
    largest: int | None = None
    """The most samples that the user wants the step to get at once, or None for no limit."""
    fits: bool = False
    """Whether the estimate says that the run fits."""
    peaks: tuple[RehearsedPeak, ...] = ()
    """The step's peaks on the batches that were rehearsed, from which those on other batches are predicted."""
    resident_bytes: int = 0
    """The size of the weights, gradients, optimizer state and other memory that does not depend on the batch."""
    most_bytes: int = 0
    """The highest peak that the budget can hold at all, with no room for fragmentation and no margin."""
    kept_bytes: int = 0
    """What the plan keeps free beyond that, for the growth of the context and of NCCL."""
    safe_share: float = 1.0
    """The share of `most_bytes` that is left beside the estimate's room for fragmentation and its margin."""
    avoids_cutting: bool = False
    """Whether micro-batches would change the results, and the action has promised to try all else first."""
    may_use_whole_gpu: bool = False
    """Whether the budget is whatever is free on the GPU that the run uses, since the user has given none."""

    @property
    def safe_bytes(self) -> float:
        """The highest peak that the budget holds with room for fragmentation and the margin."""
        return self.most_bytes * self.safe_share
