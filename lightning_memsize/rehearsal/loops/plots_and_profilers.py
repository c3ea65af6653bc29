"""Stopping a rehearsed hook where it plots, which is slow and wants a display, or where it profiles the GPU."""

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
# Whatever draws or shows a picture calls one of these functions, which are listed by module.
_DRAWING_FUNCTIONS = {
    _PYPLOT: ("figure", "gcf", "show", "close"),
    "IPython.display": ("display", "clear_output"),
}


def no_plots_or_profilers() -> AbstractContextManager[None]:
    """Return a context in which plotting raises LeavesTheDevice, and starting a profiler is refused."""
    refuse_profiler = refuse("starts a profiler")
    replacements: dict[tuple[Any, str], Callable[..., Any]] = {
        (torch.profiler.profile, "start"): refuse_profiler,
        (torch.autograd.profiler.profile, "__enter__"): refuse_profiler,
        first_import(): _import_and_stop_at_pyplot,
    }
    for module_name, function_names in _DRAWING_FUNCTIONS.items():
        if module_name in sys.modules:
            for function_name in function_names:
                replacements[sys.modules[module_name], function_name] = _stop_drawing
    return patches(Effect.NO_PLOTS_OR_PROFILERS, replacements)


def _stop_drawing(*args: Any, **kwargs: Any) -> None:
    raise LeavesTheDevice


def _import_and_stop_at_pyplot(original: Callable[..., Any], *args: Any) -> Any:
    """Import a module, and stop the hook if that has loaded pyplot, whose functions are then not patched."""
    had_pyplot = _PYPLOT in sys.modules
    module = original(*args)
    if _PYPLOT in sys.modules and not had_pyplot:
        raise LeavesTheDevice
    return module
