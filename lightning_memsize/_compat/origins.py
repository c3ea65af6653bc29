"""Whose code a file is: ours or a framework's, another installed library's, or the user's own.

This decides which line a note names, and the like. Nothing about safety depends on it.
"""

import functools
import importlib.util
import inspect
import os
import site
import sys
import sysconfig
from enum import Enum, auto
from traceback import walk_stack
from typing import NamedTuple


class Origin(Enum):
    FRAMEWORK = auto()
    """This package, torch, Lightning and the standard library."""
    LIBRARY = auto()
    USER = auto()


def folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    return os.path.dirname(spec.origin) + os.sep if spec and spec.origin else "<"


_FRAMEWORKS = ("lightning_memsize", "torch", "lightning", "pytorch_lightning", "lightning_utilities")
_FRAMEWORK_FOLDERS = tuple(map(folder_of, _FRAMEWORKS))
_OUR_FOLDER = folder_of("lightning_memsize")
# On Windows the list also has the environment's own folder, which may be the user's project.
_SITE_PACKAGES = [folder for folder in site.getsitepackages() if folder.endswith("-packages")]
_INSTALLED = (*_SITE_PACKAGES, site.getusersitepackages(), sysconfig.get_path("scripts"))
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")


@functools.lru_cache(maxsize=4096)
def origin_of(filename: str) -> Origin:
    if filename.startswith(_FRAMEWORK_FOLDERS):
        return Origin.FRAMEWORK
    if filename.startswith(_INSTALLED):
        return Origin.LIBRARY
    return Origin.FRAMEWORK if filename.startswith(_STANDARD_LIBRARY) else Origin.USER


class Packages(NamedTuple):
    """The packages that have been imported."""

    modules: dict[str, list[str]]
    """The names of each package's imported modules."""
    users_own: frozenset[str]


def imported_packages() -> Packages:
    return _packages(len(sys.modules), next(reversed(sys.modules)))


@functools.lru_cache(maxsize=1)
def _packages(module_count: int, latest_module: str) -> Packages:
    """The arguments only tell the cache that there has been an import."""
    modules: dict[str, list[str]] = {}
    for name in list(sys.modules):
        modules.setdefault(name.partition(".")[0], []).append(name)
    return Packages(modules, frozenset(package for package, names in modules.items() if _is_users_own(names)))


def _is_users_own(module_names: list[str]) -> bool:
    """A package is judged by its first file. A notebook's `__main__` has none, and neither has a built-in module."""
    for name in module_names:
        filename = inspect.getattr_static(sys.modules.get(name), "__file__", None)
        if isinstance(filename, str):
            return origin_of(filename) is Origin.USER
    return "__main__" in module_names


def package_of_file(filename: str) -> str:
    """Of a library's file."""
    folder = next(folder for folder in _INSTALLED if filename.startswith(folder))
    return os.path.relpath(filename, folder).split(os.sep)[0].removesuffix(".py")


def is_called_by_user() -> bool:
    """Whether the innermost running code that is not this package's is the user's own."""
    files = (frame.f_code.co_filename for frame, _ in walk_stack(inspect.currentframe()))
    return origin_of(next(name for name in files if not name.startswith(_OUR_FOLDER))) is Origin.USER
