"""What a fork still shares with its parent, and how it gets its own: descriptors and shared memory.

The kernel's restrictions apply only to what is opened later, so whatever was open before has to be replaced.
"""

import ctypes
import fcntl
import mmap
import os
import re
import socket
import stat
import sys
import tempfile
from collections.abc import Callable, Container
from contextlib import suppress
from typing import NamedTuple

from lightning_memsize.isolation.linux import call
from lightning_memsize.units import MIB

_LARGEST_COPIED_BYTES = 64 * MIB
# From include/uapi/asm-generic/mman{,-common}.h.
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_PROT_NONE = 0
# Only these entries of /dev are plain memory. A mapping of any other may be a device's registers or queues.
_MEMORY_IN_DEV = ("/dev/zero", "/dev/shm/", "/dev/hugepages/")
_SHARED_MAPPING = re.compile(rb"\n(\w+)-(\w+) .(.).s (\w+) (\w+):(\w+) (\d+) *(.*)")
_MOST_PATH_BYTES = 1024


class _Mapping(NamedTuple):
    address: int
    size_bytes: int
    is_writable: bool
    offset: int
    file: tuple[int, int]
    """The device and the inode of what is mapped."""
    path: str


def open_descriptors() -> dict[int, os.stat_result]:
    found = {}
    for name in os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd"):
        with suppress(OSError):  # The one for this listing is closed by now.
            found[int(name)] = os.fstat(int(name))
    return found


def cut_off(*, kept: Container[int]) -> None:
    """Replace all shared memory, and every descriptor but those that are `kept`."""
    descriptors = open_descriptors()
    if sys.platform == "linux":
        _make_mappings_private(descriptors)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor, status in descriptors.items():
        if descriptor in kept:
            continue
        try:
            _replace(descriptor, _own_version(descriptor, status))
        except OSError:
            os.dup2(nowhere, descriptor, inheritable=os.get_inheritable(descriptor))
    # A process that was started without its standard streams gets this in their place.
    if nowhere > 2:
        os.close(nowhere)


def hang_up() -> None:
    """Replace every socket that leads to an address. The nameless pairs between our own processes stay."""
    for descriptor, status in open_descriptors().items():
        if descriptor > 2 and stat.S_ISSOCK(status.st_mode) and _has_an_address(descriptor):
            _replace(descriptor, os.open(os.devnull, os.O_RDWR))


def _has_an_address(descriptor: int) -> bool:
    is_blocking = os.get_blocking(descriptor)
    with socket.socket(fileno=os.dup(descriptor)) as duplicate:
        os.set_blocking(descriptor, is_blocking)  # A default timeout has just switched that off for both.
        try:
            return duplicate.family != socket.AF_UNIX or bool(duplicate.getpeername())
        except OSError:  # It is not connected, and could still send to any address.
            return True


def follow_diversion(path_to_write: Callable[[str], str]) -> None:
    """Move each file that is open for writing, or mapped for it, to where writes to its path go now."""
    if sys.platform != "linux":
        return
    descriptors = open_descriptors()
    for descriptor, status in descriptors.items():
        is_named_file = stat.S_ISREG(status.st_mode) and status.st_nlink > 0
        if descriptor > 2 and is_named_file and _access_of(descriptor) != os.O_RDONLY:
            path = os.readlink(_path_of(descriptor))
            try:
                if path_to_write(path) != path:
                    _replace(descriptor, os.open(path, fcntl.fcntl(descriptor, fcntl.F_GETFL)))
            except OSError:
                _replace(descriptor, _private_copy(descriptor, status))
    for mapping in _shared_mappings():
        is_named_file = os.path.isfile(mapping.path) and not mapping.path.startswith("/dev/")
        if mapping.is_writable and is_named_file:
            _map_privately(mapping, mapping.path)


def _replace(descriptor: int, new: int) -> None:
    """Put `new` in the descriptor's place, at the same offset."""
    try:
        if stat.S_ISREG(os.fstat(new).st_mode):
            os.lseek(new, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(new, descriptor, inheritable=os.get_inheritable(descriptor))
    finally:
        os.close(new)


def _own_version(descriptor: int, status: os.stat_result) -> int:
    """Open a file or a folder anew. For a socket, a pipe, a device or a standard stream, raise OSError."""
    is_random = stat.S_ISCHR(status.st_mode) and status.st_rdev == os.stat("/dev/urandom").st_rdev
    is_stored = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
    if descriptor <= 2 or not (is_stored or is_random):
        raise OSError("it cannot be opened a second time")
    if is_random or _access_of(descriptor) == os.O_RDONLY:
        return os.open(_path_of(descriptor), os.O_RDONLY)
    return _private_copy(descriptor, status)


def _private_copy(descriptor: int, status: os.stat_result) -> int:
    """Make a copy that takes writes, since HDF5 crashes if one fails. A large file is opened for reading instead."""
    is_read = _access_of(descriptor) == os.O_RDWR
    if is_read and status.st_size > _LARGEST_COPIED_BYTES:
        return os.open(_path_of(descriptor), os.O_RDONLY)
    with tempfile.TemporaryFile(buffering=0) as copy:
        if is_read:
            copy.write(os.pread(descriptor, status.st_size, 0))
        else:
            copy.truncate(status.st_size)
        fcntl.fcntl(copy, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)
        return os.dup(copy.fileno())


def _access_of(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE


def _path_of(descriptor: int) -> str:
    """Return a path that opens the same file with an offset of its own."""
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_MOST_PATH_BYTES)).rstrip(b"\0"))
    return f"/proc/self/fd/{descriptor}"


def _shared_mappings() -> list[_Mapping]:
    with open("/proc/self/maps", "rb") as maps:
        rows = _SHARED_MAPPING.findall(b"\n" + maps.read())
    return [
        _Mapping(
            address=int(start, 16),
            size_bytes=int(end, 16) - int(start, 16),
            is_writable=write == b"w",
            offset=int(offset, 16),
            file=(os.makedev(int(major, 16), int(minor, 16)), int(inode)),
            path=os.fsdecode(path),
        )
        for start, end, write, offset, major, minor, inode, path in rows
    ]


def _make_mappings_private(descriptors: dict[int, os.stat_result]) -> None:
    """Map files copy-on-write, and copy what has no file. What is too large for that becomes read-only."""
    open_files = {(status.st_dev, status.st_ino): _path_of(descriptor) for descriptor, status in descriptors.items()}
    room_bytes = _LARGEST_COPIED_BYTES
    for mapping in sorted(_shared_mappings(), key=lambda mapping: mapping.size_bytes):
        if _is_a_device(mapping.path):
            call("mprotect", mapping.address, mapping.size_bytes, _PROT_NONE)
        elif not mapping.is_writable:
            continue
        elif os.path.isfile(path := open_files.get(mapping.file, mapping.path)):
            _map_privately(mapping, path)
        elif mapping.size_bytes <= room_bytes:
            room_bytes -= mapping.size_bytes
            _copy(mapping)
        else:
            _make_read_only(mapping)


def _is_a_device(path: str) -> bool:
    return path.startswith(("/dev/", "anon_inode:", "socket:", "/sys/")) and not path.startswith(_MEMORY_IN_DEV)


def _map_privately(mapping: _Mapping, path: str) -> None:
    _make_read_only(mapping)
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        _map_over(mapping, _MAP_NORESERVE, file.fileno(), mapping.offset)


def _copy(mapping: _Mapping) -> None:
    contents = ctypes.string_at(mapping.address, mapping.size_bytes)
    _map_over(mapping, mmap.MAP_ANONYMOUS, -1, 0)
    ctypes.memmove(mapping.address, contents, mapping.size_bytes)


def _map_over(mapping: _Mapping, flags: int, descriptor: int, offset: int) -> None:
    flags |= mmap.MAP_PRIVATE | _MAP_FIXED
    call("mmap", mapping.address, mapping.size_bytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset)


def _make_read_only(mapping: _Mapping) -> None:
    call("mprotect", mapping.address, mapping.size_bytes, mmap.PROT_READ)
