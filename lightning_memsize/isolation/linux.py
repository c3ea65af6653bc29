"""Calls into Linux and its C library for which Python has no function."""

import ctypes
import functools
import os
from typing import Any

_PR_SET_NO_NEW_PRIVS = 38  # include/uapi/linux/prctl.h


@functools.cache
def libc() -> ctypes.PyDLL:
    """Return the C library. Calls through it keep the GIL, as a fork must."""
    return ctypes.PyDLL(None, use_errno=True)


def call(name: str, *args: Any) -> int:
    """Call a function of the C library whose arguments are words and pointers, and raise OSError if it returns -1."""
    function = libc()[name]
    function.restype = ctypes.c_long if name in ("syscall", "mmap") else ctypes.c_int
    result: int = function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in args))
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def system_call(number: int, *args: Any) -> int:
    return call("syscall", number, *args)


def forbid_new_privileges() -> None:
    """The kernel asks this of a process before it lets it restrict itself."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
