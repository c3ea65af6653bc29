"""What any object holds, read without running its code. Hollowing and the census build on this."""

import types
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
PLAIN = frozenset({type(None), bool, int, float, str, bytes})
# A container longer than this holds data, not state.
LONGEST = 500


def attributes_of(value: object) -> dict[str, Any]:
    """Its `__dict__`, without going through `__getattr__`, which configs and proxies answer for any name."""
    try:
        return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    except (AttributeError, TypeError):  # Proxies that are written in C.
        return {}


def slots_of(value: object) -> list[tuple[Any, Any]]:
    """Each filled slot's descriptor, with its value."""
    filled = []
    for cls in type(value).__mro__:
        for slot in vars(cls).values() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType):
                try:
                    filled.append((slot, slot.__get__(value)))
                except AttributeError:
                    continue
    return filled


def contents_of(value: Any) -> Sequence[Any]:
    """A container's items, or else an object's attributes."""
    # isinstance would read `__class__`, which runs code on lazy proxies.
    kind = type(value)
    if kind is list or kind is tuple:
        return value
    if issubclass(kind, dict):
        return list(dict.values(value))
    if issubclass(kind, list | tuple | deque | set | frozenset):
        return list(value)
    return [*attributes_of(value).values(), *(item for _, item in slots_of(value))]


def shallow_copy(value: T) -> T:
    """Return a new object with the same attributes. One whose state is not all in its attributes is returned itself."""
    try:
        duplicate = object.__new__(type(value))
    except TypeError:
        return value
    if slots_of(value) or not attributes_of(value):
        return value
    attributes_of(duplicate).update(attributes_of(value))
    return duplicate


class Walker:
    """Finds what can be reached from a root. It enters each object once, and takes a bounded time for each root.

    `follow` is the policy: it gives what an object leads to, usually `contents_of` it or nothing.
    """

    def __init__(self, follow: Callable[[Any], Sequence[Any]], *, deepest: int, most_visits: int) -> None:
        self.entered: set[int] = set()
        self._follow, self._deepest, self._most_visits = follow, deepest, most_visits
        self._visits_left = 0

    def walk(self, root: Any) -> list[tuple[Any, float]]:
        """Each object, with how many it stands for: more than one where a long container was only sampled."""
        found: list[tuple[Any, float]] = []
        self._visits_left = self._most_visits
        covered = self._visit(root, 0, 1.0, found)
        return found if covered == 1 else [(value, weight / covered) for value, weight in found]

    def _visit(self, value: Any, depth: int, weight: float, found: list[tuple[Any, float]]) -> float:
        """Returns the share of the value's items that there was time for."""
        self._visits_left -= 1
        if type(value) in PLAIN or id(value) in self.entered:
            return 1.0
        found.append((value, weight))
        items = self._follow(value) if depth < self._deepest else ()
        if not items or (len(items) > LONGEST and type(items[0]) in PLAIN and type(items[-1]) in PLAIN):
            return 1.0
        self.entered.add(id(value))
        count = min(len(items), LONGEST)
        stride = len(items) / count
        for index in range(count):
            self._visit(items[int(index * stride)], depth + 1, weight * stride, found)
            if self._visits_left <= 0:
                return (index + 1) / count
        return 1.0
