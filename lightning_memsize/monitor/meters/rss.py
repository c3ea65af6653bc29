"""The process's resident memory (RSS), and its high-water mark where the kernel keeps one that can be reset."""

import mmap
import sys
from contextlib import ExitStack, suppress
from io import FileIO

from lightning_memsize.units import KIB

if sys.platform != "win32":
    import resource


class ProcessMemory:
    """Read several times in every step, so it keeps its /proc files open and prefers getrusage to them."""

    def __init__(self, *, reset_peaks: bool) -> None:
        self._files = ExitStack()
        self._status = self._open("status", "r")
        self._statm = self._open("statm", "r")
        self._clear_refs = self._open("clear_refs", "w") if reset_peaks else None
        self._highest_bytes = 0
        self._faults = -1
        self._reset_mark()
        # ru_maxrss is the mark, but never below what the parent process had, and no reset lowers that.
        self._inherited_bytes, _ = _usage()
        self._mark_bytes = self._read_mark_bytes()

    def _open(self, name: str, mode: str) -> FileIO | None:
        # Only Linux has these files, and sandboxes withhold some.
        with suppress(OSError):
            return self._files.enter_context(FileIO(f"/proc/self/{name}", mode))
        return None

    def _reset_mark(self) -> bool:
        if self._clear_refs is not None:
            try:
                self._clear_refs.write(b"5")  # Effect.PEAK_RESETS; see proc(5), /proc/pid/clear_refs
            except OSError:
                self._clear_refs = None
        return self._clear_refs is not None

    def current_bytes(self) -> int:
        """Resident memory now, or zero where the system does not tell."""
        if self._statm is None:
            return 0
        self._statm.seek(0)
        return int(self._statm.read(256).split()[1]) * mmap.PAGESIZE

    def restart(self) -> int:
        """Begin a new high-water mark at the current size if that is allowed, and return the current size."""
        if not self._reset_mark():
            return self.current_bytes()
        mark_bytes, self._faults = _usage()
        self._mark_bytes = mark_bytes if mark_bytes > self._inherited_bytes else self.current_bytes()
        return self._mark_bytes

    def new_high_bytes(self) -> int:
        """The high-water mark if it has risen since the last call or `restart`, and otherwise zero."""
        mark_bytes, faults = _usage()
        if mark_bytes <= self._inherited_bytes:
            # Memory becomes resident only through a page fault.
            mark_bytes = self._read_mark_bytes() if faults != self._faults else 0
        self._faults = faults
        if mark_bytes <= self._mark_bytes:
            return 0
        self._mark_bytes = mark_bytes
        self._highest_bytes = max(self._highest_bytes, mark_bytes)
        return mark_bytes

    def highest_bytes(self) -> int:
        """The highest size seen since `forget`. Without /proc, the highest in the life of the process."""
        return max(self._highest_bytes, self.current_bytes() or _usage()[0])

    def forget(self) -> None:
        self._highest_bytes = 0

    def close(self) -> None:
        self._files.close()

    def _read_mark_bytes(self) -> int:
        if self._status is None:
            return 0
        self._status.seek(0)
        _, found, rest = self._status.read(8192).partition(b"VmHWM:")
        return int(rest.split(None, 1)[0]) * KIB if found else 0


def _usage() -> tuple[int, int]:
    """ru_maxrss in bytes, and the count of page faults."""
    if sys.platform == "win32":
        return 0, 0
    usage = resource.getrusage(resource.RUSAGE_SELF)
    # getrusage(2): bytes on macOS, KiB elsewhere.
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else KIB), usage.ru_minflt
