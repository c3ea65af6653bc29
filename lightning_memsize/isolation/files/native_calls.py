"""This module has the two objects that a handler in `native_handlers.py` works with: the call, and the files."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning_memsize.isolation.files.disk import errors_naming
from lightning_memsize.isolation.files.overlay import Overlay


@dataclass
class LibraryCall:
    """One call of a library's function that takes a path. The arguments can be changed before the call is made.

    The caller may have passed any argument by position or by keyword, so an argument is addressed by both. Its position
    is given as an `offset` from the path, so that one handler serves a function and a method alike. For
    `h5py.File.__init__(self, name, mode)`, the mode is `call.argument("mode", offset=1)`.
    """

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    path_position: int
    path_keyword: str

    def argument(self, keyword: str, *, offset: int, default: Any = None) -> Any:
        """Return the argument that the caller has passed, or else the default."""
        position = self.path_position + offset
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(keyword, default)

    def set_argument(self, keyword: str, *, offset: int, value: Any) -> None:
        """Change an argument, or add it as a keyword if the caller has not passed it."""
        position = self.path_position + offset
        if position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[keyword] = value

    def has_path(self) -> bool:
        """Tell whether the caller has passed a path, and not a file object or the like in its place."""
        return isinstance(self.argument(self.path_keyword, offset=0), str | bytes | os.PathLike)

    @property
    def path(self) -> str:
        """Return the path argument as a string."""
        return os.fsdecode(self.argument(self.path_keyword, offset=0))

    def run_with(self, path_or_file: Any) -> Any:
        """Make the call with this in place of the path, and return the result."""
        self.set_argument(self.path_keyword, offset=0, value=path_or_file)
        return self.function(*self.args, **self.kwargs)


class NativeFiles:
    """The overlay as C code has to use it: by disk paths, since the kernel knows nothing of the layers."""

    def __init__(self, overlay: Overlay, *, c_can_write: bool) -> None:
        self.c_can_write = c_can_write
        """Whether the system lets C code open a file in the scratch folder for writing. Seccomp alone does not."""
        self.memory_databases: dict[str, Any] = {}
        """A connection to each SQLite database that was copied into memory, by name, which keeps the database alive."""
        self._overlay = overlay

    def path_to_read(self, path: str) -> str:
        """Return the disk path that has a file's contents. A real file that was removed raises FileNotFoundError."""
        stack = self._overlay.stack
        if not stack.has_changes():
            return path
        with suppress(OSError):
            resolved = stack.find_to_read(path)
            if resolved.disk_paths:
                return resolved.disk_paths[-1]
        if self._overlay.disk.exists(os.path.abspath(path)):
            os.stat(path)  # The library would find the real file, so the redirected `os.stat` raises in its place.
        return path  # The library reports the missing file in its own way, or takes the path for a pattern.

    def path_to_write(self, path: str, *, keep_contents: bool = True) -> str:
        """Return the disk path at which a file can be opened for writing. `Overlay.path_to_write` has the details."""
        with errors_naming(path):
            resolved = self._overlay.stack.find(path)
            return self._overlay.path_to_write(resolved, keep_contents=keep_contents)


Handler = Callable[[NativeFiles, LibraryCall], Any]
"""A function that makes a library's call so that it uses the overlay, and returns the call's result."""
