"""Private names of Python itself."""

import glob
import pathlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

FILE_FUNCTION_HOLDERS = ("posix", "nt", "io", "_io", "bz2", "tarfile", "tokenize")
"""The standard library's modules that have `open`, `FileIO` or a function of `os` under a name of their own."""


def pathlib_functions() -> Any:
    """Python 3.10's pathlib keeps its own references to `io.open` and the functions of `os` here. Later ones: None."""
    return getattr(pathlib, "_normal_accessor", None)


def kept_file_functions(current: Callable[[Any], Any]) -> Iterator[tuple[Any, str, Any]]:
    """Yield (owner, name, new value) for each place outside a module's globals where Python keeps a file function.

    `current` gives the replacement of a function. The places are Python 3.10's pathlib, the class by which 3.13's
    pathlib globs, and the default argument through which a NamedTemporaryFile deletes itself.
    """
    for owner in filter(None, [getattr(pathlib, "_NormalAccessor", None), getattr(glob, "_StringGlobber", None)]):
        for name in list(vars(owner)):
            function = getattr(owner, name)
            if current(function) is not function:
                yield owner, name, staticmethod(current(function))
    for method in vars(tempfile._TemporaryFileCloser).values():  # type: ignore[attr-defined]
        if defaults := getattr(method, "__defaults__", None):
            yield method, "__defaults__", tuple(map(current, defaults))


def windows_copy() -> tuple[Any, str]:
    """Return the owner and name of the system call by which `shutil.copy2` copies on Windows, from Python 3.12 on."""
    return sys.modules.get("_winapi"), "CopyFile2"
