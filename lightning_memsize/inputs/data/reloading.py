"""This module reads the loaders that the Trainer builds again for later epochs, as it does for images that grow.

The loop's `*_dataloader` hook is called for a few of those epochs, while `Trainer.current_epoch` gives their number.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_loaders import loop_of, source_of
from lightning_memsize._compat.patching import Patch
from lightning_memsize.inputs.data.loader_profile import LoaderProfile
from lightning_memsize.inputs.data.loaders import BatchSource, batch_source_of, loaders_of
from lightning_memsize.inputs.data.reading import reading_data
from lightning_memsize.inputs.data.scan_order import ScanLimits
from lightning_memsize.records.schedule import DEFAULT_EPOCHS

# The most later epochs whose loaders are read. They share the limits of one scan.
_MOST_EPOCHS = 4


def is_reloaded(trainer: Any, role: str) -> bool:
    """Return whether the Trainer will call a hook again for this loop's loaders in later epochs."""
    _, hook_name = source_of(loop_of(trainer, role))
    return hook_name is not None and trainer.state.fn == "fit" and trainer.reload_dataloaders_every_n_epochs > 0


def with_later_epochs(batch_source: BatchSource, trainer: Any, role: str, scan: ScanLimits) -> BatchSource | None:
    """Return the batch source with the loaders of a few later epochs, or None if those cannot be told.

    They cannot be told if the data code never asks for the epoch, if it fails, or if the number of loaders changes.
    """
    items = None if scan.items is None else max(scan.items // _MOST_EPOCHS, 1)
    scan_per_epoch = replace(scan, items=items, seconds=scan.seconds / _MOST_EPOCHS)
    later_sources: dict[int, BatchSource] = {}
    for epoch in _epochs_to_read(trainer):
        try:
            later_source = _batch_source_at(epoch, trainer, role, scan_per_epoch)
        except Exception:
            return None
        if later_source is None or len(later_source.profiles) != len(batch_source.profiles):
            return None
        later_sources[epoch] = later_source

    profiles = []
    for loader_index, profile in enumerate(batch_source.profiles):
        later_profiles = [(epoch, source.profiles[loader_index]) for epoch, source in later_sources.items()]
        profiles.append(replace(profile, reloaded=_changes(profile, later_profiles)))
    return replace(batch_source, profiles=tuple(profiles))


def _changes(
    first: LoaderProfile, later_profiles: Sequence[tuple[int, LoaderProfile]]
) -> tuple[tuple[int, LoaderProfile], ...]:
    """Return the epochs, with their profiles, in which a loader's batches have another size than in the one before."""
    changes = []
    previous = first
    for epoch, profile in later_profiles:
        if profile.size != previous.size or profile.input_bytes != previous.input_bytes:
            changes.append((epoch, profile))
        previous = profile
    return tuple(changes)


def _batch_source_at(epoch: int, trainer: Any, role: str, scan: ScanLimits) -> BatchSource | None:
    """Read the loaders as the hook builds them for this epoch. Return None if the data code never asks for it."""
    was_asked = False

    def current_epoch(trainer: Any) -> int:
        nonlocal was_asked
        was_asked = True
        return epoch

    with reading_data(), Patch(Effect.LATER_EPOCH, type(trainer), "current_epoch", property(current_epoch)):
        batch_source = batch_source_of(loaders_of(trainer, role, on_a_copy=True), scan)
    return batch_source if was_asked else None


def _epochs_to_read(trainer: Any) -> list[int]:
    """Return the last epoch for which the loaders are built, and some at even distances on the way, in rising order."""
    interval = trainer.reload_dataloaders_every_n_epochs
    current_epoch = trainer.current_epoch
    max_epochs = trainer.max_epochs
    if max_epochs is None or max_epochs <= 0:
        max_epochs = DEFAULT_EPOCHS
    reloads = (max_epochs - 1 - current_epoch) // interval

    epochs = set()
    for part in range(1, _MOST_EPOCHS + 1):
        reloads_by_then = reloads * part // _MOST_EPOCHS
        epochs.add(current_epoch + interval * reloads_by_then)
    epochs.discard(current_epoch)
    return sorted(epochs)
