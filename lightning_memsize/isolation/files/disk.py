"""This module reaches the file system as it really is, for code that runs behind the patched functions of `os`."""

import errno
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from lightning_memsize.isolation import macos
from lightning_memsize.units import MIB

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
"""The flags with any of which `os.open` can change a file."""

_VERSION_BYTES = 8
_O_BINARY = getattr(os, "O_BINARY", 0)  # Only Windows has this flag.
# The functions of `os` that can change a file, by the directory descriptors that they take.
_CHANGES_WITH_TWO_DIR_FDS = ("replace", "link")
_CHANGES_WITH_DIR_FD = ("open", "mkdir", "unlink", "rmdir", "symlink", "chmod", "chown", "utime", "mkfifo", "mknod")
_CHANGES_WITHOUT_DIR_FD = ("setxattr", "removexattr", "chflags")


def os_error(code: int) -> OSError:
    """Return the exception that a system call raises for this error number."""
    return OSError(code, os.strerror(code))


@contextmanager
def errors_naming(*paths: Any) -> Iterator[None]:
    """Have an OSError from the block name the one or two paths that the caller gave, and not paths in a layer."""
    try:
        yield
    except OSError as error:
        for field, path in zip(("filename", "filename2"), paths, strict=False):
            filename = os.fspath(path) if isinstance(path, os.PathLike) else path
            setattr(error, field, filename)
        raise


def _raise_unsupported(*args: Any, **kwargs: Any) -> None:
    raise os_error(errno.ENOTSUP)


class Disk:
    """The file functions of `os` as they were when this object was made, which must be before they are patched.

    Every path that a method is given must be absolute. Every change goes through `call`, which does two more things:

    - With a `dir_fd`, it passes that number as the directory descriptor. The kernel ignores the descriptor beside an
      absolute path, and a seccomp filter tells by it that the call comes from here. A function that takes no such
      descriptor is then unsupported.
    - It renews the *version*, a random value in memory that forks share. A cached lookup is valid for one version.
    """

    def __init__(self, dir_fd: int | None) -> None:
        self.open_to_read = os.open
        self.lstat = os.lstat
        self.access = os.access
        self.readlink = os.readlink
        self.scandir = os.scandir
        self.getcwd = os.getcwd
        self._version = mmap.mmap(-1, _VERSION_BYTES)
        self._changing_functions = _changing_functions(dir_fd)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function of `os` with this name, which is one that can change a file."""
        try:
            return self._changing_functions[name](*args, **kwargs)
        finally:
            self._renew_version()

    def version(self) -> bytes:
        """Return a value that differs after each change by this process or by one of its forks."""
        return self._version[:]

    def _renew_version(self) -> None:
        self._version[:] = os.urandom(_VERSION_BYTES)

    def share_version_with_later_forks(self) -> None:
        """Move the version to new shared memory. Sealing a fork has made the memory from before that private."""
        self._version = mmap.mmap(-1, _VERSION_BYTES)
        self._renew_version()

    @contextmanager
    def separate_version(self) -> Iterator[None]:
        """Share the version only with the forks that are made inside a `with` block, until that block ends."""
        outer_version = self._version
        self.share_version_with_later_forks()
        try:
            yield
        finally:
            self._version = outer_version
            self._renew_version()

    def status(self, path: str) -> os.stat_result | None:
        """Return what `lstat` says, or None if nothing is there."""
        try:
            return self.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def exists(self, path: str) -> bool:
        """Tell whether a path leads to anything. Unlike `status`, this follows a link."""
        return self.access(path, os.F_OK)

    def path_of(self, descriptor: int) -> str | None:
        """Return where an open file or folder is, or None if it is neither, has no name or the system does not tell."""
        status = os.fstat(descriptor)
        if sys.platform == "win32" or status.st_nlink == 0:
            return None
        if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
            return None
        if sys.platform == "darwin":
            return macos.path_of(descriptor)
        return self.readlink(f"/proc/self/fd/{descriptor}")

    def read(self, path: str) -> bytes:
        """Return the contents of a file."""
        descriptor = self.open_to_read(path, os.O_RDONLY | _O_BINARY)
        with open(descriptor, "rb") as file:
            return file.read()

    def write(self, path: str, data: bytes = b"") -> None:
        """Make a file with these contents, or overwrite one."""
        descriptor = self.call("open", path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | _O_BINARY, 0o600)
        with open(descriptor, "wb") as file:
            file.write(data)

    def copy_contents(self, source: str, target: str) -> None:
        """Copy the contents of a file into an empty one that exists."""
        with (
            open(self.open_to_read(source, os.O_RDONLY | _O_BINARY), "rb") as reader,
            open(self.call("open", target, os.O_WRONLY | _O_BINARY), "wb") as writer,
        ):
            while chunk := reader.read(MIB):
                writer.write(chunk)

    def copy_attributes(self, status: os.stat_result, target: str) -> None:
        """Give a file or folder the times and the mode in `status`."""
        self.call("utime", target, ns=(status.st_atime_ns, status.st_mtime_ns))
        self.call("chmod", target, stat.S_IMODE(status.st_mode))

    def make_folders(self, path: str) -> None:
        """Make a folder and those that lead to it, as far as they are missing."""
        if self.exists(path):
            return
        parent = os.path.dirname(path)
        if parent != path:
            self.make_folders(parent)
        with suppress(FileExistsError):
            self.call("mkdir", path)

    def remove_tree(self, path: str) -> None:
        """Remove a file, a link, or a folder with all that is in it, even if read-only. A missing path is no error."""
        status = self.status(path)
        if status is None:
            return
        if not stat.S_ISDIR(status.st_mode):
            self.call("unlink", path)
            return
        self.call("chmod", path, stat.S_IRWXU)
        for child in list(self.scandir(path)):
            self.remove_tree(child.path)
        self.call("rmdir", path)


def _changing_functions(dir_fd: int | None) -> dict[str, Callable[..., Any]]:
    """Return this system's functions of `os` that can change a file, by name, each bound to `dir_fd`."""
    functions: dict[str, Callable[..., Any]] = {}
    for name in _CHANGES_WITH_TWO_DIR_FDS:
        functions[name] = partial(getattr(os, name), src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    for name in _CHANGES_WITH_DIR_FD:
        if hasattr(os, name):
            functions[name] = partial(getattr(os, name), dir_fd=dir_fd)
    for name in _CHANGES_WITHOUT_DIR_FD:
        if hasattr(os, name):
            functions[name] = getattr(os, name) if dir_fd is None else _raise_unsupported
    return functions
