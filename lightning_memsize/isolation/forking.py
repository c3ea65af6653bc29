"""Doing work in a short-lived fork, so that this process can still fork its ranks afterwards.

On a machine with a GPU, the first backward of any tensor starts autograd's device threads and the CUDA driver
(torch/csrc/autograd/engine.cpp). Neither survives a fork, and nothing stops them again.
"""

import gc
import os
import pickle
import random
import select
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import psutil
import torch

from lightning_memsize._compat.torch_fork import is_bad_fork
from lightning_memsize._compat.torch_tensors import no_torch_function
from lightning_memsize.process.effects import Effect
from lightning_memsize.process.patching import answer, patch

T = TypeVar("T")
# A fork has none of its parent's threads. One that uses no processor time for this long is waiting for one of them.
IDLE_SECONDS = 10.0

_is_apart = _is_starting = False


def is_apart() -> bool:
    """Whether this process is such a fork, in which nothing lasts."""
    return _is_apart


def is_starting_apart() -> bool:
    """Whether it is a new fork, which first runs a backward of its own to see whether it can."""
    return _is_starting


def apart(work: Callable[[], T]) -> T:
    """`work()`, whose result must pickle. It runs here if a fork would save nothing, or cannot do it."""
    outcome = in_a_fork(work) if _has_unused_gpu() else []
    return outcome[0] if outcome else work()


def _has_unused_gpu() -> bool:
    if sys.platform != "linux" or _is_apart or torch.cuda.is_initialized():
        return False
    is_launched = torch.distributed.is_available() and torch.distributed.is_initialized()
    # `device_count` asks NVML, which leaves the driver alone.
    return not is_launched and torch.cuda.device_count() > 0


def in_a_fork(work: Callable[[], T]) -> list[T]:
    """The result, or nothing if the fork failed."""
    try:
        return fork()
    except Forked as child:
        try:
            child.reply(work())
        finally:
            os._exit(0)


class Forked(BaseException):
    """Raised in the child, which so gets back to whichever caller has work for it."""

    def __init__(self, writing: int) -> None:
        self.descriptor = writing

    def reply(self, result: object) -> NoReturn:
        try:
            with open(self.descriptor, "wb") as pipe:
                pickle.dump([result], pipe)
        finally:
            os._exit(0)


def fork() -> list[Any]:
    """Wait for the child's reply, and return it. Nothing if the fork failed."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # The fork would write what is buffered a second time.
            stream.flush()
    random_state = random.getstate()  # Python seeds a fork afresh.
    reading, writing = os.pipe()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # About other threads, which `_receive` allows for.
            child = os.fork()
    except OSError:
        child = None
    if child == 0:
        _start_apart(random_state)
        raise Forked(writing)
    os.close(writing)
    try:
        return [] if child is None else pickle.loads(_receive(child, reading))
    except Exception:
        return []
    finally:
        os.close(reading)
        if child is not None:
            with suppress(OSError):  # A program that ignores SIGCHLD has no children to wait for.
                if not os.waitpid(child, os.WNOHANG)[0]:
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)


def _start_apart(random_state: tuple[Any, ...]) -> None:
    global _is_apart, _is_starting
    _is_starting = True
    try:
        gc.freeze()  # The parent's garbage may have finalizers that delete its files.
        signal.set_wakeup_fd(-1)
        random.setstate(random_state)
        # OpenMP would wait for the parent's threads. The CPU's scratch memory must still be worked out for them all.
        patch(Effect.FORK, torch, "get_num_threads", answer(torch.get_num_threads()))
        torch.set_num_threads(1)
        with no_torch_function():
            _is_apart = not is_bad_fork()
    finally:
        _is_starting = False
        if not _is_apart:
            os._exit(0)


def _receive(child: int, reading: int) -> bytes:
    """All that the child writes, or as much as it has written when it stalls."""
    poll = select.poll()
    poll.register(reading, select.POLLIN)
    data, used_seconds, last_busy = bytearray(), 0.0, time.monotonic()
    while time.monotonic() - last_busy < IDLE_SECONDS:
        if poll.poll(200):
            if not (chunk := os.read(reading, 1 << 20)):
                break
            data += chunk
        elif (now := sum(psutil.Process(child).cpu_times()[:2])) != used_seconds:
            used_seconds, last_busy = now, time.monotonic()
    return bytes(data)
