"""CPython's list of thread states, which a fork must cut short so that the other threads' objects stay alive.

In a fork, `PyOS_AfterFork_Child` clears the state of each thread that is left behind. That runs the finalizers of its
thread-local values and context variables, which may delete a temporary file or flush a buffer that the parent has too.
Python has no call that prevents this, so the list's links are changed directly.
"""

import ctypes
import itertools
from collections.abc import Iterator
from typing import Any


class _Links(ctypes.Structure):
    """These are the first two fields of `PyThreadState`, as in Include/cpython/pystate.h."""

    _fields_ = (("prev", ctypes.c_void_p), ("next", ctypes.c_void_p))


_State = ctypes.POINTER(_Links)


def _api(name: str, result_type: Any, *argument_types: Any) -> Any:
    return ctypes.PYFUNCTYPE(result_type, *argument_types)((name, ctypes.pythonapi))


class EmptyThreadState:
    """A new thread state that belongs to no thread, at the head of the list.

    A fork clears the states from the head on. If the list ends after this one, it therefore clears nothing of value.
    The methods that return iterators do their work when those are read, and then run no bytecode.
    """

    def __init__(self) -> None:
        self._own_links = _api("PyThreadState_Get", _State)().contents
        interpreter = _api("PyInterpreterState_Get", ctypes.c_void_p)()
        self._state = _api("PyThreadState_New", _State, ctypes.c_void_p)(interpreter)
        self._links = self._state.contents

    def lazy_newer_state(self) -> Iterator[int | None]:
        """Return an iterator that gives None if this state is still the head, or else the address of a newer one."""
        return map(getattr, [self._links], ["prev"])

    def lazy_end_of_list(self) -> Iterator[None]:
        """Return an iterator that drops all older states from the list, when read to its end. It is only for a fork."""
        # The fork takes its own state out of the list, and would link that one's successor in again.
        return itertools.starmap(setattr, [(self._links, "next", None), (self._own_links, "next", None)])

    def delete(self) -> None:
        """Delete the state. In a fork, Python has done that already."""
        _api("PyThreadState_Clear", None, _State)(self._state)
        _api("PyThreadState_Delete", None, _State)(self._state)
