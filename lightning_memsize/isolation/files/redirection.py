"""Sending Python's file operations through a copy-on-write overlay, for the rest of a child process's life."""

import builtins
import errno
import inspect
import io
import os
import shutil
import stat
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch
from lightning_memsize._compat.python import kept_file_functions, windows_copy
from lightning_memsize.isolation.files.disk import errors_naming, failure
from lightning_memsize.isolation.files.lookup import Entry
from lightning_memsize.isolation.files.native_libraries import NativeFiles
from lightning_memsize.isolation.files.overlay import WRITE_FLAGS, Overlay
from lightning_memsize.isolation.files.replacements import Replacements
from lightning_memsize.isolation.files.scandir import Scan, ScannedEntry

Function = Callable[..., Any]

_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_OPENER_POSITION = 5  # Among the arguments of `open` that follow the mode.
# On Windows these are C functions that bypass `os.stat`. Each has its test of the mode, and whether it follows links.
_PATH_TESTS: dict[str, tuple[Callable[[int], bool], bool]] = {
    "exists": (lambda mode: True, True),
    "lexists": (lambda mode: True, False),
    "isdir": (stat.S_ISDIR, True),
    "isfile": (stat.S_ISREG, True),
    "islink": (stat.S_ISLNK, False),
}


def _test_path(test: Callable[[int], bool], follow: bool, original: Function, path: Any) -> bool:
    try:
        return test(os.stat(path, follow_symlinks=follow).st_mode)
    except (OSError, ValueError):
        return False


def _copy_in_python(original: Function, source: str, target: str, *args: Any) -> None:
    shutil.copyfile(source, target)
    shutil.copystat(source, target)


class Diversion:
    """Lets code save files and read them back, while the real files stay as they are.

    It replaces `open` and the file functions of `os`, on which pathlib, shutil, tempfile and glob are built, and the
    functions of known libraries that open files from C. Writes go to layers in `scratch/layers`. The rest of `scratch`,
    the `direct` folders and devices are written as usual. If `dir_fd` is given, every call that changes a file has an
    absolute path and that number as its directory descriptor, for a seccomp filter to recognise. `c_can_write` says
    that the system lets C code write in `scratch` all the same.

    This is a convenience and no protection: other C code and other programs see and reach the real files.

        diversion = Diversion(scratch, direct=[download_cache])
        diversion.install()
        shutil.rmtree("old_run")  # It now seems gone, to this process and its forks.
    """

    def __init__(
        self,
        scratch: str,
        *,
        direct: Sequence[str] = (),
        dir_fd: int | None = None,
        c_can_write: bool = False,
        is_thorough: bool = True,
    ) -> None:
        self._overlay = Overlay(scratch, direct, dir_fd)
        self._layers = self._overlay.layers
        self._disk = self._overlay.disk
        self._replacements = Replacements(is_thorough=is_thorough)
        self._native_files = NativeFiles(self._overlay, self._replacements, c_can_write=c_can_write or dir_fd is None)

    def install(self) -> None:
        """Divert all threads of this process, and its later forks. This cannot be undone."""
        self._overlay.share_with_forks()
        replacements = self._replacements
        for name, replacement in self._os_functions().items():
            replacements.replace(os, name, replacement)
        replacements.replace(builtins, "open", self._open_file)
        replacements.replace(io, "FileIO", self._open_raw_file)
        for name, (test, follow) in _PATH_TESTS.items():
            if inspect.isbuiltin(getattr(os.path, name)):
                replacements.replace(os.path, name, partial(_test_path, test, follow))
        replacements.replace(*windows_copy(), _copy_in_python)
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            functions.update([replacements.current(function) for function in functions])
        for owner, name, value in kept_file_functions(replacements.current):
            Patch(Effect.THROWAWAY_FILES, owner, name, value)
        # Bytecode in a layer would be thrown away, and would end the fast path for reads with the first import.
        Patch(Effect.THROWAWAY_FILES, sys, "dont_write_bytecode", True)
        self._native_files.install()
        replacements.spread()

    def layer(self) -> AbstractContextManager[None]:
        """Send writes to a new layer over the earlier ones, which is dropped at the end of the block."""
        self._overlay.share_with_forks()
        return self._layers.pushed()

    def end_direct_writes(self) -> None:
        """Divert the `direct` folders like any other from now on."""
        self._overlay.end_direct_writes()

    def path_to_write(self, path: str) -> str:
        """Return where a write to this path goes now, with the file's present contents copied there."""
        with errors_naming(path):
            return self._overlay.place_to_write(self._find(path))

    def _os_functions(self) -> dict[str, Function]:
        functions: dict[str, Function] = {
            "open": self._open_descriptor,
            "lstat": partial(self._look, False),
            "readlink": partial(self._look, False),
            "access": self._access,
            "listdir": self._listdir,
            "scandir": self._scandir,
            "chdir": self._chdir,
            "getcwd": lambda original: self._layers.shown_path(original()),
            "getcwdb": lambda original: os.fsencode(os.getcwd()),
            "symlink": self._symlink,
            "link": self._link,
            "unlink": partial(self._remove, self._overlay.unlink),
            "remove": partial(self._remove, self._overlay.unlink),
            "rmdir": partial(self._remove, self._overlay.rmdir),
            "rename": partial(self._rename, sys.platform != "win32"),
            "replace": partial(self._rename, True),
            "truncate": self._truncate,
        }
        for name in ("stat", "statvfs", "pathconf", "getxattr", "listxattr"):
            functions[name] = partial(self._look, True)
        for name in ("mkdir", "mkfifo", "mknod"):
            functions[name] = partial(self._create, name)
        for name in ("chmod", "chown", "chflags", "utime", "setxattr", "removexattr"):
            functions[name] = partial(self._set_attribute, name, True)
        for name in ("chmod", "chown", "chflags"):
            functions["f" + name] = partial(self._set_attribute, name, True)
            functions["l" + name] = partial(self._set_attribute, name, False)
        return functions

    def _find(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Entry:
        if not isinstance(path, int):
            return self._layers.find(os.fsdecode(path), dir_fd, follow=follow)
        source = self._disk.path_of(path)
        if source is None:
            raise failure(errno.ENOTDIR)
        return self._layers.find(self._layers.shown_path(source))

    def _open_file(self, original: Function, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Open through `os.open`, which leaves the file object with the caller's path as its name."""
        if len(args) > _OPENER_POSITION:
            kwargs["opener"] = args[_OPENER_POSITION]
        if kwargs.get("opener") is None:
            kwargs["opener"] = self._opener
        return original(file, mode, *args[:_OPENER_POSITION], **kwargs)

    def _open_raw_file(
        self, original: Function, /, file: Any, mode: str = "r", closefd: bool = True, opener: Function | None = None
    ) -> Any:
        return original(file, mode, closefd, opener or self._opener)

    def _opener(self, path: Any, flags: int) -> int:
        return self._open_descriptor(self._disk.open_to_read, path, flags, 0o666)

    def _open_descriptor(
        self, original: Function, /, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        if not flags & WRITE_FLAGS and not self._layers.is_written():
            return original(path, flags, mode, dir_fd=dir_fd)
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        find = self._layers.find if flags & WRITE_FLAGS else self._layers.find_to_read
        with errors_naming(path):
            entry = find(os.fsdecode(path), dir_fd, follow=not (is_exclusive or flags & _NO_FOLLOW))
            if flags & os.O_CREAT and os.fsdecode(path).endswith(os.sep):
                raise failure(errno.EISDIR)
            return self._overlay.open(entry, flags, mode)

    def _look(self, follow: bool, original: Function, /, path: Any = os.curdir, *args: Any, **kwargs: Any) -> Any:
        """Call a function that only reads, at the place on disk that the path leads to."""
        if isinstance(path, int) or not self._layers.is_written():
            return original(path, *args, **kwargs)
        with errors_naming(path):
            follow = kwargs.get("follow_symlinks", follow)
            entry = self._layers.find_to_read(os.fsdecode(path), kwargs.pop("dir_fd", None), follow=follow)
            source = self._layers.source(entry)
            return original(os.fsencode(source) if isinstance(os.fspath(path), bytes) else source, *args, **kwargs)

    def _access(self, original: Function, /, *args: Any, **kwargs: Any) -> bool:
        try:
            return self._look(True, original, *args, **kwargs)
        except OSError:
            return False

    def _listdir(self, original: Function, /, path: Any = None) -> list[Any]:
        if not self._layers.is_written():
            return original(path)
        return [entry.name for entry in self._scandir(original, path)]

    def _scandir(self, original: Function, /, path: Any = None) -> Any:
        if not self._layers.is_written():
            return original(path)
        if path is None:
            path = os.curdir
        with errors_naming(path):
            folder = self._find(path)
            listing = self._layers.listing(folder)
        prefix = "" if isinstance(path, int) else os.path.join(os.fsdecode(path), "")
        absolute_prefix = os.path.join(folder.path, "")
        is_bytes = not isinstance(path, int) and isinstance(os.fspath(path), bytes)
        spell: Function = os.fsencode if is_bytes else str
        return Scan(
            ScannedEntry(spell(name), spell(prefix + name), absolute_prefix + name, kind)
            for name, kind in listing.items()
        )

    def _chdir(self, original: Function, /, path: Any) -> None:
        """Enter the lowest of a folder's sources, so that C code finds the real files by their relative paths."""
        if isinstance(path, int) or not self._layers.is_written():
            original(path)
            return
        with errors_naming(path):
            folder = self._find(path)
            if folder.kind == "missing":
                raise failure(errno.ENOENT)
            original(folder.sources[-1])
            self._layers.note_opened(folder, folder.sources[-1])

    def _create(
        self, name: str, original: Function, /, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any
    ) -> None:
        with errors_naming(path):
            entry = self._find(path, dir_fd, follow=False)
            self._disk.call(name, self._overlay.place_to_create(entry), *args, **kwargs)

    def _symlink(
        self, original: Function, /, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        with errors_naming(src, dst):
            entry = self._find(dst, dir_fd, follow=False)
            self._disk.call("symlink", src, self._overlay.place_to_create(entry), target_is_directory)

    def _link(
        self,
        original: Function,
        /,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        with errors_naming(src, dst):
            old = self._find(src, src_dir_fd, follow=follow_symlinks)
            self._overlay.link(old, self._find(dst, dst_dir_fd, follow=False))

    def _remove(self, remove: Function, original: Function, /, path: Any, *, dir_fd: int | None = None) -> None:
        with errors_naming(path):
            remove(self._find(path, dir_fd, follow=False))

    def _rename(
        self,
        overwrites: bool,
        original: Function,
        /,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
    ) -> None:
        with errors_naming(src, dst):
            old = self._find(src, src_dir_fd, follow=False)
            new = self._find(dst, dst_dir_fd, follow=False)
            if not overwrites and new.kind != "missing" and new.path != old.path:
                raise failure(errno.EEXIST)
            self._overlay.rename(old, new)

    def _truncate(self, original: Function, /, path: Any, length: int) -> None:
        if isinstance(path, int):
            original(path, length)
            return
        descriptor = self._opener(path, os.O_WRONLY | os.O_TRUNC if length == 0 else os.O_WRONLY)
        try:
            original(descriptor, length)
        finally:
            os.close(descriptor)

    def _set_attribute(
        self, name: str, follow: bool, original: Function, /, path: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Change a mode, an owner or a time. A descriptor may be that of a real file, so its path is used instead."""
        if isinstance(path, int) and self._disk.path_of(path) is None:
            original(path, *args, **kwargs)
            return
        with errors_naming(path):
            entry = self._find(path, kwargs.pop("dir_fd", None), follow=kwargs.pop("follow_symlinks", follow))
            self._overlay.set_attribute(name, entry, *args, **kwargs)
