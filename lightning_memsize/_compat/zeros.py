"""Mappings of zeros, such as the one that hollow storages point at. A mapping takes address space, and no memory."""

import ctypes
import mmap
import sys
import tempfile
from contextlib import suppress

_FSCTL_SET_SPARSE = 0x900C4  # winioctl.h
_LINUX_MAP_NORESERVE = 0x4000  # asm-generic/mman.h
# The file descriptor that asks `mmap` for a mapping without a file.
_ANONYMOUS = -1


def map_zeros(size_bytes: int, *, writable: bool = False) -> mmap.mmap:
    """Map zeros, which may be more than the machine's memory. A page takes memory once it is written to."""
    if hasattr(mmap, "MAP_PRIVATE"):
        protection = mmap.PROT_READ
        if writable:
            protection |= mmap.PROT_WRITE
        return mmap.mmap(_ANONYMOUS, size_bytes, flags=_private_mapping_flags(), prot=protection)

    # Windows charges all of an anonymous mapping against RAM and the paging file, and nothing for one of a file.
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    with suppress(OSError):
        return _map_sparse_file(size_bytes, access)
    return mmap.mmap(_ANONYMOUS, size_bytes, access=access)


def _private_mapping_flags() -> int:
    """Return the flags of a private mapping for which, where the system allows it, no swap space is set aside."""
    if hasattr(mmap, "MAP_NORESERVE"):
        return mmap.MAP_PRIVATE | mmap.MAP_NORESERVE
    if sys.platform == "linux":
        # Older releases of Python do not have the constant.
        return mmap.MAP_PRIVATE | _LINUX_MAP_NORESERVE
    return mmap.MAP_PRIVATE


def _map_sparse_file(size_bytes: int, access: int) -> mmap.mmap:
    """Map a temporary file of zeros that takes no room on disk, or raise OSError."""
    with tempfile.TemporaryFile(buffering=0) as file:
        _make_sparse(file.fileno())
        file.seek(size_bytes - 1)  # `truncate` would write the zeros out.
        file.write(b"\0")
        return mmap.mmap(file.fileno(), size_bytes, access=access)


def _make_sparse(descriptor: int) -> None:
    """Have the unwritten parts of a file take no room on disk, or raise OSError, as on FAT.

    Only Windows has to be asked for that.
    """
    if sys.platform == "win32":
        import msvcrt

        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        returned_bytes = ctypes.c_ulong()
        device_io_control = ctypes.WinDLL("kernel32").DeviceIoControl
        succeeded = device_io_control(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(returned_bytes), None)
        if not succeeded:
            raise OSError("the temporary folder has no sparse files")
