"""What the operating system tells about this process's resident memory (RSS). Nothing here changes any of it."""

import mmap
import os
import sys
from contextlib import ExitStack, suppress
from io import FileIO

import psutil

from lightning_memsize.units import KIB

if sys.platform != "win32":
    import resource


class RssCounters:
    """Reads the size of the process, its page faults, and the kernel's high-water mark of its size.

    The counters are read several times in every step, so the /proc files stay open and getrusage is preferred to them.
    Where /proc is missing, the size comes from psutil.
    """

    def __init__(self) -> None:
        self._files = ExitStack()
        self._status = self._open("status")
        self._statm = self._open("statm")
        self._process: psutil.Process | None = None
        if self._statm is None:
            with suppress(psutil.Error, OSError):
                self._process = psutil.Process()
        # The mark as it was last read from /proc/self/status, and the count of page faults at that time.
        self._status_faults: int | None = None
        self._status_mark_bytes = 0
        # On Linux, ru_maxrss is the mark, but never below what the process had before it ran exec.
        usage_bytes, _ = self._usage()
        self._inherited_bytes = 0
        """The value of ru_maxrss, if that stems from before exec. Only a higher value is this process's own mark."""
        if self._status is not None and usage_bytes > self._read_mark_bytes():
            self._inherited_bytes = usage_bytes

    def _open(self, name: str) -> FileIO | None:
        # Only Linux has these files, and sandboxes withhold some.
        with suppress(OSError):
            return self._files.enter_context(FileIO(f"/proc/self/{name}"))
        return None

    def current_bytes(self) -> int:
        """Return resident memory now, or zero where the system does not tell."""
        if self._statm is not None:
            resident_pages = int(_text_of(self._statm).split()[1])
            return resident_pages * mmap.PAGESIZE
        if self._process is not None:
            with suppress(psutil.Error, OSError):
                return self._process.memory_info().rss
        return 0

    def faults(self) -> int | None:
        """Return the count of page faults, where memory becomes resident only through them and they are counted."""
        if self._statm is None:
            return None
        return self._usage()[1]

    def mark_bytes(self) -> int:
        """Return the kernel's high-water mark, which is the highest size in the life of the process."""
        usage_bytes, faults = self._usage()
        if usage_bytes > self._inherited_bytes:
            return usage_bytes
        # The file is slower to read, and its mark cannot have risen without a page fault.
        if faults is None or faults != self._status_faults:
            self._status_faults = faults
            self._status_mark_bytes = self._read_mark_bytes() or usage_bytes
        return self._status_mark_bytes

    def close(self) -> None:
        """Close the /proc files."""
        self._files.close()

    def _read_mark_bytes(self) -> int:
        """Return the mark from /proc/self/status, or zero where that file is missing or does not have it."""
        if self._status is None:
            return 0
        _, field_name, text_after = _text_of(self._status).partition(b"VmHWM:")
        if not field_name:
            return 0
        mark_kib = int(text_after.split(maxsplit=1)[0])
        return mark_kib * KIB

    def _usage(self) -> tuple[int, int | None]:
        """Return ru_maxrss in bytes, or its counterpart on Windows, and the count of page faults if there is one."""
        if sys.platform == "win32":
            if self._process is None:
                return 0, None
            return self._process.memory_info().peak_wset, None
        usage = resource.getrusage(resource.RUSAGE_SELF)
        # getrusage(2): bytes on macOS, KiB elsewhere.
        unit_bytes = 1 if sys.platform == "darwin" else KIB
        # Any process has had faults, so a count of zero comes from a sandbox that keeps none.
        faults = (usage.ru_minflt + usage.ru_majflt) or None
        return usage.ru_maxrss * unit_bytes, faults


def _text_of(file: FileIO) -> bytes:
    # Two threads read the file, so neither may depend on its position.
    return os.pread(file.fileno(), 8192, 0)
