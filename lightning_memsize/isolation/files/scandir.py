"""This module imitates what `os.scandir` returns, for a folder that is put together from layers."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable
from typing import Any

from lightning_memsize.isolation.files.lookup import FileKind


class OverlayDirEntry:
    """An object with the interface of `os.DirEntry`, of which Python code can make no instance.

    `name` and `path` are str or bytes, like the path that was scanned. The status comes from the redirected `os.stat`.
    """

    def __init__(self, name: Any, path: Any, absolute_path: str, kind: FileKind) -> None:
        self.name = name
        self.path = path
        self._absolute_path = absolute_path
        self._kind = kind

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute_path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return self._kind == "link"

    def is_junction(self) -> bool:
        return os.name == "nt" and os.path.isjunction(self._absolute_path)  # type: ignore[attr-defined]

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if follow_symlinks and self.is_symlink():
            return self._target_is(stat.S_ISDIR)
        return self._kind == "folder"

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if follow_symlinks and self.is_symlink():
            return self._target_is(stat.S_ISREG)
        return self._kind == "file"

    def _target_is(self, test_mode: Callable[[int], bool]) -> bool:
        """Tell whether this link leads to something whose mode passes a test. A broken link passes none."""
        try:
            return test_mode(self.stat().st_mode)
        except FileNotFoundError:
            return False


class ScandirIterator:
    """An iterator over a folder's entries that, like that of `os.scandir`, can be closed and used in `with`."""

    def __init__(self, entries: Iterable[OverlayDirEntry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> ScandirIterator:
        return self

    def __next__(self) -> OverlayDirEntry:
        return next(self._entries)

    def close(self) -> None:
        self._entries = iter(())

    def __enter__(self) -> ScandirIterator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
