"""What the user's code leads to by name: globals, closures, class attributes and other modules of theirs."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from lightning_memsize.process.origins import Origin, origin_of

# An installed package that defines one of these is the user's own, as far as its state goes.
_TRAINING_CLASSES = {"LightningModule", "LightningDataModule", "Callback"}


class Names(NamedTuple):
    """Of the globals, attributes and modules in a function and those nested in it."""

    used: frozenset[str]
    assigned: frozenset[str]


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> Names:
    nested = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    stores = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR")
    assigned = (each.argval for each in dis.get_instructions(code) if each.opname in stores)
    return Names(
        frozenset(code.co_names).union(*(each.used for each in nested)),
        frozenset(assigned).union(*(each.assigned for each in nested)),
    )


class Owners:
    """Tells the user's modules from libraries, whose globals are caches and registries that must not be put back."""

    def __init__(self) -> None:
        self._packages: set[str] = set()

    def has_class(self, cls: type) -> bool:
        name = str(cls.__module__)
        if self._origin(name) is Origin.LIBRARY and any(base.__name__ in _TRAINING_CLASSES for base in cls.__mro__):
            self._packages.add(name.partition(".")[0])
        return self.has_module(name)

    def has_module(self, name: str) -> bool:
        return self._origin(name) is Origin.USER or name.partition(".")[0] in self._packages

    @staticmethod
    def _origin(name: str) -> Origin:
        # A notebook has no file, and a script that was run by path or from a string has no entry.
        module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
        return Origin.USER if name == "__main__" or module is None else _origin_of_module(module)

    def namespaces(self, scope: dict[str, Any], names: frozenset[str]) -> Iterator[dict[str, Any]]:
        """A function's globals, and those of each module of the user's that it names or imports."""
        package = scope.get("__package__") or ""
        imported = (sys.modules.get(each) for name in names for each in (name, f"{package}.{name}"))
        waiting, seen = [scope, *map(vars, filter(self._is_module, imported))], set()
        while waiting:
            if id(namespace := waiting.pop()) not in seen:
                seen.add(id(namespace))
                yield namespace
                waiting += map(vars, filter(self._is_module, map(namespace.get, names)))

    def _is_module(self, value: Any) -> bool:
        return type(value) is ModuleType and self.has_module(value.__name__)


def _origin_of_module(module: Any) -> Origin:
    namespace = vars(module)
    path = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None)
    return origin_of(path) if isinstance(path, str) else Origin.FRAMEWORK
