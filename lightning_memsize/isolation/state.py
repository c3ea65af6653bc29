"""Whether this thread is rehearsing, and the ways in which a rehearsal ends early."""

import math
import threading
from collections.abc import Callable
from typing import Any


class Untraceable(Exception):
    """The step does something that a rehearsal cannot follow. The message completes "could not be traced: "."""


class CutOff(BaseException):
    """A batch took too long. Not an Exception, so that a retry loop in the user's code cannot swallow it."""


class Escape(CutOff):
    """The step was about to do what cannot work in a sealed process. The message is as Untraceable's."""

    def __init__(self, act: str) -> None:
        super().__init__(f"it {act}, which a rehearsal must not do. Put that under `if not is_rehearsing():`")


class _Flags(threading.local):
    rehearsing = False
    deadline = math.inf
    """The moment at which all planning must end, by `time.monotonic`."""


flags = _Flags()


def is_rehearsing() -> bool:
    """Whether the calling code is being rehearsed on tensors without memory, rather than really run."""
    return flags.rehearsing


def refuse(act: str) -> Callable[..., Any]:
    """Make a replacement for a function, which ends the rehearsal and says that it does this `act`."""

    def stop(*args: Any, **kwargs: Any) -> None:
        raise Escape(act)

    return stop
