"""This module replaces a function or class for good, under every name that modules have for it."""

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


class Replacements:
    """A set of patches that are never undone, and that also reach the *aliases* of what they replace.

    A module that ran `from os import remove` before `os.remove` was patched still has the original under its own name.
    `patch_aliases` searches the globals of imported modules for such originals.

    Looking through a module makes a fork copy its pages, which adds up to a tenth of a second. So unless
    `searches_all_modules` is set, the search covers only the user's own packages, the modules of the standard library
    that are known to have aliases, and what `add_module` and `add_package` name.
    """

    def __init__(self, *, searches_all_modules: bool) -> None:
        self._searches_all_modules = searches_all_modules
        self._modules_to_search = set(FILE_FUNCTION_HOLDERS)
        self._packages_to_search: set[str] = set()
        self._replacement_by_id: dict[int, Any] = {}
        """What has replaced each original, by the id of the original."""
        self._originals: list[Any] = []
        """The originals, which are kept alive so that no other object gets one of their ids."""

    def replace(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Send calls of `owner.name`, if there is such a thing, to `replacement(original, *args, **kwargs)`."""
        original = getattr(owner, name, None)
        if original is None:
            return
        is_static_method = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        if isinstance(original, type):
            Patch(Effect.THROWAWAY_FILES, owner, name, _proxy_class(original, replacement))
        else:
            patch(Effect.THROWAWAY_FILES, owner, name, replacement)
        self._originals.append(original)
        self._replacement_by_id[id(original)] = getattr(owner, name)
        if is_static_method:
            Patch(Effect.THROWAWAY_FILES, owner, name, staticmethod(getattr(owner, name)))

    def current(self, value: Any) -> Any:
        """Return what has replaced a value, or else the value itself."""
        return self._replacement_by_id.get(id(value), value)

    def add_module(self, name: str) -> None:
        """Have `patch_aliases` also search this one module."""
        self._modules_to_search.add(name)

    def add_package(self, name: str) -> None:
        """Have `patch_aliases` also search every imported module of this top-level package."""
        self._packages_to_search.add(name)

    def patch_aliases(self) -> None:
        """Replace each original that a searched module has among its globals."""
        for module_name in self._searched_module_names():
            module = sys.modules.get(module_name)
            if not issubclass(type(module), ModuleType):
                continue
            module_globals = object.__getattribute__(module, "__dict__")  # A lazy module would load itself for `vars`.
            # Most modules have no alias, and this test of all their globals runs in C.
            if self._replacement_by_id.keys().isdisjoint(map(id, list(module_globals.values()))):
                continue
            for name, value in list(module_globals.items()):
                if id(value) in self._replacement_by_id:
                    Patch(Effect.THROWAWAY_FILES, module, name, self.current(value))

    def _searched_module_names(self) -> list[str]:
        if self._searches_all_modules:
            return list(sys.modules)
        imported = imported_packages()
        module_names = list(self._modules_to_search)
        for package in self._packages_to_search | imported.users_own:
            module_names += imported.modules.get(package, ())
        return module_names


def _proxy_class(original: type, replacement: Callable[..., Any]) -> type:
    """Return a class whose calls go to `replacement(original, ...)`, and which is like the original to `isinstance`.

    A function in the place of a class such as `io.FileIO` would break the code that tests for it or inherits from it.
    A subclass of the proxy is an ordinary class, whose calls do not go to the replacement.
    """
    # With ABCMeta, a subclass can still have an abstract class among its bases.
    base_metaclass: Any = ABCMeta if type(original) is type else type(original)

    class ProxyMetaclass(base_metaclass):
        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is proxy:
                return replacement(original, *args, **kwargs)
            return super().__call__(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return issubclass(type(value), cls)

        def __subclasscheck__(cls, other: type) -> bool:
            if cls is proxy:
                return issubclass(other, original)
            return super().__subclasscheck__(other)

    can_be_subclassed = bool(original.__flags__ & _CAN_BE_SUBCLASSED)
    bases = (original,) if can_be_subclassed else ()
    proxy = ProxyMetaclass(original.__name__, bases, {"__module__": original.__module__, "__doc__": original.__doc__})
    return proxy
