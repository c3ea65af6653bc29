"""A fork finalizes none of its parent's objects in the moment before it is sealed."""

import contextvars
import errno
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback
from lightning_memsize.isolation import bare_fork
from lightning_memsize.isolation.linux import libc
from lightning_memsize.isolation.sealed import run_sealed
from tests.plan.trainer.runs import Net, dataset, trainer_with

pytestmark = pytest.mark.forks


def test_planning_leaves_the_files_of_another_thread_alone():
    local, variable = threading.local(), contextvars.ContextVar("file")

    def open_files():
        local.folder = tempfile.TemporaryDirectory(dir=".")
        variable.set(tempfile.NamedTemporaryFile(dir="."))  # noqa: SIM115
        local.log = open("log.txt", "w")  # noqa: SIM115
        local.log.write("once\n")
        return local.folder.name, variable.get().name

    def close_files():
        local.log.close()
        variable.get().close()
        local.folder.cleanup()

    callback = MemSizeCallback(verbose=False)
    with ThreadPoolExecutor(1) as thread:
        names = thread.submit(open_files).result()
        trainer_with(callback, max_epochs=1).fit(Net(), DataLoader(dataset(32), 16))
        assert [os.path.exists(name) for name in names] == [True, True]
        thread.submit(close_files).result()
    assert callback.estimate.fits
    assert Path("log.txt").read_text() == "once\n"


class Hook:
    def __init__(self):
        self.folder = tempfile.TemporaryDirectory(dir=".")

    def __call__(self, *_):
        pass

    def __del__(self):
        self.folder.cleanup()


@pytest.mark.parametrize("kind", ["signal", "trace", "profile"])
def test_a_hook_that_the_fork_switches_off_keeps_its_files(request, kind):
    get_hook, set_hook = {
        "signal": (partial(signal.getsignal, signal.SIGUSR2), partial(signal.signal, signal.SIGUSR2)),
        "trace": (sys.gettrace, sys.settrace),
        "profile": (sys.getprofile, sys.setprofile),
    }[kind]
    request.addfinalizer(partial(set_hook, get_hook()))
    set_hook(Hook())
    run_sealed(int)
    assert os.path.exists(get_hook().folder.name)


# A fork handler cannot be removed, so these run in a process of their own.
PROGRAM = """
import gc, os, threading
from lightning_memsize.isolation.bare_fork import fork_with
from lightning_memsize.isolation.linux import libc

class Finalized:
    def __del__(self, parent=os.getpid(), getpid=os.getpid, write=os.write):
        if getpid() != parent:
            write(1, b"finalized in the fork, ")

def fork():
    pid = fork_with(libc()["fork"])
    if pid == 0:
        os._exit(0)
    print("exit status", os.waitpid(pid, 0)[1])

def make_garbage():
    gc.collect()
    garbage = Finalized()
    garbage.itself = garbage

local, threads = threading.local(), []

def start_a_thread():
    def hold():
        local.value = Finalized()
        holds.set()
        threading.Event().wait()

    if len(threads) < 2:
        holds = threading.Event()
        threads.append(threading.Thread(target=hold, daemon=True))
        threads[-1].start()
        holds.wait()

os.register_at_fork(before=make_garbage, after_in_child=lambda: [[] for _ in range(100_000)])
fork()
os.register_at_fork(before=start_a_thread)
fork()
"""


def test_neither_garbage_nor_the_values_of_a_thread_that_starts_during_the_fork_are_finalized():
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", PROGRAM], cwd=root, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["exit status 0"] * 2


def test_a_fork_collects_garbage_if_its_parent_does(request):
    request.addfinalizer(gc.enable)
    gc.enable()
    assert run_sealed(gc.isenabled) and gc.isenabled()
    gc.disable()
    assert not run_sealed(gc.isenabled)


def test_the_error_of_the_c_function_that_forks_is_raised():
    """`fsync` stands in for a fork that fails, since what it finds as its argument is no descriptor."""
    with pytest.raises(OSError) as caught:
        bare_fork.fork_with(libc()["fsync"])
    assert caught.value.errno == errno.EBADF
