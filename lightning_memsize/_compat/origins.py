"""Whose code a file is: ours or a framework's, another installed library's, or the user's own.

The answer decides which line a note names, and the like. Nothing about safety depends on it.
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
    """The owner of a file of code."""

    FRAMEWORK = auto()
    """This package, torch, Lightning or the standard library."""
    LIBRARY = auto()
    """Any other installed package."""
    USER = auto()
    """Whatever is not installed, such as a script, a notebook's cell or a project's own package."""


def folder_of(package: str) -> str:
    """Return a package's folder with a separator at its end, without importing the package.

    A package that has no folder gets "<", which the path of no real file starts with.
    """
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.origin:
        return "<"
    return os.path.dirname(spec.origin) + os.sep


OUR_FOLDER = folder_of("lightning_memsize")
"""The prefix of the path of every file in this package."""

_FRAMEWORKS = ("lightning_memsize", "torch", "lightning", "pytorch_lightning", "lightning_utilities")
_FRAMEWORK_FOLDERS = tuple(map(folder_of, _FRAMEWORKS))
# On Windows the list also has the environment's own folder, which may be the user's project.
_SITE_PACKAGES = [folder for folder in site.getsitepackages() if folder.endswith("-packages")]
_INSTALLATION_FOLDERS = (*_SITE_PACKAGES, site.getusersitepackages(), sysconfig.get_path("scripts"))
_STANDARD_LIBRARY_PREFIXES = (sysconfig.get_path("stdlib"), "<frozen")


@functools.lru_cache(maxsize=4096)
def origin_of(filename: str) -> Origin:
    """Return whose code the file with this path is."""
    if filename.startswith(_FRAMEWORK_FOLDERS):
        return Origin.FRAMEWORK
    # This test comes first, since site-packages may lie inside the standard library's folder.
    if filename.startswith(_INSTALLATION_FOLDERS):
        return Origin.LIBRARY
    if filename.startswith(_STANDARD_LIBRARY_PREFIXES):
        return Origin.FRAMEWORK
    return Origin.USER


def package_of_file(filename: str) -> str:
    """Return the name of the top-level package or module that a file of `Origin.LIBRARY` belongs to."""
    installation_folder = next(folder for folder in _INSTALLATION_FOLDERS if filename.startswith(folder))
    top_level = os.path.relpath(filename, installation_folder).split(os.sep)[0]
    return top_level.removesuffix(".py")


def is_called_by_user() -> bool:
    """Return whether the innermost running code that is not this package's is the user's own."""
    for frame, _ in walk_stack(inspect.currentframe()):
        filename = frame.f_code.co_filename
        if not filename.startswith(OUR_FOLDER):
            return origin_of(filename) is Origin.USER
    return False


class Packages(NamedTuple):
    """The top-level packages that have been imported."""

    modules: dict[str, list[str]]
    """The names of each package's imported modules."""
    users_own: frozenset[str]
    """The names of the packages that are the user's own code."""


def imported_packages() -> Packages:
    """Return the packages that have been imported. The result is cached until `sys.modules` changes."""
    latest_module = next(reversed(sys.modules))
    return _read_packages(len(sys.modules), latest_module)


@functools.lru_cache(maxsize=1)
def _read_packages(module_count: int, latest_module: str) -> Packages:
    """Group `sys.modules` by package. The arguments only tell the cache that there has been an import."""
    modules: dict[str, list[str]] = {}
    for name in list(sys.modules):
        package = name.partition(".")[0]
        modules.setdefault(package, []).append(name)
    users_own = frozenset(package for package, names in modules.items() if _is_users_own(names))
    return Packages(modules, users_own)


def _is_users_own(module_names: list[str]) -> bool:
    """Return whether the package with these modules is the user's own, going by the first module that has a file."""
    for name in module_names:
        filename = inspect.getattr_static(sys.modules.get(name), "__file__", None)
        if isinstance(filename, str):
            return origin_of(filename) is Origin.USER
    # A notebook's `__main__` has no file, and neither has a built-in module.
    return "__main__" in module_names
