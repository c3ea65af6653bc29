"""Changing files by copy-on-write, so that the changes show in the layers and the real files stay as they are."""

import errno
import mmap
import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning_memsize.isolation.files.disk import Disk, failure
from lightning_memsize.isolation.files.lookup import HAS_ATTRIBUTES, Entry, Layers, is_inside
from lightning_memsize.units import MIB

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
LARGEST_COPY_BYTES = 256 * MIB
_NAMELESS = getattr(os, "O_TMPFILE", None)
# What the system says when a folder is unlinked.
_UNLINKED_FOLDER = {"linux": errno.EISDIR, "win32": errno.EACCES}.get(sys.platform, errno.EPERM)


class TooLargeToCopyError(PermissionError):
    """A change needs a private copy of a file, and the file is too large for that."""


class Overlay:
    """Does the work of the system calls that change files, on entries that `layers.find` has resolved.

    Each entry has one *place* at which it may be changed. That is its real path if it is inside the scratch folder or
    a direct one, and otherwise its path in the top layer, to which a file is copied before its first change. The
    kernel sees only that place, so the checks that it would have made on the real path are made here.

        overlay.unlink(overlay.layers.find("results.csv", follow=False))
    """

    def __init__(self, scratch: str, direct: Sequence[str], dir_fd: int | None) -> None:
        self._scratch = os.path.realpath(scratch)
        self._direct = [os.path.realpath(folder) for folder in direct]
        self._direct_has_ended = mmap.mmap(-1, 1)
        self.disk = Disk(dir_fd)
        self.layers = Layers(os.path.join(self._scratch, "layers"), self.disk)

    def share_with_forks(self) -> None:
        """From now on, share news of changes with later forks only. Sealing makes older mappings private."""
        has_ended = self._direct_has_ended[0]
        self._direct_has_ended = mmap.mmap(-1, 1)
        self._direct_has_ended[0] = has_ended
        self.disk.share_version()

    def end_direct_writes(self) -> None:
        """End them for the script's workers and their parent too, since any of those may be sent a made-up value."""
        self._direct_has_ended[0] = 1

    def _is_direct(self, entry: Entry) -> bool:
        if entry.is_marked:
            return False
        own_settings = f"/proc/{os.getpid()}"
        direct = [] if self._direct_has_ended[0] else self._direct
        return any(is_inside(entry.path, folder) for folder in (self._scratch, own_settings, *direct))

    def _place(self, entry: Entry) -> str:
        """Return where an entry may be changed, and make the folders that lead there."""
        place = entry.path if self._is_direct(entry) else self.layers.top(entry.path)
        self.disk.make_folders(os.path.dirname(place))
        return place

    def _check_writable(self, entry: Entry | None) -> None:
        if entry is None:
            raise failure(errno.EBUSY)  # The root has no folder from which it could be removed.
        if not self.disk.access(self.layers.source(entry), os.W_OK):
            raise failure(errno.EACCES)

    def place_to_create(self, entry: Entry) -> str:
        """Return the place for a new file, folder or link."""
        if entry.kind != "missing":
            raise failure(errno.EEXIST)
        self._check_writable(entry.parent)
        return self._place(entry)

    def place_to_write(self, entry: Entry, *, keep_contents: bool = True) -> str:
        """Return the place at which a file can be opened for writing."""
        if entry.kind == "missing":
            return self.place_to_create(entry)
        if entry.kind == "device":
            return entry.sources[0]
        if entry.kind == "folder":
            raise failure(errno.EACCES if sys.platform == "win32" else errno.EISDIR)
        if entry.kind == "link":
            raise failure(errno.ELOOP)
        self._check_writable(entry)
        return self.own_copy(entry, keep_contents=keep_contents)

    def own_copy(self, entry: Entry, *, keep_contents: bool = True) -> str:
        """Return the place of an entry that exists, after copying it there. A folder is copied without its files."""
        source = self.layers.source(entry)
        place = self._place(entry)
        if source == place:
            return place
        if entry.kind == "folder":
            self.disk.make_folders(place)
            self.disk.write(os.path.join(place, HAS_ATTRIBUTES))
            self.disk.copy_attributes(self.disk.lstat(source), place)
            return place
        spare = self.layers.spare_path()
        self._copy(entry, spare, keep_contents=keep_contents)
        # Another thread may be writing to its own copy by now, and that one must not be replaced.
        if self.disk.status(place) is None:
            self._publish(spare, place, entry)
        self.disk.remove_tree(spare)
        return place

    def _publish(self, spare: str, place: str, entry: Entry) -> None:
        if entry.kind == "file" and sys.platform != "win32":
            with suppress(OSError):  # Not every file system has hard links.
                self.disk.call("link", spare, place)
        if self.disk.status(place) is None:
            self.disk.call("replace", spare, place)

    def _copy(self, entry: Entry, target: str, *, keep_contents: bool = True) -> None:
        """Copy what the layers show at an entry to a new path on disk."""
        source = self.layers.source(entry)
        status = self.disk.lstat(source)
        if entry.kind == "link":
            self.disk.call("symlink", self.disk.readlink(source), target)
            return
        if entry.kind == "device":
            raise failure(errno.EPERM)
        if entry.kind == "folder":
            self.disk.call("mkdir", target)
            for name in self.layers.listing(entry):
                self._copy(self.layers.child(entry, name), os.path.join(target, name))
        elif not keep_contents:
            self.disk.write(target)
        elif status.st_size > LARGEST_COPY_BYTES:
            reason = f"A file of over {LARGEST_COPY_BYTES // MIB} MiB cannot be changed while memory is estimated"
            raise TooLargeToCopyError(errno.EACCES, reason, entry.path)
        else:
            self.disk.write(target)
            self.disk.copy_contents(source, target)
        self.disk.copy_attributes(status, target)

    def open(self, entry: Entry, flags: int, mode: int) -> int:
        if _NAMELESS is not None and flags & _NAMELESS == _NAMELESS:
            self._check_writable(entry)
            place = self._scratch if entry.kind == "folder" else self.layers.source(entry)
        elif flags & os.O_CREAT and (flags & os.O_EXCL or entry.kind == "missing"):
            place = self.place_to_create(entry)
        elif flags & WRITE_FLAGS & ~os.O_CREAT and entry.kind != "missing":
            place = self.place_to_write(entry, keep_contents=not flags & os.O_TRUNC)
        else:
            place = self.layers.source(entry)
            if entry.kind == "file":
                flags &= ~os.O_CREAT
            self.layers.note_opened(entry, place)
            if not flags & WRITE_FLAGS:
                return self.disk.open_to_read(place, flags)
        return self.disk.call("open", place, flags, mode)

    def unlink(self, entry: Entry) -> None:
        if entry.kind == "missing":
            raise failure(errno.ENOENT)
        if entry.kind == "folder":
            raise failure(_UNLINKED_FOLDER)
        self._check_writable(entry.parent)
        self._remove(entry)

    def rmdir(self, entry: Entry) -> None:
        if self.layers.listing(entry):
            raise failure(errno.ENOTEMPTY)
        self._check_writable(entry.parent)
        if self._is_direct(entry):
            self.disk.call("rmdir", entry.path)  # Another process may have put a file there since.
        else:
            self._remove(entry)

    def _remove(self, entry: Entry) -> None:
        self._show_below(entry, [])
        self.disk.remove_tree(self._place(entry))

    def _show_below(self, entry: Entry, sources: list[str]) -> None:
        if not self._is_direct(entry):
            self.layers.mark(entry, sources)

    def rename(self, old: Entry, new: Entry) -> None:
        if old.kind == "missing":
            raise failure(errno.ENOENT)
        if old.path == new.path:
            return
        self._check_rename(old, new)
        old_place = self._place(old)
        new_place = self._place(new)
        below = [source for source in old.sources if source != old_place]
        leaves_layers = self._is_direct(new) and not self._is_direct(old)
        if leaves_layers and (below or old.kind == "folder"):
            self._move_by_copy(old, new)  # Marks mean nothing outside the layers.
            return
        if new.kind == "folder" and not self._is_direct(new):
            self.disk.remove_tree(new_place)  # It looks empty, but may hold marks.
        if old_place not in old.sources:
            self._show_below(new, below)
            self.disk.remove_tree(new_place)
        else:
            try:
                self.disk.call("replace", old_place, new_place)
            except OSError as error:
                if error.errno != errno.EXDEV or self._is_direct(old) == self._is_direct(new):
                    raise
                self._move_by_copy(old, new)
                return
            self._show_below(new, below)
        self._show_below(old, [])

    def _check_rename(self, old: Entry, new: Entry) -> None:
        if is_inside(new.path, old.path):
            raise failure(errno.EINVAL)
        if is_inside(old.path, new.path):
            raise failure(errno.ENOTEMPTY)
        self._check_writable(old.parent)
        self._check_writable(new.parent)
        if new.kind == "folder" and old.kind != "folder":
            raise failure(errno.EISDIR)
        if old.kind == "folder" and new.kind != "missing" and self.layers.listing(new):
            raise failure(errno.ENOTEMPTY)

    def _move_by_copy(self, old: Entry, new: Entry) -> None:
        new_place = self._place(new)
        spare = os.path.join(os.path.dirname(new_place), os.path.basename(self.layers.spare_path()))
        try:
            self._copy(old, spare)
            self.disk.call("replace", spare, new_place)
        finally:
            self.disk.remove_tree(spare)
        self._show_below(new, [])
        self._remove(old)

    def link(self, old: Entry, new: Entry) -> None:
        """Make a hard link. It leads to the private copy, since a write through it would change a real file."""
        if old.kind == "missing":
            raise failure(errno.ENOENT)
        place = self.place_to_create(new)
        if old.kind == "folder":
            raise failure(errno.EPERM)
        self.disk.call("link", self.own_copy(old), place, **self._for_link(old))

    def set_attribute(self, function: str, entry: Entry, /, *args: Any, **kwargs: Any) -> None:
        """Apply `os.chmod`, `os.utime` or the like to an entry."""
        status = self.disk.lstat(self.layers.source(entry))
        if function == "chmod" and args == (stat.S_IMODE(status.st_mode),):
            return
        self.disk.call(function, self.own_copy(entry), *args, **kwargs, **self._for_link(entry))

    @staticmethod
    def _for_link(entry: Entry) -> dict[str, bool]:
        """Return the argument that keeps a call from following a link. Windows refuses it, so only links get it."""
        return {"follow_symlinks": False} if entry.kind == "link" else {}
