"""What `os.scandir` returns for a folder that is put together from layers."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable
from typing import Any

from lightning_memsize.isolation.files.lookup import Kind


class ScannedEntry:
    """Stands for `os.DirEntry`, of which Python code can make no instance. It asks the diverted `os.stat`."""

    def __init__(self, name: Any, path: Any, absolute_path: str, kind: Kind) -> None:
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

    def _target_is(self, test: Callable[[int], bool]) -> bool:
        try:
            return test(self.stat().st_mode)
        except FileNotFoundError:
            return False


class Scan:
    """An iterator over entries that can be closed and used in a `with` block."""

    def __init__(self, entries: Iterable[ScannedEntry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Scan:
        return self

    def __next__(self) -> ScannedEntry:
        return next(self._entries)

    def close(self) -> None:
        self._entries = iter(())

    def __enter__(self) -> Scan:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
