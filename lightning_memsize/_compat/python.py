"""The private places where Python's standard library keeps its own references to functions for files.

Replacing `open` or a function of `os` does not reach these places, so each has to be replaced by itself.
"""

import glob
import pathlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

FILE_FUNCTION_HOLDERS = ("posix", "nt", "io", "_io", "bz2", "tarfile", "tokenize")
"""The standard library's modules that have `open`, `FileIO` or a function of `os` under a name of their own."""


def kept_file_functions(current: Callable[[Any], Any]) -> Iterator[tuple[Any, str, Any]]:
    """Yield (owner, name, new value) for each place outside a module's globals where Python keeps a file function.

    `current` returns the replacement of a function, and any other value as it is.
    """
    yield from _functions_in_classes(current)
    yield from _functions_in_default_arguments(current)


def _functions_in_classes(current: Callable[[Any], Any]) -> Iterator[tuple[Any, str, Any]]:
    """Yield the places in the class by which Python 3.10's pathlib reaches files, and that by which 3.13's globs."""
    for module, class_name in ((pathlib, "_NormalAccessor"), (glob, "_StringGlobber")):
        cls = getattr(module, class_name, None)
        if cls is None:
            continue
        for name in list(vars(cls)):
            function = getattr(cls, name)
            replacement = current(function)
            if replacement is not function:
                # Unlike the built-in function that it replaces, a Python function would bind to the instance.
                yield cls, name, staticmethod(replacement)


def _functions_in_default_arguments(current: Callable[[Any], Any]) -> Iterator[tuple[Any, str, Any]]:
    """Yield the default arguments through which a NamedTemporaryFile deletes itself."""
    for method in vars(tempfile._TemporaryFileCloser).values():  # type: ignore[attr-defined]
        if defaults := getattr(method, "__defaults__", None):
            yield method, "__defaults__", tuple(map(current, defaults))


def windows_copy() -> tuple[Any, str]:
    """Return the system call by which `shutil.copy2` copies on Windows from Python 3.12 on, as (owner, attribute)."""
    return sys.modules.get("_winapi"), "CopyFile2"
