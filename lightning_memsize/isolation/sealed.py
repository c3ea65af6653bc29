"""Sealed: an object of ours at work in a sealed child process, with all of the user's objects that it leads to."""

import os
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Concatenate, Generic, NamedTuple, NoReturn, ParamSpec, TypeVar

import torch

from lightning_memsize._compat.origins import imported_packages
from lightning_memsize._compat.torch_cuda import hide_gpus
from lightning_memsize.isolation import device_memory, forking, outside, seal, shipping, spawning
from lightning_memsize.isolation.access import NO_ACCESS, Access
from lightning_memsize.isolation.channel import answer_and_exit, connect_to_parent, outcome_of, tell_parent
from lightning_memsize.isolation.child import Child, ChildFailed
from lightning_memsize.isolation.forking import Forked
from lightning_memsize.isolation.kill_pipe import hold_lifeline
from lightning_memsize.isolation.scratch import scratch_folder
from lightning_memsize.isolation.state import flags
from lightning_memsize.records.notes import Failure, describe

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
_STANDARD_STREAMS = (0, 1, 2)
_LAST_WAIT_SECONDS = 2.0


class _Setting(NamedTuple):
    """What the first sealed child is told by the user's process."""

    folder: str
    access: Access
    gpus: int
    uses_a_gpu: bool


class Sealed(Generic[T]):
    """Keeps `subject` in a child process for the length of a `with` block, and calls its methods there.

    Whatever those calls change, in the subject or in anything else, ends with the block. Their arguments and results
    are pickled, and results must be plain data. A child that crashes, stalls or overruns raises ChildFailed.

        with Sealed(Planner(request)) as planner:
            proposal = planner.call(Planner.propose)

    From the user's process, the child is a fork or else a new process that is sent a pickle of the subject. It seals
    itself and keeps only this `access`. Inside a sealed process, the child is a fork that inherits the seal. Where
    there is no fork, a copy of the subject takes its place.
    """

    def __init__(self, subject: T, access: Access = NO_ACCESS) -> None:
        self._subject = subject
        self._access = access
        self._child: Child | None = None
        self._resources = ExitStack()

    def __enter__(self) -> "Sealed[T]":
        try:
            self._start()
        except BaseException as error:
            self._resources.close()
            if isinstance(error, OSError):
                raise ChildFailed(
                    Failure("crashed", f"no process could be started for it ({describe(error)})")
                ) from error
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def call(self, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._child is None:
            return method(self._subject, *args, **kwargs)
        self._child.send(pickle.dumps((method, args, kwargs, flags.deadline - time.monotonic())))
        return self._child.receive()

    def abandon_when(self, condition: Callable[[], bool]) -> None:
        if self._child is not None:
            self._child.is_abandoned = condition

    def _start(self) -> None:
        outer = seal.current()
        if outer is not None and not forking.is_possible():
            self._subject = shipping.copy_of(self._subject)
            self._resources.enter_context(outer.own_files())
        elif outer is not None:
            self._fork(None)
        elif forking.is_possible():
            _prepare_for_sealing()
            self._fork(self._new_setting())
        else:
            self._spawn(self._new_setting())

    def _new_setting(self) -> _Setting:
        folder = self._resources.enter_context(scratch_folder())
        # `device_count` asks NVML, which leaves the driver alone.
        return _Setting(folder, self._access, torch.cuda.device_count(), torch.cuda.is_initialized())

    def _fork(self, setting: _Setting | None) -> None:
        try:
            self._child = forking.fork(may_idle=self._access.is_a_script)
        except Forked as error:
            forked = error
        else:
            self._resources.callback(self._child.close)
            return
        # This is outside the handler, where the user's code would find an exception in flight.
        try:
            if setting is None:
                settle_inner_fork(forked)
            else:
                _seal_this_process(setting, forked)
            _serve(forked.connection, self._subject)
        finally:
            os._exit(1)

    def _spawn(self, setting: _Setting) -> None:
        self._child = spawning.spawn(keeps_terminal=self._access.is_a_script)
        self._resources.callback(self._child.close)
        self._child.send(pickle.dumps((setting, forking.IS_SUPPORTED, shipping.settings(), sys.argv)))
        self._child.send(shipping.dumps(self._subject))


def run_sealed(work: Callable[[], R], access: Access = NO_ACCESS) -> R:
    """Return `work()`, from a child process that ends with it."""
    with Sealed(work, access) as child:
        return child.call(_call)


def _call(work: Callable[[], R]) -> R:
    return work()


def run_in_subprocess(work: Callable[[], R]) -> R:
    """Return `work()` from a fork that is not sealed, so that asking the GPU's driver does not start it here.

    This is only for our own code. Once the driver has been started, a process can no longer fork ranks that use it.
    """
    if not forking.IS_SUPPORTED or torch.cuda.is_initialized() or not torch.cuda.device_count():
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


def serve_in_new_process(handle: int, lifeline: int) -> NoReturn:
    """This is the whole program of a spawned child. It is sealed before it unpickles anything of the user's."""
    try:
        if sys.platform != "win32":
            hold_lifeline(lifeline)
        connection = spawning.connection_from(handle)
        connect_to_parent(connection)
        setting, forking.IS_SUPPORTED, torch_settings, sys.argv = connection.recv()
        _seal_this_process(setting, None)
        shipping.apply(torch_settings)
        _serve(connection, shipping.loads(connection.recv_bytes()))
    finally:
        os._exit(1)


def _prepare_for_sealing() -> None:
    """Do here, once, what each fork would otherwise do anew."""
    from lightning_memsize.isolation import inheritance  # noqa: F401

    imported_packages()


def _seal_this_process(setting: _Setting, forked: Forked | None) -> None:
    forking.be_expendable()
    new_seal = seal.begin(setting.folder, setting.access)
    if forked is not None:
        from lightning_memsize.isolation.inheritance import cut_off

        streams = _STANDARD_STREAMS if setting.access.is_a_script else ()
        cut_off(kept={*forked.own_descriptors, *streams})
    if not setting.access.is_a_script:
        outside.fall_silent()
        outside.do_without_other_threads()
    hide_gpus(setting.gpus)
    device_memory.set_parent_uses_a_gpu(setting.uses_a_gpu)
    new_seal.apply()


def settle_inner_fork(forked: Forked) -> None:
    """In a fork of a sealed process, stop sharing files and output with that process."""
    from lightning_memsize.isolation.inheritance import cut_off

    inherited = seal.current()
    assert inherited is not None
    cut_off(kept=forked.own_descriptors)
    outside.fall_silent()
    outside.do_without_other_threads()
    _until_the_end.enter_context(inherited.own_files())


_until_the_end = ExitStack()


def _serve(connection: Any, subject: object) -> NoReturn:
    """Answer calls until the parent hangs up."""
    process = os.getpid()
    with suppress(EOFError, ConnectionError):
        # The user's code may fork, and come back here in the wrong process.
        while os.getpid() == process:
            method, args, kwargs, seconds_left = connection.recv()
            flags.deadline = time.monotonic() + seconds_left
            outcome = outcome_of(lambda: method(subject, *args, **kwargs))  # noqa: B023
            if os.getpid() == process:
                tell_parent(outcome)
    if os.getpid() == process:
        # A parent that dies closes the connection first. The lifeline can kill the group only while it is held.
        time.sleep(_LAST_WAIT_SECONDS)
    os._exit(0)
