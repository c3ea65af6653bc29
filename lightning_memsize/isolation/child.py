"""This module is the parent's side of a child process: it waits for answers, and ends a child that gives none."""

import math
import pickle
import selectors
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import psutil

from lightning_memsize.isolation.channel import (
    CallRequest,
    Raised,
    Returned,
    StillWorking,
    load_plain_data,
    pickled_outcome_of,
    return_or_raise,
    send_to_parent,
)
from lightning_memsize.isolation.state import flags
from lightning_memsize.records.notes import Failure

IDLE_SECONDS = 15.0
"""A child that does next to nothing for this long is waiting for something that it lacks, such as a parent's thread."""
GRACE_SECONDS = 20.0
"""The time that a child gets beyond the time limit.

At the limit a child stops by itself, and then still needs a moment for the parts of an estimate that take no step.
"""
LONGEST_EXIT_SECONDS = 5.0
"""The longest that a parent waits for a killed child to be gone."""

# A child that has used this much more processor time is not idle.
_BUSY_CPU_SECONDS = 0.1
# The parent waits this long for a message, and then checks on the child.
_POLL_SECONDS = 0.5
# The attribute that `is_interruption` looks for on an exception.
_INTERRUPTION = "_memsize_interruption"


class ChildFailed(Exception):
    """A child process gave no answer, for the reason in `failure`."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        return self.failure.detail or "planning reached its time_limit"


def is_interruption(error: Exception) -> bool:
    """Tell whether a signal handler of the user's raised this error while a child was waited for.

    Such an error is no failure of planning, and must reach the user.
    """
    return _INTERRUPTION in vars(error)


def handled_signals() -> list[int]:
    """Return the signals for which this process has a Python handler.

    A child must ignore those signals, because a job scheduler sends them to every process of a job.
    """
    return [int(number) for number in signal.valid_signals() if callable(signal.getsignal(number))]


class ProcessHandle(Protocol):
    """The part of a child that depends on whether it was forked or spawned."""

    pid: int

    def poll(self) -> int | None:
        """Return the exit status, or None while the process runs. As in `subprocess`, -N means ended by signal N."""

    def kill(self) -> None:
        """Kill the process and all that it has started. A second call does no harm."""


class Child:
    """A running child process, as its parent sees it.

    The parent sends a call with `send`, and waits for the outcome with `receive`. That waits half a second at a time,
    and in between checks whether the child has died, has stalled or is out of time. Any of the three is final: the
    child is killed, and every later `receive` raises the same failure. A child that `may_idle` never counts as stalled.

    Waiting blocks no signal, so the user's handlers and Ctrl-C work as they always do.
    """

    def __init__(self, process: ProcessHandle, connection: Any, *, may_idle: bool = False) -> None:
        self.is_abandoned: Callable[[], bool] = lambda: False
        """A condition that is checked while waiting. Once it is true, the child is taken to be out of time."""
        self.has_stalled = False
        """Whether the child has failed by doing nothing for too long."""
        self._process = process
        self._connection = connection
        self._idle_limit_seconds = math.inf if may_idle else IDLE_SECONDS
        self._idle_seconds = 0.0
        self._cpu_seconds_when_busy = 0.0
        """The processor time that the child had used when it was last seen to be busy."""
        self._failure: Failure | None = None

    def send(self, message: bytes) -> None:
        """Send a pickled message. If the child is gone, do nothing: `receive` tells what has become of it."""
        if self._failure is None and self._process.poll() is None:
            with suppress(ConnectionError):
                self._connection.send_bytes(message)

    def receive(self) -> Any:
        """Return or raise what the child's work did, and make the calls that the child asks for meanwhile.

        Raises:
            ChildFailed: If the child has died, has stalled or is out of time.
        """
        kill_deadline = kill_deadline_from_now()
        while (outcome := self.take_message(kill_deadline)) is None:
            pass
        return return_or_raise(outcome)

    def take_message(self, kill_deadline: float) -> Returned | Raised | None:
        """Do one round of `receive`. Return the outcome of the child's work if that has come, and otherwise None."""
        if self._failure is not None:
            self._process.kill()
            raise ChildFailed(self._failure)
        message = self._next_message()
        if isinstance(message, Returned | Raised):
            return message
        if isinstance(message, CallRequest):
            self.send(pickled_outcome_of(message.function, *message.args))
        elif self._failure is None and self._is_out_of_time(kill_deadline):
            self._failure = Failure("out_of_time")
        # This process may be a child too, whose parent would take all this waiting for a stall.
        send_to_parent(pickle.dumps(StillWorking()))
        return None

    def fileno(self) -> int:
        """Return the descriptor on which the child's messages come."""
        return int(self._connection.fileno())

    def close(self) -> None:
        """Close the connection, and kill the child with all that it has started."""
        self._connection.close()
        self._process.kill()

    def _is_out_of_time(self, kill_deadline: float) -> bool:
        return time.monotonic() > kill_deadline or self.is_abandoned()

    def _next_message(self) -> Any:
        """Return the next message. If none comes within one poll, note whether the child has failed and return None."""
        try:
            if self._wait_for_message():
                self._idle_seconds = 0.0
                return load_plain_data(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            self._process.kill()
        exit_status = self._process.poll()
        if exit_status is not None:
            self._failure = Failure("crashed", f"the process that ran it {_describe_exit(exit_status)}")
        elif self._is_stalled():
            detail = f"it waited for {self._idle_limit_seconds:.0f} s, as for a thread or a lock of the real run"
            self._failure = Failure("crashed", detail)
            self.has_stalled = True
        return None

    def _wait_for_message(self) -> bool:
        """Wait for one poll, and tell whether there is something to read. The user's signal handlers run in here."""
        try:
            return self._connection.poll(_POLL_SECONDS)
        except Exception as error:
            vars(error)[_INTERRUPTION] = True
            raise

    def _is_stalled(self) -> bool:
        """Count one more poll without a message, and tell whether the child has now been idle for too long.

        Polls are counted in place of reading the clock, so that a job which was suspended is not taken for stalled.
        """
        self._idle_seconds += _POLL_SECONDS
        if self._idle_seconds < self._idle_limit_seconds / 3:
            return False
        cpu_seconds = _cpu_seconds_of(self._process.pid)
        # The sum can also fall, when one of the child's own subprocesses ends.
        if abs(cpu_seconds - self._cpu_seconds_when_busy) >= _BUSY_CPU_SECONDS:
            self._cpu_seconds_when_busy = cpu_seconds
            self._idle_seconds = 0.0
        return self._idle_seconds >= self._idle_limit_seconds


def kill_deadline_from_now() -> float:
    """Return the moment at which a child that begins its work now is killed for overrunning."""
    return max(flags.deadline, time.monotonic()) + GRACE_SECONDS


def children_to_attend_to(children: list[Child]) -> list[Child]:
    """Wait for one poll, and return the forks that have a message. If none has, return the first, to be checked on."""
    with selectors.DefaultSelector() as selector:
        for child in children:
            selector.register(child, selectors.EVENT_READ, child)
        return [key.data for key, _ in selector.select(_POLL_SECONDS)] or children[:1]


def _cpu_seconds_of(pid: int) -> float:
    """Return the processor time of a process and of all that it has started, such as a compiler."""
    seconds = 0.0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def _describe_exit(exit_status: int) -> str:
    """Return the end of a sentence about how a process ended."""
    try:
        return f"was ended by {signal.Signals(-exit_status).name}"
    except ValueError:
        return f"exited with status {exit_status}"
