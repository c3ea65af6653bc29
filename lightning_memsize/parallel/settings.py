"""The settings of a strategy that memory depends on, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Parallelism:
    """How a run is spread over devices. The default is one device."""

    kind: Literal["single", "ddp", "fsdp", "model_parallel", "deepspeed", "unknown"] = "single"
    world_size: int = 1
    name: str = "single device"
    gradient_as_bucket_view: bool = False
    gaps: tuple[str, ...] = ()
    """What the strategy does that is not modelled, as sentences."""

    @property
    def label(self) -> str:
        """What reports call it: ``single device``, ``DDP x 8``."""
        return self.name if self.kind == "single" else f"{self.name} x {self.world_size}"
