"""Starting a child as a fork, which sees all of this process's objects and costs no copy of them."""

import ctypes
import gc
import itertools
import operator
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import threadpoolctl
import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import answer, ignore, original_of, patch
from lightning_memsize._compat.torch_fork import has_autograd_threads, use_one_mkl_thread
from lightning_memsize.isolation.channel import connect_to_parent
from lightning_memsize.isolation.child import Child
from lightning_memsize.isolation.kill_pipe import Lifeline, hold_lifeline
from lightning_memsize.isolation.linux import libc
from lightning_memsize.isolation.seccomp import lead_a_group

IS_SUPPORTED = sys.platform == "linux"
"""On macOS, the system's own libraries may abort a fork."""
_LONGEST_EXIT_SECONDS = 5.0

_skips_handlers = False
"""This process was forked without the C libraries' fork handlers, and so its own forks must be too."""


class Forked(BaseException):
    """Raised in the child, which so gets back to whichever caller has work for it."""

    def __init__(self, connection: Any, lifeline: int) -> None:
        self.connection = connection
        self.own_descriptors = {connection.fileno(), lifeline}


def is_possible() -> bool:
    """Whether a fork of this process could run backward."""
    return IS_SUPPORTED and (not _must_skip_handlers() or has_plain_fork())


def has_plain_fork() -> bool:
    """Whether the C library has `_Fork`, as glibc does from 2.34."""
    return hasattr(libc(), "_Fork")


def _must_skip_handlers() -> bool:
    """Once autograd has started its threads for a GPU, torch's fork handler forbids backward in every fork."""
    return sys.platform == "linux" and (_skips_handlers or has_autograd_threads())


def fork(*, may_idle: bool = False) -> Child:
    """Return the child. In the child itself, raise Forked.

    The child leads a process group of its own, so the terminal's signals do not reach it. That whole group is killed
    through its `Lifeline`, when the parent is done or has died.
    """
    ours, theirs = Pipe()
    lifeline = Lifeline()
    random_state = random.getstate()  # Python seeds a fork afresh.
    skips_handlers = _must_skip_handlers() and has_plain_fork()
    parent = os.getpid()
    # No handler of the user's may run in the child before it has dropped them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        pid = _fork_with(libc()["_Fork" if skips_handlers else "fork"])
        if pid == 0:
            ours.close()
            os.close(lifeline.parents_end)
            _begin(lifeline.childs_end, skips_handlers)
            random.setstate(random_state)
            connect_to_parent(theirs)
    except BaseException:
        if os.getpid() != parent:
            os._exit(1)
        lifeline.cut()
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if pid == 0:
        raise Forked(theirs, lifeline.childs_end)
    theirs.close()
    return Child(_Fork(pid, lifeline), ours, may_idle=may_idle)


def _fork_with(c_function: Callable[[], int]) -> int:
    """Do what `os.fork` does, with either of the C library's two functions and without its warning about threads.

    Python must be told before and after, and no bytecode may run in between: it could hand the GIL to a thread that
    the child does not have. So the three calls are lazy iterators, which one unpacking runs through in C.
    """
    api = ctypes.pythonapi
    call = operator.methodcaller("__call__")
    before = map(call, [api.PyOS_BeforeFork])
    pids, same_pids = itertools.tee(map(call, [c_function]))
    in_child = {0: api.PyOS_AfterFork_Child}
    after = map(call, map(in_child.get, same_pids, [api.PyOS_AfterFork_Parent]))
    _, _, pid = itertools.chain(before, after, pids)
    if pid < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return int(pid)


def _begin(lifeline: int, skips_handlers: bool) -> None:
    global _skips_handlers
    _skips_handlers = skips_handlers
    gc.freeze()  # The parent's garbage keeps its finalizers, and a collection copies none of the parent's pages.
    _lead_a_group()
    hold_lifeline(lifeline)
    _drop_signal_handlers()
    _use_one_thread(skips_handlers)


def _lead_a_group() -> None:
    """Start a session, in which the terminal can still be read. In a sealed process that is skipped for a group."""
    os.setsid()
    if os.getpgrp() != os.getpid():
        lead_a_group()


def handled_signals() -> list[int]:
    """Return the signals that a child must ignore. A scheduler sends them to every process of a job."""
    return [int(number) for number in signal.valid_signals() if callable(signal.getsignal(number))]


def _drop_signal_handlers() -> None:
    """What the user handles is the parent's business alone."""
    signal.set_wakeup_fd(-1)
    for number in handled_signals():
        signal.signal(number, signal.SIG_IGN)
    # Ignoring SIGCHLD would keep this process from learning how its own children end.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _use_one_thread(skips_handlers: bool) -> None:
    """The pools of OpenMP and BLAS would wait for the parent's threads."""
    # A CPU kernel's scratch memory must still be worked out for all of them.
    patch(Effect.ONE_THREAD, torch, "get_num_threads", answer(torch.get_num_threads()))
    if skips_handlers:
        # `torch.set_num_threads` would wait for the end of a pool that its handler has not abandoned.
        threadpoolctl.threadpool_limits(1)
        use_one_mkl_thread()
    else:
        # This also rebuilds the pool that torch's handler has abandoned, which is needed in a fork of a fork too. Left
        # to themselves, autograd's threads would race to do so and abort (caffe2/utils/threadpool/pthreadpool-cpp.cc).
        original_of(torch.set_num_threads)(1)
    patch(Effect.ONE_THREAD, torch, "set_num_threads", ignore)


def be_expendable() -> None:
    """Have the kernel take this process and not the user's if memory runs out, and write no core file of a crash."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class _Fork:
    def __init__(self, pid: int, lifeline: Lifeline) -> None:
        self.pid = pid
        self._lifeline = lifeline
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # The program ignores SIGCHLD, or has collected the status itself.
                self._status = 0
            else:
                self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status

    def end(self) -> None:
        if self._lifeline.is_cut:
            return
        # Either of the two is enough. Under seccomp alone, this call is the one that does nothing.
        if self.poll() is None:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        self._lifeline.cut()
        last_moment = time.monotonic() + _LONGEST_EXIT_SECONDS
        while self.poll() is None and time.monotonic() < last_moment:
            time.sleep(0.001)
