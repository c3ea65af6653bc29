"""Whether this thread is rehearsing, and the ways in which a rehearsal ends early."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

from lightning_memsize.process.effects import Effect
from lightning_memsize.process.patching import Patch, patch


class Untraceable(Exception):
    """The step does something that a rehearsal cannot follow. The message completes "could not be traced: "."""


class CutOff(BaseException):
    """A batch took too long. Not an Exception, so that a retry loop in the user's code cannot swallow it."""


class Escape(CutOff):
    """The step was about to do what cannot be isolated. The message is as Untraceable's."""

    def __init__(self, act: str) -> None:
        super().__init__(f"it {act}, which a rehearsal must not do. Put that under `if not is_rehearsing():`")


class _Flags(threading.local):
    rehearsing = False
    fenced = False
    """Files, sockets, processes and other threads are out of reach."""
    deadline = math.inf
    """For all planning, by `time.monotonic`."""
    diverted = False
    """Writes go to a folder that is thrown away, as they do behind the fence."""


flags = _Flags()


def is_rehearsing() -> bool:
    """Whether the calling code is being rehearsed on tensors without memory, rather than really run."""
    return flags.rehearsing


@contextlib.contextmanager
def fence(*, up: bool, diverted: bool = False) -> Iterator[None]:
    before = flags.fenced, flags.diverted
    flags.fenced, flags.diverted = up, up or diverted
    try:
        yield
    finally:
        flags.fenced, flags.diverted = before


def fenced_patch(effect: Effect, owner: Any, name: str, replacement: Callable[..., Any]) -> Patch:
    """A patch that applies while the fence is up."""

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if flags.fenced else original(*args, **kwargs)

    return patch(effect, owner, name, call)


def refuse(act: str) -> Callable[..., Any]:
    def stop(*args: Any, **kwargs: Any) -> None:
        raise Escape(act)

    return stop
