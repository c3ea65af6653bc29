"""The process's resident memory (RSS), and its high-water mark where the kernel keeps one that can be reset."""

from __future__ import annotations

import mmap
import sys
from contextlib import ExitStack, suppress
from io import FileIO

from lightning_memsize.units import KIB


class ProcessMemory:
    """Keeps its /proc files open, since opening one costs several times as much as reading it."""

    def __init__(self, *, reset_peaks: bool) -> None:
        self._files = ExitStack()
        self._status = self._open("status", "r")
        self._statm = self._open("statm", "r")
        self._clear_refs = self._open("clear_refs", "w") if reset_peaks else None
        self._highest_bytes = 0
        self._floor_bytes = self._kernel_mark_bytes()

    def _open(self, name: str, mode: str) -> FileIO | None:
        # Only Linux has these files, and sandboxes withhold some.
        with suppress(OSError):
            return self._files.enter_context(FileIO(f"/proc/self/{name}", mode))
        return None

    def current_bytes(self) -> int:
        """Zero where the system does not tell."""
        if self._statm is None:
            return 0
        self._statm.seek(0)
        return int(self._statm.read(256).split()[1]) * mmap.PAGESIZE

    def restart(self) -> int:
        """Begin a new high-water mark at the current size, and return that."""
        if self._clear_refs is not None:
            try:
                self._clear_refs.write(b"5")  # proc(5), /proc/pid/clear_refs
            except OSError:
                self._clear_refs = None
        if self._clear_refs is not None:
            self._floor_bytes = 0
        return self.current_bytes()

    def high_bytes(self) -> int:
        """The high-water mark if it rose since the last call or `restart`, and otherwise the current size."""
        mark_bytes = self._kernel_mark_bytes()
        high_bytes = mark_bytes if mark_bytes > self._floor_bytes else self.current_bytes()
        self._floor_bytes = mark_bytes
        self._highest_bytes = max(self._highest_bytes, high_bytes)
        return high_bytes

    def highest_bytes(self) -> int:
        """The highest size seen since `forget`."""
        return max(self._highest_bytes, self.current_bytes()) or _lifetime_peak_bytes()

    def forget(self) -> None:
        self._highest_bytes = 0

    def close(self) -> None:
        self._files.close()

    def _kernel_mark_bytes(self) -> int:
        if self._status is None:
            return 0
        self._status.seek(0)
        _, found, rest = self._status.read(8192).partition(b"VmHWM:")
        return int(rest.split(None, 1)[0]) * KIB if found else 0


def _lifetime_peak_bytes() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    # getrusage(2): bytes on macOS, KiB elsewhere.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else KIB)
