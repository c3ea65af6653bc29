"""Resuming at another batch size than the checkpoint's."""

import math
from fractions import Fraction
from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize._compat.lightning_loaders import batch_progress_in, has_loader_state, repeats_last_batch
from lightning_memsize.records.choice import BatchChoice


class Resume:
    """What planning needs of a checkpoint. It holds none of its tensors."""

    def __init__(self, trainer: Trainer, checkpoint: dict[str, Any], saved: BatchChoice | None) -> None:
        self.saved = saved
        self.progress = batch_progress_in(checkpoint)
        """Part of the checkpoint itself, which Lightning reads after the optimizers are built."""
        self.is_pinned = has_loader_state(checkpoint)
        """A loader saved its position, in a form that only it can read, so the batch size must stay."""
        self.repeats = repeats_last_batch(trainer)

    def continue_with(self, choice: BatchChoice) -> str | None:
        """Count the batches already done in the new size, so that the epoch has as many samples left as it had.

        Returns a warning if a loader's own position is in the old size.
        """
        saved = self.saved or BatchChoice(choice.requested, choice.requested)
        if self.progress is None or not (saved.resizes or choice.resizes):
            return None
        ratio = Fraction(saved.batch_size, choice.batch_size)
        if saved.requested == choice.requested and saved.factor != choice.factor:
            # Whole optimizer steps, also when the split is not exact.
            ratio = Fraction(choice.factor, saved.factor)
        rounded = math.ceil if self.progress["is_last_batch"] else math.floor
        current = self.progress["current"]
        for counters in (self.progress["total"], current):
            # The counters differ from each other by how far the last batch had got, and that has to stay.
            shift = max(rounded(counters["ready"] * ratio), min(counters["ready"], 1)) - counters["ready"]
            for name in counters:
                counters[name] += shift
        if self.repeats and current["completed"] < current["ready"]:
            # Repeating one of its smaller batches alone would make an optimizer step from a fraction of a batch.
            current["completed"] -= current["completed"] % choice.factor
        if ratio == 1 or not self.is_pinned or self.progress["is_last_batch"]:
            return None
        return (
            f"The loader saved its position at batch size {saved.batch_size} and resumes at {choice.batch_size}, so "
            "this epoch may lose or repeat data. Resume with the action and budget that wrote the checkpoint."
        )
