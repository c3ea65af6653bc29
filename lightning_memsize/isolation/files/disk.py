"""The file system as it really is, for code that runs behind patched functions of `os`."""

import errno
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from lightning_memsize.units import MIB

_VERSION_BYTES = 8
_BINARY = getattr(os, "O_BINARY", 0)
_CHANGES = ("open", "mkdir", "unlink", "rmdir", "symlink", "chmod", "chown", "utime", "mkfifo", "mknod")
_CHANGES_WITHOUT_DIR_FD = ("setxattr", "removexattr", "chflags")


def failure(code: int) -> OSError:
    """Return the exception that a system call raises for this error number."""
    return OSError(code, os.strerror(code))


@contextmanager
def errors_naming(*paths: Any) -> Iterator[None]:
    """Have an error name the paths that the caller gave, and not places in a layer."""
    try:
        yield
    except OSError as error:
        for field, path in zip(("filename", "filename2"), paths, strict=False):
            setattr(error, field, os.fspath(path) if isinstance(path, os.PathLike) else path)
        raise


def _unsupported(*args: Any, **kwargs: Any) -> None:
    raise failure(errno.ENOTSUP)


class Disk:
    """Keeps the functions of `os` from before any patch. Every path that it is given must be absolute.

    With a `dir_fd`, each call that changes something carries that number. The kernel ignores it beside an absolute
    path, and a seccomp filter tells by it that the call comes from here.
    """

    def __init__(self, dir_fd: int | None) -> None:
        self.open_to_read = os.open
        self.lstat = os.lstat
        self.access = os.access
        self.readlink = os.readlink
        self.scandir = os.scandir
        self.getcwd = os.getcwd
        self._version = mmap.mmap(-1, _VERSION_BYTES)  # Forks share this memory.
        self._changes: dict[str, Callable[..., Any]] = {}
        for name in ("replace", "link"):
            self._changes[name] = partial(getattr(os, name), src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
        for name in _CHANGES:
            if hasattr(os, name):
                self._changes[name] = partial(getattr(os, name), dir_fd=dir_fd)
        for name in _CHANGES_WITHOUT_DIR_FD:
            if hasattr(os, name):
                self._changes[name] = getattr(os, name) if dir_fd is None else _unsupported

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function of `os` with this name, which is one that can change a file."""
        try:
            return self._changes[name](*args, **kwargs)
        finally:
            self._version[:] = os.urandom(_VERSION_BYTES)

    def version(self) -> bytes:
        """Return a value that differs after each change by this process or by one of its forks."""
        return self._version[:]

    def share_version(self) -> None:
        """Start a new version, which only later forks share."""
        self._version = mmap.mmap(-1, _VERSION_BYTES)
        self._version[:] = os.urandom(_VERSION_BYTES)

    @contextmanager
    def own_version(self) -> Iterator[None]:
        """Share the version only with later forks, for a while. Sealing a fork makes its older mappings private."""
        earlier = self._version
        self.share_version()
        try:
            yield
        finally:
            self._version = earlier
            self._version[:] = os.urandom(_VERSION_BYTES)

    def status(self, path: str) -> os.stat_result | None:
        """Return what `lstat` says, or None if nothing is there."""
        try:
            return self.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def exists(self, path: str) -> bool:
        return self.access(path, os.F_OK)

    def path_of(self, descriptor: int) -> str | None:
        """Return where an open file is, or None if it has no name or the system does not tell."""
        status = os.fstat(descriptor)
        if sys.platform == "win32" or status.st_nlink == 0:
            return None
        if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
            return None
        if sys.platform == "darwin":
            import fcntl

            return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return self.readlink(f"/proc/self/fd/{descriptor}")

    def read(self, path: str) -> bytes:
        with open(self.open_to_read(path, os.O_RDONLY | _BINARY), "rb") as file:
            return file.read()

    def write(self, path: str, data: bytes = b"") -> None:
        with open(self.call("open", path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | _BINARY, 0o600), "wb") as file:
            file.write(data)

    def copy_contents(self, source: str, target: str) -> None:
        with (
            open(self.open_to_read(source, os.O_RDONLY | _BINARY), "rb") as reader,
            open(self.call("open", target, os.O_WRONLY | _BINARY), "wb") as writer,
        ):
            while chunk := reader.read(MIB):
                writer.write(chunk)

    def copy_attributes(self, status: os.stat_result, target: str) -> None:
        self.call("utime", target, ns=(status.st_atime_ns, status.st_mtime_ns))
        self.call("chmod", target, stat.S_IMODE(status.st_mode))

    def make_folders(self, path: str) -> None:
        if self.exists(path):
            return
        parent = os.path.dirname(path)
        if parent != path:
            self.make_folders(parent)
        with suppress(FileExistsError):
            self.call("mkdir", path)

    def remove_tree(self, path: str) -> None:
        """Remove a file, a link, or a folder with all that is in it. A missing path is no error."""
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
