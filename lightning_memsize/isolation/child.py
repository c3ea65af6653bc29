"""The parent's side of a child process: waiting for its answers, and ending it if it stalls or overruns."""

import math
import pickle
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import psutil

from lightning_memsize.isolation.channel import (
    Question,
    StillWorking,
    in_users_process,
    outcome_of,
    plain_data_in,
    result_of,
    tell_parent,
)
from lightning_memsize.isolation.state import flags
from lightning_memsize.records.notes import Failure

IDLE_SECONDS = 15.0
"""A child that does next to nothing for this long is waiting for something that it lacks, such as a parent's thread."""
_BUSY_CPU_SECONDS = 0.1
# At the time limit a child stops by itself, and then still needs a moment for the terms that take no step.
GRACE_SECONDS = 20.0
_TICK_SECONDS = 0.5
_INTERRUPTION = "_memsize_interruption"


class ChildFailed(Exception):
    """A child process gave no answer."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        return self.failure.detail or "planning reached its time_limit"


def is_interruption(error: Exception) -> bool:
    """Whether a signal handler of the user's raised this while a child was waited for. It must reach the user."""
    return _INTERRUPTION in vars(error)


class Process(Protocol):
    pid: int

    def poll(self) -> int | None:
        """Return the exit status once there is one. It is the negative number of a signal that ended the process."""

    def end(self) -> None:
        """Kill the process and all that it has started."""


class Child:
    """A running child. Waiting for it blocks no signal, so the user's handlers and Ctrl-C work as they always do."""

    def __init__(self, process: Process, connection: Any, *, may_idle: bool = False) -> None:
        self.is_abandoned: Callable[[], bool] = lambda: False
        """This is asked now and then while waiting. Once it is true, the child is taken to be out of time."""
        self._process = process
        self._connection = connection
        self._idle_limit_seconds = math.inf if may_idle else IDLE_SECONDS
        self._idle_seconds = 0.0
        self._cpu_seconds = 0.0
        self._failure: Failure | None = None

    def send(self, message: bytes) -> None:
        # `receive` tells what has become of a child that is gone.
        if self._failure is None and self._process.poll() is None:
            with suppress(ConnectionError):
                self._connection.send_bytes(message)

    def receive(self) -> Any:
        """Return or raise what the child's work did, and answer its questions meanwhile. Raises ChildFailed."""
        last_moment = max(flags.deadline, time.monotonic()) + GRACE_SECONDS
        while self._failure is None:
            message = self._next_message()
            if isinstance(message, Question):
                self.send(outcome_of(in_users_process, message.function, *message.args))
            elif message is not None and not isinstance(message, StillWorking):
                return result_of(message)
            elif time.monotonic() > last_moment or self.is_abandoned():
                self._failure = self._failure or Failure("out_of_time")
            tell_parent(pickle.dumps(StillWorking()))
        self._process.end()
        raise ChildFailed(self._failure)

    def close(self) -> None:
        self._connection.close()
        self._process.end()

    def _next_message(self) -> Any:
        """Wait for one tick. If no message has come by then, see how the child is doing."""
        try:
            if self._has_message():
                self._idle_seconds = 0.0
                return plain_data_in(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            self._process.end()
        status = self._process.poll()
        if status is not None:
            self._failure = Failure("crashed", f"the process that ran it {_ending(status)}")
        elif self._is_stalled():
            waited = f"it waited for {self._idle_limit_seconds:.0f} s, as for a thread or a lock of the real run"
            self._failure = Failure("crashed", waited)
        return None

    def _has_message(self) -> bool:
        try:
            return self._connection.poll(_TICK_SECONDS)
        except Exception as error:
            vars(error)[_INTERRUPTION] = True
            raise

    def _is_stalled(self) -> bool:
        """Ticks are counted and not the clock, so that a job which was suspended is not taken for one that stalls."""
        self._idle_seconds += _TICK_SECONDS
        if self._idle_seconds < self._idle_limit_seconds / 3:
            return False
        cpu_seconds = _cpu_seconds_of(self._process.pid)
        if abs(cpu_seconds - self._cpu_seconds) >= _BUSY_CPU_SECONDS:
            self._cpu_seconds = cpu_seconds
            self._idle_seconds = 0.0
        return self._idle_seconds >= self._idle_limit_seconds


def _cpu_seconds_of(pid: int) -> float:
    """Return the processor time of a process and of all that it has started, such as a compiler."""
    seconds = 0.0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for member in (process, *process.children(recursive=True)):
            seconds += sum(member.cpu_times()[:4])
    return seconds


def _ending(status: int) -> str:
    names = {each.value: each.name for each in signal.Signals}
    return f"was ended by {names[-status]}" if -status in names else f"exited with status {status}"
