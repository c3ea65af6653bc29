"""This module looks at which callbacks and hooks a run has, where that matters to a resized loader. It runs none."""

from typing import Any

from lightning_memsize._compat.callbacks import has_hook, taking_memory
from lightning_memsize._compat.classes import is_a, overrides
from lightning_memsize.records.additivity import Caveat
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.roles import batch_hooks_of

_TRANSFER_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
_BACKWARD_HOOKS = ("on_before_backward", "on_after_backward")
# What goes by the batch in every run, whichever hooks the user has written.
_ALWAYS_PER_BATCH = (
    "collate_fn",
    "batch_idx and other counts of batches",
    "the values that are logged for each step",
)


def has_callback(trainer: Any, class_name: str) -> bool:
    """Return whether one of the Trainer's callbacks is of the class with this name, or of a subclass."""
    return any(is_a(callback, class_name) for callback in trainer.callbacks)


def per_batch_caveats(trainer: Any, role: str, choice: BatchChoice) -> list[Caveat]:
    """Return a caveat for each thing that runs more or less often once a role's loader has this new size.

    Ordinarily only the batch hooks are named. But smaller training batches with more gradient accumulation are meant
    to give the same result as the requested ones, so there everything is named that could make the result differ.
    """
    module = trainer.lightning_module
    accumulates_more = role == "fit" and choice.factor > 1

    hooks = list(batch_hooks_of(role))
    if accumulates_more:
        hooks.extend(_BACKWARD_HOOKS)
    subjects = [f"`{hook}`" for hook in hooks if overrides(module, hook)]
    for callback in taking_memory(trainer.callbacks):
        subjects.extend(f"`{type(callback).__name__}.{hook}`" for hook in hooks if has_hook(callback, hook))

    if accumulates_more:
        owners = [owner for owner in (module, trainer.datamodule) if owner is not None]
        for hook in _TRANSFER_HOOKS:
            if any(overrides(owner, hook) for owner in owners):
                subjects.append(f"`{hook}`")
        subjects.extend(_ALWAYS_PER_BATCH)
    return [Caveat("per_batch", subject=subject) for subject in subjects]
