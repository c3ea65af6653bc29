"""The interface between the monitor and the meter of a device."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

PeakCallback = Callable[[str, int], None]
"""The function to which a meter reports a phase and its peak in bytes: at the latest when the batch ends."""


class BatchInfo(NamedTuple):
    """What a meter knows about a batch before the batch runs."""

    kind: str
    """``"train"``, ``"sanity_check"``, or the phase of an evaluation loop."""
    size_bytes: int
    variant: tuple[int, ...]
    """A key that is equal for batches of one kind that take the same path, and differ only by their data."""


class Meter(Protocol):
    """Measures the memory of one device, and reports each phase's peak to a `PeakCallback`."""

    @property
    def is_exact(self) -> bool:
        """Whether the peaks come from the allocator, so that they can be compared with a prediction."""

    def begin_batch(self, batch: BatchInfo, data: Any) -> None:
        """Start a batch. `data` is the batch itself, as the step gets it."""

    def read_peak(self, phase: str | None, *live_values: Any) -> None:
        """Count the peak since the last reading towards `phase`, or towards nothing if that is None.

        `live_values` hold tensors that the module and the optimizers do not, such as the batch or a checkpoint.
        """

    def end_batch(self, phase: str, *live_values: Any) -> None:
        """Read the peak of the batch's last phase, and end the batch."""

    def begin_hooks(self, *, record_allocations: bool) -> None:
        """Start the time outside any batch in which the user's hooks may run.

        With `record_allocations`, the hooks are worth measuring exactly even if that costs about a millisecond.
        """

    def end_hooks(self, phase: str, arrived_bytes: int = 0) -> None:
        """Count the peak of the hooks towards `phase`.

        The phase "hooks" counts only if memory rose by notably more than `arrived_bytes`, the size of a batch that has
        been loaded meanwhile.
        """

    def retained_bytes(self) -> int:
        """Return the memory that stays after the batch that just ended, up to a constant. It may take a millisecond."""

    def take_reserved_bytes(self) -> int:
        """Return the most that the allocator has held since the last call."""

    def room_bytes(self, reserved_bytes: int) -> int:
        """Return what the device had left when the allocator held `reserved_bytes`."""

    def close(self) -> None:
        """Stop measuring. The monitor may call this more than once."""
