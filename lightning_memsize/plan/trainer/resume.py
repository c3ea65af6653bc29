"""This module lets a run resume at another batch size than the one that its checkpoint was written at."""

import math
from fractions import Fraction
from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize._compat.lightning_loaders import batch_progress_in, has_loader_state, repeats_last_batch
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.savings import Savings


class Resume:
    """What planning needs of a checkpoint that a fit continues. It holds none of the checkpoint's tensors."""

    def __init__(
        self, trainer: Trainer, checkpoint: dict[str, Any], saved_choice: BatchChoice | None, saved_savings: Savings
    ) -> None:
        self.saved_choice = saved_choice
        """The size of the training loader that the callback has stored in the checkpoint, if it has stored one."""
        self.saved_savings = saved_savings
        self.has_loader_position = has_loader_state(checkpoint)
        """Whether a loader has saved its position. Only the loader can read that, so its batch size must stay."""
        self._progress = batch_progress_in(checkpoint)
        """The checkpoint's own counters of batches. Lightning reads them only after the optimizers are built."""
        self._repeats_last_batch = repeats_last_batch(trainer)

    def continue_with(self, choice: BatchChoice) -> str | None:
        """Convert the checkpoint's counters to a new loader size, so that the epoch has as many samples left as it had.

        For example, 10 batches of 32 that are done become 40 batches of 8. The result is a warning if a loader's own
        position remains in the old size, and otherwise None.
        """
        progress = self._progress
        saved = self.saved_choice
        if saved is None:
            saved = BatchChoice(choice.requested, choice.requested)
        if progress is None or not (saved.resizes or choice.resizes):
            return None

        ratio = _new_batches_per_old(saved, choice)
        epoch_is_complete = progress["is_last_batch"]
        current = progress["current"]
        _convert_counters(progress["total"], ratio, rounds_up=epoch_is_complete)
        _convert_counters(current, ratio, rounds_up=epoch_is_complete)
        if self._repeats_last_batch and current["completed"] < current["ready"]:
            # Repeating only the last of the smaller batches would make an optimizer step from a fraction of a batch.
            current["completed"] -= current["completed"] % choice.factor

        loader_position_is_wrong = self.has_loader_position and ratio != 1 and not epoch_is_complete
        if not loader_position_is_wrong:
            return None
        return (
            f"The loader saved its position at batch size {saved.batch_size} and resumes at {choice.batch_size}, so "
            "this epoch may lose or repeat data. Resume with the action and budget that wrote the checkpoint."
        )


def _new_batches_per_old(old: BatchChoice, new: BatchChoice) -> Fraction:
    """Return how many batches of the new size stand for one of the old."""
    if old.requested == new.requested and old.factor != new.factor:
        # Going by gradient accumulation keeps optimizer steps whole, also where a size does not divide the requested.
        return Fraction(new.factor, old.factor)
    return Fraction(old.batch_size, new.batch_size)


def _convert_counters(counters: dict[str, int], ratio: Fraction, *, rounds_up: bool) -> None:
    """Multiply Lightning's counts of ready, started, processed and completed batches by a ratio, in place.

    The counts differ from each other by how far the last batch had got, and that has to stay. So only the count of
    ready batches is multiplied, and the others move by as much as it does.
    """
    ready = counters["ready"]
    if rounds_up:
        converted = math.ceil(ready * ratio)
    else:
        converted = math.floor(ready * ratio)
    if ready > 0:
        # A count that trails by one must not become negative.
        converted = max(converted, 1)
    for name in counters:
        counters[name] += converted - ready
