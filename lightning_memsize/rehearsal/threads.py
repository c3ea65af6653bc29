"""Threads that a step starts. torch's modes belong to one thread, so their ops are seen only if they run on that."""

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
    """Run each thread that the user's code starts at once, up to its end or its first wait."""
    return patches(Effect.INLINE_THREADS, {(threading.Thread, "start"): _start, (threading.Thread, "join"): _join})


def _start(start: Callable[..., None], thread: threading.Thread) -> None:
    if not is_called_by_user():
        start(thread)
        return
    waits = {(threading.Condition, "wait"): _leave, (time, "sleep"): _leave}
    with patches(Effect.INLINE_THREADS, waits), suppress(_WouldWait, Exception):
        thread.run()


def _join(join: Callable[..., None], thread: threading.Thread, timeout: float | None = None) -> None:
    if thread.is_alive():
        join(thread, timeout)


def _leave(*args: Any, **kwargs: Any) -> None:
    raise _WouldWait
