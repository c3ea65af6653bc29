"""The order and the sizes of a run's batches, on which the allocator's fragmentation depends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Epoch:
    """One pass over a loader. A share is a batch's size as a fraction of the one that is planned for."""

    batches: int | None = None
    last_share: float = 1.0
    shares: tuple[float, ...] = ()
    """Those of batches drawn at random. Empty if all but the last are alike."""
    smaller: Callable[[], Any] | None = None
    """Builds a batch of `smaller_share`. Rehearsing it shows how each tensor shrinks."""
    smaller_share: float = 1.0


@dataclass(frozen=True)
class Course:
    """The defaults are for a run that nothing is known of."""

    training: Epoch = Epoch()
    inference: tuple[Epoch, ...] = ()
    """For each loader of validation, or of the stage."""
    accumulate: int = 1
    sanity_batches: int = 2
    epochs: int = 0
    steps: int = 0
    """These two are the limits on epochs and on optimizer steps, or 0 for none."""

    @property
    def is_random(self) -> bool:
        return any(epoch.shares for epoch in (self.training, *self.inference))
