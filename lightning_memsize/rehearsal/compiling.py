"""Noticing that a step is compiled, and rehearsing it with `torch.compile` followed.

The modules that load Dynamo and Inductor are imported inside the functions, since most rehearsals do not need them.
"""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch
from lightning_memsize._compat.torch_compile import backend_name, compile_entry
from lightning_memsize.gpus import l2_cache_bytes_of
from lightning_memsize.isolation.watchdog import Watchdog
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal.tracing.context import TraceContext


def noting_compile(trace: Trace) -> AbstractContextManager[object]:
    """Return a context for an eager rehearsal, which sets `trace.is_compiled` if the step calls compiled code."""

    def enter_compiled_code(original: Callable[[Any], Any], callback: Any) -> Any:
        if backend_name(callback) not in (None, "eager"):
            trace.is_compiled = True
        return original(callback)

    return patch(Effect.LABELS, *compile_entry(), enter_compiled_code)


@contextmanager
def following_compile(job: Job, context: TraceContext, watchdog: Watchdog) -> Iterator[None]:
    """Inside this, compiled code is compiled as in the job's real run, and what the result allocates is traced."""
    from lightning_memsize._compat import dynamo
    from lightning_memsize.rehearsal.tracing.compiled import followed_compile

    assert job.target.gpu
    cache_bytes = job.target.cache_bytes or l2_cache_bytes_of(job.target.gpu)
    schedule = job.schedule
    batch_shapes_vary = any(loader.shares for loader in (schedule.training, *schedule.inference))
    with ExitStack() as stack:
        stack.enter_context(followed_compile(context, watchdog, cache_bytes))
        if batch_shapes_vary:
            stack.enter_context(dynamo.with_changing_shapes())
        if job.parallelism.kind == "ddp":
            stack.enter_context(dynamo.split_as_for_ddp(job.parallelism.bucket_bytes))
        yield


def obstacle_to_compiling(job: Job) -> str | None:
    """Return why `torch.compile` cannot be followed for this job, as the end of a sentence, or None if it can."""
    if job.target.gpu is None or job.parallelism.zero:
        return "that is done only for a CUDA card, and not under DeepSpeed"
    if torch.version.cuda is None or importlib.util.find_spec("triton") is None:
        return "that takes Triton and a CUDA build of torch"
    return None


def preload_compiler() -> None:
    """Import the compiler once, and not in each rehearsal's process."""
    from lightning_memsize.rehearsal.tracing import compiled  # noqa: F401


@contextmanager
def fresh_compiler() -> Iterator[None]:
    """Inside this, the compiler knows nothing of this machine or of earlier compilations, and has caches of its own."""
    from lightning_memsize._compat import dynamo, inductor

    inductor.forget_this_machine()
    dynamo.forget_compiled_code()
    with inductor.own_caches():
        yield
