"""The CPU allocator's events. It has no statistics call, and reports only to a profiler.

The profiler used is the legacy one. Unlike Kineto it has no process-wide state, so a scheduled `torch.profiler` that
is waiting or warming up is not disturbed, and it prints nothing when it starts.
"""

import ctypes
import functools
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


def profiler_is_active() -> bool:
    # The first is per thread; the second is process-wide, and also covers profilers of all threads.
    return bool(torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled)


class AllocatorEvents:
    """Records from construction until `stop`, or until someone else starts a profiler on this thread."""

    def __init__(self) -> None:
        self.interrupted = False
        self._thread = threading.get_ident()
        self._records: list[list[Any]] = []
        profiler = torch._C._profiler
        memory_only = (False, True, False, False, False)  # shapes, memory, stacks, FLOPs, modules
        config = profiler.ProfilerConfig(profiler.ProfilerState.CPU, *memory_only, profiler._ExperimentalConfig())
        with ExitStack() as stack:
            stack.enter_context(_without_cpp_warnings())
            # Every profiler starts through these two, and would raise if it found ours running.
            for name in ("_prepare_profiler", "_enable_profiler"):
                stack.enter_context(patch(Effect.PROFILER, torch.autograd.profiler, name, self._start_another))
            # Allocations are reported directly. Recording operators too is what makes profiling slow.
            torch.autograd._enable_record_function(False)
            stack.callback(torch.autograd._enable_record_function, True)
            disable = torch.autograd._disable_profiler_legacy
            torch.autograd._enable_profiler_legacy(config)
            stack.callback(lambda: self._records.extend(disable()))
            _recording.append(self)
            stack.callback(_recording.remove, self)
            self._undo = stack.pop_all()

    @property
    def sees_this_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def stop(self) -> list[int]:
        """The size of each allocation, and minus the size of each free, in order."""
        self._undo.close()
        threads = [records for records in self._records if records]
        self._records = []
        records = [record for thread in threads for record in thread]
        if len(threads) > 1:
            records.sort(key=records[0].cpu_elapsed_us)
        return [size for record in records if (size := record.cpu_memory_usage())]

    def _start_another(self, start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._step_aside()
        return start(*args, **kwargs)

    def _step_aside(self) -> None:
        if self.sees_this_thread:
            self.interrupted = True
            self._undo.close()


_recording: list[AllocatorEvents] = []


def _stop_in_child() -> None:
    """Stop recording in a forked child. A loader's worker would otherwise grow for as long as it lives."""
    for events in list(_recording):
        events._step_aside()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)  # Effect.FORK_HANDLER


@contextmanager
def _without_cpp_warnings() -> Iterator[None]:
    """Mute c10, whose CPUAllocator.cpp warns when a block older than the profiler is freed, as in every step."""
    level = _cpp_log_level()
    before = level.value
    level.value = max(before, _GLOG_ERROR)
    try:
        yield
    finally:
        level.value = before


@functools.cache
def _cpp_log_level() -> ctypes.c_int:
    """c10's log level, which Python can otherwise set only through the environment, before torch is imported."""
    for path in (Path(torch.__file__).parent / "lib").glob("*c10.*"):
        for symbol in ("FLAGS_caffe2_log_level", "?FLAGS_caffe2_log_level@@3HA"):  # the second is MSVC's spelling
            try:
                return ctypes.c_int.in_dll(ctypes.CDLL(str(path)), symbol)
            except (OSError, ValueError):
                continue
    # Builds on glog have no such flag. They print the warning, which is harmless.
    return ctypes.c_int()
