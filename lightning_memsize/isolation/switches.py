"""The process's own switches and instruments, which one hook turns on and a much later one off."""

import cProfile
import gc
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from lightning_memsize._compat.one_time import first_import
from lightning_memsize.isolation.state import fenced_patch, refuse
from lightning_memsize.process.effects import Effect
from lightning_memsize.process.patching import patches

_PYPLOT = "matplotlib.pyplot"
Switch = tuple[Callable[[], Any], Callable[[Any], object]]


def _switches() -> Iterator[Switch]:
    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.get_num_threads, torch.set_num_threads
    yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield (
        torch.get_deterministic_debug_mode,
        lambda mode: torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1),
    )
    yield (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda old: torch.set_anomaly_enabled(*old),
    )
    yield gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable()
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    for name in ("enabled", "benchmark", "deterministic", "allow_tf32"):
        yield partial(getattr, cudnn, name), partial(setattr, cudnn, name)
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        yield getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp")


def _put_back(read: Callable[[], Any], write: Callable[[Any], object], old: Any) -> None:
    with suppress(RuntimeError):
        if read() != old:  # Some also overwrite another setting.
            write(old)


@contextmanager
def own_switches() -> Iterator[None]:
    """Put the switches back afterwards, and remove the hooks that were registered with torch meanwhile."""
    handles: list[RemovableHandle] = []

    def noting(construct: Callable[..., None], handle: RemovableHandle, *args: Any, **kwargs: Any) -> None:
        construct(handle, *args, **kwargs)
        handles.append(handle)

    def remove_all() -> None:
        for handle in handles:
            handle.remove()

    with ExitStack() as stack:
        for read, write in _switches():
            with suppress(RuntimeError):  # torch's older flags for TF32 cannot be read once its newer ones are set.
                stack.callback(_put_back, read, write, read())
        stack.callback(remove_all)
        stack.enter_context(fenced_patch(Effect.SWITCHES, RemovableHandle, "__init__", noting))
        yield


@contextmanager
def no_instruments(at_a_plot: type[Exception]) -> Iterator[None]:
    """Stop a hook before it starts a profiler, or touches the figures and the display that the process shares."""

    def stop(*args: Any, **kwargs: Any) -> None:
        raise at_a_plot

    def importing(load: Callable[..., Any], *args: Any) -> Any:
        was_loaded, module = _PYPLOT in sys.modules, load(*args)
        return module if was_loaded or _PYPLOT not in sys.modules else stop()

    profiles = refuse("starts a profiler")
    places: dict[tuple[Any, str], Callable[..., Any]] = {
        (torch.profiler.profile, "start"): profiles,
        (torch.autograd.profiler.profile, "__enter__"): profiles,
        (cProfile.Profile, "enable"): profiles,
        (tracemalloc, "start"): profiles,
        (sys, "setprofile"): profiles,
        first_import(): importing,
    }
    for module, names in {
        _PYPLOT: ("figure", "gcf", "show", "close"),
        "IPython.display": ("display", "clear_output"),
    }.items():
        places |= {(sys.modules[module], name): stop for name in names if module in sys.modules}
    with patches(Effect.SWITCHES, places, fenced_patch):
        yield
