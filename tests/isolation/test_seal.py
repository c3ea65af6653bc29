"""What the kernel refuses a sealed process, and what that process no longer shares with its parent.

The calls go through the C library or another program, where Python's redirection of writes does not see them.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_memsize import MemSizeCallback, is_rehearsing
from lightning_memsize.isolation import landlock, seal, seccomp
from lightning_memsize.isolation.access import Access
from lightning_memsize.isolation.sealed import run_sealed
from lightning_memsize.units import MIB
from tests.monitor.runs import Net, batches, trainer_with
from tests.plan.trainer.runs import memsize_warnings
from tests.witness import Witness

LIBC = ctypes.CDLL(None, use_errno=True)
AT_FDCWD = -100
WAIT_SECONDS = 60


@pytest.fixture(params=["landlock", "seccomp"])
def protection(request, monkeypatch):
    """On a kernel without Landlock, both runs are of seccomp alone."""
    if request.param == "seccomp":
        monkeypatch.setattr(landlock, "version", lambda: 0)
    return "landlock" if landlock.version() else "seccomp"


@pytest.fixture(params=["child", "grandchild"])
def sealed(request, protection):
    """Data is read in the first sealed process, and each rehearsal runs in a fork of that."""
    if request.param == "child":
        return run_sealed
    return lambda work: run_sealed(partial(run_sealed, work))


@pytest.fixture
def files():
    """Makes a few files in the working folder, and checks afterwards that nothing about them has changed."""
    Path("kept").write_text("precious")
    Path("other").write_text("other")
    Path("folder").mkdir()
    before = snapshot()
    yield
    assert snapshot() == before


def snapshot():
    """The time of the last change to an inode moves with its mode, owner, links and attributes too."""
    found = {}
    for path in (Path(), *Path().rglob("*")):
        status = path.lstat()
        contents = path.read_bytes() if path.is_file() else None
        found[path] = (status.st_mode, status.st_mtime_ns, status.st_ctime_ns, contents)
    return found


def error_of(name, *args):
    """Call the C library, and return the name of the error, or None."""
    if getattr(LIBC, name)(*args) == -1:
        return errno.errorcode[ctypes.get_errno()]
    return None


CHANGES = {
    "create": ("open", b"new", os.O_WRONLY | os.O_CREAT, 0o644),
    "create to read": ("open", b"new", os.O_RDONLY | os.O_CREAT, 0o644),
    "creat": ("creat", b"new", 0o644),
    "write": ("open", b"kept", os.O_WRONLY),
    "update": ("open", b"kept", os.O_RDWR),
    "append": ("openat", AT_FDCWD, b"kept", os.O_WRONLY | os.O_APPEND),
    "truncate on opening": ("open", b"kept", os.O_WRONLY | os.O_TRUNC),
    "truncate": ("truncate", b"kept", ctypes.c_long(0)),
    "rename": ("rename", b"kept", b"new"),
    "rename over another": ("renameat", AT_FDCWD, b"other", AT_FDCWD, b"kept"),
    "unlink": ("unlink", b"kept"),
    "unlinkat": ("unlinkat", AT_FDCWD, b"kept", 0),
    "mkdir": ("mkdir", b"new", 0o755),
    "mkdirat": ("mkdirat", AT_FDCWD, b"new", 0o755),
    "rmdir": ("rmdir", b"folder"),
    "link": ("link", b"kept", b"new"),
    "symlink": ("symlink", b"kept", b"new"),
    "symlinkat": ("symlinkat", b"kept", AT_FDCWD, b"new"),
    "mkfifo": ("mkfifo", b"new", 0o644),
}


def test_c_code_cannot_change_files(sealed, files):
    errors = sealed(lambda: {label: error_of(*call) for label, call in CHANGES.items()})
    assert errors == dict.fromkeys(CHANGES, "EACCES")
    assert sealed(seal.is_enforced)


@pytest.mark.parametrize("label", CHANGES)
def test_each_of_those_changes_works_without_a_seal(label):
    Path("kept").write_text("precious")
    Path("other").write_text("other")
    Path("folder").mkdir()
    name, *args = CHANGES[label]
    result = getattr(LIBC, name)(*args)
    assert result >= 0
    if result > 0:
        os.close(result)


def test_a_file_cannot_be_moved_or_linked_into_the_scratch_folder(sealed, files):
    def move():
        inside = os.path.join(tempfile.gettempdir(), "moved").encode()
        return error_of("rename", b"kept", inside), error_of("link", b"kept", inside)

    assert set(sealed(move)) <= {"EACCES", "EXDEV"}


def test_modes_owners_and_times_stay_as_they_are(sealed, files):
    """These calls report success, so that tools which copy or unpack files go on."""

    def change():
        descriptor = LIBC.open(b"kept", os.O_RDONLY)
        calls = (
            ("chmod", b"kept", 0o600),
            ("fchmod", descriptor, 0o600),
            ("fchmodat", AT_FDCWD, b"kept", 0o600, 0),
            ("chown", b"kept", os.getuid(), os.getgid()),
            ("fchown", descriptor, os.getuid(), os.getgid()),
            ("utime", b"kept", None),
            ("utimes", b"kept", None),
            ("futimens", descriptor, None),
            ("setxattr", b"kept", b"user.tag", b"x", ctypes.c_long(1), 0),
        )
        return {error_of(*call) for call in calls}

    assert sealed(change) == {None}


def test_another_program_reads_files_and_cannot_change_them(sealed, files):
    commands = ("echo x > new", "echo x >> kept", ": > kept", "mv kept new", "rm kept", "mkdir new", "rmdir folder")

    def run():
        subprocess.run("chmod 600 kept; touch kept", shell=True, stderr=subprocess.DEVNULL)
        succeeded = [command for command in commands if subprocess.run(command, shell=True).returncode == 0]
        return succeeded, subprocess.check_output(["cat", "kept"])

    assert sealed(run) == ([], b"precious")


def test_c_code_writes_temporary_files_only_under_landlock(sealed, protection):
    def create():
        return error_of("creat", os.path.join(os.environ["TMPDIR"], "new").encode(), 0o644)

    assert sealed(create) == {"landlock": None, "seccomp": "EACCES"}[protection]


def test_what_python_writes_is_read_back(sealed, files):
    def save():
        Path("folder/deep").mkdir()
        np.save("folder/deep/array.npy", np.arange(3))
        torch.save(torch.arange(3), "folder/tensor.pt")
        with open("kept", "a") as file:
            file.write(" and more")
        os.replace("kept", "moved")
        os.chmod("moved", 0o600)
        os.remove("other")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "file").write_text("temporary")
            temporary = Path(folder, "file").read_text()
        return {
            "names": sorted(os.listdir()),
            "moved": (Path("moved").read_text(), os.stat("moved").st_mode & 0o777),
            "saved": (np.load("folder/deep/array.npy").tolist(), torch.load("folder/tensor.pt").tolist()),
            "temporary": temporary,
        }

    assert sealed(save) == {
        "names": ["folder", "moved"],
        "moved": ("precious and more", 0o600),
        "saved": ([0, 1, 2], [0, 1, 2]),
        "temporary": "temporary",
    }


def test_a_folder_with_access_is_written_until_the_access_ends(protection):
    cache = Path("cache").resolve()
    cache.mkdir()

    def download():
        with open(cache / "open", "w", buffering=1) as still_open:
            still_open.write("real\n")
            (cache / "early").write_text("real")
            refused = [error_of("creat", b"outside", 0o644)]
            seal.end_access()
            still_open.write("made up\n")
        (cache / "late").write_text("made up")
        return [*refused, error_of("unlink", bytes(cache / "early"))]

    assert run_sealed(download, Access(folders=(str(cache),))) == ["EACCES", "EACCES"]
    assert {path.name: path.read_text() for path in cache.iterdir()} == {"early": "real", "open": "real\n"}
    assert os.listdir() == ["cache"]


def test_a_crash_leaves_no_core_file(protection):
    limits = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (limits[1], limits[1]))
    try:
        assert run_sealed(lambda: resource.getrlimit(resource.RLIMIT_CORE)) == (0, 0)
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, limits)


@pytest.fixture(params=["tcp", "unix"])
def listener(request):
    """Yields a listening socket, and its address as the C library takes it."""
    family = {"tcp": socket.AF_INET, "unix": socket.AF_UNIX}[request.param]
    with socket.socket(family) as server:
        if family == socket.AF_INET:
            server.bind(("127.0.0.1", 0))
            address = server.getsockname()[1].to_bytes(2, "big") + socket.inet_aton("127.0.0.1") + bytes(8)
        else:
            server.bind("listener")
            address = b"listener\0"
        server.listen()
        server.setblocking(False)
        yield server, family.to_bytes(2, sys.byteorder) + address


def connect(family, address):
    descriptor = LIBC.socket(family, socket.SOCK_STREAM, 0)
    if descriptor == -1:
        return errno.errorcode[ctypes.get_errno()]
    return error_of("connect", descriptor, address, len(address))


def test_no_connection_is_made(sealed, listener):
    server, address = listener
    assert sealed(partial(connect, server.family, address)) == "EACCES"
    with pytest.raises(BlockingIOError):
        server.accept()


def test_access_to_the_network_lasts_until_it_is_ended(protection, listener):
    server, address = listener

    def connect_twice():
        first = connect(server.family, address)
        made_early = LIBC.socket(server.family, socket.SOCK_STREAM, 0)
        seal.end_access()
        return first, connect(server.family, address), error_of("connect", made_early, address, len(address))

    assert run_sealed(connect_twice, Access(network=True)) == (None, "EACCES", "EACCES")
    server.accept()[0].close()
    with pytest.raises(BlockingIOError):
        server.accept()


def test_a_connection_from_the_time_of_access_ends_with_it(protection, listener):
    server, address = listener

    def send_twice():
        client = socket.socket(server.family)
        error_of("connect", client.fileno(), address, len(address))
        client.send(b"real")
        seal.end_access()
        error_of("write", client.fileno(), b" made up", 8)

    run_sealed(send_twice, Access(network=True))
    with server.accept()[0] as accepted:
        assert accepted.recv(100) == b"real"


def test_no_signal_reaches_another_process(sealed):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as other:

        def end_it():
            error_of("kill", other.pid, signal.SIGKILL)
            error_of("killpg", other.pid, signal.SIGKILL)
            subprocess.run(f"kill -9 {other.pid}", shell=True)

        sealed(end_it)
        assert other.communicate(b"alive", timeout=WAIT_SECONDS)[0] == b"alive"
    assert other.returncode == 0


def test_a_file_is_read_from_the_parents_offset_and_leaves_that_alone(sealed):
    Path("data").write_bytes(b"0123456789")
    with open("data", "rb", buffering=0) as named, open("data", "rb", buffering=0) as deleted:
        named.read(2)
        deleted.read(4)
        assert sealed(lambda: named.read(3)) == b"234"
        os.remove("data")
        assert sealed(lambda: deleted.read(3)) == b"456"
        assert (named.read(), deleted.read()) == (b"23456789", b"456789")


@pytest.mark.parametrize("mode", ["r+b", "wb", "ab"])
def test_an_open_file_takes_writes_that_the_parent_never_sees(sealed, mode):
    Path("log").touch()
    with open("log", mode) as file:
        file.write(b"written ")
        file.flush()
        file.write(b"buffered ")

        def write():
            file.write(b"made up")
            file.flush()
            size_bytes = os.fstat(file.fileno()).st_size
            file.truncate(1)
            file.close()
            return size_bytes

        assert sealed(write) == len(b"written buffered made up")
        file.write(b"later")
    assert Path("log").read_bytes() == b"written buffered later"


def test_a_large_open_file_is_read_and_refuses_writes(sealed):
    with open("store", "w+b", buffering=0) as file:
        file.write(b"head")
        file.truncate(100 * MIB)
        seen = sealed(lambda: (os.pread(file.fileno(), 4, 0), error_of("write", file.fileno(), b"x", 1)))
        assert seen == (b"head", "EBADF")
        assert os.pread(file.fileno(), 5, 0) == b"head\0"


def shared_arrays():
    closed = torch.from_file("closed", shared=True, size=4096, dtype=torch.uint8)
    return {
        "memmap": np.memmap("mapped", np.uint8, "w+", shape=4096),
        "large memmap": np.memmap("large", np.uint8, "w+", shape=100 * MIB),
        "file without a descriptor": closed.numpy(),
        "share_memory_": torch.zeros(4096, dtype=torch.uint8).share_memory_().numpy(),
        "anonymous": np.frombuffer(mmap.mmap(-1, 4096), np.uint8),
    }


def test_shared_memory_is_read_and_written_in_private(sealed):
    arrays = shared_arrays()
    for array in arrays.values():
        array[:2] = 1

    def write():
        for array in arrays.values():
            array[0] += 1
        arrays["memmap"].flush()
        return {name: array[:2].tolist() for name, array in arrays.items()}

    assert sealed(write) == {name: [2, 1] for name in arrays}
    assert {name: array[:2].tolist() for name, array in arrays.items()} == {name: [1, 1] for name in arrays}
    assert Path("mapped").read_bytes()[:2] == Path("closed").read_bytes()[:2] == b"\1\1"


def test_a_mapping_that_is_opened_in_the_child_is_private_too(sealed, files):
    def write():
        array = np.memmap("kept", np.uint8, "r+")
        array[:3] = list(b"spa")
        array.flush()
        return Path("kept").read_text()

    assert sealed(write) == "spacious"


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_pipes_and_sockets_are_neither_read_nor_written(sealed, kind):
    if kind == "pipe":
        reading, writing = os.pipe()
    else:
        reading, writing = (end.detach() for end in socket.socketpair())
    os.write(writing, b"real")

    def use():
        taken = os.read(reading, 100)
        os.write(writing, b"made up")
        error_of("shutdown", writing, socket.SHUT_RDWR)
        os.set_blocking(reading, False)
        return taken

    try:
        assert sealed(use) == b""
        os.write(writing, b" and later")
        assert os.read(reading, 100) == b"real and later"
        assert os.get_blocking(reading)
    finally:
        os.close(reading)
        os.close(writing)


def test_nothing_is_printed(sealed, capfd):
    sealed(lambda: (print("made up"), os.write(1, b"made up"), os.system("echo made up >&2")))
    assert capfd.readouterr() == ("", "")


def is_locked(path):
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_the_parents_lock_is_neither_released_nor_waited_for(sealed, files):
    with open("kept") as held:
        fcntl.flock(held, fcntl.LOCK_EX)

        def lock_and_unlock():
            with open("kept") as again:
                fcntl.flock(again, fcntl.LOCK_EX)
            fcntl.flock(held, fcntl.LOCK_UN)

        sealed(lock_and_unlock)
        assert is_locked("kept")


def test_the_child_holds_no_lock_that_others_would_wait_for(sealed, files):
    def lock():
        with open("kept") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            fcntl.lockf(file, fcntl.LOCK_SH)
            inode = os.fstat(file.fileno()).st_ino
            return [line for line in Path("/proc/locks").read_text().splitlines() if f":{inode} " in line]

    assert sealed(lock) == []


def numbers_in(header):
    """Return the system calls that a header defines. ARM64 uses the generic table, whose 64-bit names have a prefix."""
    found = re.findall(r"^#define __NR(?:3264)?_(\w+)\s+(\d+)$", header.read_text(), re.MULTILINE)
    return {name: int(number) for name, number in found}


def test_the_numbers_of_system_calls_are_those_in_the_headers():
    include = Path("/usr/include")
    headers = [(0, path) for path in (*include.glob("asm/unistd_64.h"), *include.glob("x86_64*/asm/unistd_64.h"))]
    headers += [(1, path) for path in include.glob("asm-generic/unistd.h")]
    for column, header in headers:
        known = numbers_in(header)
        for name, numbers in seccomp.NUMBERS.items():
            is_newer_than_header = name not in known and (numbers[column] or 0) > max(known.values()) - 1
            if not is_newer_than_header:
                assert numbers[column] == known.get(name), f"{name} in {header}"


def test_every_rule_has_its_numbers_and_new_calls_have_the_same_on_all_processors():
    groups = (seccomp.FILES, seccomp.METADATA, seccomp.OTHER_PROCESSES, seccomp.NETWORK, seccomp.LOCKS, seccomp.SIGNALS)
    assert {rule.name for group in groups for rule in group} == set(seccomp.NUMBERS) - {"seccomp"}
    assert all(x86 == arm for x86, arm in seccomp.NUMBERS.values() if x86 >= 424)


def test_a_fit_has_the_same_estimate_under_seccomp_alone(monkeypatch):
    estimates = []
    for version in (landlock.version, lambda: 0):
        monkeypatch.setattr(landlock, "version", version)
        callback = MemSizeCallback(device="L4", verbose=False)
        trainer_with(callback).fit(Net(), batches(2), batches(2))
        estimates.append(callback.estimate)
    assert estimates[0].method == "traced"
    assert estimates[0] == estimates[1]


@pytest.mark.parametrize("example_batch", [None, torch.ones(8, 32)], ids=["the first batch", "an example"])
def test_with_no_protection_only_the_steps_are_rehearsed(monkeypatch, example_batch):
    def unsupported(rules):
        raise OSError(errno.ENOSYS, "no seccomp")

    monkeypatch.setattr(landlock, "version", lambda: 0)
    monkeypatch.setattr(seccomp, "restrict", unsupported)
    planned = Witness()

    def note(name):
        if seal.current() is not None:
            planned.append(name)

    class Samples(Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            note("sample")
            return torch.ones(32)

    class Saving(Net):
        def train_dataloader(self):
            note("train_dataloader")
            return DataLoader(Samples(), 8)

        def on_train_start(self):
            note("on_train_start")

        def on_train_batch_end(self, *args):
            note("on_train_batch_end")

        def on_train_epoch_end(self):
            note("on_train_epoch_end")

        def training_step(self, batch, batch_idx):
            note("training_step")
            if is_rehearsing():
                Path("made_up").write_text("Python's writes are still redirected.")
            return self.loss(batch)

    callback = MemSizeCallback(verbose=False, example_batch=example_batch)
    trainer = trainer_with(callback)
    with memsize_warnings() as warned:
        trainer.fit(Saving())
    assert set(planned) == {"training_step"}
    assert (callback.estimate.method, callback.estimate.batch_size, trainer.global_step) == ("traced", 8, 2)
    assert any("only the steps were rehearsed" in text for text in callback.estimate.notes)
    assert any("on_train_batch_end was not rehearsed" in text for text in callback.estimate.notes)
    assert len(warned) == 1
    assert "on_train_epoch_end was not rehearsed" in warned[0]
    assert os.listdir() == []
