"""This module resolves paths in the layers of changes that lie over the real file system.

Two kinds of path occur throughout. A *visible path* is one that the user's code sees and passes. A *disk path* is where
something is really stored, which is either in a layer or among the real files.
"""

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

from lightning_memsize.isolation.files.disk import Disk, os_error

FileKind = Literal["missing", "file", "folder", "link", "device"]
"""What is at a path. A "device" is anything that is none of the others, and so also a pipe or a socket."""

# Names in a layer that start with this are the layer's own records, and are never listed.
_RESERVED_PREFIX = ".lightning-memsize-"
_OVERRIDES_FOLDER = _RESERVED_PREFIX + "overrides"
ATTRIBUTES_MARKER = _RESERVED_PREFIX + "attributes"
"""The name of a file which says that its folder, in a layer, has the mode and times of the visible folder."""

_CACHED_FOLDERS = 1024
_MOST_LINKS = 40  # MAXSYMLINKS in Linux's include/linux/namei.h.
_JUNCTION_TAG = 0xA0000003  # IO_REPARSE_TAG_MOUNT_POINT in Windows' winnt.h.
_WINDOWS_DEVICE_PREFIX = "\\\\.\\"
# What a path below these leads to depends on the process and on its open files. The last is for Windows' devices.
_UNCACHED_PREFIXES = ("/proc", "/dev", "\\\\.")
# A path whose last part is one of these names a folder, and not an entry in one.
_NOT_NAMES = ("", os.curdir, os.pardir)


@dataclass(slots=True)
class ResolvedPath:
    """What the layers show at one visible path."""

    path: str
    """The visible path, which is absolute and has no link among its folders."""
    kind: FileKind
    disk_paths: list[str]
    """Where it is stored, topmost first. Only a folder can have more than one disk path, and what is missing none."""
    parent: ResolvedPath | None
    """The folder that it is in. A root has none, and neither has a Windows device."""
    is_overridden: bool = False
    """Whether it or a folder above it was once removed or renamed, so that the real file at `path` is hidden."""


class OverlayStack:
    """A stack of layers over the real file system, in which paths can be looked up.

    A *layer* is a folder that mirrors the file system's root and holds what was changed. A file in a layer hides those
    below it, and a folder is merged with those below it.

    An *override* replaces what lies below a name. It is a file of that name in `_OVERRIDES_FOLDER` beside it, and lists
    the disk paths to look at instead. An empty override is a deletion. One that lists a real path is a rename, which
    therefore copies nothing. For example, after

        Path("/run/log.txt").write_text("...")
        os.remove("/run/old.ckpt")
        os.rename("/run/last.ckpt", "/run/best.ckpt")

    the real folder is unchanged, and the top layer holds

        run/log.txt                                   the new contents
        run/.lightning-memsize-overrides/old.ckpt     nothing
        run/.lightning-memsize-overrides/last.ckpt    nothing
        run/.lightning-memsize-overrides/best.ckpt    "/run/last.ckpt"

    All of this is on disk, so threads and forked workers see each other's changes. Links are followed here and never
    by the kernel, because a link in one layer may lead to a file in another.
    """

    def __init__(self, layers_folder: str, disk: Disk) -> None:
        self._layers_folder = layers_folder
        self._disk = disk
        self._layers = [self._new_layer_path()]
        """The folder of each layer, topmost first. Each is made only by the first write to it."""
        self._has_changes = False
        self._renamed_paths: dict[str, str] = {}
        """The visible path under which a renamed file or folder was last opened, by its disk path."""
        # The version is only a part of the cache's key, so that no result is used after a change.
        self._find_cached = lru_cache(_CACHED_FOLDERS)(lambda path, version: self.find(path))

    # Managing the layers.

    @contextmanager
    def temporary_layer(self) -> Iterator[None]:
        """Put a new layer on top for the length of a `with` block, and then drop it with all its changes."""
        layer = self._new_layer_path()
        owner_pid = os.getpid()
        with self._disk.separate_version():
            self._layers = [layer, *self._layers]
            try:
                yield
            finally:
                self._layers = [other for other in self._layers if other != layer]
                if os.getpid() == owner_pid:  # A fork that leaves the block must not take the layer from its parent.
                    with suppress(OSError):
                        self._disk.remove_tree(layer)

    def _new_layer_path(self) -> str:
        return os.path.join(self._layers_folder, os.urandom(6).hex())

    def has_changes(self) -> bool:
        """Tell whether a write has made any layer's folder yet. That write may have been a fork's."""
        if not self._has_changes and any(map(self._disk.exists, self._layers)):
            self._has_changes = True
        return self._has_changes

    def staging_path(self) -> str:
        """Return an unused disk path in the top layer, at which a file can be completed before it is moved."""
        return os.path.join(self._layers[0], _RESERVED_PREFIX + os.urandom(8).hex())

    def set_override(self, resolved: ResolvedPath, lower_disk_paths: list[str]) -> None:
        """Have these disk paths, and nothing else, show below the top layer at a visible path."""
        folder, name = os.path.split(self.path_in_top_layer(resolved.path))
        overrides_folder = os.path.join(folder, _OVERRIDES_FOLDER)
        self._disk.make_folders(overrides_folder)
        staged = self.staging_path()
        self._disk.write(staged, os.fsencode("\0".join(lower_disk_paths)))
        self._disk.call("replace", staged, os.path.join(overrides_folder, name))

    def _read_override(self, override: str) -> list[str]:
        contents = os.fsdecode(self._disk.read(override))
        return [disk_path for disk_path in contents.split("\0") if disk_path]

    # Converting between visible paths and disk paths.

    def path_in_top_layer(self, path: str) -> str:
        """Return the disk path that mirrors a visible path in the top layer."""
        return _path_in_layer(self._layers[0], path)

    def _without_layer(self, path: str) -> str:
        """Return the path that a path in a layer mirrors, undoing `_path_in_layer`. Any other is returned as it is."""
        if not path.startswith(self._layers_folder + os.sep):
            return path
        layer_and_rest = path[len(self._layers_folder) + 1 :]
        rest = layer_and_rest.partition(os.sep)[2]
        if sys.platform != "win32":
            return os.sep + rest
        drive_folder, _, rest = rest.partition(os.sep)
        if "%" in drive_folder:  # This is a network share.
            return drive_folder.replace("%", os.sep) + os.sep + rest
        return drive_folder + ":" + os.sep + rest

    def note_opened(self, resolved: ResolvedPath, disk_path: str) -> None:
        """Remember under which visible path a file or folder was opened, since a renamed one keeps its name on disk."""
        if self._without_layer(disk_path) == resolved.path:
            self._renamed_paths.pop(disk_path, None)
        else:
            self._renamed_paths[disk_path] = resolved.path

    def visible_path(self, disk_path: str) -> str:
        """Return the visible path of an open file or of the working folder, from the disk path that the kernel has."""
        if (renamed_path := self._renamed_paths.get(disk_path)) is not None:
            return renamed_path
        return self._without_layer(disk_path)

    def disk_path_of(self, resolved: ResolvedPath) -> str:
        """Return the one disk path that has a file's contents and attributes, or a folder's attributes.

        A folder in a layer mostly exists just to hold files. Its attributes count only after a `chmod` or the like.
        """
        if resolved.kind == "missing":
            raise os_error(errno.ENOENT)
        for disk_path in resolved.disk_paths[:-1]:
            if self._disk.exists(os.path.join(disk_path, ATTRIBUTES_MARKER)):
                return disk_path
        return resolved.disk_paths[-1]

    def _absolute(self, path: str, dir_fd: int | None) -> str:
        """Return an absolute visible path. A relative one starts at `dir_fd`, or else at the working folder."""
        if sys.platform == "win32":
            path = os.path.abspath(path)
            if "~" in path:  # A short name, as in C:\PROGRA~1, is a second spelling of a folder.
                folder, name = os.path.split(path)
                path = os.path.join(os.path.realpath(folder), name)
        if os.path.isabs(path):
            return self._without_layer(path)
        start = self._disk.getcwd() if dir_fd is None else self._disk.path_of(dir_fd)
        if start is None:
            raise os_error(errno.ENOENT)
        return self.visible_path(start) + os.sep + path

    # Looking paths up.

    def find(self, path: str, dir_fd: int | None = None, *, follow: bool = True) -> ResolvedPath:
        """Resolve a path as the kernel would, and raise the OSError that the kernel would.

        Only the path's last name may be missing. If that name is a link, `follow` says whether it is followed.
        """
        if not path:
            raise os_error(errno.ENOENT)
        must_be_folder = path.endswith(("/", os.sep))
        path = self._absolute(path, dir_fd)
        if sys.platform == "win32" and path.startswith(_WINDOWS_DEVICE_PREFIX):
            return ResolvedPath(path, "device", [path], parent=None)
        resolved = self._walk(path, follows_last_link=follow or must_be_folder)
        if must_be_folder and resolved.kind not in ("folder", "missing"):
            raise os_error(errno.ENOTDIR)
        return resolved

    def find_to_read(self, path: str, dir_fd: int | None = None, *, follow: bool = True) -> ResolvedPath:
        """Resolve a path like `find`, but look its folder up only once between two changes.

        Other programs' changes go unnoticed, so the result must not decide where a write goes.
        """
        if os.path.basename(path) not in _NOT_NAMES:
            folder_path, name = os.path.split(self._absolute(path, dir_fd))
            if name and not folder_path.startswith(_UNCACHED_PREFIXES):
                # With "." at its end, the lookup fails unless the path leads to a folder.
                folder = self._find_cached(os.path.join(folder_path, os.curdir), self._disk.version())
                resolved = self.child(folder, name)
                if resolved.kind != "link":
                    return resolved
        return self.find(path, dir_fd, follow=follow)

    def _walk(self, absolute_path: str, *, follows_last_link: bool) -> ResolvedPath:
        """Resolve a path name by name. A link that is followed puts the names of its target before the rest."""
        root, names_left = _split_root(absolute_path)
        current = self._root(root)
        links_followed = 0
        while names_left:
            if current.kind != "folder":
                raise _not_a_folder_error(current)
            name = names_left.pop()
            if name == os.curdir:
                continue
            if name == os.pardir:
                if current.parent is not None:
                    current = current.parent
                continue
            child = self.child(current, name)
            stays_at_link = not names_left and not follows_last_link
            if child.kind != "link" or stays_at_link:
                current = child
                continue

            target = self._disk.readlink(child.disk_paths[0])
            if self._is_link_to_stream(child, target):
                current = ResolvedPath(child.path, "device", child.disk_paths, parent=current)
                continue
            links_followed += 1
            if links_followed > _MOST_LINKS:
                raise os_error(errno.ELOOP)
            target_root, target_names = _split_root(self._without_layer(target))
            names_left += target_names
            if target_root:  # A relative target starts at the link's folder, which is still `current`.
                current = self._root(target_root)
        return current

    def _is_link_to_stream(self, link: ResolvedPath, target: str) -> bool:
        """Tell whether a link is Linux's name for standard output or error, or for an open file that has no path."""
        if not link.path.startswith("/proc/"):
            return False
        if link.path.endswith(("/fd/1", "/fd/2")):
            return True
        return not self._disk.exists(os.path.join(os.path.dirname(link.path), target))

    def _root(self, root: str) -> ResolvedPath:
        """Resolve the root of the file system, or on Windows that of a drive."""
        mirrors = [_path_in_layer(layer, root) for layer in self._layers]
        return ResolvedPath(root, "folder", [*filter(self._disk.exists, mirrors), root], parent=None)

    def child(self, folder: ResolvedPath, name: str) -> ResolvedPath:
        """Look up one name in a folder, from the top layer down, without following it if it is a link."""
        path = folder.path.rstrip(os.sep) + os.sep + name
        resolved = ResolvedPath(path, "missing", [], folder, folder.is_overridden)
        for disk_folder in folder.disk_paths:
            lower_layers_show = self._add_disk_path(resolved, disk_folder.rstrip(os.sep) + os.sep + name)
            if not lower_layers_show:
                break
            is_in_layer = disk_folder.startswith(self._layers_folder)
            override = f"{disk_folder}{os.sep}{_OVERRIDES_FOLDER}{os.sep}{name}"
            if is_in_layer and self._disk.exists(override):
                resolved.is_overridden = True
                for disk_path in self._read_override(override):
                    self._add_disk_path(resolved, disk_path)
                break
        return resolved

    def _add_disk_path(self, resolved: ResolvedPath, disk_path: str) -> bool:
        """Add what is at a disk path to a lookup's result, and tell whether anything below it can still show."""
        status = self._disk.status(disk_path)
        if status is None:
            return True
        kind = _kind_from_status(status)
        if resolved.kind in ("missing", kind):
            resolved.kind = kind
            resolved.disk_paths.append(disk_path)
        return kind == "folder"

    def list_folder(self, folder: ResolvedPath) -> dict[str, FileKind]:
        """Return the visible names in a folder, each with its kind."""
        if folder.kind != "folder":
            raise _not_a_folder_error(folder)
        if folder.path == self._layers_folder:  # Each layer mirrors the root, so a walk through them would never end.
            return {}
        # The keys have a normal case, so that on Windows an upper layer's "A" replaces a lower one's "a".
        children: dict[str, tuple[str, FileKind]] = {}
        overridden_names: list[str] = []
        for disk_folder in reversed(folder.disk_paths):
            is_in_layer = disk_folder.startswith(self._layers_folder)
            for dir_entry in list(self._disk.scandir(disk_folder)):
                is_reserved = is_in_layer and dir_entry.name.startswith(_RESERVED_PREFIX)
                if not is_reserved:
                    children[os.path.normcase(dir_entry.name)] = (dir_entry.name, _kind_from_dir_entry(dir_entry))
                elif dir_entry.name == _OVERRIDES_FOLDER:
                    overridden_names += [override.name for override in self._disk.scandir(dir_entry.path)]
        for name in overridden_names:
            children[os.path.normcase(name)] = (name, self.child(folder, name).kind)
        return {name: kind for name, kind in children.values() if kind != "missing"}


def _path_in_layer(layer: str, path: str) -> str:
    r"""Return the disk path that mirrors an absolute path in a layer.

    On Windows each drive is a folder of the layer: "C" for C:, and "%%server%share" for \\server\share.
    """
    drive, rest = os.path.splitdrive(path)
    if drive:
        drive_folder = drive.replace(os.sep, "%").replace(":", "")
        layer = os.path.join(layer, drive_folder)
    return (layer + rest).rstrip(os.sep)


def _split_root(path: str) -> tuple[str, list[str]]:
    """Return a path's root, which is empty for a relative path, and its names from last to first."""
    drive = ""
    if sys.platform == "win32":
        # Remove the prefixes of long paths: \\?\UNC\server\share is \\server\share, and \\?\C:\runs is C:\runs.
        path = path.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\")
        drive, path = os.path.splitdrive(os.path.normpath(path))
    names = [name for name in reversed(path.split(os.sep)) if name]
    if drive or path.startswith(os.sep):
        return drive + os.sep, names
    return "", names


def _not_a_folder_error(resolved: ResolvedPath) -> OSError:
    return os_error(errno.ENOENT if resolved.kind == "missing" else errno.ENOTDIR)


def _kind_from_status(status: os.stat_result) -> FileKind:
    if stat.S_ISDIR(status.st_mode):
        is_junction = sys.platform == "win32" and status.st_reparse_tag == _JUNCTION_TAG
        return "link" if is_junction else "folder"
    if stat.S_ISREG(status.st_mode):
        return "file"
    if stat.S_ISLNK(status.st_mode):
        return "link"
    return "device"


def _kind_from_dir_entry(dir_entry: os.DirEntry[str]) -> FileKind:
    if dir_entry.is_symlink():
        return "link"
    if dir_entry.is_dir():
        return "folder"
    if dir_entry.is_file():
        return "file"
    return "device"
