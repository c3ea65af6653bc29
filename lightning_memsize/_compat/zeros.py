"""Mappings of zeros, such as the one that hollow storages point at. They take address space, and no memory."""

import ctypes
import mmap
import sys
import tempfile
from contextlib import suppress

_FSCTL_SET_SPARSE = 0x900C4  # winioctl.h
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)  # asm-generic/mman.h


def map_zeros(size_bytes: int, *, writable: bool = False) -> mmap.mmap:
    """Map zeros, which may be more than the machine's memory. A page takes memory once it is written to."""
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    if hasattr(mmap, "MAP_PRIVATE"):
        protection = mmap.PROT_READ | mmap.PROT_WRITE if writable else mmap.PROT_READ
        return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE, prot=protection)
    # Windows charges all of an anonymous mapping against RAM and the paging file, and nothing for one of a file.
    with suppress(OSError), tempfile.TemporaryFile(buffering=0) as file:
        _make_sparse(file.fileno())
        file.seek(size_bytes - 1)  # `truncate` would write the zeros out.
        file.write(b"\0")
        return mmap.mmap(file.fileno(), size_bytes, access=access)
    return mmap.mmap(-1, size_bytes, access=access)


def _make_sparse(descriptor: int) -> None:
    """Have a file's gaps take no room on disk, or raise OSError, as on FAT. Other systems do so unasked."""
    if sys.platform == "win32":
        import msvcrt

        handle, returned = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), ctypes.c_ulong()
        control = ctypes.WinDLL("kernel32").DeviceIoControl
        if not control(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(returned), None):
            raise OSError("the temporary folder has no sparse files")
