"""The order and the sizes of a run's batches, on which the allocator's fragmentation depends."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from lightning_memsize.records.batch_recipes import BatchRecipe

_ALIKE, _SIZES = 0.9, 16
DEFAULT_EPOCHS = 1000
"""Lightning's, when no limit is given."""


class PrefetchQueue(NamedTuple):
    """The batches that one loader has ready on the host."""

    workers: int
    prefetch: int
    """For each worker."""
    pinned: bool
    batch_bytes: int = 0


@dataclass(frozen=True)
class EpochProfile:
    """One pass over a loader. A share is a batch's size as a fraction of the one that is planned for."""

    batches: int | None = None
    last_share: float = 1.0
    shares: tuple[float, ...] = ()
    """Those of batches drawn at random. Empty if all but the last are alike."""
    smaller: BatchRecipe | None = None
    """Builds a batch of `smaller_share`. Rehearsing it shows how each tensor shrinks."""
    smaller_share: float = 1.0
    least_share: float = 1.0
    """Of the smallest steps, where the run has stages or chooses its sizes."""
    length: int | None = None
    """How many of the batches the Trainer's limit lets run."""
    others: tuple[tuple[BatchRecipe, ...], ...] = ()
    """For each tensor of the batch: batches of the same shapes in which its lengths or masks are at their extremes."""
    reloaded: tuple[tuple[int, BatchRecipe], ...] = ()
    """The worst batch from each of these epochs on, where the loader is built again and differs."""
    queues: tuple[PrefetchQueue, ...] = ()

    @property
    def varies(self) -> bool:
        return bool(self.shares) or self.least_share < 1

    def at(self, epoch: int) -> BatchRecipe | None:
        """What builds the worst batch of that epoch, if the loader has been reloaded by then."""
        return next((build for first, build in reversed(self.reloaded) if first <= epoch), None)


@dataclass(frozen=True)
class RunSchedule:
    """The defaults are for a run that nothing is known of."""

    training: EpochProfile = EpochProfile()
    inference: tuple[EpochProfile, ...] = ()
    """For each loader of validation, or of the stage."""
    accumulate: int = 1
    sanity_batches: int = 2
    epochs: int = 0
    steps: int = 0
    """These two are the limits on epochs and on optimizer steps, or 0 for none."""

    def as_traced(self, accumulate: int, least_share: float, *, by_chance: bool) -> RunSchedule:
        """With what only the trace shows: smaller steps, that come in earlier stages or at any time `by_chance`."""
        training = self.training
        if least_share < _ALIKE:
            sizes = [least_share + (1 - least_share) * part / _SIZES for part in range(_SIZES)] if by_chance else []
            training = replace(training, least_share=least_share, shares=(*training.shares, *sizes))
        return replace(self, training=training, accumulate=accumulate or self.accumulate)

    @property
    def is_random(self) -> bool:
        return any(epoch.varies for epoch in (self.training, *self.inference))
