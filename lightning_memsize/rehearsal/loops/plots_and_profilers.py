"""What a rehearsed hook is stopped at: plotting, which is slow and wants a display, and profiling the GPU."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.one_time import first_import
from lightning_memsize._compat.patching import patches
from lightning_memsize.isolation.state import refuse
from lightning_memsize.rehearsal.tracing.context import LeavesTheDevice

_PYPLOT = "matplotlib.pyplot"
_DRAWING = {_PYPLOT: ("figure", "gcf", "show", "close"), "IPython.display": ("display", "clear_output")}


def no_instruments() -> AbstractContextManager[None]:
    profiles = refuse("starts a profiler")
    replacements: dict[tuple[Any, str], Callable[..., Any]] = {
        (torch.profiler.profile, "start"): profiles,
        (torch.autograd.profiler.profile, "__enter__"): profiles,
        first_import(): _import_unless_pyplot,
    }
    for module in _DRAWING.keys() & sys.modules.keys():
        replacements |= {(sys.modules[module], name): _stop for name in _DRAWING[module]}
    return patches(Effect.NO_INSTRUMENTS, replacements)


def _stop(*args: Any, **kwargs: Any) -> None:
    raise LeavesTheDevice


def _import_unless_pyplot(load: Callable[..., Any], *args: Any) -> Any:
    was_loaded = _PYPLOT in sys.modules
    module = load(*args)
    if _PYPLOT in sys.modules and not was_loaded:
        raise LeavesTheDevice
    return module
