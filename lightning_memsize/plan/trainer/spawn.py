"""This module brings a callback's results back to the process that called `fit` under ddp_spawn and ddp_notebook.

There the run takes place in child processes, on copies of the callback. When it is over, Lightning pickles rank zero's
"extra results", and the parent unpickles them. One entry is added to those results, and unpickling that entry sets the
attributes of the original callback. So nothing has to be patched in the parent, where no hook of the callback runs.
"""

import multiprocessing.context
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch

# The objects of this process that may be sent results, by their `id`.
_recipients: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class RecipientId(NamedTuple):
    """The identity of an object in another process, by which a child of that process can send it attributes."""

    process_id: int
    object_id: int


def register_recipient(recipient: Any) -> RecipientId:
    """Allow children of this process to set attributes of an object, without keeping the object alive."""
    _recipients[id(recipient)] = recipient
    return RecipientId(os.getpid(), id(recipient))


def is_starting_a_process() -> bool:
    """Return whether this thread is pickling the arguments of a process that it spawns."""
    return multiprocessing.context.get_spawning_popen() is not None


def send_after_run(trainer: Trainer, sender: Any, names: tuple[str, ...], recipient_id: RecipientId) -> None:
    """Have the named attributes of `sender` copied to the recipient, with the values that they have after the run.

    Nothing happens unless this process is a rank that Lightning has started from the recipient's process.
    """
    launcher = trainer.strategy.launcher
    if not hasattr(launcher, "get_extra_results"):
        return
    parent = multiprocessing.parent_process()
    if parent is None or parent.pid != recipient_id.process_id:
        return
    replacement = partial(_get_extra_results, sender, names, recipient_id.object_id)
    patch(Effect.SPAWN_RESULTS, launcher, "get_extra_results", replacement)


def _get_extra_results(
    sender: Any, names: tuple[str, ...], object_id: int, original: Callable[[Trainer], Any], trainer: Trainer
) -> dict[str, Any]:
    """Return the launcher's extra results, and one more entry with the sender's attributes."""
    results = original(trainer)
    attributes = {name: getattr(sender, name) for name in names}
    return {**results, "memsize": _SetWhenUnpickled(object_id, attributes)}


class _SetWhenUnpickled:
    """An object whose pickle is a call of `_set_attributes`, which the process that unpickles it makes."""

    def __init__(self, object_id: int, attributes: dict[str, Any]) -> None:
        self._object_id = object_id
        self._attributes = attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_attributes, (self._object_id, self._attributes)


def _set_attributes(object_id: int, attributes: dict[str, Any]) -> None:
    recipient = _recipients.get(object_id)
    if recipient is not None:
        vars(recipient).update(attributes)
