"""Bringing a callback's results back to the process that called `fit` under ddp_spawn and ddp_notebook.

Lightning pickles rank zero's extra results and the parent unpickles them. One of ours delivers itself as it is read.
"""

from __future__ import annotations

import multiprocessing.context
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch

_recipients: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Address(NamedTuple):
    """Where an object can be given attributes by a child of its process."""

    process: int
    key: int

    @classmethod
    def of(cls, recipient: Any) -> Address:
        _recipients[id(recipient)] = recipient
        return cls(os.getpid(), id(recipient))


def is_starting_a_process() -> bool:
    """Whether this thread is pickling the arguments of a process that it spawns."""
    return multiprocessing.context.get_spawning_popen() is not None


def send_home(trainer: Trainer, address: Address, sender: Any, *names: str) -> None:
    """In a spawned rank, add these attributes of `sender` to what Lightning returns once the run is over."""
    launcher = trainer.strategy.launcher
    parent = multiprocessing.parent_process()
    if hasattr(launcher, "get_extra_results") and parent is not None and parent.pid == address.process:
        patch(Effect.SPAWN_RESULTS, launcher, "get_extra_results", partial(_collect, address.key, sender, names))


def _collect(key: int, sender: Any, names: tuple[str, ...], collect: Callable[[Trainer], Any], trainer: Trainer) -> Any:
    return {**collect(trainer), "memsize": _Parcel(key, {name: getattr(sender, name) for name in names})}


class _Parcel:
    def __init__(self, key: int, attributes: dict[str, Any]) -> None:
        self.contents = key, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self.contents


def _deliver(key: int, attributes: dict[str, Any]) -> None:
    if (recipient := _recipients.get(key)) is not None:
        vars(recipient).update(attributes)
