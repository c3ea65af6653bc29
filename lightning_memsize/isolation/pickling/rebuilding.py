"""This module loads what a `GraphPickler` has written. An object that fails to load becomes a `Placeholder`.

The pickle refers to several functions of this module by name, and the unpickler calls them.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from lightning_memsize._compat.objects import attributes_of
from lightning_memsize.isolation.pickling.placeholder import Placeholder

_kept_alive: list[object] = []


def read_graph(data: bytes, external_objects: Sequence[Any]) -> Any:
    """Load what a `GraphPickler` wrote, with these objects in the places of the pickler's `external_objects`."""
    return _GraphUnpickler(data, external_objects).load()


class _GraphUnpickler(pickle.Unpickler):
    """An unpickler that gives a placeholder for a class or function that cannot be imported."""

    def __init__(self, data: bytes, external_objects: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._external_objects = external_objects

    def persistent_load(self, index: int) -> Any:
        return self._external_objects[index]

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (Exception, SystemExit):
            return Placeholder(f"{module}.{name}")


def type_name_of(value: object) -> str:
    """Return the full name of an object's class, or just the name of a built-in one."""
    cls = type(value)
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")


def keep_alive(value: Any) -> Any:
    """Keep an object until the process ends, and return it."""
    _kept_alive.append(value)
    return value


def identity(value: Any) -> Any:
    """Return the argument. This is the constructor of an object that is shared with the original, and not copied."""
    return value


def make_or_placeholder(type_name: str, make: Callable[..., Any], *args: Any) -> Any:
    """Return `make(*args)`, or a placeholder for an object of this type if that fails."""
    if type(make) is Placeholder:
        return Placeholder(type_name)
    try:
        value = make(*args)
    except (Exception, SystemExit):
        return Placeholder(type_name)
    is_copy = make is not identity
    if is_copy and _has_harmful_finalizer(type(value)):
        keep_alive(value)
    return value


def _has_harmful_finalizer(cls: type) -> bool:
    """Tell whether a copy's finalizer might clean up what belongs to the original, such as a temporary folder."""
    return hasattr(cls, "__del__") and not issubclass(cls, io.IOBase)


def fill_or_placeholder(value: Any, contents: tuple[Any, ...]) -> None:
    """Give a new object the items and the state of its `ReduceValue`, or turn it into a placeholder if that fails."""
    if type(value) is Placeholder:
        return
    state, list_items, dict_items, set_state = contents
    try:
        for item in list_items:
            value.append(item)
        for key, item in dict_items:
            value[key] = item
        if state is not None:
            # If `set_state` could not be loaded it is a placeholder, whose truth test raises.
            state_setter = set_state or _set_state_as_pickle_does
            state_setter(value, state)
    except (Exception, SystemExit):
        _turn_into_placeholder(value)


def _turn_into_placeholder(value: Any) -> None:
    """Change an object in place, since others point at it already. One whose layout forbids that stays as it is."""
    type_name = type_name_of(value)
    with suppress(TypeError):
        object.__setattr__(value, "__class__", Placeholder)
        vars(value).clear()
        value.original_type_name = type_name


def _set_state_as_pickle_does(value: Any, state: Any) -> None:
    if hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
    elif type(state) is tuple:
        set_attributes(value, state)
    else:
        set_attributes(value, (state, None))


def set_attributes(value: Any, state: tuple[Any, Any]) -> None:
    """Fill an object's `__dict__` and its slots from a pair of dicts, without running its code. Either may be None."""
    attributes, slots = state
    attributes_of(value).update(attributes or {})
    for name, item in (slots or {}).items():
        object.__setattr__(value, name, item)


def update_container(container: Any, contents: list[Any]) -> None:
    """Add items to a set, or pairs to a dict."""
    container.update(contents)
