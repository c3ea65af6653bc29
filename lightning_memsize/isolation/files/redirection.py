"""This module sends Python's file operations through a copy-on-write overlay, for the rest of a process's life."""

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
from lightning_memsize.isolation.files.disk import WRITE_FLAGS, errors_naming, os_error
from lightning_memsize.isolation.files.lookup import ResolvedPath
from lightning_memsize.isolation.files.native_calls import NativeFiles
from lightning_memsize.isolation.files.native_libraries import NativeLibraries
from lightning_memsize.isolation.files.overlay import Overlay
from lightning_memsize.isolation.files.replacements import Replacements
from lightning_memsize.isolation.files.scandir import OverlayDirEntry, ScandirIterator

Function = Callable[..., Any]

_O_NOFOLLOW = getattr(os, "O_NOFOLLOW", 0)  # Windows has no such flag.
_OPENER_POSITION = 5  # Among the arguments of `open` that follow the mode.
_DEFAULT_FILE_MODE = 0o666  # This is the mode that `open` gives a new file.


class Redirection:
    """The patches that let code save files and read them back, while the real files stay as they are.

        redirection = Redirection(scratch, direct_folders=[download_cache])
        redirection.install()
        shutil.rmtree("old_run")  # The folder now seems gone, to this process and its forks.

    The patches replace `open` and the file functions of `os`, on which pathlib, shutil, tempfile and glob are built,
    and the functions of known libraries that open files from C. Each replacement resolves the caller's path in the
    overlay's layers, which are in `scratch/layers`, and then reads there or has the `Overlay` make the change. Until
    the first write to a layer, reads go straight to the original functions.

    This is a convenience and no protection: other C code and other programs see and reach the real files.

    Args:
        scratch: A folder that is written as usual, as devices are.
        direct_folders: More folders that are written as usual, until `end_direct_writes`.
        dir_fd: If given, every call that changes a file has an absolute path and this number as its directory
            descriptor, for a seccomp filter to recognise.
        c_can_write: Whether the system lets C code write in `scratch`, although it passes no `dir_fd`. Without a
            `dir_fd`, that is taken for granted.
        searches_all_modules: Whether every imported module is searched for its own names for the replaced functions.
            See `Replacements`.
    """

    def __init__(
        self,
        scratch: str,
        *,
        direct_folders: Sequence[str] = (),
        dir_fd: int | None = None,
        c_can_write: bool = False,
        searches_all_modules: bool = True,
    ) -> None:
        self._overlay = Overlay(scratch, direct_folders, dir_fd)
        self._stack = self._overlay.stack
        self._disk = self._overlay.disk
        self._replacements = Replacements(searches_all_modules=searches_all_modules)
        native_files = NativeFiles(self._overlay, c_can_write=c_can_write or dir_fd is None)
        self._native_libraries = NativeLibraries(native_files, self._replacements)

    def install(self) -> None:
        """Redirect the file operations of all threads of this process, and of its later forks, for good."""
        self._overlay.share_state_with_later_forks()
        self._replace_python_functions()
        self._update_kept_references()
        # Bytecode in a layer would be thrown away, and would end the fast path for reads with the first import.
        Patch(Effect.THROWAWAY_FILES, sys, "dont_write_bytecode", True)
        self._native_libraries.install()
        self._replacements.patch_aliases()

    def temporary_layer(self) -> AbstractContextManager[None]:
        """Return a context in which writes go to a new layer over the earlier ones. The layer is dropped at its end."""
        self._overlay.share_state_with_later_forks()
        return self._stack.temporary_layer()

    def end_direct_writes(self) -> None:
        """Redirect writes to the `direct_folders` like any others from now on."""
        self._overlay.end_direct_writes()

    def path_to_write(self, path: str) -> str:
        """Return where a write to this path goes now, with the file's present contents copied there."""
        with errors_naming(path):
            return self._overlay.path_to_write(self._find(path))

    def _replace_python_functions(self) -> None:
        replace = self._replacements.replace
        for name, replacement in self._os_replacements().items():
            replace(os, name, replacement)
        replace(builtins, "open", self._open_file)
        replace(io, "FileIO", self._open_raw_file)
        # On Windows, the tests of `os.path` and the copy of `shutil.copy2` may be C functions that bypass `os`.
        for name, replacement in _PATH_TEST_REPLACEMENTS.items():
            if inspect.isbuiltin(getattr(os.path, name)):
                replace(os.path, name, replacement)
        copy_owner, copy_name = windows_copy()
        replace(copy_owner, copy_name, _copy_in_python)

    def _update_kept_references(self) -> None:
        """Put the replacements where the standard library keeps file functions other than in a module's globals."""
        current = self._replacements.current
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            functions.update([current(function) for function in functions])
        for owner, name, value in kept_file_functions(current):
            Patch(Effect.THROWAWAY_FILES, owner, name, value)

    def _os_replacements(self) -> dict[str, Function]:
        """Return the replacement for each file function of `os`, by name. Not every system has all of them."""
        read_following_links = partial(self._read_metadata, True)
        read_link_itself = partial(self._read_metadata, False)
        rename_overwrites = sys.platform != "win32"
        functions: dict[str, Function] = {
            "open": self._open_descriptor,
            "lstat": read_link_itself,
            "readlink": read_link_itself,
            "access": self._access,
            "listdir": self._listdir,
            "scandir": self._scandir,
            "chdir": self._chdir,
            "getcwd": self._getcwd,
            "getcwdb": self._getcwdb,
            "symlink": self._symlink,
            "link": self._link,
            "unlink": self._unlink,
            "remove": self._unlink,
            "rmdir": self._rmdir,
            "rename": partial(self._rename, rename_overwrites),
            "replace": partial(self._rename, True),
            "truncate": self._truncate,
        }
        for name in ("stat", "statvfs", "pathconf", "getxattr", "listxattr"):
            functions[name] = read_following_links
        for name in ("mkdir", "mkfifo", "mknod"):
            functions[name] = partial(self._create, name)
        for name in ("chmod", "chown", "chflags", "utime", "setxattr", "removexattr"):
            functions[name] = partial(self._set_attribute, name, True)
        # These three also have a form with "f" for a descriptor, and one with "l" that does not follow a link.
        for name in ("chmod", "chown", "chflags"):
            functions["f" + name] = partial(self._set_attribute, name, True)
            functions["l" + name] = partial(self._set_attribute, name, False)
        return functions

    def _find(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> ResolvedPath:
        """Resolve whatever the functions of `os` take for a path: str, bytes, a path object or a descriptor."""
        if not isinstance(path, int):
            return self._stack.find(os.fsdecode(path), dir_fd, follow=follow)
        disk_path = self._disk.path_of(path)
        if disk_path is None:
            raise os_error(errno.ENOTDIR)
        return self._stack.find(self._stack.visible_path(disk_path))

    def _opener(self, path: Any, flags: int) -> int:
        """Open a descriptor through the overlay. This is an `opener`, as `open` takes one."""
        return self._open_descriptor(self._disk.open_to_read, path, flags, _DEFAULT_FILE_MODE)

    # The methods from here on are the replacements. Each gets the `original` function, and after it the caller's
    # arguments, under the names that the original has for them. Parameters before `original` are bound by `partial`.

    def _open_file(self, original: Function, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Replace `open`. Giving it an opener, and not another path, leaves the caller's path as the file's name."""
        if len(args) > _OPENER_POSITION:
            kwargs["opener"] = args[_OPENER_POSITION]
        if kwargs.get("opener") is None:
            kwargs["opener"] = self._opener
        return original(file, mode, *args[:_OPENER_POSITION], **kwargs)

    def _open_raw_file(
        self, original: Function, /, file: Any, mode: str = "r", closefd: bool = True, opener: Function | None = None
    ) -> Any:
        """Replace `io.FileIO`."""
        return original(file, mode, closefd, opener or self._opener)

    def _open_descriptor(
        self, original: Function, /, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        """Replace `os.open`."""
        is_read_only = not flags & WRITE_FLAGS
        if is_read_only and not self._stack.has_changes():
            return original(path, flags, mode, dir_fd=dir_fd)
        may_create = bool(flags & os.O_CREAT)
        must_create = may_create and bool(flags & os.O_EXCL)
        follow = not must_create and not flags & _O_NOFOLLOW
        find = self._stack.find_to_read if is_read_only else self._stack.find
        with errors_naming(path):
            path_text = os.fsdecode(path)
            resolved = find(path_text, dir_fd, follow=follow)
            if may_create and path_text.endswith(os.sep):
                raise os_error(errno.EISDIR)
            return self._overlay.open(resolved, flags, mode)

    def _read_metadata(
        self, follows_by_default: bool, original: Function, /, path: Any = os.curdir, *args: Any, **kwargs: Any
    ) -> Any:
        """Replace a function such as `os.stat` that only reads: call it with the disk path that `path` leads to."""
        if isinstance(path, int) or not self._stack.has_changes():
            return original(path, *args, **kwargs)
        with errors_naming(path):
            follow = kwargs.get("follow_symlinks", follows_by_default)
            dir_fd = kwargs.pop("dir_fd", None)
            resolved = self._stack.find_to_read(os.fsdecode(path), dir_fd, follow=follow)
            disk_path = self._stack.disk_path_of(resolved)
            if isinstance(os.fspath(path), bytes):  # `os.readlink` then returns bytes too.
                return original(os.fsencode(disk_path), *args, **kwargs)
            return original(disk_path, *args, **kwargs)

    def _access(self, original: Function, /, *args: Any, **kwargs: Any) -> bool:
        try:
            return self._read_metadata(True, original, *args, **kwargs)
        except OSError:
            return False

    def _listdir(self, original: Function, /, path: Any = None) -> list[Any]:
        if not self._stack.has_changes():
            return original(path)
        return [dir_entry.name for dir_entry in self._scan_layers(path)]

    def _scandir(self, original: Function, /, path: Any = None) -> Any:
        if not self._stack.has_changes():
            return original(path)
        return self._scan_layers(path)

    def _scan_layers(self, path: Any) -> ScandirIterator:
        """Return the entries that the layers show in a folder, in the form that `os.scandir` gives for this `path`."""
        if path is None:
            path = os.curdir
        with errors_naming(path):
            folder = self._find(path)
            kinds_by_name = self._stack.list_folder(folder)
        path_prefix = ""  # The entries of a descriptor have their names for paths.
        to_callers_type: Function = str
        if not isinstance(path, int):
            path_prefix = os.path.join(os.fsdecode(path), "")
            if isinstance(os.fspath(path), bytes):
                to_callers_type = os.fsencode
        absolute_prefix = os.path.join(folder.path, "")
        return ScandirIterator(
            OverlayDirEntry(to_callers_type(name), to_callers_type(path_prefix + name), absolute_prefix + name, kind)
            for name, kind in kinds_by_name.items()
        )

    def _chdir(self, original: Function, /, path: Any) -> None:
        """Enter the lowest of a folder's disk paths, so that C code finds the real files by their relative paths."""
        if isinstance(path, int) or not self._stack.has_changes():
            original(path)
            return
        with errors_naming(path):
            folder = self._find(path)
            if folder.kind == "missing":
                raise os_error(errno.ENOENT)
            lowest_disk_path = folder.disk_paths[-1]
            original(lowest_disk_path)
            self._stack.note_opened(folder, lowest_disk_path)

    def _getcwd(self, original: Function, /) -> str:
        return self._stack.visible_path(original())

    def _getcwdb(self, original: Function, /) -> bytes:
        return os.fsencode(os.getcwd())

    def _create(
        self, function_name: str, original: Function, /, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any
    ) -> None:
        """Replace `os.mkdir`, `os.mkfifo` or `os.mknod`."""
        with errors_naming(path):
            resolved = self._find(path, dir_fd, follow=False)
            self._disk.call(function_name, self._overlay.path_to_create(resolved), *args, **kwargs)

    def _symlink(
        self, original: Function, /, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        with errors_naming(src, dst):
            link = self._find(dst, dir_fd, follow=False)
            self._disk.call("symlink", src, self._overlay.path_to_create(link), target_is_directory)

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
            new = self._find(dst, dst_dir_fd, follow=False)
            self._overlay.link(old, new)

    def _unlink(self, original: Function, /, path: Any, *, dir_fd: int | None = None) -> None:
        with errors_naming(path):
            self._overlay.unlink(self._find(path, dir_fd, follow=False))

    def _rmdir(self, original: Function, /, path: Any, *, dir_fd: int | None = None) -> None:
        with errors_naming(path):
            self._overlay.rmdir(self._find(path, dir_fd, follow=False))

    def _rename(
        self,
        may_overwrite: bool,
        original: Function,
        /,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
    ) -> None:
        """Replace `os.rename` or `os.replace`. The two differ only on Windows, where the first overwrites nothing."""
        with errors_naming(src, dst):
            old = self._find(src, src_dir_fd, follow=False)
            new = self._find(dst, dst_dir_fd, follow=False)
            would_overwrite = new.kind != "missing" and new.path != old.path
            if would_overwrite and not may_overwrite:
                raise os_error(errno.EEXIST)
            self._overlay.rename(old, new)

    def _truncate(self, original: Function, /, path: Any, length: int) -> None:
        """Replace `os.truncate`. A path is opened first, since the seccomp filter refuses truncating by path."""
        if isinstance(path, int):
            original(path, length)
            return
        flags = os.O_WRONLY
        if length == 0:
            flags |= os.O_TRUNC  # The contents then need not be copied.
        descriptor = self._opener(path, flags)
        try:
            original(descriptor, length)
        finally:
            os.close(descriptor)

    def _set_attribute(
        self, function_name: str, follows_by_default: bool, original: Function, /, path: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Replace a function that changes a mode, an owner, a time or the like.

        A descriptor may be that of a real file, so the change is made through its path if it has one.
        """
        if isinstance(path, int) and self._disk.path_of(path) is None:
            original(path, *args, **kwargs)
            return
        with errors_naming(path):
            dir_fd = kwargs.pop("dir_fd", None)
            follow = kwargs.pop("follow_symlinks", follows_by_default)
            resolved = self._find(path, dir_fd, follow=follow)
            self._overlay.set_attribute(function_name, resolved, *args, **kwargs)


def _path_test(test_mode: Callable[[int], bool], *, follow: bool) -> Function:
    """Return a replacement for a function such as `os.path.isdir`, which asks the redirected `os.stat`."""

    def test_path(original: Function, path: Any) -> bool:
        try:
            return test_mode(os.stat(path, follow_symlinks=follow).st_mode)
        except (OSError, ValueError):
            return False

    return test_path


_PATH_TEST_REPLACEMENTS = {
    "exists": _path_test(lambda mode: True, follow=True),
    "lexists": _path_test(lambda mode: True, follow=False),
    "isdir": _path_test(stat.S_ISDIR, follow=True),
    "isfile": _path_test(stat.S_ISREG, follow=True),
    "islink": _path_test(stat.S_ISLNK, follow=False),
}


def _copy_in_python(original: Function, source: str, target: str, *args: Any) -> None:
    """Replace the system call by which `shutil.copy2` copies on Windows, with functions that are redirected."""
    shutil.copyfile(source, target)
    shutil.copystat(source, target)
