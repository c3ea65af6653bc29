"""Running the threads that a step starts on the rehearsal's own thread.

torch's modes belong to one thread, so the ops of any other would not be traced.
"""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.origins import is_called_by_user
from lightning_memsize._compat.patching import patches


class _WouldWait(BaseException):
    """A thread that runs inline has come to where it would wait, and is left there."""


def threads_inline() -> AbstractContextManager[None]:
    """Return a context in which a thread that the user's code starts runs at once, up to its end or its first wait."""
    replacements: dict[tuple[Any, str], Callable[..., Any]] = {
        (threading.Thread, "start"): _start,
        (threading.Thread, "join"): _join,
    }
    return patches(Effect.INLINE_THREADS, replacements)


def _start(original: Callable[..., None], thread: threading.Thread) -> None:
    if not is_called_by_user():
        original(thread)
        return
    waits = {(threading.Condition, "wait"): _refuse_to_wait, (time, "sleep"): _refuse_to_wait}
    # An error in a real thread would not reach the code that started it either.
    with patches(Effect.INLINE_THREADS, waits), suppress(_WouldWait, Exception):
        thread.run()


def _join(original: Callable[..., None], thread: threading.Thread, timeout: float | None = None) -> None:
    # A thread that ran inline was never started, and joining it would raise.
    if thread.is_alive():
        original(thread, timeout)


def _refuse_to_wait(*args: Any, **kwargs: Any) -> None:
    raise _WouldWait
