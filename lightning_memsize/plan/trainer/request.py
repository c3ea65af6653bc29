"""What a callback was asked to do, and for which run."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize.inputs.data.scan import ScanLimits
from lightning_memsize.inputs.devices import Device
from lightning_memsize.isolation.time_limit import TimeLimit
from lightning_memsize.report.progress import while_planning
from lightning_memsize.units import Budget


@dataclass(frozen=True)
class PlanOptions:
    """The callback's arguments that planning reads, parsed."""

    action: str
    budget: Budget | None
    device: Device | None
    example_batch: Any
    advice: bool
    scan: ScanLimits
    time_limit: float | None
    max_batch_size: int | None

    @property
    def scales(self) -> bool:
        return self.action in ("scale", "maximize")


@dataclass(frozen=True)
class PlanRequest:
    trainer: Trainer
    stage: str
    options: PlanOptions

    @cached_property
    def _time_limit(self) -> TimeLimit:
        return TimeLimit(self.options.time_limit)

    @contextmanager
    def planning(self) -> Iterator[None]:
        """Around all of this run's planning, whether before it or at a first batch."""
        with self._time_limit.running(), while_planning() if self.trainer.is_global_zero else nullcontext():
            yield
