"""TensorBoard's charts of memory, on which measured, predicted and budget each have a colour and a name.

TensorBoard colours and names lines by their run, and puts equal tags on one chart. So each kind of line is a run of its
own, in a folder below the user's. The sizes are in GiB, since its axes show only three digits.
"""

import os
from typing import Any

from lightning_memsize.monitor.files import FOLDER
from lightning_memsize.monitor.window import Window
from lightning_memsize.result import Estimate
from lightning_memsize.units import GIB

# Runs get their colours in the order that they start. In this one, the budget is red beside a single run of the user's.
MEASURED, BUDGET, PREDICTED = "measured", "budget", "predicted"
_DEVICE = "memory_GiB/device"
_ROOM = "memory_GiB/device_room_left"
_HOST = "memory_GiB/host"
_PHASE = "memory_GiB/phase_{}"
_CHARTED_PHASES = ("forward", "backward", "optimizer", "validation")


def _chart_of(*tags: str) -> list[Any]:
    return ["Multiline", [f"{tag}$" for tag in tags]]


# The tab "Custom Scalars" has these. The list of runs beside them is their legend.
_LAYOUT = {
    "Memory: measured, predicted and budget, in the colours of the runs on the left": {
        "Peak on the device, GiB": _chart_of(_DEVICE),
        "Room left on the device, GiB": _chart_of(_ROOM),
        "Host memory and its limit, GiB": _chart_of(_HOST),
        "Micro-batches in a batch": _chart_of("memsize/micro_batches"),
    },
    "Memory in each phase": {f"{phase}, GiB": _chart_of(_PHASE.format(phase)) for phase in _CHARTED_PHASES},
}


class Charts:
    """Writes the lines of one TensorBoardLogger's charts, until `close`."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger
        self._writers: dict[str, Any] = {}
        self._latest_peak_bytes = 0

    def add(self, window: Window, step: int, estimate: Estimate | None) -> None:
        """Add a window's points to the charts."""
        for tag, sizes_by_line in self._points_of(window, estimate).items():
            for line, size_bytes in sizes_by_line.items():
                if size_bytes is not None:
                    self._writer_of(line).add_scalar(tag, size_bytes / GIB, step)

    def close(self) -> None:
        """Write what is buffered, and end the writers' threads. A later `add` starts new ones."""
        while self._writers:
            _, writer = self._writers.popitem()
            writer.close()

    def _points_of(self, window: Window, estimate: Estimate | None) -> dict[str, dict[str, int | None]]:
        """Return the size of each line on each chart. A chart always has a limit, which keeps its axis wide."""
        predictions = {} if estimate is None else estimate.phases
        budget_bytes = None if estimate is None else estimate.budget_bytes or None
        points: dict[str, dict[str, int | None]] = {}
        for phase, peak_bytes in window.peaks.items():
            if phase in _CHARTED_PHASES:
                lines = {MEASURED: peak_bytes, BUDGET: budget_bytes, PREDICTED: predictions.get(phase)}
                points[_PHASE.format(phase)] = lines

        # A validation between two of training's windows would only put a dip into the lines of the whole run.
        peak_bytes = max(window.peaks.values())
        if set(window.peaks) == {"validation"} and peak_bytes < self._latest_peak_bytes:
            return points
        self._latest_peak_bytes = peak_bytes

        predicted_bytes = None if estimate is None else estimate.peak_bytes
        points[_DEVICE] = {MEASURED: peak_bytes, BUDGET: budget_bytes, PREDICTED: predicted_bytes}
        if window.headroom_bytes is not None:
            points[_ROOM] = {MEASURED: window.headroom_bytes, BUDGET: 0}
        if window.host_headroom_bytes is not None:
            points[_HOST] = {MEASURED: window.host_bytes, BUDGET: window.host_bytes + window.host_headroom_bytes}
        return points

    def _writer_of(self, line: str) -> Any:
        if line not in self._writers:
            writer_class = type(self._logger.experiment)
            self._writers[line] = writer_class(os.path.join(self._logger.log_dir, FOLDER, line))
            if line == MEASURED:
                # TensorBoard keeps one layout for each run, so the user's own is left alone.
                self._writers[line].add_custom_scalars(_LAYOUT)
        return self._writers[line]
