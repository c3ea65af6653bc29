"""A way for a test to see what happens inside a rehearsal, which nothing else survives."""

import itertools
from collections import UserList

from lightning_memsize.isolation import channel

_LISTS = {}
_keys = itertools.count()


def _change(key, method, *args):
    getattr(_LISTS[key], method)(*args)


# The user's process runs only the package's own functions for a child.
_change.__module__, _change.__qualname__ = channel.__name__, "_change_witness"
channel._change_witness = _change


class Witness(UserList):
    """A list in the test's process, to which a sealed child can add plain data."""

    __hash__ = object.__hash__

    def __init__(self, items=()):
        super().__init__(items)
        self.key = next(_keys)
        _LISTS[self.key] = self.data

    def append(self, item):
        channel.in_users_process(_change, self.key, "append", item)

    def extend(self, items):
        channel.in_users_process(_change, self.key, "extend", list(items))

    def __setitem__(self, index, value):
        channel.in_users_process(_change, self.key, "__setitem__", index, value)

    def clear(self):
        channel.in_users_process(_change, self.key, "clear")
