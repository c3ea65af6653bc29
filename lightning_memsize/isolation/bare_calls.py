"""This module calls a C function in a way that lets no Python code run before or after it.

A call through ctypes will not do. From Python 3.14 on it raises an audit event, which runs every audit hook, and
libraries such as filelock add one. So the function is put in the `tp_hash` slot of a new type, through Python's stable
C API. The interpreter then calls it directly, whenever `__hash__` of an instance is called.
"""

import ctypes
import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

_PY_TP_HASH = 59  # Include/typeslots.h
_INT_MASK = 0xFFFF_FFFF

MINUS_ONE = -1 & _INT_MASK
"""What `lazy_call` gives for a function that returns -1."""


class _Slot(ctypes.Structure):
    """This is `PyType_Slot`."""

    _fields_ = (("slot", ctypes.c_int), ("pfunc", ctypes.c_void_p))


class _Spec(ctypes.Structure):
    """This is `PyType_Spec`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basicsize", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_Slot)),
    )


def lazy_call(c_function: Any) -> Iterator[int]:
    """Return an iterator that calls a ctypes function once, when it is read, and keeps the GIL meanwhile.

    The function must take no arguments. The iterator gives the C int that it returns, as an unsigned number. For a
    function that returns nothing, that number has no meaning.
    """
    caller = _type_that_calls(ctypes.cast(c_function, ctypes.c_void_p).value)()
    words = itertools.starmap(caller.__hash__, [()])
    # The slot is read as a whole word, of which an int defines only the lower half.
    return map(operator.and_, words, [_INT_MASK])


@functools.cache
def _type_that_calls(address: int) -> type:
    # A slot of zeros ends the list.
    slots = (_Slot * 2)(_Slot(_PY_TP_HASH, address))
    type_from_spec = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_Spec))(("PyType_FromSpec", ctypes.pythonapi))
    new_type: type = type_from_spec(_Spec(name=b"lightning_memsize.BareCall", slots=slots))
    return new_type
