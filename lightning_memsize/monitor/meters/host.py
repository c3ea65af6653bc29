"""What the process and its loader workers take of the host's memory together, with each shared page counted once.

Pages of mapped files are left out, since the kernel drops those when it needs room. So reading through a memory-mapped
dataset is no growth.
"""

import multiprocessing
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from lightning_memsize.inputs.host_memory import read_counters
from lightning_memsize.units import KIB

_STATUS = Path("/proc/self/status")


class HostUse(NamedTuple):
    """One reading of a rank's host memory."""

    main_bytes: int
    """What the process has, including the pages that it shares with its workers."""
    worker_bytes: int
    """What the workers add to that."""

    @property
    def total_bytes(self) -> int:
        return self.main_bytes + self.worker_bytes


class HostUseReader:
    """Takes reading after reading, and repeats the last while a process without workers has kept its size.

    `rss_bytes` returns that size, or zero where the system does not tell. It takes a tenth of a reading's time.
    """

    def __init__(self, rss_bytes: Callable[[], int]) -> None:
        self._rss_bytes = rss_bytes
        self._latest = HostUse(0, 0)
        self._latest_rss_bytes = 0

    def read(self) -> HostUse:
        rss_bytes = self._rss_bytes()
        has_kept_its_size = rss_bytes and rss_bytes == self._latest_rss_bytes
        has_workers = self._latest.worker_bytes or multiprocessing.active_children()
        if has_workers or not has_kept_its_size:
            self._latest = read_host_use()
            self._latest_rss_bytes = rss_bytes
        return self._latest


def read_host_use() -> HostUse:
    """Read it now. With workers, the kernel walks every page of each process, which takes milliseconds for a GiB."""
    # The ranks that Lightning starts are children too, but not those of `multiprocessing`.
    worker_pids = [child.pid for child in multiprocessing.active_children() if child.pid is not None]
    main_bytes = _resident_bytes()
    if not worker_pids:
        return HostUse(main_bytes, worker_bytes=0)

    shares = [_proportional_bytes("self"), *map(_proportional_bytes, worker_pids)]
    if shares[0] is None:
        worker_bytes = sum(map(_unique_bytes, worker_pids))
    else:
        # A worker that has just ended has no share.
        worker_bytes = sum(share or 0 for share in shares) - main_bytes
    return HostUse(main_bytes, max(worker_bytes, 0))


def _resident_bytes() -> int:
    counters = read_counters(_STATUS, "Rss")
    if "RssAnon" not in counters:
        return int(psutil.Process().memory_info().rss)
    return (counters["RssAnon"] + counters["RssShmem"]) * KIB


def _proportional_bytes(process: int | str) -> int | None:
    """Return a process's memory with each page divided among those that share it, which Linux tells from 5.3."""
    counters = read_counters(Path(f"/proc/{process}/smaps_rollup"), "Pss_")
    if "Pss_Anon" not in counters:
        return None
    return (counters["Pss_Anon"] + counters["Pss_Shmem"]) * KIB


def _unique_bytes(pid: int) -> int:
    """Return the memory that only this process has, or zero if the system does not tell."""
    try:
        return int(psutil.Process(pid).memory_full_info().uss)
    except psutil.Error:
        return 0
