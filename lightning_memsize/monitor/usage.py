"""The figures of a window other than its peaks: reserved memory, the host's resident memory, and the room left."""

from lightning_memsize.monitor.meters.protocol import Meter
from lightning_memsize.monitor.meters.rss import ProcessMemory
from lightning_memsize.monitor.window import Window
from lightning_memsize.result import Estimate


class UsageReader:
    """Reads how much memory the process holds, and how much more it could take.

    The room is the lesser of what the device has left and what the budget has left. Only an estimate for the device
    that is being measured has a budget that applies, so the methods take that estimate or None.
    """

    def __init__(self, meter: Meter, process: ProcessMemory) -> None:
        self._meter = meter
        self._process = process
        self._last_reserved_bytes = 0
        """The reserved memory of the last window that was filled."""

    def fill(self, window: Window, live_estimate: Estimate | None) -> None:
        """Set the window's reserved memory, resident memory and headroom, and start anew for the next window."""
        window.reserved_bytes = max([self._meter.take_reserved_bytes(), *window.peaks.values()])
        self._last_reserved_bytes = window.reserved_bytes
        # This call takes a last reading, which `highest_bytes` then includes.
        self._process.new_high_bytes()
        window.host_rss_bytes = self._process.highest_bytes()
        window.headroom_bytes = self._room_bytes(window.reserved_bytes, live_estimate)
        self._process.forget_highest()

    def room_now_bytes(self, unlogged: Window, live_estimate: Estimate | None) -> int:
        """Return the room between two writes, going by the last window and the peaks since."""
        reserved_bytes = max([self._last_reserved_bytes, *unlogged.peaks.values()])
        return self._room_bytes(reserved_bytes, live_estimate)

    def _room_bytes(self, reserved_bytes: int, live_estimate: Estimate | None) -> int:
        on_device_bytes = self._meter.room_bytes(reserved_bytes)
        if live_estimate is None:
            return on_device_bytes
        return min(on_device_bytes, live_estimate.budget_bytes - reserved_bytes)
