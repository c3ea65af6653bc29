"""Looking up paths in layers of changes that lie over the real file system."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from lightning_memsize.isolation.files.disk import Disk, failure

Kind = Literal["missing", "file", "folder", "link", "device"]

# Names in a layer that start with this are its own records, and are never listed.
RESERVED = ".lightning-memsize-"
MARKS = RESERVED + "marks"
HAS_ATTRIBUTES = RESERVED + "attributes"
_CACHED_FOLDERS = 1024
_MOST_LINKS = 40  # MAXSYMLINKS in Linux's include/linux/namei.h.
_JUNCTION = 0xA0000003  # IO_REPARSE_TAG_MOUNT_POINT in Windows' winnt.h.


@dataclass(slots=True)
class Entry:
    """What the layers show at one path."""

    path: str  # Absolute, with no link among its folders.
    kind: Kind
    sources: list[str]  # Where it is on disk, topmost first. Only a folder can have more than one.
    parent: Entry | None
    is_marked: bool = False  # It or a folder above it was once removed or renamed, so the real path is hidden.


def is_inside(path: str, folder: str) -> bool:
    """Tell whether a path is this folder or lies below it."""
    return os.path.normcase(path + os.sep).startswith(os.path.normcase(folder.rstrip(os.sep) + os.sep))


def _kind(status: os.stat_result) -> Kind:
    if stat.S_ISDIR(status.st_mode):
        is_junction = sys.platform == "win32" and status.st_reparse_tag == _JUNCTION
        return "link" if is_junction else "folder"
    if stat.S_ISREG(status.st_mode):
        return "file"
    return "link" if stat.S_ISLNK(status.st_mode) else "device"


def _listed_kind(child: os.DirEntry[str]) -> Kind:
    if child.is_symlink():
        return "link"
    if child.is_dir():
        return "folder"
    return "file" if child.is_file() else "device"


def _split(path: str) -> tuple[str, list[str]]:
    """Return a path's root, which is empty for a relative one, and its names from last to first."""
    drive = ""
    if sys.platform == "win32":
        path = os.path.normpath(path.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\"))
        drive, path = os.path.splitdrive(path)
    root = drive + os.sep if drive or path.startswith(os.sep) else ""
    return root, [name for name in reversed(path.split(os.sep)) if name]


class Layers:
    """A stack of folders, each of which mirrors the file system's root and holds what was changed.

    A file in a layer hides those below it, and a folder is merged with those below it. A *mark* overrides what lies
    below a name: it is a file of that name in the folder `MARKS` beside it, and lists the paths to look at instead.
    An empty mark is a deletion. A mark that lists a real path is a rename, which therefore copies nothing.

    All of this is on disk, so threads and forked workers see each other's changes. Links are followed here and never
    by the kernel, because a link in one layer may lead to a file in another.
    """

    def __init__(self, folder: str, disk: Disk) -> None:
        self._folder = folder
        self._disk = disk
        self._stack = [self._new_layer()]  # Topmost first.
        self._is_written = False
        self._renamed: dict[str, str] = {}
        self._recent_folder = lru_cache(_CACHED_FOLDERS)(lambda path, version: self.find(path))

    def _new_layer(self) -> str:
        return os.path.join(self._folder, os.urandom(6).hex())

    @contextmanager
    def pushed(self) -> Iterator[None]:
        """Put a new layer on top, and drop it at the end."""
        layer = self._new_layer()
        owner = os.getpid()
        with self._disk.own_version():
            self._stack = [layer, *self._stack]
            try:
                yield
            finally:
                self._stack = [other for other in self._stack if other != layer]
                if os.getpid() == owner:
                    with suppress(OSError):
                        self._disk.remove_tree(layer)

    def is_written(self) -> bool:
        """Tell whether any layer exists yet. A layer's folder is made by the first write, which may be a fork's."""
        if not self._is_written and any(map(self._disk.exists, self._stack)):
            self._is_written = True
        return self._is_written

    def top(self, path: str) -> str:
        """Return the place of a path in the top layer."""
        return self._mirror(self._stack[0], path)

    def spare_path(self) -> str:
        """Return an unused path, at which a file can be completed before it is moved into the top layer."""
        return os.path.join(self._stack[0], RESERVED + os.urandom(8).hex())

    @staticmethod
    def _mirror(layer: str, path: str) -> str:
        drive, rest = os.path.splitdrive(path)
        if drive:
            layer = os.path.join(layer, drive.replace(os.sep, "%").replace(":", ""))
        return (layer + rest).rstrip(os.sep)

    def _unmirrored(self, path: str) -> str:
        """Return the path that a place in a layer stands for. Any other path is returned as it is."""
        if not path.startswith(self._folder + os.sep):
            return path
        rest = path[len(self._folder) + 1 :].partition(os.sep)[2]
        if sys.platform != "win32":
            return os.sep + rest
        drive, _, rest = rest.partition(os.sep)
        drive = drive.replace("%", os.sep) if "%" in drive else drive + ":"
        return drive + os.sep + rest

    def note_opened(self, entry: Entry, source: str) -> None:
        """Remember under which path a file or folder was opened, since a renamed one keeps its name on disk."""
        if self._unmirrored(source) == entry.path:
            self._renamed.pop(source, None)
        else:
            self._renamed[source] = entry.path

    def shown_path(self, source: str) -> str:
        """Return the path under which an open file or the working folder is seen."""
        return self._renamed.get(source) or self._unmirrored(source)

    def _absolute(self, path: str, dir_fd: int | None) -> str:
        if sys.platform == "win32":
            path = os.path.abspath(path)
            if "~" in path:  # A short name, as in C:\PROGRA~1, is a second spelling of a folder.
                folder, name = os.path.split(path)
                path = os.path.join(os.path.realpath(folder), name)
        if os.path.isabs(path):
            return self._unmirrored(path)
        start = self._disk.getcwd() if dir_fd is None else self._disk.path_of(dir_fd)
        if start is None:
            raise failure(errno.ENOENT)
        return self.shown_path(start) + os.sep + path

    def find(self, path: str, dir_fd: int | None = None, *, follow: bool = True) -> Entry:
        """Resolve a path as the kernel would. Only its last name may be missing, and `follow` is about that name."""
        if not path:
            raise failure(errno.ENOENT)
        wants_folder = path.endswith(("/", os.sep))
        path = self._absolute(path, dir_fd)
        if sys.platform == "win32" and path.startswith("\\\\.\\"):
            return Entry(path, "device", [path], None)
        root, names = _split(path)
        entry = self._root(root)
        links = 0
        while names:
            if entry.kind != "folder":
                raise failure(errno.ENOENT if entry.kind == "missing" else errno.ENOTDIR)
            name = names.pop()
            if name == os.curdir:
                continue
            if name == os.pardir:
                entry = entry.parent or entry
                continue
            child = self.child(entry, name)
            if child.kind != "link" or not (names or follow or wants_folder):
                entry = child
                continue
            target = self._disk.readlink(child.sources[0])
            if self._is_stream(child, target):
                entry = Entry(child.path, "device", child.sources, entry)
                continue
            links += 1
            if links > _MOST_LINKS:
                raise failure(errno.ELOOP)
            root, more_names = _split(self._unmirrored(target))
            names += more_names
            if root:
                entry = self._root(root)
        if wants_folder and entry.kind not in ("folder", "missing"):
            raise failure(errno.ENOTDIR)
        return entry

    def find_to_read(self, path: str, dir_fd: int | None = None, *, follow: bool = True) -> Entry:
        """Resolve a path like `find`, but look its folder up only once between two changes.

        Other programs' changes go unnoticed, so the result must not decide where a write goes.
        """
        if os.path.basename(path) not in ("", os.curdir, os.pardir):
            folder, name = os.path.split(self._absolute(path, dir_fd))
            # What a link in /proc or /dev leads to depends on the process and on its open files.
            if name and not folder.startswith(("/proc", "/dev", "\\\\.")):
                entry = self.child(self._recent_folder(os.path.join(folder, os.curdir), self._disk.version()), name)
                if entry.kind != "link":
                    return entry
        return self.find(path, dir_fd, follow=follow)

    def _is_stream(self, link: Entry, target: str) -> bool:
        """Tell whether a link is Linux's name for standard output or error, or for an open file that has no path."""
        if not link.path.startswith("/proc/"):
            return False
        if link.path.endswith(("/fd/1", "/fd/2")):
            return True
        return not self._disk.exists(os.path.join(os.path.dirname(link.path), target))

    def _root(self, root: str) -> Entry:
        mirrors = [self._mirror(layer, root) for layer in self._stack]
        return Entry(root, "folder", [*filter(self._disk.exists, mirrors), root], None)

    def child(self, folder: Entry, name: str) -> Entry:
        """Look up one name in a folder, without following it if it is a link."""
        entry = Entry(folder.path.rstrip(os.sep) + os.sep + name, "missing", [], folder, folder.is_marked)
        for source in folder.sources:
            if not self._add_source(entry, source.rstrip(os.sep) + os.sep + name):
                break
            mark = f"{source}{os.sep}{MARKS}{os.sep}{name}"
            if source.startswith(self._folder) and self._disk.exists(mark):
                entry.is_marked = True
                for below in filter(None, os.fsdecode(self._disk.read(mark)).split("\0")):
                    self._add_source(entry, below)
                break
        return entry

    def _add_source(self, entry: Entry, source: str) -> bool:
        """Add what is at this place on disk to an entry, and tell whether anything below it can still show."""
        status = self._disk.status(source)
        if status is None:
            return True
        kind = _kind(status)
        if entry.kind in ("missing", kind):
            entry.kind = kind
            entry.sources.append(source)
        return kind == "folder"

    def mark(self, entry: Entry, below: list[str]) -> None:
        """Have these places on disk, and nothing else, show below the top layer at an entry's path."""
        folder, name = os.path.split(self.top(entry.path))
        self._disk.make_folders(os.path.join(folder, MARKS))
        spare = self.spare_path()
        self._disk.write(spare, os.fsencode("\0".join(below)))
        self._disk.call("replace", spare, os.path.join(folder, MARKS, name))

    def listing(self, folder: Entry) -> dict[str, Kind]:
        """Return the names in a folder, each with its kind."""
        if folder.kind != "folder":
            raise failure(errno.ENOENT if folder.kind == "missing" else errno.ENOTDIR)
        if folder.path == self._folder:  # Each layer stands for the root, so a walk through them would never end.
            return {}
        found: dict[str, tuple[str, Kind]] = {}
        marked: list[str] = []
        for source in reversed(folder.sources):
            is_layer = source.startswith(self._folder)
            for child in list(self._disk.scandir(source)):
                if not (is_layer and child.name.startswith(RESERVED)):
                    found[os.path.normcase(child.name)] = (child.name, _listed_kind(child))
                elif child.name == MARKS:
                    marked += [mark.name for mark in self._disk.scandir(child.path)]
        for name in marked:
            found[os.path.normcase(name)] = (name, self.child(folder, name).kind)
        return {name: kind for name, kind in found.values() if kind != "missing"}

    def source(self, entry: Entry) -> str:
        """Return the place on disk that has an entry's contents and attributes.

        A folder in a layer mostly exists just to hold files. It speaks for the folder only after a `chmod` or the like.
        """
        if entry.kind == "missing":
            raise failure(errno.ENOENT)
        for source in entry.sources[:-1]:
            if self._disk.exists(os.path.join(source, HAS_ATTRIBUTES)):
                return source
        return entry.sources[-1]
