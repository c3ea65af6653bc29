"""Loaders that the Trainer builds again for later epochs, as with images that grow."""

from dataclasses import replace
from typing import Any

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_loaders import loop_of, source_of
from lightning_memsize._compat.patching import Patch
from lightning_memsize.inputs.data.loaders import BatchSource, batch_source_of, loaders_of
from lightning_memsize.inputs.data.reading import reading_data
from lightning_memsize.inputs.data.scan import ScanLimits
from lightning_memsize.records.schedule import DEFAULT_EPOCHS

_MOST_EPOCHS = 4


def is_reloaded(trainer: Any, role: str) -> bool:
    is_hook = source_of(loop_of(trainer, role))[1] is not None
    return is_hook and trainer.state.fn == "fit" and trainer.reload_dataloaders_every_n_epochs > 0


def with_later_epochs(batch_source: BatchSource, trainer: Any, role: str, scan: ScanLimits) -> BatchSource | None:
    """The feed with the loaders of a few later epochs. None unless the hook goes by the epoch, and can be asked."""
    epochs = _epochs(trainer)
    share = replace(scan, items=max(scan.items // _MOST_EPOCHS, 1), seconds=scan.seconds / _MOST_EPOCHS)
    later = []
    try:
        for epoch in epochs:
            if (found := _feed_at(epoch, trainer, role, share)) is None:
                return None
            later.append(found.profiles)
        histories = list(zip(batch_source.profiles, *later, strict=True))
    except Exception:
        return None
    profiles = []
    for first, *others in histories:
        steps = zip(epochs, [first, *others], others, strict=False)
        changes = ((at, new) for at, old, new in steps if (old.size, old.input_bytes) != (new.size, new.input_bytes))
        profiles.append(replace(first, reloaded=tuple(changes)))
    return replace(batch_source, profiles=tuple(profiles))


def _feed_at(epoch: int, trainer: Any, role: str, scan: ScanLimits) -> BatchSource | None:
    """Read the loaders as the hook builds them for this epoch. None if the data code never asks for the epoch."""
    was_asked = False

    def current_epoch(trainer: Any) -> int:
        nonlocal was_asked
        was_asked = True
        return epoch

    with reading_data(), Patch(Effect.LATER_EPOCH, type(trainer), "current_epoch", property(current_epoch)):
        batch_source = batch_source_of(loaders_of(trainer, role, on_a_copy=True), scan)
    return batch_source if was_asked else None


def _epochs(trainer: Any) -> list[int]:
    """The last one at which the loaders are built, and some on the way."""
    every, now = trainer.reload_dataloaders_every_n_epochs, trainer.current_epoch
    reloads = ((trainer.max_epochs if (trainer.max_epochs or 0) > 0 else DEFAULT_EPOCHS) - 1 - now) // every
    return sorted({now + every * (reloads * part // _MOST_EPOCHS) for part in range(1, _MOST_EPOCHS + 1)} - {now})
