"""This module does what `os.fork` does, but the child finalizes none of its parent's objects.

The child is not sealed yet, so a finalizer could delete the user's files or write to them. `os.fork` would run those of
the other threads' thread-local values, and those of any garbage that a collection finds during Python's fork handlers.
"""

import ctypes
import errno
import gc
import itertools
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any

from lightning_memsize._compat.thread_states import EmptyThreadState
from lightning_memsize.isolation.bare_calls import MINUS_ONE, lazy_call
from lightning_memsize.isolation.linux import errno_of_this_thread

# An attempt fails only if another thread starts at that very moment.
_MOST_ATTEMPTS = 100


def fork_with(c_function: Callable[[], int]) -> int:
    """Fork with either of the C library's two functions, and return 0 in the child and its pid in the parent.

    There is no warning about threads. All objects that the child inherits are frozen, in the sense of `gc.freeze`.
    """
    collects_garbage = gc.isenabled()
    for _ in range(_MOST_ATTEMPTS):
        pid = _try_to_fork(c_function)
        if pid == 0:
            # A collection would also copy the parent's pages.
            gc.freeze()
            if collects_garbage:
                gc.enable()
        if pid is not None:
            return pid
    raise OSError(errno.EAGAIN, "Other threads kept starting during the fork")


def _try_to_fork(c_function: Callable[[], int]) -> int | None:
    """Fork, or return None if a thread has just started, whose objects the child would finalize.

    In plain Python, that would be:

        PyOS_BeforeFork()
        pid = c_function() if the empty state is still the newest else None
        if pid == 0:
            gc.disable()
            end the list of thread states after the empty one
            PyOS_AfterFork_Child()
        else:
            PyOS_AfterFork_Parent()

    But no bytecode may run between those calls, since it could hand over the GIL. The child would wait for a thread
    that it does not have, and in the parent the other thread could wait for a lock that the first call has taken. So
    the calls are wrapped in lazy iterators, which one call runs through in C.
    """
    api = ctypes.pythonapi
    before_fork = lazy_call(api.PyOS_BeforeFork)
    fork = lazy_call(c_function)
    after_fork_in_child = lazy_call(api.PyOS_AfterFork_Child)
    after_fork_in_parent = lazy_call(api.PyOS_AfterFork_Parent)
    errno_of_fork = map(operator.attrgetter("value"), [errno_of_this_thread()])
    stop_collecting = itertools.starmap(gc.disable, [()])

    # This comes last, to leave other threads the least time to start.
    empty_state = EmptyThreadState()
    fork_or_none = _lazy_if(empty_state.lazy_newer_state(), equals=None, then=fork, otherwise=iter([None]))
    # The first of these two iterators to be read makes the fork. The other then gives the same pid.
    new_pid, pid_to_test = itertools.tee(fork_or_none)
    in_child = itertools.chain(stop_collecting, empty_state.lazy_end_of_list(), after_fork_in_child)
    after_fork = _lazy_if(pid_to_test, equals=0, then=in_child, otherwise=after_fork_in_parent)
    # Nothing has been called so far. `list` makes all the calls, with no new container that could start a collection.
    _, pid, error_number, *_ = list(itertools.chain(before_fork, new_pid, errno_of_fork, after_fork))

    if pid != 0:
        empty_state.delete()
    if pid == MINUS_ONE:
        raise OSError(error_number, os.strerror(error_number))
    return pid


def _lazy_if(
    value: Iterator[object], *, equals: object, then: Iterator[Any], otherwise: Iterator[Any]
) -> Iterator[Any]:
    """Return an iterator that reads one value, and by it chooses whose items to give, without running bytecode."""
    # The value is looked up in a dict with a single key, and the other branch is the default.
    chosen = map({equals: then}.get, value, [otherwise])
    return itertools.chain.from_iterable(chosen)
