"""What a callback was asked to do, and for which run."""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize.data.scan import Scan
from lightning_memsize.inputs.devices import Device
from lightning_memsize.units import Budget


@dataclass(frozen=True)
class PlanOptions:
    """The callback's arguments that planning reads, parsed."""

    action: str
    budget: Budget | None
    device: Device | None
    example_batch: Any
    advice: bool
    scan: Scan

    @property
    def resizes(self) -> bool:
        return self.action in ("scale", "maximize")


@dataclass(frozen=True)
class Request:
    trainer: Trainer
    stage: str
    options: PlanOptions
