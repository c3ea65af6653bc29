"""This module changes files by copy-on-write, so that the changes show in the layers and the real files stay."""

import errno
import mmap
import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning_memsize.isolation.files.disk import WRITE_FLAGS, Disk, os_error
from lightning_memsize.isolation.files.lookup import ATTRIBUTES_MARKER, OverlayStack, ResolvedPath
from lightning_memsize.units import MIB

LARGEST_COPY_BYTES = 256 * MIB
"""The size of the largest file that is copied so that it can be changed."""

_O_TMPFILE = getattr(os, "O_TMPFILE", None)  # Only Linux has this flag, which opens a new file without a name.
# The flags with which opening can change a file that exists.
_MODIFYING_FLAGS = WRITE_FLAGS & ~os.O_CREAT
# The error that each system gives for `unlink` of a folder, and for opening one to write.
_UNLINK_FOLDER_ERRNO = {"linux": errno.EISDIR, "win32": errno.EACCES}.get(sys.platform, errno.EPERM)
_WRITE_FOLDER_ERRNO = errno.EACCES if sys.platform == "win32" else errno.EISDIR


class TooLargeToCopyError(PermissionError):
    """A change needs a private copy of a file, and the file is too large for that."""


class Overlay:
    """The system calls that change files, for paths that `stack.find` has resolved. `lookup.py` explains the layers.

        overlay.unlink(overlay.stack.find("results.csv", follow=False))

    Each visible path has one *writable path*, which is the only disk path at which it may be changed:

    - A *direct* path is its own writable path, so its changes are real. Those are the paths in the scratch folder, in
      this process's folder in /proc and, until `end_direct_writes`, in the `direct_folders`.
    - Any other has its writable path in the top layer, to which a file is copied before its first change.

    The kernel sees only the writable path, so the checks that it would have made on the real one are made here, and
    raise the same errors.
    """

    def __init__(self, scratch: str, direct_folders: Sequence[str], dir_fd: int | None) -> None:
        self._scratch = os.path.realpath(scratch)
        self._direct_folders = [os.path.realpath(folder) for folder in direct_folders]
        self._direct_writes_ended = mmap.mmap(-1, 1)
        """A flag of one byte, in memory that forks share."""
        self.disk = Disk(dir_fd)
        self.stack = OverlayStack(os.path.join(self._scratch, "layers"), self.disk)

    def share_state_with_later_forks(self) -> None:
        """Move the state that forks share to new shared memory. Sealing a fork has made the old memory private."""
        have_ended = self._direct_writes_ended[0]
        self._direct_writes_ended = mmap.mmap(-1, 1)
        self._direct_writes_ended[0] = have_ended
        self.disk.share_version_with_later_forks()

    def end_direct_writes(self) -> None:
        """Treat the `direct_folders` like any other from now on.

        This holds for a script and for all its loader workers, since any of them may be sent a made-up value.
        """
        self._direct_writes_ended[0] = 1

    # Finding where a path may be changed.

    def _is_direct(self, resolved: ResolvedPath) -> bool:
        if resolved.is_overridden:
            return False
        folders = [self._scratch, f"/proc/{os.getpid()}"]
        if not self._direct_writes_ended[0]:
            folders += self._direct_folders
        return any(_is_inside(resolved.path, folder) for folder in folders)

    def _prepare_writable_path(self, resolved: ResolvedPath) -> str:
        """Return the writable path, and make the folders that lead there."""
        writable_path = resolved.path
        if not self._is_direct(resolved):
            writable_path = self.stack.path_in_top_layer(resolved.path)
        self.disk.make_folders(os.path.dirname(writable_path))
        return writable_path

    def _check_permission(self, resolved: ResolvedPath | None) -> None:
        """Raise OSError unless the user may write to a file or folder. None is the parent that a root lacks."""
        if resolved is None:
            raise os_error(errno.EBUSY)
        if not self.disk.access(self.stack.disk_path_of(resolved), os.W_OK):
            raise os_error(errno.EACCES)

    def path_to_create(self, resolved: ResolvedPath) -> str:
        """Return the disk path at which a new file, folder or link can be made."""
        if resolved.kind != "missing":
            raise os_error(errno.EEXIST)
        self._check_permission(resolved.parent)
        return self._prepare_writable_path(resolved)

    def path_to_write(self, resolved: ResolvedPath, *, keep_contents: bool = True) -> str:
        """Return the disk path at which a file can be opened for writing, after copying the file there if it exists.

        A caller that is about to truncate the file passes `keep_contents=False`, and so needs only an empty copy.
        """
        if resolved.kind == "missing":
            return self.path_to_create(resolved)
        if resolved.kind == "device":
            return resolved.disk_paths[0]
        if resolved.kind == "folder":
            raise os_error(_WRITE_FOLDER_ERRNO)
        if resolved.kind == "link":  # The caller has asked not to follow it.
            raise os_error(errno.ELOOP)
        self._check_permission(resolved)
        return self._copy_up(resolved, keep_contents=keep_contents)

    # Copying.

    def _copy_up(self, resolved: ResolvedPath, *, keep_contents: bool = True) -> str:
        """Return the writable path of what exists, after copying it there. A folder is copied without its files."""
        disk_path = self.stack.disk_path_of(resolved)
        writable_path = self._prepare_writable_path(resolved)
        if disk_path == writable_path:
            return writable_path
        if resolved.kind == "folder":
            self.disk.make_folders(writable_path)
            self.disk.write(os.path.join(writable_path, ATTRIBUTES_MARKER))
            self.disk.copy_attributes(self.disk.lstat(disk_path), writable_path)
            return writable_path
        staged = self.stack.staging_path()
        self._copy(resolved, staged, keep_contents=keep_contents)
        self._install_unless_present(resolved, staged, writable_path)
        self.disk.remove_tree(staged)
        return writable_path

    def _install_unless_present(self, resolved: ResolvedPath, staged: str, writable_path: str) -> None:
        """Put a finished copy at the writable path, unless another thread has one there that it may be writing to."""
        if self.disk.status(writable_path) is not None:
            return
        if resolved.kind == "file" and sys.platform != "win32":
            # Unlike a rename, a hard link never replaces a file. But not every file system has hard links.
            with suppress(OSError):
                self.disk.call("link", staged, writable_path)
        if self.disk.status(writable_path) is None:
            self.disk.call("replace", staged, writable_path)

    def _copy(self, resolved: ResolvedPath, target: str, *, keep_contents: bool = True) -> None:
        """Copy what the layers show at a path to a new disk path. A folder is copied with all that is in it."""
        disk_path = self.stack.disk_path_of(resolved)
        status = self.disk.lstat(disk_path)
        if resolved.kind == "link":
            self.disk.call("symlink", self.disk.readlink(disk_path), target)
            return
        if resolved.kind == "device":
            raise os_error(errno.EPERM)
        if resolved.kind == "folder":
            self.disk.call("mkdir", target)
            for name in self.stack.list_folder(resolved):
                self._copy(self.stack.child(resolved, name), os.path.join(target, name))
        elif not keep_contents:
            self.disk.write(target)
        elif status.st_size > LARGEST_COPY_BYTES:
            reason = f"A file of over {LARGEST_COPY_BYTES // MIB} MiB cannot be changed while memory is estimated"
            raise TooLargeToCopyError(errno.EACCES, reason, resolved.path)
        else:
            self.disk.write(target)
            self.disk.copy_contents(disk_path, target)
        self.disk.copy_attributes(status, target)

    # The system calls.

    def open(self, resolved: ResolvedPath, flags: int, mode: int) -> int:
        """Do what `os.open` does, and return the descriptor."""
        is_missing = resolved.kind == "missing"
        makes_nameless_file = _O_TMPFILE is not None and (flags & _O_TMPFILE) == _O_TMPFILE
        must_be_new = is_missing or bool(flags & os.O_EXCL)
        if makes_nameless_file:
            self._check_permission(resolved)
            # The path names the folder for the new file. If it is no folder, the kernel raises the right error.
            disk_path = self._scratch if resolved.kind == "folder" else self.stack.disk_path_of(resolved)
        elif flags & os.O_CREAT and must_be_new:
            disk_path = self.path_to_create(resolved)
        elif flags & _MODIFYING_FLAGS and not is_missing:
            disk_path = self.path_to_write(resolved, keep_contents=not flags & os.O_TRUNC)
        else:
            return self._open_unchanged(resolved, flags, mode)
        return self.disk.call("open", disk_path, flags, mode)

    def _open_unchanged(self, resolved: ResolvedPath, flags: int, mode: int) -> int:
        """Open what exists for reading, wherever it is stored. Raise FileNotFoundError if it is missing."""
        disk_path = self.stack.disk_path_of(resolved)
        if resolved.kind == "file":
            flags &= ~os.O_CREAT
        self.stack.note_opened(resolved, disk_path)
        if flags & WRITE_FLAGS:  # O_CREAT is left, for what is not a regular file. The kernel decides on that.
            return self.disk.call("open", disk_path, flags, mode)
        return self.disk.open_to_read(disk_path, flags)

    def unlink(self, resolved: ResolvedPath) -> None:
        """Do what `os.unlink` does."""
        if resolved.kind == "missing":
            raise os_error(errno.ENOENT)
        if resolved.kind == "folder":
            raise os_error(_UNLINK_FOLDER_ERRNO)
        self._check_permission(resolved.parent)
        self._remove(resolved)

    def rmdir(self, resolved: ResolvedPath) -> None:
        """Do what `os.rmdir` does."""
        if self.stack.list_folder(resolved):
            raise os_error(errno.ENOTEMPTY)
        self._check_permission(resolved.parent)
        if self._is_direct(resolved):
            # `_remove` would also take a real file that another process has put there since the listing.
            self.disk.call("rmdir", resolved.path)
        else:
            self._remove(resolved)

    def _remove(self, resolved: ResolvedPath) -> None:
        """Hide what the lower layers have at a path, and remove what is at its writable path."""
        self._override_unless_direct(resolved, [])
        self.disk.remove_tree(self._prepare_writable_path(resolved))

    def _override_unless_direct(self, resolved: ResolvedPath, lower_disk_paths: list[str]) -> None:
        if not self._is_direct(resolved):
            self.stack.set_override(resolved, lower_disk_paths)

    def rename(self, old: ResolvedPath, new: ResolvedPath) -> None:
        """Do what `os.replace` does.

        What `old` has at its writable path is really moved. What it has in lower layers or among the real files stays
        where it is, and an override shows it under the new name.
        """
        if old.kind == "missing":
            raise os_error(errno.ENOENT)
        if old.path == new.path:
            return
        self._check_rename(old, new)
        old_writable_path = self._prepare_writable_path(old)
        new_writable_path = self._prepare_writable_path(new)
        lower_disk_paths = [disk_path for disk_path in old.disk_paths if disk_path != old_writable_path]

        # Overrides mean nothing outside the layers, and a folder may hold some.
        leaves_layers = self._is_direct(new) and not self._is_direct(old)
        may_need_overrides = bool(lower_disk_paths) or old.kind == "folder"
        if leaves_layers and may_need_overrides:
            self._move_by_copy(old, new)
            return

        if new.kind == "folder" and not self._is_direct(new):
            self.disk.remove_tree(new_writable_path)  # The folder looks empty, but may hold overrides.
        if old_writable_path in old.disk_paths:
            try:
                self.disk.call("replace", old_writable_path, new_writable_path)
            except OSError as error:
                # A direct folder may be on another file system than the layers, which the caller cannot know.
                is_our_error = error.errno == errno.EXDEV and self._is_direct(old) != self._is_direct(new)
                if not is_our_error:
                    raise
                self._move_by_copy(old, new)
                return
            self._override_unless_direct(new, lower_disk_paths)
        else:
            self._override_unless_direct(new, lower_disk_paths)
            self.disk.remove_tree(new_writable_path)
        self._override_unless_direct(old, [])

    def _check_rename(self, old: ResolvedPath, new: ResolvedPath) -> None:
        """Raise the error that Linux would for this rename, if any."""
        if _is_inside(new.path, old.path):
            raise os_error(errno.EINVAL)
        if _is_inside(old.path, new.path):
            raise os_error(errno.ENOTEMPTY)
        self._check_permission(old.parent)
        self._check_permission(new.parent)
        if new.kind == "folder" and old.kind != "folder":
            raise os_error(errno.EISDIR)
        folder_replaces_something = old.kind == "folder" and new.kind != "missing"
        # The listing raises NotADirectoryError if `new` is no folder.
        if folder_replaces_something and self.stack.list_folder(new):
            raise os_error(errno.ENOTEMPTY)

    def _move_by_copy(self, old: ResolvedPath, new: ResolvedPath) -> None:
        """Rename by copying to the new path and then removing the old one."""
        new_writable_path = self._prepare_writable_path(new)
        # The copy is staged beside its target, which may be on another file system than the layers.
        unused_name = os.path.basename(self.stack.staging_path())
        staged = os.path.join(os.path.dirname(new_writable_path), unused_name)
        try:
            self._copy(old, staged)
            self.disk.call("replace", staged, new_writable_path)
        finally:
            self.disk.remove_tree(staged)
        self._override_unless_direct(new, [])
        self._remove(old)

    def link(self, old: ResolvedPath, new: ResolvedPath) -> None:
        """Do what `os.link` does, but link to the private copy. A write through the link would change a real file."""
        if old.kind == "missing":
            raise os_error(errno.ENOENT)
        link_path = self.path_to_create(new)
        if old.kind == "folder":
            raise os_error(errno.EPERM)
        self.disk.call("link", self._copy_up(old), link_path, **_no_follow_argument(old))

    def set_attribute(self, function_name: str, resolved: ResolvedPath, /, *args: Any, **kwargs: Any) -> None:
        """Do what `os.chmod`, `os.utime` or the like does. The arguments are those that follow the path."""
        status = self.disk.lstat(self.stack.disk_path_of(resolved))
        sets_same_mode = function_name == "chmod" and args == (stat.S_IMODE(status.st_mode),)
        if sets_same_mode:  # That needs no copy.
            return
        self.disk.call(function_name, self._copy_up(resolved), *args, **kwargs, **_no_follow_argument(resolved))


def _is_inside(path: str, folder: str) -> bool:
    """Tell whether a path is this folder or lies below it."""
    folder_prefix = os.path.normcase(folder.rstrip(os.sep) + os.sep)
    return os.path.normcase(path + os.sep).startswith(folder_prefix)


def _no_follow_argument(resolved: ResolvedPath) -> dict[str, bool]:
    """Return the keyword that keeps a call from following a link. Windows refuses the keyword, so only links get it."""
    if resolved.kind == "link":
        return {"follow_symlinks": False}
    return {}
