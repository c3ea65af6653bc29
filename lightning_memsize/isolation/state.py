"""This module tells whether a thread is rehearsing, and defines the exceptions that end a rehearsal early."""

import math
import threading
from collections.abc import Callable
from typing import Any


class Untraceable(Exception):
    """The step does something that a rehearsal cannot follow. The message completes "could not be traced: "."""


class CutOff(BaseException):
    """A batch took too long. This is not an Exception, so that a retry loop in the user's code cannot swallow it."""


class Escape(CutOff):
    """The step was about to do what cannot work in a sealed process.

    `act` says what, as in "uses the network". The message completes "could not be traced: ".
    """

    def __init__(self, act: str) -> None:
        super().__init__(f"it {act}, which a rehearsal must not do. Put that under `if not is_rehearsing():`")


class _Flags(threading.local):
    """The state of planning, which each thread has for itself."""

    rehearsing = False
    """Whether this thread is running a rehearsal."""
    times_asked = 0
    """How often `is_rehearsing` has been called. Only the user's code calls it, and ours reads `rehearsing`."""
    deadline = math.inf
    """The moment at which all planning must end, by `time.monotonic`."""


flags = _Flags()


def is_rehearsing() -> bool:
    """Tell whether the calling code is being rehearsed on tensors without memory, rather than really run."""
    flags.times_asked += 1
    return flags.rehearsing


def refuse(act: str) -> Callable[..., Any]:
    """Return a function that takes any arguments and raises `Escape(act)`, to patch over one that must not run."""

    def raise_escape(*args: Any, **kwargs: Any) -> None:
        raise Escape(act)

    return raise_escape
