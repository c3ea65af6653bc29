"""One rehearsal from start to finish: put the machinery on and run the loop, in a process that ends with it."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from lightning.pytorch import __version__ as lightning_version

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import ignore, patch
from lightning_memsize._compat.torch_cuda import without_driver
from lightning_memsize.isolation import seal, shipping
from lightning_memsize.isolation import watchdog as limits
from lightning_memsize.isolation.state import CutOff, Escape, Untraceable, flags
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.isolation.watchdog import Watchdog
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Failure, Omission
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal.compiling import following, fresh_compiler, noting_compile
from lightning_memsize.rehearsal.fake_gpu import Properties, fake_cuda, idle_accelerator
from lightning_memsize.rehearsal.kernels import device_rules
from lightning_memsize.rehearsal.kernels.cuda.autocast import CudaAutocast
from lightning_memsize.rehearsal.loops.epoch_planner import EpochPlanner
from lightning_memsize.rehearsal.loops.hooks import cause_of
from lightning_memsize.rehearsal.loops.set_up import ModuleSetUp
from lightning_memsize.rehearsal.loops.step_runner import StepRunner
from lightning_memsize.rehearsal.options import AttemptOptions, AttemptResult
from lightning_memsize.rehearsal.ranks.rank import Rank, single_rank
from lightning_memsize.rehearsal.threads import threads_inline
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.device_mode import DeviceMode
from lightning_memsize.rehearsal.tracing.dynamic import direct_readers
from lightning_memsize.rehearsal.tracing.fake_streams import fake_streams
from lightning_memsize.rehearsal.tracing.labels import Labels
from lightning_memsize.rehearsal.tracing.libraries import adapted_libraries
from lightning_memsize.rehearsal.tracing.recorder import Recorder
from lightning_memsize.rehearsal.tracing.source_lines import failing_library, failing_line


class Parts(NamedTuple):
    rank: Rank
    device_mode: DeviceMode
    labels: Labels


@contextlib.contextmanager
def machinery(job: Job, trace: Trace, context: TraceContext, watchdog: Watchdog, *, compiles: bool) -> Iterator[Parts]:
    """Inside this, tensors are hollow and the target's allocations go into the ledger."""
    target, recorder, device_mode = job.target, Recorder(context, watchdog), DeviceMode(context)
    labels = Labels(context, device_mode, trace, sees_all_modules=not compiles)
    autocast = CudaAutocast(target.torch_version, context.on_target) if target.gpu else None
    with contextlib.ExitStack() as stack:
        rank = stack.enter_context(single_rank(job, trace))
        stack.enter_context(faked_device(context, device_mode, autocast))
        stack.enter_context(
            device_rules(target, trace.note, autocast, direct_readers(context), lambda: context.compiling)
        )
        stack.enter_context(device_mode.unnoticed())
        stack.enter_context(following(job, context, watchdog) if compiles else noting_compile(trace))
        for layer in (labels.installed(), recorder, device_mode, watchdog):
            stack.enter_context(layer)
        yield Parts(rank, device_mode, labels)


@contextlib.contextmanager
def faked_device(context: TraceContext, device_mode: DeviceMode, autocast: CudaAutocast | None) -> Iterator[None]:
    """Keep torch and other libraries away from this machine's GPU, and show them the target."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(idle_accelerator())
        if context.target.gpu and autocast:
            stack.enter_context(fake_cuda(context.target.gpu, context.device.index, context.ledger, autocast))
            stack.enter_context(fake_streams(context))
        stack.enter_context(device_mode.hollow_wrappers())
        stack.enter_context(adapted_libraries(context))
        yield


@contextlib.contextmanager
def rehearsing() -> Iterator[None]:
    """Mark this thread as rehearsing, with gradients on and every compiler off."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(threads_inline())
        # Hollow weights would only fill the scratch folder with zeros.
        stack.enter_context(patch(Effect.SILENCE, torch, "save", ignore))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.callback(setattr, flags, "rehearsing", False)
        flags.rehearsing = True
        yield


def attempt(job: Job, attempt_options: AttemptOptions) -> AttemptResult:
    """Rehearse the job on the user's very objects, which are of no further use afterwards."""
    assert seal.current() is not None, "a rehearsal must not run in the user's process"
    trace = Trace()
    watchdog = Watchdog()
    tour = None
    gpu = job.target.gpu
    device = torch.device("cuda", job.gpu_index) if gpu else torch.device("cpu")
    context = TraceContext(job.target, device, trace.note, thresholds_pass=attempt_options.thresholds_pass)
    with contextlib.ExitStack() as stack:
        if gpu:
            stack.enter_context(
                without_driver(Properties(gpu), max(torch.cuda.device_count(), attempt_options.compiles))
            )
        if attempt_options.compiles:
            stack.enter_context(fresh_compiler())
        stack.enter_context(rehearsing())
        try:
            with machinery(job, trace, context, watchdog, compiles=attempt_options.compiles) as (
                rank,
                device_mode,
                labels,
            ):
                steps = ModuleSetUp(job, trace, context, device_mode, labels, watchdog).set_up(
                    rank, attempt_options.inspector
                )
                if attempt_options.is_static:
                    _hold_static_terms(steps, with_the_step=attempt_options.extent == "static terms and a step")
                else:
                    tour = EpochPlanner(steps, looks_ahead=attempt_options.extent == "whole run")
                    tour.run()
                trace.used_addresses = context.real_tensors.addresses()
            result = concluded(trace, context)
        except BaseException as error:
            result = concluded(trace, context, error, in_validation=bool(tour and tour.has_trained))
    if attempt_options.inspector is not None:
        return result._replace(inspected=attempt_options.inspector.result())
    return result


def _hold_static_terms(steps: StepRunner, *, with_the_step: bool) -> None:
    try:
        steps.hold_static_terms()
    except Exception:
        steps.trace.note(Omission("optimizer_state"))
    if with_the_step:
        # Up to where it fails, on top of the state that a long run has by then.
        with contextlib.suppress(Exception, CutOff, SystemExit):
            steps.start_a_step()
    steps.trace.events = list(steps.context.ledger.events)


def concluded(
    trace: Trace, context: TraceContext, error: BaseException | None = None, *, in_validation: bool = False
) -> AttemptResult:
    trace.paged_bytes = context.paged_bytes
    if not seal.is_enforced():
        trace.note(Omission("unprotected"))
    if placeholders := shipping.used_placeholders():
        trace.note(Omission("placeholders", ", ".join(placeholders)))
    if error is not None:
        trace.failure = _failure(error, context.failed_ops.get(str(error), ""), in_validation)
    if context.guessed and not context.guessed_shapes:
        trace.note("The step reads values that depend on the weights, and was given placeholders for them.")
    return AttemptResult(trace, bool(error) and context.guessed and not isinstance(error, CutOff), context.branched)


def _failure(error: BaseException, op: str, in_validation: bool) -> Failure:
    if type(error) is CutOff and is_out_of_time():
        return Failure("out_of_time", cause_of(error), in_validation=in_validation)
    if type(error) is CutOff:
        cause = f"one batch did not end within {limits.SECONDS_PER_BATCH} s or {limits.OPS_PER_BATCH:,} ops"
    else:
        cause = cause_of(error)
    line = failing_line(error)
    is_ours = not (op or line or isinstance(error, Untraceable | Escape))
    versions = f"torch {torch.__version__} and Lightning {lightning_version}" if is_ours else ""
    library = "" if isinstance(error, CutOff) else failing_library(error)
    kind: Any = "too_long" if type(error) is CutOff else "untraceable"
    return Failure(kind, cause, op, line, versions, in_validation, library)
