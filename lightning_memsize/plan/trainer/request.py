"""These records say what a callback was asked to do, and for which run."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize._compat.lightning_strategies import timeout_seconds
from lightning_memsize.inputs.data.scan_order import ScanLimits
from lightning_memsize.inputs.devices import Device
from lightning_memsize.isolation.time_limit import TimeLimit
from lightning_memsize.report.progress import while_planning
from lightning_memsize.units import Budget

# The rest of a process group's timeout is left for a sealed process that overruns, and for the user's own set-up.
_SHARE_OF_THE_TIMEOUT = 0.5


@dataclass(frozen=True)
class PlanOptions:
    """The arguments of `MemSizeCallback` that planning reads, after parsing. The callback documents each."""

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
        """Whether the action allows batches to be cut and loaders to be resized."""
        return self.action in ("scale", "maximize", "auto")

    @property
    def keeps_results(self) -> bool:
        """Whether the action tries the changes that keep the results before any other."""
        return self.action == "auto"


@dataclass(frozen=True)
class PlanRequest:
    """One call of a Trainer's fit, validate, test or predict, with the options to plan it by."""

    trainer: Trainer
    stage: str
    """The name of that call, which is also the role of its main loop."""
    options: PlanOptions
    prints_report: bool = False
    """Whether this process prints the report."""

    @cached_property
    def _time_limit(self) -> TimeLimit:
        """The user's limit, or less where other ranks would give up waiting for this one before that."""
        seconds = self.options.time_limit
        timeout = timeout_seconds(self.trainer.strategy)
        if timeout is not None and self.trainer.world_size > 1:
            seconds = min(seconds or math.inf, timeout * _SHARE_OF_THE_TIMEOUT)
        return TimeLimit(seconds)

    @contextmanager
    def planning(self) -> Iterator[None]:
        """Count a block against the run's time limit, and show a spinner on rank zero if the block takes long.

        All planning belongs in such a block, whether it comes before the run or at one of its batches.
        """
        with ExitStack() as contexts:
            contexts.enter_context(self._time_limit.running())
            if self.trainer.is_global_zero:
                contexts.enter_context(while_planning())
            yield
