import sys

import psutil
import pytest

from lightning_memsize.inputs.host_memory import HostMemory, host_memory, linux_memory, ranks_on_this_machine
from lightning_memsize.units import GIB

MACHINE = HostMemory(64 * GIB, 40 * GIB)
V2 = "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "40 36 0:36 {} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n41 36 0:37 / /cpu rw - cgroup cgroup rw,cpu"


@pytest.fixture
def read_gib(tmp_path):
    def read(cgroup, mountinfo, groups):
        files = {"proc/self/cgroup": cgroup, "proc/self/mountinfo": mountinfo}
        files |= {f"sys/fs/cgroup/{name}": text for name, text in groups.items()}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tuple(size / GIB for size in linux_memory(MACHINE, tmp_path))

    return read


def test_no_control_groups(read_gib):
    assert read_gib("", "", {}) == (64, 40)


@pytest.mark.parametrize(
    ("limit", "expected"), [("max", (64, 40)), (8 * GIB, (8, 5)), (60 * GIB, (60, 40)), (GIB, (1, 0))]
)
def test_a_v2_container(read_gib, limit, expected):
    assert read_gib("0::/", V2, {"memory.max": limit, "memory.current": 3 * GIB}) == expected


def test_page_cache_is_available_but_shared_memory_and_mapped_code_are_not(read_gib):
    stat = f"file {7 * GIB}\nshmem {2 * GIB}\nfile_mapped {GIB}\ninactive_file {2 * GIB}\nactive_file {3 * GIB}"
    assert read_gib("0::/", V2, {"memory.max": 8 * GIB, "memory.current": 8 * GIB, "memory.stat": stat}) == (8, 4)


def test_the_tightest_ancestor_counts_with_its_other_children(read_gib):
    groups = {
        "slurm/memory.max": 32 * GIB,
        "slurm/memory.current": 30 * GIB,
        "slurm/job/memory.max": 16 * GIB,
        "slurm/job/memory.current": GIB,
        "slurm/job/step/memory.max": "max",
    }
    assert read_gib("0::/slurm/job/step", V2, groups) == (16, 2)


@pytest.mark.parametrize(("mounted", "folder"), [("/", "my jobs/a/"), (r"/my\040jobs", "a/"), ("/elsewhere", "")])
def test_v1_wherever_the_group_is_mounted(read_gib, mounted, folder):
    groups = {
        f"memory/{folder}memory.limit_in_bytes": 4 * GIB,
        f"memory/{folder}memory.usage_in_bytes": 3 * GIB,
        f"memory/{folder}memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
    }
    assert read_gib("5:cpu:/\n4:memory:/my jobs/a\n0::/", V1.format(mounted), groups) == (4, 2)


@pytest.mark.parametrize(("inherited", "expected"), [(2**63 - 4096, (64, 40)), (6 * GIB, (6, 5))])
def test_v1_without_a_limit_of_its_own(read_gib, inherited, expected):
    groups = {
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "memory/memory.usage_in_bytes": GIB,
        "memory/memory.stat": f"hierarchical_memory_limit {inherited}",
    }
    assert read_gib("4:memory:/", V1.format("/"), groups) == expected


def test_this_machine():
    memory = host_memory()
    assert 0 < memory.available_bytes < memory.total_bytes <= psutil.virtual_memory().total


def test_other_systems_are_read_through_psutil(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    memory = host_memory()
    assert 0 < memory.available_bytes < memory.total_bytes == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("tasks", "node", "devices", "world_size", "expected"),
    [
        ("4(x2),3", "1", 1, 11, 4),
        ("4(x2),3", "2", 1, 11, 3),
        ("8", "0", 1, 1, 1),
        ("1(x2)", "0", 4, 8, 4),
        ("", "", 2, 2, 2),
    ],
)
def test_slurms_tasks_on_one_node_share_its_memory(monkeypatch, tasks, node, devices, world_size, expected):
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", tasks)
    monkeypatch.setenv("SLURM_NODEID", node)
    assert ranks_on_this_machine(devices, world_size) == expected
