"""Replacing another's attribute for a while, and the usual things to replace it with."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

from lightning_memsize._compat.effects import Effect


def ignore(*args: Any, **kwargs: Any) -> None:
    return None


def answer(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class Patch:
    """Sets `owner.name` at once, until `undo` or the end of a `with` block."""

    def __init__(self, effect: Effect, owner: Any, name: str, value: Any, on_undo: Callable[[], None] = ignore) -> None:
        self.effect, self._on_undo = effect, on_undo
        self._place = owner, name, value
        # As stored, since a class hands out the plain function of a C++ method, which would no longer bind.
        own = vars(owner) if hasattr(owner, "__dict__") else {name: getattr(owner, name)}
        self._hidden = [own[name]] if name in own else []
        setattr(owner, name, value)

    def undo(self) -> None:
        """Put the old value back, unless someone else has since put theirs on top of ours."""
        owner, name, value = self._place
        self._on_undo()
        if getattr(owner, name, None) is not value:
            return
        if self._hidden:
            setattr(owner, name, *self._hidden)
        elif isinstance(owner, type) or name not in vars(owner):
            delattr(owner, name)
        else:
            # Past its own `__delattr__`: a proxy that answers for any name would take this one for gone.
            object.__delattr__(owner, name)

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch(effect: Effect, owner: Any, name: str, replacement: Callable[..., Any]) -> Patch:
    """Send calls of `owner.name` to `replacement(original, *args, **kwargs)`, within the effect's scope."""
    original = getattr(owner, name)
    if effect.scope == "object":
        # Not a closure, because spawned loader workers may be sent a pickle of the Trainer.
        return Patch(effect, owner, name, functools.partial(replacement, original))
    thread = threading.get_ident() if effect.scope == "thread" else None
    undone = threading.Event()

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        applies = not undone.is_set() and thread in (None, threading.get_ident())
        return replacement(original, *args, **kwargs) if applies else original(*args, **kwargs)

    return Patch(effect, owner, name, call, undone.set)


@contextmanager
def patches(
    effect: Effect, places: Mapping[tuple[Any, str], Callable[..., Any]], make: Callable[..., Patch] = patch
) -> Iterator[None]:
    """Patch each (owner, name) with its replacement."""
    with ExitStack() as stack:
        for (owner, name), replacement in places.items():
            stack.enter_context(make(effect, owner, name, replacement))
        yield


def original_of(value: Any) -> Any:
    """What a function from `patch` stands in front of. Anything else as it is."""
    while type(value) is FunctionType and value.__code__ in patch.__code__.co_consts:
        value = value.__wrapped__  # type: ignore[attr-defined]
    return value


class Silent:
    """An object that takes any call and does nothing, in place of a logger or a missing package."""

    def __getattr__(self, name: str) -> Silent:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Silent:
        return self

    __getitem__ = __call__
    __setitem__ = __setattr__ = ignore
