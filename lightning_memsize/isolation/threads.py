"""Keeps a rehearsal from feeding other threads, from waiting for them, and from leaving any behind."""

import copy
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from traceback import walk_stack
from types import FrameType
from typing import Any

from lightning_memsize.isolation.state import Escape, fenced_patch
from lightning_memsize.process import origins
from lightning_memsize.process.effects import Effect
from lightning_memsize.process.origins import Origin, origin_of
from lightning_memsize.process.patching import ignore, patches

LONGEST_WAIT_SECONDS = 10.0
_WAITS = "waits for another thread"
_OURS = origins.folder_of("lightning_memsize")


def frames_of_other_threads() -> list[FrameType]:
    """The user's own code that other threads are running."""
    tops = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())  # noqa: SLF001
    return [each for top in tops for each, _ in walk_stack(top) if origin_of(each.f_code.co_filename) is Origin.USER]


def is_called_by_user() -> bool:
    files = (frame.f_code.co_filename for frame, _ in walk_stack(sys._getframe()))  # noqa: SLF001
    return origin_of(next(name for name in files if not name.startswith(_OURS))) is Origin.USER


class _Parked(BaseException):
    """A thread that runs inline has come to where it would wait."""


class _Alone:
    """Work for another thread is done at once on this one, and each queue has a private twin with no limit."""

    def __init__(self) -> None:
        self._twins: dict[int, tuple[queue.Queue[Any], queue.Queue[Any]]] = {}
        self._inline = 0

    def _twin(self, original: "queue.Queue[Any]") -> "queue.Queue[Any]":
        if id(original) not in self._twins:
            twin = copy.copy(original)
            queue.Queue.__init__(twin)
            with original.mutex:
                twin.queue = copy.copy(original.queue)
            self._twins[id(original)] = original, twin
        return self._twins[id(original)][1]

    def put(self, put: Callable[..., None], original: Any, item: Any, *args: Any, **kwargs: Any) -> None:
        put(self._twin(original), item)

    def get(self, get: Callable[..., Any], original: Any, block: bool = True, timeout: float | None = None) -> Any:
        twin = self._twin(original)
        if block and not twin.queue and (self._inline or timeout is None):
            raise _Parked if self._inline else Escape(_WAITS)
        return get(twin, False)

    def size(self, method: Any, original: Any) -> int:
        return len(self._twin(original).queue)

    def start(self, start: Callable[..., None], thread: threading.Thread) -> None:
        """A library's thread starts for real, since the library may count on it from then on."""
        if not is_called_by_user():
            return start(thread)
        self._inline += 1
        try:
            with suppress(_Parked, Exception):
                thread.run()
        finally:
            self._inline -= 1
        return None

    def join(self, join: Callable[..., None], thread: threading.Thread, timeout: float | None = None) -> None:
        if not is_called_by_user():
            join(thread, timeout)

    def submit(self, original: Any, pool: Any, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        try:
            future.set_result(work(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future

    def wait(self, wait: Callable[..., bool], condition: threading.Condition, timeout: float | None = None) -> bool:
        if self._inline:
            raise _Parked
        if timeout is not None and timeout <= LONGEST_WAIT_SECONDS:
            return wait(condition, timeout)
        if not wait(condition, LONGEST_WAIT_SECONDS):
            raise Escape(_WAITS)
        return True

    def sleep(self, sleep: Callable[[float], None], seconds: float) -> None:
        if self._inline:
            raise _Parked
        sleep(min(seconds, LONGEST_WAIT_SECONDS))


@contextmanager
def one_thread() -> Iterator[None]:
    alone = _Alone()
    places: dict[tuple[Any, str], Callable[..., Any]] = {
        (queue.Queue, "put"): alone.put,
        (queue.Queue, "get"): alone.get,
        (queue.Queue, "qsize"): alone.size,
        (queue.Queue, "empty"): lambda *args: not alone.size(*args),
        (queue.Queue, "full"): lambda method, original: 0 < original.maxsize <= alone.size(method, original),
        (queue.Queue, "join"): ignore,
        (queue.Queue, "task_done"): ignore,
        (threading.Thread, "start"): alone.start,
        (threading.Thread, "join"): alone.join,
        (threading.Condition, "wait"): alone.wait,
        (ThreadPoolExecutor, "submit"): alone.submit,
        (ThreadPoolExecutor, "shutdown"): ignore,
        (time, "sleep"): alone.sleep,
    }
    with patches(Effect.ONE_THREAD, places, fenced_patch):
        yield
