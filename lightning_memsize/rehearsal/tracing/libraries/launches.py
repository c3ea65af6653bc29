"""Triton's kernels. A launch allocates nothing, so it is skipped, and the Python around it is traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Silent, patches
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.hollow import forget_blanks
from lightning_memsize.units import MIB

# What Triton overwrites to empty the L2 cache between two timings (triton/backends/nvidia/driver.py).
FLUSH_BYTES = 256 * MIB


@contextmanager
def skipped(runtime: Any, context: TraceContext) -> Iterator[None]:
    tuned: set[Any] = set()

    def launch(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> Silent:
        forget_blanks((args, kwargs))
        return Silent()

    def tune(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        """The first launch with new sizes times each configuration, on copies of what the kernel overwrites."""
        given = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
        key = (tuner, *(str(given.get(name)) for name in tuner.keys))
        if len(tuner.configs) > 1 and key not in tuned:
            tuned.add(key)
            held = [torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=context.device)]
            held += [given[name].clone() for name in getattr(tuner, "restore_value", ()) if given[name] is not None]
        return tuner.fn.run(*args, **kwargs)

    def pass_on(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper.fn.run(*args, **kwargs)

    wrappers = {runtime.Autotuner: tune, runtime.Heuristics: pass_on}
    kinds = runtime.KernelInterface.__subclasses__()
    with patches(Effect.LIBRARIES, {(kind, "run"): wrappers.get(kind, launch) for kind in kinds}):
        yield
