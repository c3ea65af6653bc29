"""This module runs an object of ours, with all the user's objects that it refers to, in a sealed child process.

The first half is the parent's side. The second half, from `serve_in_new_process` on, runs in the child.
"""

import os
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Concatenate, Generic, NamedTuple, NoReturn, ParamSpec, TypeVar

import torch

from lightning_memsize._compat.origins import imported_packages
from lightning_memsize._compat.torch_cuda import hide_gpus
from lightning_memsize.isolation import convenience_patches, device_memory, forking, seal, shipping, spawning
from lightning_memsize.isolation.access import NO_ACCESS, Access
from lightning_memsize.isolation.channel import answer_and_exit, connect_to_parent, pickled_outcome_of, send_to_parent
from lightning_memsize.isolation.child import Child, ChildFailed
from lightning_memsize.isolation.forking import Forked
from lightning_memsize.isolation.kill_pipe import arm_kill_pipe
from lightning_memsize.isolation.process_settings import apply_settings, read_settings
from lightning_memsize.isolation.scratch import scratch_folder
from lightning_memsize.isolation.state import flags
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.records.notes import Failure, describe

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
_STANDARD_STREAMS = (0, 1, 2)
# A child whose connection has closed waits this long to be killed, and then exits by itself.
_WAIT_FOR_KILL_SECONDS = 2.0

# The contexts that a child enters and never leaves. A context that was garbage collected would be left.
_open_until_exit = ExitStack()


class _SealConfig(NamedTuple):
    """What a child of the user's process needs to know in order to seal itself."""

    folder: str
    """The temporary folder that the parent has made for the child, and removes afterwards."""
    access: Access
    gpu_count: int
    parent_uses_a_gpu: bool


class Sealed(Generic[T]):
    """A context manager that keeps `subject` in a child process, and calls its methods there.

    Whatever those calls change, in the subject or in anything else, ends with the `with` block. Their arguments and
    results are pickled, and results must be plain data (see `channel.py`). If the child cannot be started, crashes,
    stalls or overruns, ChildFailed is raised.

        with Sealed(Planner(...)) as planner:
            planner.call(Planner.read)
            draft = planner.call(Planner.draft, may_grow=True)  # This sees what `read` has changed.

    What the child is depends on where the block is entered:

    - In the user's process, the child is a fork if possible, and otherwise a new process that is sent a pickle of the
      subject. Either seals itself and keeps only this `access`. A fork that stalls in its first call is replaced by a
      new process, since it may be waiting for a lock or a thread pool that it has inherited without their threads.
    - In a sealed process, the child is a fork that inherits the seal. If a fork is not possible there is no child: the
      calls run in the same process, on a copy of the subject.
    """

    def __init__(self, subject: T, access: Access = NO_ACCESS) -> None:
        self._subject = subject
        self._access = access
        self._child: Child | None = None
        self._resources = ExitStack()
        self._is_unused_fork = False
        """Whether the child is a fork of the user's process, and has had no call yet."""

    def __enter__(self) -> "Sealed[T]":
        try:
            self._start()
        except BaseException as error:
            self._resources.close()
            if isinstance(error, OSError):
                failure = Failure("crashed", f"no process could be started for it ({describe(error)})")
                raise ChildFailed(failure) from error
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def call(self, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Return `method(subject, *args, **kwargs)` from the child, which works to this thread's deadline."""
        if self._child is None:
            return method(self._subject, *args, **kwargs)
        may_be_replaced = self._is_unused_fork
        try:
            return self.begin(method, *args, **kwargs).receive()
        except ChildFailed as error:
            if not (may_be_replaced and self._child.has_stalled) or is_out_of_time():
                raise
            self._replace_stalled_fork(self._child, error)
        return self.begin(method, *args, **kwargs).receive()

    def _replace_stalled_fork(self, fork: Child, stall: ChildFailed) -> None:
        """Start a new process in place of a fork. If none can be started, raise the fork's failure."""
        self._resources.close()
        try:
            self._spawn(self._new_seal_config())
        except Exception as error:
            self._resources.close()
            self._child = fork
            raise stall from error
        self.abandon_when(fork.is_abandoned)

    def begin(self, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs) -> Child:
        """Start what `call` does, and return the child to receive the result from. There must be a child."""
        assert self._child is not None
        self._is_unused_fork = False
        seconds_left = flags.deadline - time.monotonic()
        self._child.send(pickle.dumps((method, args, kwargs, seconds_left)))
        return self._child

    def abandon_when(self, condition: Callable[[], bool]) -> None:
        """Check a condition while waiting for the child, and treat the child as out of time once it is true."""
        if self._child is not None:
            self._child.is_abandoned = condition

    def _start(self) -> None:
        current_seal = seal.current()
        can_fork = forking.is_possible()
        if current_seal is None:
            if can_fork:
                _prepare_for_sealing()
                self._fork(self._new_seal_config())
                self._is_unused_fork = True
            else:
                self._spawn(self._new_seal_config())
        elif can_fork:
            self._fork(config=None)
        else:
            self._subject = shipping.copy_of(self._subject)
            self._resources.enter_context(current_seal.temporary_files())

    def _new_seal_config(self) -> _SealConfig:
        folder = self._resources.enter_context(scratch_folder())
        gpu_count = torch.cuda.device_count()  # This asks NVML, which leaves the driver alone.
        return _SealConfig(folder, self._access, gpu_count, parent_uses_a_gpu=torch.cuda.is_initialized())

    def _fork(self, config: _SealConfig | None) -> None:
        """Start the child as a fork. Only the parent returns. Without a `config`, this process is sealed already."""
        try:
            self._child = forking.fork(may_idle=self._access.is_a_script)
        except Forked as error:
            forked = error
        else:
            self._resources.callback(self._child.close)
            return
        # The rest runs in the child. Inside the `except` block, the user's code would find an exception being handled.
        try:
            if config is None:
                detach_inner_fork(forked)
            else:
                _seal_this_process(config, forked)
            _serve(forked.connection, self._subject)
        finally:
            os._exit(1)

    def _spawn(self, config: _SealConfig) -> None:
        """Start the child as a new process, and send it the two messages that `serve_in_new_process` waits for."""
        self._child = spawning.spawn(keeps_terminal=self._access.is_a_script)
        self._resources.callback(self._child.close)
        self._child.send(pickle.dumps((config, forking.IS_SUPPORTED, read_settings(), sys.argv)))
        self._child.send(shipping.dumps(self._subject))


def _prepare_for_sealing() -> None:
    """Do in the parent, once, what each fork would otherwise do anew: an import, and a cached listing of packages."""
    from lightning_memsize.isolation import inheritance  # noqa: F401

    imported_packages()


def run_sealed(work: Callable[[], R], access: Access = NO_ACCESS) -> R:
    """Return `work()`, from a sealed process that ends with the call. `Sealed` has the details."""
    with Sealed(work, access) as child:
        return child.call(call_subject)


def call_subject(work: Callable[[], R]) -> R:
    """Call the subject of `run_sealed`. A lambda would not do, since the function goes to the child by its name."""
    return work()


def run_in_subprocess(work: Callable[[], R]) -> R:
    """Return `work()` from a fork that is not sealed, so that asking the GPU's driver does not start it here.

    Once the driver has been started, a process can no longer fork ranks that use it. If there is no fork, no GPU, or
    the driver runs already, the work is done in this process. The work must be our own code, and never the user's.
    """
    if not forking.IS_SUPPORTED:
        return work()
    if torch.cuda.is_initialized() or torch.cuda.device_count() == 0:
        return work()
    try:
        child = forking.fork()
    except Forked:
        answer_and_exit(work)
    try:
        return child.receive()
    except (ChildFailed, RuntimeError):  # The driver has been started in a way that torch.cuda does not know of.
        return work()
    finally:
        child.close()


def serve_in_new_process(connection_handle: int, kill_pipe_end: int | None) -> NoReturn:
    """Run a spawned child from start to end. Windows has no kill pipe, and passes None for it.

    The child is sealed before it unpickles anything of the user's, since unpickling runs the user's code.
    """
    try:
        if kill_pipe_end is not None:
            arm_kill_pipe(kill_pipe_end)
        connection = spawning.connection_from(connection_handle)
        connect_to_parent(connection)
        config, is_fork_supported, settings, argv = connection.recv()
        forking.IS_SUPPORTED = is_fork_supported
        sys.argv = argv
        _seal_this_process(config, forked=None)
        apply_settings(settings)
        subject = shipping.loads(connection.recv_bytes())
        _serve(connection, subject)
    finally:
        os._exit(1)


def _seal_this_process(config: _SealConfig, forked: Forked | None) -> None:
    """Seal a child of the user's process. `forked` is None in a spawned child, which has inherited nothing to replace.

    The order matters. `seal.begin` moves the temporary folder into the scratch folder, so that the private copies of
    inherited files are made there. The restrictions come last.
    """
    _limit_harm_of_a_crash()
    new_seal = seal.begin(config.folder, config.access)
    if forked is not None:
        from lightning_memsize.isolation.inheritance import stop_sharing_with_parent

        kept_descriptors = set(forked.own_descriptors)
        if config.access.is_a_script:
            kept_descriptors.update(_STANDARD_STREAMS)
        stop_sharing_with_parent(kept_descriptors)
    if not config.access.is_a_script:
        convenience_patches.silence_output()
        convenience_patches.avoid_waiting_for_threads()
    hide_gpus(config.gpu_count)
    device_memory.set_parent_uses_a_gpu(config.parent_uses_a_gpu)
    new_seal.apply()


def _limit_harm_of_a_crash() -> None:
    """Have the kernel kill this process and not the user's if memory runs out, and write no core file of a crash."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def detach_inner_fork(forked: Forked) -> None:
    """In a fork of a sealed process, stop sharing files and output with that process. The seal itself is inherited."""
    from lightning_memsize.isolation.inheritance import stop_sharing_with_parent

    inherited_seal = seal.current()
    assert inherited_seal is not None
    stop_sharing_with_parent(forked.own_descriptors)
    convenience_patches.silence_output()
    convenience_patches.avoid_waiting_for_threads()
    _open_until_exit.enter_context(inherited_seal.temporary_files())


def _serve(connection: Any, subject: object) -> NoReturn:
    """Make the calls that `Sealed.call` sends, until the parent closes the connection. Then end this process.

    The user's code may fork, and come back here in the wrong process. Such a process exits without answering.
    """
    serving_pid = os.getpid()
    with suppress(EOFError, ConnectionError):
        while os.getpid() == serving_pid:
            method, args, kwargs, seconds_left = connection.recv()
            flags.deadline = time.monotonic() + seconds_left
            outcome = pickled_outcome_of(lambda: method(subject, *args, **kwargs))  # noqa: B023
            if os.getpid() == serving_pid:
                send_to_parent(outcome)
    if os.getpid() == serving_pid:
        # A parent that dies closes the connection before the kill pipe. The pipe can kill this process's group only
        # while its reading end is still open, so this process must not exit first.
        time.sleep(_WAIT_FOR_KILL_SECONDS)
    os._exit(0)
