"""The read-only mapping of zeros that hollow storages point at. It takes address space, and no memory."""

import ctypes
import mmap
import sys
import tempfile
from contextlib import suppress

_FSCTL_SET_SPARSE = 0x900C4  # winioctl.h


def map_zeros(size_bytes: int) -> mmap.mmap:
    if hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    # Windows charges all of an anonymous mapping against RAM and the paging file, and nothing for one of a file.
    with suppress(OSError), tempfile.TemporaryFile(buffering=0) as file:
        _make_sparse(file.fileno())
        file.seek(size_bytes - 1)  # `truncate` would write the zeros out.
        file.write(b"\0")
        return mmap.mmap(file.fileno(), size_bytes, access=mmap.ACCESS_READ)
    return mmap.mmap(-1, size_bytes, access=mmap.ACCESS_READ)


def _make_sparse(descriptor: int) -> None:
    """Have a file's gaps take no room on disk, or raise OSError, as on FAT. Other systems do so unasked."""
    if sys.platform == "win32":
        import msvcrt

        handle, returned = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), ctypes.c_ulong()
        control = ctypes.WinDLL("kernel32").DeviceIoControl
        if not control(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(returned), None):
            raise OSError("the temporary folder has no sparse files")
