"""What the monitor needs from the meter of a device."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

Record = Callable[[str, int], None]
"""Takes a phase and its peak. A meter may call it late, but by the end of the batch."""


class Batch(NamedTuple):
    """Which batch is starting."""

    kind: str
    """``"train"``, ``"sanity_check"``, or the phase of an evaluation loop."""
    size_bytes: int
    variant: tuple[int, ...]
    """Batches of one kind and variant take the same path, and differ only by their data."""


class Meter(Protocol):
    @property
    def exact(self) -> bool:
        """The peaks come from the allocator, so they can be held against a prediction."""

    def begin_batch(self, batch: Batch, data: Any) -> None: ...

    def lap(self, phase: str | None, *passing: Any) -> None:
        """The time since the last lap belongs to `phase`, or to none. `passing` values are alive besides the model."""

    def begin_hooks(self, *, closely: bool) -> None:
        """The user's hooks may run from here on, outside any batch. `closely` is worth a millisecond."""

    def end_hooks(self, phase: str, arrived_bytes: int = 0) -> None:
        """A lap. As "hooks" it counts only if memory rose in it, by more than a batch that has arrived."""

    def end_batch(self, phase: str, *passing: Any) -> None: ...

    def resident_bytes(self) -> int:
        """What the batch that just ended left behind, up to a constant. It may take a millisecond."""

    def take_reserved_bytes(self) -> int:
        """The allocator's highest hold since the last call."""

    def room_bytes(self, reserved_bytes: int) -> int:
        """What the device had left when the allocator held this much."""

    def close(self) -> None: ...
