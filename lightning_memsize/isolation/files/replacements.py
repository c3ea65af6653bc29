"""Replacing a function or class for good, under every name that modules have for it."""

import inspect
import sys
from abc import ABCMeta
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.origins import imported_packages
from lightning_memsize._compat.patching import Patch, patch
from lightning_memsize._compat.python import FILE_FUNCTION_HOLDERS

_CAN_BE_SUBCLASSED = 1 << 10  # Py_TPFLAGS_BASETYPE in CPython's Include/object.h.


def stand_in_class(original: type, replacement: Callable[..., Any]) -> type:
    """Return a class whose calls go to `replacement(original, ...)`, and which is like the original to `isinstance`."""

    # With ABCMeta, a subclass can still have an abstract class among its bases.
    metaclass: Any = ABCMeta if type(original) is type else type(original)

    class StandIn(metaclass):
        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is stand_in:
                return replacement(original, *args, **kwargs)
            return super().__call__(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return issubclass(type(value), cls)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, original) if cls is stand_in else super().__subclasscheck__(other)

    bases = (original,) if original.__flags__ & _CAN_BE_SUBCLASSED else ()
    stand_in = StandIn(original.__name__, bases, {"__module__": original.__module__, "__doc__": original.__doc__})
    return stand_in


class Replacements:
    """Patches that are never undone. `spread` brings them to modules that ran `from os import remove` before.

    Looking through a module makes a fork copy its pages, which adds up to a tenth of a second. So unless the search
    `is_thorough`, it covers only the user's own packages, the standard library and what it is told to search.
    """

    def __init__(self, *, is_thorough: bool) -> None:
        self._is_thorough = is_thorough
        self._modules = set(FILE_FUNCTION_HOLDERS)
        self._packages: set[str] = set()
        self._by_id: dict[int, tuple[Any, Any]] = {}  # The original is kept so that its id stays its own.

    def replace(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Send calls of `owner.name`, if there is such a thing, to `replacement(original, *args, **kwargs)`."""
        original = getattr(owner, name, None)
        if original is None:
            return
        is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        if isinstance(original, type):
            Patch(Effect.THROWAWAY_FILES, owner, name, stand_in_class(original, replacement))
        else:
            patch(Effect.THROWAWAY_FILES, owner, name, replacement)
        self._by_id[id(original)] = (original, getattr(owner, name))
        if is_static:
            Patch(Effect.THROWAWAY_FILES, owner, name, staticmethod(getattr(owner, name)))

    def current(self, value: Any) -> Any:
        """Return what has replaced a value, or else the value itself."""
        return self._by_id[id(value)][1] if id(value) in self._by_id else value

    def search_module(self, name: str) -> None:
        self._modules.add(name)

    def search_package(self, name: str) -> None:
        self._packages.add(name)

    def spread(self) -> None:
        for module_name in self._searched_modules():
            module = sys.modules.get(module_name)
            if not issubclass(type(module), ModuleType):
                continue
            names = object.__getattribute__(module, "__dict__")  # A lazy module would load itself for `vars`.
            if self._by_id.keys().isdisjoint(map(id, list(names.values()))):
                continue
            for name, value in list(names.items()):
                if id(value) in self._by_id:
                    Patch(Effect.THROWAWAY_FILES, module, name, self.current(value))

    def _searched_modules(self) -> list[str]:
        if self._is_thorough:
            return list(sys.modules)
        imported = imported_packages()
        packages = self._packages | imported.users_own
        return [*self._modules, *(name for package in packages for name in imported.modules.get(package, ()))]
