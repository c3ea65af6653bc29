"""The CPU allocator's events. That allocator keeps no statistics, and reports only to a profiler.

The profiler used is the legacy one. Unlike Kineto it has no process-wide state, so a scheduled `torch.profiler` that
is waiting or warming up is not disturbed, and it prints nothing when it starts.
"""

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch

# c10/util/logging_is_not_google_glog.h
_GLOG_ERROR = 2
# The name of c10's variable for its log level, and that name as MSVC mangles it.
_LOG_LEVEL_SYMBOLS = ("FLAGS_caffe2_log_level", "?FLAGS_caffe2_log_level@@3HA")


def profiler_is_active() -> bool:
    """Return whether any torch profiler is recording this thread, ours included."""
    # The first is per thread; the second is process-wide, and also covers profilers of all threads.
    return bool(torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled)


class AllocatorEvents:
    """A recording of the CPU allocator, from construction until `stop`.

    A thread can run only one profiler, and the user's comes first. If someone starts another on this thread, the
    recording ends there and `interrupted` is set. The same happens in a child that this thread forks.
    """

    def __init__(self) -> None:
        self.interrupted = False
        """Whether the recording ended before `stop`, and so is incomplete."""
        self._thread_id = threading.get_ident()
        self._records_by_thread: list[list[Any]] = []
        config = _memory_only_config()
        # If a step raises, the stack undoes the steps before it. Otherwise `pop_all` keeps the undoing for later.
        with ExitStack() as stack:
            stack.enter_context(_without_cpp_warnings())

            # Every profiler starts through these two, and would raise if it found ours running.
            for name in ("_prepare_profiler", "_enable_profiler"):
                stack.enter_context(patch(Effect.PROFILER, torch.autograd.profiler, name, self._start_other_profiler))

            # Allocations are reported directly. Recording operators too is what makes profiling slow.
            torch.autograd._enable_record_function(False)
            stack.callback(torch.autograd._enable_record_function, True)

            # The function that stops the profiler is looked up first, so that none is started without it.
            disable_profiler = torch.autograd._disable_profiler_legacy
            torch.autograd._enable_profiler_legacy(config)
            stack.callback(lambda: self._records_by_thread.extend(disable_profiler()))

            _running_recordings.append(self)
            stack.callback(_running_recordings.remove, self)
            self._undo = stack.pop_all()

    @property
    def sees_this_thread(self) -> bool:
        """Whether the calling thread is the one that started the recording."""
        return threading.get_ident() == self._thread_id

    def stop(self) -> list[int]:
        """End the recording, and return the size of each allocation and minus the size of each free, in order."""
        self._undo.close()
        records_by_thread = [records for records in self._records_by_thread if records]
        self._records_by_thread = []
        records = list(itertools.chain.from_iterable(records_by_thread))
        if len(records_by_thread) > 1:
            # A record gives no time of its own, only the time from it to another record.
            time_since_first = records[0].cpu_elapsed_us
            records.sort(key=time_since_first)
        sizes = [record.cpu_memory_usage() for record in records]
        # The profiler's own marks have no size.
        return [size for size in sizes if size]

    def _start_other_profiler(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._interrupt()
        return original(*args, **kwargs)

    def _interrupt(self) -> None:
        """End the recording early, if the calling thread is the one that started it."""
        if self.sees_this_thread:
            self.interrupted = True
            self._undo.close()


def _memory_only_config() -> Any:
    """Return the configuration of a legacy profiler that records memory and nothing optional besides."""
    profiler = torch._C._profiler
    # The constructor takes its arguments by position.
    record_shapes = False
    profile_memory = True
    with_stack = False
    with_flops = False
    with_modules = False
    return profiler.ProfilerConfig(
        profiler.ProfilerState.CPU,
        record_shapes,
        profile_memory,
        with_stack,
        with_flops,
        with_modules,
        profiler._ExperimentalConfig(),
    )


_running_recordings: list[AllocatorEvents] = []


def _stop_in_child() -> None:
    """Stop recording in a forked child. A loader's worker would otherwise grow for as long as it lives."""
    for recording in list(_running_recordings):
        recording._interrupt()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)  # Effect.FORK_HANDLER


@contextmanager
def _without_cpp_warnings() -> Iterator[None]:
    """Mute c10, whose CPUAllocator.cpp warns when a block older than the profiler is freed, as in every step."""
    level = _cpp_log_level()
    previous_level = level.value
    level.value = max(previous_level, _GLOG_ERROR)
    try:
        yield
    finally:
        level.value = previous_level


@functools.cache
def _cpp_log_level() -> ctypes.c_int:
    """Return c10's variable for its log level.

    Python can otherwise set the level only through the environment, before torch is imported.
    """
    for path in (Path(torch.__file__).parent / "lib").glob("*c10.*"):
        for symbol in _LOG_LEVEL_SYMBOLS:
            try:
                return ctypes.c_int.in_dll(ctypes.CDLL(str(path)), symbol)
            except (OSError, ValueError):
                continue
    # Builds on glog have no such flag. They print the warning, which is harmless.
    return ctypes.c_int()
