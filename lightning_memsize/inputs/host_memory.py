"""This module tells how much of the host's memory this process may use.

That is the machine's memory, or less under a `ulimit` or a control group, as in containers and Slurm jobs.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from lightning_memsize.units import KIB, MIB

_SHARED_MEMORY_FOLDER = "/dev/shm"
# The limits of `ulimit -v` and `ulimit -d` in /proc/self/limits, each with the line of /proc/self/status that counts
# against it.
_PROCESS_LIMITS = {"Max address space": "VmSize", "Max data size": "VmData"}
# The file system types of the two versions of control groups.
_CGROUP_V1 = "cgroup"
_CGROUP_V2 = "cgroup2"
_SLURM_VARIABLES = ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")


class HostMemory(NamedTuple):
    """The host's memory, or the part of it that a limit allows."""

    total_bytes: int
    available_bytes: int
    """What can still be allocated without swapping. Page cache that the kernel would drop counts as available."""


def host_memory() -> HostMemory:
    """Return the memory that this process may use. Limits are followed only on Linux."""
    memory = psutil.virtual_memory()
    machine = HostMemory(memory.total, memory.available)
    if sys.platform == "linux":
        return linux_memory(machine, Path("/"))
    return machine


def shared_memory_bytes() -> int | None:
    """Return what is free in /dev/shm, or None if the system has no such folder."""
    if not os.path.isdir(_SHARED_MEMORY_FOLDER):
        return None
    return shutil.disk_usage(_SHARED_MEMORY_FOLDER).free


def slurm_limit_bytes() -> int | None:
    """Return the memory that this Slurm job has on this machine, if it has a limit.

    Some clusters enforce that by watching the job's processes, and not by a control group.
    """
    per_node, per_cpu, cpus = (os.environ.get(f"SLURM_{name}", "") for name in _SLURM_VARIABLES)
    limit_mib = 0
    if per_node.isdecimal():
        limit_mib = int(per_node)
    elif per_cpu.isdecimal() and cpus.isdecimal():
        limit_mib = int(per_cpu) * int(cpus)
    # Slurm's own zero stands for all of the machine.
    return limit_mib * MIB or None


def ranks_on_this_machine(devices: int, world_size: int) -> int:
    """Return how many of a run's ranks share this machine's RAM.

    That is the Trainer's number of `devices`, unless Slurm shows each of several tasks only its own GPU.
    """
    # "4(x2),3" says that the first two nodes have four tasks each, and the third has three.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks_by_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    if not node.isdecimal() or int(node) >= len(tasks_by_node):
        return devices
    return max(devices, min(tasks_by_node[int(node)], world_size))


def linux_memory(machine: HostMemory, root: Path) -> HostMemory:
    """Return the tightest of the machine, the process's own limits and its control groups, by the files in `root`."""
    limits = [machine, *_process_limits(root)]
    for folder in _cgroup_folders(root):
        if (limit := _cgroup_limit(folder)) is not None:
            limits.append(limit)
    return HostMemory(
        total_bytes=min(limit.total_bytes for limit in limits),
        available_bytes=min(limit.available_bytes for limit in limits),
    )


def _process_limits(root: Path) -> Iterator[HostMemory]:
    """Yield the limits of `ulimit -v` and `ulimit -d`, those that are set."""
    table = _read_text(root / "proc/self/limits")
    for limit_name, counter_name in _PROCESS_LIMITS.items():
        if match := re.search(rf"^{limit_name}\s+(\d+)", table, re.MULTILINE):
            limit_bytes = int(match[1])
            used_bytes = read_counters(root / "proc/self/status")[counter_name] * KIB
            yield HostMemory(limit_bytes, max(limit_bytes - used_bytes, 0))


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Yield the folders of this process's memory control group and of its ancestors, as far up as they are mounted."""
    group_by_filesystem = _own_cgroups(root)
    for line in _read_text(root / "proc/self/mountinfo").splitlines():
        # A line reads "id parent device root mount-point ... - type source options".
        mount_fields, _, filesystem_fields = line.partition(" - ")
        filesystem, *_, options = filesystem_fields.split(" ")
        if filesystem not in group_by_filesystem:
            continue
        if filesystem == _CGROUP_V1 and "memory" not in options.split(","):
            continue
        mounted_group, mount_point = map(_unescaped, mount_fields.split(" ")[3:5])
        group = group_by_filesystem[filesystem]
        if group.is_relative_to(mounted_group):
            below_mount = group.relative_to(mounted_group)
        else:
            # A container often sees only its own group, mounted as the root, while the path is still the host's.
            below_mount = PurePosixPath()
        for path in (below_mount, *below_mount.parents):
            yield root / mount_point.lstrip("/") / path


def _own_cgroups(root: Path) -> dict[str, PurePosixPath]:
    """Return the path of this process's memory control group in each version of control groups that has one."""
    group_by_filesystem = {}
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            group_by_filesystem[_CGROUP_V2] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            group_by_filesystem[_CGROUP_V1] = PurePosixPath(path)
    return group_by_filesystem


def _cgroup_limit(folder: Path) -> HostMemory | None:
    """Return a control group's limit, if it has one. Names are from Linux's cgroup-v2.rst and cgroup-v1/memory.rst."""
    # Above "memory.high" the kernel does not kill, but stalls the group for as long as it stays there.
    limit_texts = [_read_text(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
    limits = [int(text) for text in limit_texts if text.isdigit()]
    if not limits:
        return None
    used_text = _read_text(folder / "memory.current") or _read_text(folder / "memory.usage_in_bytes")
    used_bytes = int(used_text) if used_text else 0
    counters = read_counters(folder / "memory.stat")

    limit_bytes = min(limits)
    # In v1 this is the only sign of a limit on an ancestor that is not mounted.
    if "hierarchical_memory_limit" in counters:
        limit_bytes = min(limit_bytes, counters["hierarchical_memory_limit"])
    droppable_bytes = min(_droppable_cache_bytes(counters), used_bytes)
    return HostMemory(limit_bytes, max(limit_bytes - used_bytes + droppable_bytes, 0))


def _droppable_cache_bytes(counters: dict[str, int]) -> int:
    """Return the page cache that the kernel would drop to make room, from the counters of a group's memory.stat."""
    # In v1, only the counters named "total_" include the groups below this one.
    inactive_bytes = counters.get("total_inactive_file", counters.get("inactive_file", 0))
    active_bytes = counters.get("total_active_file", counters.get("active_file", 0))
    mapped_bytes = counters.get("total_mapped_file", counters.get("file_mapped", 0))
    # Mapped files are mostly the libraries that are running, which would be read straight back in.
    return inactive_bytes + max(active_bytes - mapped_bytes, 0)


def read_counters(path: Path, prefix: str = "") -> dict[str, int]:
    """Return the numbers of a file whose lines read "name 123" or "name: 123 kB", for the names with this prefix."""
    pairs = re.findall(rf"\n({prefix}\w+):?\s+(\d+)", "\n" + _read_text(path))
    return {name: int(value) for name, value in pairs}


def _unescaped(field: str) -> str:
    """Return a field of mountinfo as plain text. The kernel writes spaces and backslashes there in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_text(path: Path) -> str:
    """Return a file's text, or "" if it is absent or closed to us, which depends on the kernel and the container."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
