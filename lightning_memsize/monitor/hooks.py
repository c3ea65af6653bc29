"""The Lightning hooks that drive measuring."""

from __future__ import annotations

import lightning.pytorch as pl
import pytorch_lightning

from lightning_memsize.result import Estimate


class MeasuringCallback(pl.Callback, pytorch_lightning.Callback):
    def __init__(self, *, verbose: bool, reset_peaks: bool = True) -> None:
        self.verbose = verbose
        self.reset_peaks = reset_peaks
        self.estimate: Estimate | None = None
        self.measured: dict[str, int] = {}
        self._plan_is_live = True
        self._planned_for_worst_case = False
