"""These records hold the order and the sizes of a run's batches, on which the allocator's fragmentation depends."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from lightning_memsize.records.batch_recipes import BatchRecipe

# Steps that are at least this share of the largest count as being of the same size.
_SAME_SIZE_SHARE = 0.9
# How many evenly spaced sizes stand for those of steps that vary by chance.
_RANDOM_SIZES = 16

DEFAULT_EPOCHS = 1000
"""The number of epochs that Lightning runs when it is given no limit."""


class PrefetchQueue(NamedTuple):
    """The batches that one loader has ready on the host."""

    workers: int
    """The number of the loader's worker processes."""
    prefetch: int
    """The number of batches that each worker prepares ahead."""
    pinned: bool
    """Whether the loader copies its batches into pinned memory."""
    batch_bytes: int = 0
    """The size of the loader's largest batch, or 0 if that is not known. The traced batch then stands for it."""


@dataclass(frozen=True)
class EpochProfile:
    """What one rank's pass over a loader is like. The default is for a loader that nothing is known of.

    A share is a batch's size as a fraction of the one that is planned for. With 100 samples of one shape in batches of
    32, `batches` is 4 and `last_share` is 4/32. `smaller` is then a batch of 4, and `smaller_share` 4/32 too.
    """

    batches: int | None = None
    """The number of batches that the loader has, or None if that is not known."""
    last_share: float = 1.0
    """The share of the last batch, by its number of samples."""
    shares: tuple[float, ...] = ()
    """The shares of some batches drawn at random. There are none if all batches but the last are alike."""
    smaller: BatchRecipe | None = None
    """A smaller batch that the loader may yield. Rehearsing it shows how each tensor shrinks with the batch."""
    smaller_share: float = 1.0
    """The share of the `smaller` batch."""
    least_share: float = 1.0
    """The share of the smallest steps, where a rehearsal has shown that the run has stages or chooses its sizes."""
    length: int | None = None
    """The number of batches that the Trainer's limit lets run, or None if that is not known."""
    others: tuple[tuple[BatchRecipe, ...], ...] = ()
    """Further batches of the planned shapes, for a step that takes sizes from the values in its batch.

    There is an entry for each tensor of the batch, in order. It has the batches in which that tensor's lengths or masks
    are at their extremes, and is empty if the tensor has none that vary.
    """
    reloaded: tuple[tuple[int, BatchRecipe], ...] = ()
    """Pairs of an epoch and the worst batch from then on, in order, where the loader is built again and differs."""
    queues: tuple[PrefetchQueue, ...] = ()
    """The batches that are kept ready on the host, for each loader of the pass that keeps any."""

    @property
    def varies(self) -> bool:
        """Whether the steps differ in size, a short last batch aside."""
        return bool(self.shares) or self.least_share < 1

    def at(self, epoch: int) -> BatchRecipe | None:
        """Return the worst batch of an epoch, or None if the loader has not changed by then."""
        for first_epoch, recipe in reversed(self.reloaded):
            if first_epoch <= epoch:
                return recipe
        return None


@dataclass(frozen=True)
class RunSchedule:
    """The loops of a run and their lengths. The defaults are for a run that nothing is known of."""

    training: EpochProfile = EpochProfile()
    """What an epoch of training is like."""
    inference: tuple[EpochProfile, ...] = ()
    """What a pass is like for each loader of validation or, outside `fit`, of the stage."""
    accumulate: int = 1
    """The number of training batches in one optimizer step."""
    sanity_batches: int = 2
    """The number of validation batches that the sanity check runs before training."""
    epochs: int | None = None
    """The limit on epochs, if there is one."""
    steps: int | None = None
    """The limit on optimizer steps, if there is one."""

    def as_traced(self, accumulate: int | None, least_share: float, *, by_chance: bool) -> RunSchedule:
        """Return the schedule with what only a trace shows, which is its `accumulation` and its `least_share`.

        With no `accumulate` it keeps the schedule's own. Smaller steps are taken to come in earlier stages of the
        run, and with `by_chance` also at any time.
        """
        training = self.training
        if least_share < _SAME_SIZE_SHARE:
            shares = list(training.shares)
            if by_chance:
                shares += [least_share + (1 - least_share) * part / _RANDOM_SIZES for part in range(_RANDOM_SIZES)]
            training = replace(training, least_share=least_share, shares=tuple(shares))
        return replace(self, training=training, accumulate=accumulate or self.accumulate)

    @property
    def is_random(self) -> bool:
        """Whether the steps of any loop differ in size, so that the run has to be replayed in several random orders."""
        return any(epoch.varies for epoch in (self.training, *self.inference))
