"""What any object holds, read without running its code. Hollowing and the census build on this."""

import gc
import itertools
import operator
import types
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

PLAIN = frozenset({type(None), bool, int, float, str, bytes})
"""The types whose values hold no other object."""

LONGEST = 500
"""The most items that a container of state is taken to have. A longer container holds data."""


def attributes_of(value: object) -> dict[str, Any]:
    """Return an object's `__dict__` itself, or a new empty dict if it has none.

    The look-up does not go through `__getattr__`, which configs and proxies answer for any name.
    """
    try:
        if not type(value).__dictoffset__:
            return {}
        return object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):  # Proxies that are written in C raise these.
        return {}


def slots_of(value: object) -> list[tuple[Any, Any]]:
    """Return (descriptor, value) for each of an object's `__slots__` that is set."""
    filled_slots = []
    for cls in type(value).__mro__:
        members = vars(cls)
        if "__slots__" not in members:
            continue
        for member in members.values():
            if isinstance(member, types.MemberDescriptorType):
                try:
                    filled_slots.append((member, member.__get__(value)))
                except AttributeError:  # The slot is not set.
                    continue
    return filled_slots


def closure_cells(function: Any) -> dict[str, types.CellType]:
    """Return the cells of a function's closure, by the names of their variables."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def contents_of(value: Any) -> Sequence[Any]:
    """Return a container's items, a dict's values, or the values of any other object's attributes and slots."""
    # isinstance would read `__class__`, which runs code on lazy proxies.
    cls = type(value)
    if cls is list or cls is tuple:
        return value
    if issubclass(cls, dict):
        return list(dict.values(value))
    if issubclass(cls, list | tuple | deque | set | frozenset):
        return list(value)
    contents = list(attributes_of(value).values())
    for _, slot_value in slots_of(value):
        contents.append(slot_value)
    return contents


def live_instances(*classes: type) -> list[Any]:
    """Return the objects of these classes and their subclasses that the garbage collector knows.

    `gc.get_objects` also lists the tuples that other threads are still filling, and such a thread fails with a
    SystemError if it goes on while that list exists. No other thread runs until bytecode does. So the list is filled,
    searched and emptied by lazy iterators, which one unpacking runs through in C.
    """
    call = operator.methodcaller("__call__")
    all_objects: list[Any] = []
    fill = map(all_objects.extend, map(call, [gc.get_objects]))
    # `isinstance` would ask each object for its `__class__`, which a proxy answers with code of its own.
    is_instance = map(issubclass, map(type, all_objects), itertools.repeat(classes))
    search = itertools.compress(all_objects, is_instance)
    empty = map(call, [all_objects.clear])
    _, *instances, _ = itertools.chain(fill, search, empty)
    return instances


def shallow_copy(value: T) -> T:
    """Return a new object with the same attributes, or the object itself if its state is not all in its `__dict__`."""
    try:
        duplicate = object.__new__(type(value))
    except TypeError:  # The class keeps state in C.
        return value
    if slots_of(value) or not attributes_of(value):
        return value
    attributes_of(duplicate).update(attributes_of(value))
    return duplicate


class Walker:
    """A depth-first search for the objects that can be reached from a root, which takes a bounded time for each root.

    `follow` returns the objects that an object leads to, usually its `contents_of` or nothing. The search goes at most
    `deepest` levels down, and looks at no more than `most_visits` objects for each root. Once it has gone through an
    object's items, it passes that object over, also in later walks.

    A container with more than `LONGEST` items is sampled at even intervals, and each sample is weighted to stand for
    the items that were skipped. A list of 2,000 tensors thus gives 500 of them, each with a weight of 4. If the visits
    run out when half of the root's items have been seen, all weights are doubled.
    """

    def __init__(self, follow: Callable[[Any], Sequence[Any]], *, deepest: int, most_visits: int) -> None:
        self.entered: set[int] = set()
        """The ids of the objects whose items have been gone through. A caller adds ids to keep objects out."""
        self._follow = follow
        self._deepest = deepest
        self._most_visits = most_visits
        self._visits_left = 0

    def walk(self, root: Any) -> list[tuple[Any, float]]:
        """Return (object, weight) for the root and for each object that it leads to, except those of `PLAIN` types.

        The weight is the number of objects that this object stands for.
        """
        reached: list[tuple[Any, float]] = []
        self._visits_left = self._most_visits
        covered_share = self._visit(root, 0, 1.0, reached)
        if covered_share == 1:
            return reached
        return [(value, weight / covered_share) for value, weight in reached]

    def _visit(self, value: Any, depth: int, weight: float, reached: list[tuple[Any, float]]) -> float:
        """Add a value and what it leads to to `reached`. Return the share of its items that there were visits for."""
        self._visits_left -= 1
        if type(value) in PLAIN or id(value) in self.entered:
            return 1.0
        reached.append((value, weight))
        if depth >= self._deepest:
            return 1.0
        items = self._follow(value)
        if not items:
            return 1.0
        item_count = len(items)
        # A long container that starts and ends with numbers or strings is taken to hold nothing else.
        if item_count > LONGEST and type(items[0]) in PLAIN and type(items[-1]) in PLAIN:
            return 1.0

        self.entered.add(id(value))
        sample_count = min(item_count, LONGEST)
        stride = item_count / sample_count
        for index in range(sample_count):
            self._visit(items[int(index * stride)], depth + 1, weight * stride, reached)
            if self._visits_left <= 0:
                return (index + 1) / sample_count
        return 1.0
