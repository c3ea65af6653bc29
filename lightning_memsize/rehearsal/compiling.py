"""Where and how a step is rehearsed with `torch.compile`, so that the real compile finds no sign of it."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from lightning_memsize._compat.torch_compile import backend_name, compile_entry
from lightning_memsize._compat.torch_cuda import without_driver
from lightning_memsize.gpus import cache_bytes_of
from lightning_memsize.isolation.forking import in_a_fork, is_apart
from lightning_memsize.isolation.sandbox import Watchdog
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.process.effects import Effect
from lightning_memsize.process.patching import patch
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Failure, describe
from lightning_memsize.records.trace import Trace
from lightning_memsize.tracing.context import Context
from lightning_memsize.tracing.fake_cuda import Properties


def noting_compile(trace: Trace) -> AbstractContextManager[object]:
    """For the eager rehearsal: note whether the step calls anything that is compiled."""

    def enter(original: Callable[[Any], Any], callback: Any) -> Any:
        trace.is_compiled |= backend_name(callback) not in (None, "eager")
        return original(callback)

    return patch(Effect.LABELS, *compile_entry(), enter)


@contextmanager
def following(job: Job, context: Context, watchdog: Watchdog) -> Iterator[None]:
    from lightning_memsize._compat import dynamo
    from lightning_memsize.tracing.compiled import followed_compile

    assert job.target.card
    is_real = job.target.live and torch.cuda.is_initialized()
    real = torch.cuda.get_device_properties(context.device).L2_cache_size if is_real else 0
    with ExitStack() as stack:
        stack.enter_context(followed_compile(context, watchdog, real or cache_bytes_of(job.target.card)))
        if any(loader.shares for loader in (job.course.training, *job.course.inference)):
            stack.enter_context(dynamo.with_changing_shapes())
        if job.parallelism.kind == "ddp":
            stack.enter_context(dynamo.split_as_for_ddp(job.parallelism.bucket_bytes))
        yield


def without_a_sign(job: Job, rehearse: Callable[[], Trace]) -> Trace:
    """Run `rehearse`, which compiles. A fork leaves no sign at all, but cannot use a GPU that is in use here."""
    if (card := job.target.card) is None or job.parallelism.zero:
        return _failed("that is done only for a CUDA card, and not under DeepSpeed")
    if torch.version.cuda is None or importlib.util.find_spec("triton") is None:
        return _failed("that takes Triton and a CUDA build of torch")

    def work() -> Trace:
        try:
            with ExitStack() as stack:
                if is_apart():
                    stack.enter_context(without_driver(Properties(card)))
                stack.enter_context(fresh_compiler())
                return rehearse()
        except Untraceable as error:
            return _failed(str(error))
        except Exception as error:
            return _failed(f"{describe(error)}, with torch {torch.__version__}")

    if job.own_loop:
        return rehearse()
    if is_apart() or (job.target.live and torch.cuda.is_initialized()):
        return work()
    outcome = in_a_fork(work) if sys.platform == "linux" and not torch.cuda.is_initialized() else []
    return outcome[0] if outcome else _failed("for a named card that takes a fork, from a process that uses no GPU")


@contextmanager
def fresh_compiler() -> Iterator[None]:
    from lightning_memsize._compat import dynamo, inductor

    if is_apart():
        inductor.forget_this_machine()
    elif not dynamo.is_unused():
        raise Untraceable("this process has compiled something already, which must not be disturbed")
    with inductor.own_caches(), dynamo.afresh():
        yield


def _failed(reason: str) -> Trace:
    return Trace(failure=Failure("machinery", reason))
