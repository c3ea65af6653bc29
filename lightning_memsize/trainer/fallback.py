"""The partial estimate that stands in when planning itself fails."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_memsize.data.workload import bare_job, describe
from lightning_memsize.result import Estimate
from lightning_memsize.trainer.sizing import rehearsed

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

    from lightning_memsize.records.target import Target
    from lightning_memsize.units import Budget


def estimate_after(
    error: Exception, trainer: Trainer, module: LightningModule, target: Target | None, budget: Budget | None
) -> Estimate:
    """The static terms, or if even they fail, an estimate that holds only the cause."""
    cause = f"The estimate failed with {describe(error)}"
    nothing = Estimate(0, 0, 0, 0, None, {}, {}, "partial", (cause,), None, device=str(trainer.strategy.root_device))
    if target is None:
        return nothing
    try:
        return rehearsed(bare_job(trainer, module, target, budget), cause).estimate
    except Exception:
        return nothing
