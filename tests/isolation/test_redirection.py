"""A redirection lasts for the life of its process, so each test installs it in a fork or in a new process."""

import errno
import glob
import io
import os
import pickle
import random
import shutil
import sqlite3
import stat
import subprocess
import sys
import tarfile
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from os import remove as remove_by_name
from pathlib import Path

import cloudpickle
import pytest

from lightning_memsize.isolation.files.disk import WRITE_FLAGS
from lightning_memsize.isolation.files.overlay import LARGEST_COPY_BYTES
from lightning_memsize.isolation.files.redirection import Redirection

MAGIC_FD = 0x7FFF5EA1
ROOT = Path(__file__).parents[2]
both_ways = pytest.mark.parametrize("dir_fd", [None, MAGIC_FD])


def in_fork(function):
    """Return what a function returns in a fork of this process."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            outcome = (True, function())
        except BaseException:
            outcome = (False, traceback.format_exc())
        try:
            with open(writer, "wb") as pipe:
                pickle.dump(outcome, pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        has_returned, value = pickle.load(pipe)
    os.waitpid(child, 0)
    assert has_returned, value
    return value


IN_NEW_PROCESS = """
import pickle, sys
function = pickle.load(sys.stdin.buffer)
answer, sys.stdout = sys.stdout.buffer, sys.stderr
pickle.dump(function(), answer)
"""


def in_child(function):
    """Return what a function returns in a fork, or in a new process where there is none."""
    if hasattr(os, "fork"):
        return in_fork(function)
    command = [sys.executable, "-c", IN_NEW_PROCESS]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    child = subprocess.run(command, input=cloudpickle.dumps(function), capture_output=True, env=environment)
    assert child.returncode == 0, child.stderr.decode()
    return pickle.loads(child.stdout)


def snapshot(folder, *, times=False):
    found = {}
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            path = os.path.join(parent, name)
            status = os.lstat(path)
            contents = None
            if stat.S_ISLNK(status.st_mode):
                contents = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                contents = Path(path).read_bytes() if status.st_size < LARGEST_COPY_BYTES else status.st_size
            found[os.path.relpath(path, folder)] = (status.st_mode, contents, status.st_mtime_ns if times else None)
    return found


@contextmanager
def magic_fd_required():
    """Give a new redirection functions of `os` that refuse a change that the seccomp filter would refuse."""

    def checked(name, original, *args, **kwargs):
        if name != "open" or args[1] & WRITE_FLAGS:
            has_two_paths = name in ("replace", "link")
            keys = ["src_dir_fd", "dst_dir_fd"] if has_two_paths else ["dir_fd"]
            assert all(kwargs.get(key) == MAGIC_FD for key in keys), (name, args)
            assert os.path.isabs(args[1] if name == "symlink" else args[0]), (name, args)
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patches:
        for name in ("open", "mkdir", "unlink", "rmdir", "replace", "link", "symlink", "chmod", "utime"):
            patches.setattr(os, name, partial(checked, name, getattr(os, name)))
        yield


def make_tree(folder):
    for name in ("a/a/a", "a/b", "b/c/b", "b/a", "c"):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    (folder / "b/b").symlink_to("c")
    (folder / "a/c").symlink_to("b")
    return folder


@pytest.fixture
def redirected(tmp_path):
    """Run a function in a fork that is redirected and works in a small tree, and check that the tree is unchanged."""
    tree = make_tree(tmp_path / "tree")
    (tmp_path / "scratch/tmp").mkdir(parents=True)

    def run(function, **options):
        def child():
            os.chdir(tree)
            tempfile.tempdir = str(tmp_path / "scratch/tmp")
            redirection = Redirection(str(tmp_path / "scratch"), **options)
            redirection.install()
            return function(redirection)

        before = snapshot(tree, times=True)
        result = in_child(child)
        assert snapshot(tree, times=True) == before
        return result

    return run


def write(mode, path, other):
    with open(path, mode) as file:
        file.write(other)
        return file.name


def through_descriptor(path, other):
    folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.rename(os.path.basename(path), other, src_dir_fd=folder)
        return sorted(os.listdir(folder)) if "/" not in other else None
    finally:
        os.close(folder)


def inside(path, other):
    start = os.getcwd()
    os.chdir(path)
    try:
        Path("c").write_text(other)
        return os.path.relpath(os.getcwd(), start), sorted(os.listdir())
    finally:
        os.chdir(start)


def set_time(path, other):
    os.utime(path, (5, 7))
    return os.stat(path).st_mtime


def scan(path, other):
    with os.scandir(path) as entries:
        return sorted((entry.path, entry.is_symlink(), entry.is_dir(follow_symlinks=False)) for entry in entries)


def link(path, other):
    """Link beside the target, so that no link leads out of the tree wherever it is moved."""
    os.symlink(os.path.basename(other), path)


def copy_tree(path, other):
    if not os.path.realpath(other).startswith(os.path.realpath(path)):
        shutil.copytree(path, other, symlinks=True)


OPERATIONS = [
    *[partial(write, mode) for mode in ("w", "a", "x", "r+")],
    lambda path, other: Path(path).read_text(),
    lambda path, other: Path(path).touch(),
    lambda path, other: os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o640)),
    lambda path, other: os.close(os.open(path, os.O_RDWR | os.O_NOFOLLOW)),
    lambda path, other: os.truncate(path, 2),
    lambda path, other: os.mkdir(path),
    lambda path, other: Path(path).mkdir(parents=True, exist_ok=True),
    lambda path, other: os.makedirs(path),
    lambda path, other: Path(path).unlink(),
    lambda path, other: os.rmdir(path),
    lambda path, other: shutil.rmtree(path),
    lambda path, other: os.rename(path, other),
    lambda path, other: str(Path(path).replace(other)),
    lambda path, other: shutil.move(path, other),
    lambda path, other: shutil.copy2(path, other),
    lambda path, other: os.chmod(path, 0o750),
    lambda path, other: os.readlink(path),
    lambda path, other: os.path.relpath(os.path.realpath(path)),
    lambda path, other: (os.path.exists(path), os.path.isdir(path + "/"), os.access(path + "/..", os.R_OK)),
    lambda path, other: sorted(os.listdir(os.fsencode(path))),
    lambda path, other: sorted(glob.glob(path + "/*/*")),
    lambda path, other: sorted(map(str, Path(path).glob("*"))),
    through_descriptor,
    inside,
    set_time,
    scan,
    link,
    copy_tree,
]


def random_operations(seed, halfway):
    """Return the outcome of each of a series of operations in the working folder, and the files after each ten."""
    draw = random.Random(seed)
    outcomes = []
    for step in range(80):
        if step == 40:
            halfway()
        index = draw.randrange(len(OPERATIONS))
        paths = ["/".join(draw.choices("abcd", k=draw.choice([1, 1, 2, 2, 3]))) for _ in range(2)]
        try:
            outcome = OPERATIONS[index](*paths)
        except OSError as error:
            outcome = (type(error), error.errno, str(error.filename or paths[0]))
        outcomes.append((index, paths, outcome))
        if step % 10 == 9:
            outcomes.append(snapshot("."))
    return outcomes


def compare_with_real_files(folder, seeds, dir_fd):
    """Each seed has a tree and a layer of its own. In every other tree, `d` is a direct folder for the first half."""
    cases = {}
    for seed in seeds:
        trees = [make_tree(folder / f"{seed}-{name}") for name in ("real", "redirected")]
        os.chdir(trees[0])
        cases[seed] = (trees[1], snapshot(trees[1], times=True), random_operations(seed, lambda: None))

    def child(seed, tree):
        os.chdir(tree)
        with magic_fd_required() if dir_fd else nullcontext():
            redirection = Redirection(str(folder / "scratch"), direct_folders=["d"] if seed % 2 else [], dir_fd=dir_fd)
        redirection.install()

        def halfway():
            redirection.end_direct_writes()
            stack.enter_context(redirection.temporary_layer())

        with ExitStack() as stack:
            return random_operations(seed, halfway)

    for seed, (tree, before, expected) in cases.items():
        for outcome, real_outcome in zip(in_fork(partial(child, seed, tree)), expected, strict=True):
            assert outcome == real_outcome, seed
        after = snapshot(tree, times=True)
        assert {path: state for path, state in after.items() if not (seed % 2 and path[0] == "d")} == before, seed


@pytest.mark.skipif(sys.platform != "linux", reason="the order of a call's checks is Linux's")
@pytest.mark.parametrize(("seeds", "dir_fd"), [(range(10), None), (range(18, 28), MAGIC_FD)])
@pytest.mark.slow
def test_random_operations_turn_out_as_on_real_files_which_stay_unchanged(tmp_path, seeds, dir_fd):
    compare_with_real_files(tmp_path, seeds, dir_fd)


@pytest.mark.forks
def test_a_layer_is_dropped_and_siblings_do_not_share_one_but_forks_do(redirected):
    def check(redirection):
        def sibling():
            stack.enter_context(redirection.temporary_layer())
            seen = Path("c").read_text()
            write("a", "c", " and more")
            return seen

        stack = ExitStack()
        write("w", "../elsewhere", "")
        assert Path("c").read_text() == "c"
        in_fork(lambda: write("w", "c", "from a worker"))
        assert [in_fork(sibling), in_fork(sibling)] == ["from a worker"] * 2
        with redirection.temporary_layer():
            place = redirection.path_to_write("c")
            assert subprocess.check_output(["cat", place]) == b"from a worker"
            shutil.rmtree("a")
        assert os.path.exists("a/b")
        assert subprocess.call(["test", "-e", place]) == 1

    redirected(check)


@pytest.mark.skipif(sys.platform == "win32", reason="Wine makes no symbolic links")
def test_direct_folders_are_written_until_that_ends_and_no_link_leads_out_of_them(redirected, tmp_path):
    cache = tmp_path / "home/.cache/hub"

    def check(redirection):
        cache.mkdir(parents=True)
        (cache / "download").write_text("real")
        (cache.parent / "other").write_text("redirected")
        for folder in (cache, Path(tempfile.gettempdir())):
            (folder / "soft").symlink_to(os.path.abspath("a"))
            (folder / "soft/b").write_text("changed")
            os.link("c", folder / "hard")
            (folder / "hard").write_text("changed")
        assert Path("a/b").read_text() == Path("c").read_text() == "changed"
        redirection.end_direct_writes()
        (cache / "download").write_text("made up")

    redirected(check, direct_folders=[str(cache)])
    assert (cache / "download").read_text() == "real"
    assert os.listdir(cache.parent) == ["hub"]


def test_the_root_as_a_direct_folder_keeps_every_write(redirected, tmp_path):
    redirected(lambda redirection: (tmp_path / "kept").write_text("yes"), direct_folders=[os.sep])
    assert (tmp_path / "kept").read_text() == "yes"


@both_ways
def test_devices_are_written_directly(redirected, capfd, dir_fd):
    has_stdout_device = sys.platform != "win32"

    def check(redirection):
        for device in (os.devnull, *["/dev/stdout"] * has_stdout_device):
            write("a", device, "hello")
        assert Path(os.devnull).read_text() == ""

    redirected(check, dir_fd=dir_fd)
    assert capfd.readouterr().out == "hello" * has_stdout_device


@both_ways
def test_the_standard_library_is_redirected_where_it_keeps_its_own_functions(redirected, dir_fd):
    def check(redirection):
        names_before = sorted(os.listdir("a"))
        with tempfile.NamedTemporaryFile(dir="a") as file, tempfile.TemporaryFile(dir="a"):
            assert os.path.exists(file.name)
        with tempfile.TemporaryDirectory(dir="a") as folder:
            Path(folder, "file").touch()
        assert sorted(os.listdir("a")) == names_before
        with tarfile.open("a.tar.bz2", "w:bz2") as archive:
            archive.add("a")
        shutil.unpack_archive("a.tar.bz2", "unpacked")
        assert snapshot("unpacked/a") == snapshot("a")
        with io.FileIO("raw", "w") as raw, open("raw", "rb") as buffered:
            assert raw.name == "raw"
            assert isinstance(buffered.raw, io.FileIO)
        if hasattr(os, "fork"):  # Otherwise this function was pickled, and its globals belong to no module.
            remove_by_name("a/b")
            assert not os.path.exists("a/b")
        if os.name == "posix":
            with open("c") as real:
                os.fchmod(real.fileno(), 0o600)
            assert stat.S_IMODE(os.stat("c").st_mode) == 0o600
            assert os.stat in os.supports_dir_fd
        assert pickle.loads(pickle.dumps(open)) is open
        os.mkdir("code")
        Path("code/generated.py").write_text("VALUE = 3")
        sys.path.insert(0, "code")
        assert __import__("generated").VALUE == 3

    redirected(check, dir_fd=dir_fd)


@pytest.mark.skipif(sys.platform == "win32", reason="there, appending is not atomic even without redirection")
def test_threads_that_append_to_one_real_file_lose_nothing(redirected):
    def check(redirection):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(partial(write, "a", "c"), "x" * 64))
        return Path("c").read_text()

    assert redirected(check) == "c" + "x" * 64


def test_a_very_large_file_is_renamed_and_mapped_but_never_copied(redirected, tmp_path):
    import numpy as np

    with open(tmp_path / "tree/large", "wb") as file:
        file.truncate(LARGEST_COPY_BYTES + 1)

    def check(redirection):
        os.rename("large", "a/moved")
        assert len(np.memmap("a/moved")) == LARGEST_COPY_BYTES + 1
        with pytest.raises(PermissionError, match="256 MiB"):
            write("a", "a/moved", "more")
        write("w", "a/moved", "small")

    redirected(check)
    assert sum(path.stat().st_size for path in (tmp_path / "scratch").rglob("*") if path.is_file()) < 1000


@pytest.mark.forks
def test_what_the_user_may_not_write_is_refused_as_it_would_be(redirected, monkeypatch):
    access = os.access  # The superuser may write anything, so the refusal is made up.
    monkeypatch.setattr(
        os, "access", lambda path, mode: access(path, mode) and not (mode == os.W_OK and path[-1] == "a")
    )

    def check(redirection):
        for refused in (partial(write, "a", "b/a", "x"), partial(os.mkdir, "a/new"), partial(os.remove, "a/b")):
            with pytest.raises(OSError) as error:
                refused()
            assert error.value.errno == errno.EACCES

    redirected(check)


@pytest.mark.forks
def test_the_c_functions_of_windows_are_replaced(redirected, monkeypatch):
    class WindowsApi:
        CopyFile2 = print

    monkeypatch.setitem(sys.modules, "_winapi", WindowsApi)
    monkeypatch.setattr(os.path, "isdir", callable)

    def check(redirection):
        os.mkdir("new")
        WindowsApi.CopyFile2("c", "new/copy", 0)
        return os.path.isdir("new"), os.path.isdir("c"), Path("new/copy").read_text()

    assert redirected(check) == (True, False, "c")


@both_ways
def test_sqlite_changes_a_copy(redirected, tmp_path, dir_fd):
    def run(statement, database="runs.db", **options):
        with closing(sqlite3.connect(database, **options)) as connection, connection:
            return connection.execute(statement).fetchall()

    run("create table runs as select 1", tmp_path / "tree/runs.db")

    def check(redirection):
        run("insert into runs values (2)")
        assert run("select * from runs", "file:runs.db?mode=ro", uri=True) == [(1,), (2,)]
        os.remove("runs.db")
        assert run("select * from sqlite_master") == []
        with pytest.raises(sqlite3.OperationalError):
            run("select 1", "missing/runs.db")

    redirected(check, dir_fd=dir_fd)


@pytest.mark.slow
def test_libraries_save_and_load_while_the_real_folder_stays_unchanged(tmp_path):
    tree = make_tree(tmp_path / "tree")
    (tree / "rows.jsonl").write_text('{"x": 1}\n{"x": 2}\n')
    before = snapshot(tree, times=True)
    command = [sys.executable, str(Path(__file__).with_name("saving_libraries.py")), str(tmp_path), str(MAGIC_FD)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert snapshot(tree, times=True) == before
    cached = [path.name for path in (tmp_path / "hub").rglob("*.arrow")]
    assert cached == ["json-train.arrow"] * 2
