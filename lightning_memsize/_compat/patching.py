"""Replacing an attribute of someone else's object for a while, and the usual things to replace it with.

`Patch` sets an attribute to any value. `patch` builds on it to intercept the calls of a function:

    def shorter_sleep(original, seconds):
        original(min(seconds, 1))

    with patch(effect, time, "sleep", shorter_sleep):
        ...

Both take the member of `Effect` that lists the change, so that none goes undocumented.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

from lightning_memsize._compat.effects import Effect


def ignore(*args: Any, **kwargs: Any) -> None:
    """Take any arguments, and do nothing."""
    return None


def answer(value: Any) -> Callable[..., Any]:
    """Return a function that takes any arguments, and always returns `value`."""
    return lambda *args, **kwargs: value


class Patch:
    """An attribute `owner.name` that is set to `value` at once, until `undo` or the end of a `with` block.

    Every thread sees the value, whatever the scope of the effect. `undo` calls `on_undo` first. A patch that is never
    undone lasts as long as its owner.
    """

    def __init__(self, effect: Effect, owner: Any, name: str, value: Any, on_undo: Callable[[], None] = ignore) -> None:
        self.effect = effect
        self._owner = owner
        self._name = name
        self._value = value
        self._on_undo = on_undo
        if hasattr(owner, "__dict__"):
            # The value as it is stored. For a C++ method, `getattr` gives a plain function, which would no longer bind.
            self._had_value = name in vars(owner)
            self._previous_value = vars(owner).get(name)
        else:
            self._had_value = True
            self._previous_value = getattr(owner, name)
        setattr(owner, name, value)

    def undo(self) -> None:
        """Put the old value back, unless someone else has since put theirs on top of ours."""
        owner = self._owner
        name = self._name
        self._on_undo()
        if getattr(owner, name, None) is not self._value:
            return
        if self._had_value:
            setattr(owner, name, self._previous_value)
        elif isinstance(owner, type) or name not in vars(owner):
            delattr(owner, name)
        else:
            # This goes past the owner's `__delattr__`: a proxy that answers for any name would take this one for gone.
            object.__delattr__(owner, name)

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch(effect: Effect, owner: Any, name: str, replacement: Callable[..., Any]) -> Patch:
    """Send calls of `owner.name` to `replacement(original, *args, **kwargs)`, within the effect's scope.

    With the scope "thread", calls from other threads go straight to the original. With that scope or "process", so do
    all calls after `undo`, in case someone has kept a reference to the patched function or put a patch on top of it.
    """
    original = getattr(owner, name)
    if effect.scope == "object":
        # Not a closure, because spawned loader workers may be sent a pickle of the Trainer.
        return Patch(effect, owner, name, functools.partial(replacement, original))
    thread = threading.get_ident() if effect.scope == "thread" else None
    undone = threading.Event()

    # Some replacements find their caller by counting frames, and rely on this being the only frame in between.
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        applies = not undone.is_set() and thread in (None, threading.get_ident())
        return replacement(original, *args, **kwargs) if applies else original(*args, **kwargs)

    return Patch(effect, owner, name, call, undone.set)


@contextmanager
def patches(effect: Effect, places: Mapping[tuple[Any, str], Callable[..., Any]]) -> Iterator[None]:
    """Apply `patch` to each (owner, name) in `places`, with its replacement."""
    with ExitStack() as stack:
        for (owner, name), replacement in places.items():
            stack.enter_context(patch(effect, owner, name, replacement))
        yield


def original_of(value: Any) -> Any:
    """Return the function behind any number of layers of `patch`. Any other value is returned as it is."""
    # Our wrappers are known by their code, which is a constant of `patch`. An attribute would not do as a mark, since
    # `functools.wraps` would copy it to other people's wrappers.
    while type(value) is FunctionType and value.__code__ in patch.__code__.co_consts:
        value = value.__wrapped__  # type: ignore[attr-defined]
    return value


class Silent:
    """An object that takes any call and does nothing, in place of a logger or a missing package."""

    def __getattr__(self, name: str) -> Silent:
        # Python and libraries look for special names to learn what an object can do.
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Silent:
        return self

    __getitem__ = __call__
    __setitem__ = ignore
    __setattr__ = ignore
