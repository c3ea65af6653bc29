"""Changes to the user's module and optimizers that a job asks about. `rehearsal/edits.py` makes them.

They are made only in a rehearsal's process. Modules are given by their qualified names.
"""

from dataclasses import dataclass
from typing import Any, Literal

from lightning_memsize.records.savings import Savings


@dataclass(frozen=True)
class SetBatchSize:
    """Give the new size to each `batch_size` attribute that holds the requested one, since a step may read it."""

    requested: int
    batch_size: int


@dataclass(frozen=True)
class KeepCopies:
    """Hold a copy of each of these tensors, as the live run does to put them back before each micro-batch."""

    tensors: frozenset[str]


@dataclass(frozen=True)
class CheckpointBlocks:
    """Apply `checkpoint_blocks` to these blocks."""

    blocks: tuple[str, ...]


@dataclass(frozen=True)
class SaveInSteps:
    """Have these savings in effect while a training or validation step runs, as `action="auto"` does."""

    savings: Savings


@dataclass(frozen=True)
class ChunkLoss:
    """Apply `chunk_loss` to the layer that makes the logits."""

    head: str


@dataclass(frozen=True)
class CompileModules:
    """Call `compile()` on each of these modules."""

    modules: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class CompileLike:
    """Compile the whole module with the options of a wrapper that `torch.compile` has returned for it."""

    wrapper: Any


ModuleEdit = SetBatchSize | KeepCopies | CheckpointBlocks | SaveInSteps | ChunkLoss | CompileModules | CompileLike

OptimizerEdit = Literal["fused", "8_bit"]
"""Use torch's fused implementation, or keep Adam's state in 8 bits as bitsandbytes does."""
