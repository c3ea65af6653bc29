"""This fails when CPython's thread states are no longer linked as _compat/thread_states.py expects."""

import ctypes

from lightning_memsize._compat.thread_states import EmptyThreadState


def address_from(name, *addresses):
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * len(addresses))
    return prototype((name, ctypes.pythonapi))(*addresses)


def test_the_links_are_those_that_pythons_own_functions_follow():
    older, newer = EmptyThreadState(), EmptyThreadState()
    head = address_from("PyInterpreterState_ThreadHead", address_from("PyInterpreterState_Get"))
    assert list(newer.lazy_newer_state()) == [None]
    assert list(older.lazy_newer_state()) == [head]
    assert newer._links.next == address_from("PyThreadState_Next", head) == ctypes.addressof(older._links)
    newer.delete()
    assert list(older.lazy_newer_state()) == [None]
    older.delete()
