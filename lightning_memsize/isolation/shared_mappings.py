"""This module replaces a Linux process's shared memory mappings, so that its writes reach no file and no other process.

Each mapping is replaced at its own address, since the user's arrays and tensors still point there.
"""

import ctypes
import mmap
import os
import re
from contextlib import suppress
from typing import NamedTuple

from lightning_memsize.isolation.linux import call_libc
from lightning_memsize.units import MIB

# The most memory that is copied, over all the mappings that have no file.
_COPY_BUDGET_BYTES = 64 * MIB
# From include/uapi/asm-generic/mman{,-common}.h.
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_PROT_NONE = 0
# A mapping of one of these may be a device's registers or queues.
_DEVICE_PREFIXES = ("/dev/", "anon_inode:", "socket:", "/sys/")
# Only these entries of /dev are plain memory.
_PLAIN_MEMORY_PREFIXES = ("/dev/zero", "/dev/shm/", "/dev/hugepages/")
# A line of /proc/self/maps whose permissions end in "s", for shared. The fields are those of proc_pid_maps(5):
#   start-end                 perms offset   major:minor inode  path
#   7f2c4a1ff000-7f2c4a200000 rw-s  00000000 08:01       131090 /data/tokens.bin
_SHARED_MAPPING_LINE = re.compile(rb"\n(\w+)-(\w+) .(.).s (\w+) (\w+):(\w+) (\d+) *(.*)")


class _Mapping(NamedTuple):
    """One shared mapping of this process."""

    address: int
    size_bytes: int
    is_writable: bool
    file_offset: int
    file_id: tuple[int, int]
    """The device number and the inode of what is mapped."""
    path: str


def make_all_private(open_file_paths: dict[tuple[int, int], str]) -> None:
    """Replace every shared mapping through which this process could change something.

    A device's mapping becomes inaccessible, and a file's becomes copy-on-write. Mappings without a file are copied,
    the smallest first. Those that the budget does not cover become read-only.

    Args:
        open_file_paths: A path to each open file, by its device number and inode. That also reaches a deleted file.
    """
    budget_bytes = _COPY_BUDGET_BYTES
    for mapping in sorted(_shared_mappings(), key=lambda mapping: mapping.size_bytes):
        if _is_a_device(mapping.path):
            _protect(mapping, _PROT_NONE)
            continue
        if not mapping.is_writable:
            continue
        path = open_file_paths.get(mapping.file_id, mapping.path)
        if os.path.isfile(path):
            _map_copy_on_write(mapping, path)
        elif mapping.size_bytes <= budget_bytes:
            budget_bytes -= mapping.size_bytes
            _replace_with_copy(mapping)
        else:
            _protect(mapping, mmap.PROT_READ)


def make_named_files_private() -> None:
    """Map each writable file outside /dev copy-on-write. Memory that is shared with loader workers stays shared."""
    for mapping in _shared_mappings():
        is_named_file = os.path.isfile(mapping.path) and not mapping.path.startswith("/dev/")
        if mapping.is_writable and is_named_file:
            _map_copy_on_write(mapping, mapping.path)


def _shared_mappings() -> list[_Mapping]:
    with open("/proc/self/maps", "rb") as maps:
        rows = _SHARED_MAPPING_LINE.findall(b"\n" + maps.read())
    mappings = []
    for start, end, write_permission, offset, major, minor, inode, path in rows:
        device_number = os.makedev(int(major, 16), int(minor, 16))
        mapping = _Mapping(
            address=int(start, 16),
            size_bytes=int(end, 16) - int(start, 16),
            is_writable=write_permission == b"w",
            file_offset=int(offset, 16),
            file_id=(device_number, int(inode)),
            path=os.fsdecode(path),
        )
        mappings.append(mapping)
    return mappings


def _is_a_device(path: str) -> bool:
    return path.startswith(_DEVICE_PREFIXES) and not path.startswith(_PLAIN_MEMORY_PREFIXES)


def _map_copy_on_write(mapping: _Mapping, path: str) -> None:
    """Replace a mapping with a private one of the same file. If that fails, the mapping is left read-only."""
    _protect(mapping, mmap.PROT_READ)
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        _map_privately_over(mapping, _MAP_NORESERVE, file.fileno(), mapping.file_offset)


def _replace_with_copy(mapping: _Mapping) -> None:
    contents = ctypes.string_at(mapping.address, mapping.size_bytes)
    _map_privately_over(mapping, mmap.MAP_ANONYMOUS, descriptor=-1, offset=0)
    ctypes.memmove(mapping.address, contents, mapping.size_bytes)


def _map_privately_over(mapping: _Mapping, extra_flags: int, descriptor: int, offset: int) -> None:
    """Call `mmap` for a private, writable mapping that takes the place of this one."""
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | extra_flags
    call_libc("mmap", mapping.address, mapping.size_bytes, protection, flags, descriptor, offset)


def _protect(mapping: _Mapping, protection: int) -> None:
    call_libc("mprotect", mapping.address, mapping.size_bytes, protection)
