"""One attempt at tracing a job, from start to finish, in a sealed process that ends with it.

`tracing/source_lines.py` knows this file by its path. Its search of the stack for the user's line ends at a frame of
this file, since all that lies beyond belongs to whoever asked for the estimate.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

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
from lightning_memsize.records.notes import Failure, Note, Omission
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal.compiling import following_compile, fresh_compiler, noting_compile
from lightning_memsize.rehearsal.fake_gpu import Properties, fake_cuda, idle_accelerator, mps_autocast_as
from lightning_memsize.rehearsal.kernels import device_rules
from lightning_memsize.rehearsal.kernels.cuda.autocast import CudaAutocast
from lightning_memsize.rehearsal.loops.epoch_planner import EpochPlanner
from lightning_memsize.rehearsal.loops.hooks import cause_of
from lightning_memsize.rehearsal.loops.set_up import ModuleSetUp
from lightning_memsize.rehearsal.loops.step_runner import StepRunner
from lightning_memsize.rehearsal.options import AttemptOptions, AttemptResult
from lightning_memsize.rehearsal.ranks.rank import Rank, single_rank
from lightning_memsize.rehearsal.threads import threads_inline
from lightning_memsize.rehearsal.tracing.branches import Branches
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.device_mode import DeviceMode
from lightning_memsize.rehearsal.tracing.dynamic import pointer_reading_kernels
from lightning_memsize.rehearsal.tracing.fake_streams import fake_streams
from lightning_memsize.rehearsal.tracing.labels import Labels
from lightning_memsize.rehearsal.tracing.libraries import adapted_libraries
from lightning_memsize.rehearsal.tracing.recorder import Recorder
from lightning_memsize.rehearsal.tracing.source_lines import failing_library, failing_line


class TracingParts(NamedTuple):
    """The objects of a running trace that a loop works with."""

    rank: Rank
    device_mode: DeviceMode
    labels: Labels


def attempt(job: Job, attempt_options: AttemptOptions) -> AttemptResult:
    """Rehearse the job on the user's very objects, which are of no further use afterwards."""
    assert seal.current() is not None, "a rehearsal must not run in the user's process"
    trace = Trace()
    watchdog = Watchdog()
    device = torch.device("cuda", job.gpu_index) if job.target.gpu else torch.device("cpu")
    context = TraceContext(job.target, device, trace.note, thresholds_pass=attempt_options.thresholds_pass)
    branches = Branches(takes_the_other=attempt_options.takes_other_branches)
    # Compiling takes too long to be done both ways.
    if not attempt_options.compiles:
        context.branches = branches
    inspector = attempt_options.inspector
    planner = None
    with _prepared_process(job, compiles=attempt_options.compiles):
        try:
            with tracing_installed(job, trace, context, watchdog, compiles=attempt_options.compiles) as parts:
                module_set_up = ModuleSetUp(job, trace, context, parts.device_mode, parts.labels, watchdog)
                steps = module_set_up.set_up(parts.rank, inspector)
                if attempt_options.is_static:
                    _trace_static_terms(steps, with_a_step=attempt_options.extent == "static terms and a step")
                else:
                    planner = EpochPlanner(steps, covers_whole_run=attempt_options.extent == "whole run")
                    planner.run()
                trace.used_addresses = context.real_tensors.addresses()
            result = attempt_result_of(trace, context)
        except BaseException as error:
            in_validation = planner is not None and planner.has_trained
            result = attempt_result_of(trace, context, error, in_validation=in_validation)
    result = result._replace(branch_lines=tuple(branches.lines))
    if inspector is not None:
        return result._replace(inspected=inspector.result())
    return result


def _trace_static_terms(steps: StepRunner, *, with_a_step: bool) -> None:
    """Trace the gradients and the optimizer's state, and if asked a step on top of those up to where it fails."""
    try:
        steps.hold_static_terms()
    except Exception:
        steps.trace.note(Omission("optimizer_state"))
    if with_a_step:
        with contextlib.suppress(Exception, CutOff, SystemExit):
            steps.run_one_batch()
    steps.trace.events = list(steps.context.ledger.events)


# The contexts that an attempt runs in, from the outermost inwards.


@contextlib.contextmanager
def _prepared_process(job: Job, *, compiles: bool) -> Iterator[None]:
    """Cut torch off from the GPU's driver and from earlier compilations, and mark this thread as rehearsing."""
    with contextlib.ExitStack() as stack:
        if job.target.gpu:
            gpu_count = torch.cuda.device_count()
            if compiles:
                # The compiler needs a GPU to compile for.
                gpu_count = max(gpu_count, 1)
            stack.enter_context(without_driver(Properties(job.target.gpu), gpu_count))
        if compiles:
            stack.enter_context(fresh_compiler())
        stack.enter_context(rehearsing())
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


@contextlib.contextmanager
def tracing_installed(
    job: Job, trace: Trace, context: TraceContext, watchdog: Watchdog, *, compiles: bool
) -> Iterator[TracingParts]:
    """Inside this, new tensors are hollow and the target's allocations go into the ledger."""
    target = job.target
    recorder = Recorder(context, watchdog)
    device_mode = DeviceMode(context)
    labels = Labels(context, device_mode, trace, sees_all_modules=not compiles)
    autocast = None
    if target.gpu:
        autocast = CudaAutocast(target.torch_version, context.on_target)
    with contextlib.ExitStack() as stack:
        rank = stack.enter_context(single_rank(job, trace))
        stack.enter_context(faked_device(context, device_mode, autocast))
        rules = device_rules(target, trace.note, autocast, pointer_reading_kernels(context), lambda: context.compiling)
        stack.enter_context(rules)
        stack.enter_context(device_mode.hidden_from_fast_paths())
        if compiles:
            stack.enter_context(following_compile(job, context, watchdog))
        else:
            stack.enter_context(noting_compile(trace))
        stack.enter_context(labels.installed())
        stack.enter_context(recorder)
        stack.enter_context(device_mode)
        stack.enter_context(watchdog)
        yield TracingParts(rank, device_mode, labels)


@contextlib.contextmanager
def faked_device(context: TraceContext, device_mode: DeviceMode, autocast: CudaAutocast | None) -> Iterator[None]:
    """Keep torch and other libraries away from this machine's GPU, and show them the target."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(idle_accelerator())
        if context.target.gpu and autocast:
            stack.enter_context(fake_cuda(context.target.gpu, context.device.index, context.ledger, autocast))
            stack.enter_context(fake_streams(context))
        if context.target.kind == "cpu":
            stack.enter_context(patch(Effect.RANDOM_STATE, torch, "get_rng_state", _counted_random_state))
        else:
            stack.enter_context(mps_autocast_as("cuda" if context.target.gpu else "cpu"))
        stack.enter_context(device_mode.hollow_wrappers())
        stack.enter_context(adapted_libraries(context))
        yield


def _counted_random_state(get_rng_state: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Return the random state, of which checkpointing keeps one for each block. No op makes it, so none is recorded."""
    state = get_rng_state()
    hollow_twin = torch.empty(state.shape, dtype=state.dtype)
    weakref.finalize(state, ignore, hollow_twin)
    return state


# The result.


def attempt_result_of(
    trace: Trace, context: TraceContext, error: BaseException | None = None, *, in_validation: bool = False
) -> AttemptResult:
    """Add the last notes to the trace, and the failure if `error` has ended the attempt. Return the result."""
    trace.paged_bytes = context.paged_bytes
    if not seal.is_enforced():
        trace.note(Omission("unprotected"))
    if placeholders := shipping.used_placeholders():
        trace.note(Omission("placeholders", ", ".join(placeholders)))
    misled = False
    if error is not None:
        failed_op = context.failed_ops.get(str(error), "")
        trace.failure = _failure_of(error, failed_op, in_validation)
        misled = context.has_read_placeholder and not isinstance(error, CutOff)
    if note := _note_on_placeholders(context):
        trace.note(note)
    return AttemptResult(trace, misled, context.branched)


def _note_on_placeholders(context: TraceContext) -> Note | None:
    """Return the note on what placeholder values have decided, unless that cannot bear on the peak."""
    line = context.guessed_shape_line
    if line is not None:
        experts = " and every expert to get tokens" if context.has_experts else ""
        return (
            f"Shapes at {line or 'some place'} depend on the weights. Every score is assumed to pass its "
            f"threshold{experts}, with 5% added, so the measured peak may be lower."
        )
    if context.deciding_line is not None:
        return Omission("placeholder_decides", context.deciding_line or "some place")
    return None


def _failure_of(error: BaseException, op: str, in_validation: bool) -> Failure:
    """Return the record of an error. `op` is the name of the op that raised it, or empty if none did."""
    if type(error) is CutOff and is_out_of_time():
        return Failure("out_of_time", cause_of(error), in_validation=in_validation)
    line = failing_line(error)
    # An error with no other explanation is likely to come from a release that this package does not know.
    is_explained = bool(op or line) or isinstance(error, Untraceable | Escape)
    versions = ""
    if not is_explained:
        versions = f"torch {torch.__version__} and Lightning {lightning_version}"
    if type(error) is CutOff:
        cause = f"one batch did not end within {limits.SECONDS_PER_BATCH} s or {limits.OPS_PER_BATCH:,} ops"
        return Failure("too_long", cause, op, line, versions, in_validation)
    library = "" if isinstance(error, CutOff) else failing_library(error)
    return Failure("untraceable", cause_of(error), op, line, versions, in_validation, library)
