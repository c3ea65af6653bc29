"""Job: everything that an estimate depends on. Asking "what if" is `dataclasses.replace` on one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lightning_memsize.records.parallelism import Parallelism

if TYPE_CHECKING:
    import torch
    from lightning.pytorch import Trainer

    from lightning_memsize.records.target import Target
    from lightning_memsize.records.trace import Stage
    from lightning_memsize.units import Budget


@dataclass(frozen=True)
class Deferred:
    """A batch that is built once inside the rehearsal, where stacking or indexing real samples costs no memory."""

    build: Callable[[], Any]


@dataclass(frozen=True, eq=False)
class Job:
    module: torch.nn.Module
    batches: tuple[Any, ...]
    """One training batch, or one batch for each loader of another stage. None at all gives a partial estimate."""
    target: Target
    budget: Budget | None = None
    stage: Stage = "fit"
    validation_batches: tuple[Any, ...] = ()
    """In `fit`, one batch for each validation loader."""
    transferred: bool = False
    """`batches` came from `on_*_batch_start`, so the transfer hooks have already run on them."""
    batch_size: int | None = None
    """Read from the batch when left out."""
    precision: str = "32-true"
    parallelism: Parallelism = field(default_factory=Parallelism)
    accumulate_grad_batches: int = 1
    trainer: Trainer | None = None
    """Only read: for clipping, limits, the DataModule's transfer hooks, the precision plugin and other callbacks."""
    optimizer: Callable[[Iterable[torch.nn.Parameter]], torch.optim.Optimizer] | None = None
    loss_fn: Callable[[Any, Any], torch.Tensor] | None = None
    run_start_hooks: bool = False
    """Also rehearse `on_fit_start` and its like. Only for when no real run follows, as they often write files."""
    edit_module: Callable[[torch.nn.Module], None] | None = None
    """Applied to the stand-in copy before the rehearsal."""
    edit_optimizer: Callable[[torch.optim.Optimizer], None] | None = None
    """Applied to each of the stand-in's optimizers before its first step."""
    clear_gradients_first: bool = False
    """Drop the last step's gradients before forward, not after it as Lightning does."""
    notes: tuple[str, ...] = ()
