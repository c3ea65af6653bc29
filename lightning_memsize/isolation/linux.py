"""This module makes the calls into Linux and its C library for which Python has no function."""

import ctypes
import functools
import os
from typing import Any

_PR_SET_NO_NEW_PRIVS = 38  # include/uapi/linux/prctl.h
# These functions return a whole word. The others that are used here return an int.
_RETURN_A_WORD = ("syscall", "mmap", "__errno_location")


@functools.cache
def libc() -> ctypes.PyDLL:
    """Return the C library. Calls through this handle keep the GIL."""
    return ctypes.PyDLL(None, use_errno=True)


def errno_of_this_thread() -> ctypes.c_int:
    """Return the C library's `errno` itself, for a call that does not go through ctypes and so leaves no copy."""
    return ctypes.c_int.from_address(call_libc("__errno_location"))


def call_libc(name: str, *args: Any) -> int:
    """Call a function of the C library whose arguments are words and pointers, and raise OSError if it returns -1."""
    function = libc()[name]
    function.restype = ctypes.c_long if name in _RETURN_A_WORD else ctypes.c_int
    # ctypes would pass a Python int as a C int, which cannot hold an address.
    c_args = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = function(*c_args)
    if result == -1:
        errno = ctypes.get_errno()
        raise OSError(errno, os.strerror(errno))
    return result


def system_call(number: int, *args: Any) -> int:
    """Make the system call with this number, and raise OSError if it fails."""
    return call_libc("syscall", number, *args)


def forbid_new_privileges() -> None:
    """Keep `exec` from granting privileges. The kernel asks that of a process before it may restrict itself."""
    call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
