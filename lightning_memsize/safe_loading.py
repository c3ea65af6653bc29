"""Letting `torch.load(weights_only=True)` open a checkpoint that holds the callback, once this package is imported.

Some libraries save their Trainer's callbacks with the model. The pickles of our classes hold only plain data, so torch
may be told that they are safe. But importing this package loads neither torch nor Lightning, since the command's help
and cuDNN's process do without them. So torch is told when it is imported, and then only of stand-ins for the classes.
"""

import importlib
import sys
from typing import Any

_PACKAGE = "lightning_memsize"
_MODULES_BY_CLASS = {"MemSizeCallback": "callback", "Estimate": "result", "GPU": "gpus"}
# Each of these has a function `add_safe_globals`. darts goes by a list of its own, and not by torch's.
_MODULES_WITH_LISTS = ("torch.serialization", "darts.utils.serialization")


def allow_safe_loading() -> None:
    """Put our classes on each list of safe ones: now, or else as soon as its module is imported."""
    watcher = _ImportWatcher()
    watcher.add_to_loaded_lists()
    sys.meta_path.insert(0, watcher)


class _ImportWatcher:
    """A finder of modules that finds none. It is asked at each import, and so notices when a list is there."""

    def __init__(self) -> None:
        self._awaited_modules = set(_MODULES_WITH_LISTS)

    def find_spec(self, *arguments: Any, **keywords: Any) -> None:
        self.add_to_loaded_lists()

    def add_to_loaded_lists(self) -> None:
        for module_name in tuple(self._awaited_modules):
            add_safe_globals = getattr(sys.modules.get(module_name), "add_safe_globals", None)
            if add_safe_globals is not None:
                self._awaited_modules.discard(module_name)
                paths = {name: f"{_PACKAGE}.{module}.{name}" for name, module in _MODULES_BY_CLASS.items()}
                add_safe_globals([(type(name, (_StandIn,), {}), path) for name, path in paths.items()])


class _StandIn:
    """A class that makes an empty instance of the public class with its name, for torch to fill."""

    def __new__(cls) -> Any:
        real_class = getattr(importlib.import_module(_PACKAGE), cls.__name__)
        # torch fills only instances of safe classes. Under its own path this one would take the stand-in's place.
        sys.modules["torch.serialization"].add_safe_globals([(real_class, f"{_PACKAGE}.{cls.__name__}")])
        return real_class.__new__(real_class)
