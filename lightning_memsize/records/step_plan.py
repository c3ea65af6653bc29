"""StepPlan: what the live run knows of one loop's step, to choose the micro-batches of each batch."""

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
"""The samples of a batch in order. Each entry stands for so many samples of one size."""


class StepInputs(NamedTuple):
    """What a rehearsed step was given."""

    form: BatchForm | None
    """None if the batch cannot be cut."""
    micro_batches: tuple[SampleSizes, ...]
    """Those that were run, which is the whole batch if it was not cut."""
    input_bytes: int
    """Of the whole batch, which stays on the device while its micro-batches run."""


class RehearsedPeak(NamedTuple):
    """What a step took on these samples, beyond its inputs and what the run holds anyway."""

    samples: SampleSizes
    size_bytes: int


@dataclass(frozen=True)
class StepPlan:
    """The default is for a step that could not be rehearsed."""

    additivity: Additivity = field(default_factory=Additivity.unchecked)
    planned: StepInputs | None = None
    """What the estimate is for."""
    choice: BatchChoice | None = None
    """How the estimate's batch is cut."""
    largest: int | None = None
    """The most samples that the user wants in one step."""
    fits: bool = False
    peaks: tuple[RehearsedPeak, ...] = ()
    resident_bytes: int = 0
    """The weights, gradients, optimizer state and other memory that does not depend on the batch."""
    most_bytes: int = 0
    """The highest peak that the budget can hold at all."""
    safe_share: float = 1.0
    """The share of that which is left beside the estimate's room for fragmentation and its margin."""
    has_the_gpu: bool = False
    """The budget is whatever is free on the card that the run uses."""

    @property
    def safe_bytes(self) -> float:
        return self.most_bytes * self.safe_share
