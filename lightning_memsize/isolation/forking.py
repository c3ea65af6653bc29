"""This module starts a child as a fork, which sees all of this process's objects and costs no copy of them.

Libraries register *fork handlers*, which the C library's `fork` runs. Once autograd has started its threads for a GPU,
torch's handler forbids backward in every fork. glibc's `_Fork` runs no handlers, so it is used then, and only then.
"""

import errno
import os
import random
import signal
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

import threadpoolctl
import torch

from lightning_memsize._compat import numpy_random
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import answer, ignore, original_of, patch
from lightning_memsize._compat.torch_fork import has_autograd_threads, mutex_of, use_one_mkl_thread
from lightning_memsize.isolation import seccomp
from lightning_memsize.isolation.bare_fork import fork_with
from lightning_memsize.isolation.channel import connect_to_parent
from lightning_memsize.isolation.child import LONGEST_EXIT_SECONDS, Child, handled_signals
from lightning_memsize.isolation.kill_pipe import KillPipe, arm_kill_pipe
from lightning_memsize.isolation.linux import libc

IS_SUPPORTED = sys.platform == "linux"
"""Whether a sealed process may be a fork. On macOS the system's own libraries may abort one, and Windows has none."""

_skips_handlers = False
"""Whether this process was forked without the fork handlers, in which case its own forks must be too."""

_inherited_signal_handlers: list[object] = []
"""The user's handlers stay alive, since a finalizer would run before the seal and could delete the user's files."""


class Forked(BaseException):
    """This is raised by `fork` in the child, and takes the child back to whichever caller has work for it."""

    def __init__(self, connection: Any, kill_pipe_end: int) -> None:
        self.connection = connection
        """The child's connection to its parent."""
        self.own_descriptors = {connection.fileno(), kill_pipe_end}
        """The descriptors that the child must keep when it replaces those that it has inherited."""


def is_possible() -> bool:
    """Tell whether this process can have a fork that is able to run backward."""
    if not IS_SUPPORTED:
        return False
    return not _must_skip_handlers() or has_plain_fork()


def has_plain_fork() -> bool:
    """Tell whether the C library has `_Fork`, which runs no fork handlers. glibc has it from 2.34 on."""
    return hasattr(libc(), "_Fork")


def _must_skip_handlers() -> bool:
    """Tell whether torch's fork handler would forbid backward in a fork of this process."""
    if sys.platform != "linux":
        return False
    return _skips_handlers or has_autograd_threads()


def fork(*, may_idle: bool = False) -> Child:
    """Fork this process. In the parent, return the child. In the child, which is not sealed yet, raise Forked.

    The child leads a process group of its own, so the terminal's signals do not reach it. That whole group is killed
    through a `KillPipe`, when the parent is done or has died. A child that `may_idle` is never taken for stalled.
    """
    parent_connection, child_connection = Pipe()
    kill_pipe = KillPipe()
    random_state = random.getstate()  # Python seeds a fork afresh.
    skips_handlers = _must_skip_handlers() and has_plain_fork()
    fork_name = "_Fork" if skips_handlers else "fork"
    parent_pid = os.getpid()
    # No signal handler of the user's may run in the child before the child has dropped them.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        pid = fork_with(libc()[fork_name])
        if pid == 0:
            parent_connection.close()
            os.close(kill_pipe.parent_end)
            _set_up_child(kill_pipe.child_end, skips_handlers)
            random.setstate(random_state)
            connect_to_parent(child_connection)
    except BaseException:
        # An error must not unwind a child into the user's program, which would then run twice.
        if os.getpid() != parent_pid:
            os._exit(1)
        kill_pipe.trigger()
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    if pid == 0:
        raise Forked(child_connection, kill_pipe.child_end)
    child_connection.close()
    return Child(_ForkedProcess(pid, kill_pipe), parent_connection, may_idle=may_idle)


def _set_up_child(kill_pipe_end: int, skips_handlers: bool) -> None:
    """Take a new fork out of its parent's process group, signal handling and threads. Signals are blocked."""
    global _skips_handlers
    _skips_handlers = skips_handlers
    _start_process_group()
    arm_kill_pipe(kill_pipe_end)
    _drop_signal_handlers()
    _use_one_thread(skips_handlers)
    _unlock_random_generators()


def _start_process_group() -> None:
    """Make this process the leader of a new process group.

    A new session is preferred, since the terminal can still be read from there. In a fork of a sealed process, the
    seccomp filter skips `setsid`, and only a new group can be had.
    """
    os.setsid()
    if os.getpgrp() != os.getpid():
        seccomp.start_process_group()


def _drop_signal_handlers() -> None:
    """Ignore each signal that the user's program handles, since reacting to it is the parent's job alone."""
    signal.set_wakeup_fd(-1)
    for number in handled_signals():
        _inherited_signal_handlers.append(signal.signal(number, signal.SIG_IGN))
    # Ignoring SIGCHLD would keep this process from learning how its own children end.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _use_one_thread(skips_handlers: bool) -> None:
    """Compute on one thread for good, since the pools of OpenMP and BLAS would wait for the parent's threads."""
    # A CPU kernel's scratch memory must still be worked out for the parent's number of threads.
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


def _unlock_random_generators() -> None:
    """Free the global generators of NumPy and torch, if another of the parent's threads was drawing from them.

    Every DataLoader needs torch's, and a thread that builds a model or augments data holds it much of the time.
    """
    numpy_random.unlock_in_fork()
    generator = torch.default_generator
    mutex = mutex_of(generator)
    is_held = libc().pthread_mutex_trylock(mutex) == errno.EBUSY
    if not is_held:
        libc().pthread_mutex_unlock(mutex)
        return
    libc().pthread_mutex_init(mutex, None)
    # The draw was cut short, and may have left the state half written.
    generator.manual_seed(generator.initial_seed())


class _ForkedProcess:
    """The `ProcessHandle` of a fork."""

    def __init__(self, pid: int, kill_pipe: KillPipe) -> None:
        self.pid = pid
        self._kill_pipe = kill_pipe
        self._exit_status: int | None = None

    def poll(self) -> int | None:
        if self._exit_status is not None:
            return self._exit_status
        try:
            ended_pid, wait_status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:
            # The program ignores SIGCHLD, or has collected the status itself. `subprocess` also reports 0 then.
            self._exit_status = 0
        else:
            if ended_pid != 0:
                self._exit_status = os.waitstatus_to_exitcode(wait_status)
        return self._exit_status

    def kill(self) -> None:
        if self._kill_pipe.is_triggered:
            return
        # Either the signal or the pipe is enough. In a process that is sealed by seccomp alone, `killpg` does nothing.
        if self.poll() is None:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
            # A fork that is stuck in a library's fork handler has no group yet, and has not armed the pipe.
            with suppress(OSError):
                os.kill(self.pid, signal.SIGKILL)
        self._kill_pipe.trigger()
        deadline = time.monotonic() + LONGEST_EXIT_SECONDS
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.001)
