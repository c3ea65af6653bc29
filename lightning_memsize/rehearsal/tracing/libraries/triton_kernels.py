"""Triton's kernels. A launch allocates nothing, so it is skipped, and the Python around it is traced."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Silent, patches
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.hollow import forget_blanks
from lightning_memsize.units import MIB

# Triton overwrites a buffer of this size to empty the L2 cache between two timings (triton/backends/nvidia/driver.py).
_CACHE_FLUSH_BYTES = 256 * MIB


def skip_launches(runtime: Any, context: TraceContext) -> AbstractContextManager[None]:
    """Replace the `run` method of each kind of Triton kernel, and of the two decorators that wrap a kernel."""
    tuned: set[tuple[Any, ...]] = set()

    def run_autotuner(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        """Count what autotuning allocates, and go on to the kernel.

        The first launch with new sizes times each configuration, and keeps copies of what the kernel overwrites.
        """
        arguments = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
        key = (tuner, *(str(arguments.get(name)) for name in tuner.keys))
        buffers = []  # The list keeps them allocated until this function returns.
        if len(tuner.configs) > 1 and key not in tuned:
            tuned.add(key)
            buffers.append(torch.empty(_CACHE_FLUSH_BYTES, dtype=torch.uint8, device=context.device))
            for name in getattr(tuner, "restore_value", ()):
                if arguments[name] is not None:
                    buffers.append(arguments[name].clone())
        return tuner.fn.run(*args, **kwargs)

    wrappers: dict[type, Callable[..., Any]] = {runtime.Autotuner: run_autotuner, runtime.Heuristics: _run_heuristics}
    replacements = {}
    for kernel_class in runtime.KernelInterface.__subclasses__():
        replacements[kernel_class, "run"] = wrappers.get(kernel_class, _skip_launch)
    return patches(Effect.LIBRARIES, replacements)


def _run_heuristics(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Go on to the kernel, without working out the launch's parameters."""
    return wrapper.fn.run(*args, **kwargs)


def _skip_launch(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> Silent:
    """Mark the tensors that the kernel would have filled as unknown, and return a stand-in for the compiled kernel."""
    forget_blanks((args, kwargs))
    return Silent()
