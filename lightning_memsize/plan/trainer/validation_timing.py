"""This module keeps validation after the same optimizer steps when each training batch has become several."""

import math
import sys

from lightning.pytorch import Trainer

from lightning_memsize.plan.trainer.changed_settings import requested_setting


class ValidationTiming:
    """The object that sets `trainer.val_check_batch` while a loader yields `factor` batches for each requested one.

    Lightning validates after a batch whose number is a multiple of `val_check_batch`. Multiplying that by the factor
    is enough if every requested batch becomes as many. But an epoch's last batch may be short and become fewer, which
    throws Lightning's count off. Then `before_batch` decides for each batch, and sets `val_check_batch` to a number
    that divides every count or none.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._factor = 1
        self._interval: int | None = None
        """The number of requested batches between two validations, or None while Lightning's own count is right."""

    def align(self, factor: int) -> None:
        """Correct `val_check_batch`, which Lightning has just worked out for a resized training loader."""
        trainer = self._trainer
        self._factor = factor
        self._interval = None
        batches = trainer.num_training_batches
        has_known_length = 0 < batches < math.inf
        # With a time-based interval, `val_check_batch` is None.
        if factor == 1 or not has_known_length or trainer.val_check_batch is None:
            return

        requested_batches = math.ceil(batches / factor)
        interval = requested_setting(trainer, "val_check_interval")
        if not isinstance(interval, int):
            interval = max(int(requested_batches * interval), 1)

        counts_within_epoch = trainer.check_val_every_n_epoch is not None
        if counts_within_epoch and interval == requested_batches:
            trainer.val_check_batch = batches
            return
        trainer.val_check_batch = interval * factor
        if batches % factor != 0:
            self._interval = interval

    def before_batch(self, batch_idx: int) -> None:
        """Decide whether validation follows this training batch, if Lightning's own count cannot."""
        if self._interval is None:
            return
        trainer = self._trainer
        factor = self._factor
        batches = trainer.num_training_batches

        # The number, counted from 1, of the requested batch that this batch is a part of.
        requested_number = batch_idx // factor + 1
        if trainer.check_val_every_n_epoch is None:
            requested_number += trainer.current_epoch * math.ceil(batches / factor)
        ends_requested_batch = (batch_idx + 1) % factor == 0 or batch_idx + 1 == batches
        is_due = ends_requested_batch and requested_number % self._interval == 0
        trainer.val_check_batch = 1 if is_due else sys.maxsize

    def cancel(self) -> None:
        """Leave the timing to Lightning again, because the loader is no longer resized."""
        self._interval = None

    def finish(self) -> None:
        """Give the Trainer a real interval again at the end of the run, in place of the last batch's decision."""
        if self._interval is not None:
            self._trainer.val_check_batch = self._interval * self._factor
