"""How much memory this process may use: the machine's, or less under a control group (containers, Slurm)."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from lightning_memsize.units import KIB

_SHARED = "/dev/shm"


class HostMemory(NamedTuple):
    total_bytes: int
    available_bytes: int
    """What can still be allocated without swapping. Page cache that the kernel would drop counts as available."""


def host_memory() -> HostMemory:
    memory = psutil.virtual_memory()
    machine = HostMemory(memory.total, memory.available)
    return linux_memory(machine, Path("/")) if sys.platform == "linux" else machine


def linux_memory(machine: HostMemory, root: Path) -> HostMemory:
    """The tightest of the machine, the process's own limits and its control groups, from the files under `root`."""
    limits = [machine]
    limits += _own_limits(root)
    limits += [limit for group in _groups(root) if (limit := _group_memory(group)) is not None]
    return HostMemory(min(limit.total_bytes for limit in limits), min(limit.available_bytes for limit in limits))


def _own_limits(root: Path) -> Iterator[HostMemory]:
    """`ulimit -v` and `ulimit -d`."""
    for name, used in (("address space", "VmSize"), ("data size", "VmData")):
        if found := re.search(rf"^Max {name}\s+(\d+)", _text(root / "proc/self/limits"), re.M):
            used_bytes = _counters(root / "proc/self/status")[used] * KIB
            yield HostMemory(int(found[1]), max(int(found[1]) - used_bytes, 0))


def shared_memory_bytes() -> int | None:
    """What is free in /dev/shm, where the system has one."""
    return shutil.disk_usage(_SHARED).free if os.path.isdir(_SHARED) else None


def _groups(root: Path) -> Iterator[Path]:
    """The folders of this process's memory control group and of its ancestors, as far up as they are mounted."""
    paths = {}
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind not in paths or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        mounted, folder = (_unescaped(field) for field in mount.split(" ")[3:5])
        # A container often sees only its own group, mounted as the root, while the path is still the host's.
        inner = paths[kind].relative_to(mounted) if paths[kind].is_relative_to(mounted) else PurePosixPath()
        for group in (inner, *inner.parents):
            yield root / folder.lstrip("/") / group


def _group_memory(group: Path) -> HostMemory | None:
    """One group's limit, if it has one. Names are from the kernel's cgroup-v2.rst, or else cgroup-v1/memory.rst."""
    limit = _text(group / "memory.max") or _text(group / "memory.limit_in_bytes")
    if not limit.isdigit():
        return None
    used_bytes = int(_text(group / "memory.current") or _text(group / "memory.usage_in_bytes") or 0)
    stat = _counters(group / "memory.stat")
    # In v1 this is the only trace of a limit on an ancestor that is not mounted.
    limit_bytes = min(int(limit), stat.get("hierarchical_memory_limit", int(limit)))
    inactive_bytes = stat.get("total_inactive_file", stat.get("inactive_file", 0))
    active_bytes = stat.get("total_active_file", stat.get("active_file", 0))
    mapped_bytes = stat.get("total_mapped_file", stat.get("file_mapped", 0))
    # Mapped files are mostly the libraries that are running, which would be read straight back in.
    droppable_bytes = min(inactive_bytes + max(active_bytes - mapped_bytes, 0), used_bytes)
    return HostMemory(limit_bytes, max(limit_bytes - used_bytes + droppable_bytes, 0))


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", _text(path), re.M)}


def _unescaped(field: str) -> str:
    """A field of mountinfo as text. It writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _text(path: Path) -> str:
    """A file's text, or nothing if it is absent or closed to us, which depends on the kernel and the container."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
