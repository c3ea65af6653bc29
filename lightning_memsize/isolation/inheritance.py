"""This module replaces the open files, sockets and shared memory through which a process could still reach out.

The kernel's restrictions apply only to what is opened later, so whatever was open before has to be replaced. That is
needed after a fork, and when a process gives up some of its access. A descriptor is replaced under its own number and
never just closed, since the user's objects still hold that number.

Windows has no `fcntl`, so other modules import this one only inside the functions that need it.
"""

import fcntl
import os
import socket
import stat
import sys
import tempfile
from collections.abc import Callable, Container
from contextlib import suppress

from lightning_memsize.isolation import macos, shared_mappings
from lightning_memsize.units import MIB

_LARGEST_COPIED_FILE_BYTES = 64 * MIB
_LAST_STANDARD_STREAM = 2


def stop_sharing_with_parent(kept_descriptors: Container[int]) -> None:
    """In a fork, replace all shared memory, and every descriptor but the kept ones.

    A file or folder that is open for reading is opened anew, so that reading it does not move the parent's offset. A
    file that is open for writing becomes a private copy. Sockets, pipes, standard streams and all devices but
    /dev/urandom become the null device.
    """
    descriptors = _open_descriptors()
    if sys.platform == "linux":
        open_file_paths = {}
        for descriptor, status in descriptors.items():
            open_file_paths[status.st_dev, status.st_ino] = _path_to_reopen(descriptor)
        shared_mappings.make_all_private(open_file_paths)
    null_device = os.open(os.devnull, os.O_RDWR)
    for descriptor, status in descriptors.items():
        if descriptor in kept_descriptors:
            continue
        try:
            _replace(descriptor, _open_private_version(descriptor, status))
        except OSError:
            os.dup2(null_device, descriptor, inheritable=os.get_inheritable(descriptor))
    # In a process that was started without its standard streams, the null device has become one of them, and stays.
    if not _is_standard_stream(null_device):
        os.close(null_device)


def disconnect_sockets() -> None:
    """Replace each socket that leads to an address with the null device. Nameless pairs between our processes stay."""
    for descriptor, status in _open_descriptors().items():
        if _is_standard_stream(descriptor) or not stat.S_ISSOCK(status.st_mode):
            continue
        if _can_reach_an_address(descriptor):
            _replace(descriptor, os.open(os.devnull, os.O_RDWR))


def _can_reach_an_address(descriptor: int) -> bool:
    """Tell whether a socket is anything but a Unix socket that is connected to a nameless peer."""
    was_blocking = os.get_blocking(descriptor)
    with socket.socket(fileno=os.dup(descriptor)) as duplicate:
        # With a default timeout, making the socket object has just switched blocking off for both descriptors.
        os.set_blocking(descriptor, was_blocking)
        try:
            return duplicate.family != socket.AF_UNIX or bool(duplicate.getpeername())
        except OSError:  # The socket is not connected, and could still send to any address.
            return True


def redirect_open_files(path_to_write: Callable[[str], str]) -> None:
    """On Linux, keep the files that are open or mapped for writing from changing any further.

    Each open file moves to where writes to its path go now, and each mapping of a file becomes private.

    Args:
        path_to_write: A function that returns where writes to a path go, after copying the file there.
    """
    if sys.platform != "linux":
        return
    for descriptor, status in _open_descriptors().items():
        is_named_file = stat.S_ISREG(status.st_mode) and status.st_nlink > 0
        if _is_standard_stream(descriptor) or not is_named_file:
            continue
        if _access_mode_of(descriptor) == os.O_RDONLY:
            continue
        path = os.readlink(_path_to_reopen(descriptor))
        try:
            if path_to_write(path) != path:
                # `os.open` is redirected, so this opens the copy.
                _replace(descriptor, os.open(path, fcntl.fcntl(descriptor, fcntl.F_GETFL)))
        except OSError:
            _replace(descriptor, _open_private_copy(descriptor, status))
    shared_mappings.make_named_files_private()


def _open_descriptors() -> dict[int, os.stat_result]:
    """Return each open descriptor of this process, with its status."""
    listing_folder = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
    statuses = {}
    for descriptor in map(int, os.listdir(listing_folder)):
        with suppress(OSError):  # The descriptor that was used for this listing is closed by now.
            statuses[descriptor] = os.fstat(descriptor)
    return statuses


def _replace(descriptor: int, replacement: int) -> None:
    """Move `replacement` to the number of `descriptor`. A regular file takes over the offset too."""
    try:
        if stat.S_ISREG(os.fstat(replacement).st_mode):
            offset = os.lseek(descriptor, 0, os.SEEK_CUR)
            os.lseek(replacement, offset, os.SEEK_SET)
        os.dup2(replacement, descriptor, inheritable=os.get_inheritable(descriptor))
    finally:
        os.close(replacement)


def _open_private_version(descriptor: int, status: os.stat_result) -> int:
    """Return a new descriptor for a file, a folder or /dev/urandom, through which nothing real can be changed.

    Raises:
        OSError: For a socket, a pipe, any other device or a standard stream.
    """
    is_urandom = stat.S_ISCHR(status.st_mode) and status.st_rdev == os.stat("/dev/urandom").st_rdev
    can_be_reopened = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode) or is_urandom
    if _is_standard_stream(descriptor) or not can_be_reopened:
        raise OSError("it cannot be opened a second time")
    if is_urandom or _access_mode_of(descriptor) == os.O_RDONLY:
        return os.open(_path_to_reopen(descriptor), os.O_RDONLY)
    return _open_private_copy(descriptor, status)


def _open_private_copy(descriptor: int, status: os.stat_result) -> int:
    """Return a descriptor for a temporary copy of a file that is open for writing.

    The copy accepts writes, since HDF5 crashes if one fails. The copy of a write-only file has the same size but not
    the contents. A readable file that is too large to copy is opened for reading instead.
    """
    is_readable = _access_mode_of(descriptor) == os.O_RDWR
    if is_readable and status.st_size > _LARGEST_COPIED_FILE_BYTES:
        return os.open(_path_to_reopen(descriptor), os.O_RDONLY)
    with tempfile.TemporaryFile(buffering=0) as copy:
        if is_readable:
            copy.write(os.pread(descriptor, status.st_size, 0))
        else:
            copy.truncate(status.st_size)
        append_flag = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
        fcntl.fcntl(copy, fcntl.F_SETFL, append_flag)
        return os.dup(copy.fileno())


def _is_standard_stream(descriptor: int) -> bool:
    return descriptor <= _LAST_STANDARD_STREAM


def _access_mode_of(descriptor: int) -> int:
    """Return O_RDONLY, O_WRONLY or O_RDWR."""
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE


def _path_to_reopen(descriptor: int) -> str:
    """Return a path that opens the same file with an offset of its own."""
    if sys.platform == "darwin":
        return macos.path_of(descriptor)
    return f"/proc/self/fd/{descriptor}"
