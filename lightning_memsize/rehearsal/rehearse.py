"""Rehearsing a job: one attempt or several, each in a sealed process, and what is left to say when they fail."""

import math
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lightning_memsize._compat import deepspeed
from lightning_memsize._compat.torch_tensors import inner_tensors
from lightning_memsize.isolation.child import ChildFailed
from lightning_memsize.isolation.device_memory import location_of
from lightning_memsize.isolation.sealed import run_sealed
from lightning_memsize.isolation.state import Untraceable, flags
from lightning_memsize.isolation.time_limit import deadline_at, is_out_of_time
from lightning_memsize.memory.trace_reading import HIGHER_PEAK_RATIO, peak_bytes_of
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Compiled, Failure, LatePeak, Omission, describe
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal.options import (
    DEFAULT_OPTIONS,
    AttemptOptions,
    AttemptResult,
    Inspector,
    RehearsalOptions,
)
from lightning_memsize.rehearsal.ranks.fsdp_units import is_sharded_in_units, units_of
from lightning_memsize.rehearsal.weights_only import weights_only


def rehearse(job: Job, options: RehearsalOptions = DEFAULT_OPTIONS) -> Trace:
    """Trace one rank's step as if it were alone. If that fails, the trace says why and holds the static terms."""
    job = _as_one_rank(job)
    if is_out_of_time():
        trace = replace(weights_only(job), failure=Failure("out_of_time"))
    elif job.batches or job.script_loop:
        trace = _trace_or_static_terms(job, options)
    else:
        trace = _static_trace(job, options, job.unread or Failure("no_batch"))
    _describe_module(trace, job)
    return trace


def rehearse_compiled(job: Job, options: RehearsalOptions) -> Trace:
    """Trace the step with `torch.compile` followed. If that fails, the trace holds nothing but the reason."""
    from lightning_memsize.rehearsal.compiling import obstacle_to_compiling, preload_compiler

    if obstacle := obstacle_to_compiling(job):
        return Trace(failure=Failure("machinery", obstacle))
    job = _as_one_rank(job)
    try:
        preload_compiler()
        trace = _attempt(job, options, _first_attempt(options)._replace(compiles=True)).trace
    except Exception as error:
        return Trace(failure=Failure("machinery", f"{describe(error)}, with torch {torch.__version__}"))
    _describe_module(trace, job)
    trace.note(Compiled())
    return trace


def inspect_module(job: Job, options: RehearsalOptions, inspector: Inspector) -> Any:
    """Return what the inspector learns of the module as a run sets it up, or None if it never gets that far."""
    with suppress(Exception):
        return _attempt(job, options, AttemptOptions("static terms", inspector=inspector)).inspected
    return None


def inspect_first_steps(job: Job, options: RehearsalOptions, inspector: Inspector) -> Any:
    """Return what the inspector learns in the run's first steps, or None if they cannot be traced."""
    if is_out_of_time():
        return None
    with suppress(Exception):
        result, _ = _best_attempt(_as_one_rank(job), options, AttemptOptions("first steps", inspector=inspector))
        if result.trace.failure is None:
            return result.inspected
    return None


def inspect_whole_run(job: Job, options: RehearsalOptions, inspector: Inspector) -> tuple[Any, Trace] | None:
    """Return what the inspector learns in a whole rehearsal, with its trace, or None if the run cannot be traced."""
    if is_out_of_time():
        return None
    job = _as_one_rank(job)
    with suppress(Exception):
        result, _ = _best_attempt(job, options, _first_attempt(options)._replace(inspector=inspector))
        if result.trace.failure is None and result.inspected is not None:
            _describe_module(result.trace, job)
            return result.inspected, result.trace
    return None


def preload() -> None:
    """Import what every rehearsal needs, once and before any fork. An error comes again in the rehearsal itself."""
    with suppress(Exception):
        import lightning.pytorch.plugins.environments  # noqa: F401

        from lightning_memsize._compat import torch_dispatch
        from lightning_memsize.rehearsal import attempt  # noqa: F401

        torch_dispatch.preload()


def _as_one_rank(job: Job) -> Job:
    """Return the job in the precision that a rank computes in. DeepSpeed casts the whole model, with no autocast."""
    zero = job.parallelism.zero
    if zero is None:
        return job
    return replace(job, precision=zero.precision or job.precision.replace("mixed", "true"))


def _first_attempt(options: RehearsalOptions) -> AttemptOptions:
    return AttemptOptions("first steps" if options.first_steps_only else "whole run")


def _trace_or_static_terms(job: Job, options: RehearsalOptions) -> Trace:
    try:
        best, attempt_options = _best_attempt(job, options, _first_attempt(options))
        trace = _heavier_way(job, options, attempt_options, best)
    except Exception as error:
        failure = Failure("machinery", describe(error), versions=f"torch {torch.__version__}")
        return _static_trace(job, options, failure)
    if trace.failure is None or trace.failure.in_validation:
        return trace
    return replace(_static_trace(job, options, trace.failure), batch_size=trace.batch_size)


def _best_attempt(
    job: Job, options: RehearsalOptions, attempt_options: AttemptOptions
) -> tuple[AttemptResult, AttemptOptions]:
    """Make one attempt, and a second with the other placeholder values if those could change what happens.

    Return the better of the two, with its options.
    """
    first = _attempt(job, options, attempt_options)
    took_a_branch = first.branched and first.trace.failure is None
    if not (first.misled or took_a_branch):
        return first, attempt_options
    second_options = attempt_options._replace(thresholds_pass=False)
    second = _attempt(job, options, second_options)
    if second.trace.failure is not None:
        return first, attempt_options
    if first.misled or peak_bytes_of(second.trace) > peak_bytes_of(first.trace):
        return second, second_options
    return first, attempt_options


def _heavier_way(job: Job, options: RehearsalOptions, attempt_options: AttemptOptions, first: AttemptResult) -> Trace:
    """Return an attempt's trace or, if its step branched on placeholders, that of the other way if it needs more.

    A branch gets a note only if it changes the peak, or if the other way could not be followed to its end.
    """
    if not first.branch_lines or first.trace.failure is not None:
        return first.trace
    line = first.branch_lines[0] or "some place"
    other = _attempt(job, options, attempt_options._replace(takes_other_branches=True))
    if (failure := other.trace.failure) is not None:
        # Where the step itself raises, the branch is a check, and a real run does not go on that way either.
        is_a_check = failure.kind == "untraceable" and failure.line and not (failure.op or failure.library)
        if not is_a_check:
            first.trace.note(Omission("placeholder_decides", line))
        return first.trace

    lighter, heavier = sorted((first.trace, other.trace), key=peak_bytes_of)
    if peak_bytes_of(heavier) > peak_bytes_of(lighter) * HIGHER_PEAK_RATIO:
        heavier.notes.insert(0, LatePeak("branch", subject=line))
    else:
        heavier = first.trace
    # A branch inside another has been taken only one way.
    if inner_lines := set(first.branch_lines) ^ set(other.branch_lines):
        heavier.note(Omission("placeholder_decides", min(inner_lines)))
    return heavier


def _static_trace(job: Job, options: RehearsalOptions, failure: Failure) -> Trace:
    """Trace the weights, the gradients, the optimizer's state, and the step up to where it fails.

    The result is a lower bound for any step that trains every unfrozen weight.
    """
    step_gets_somewhere = failure.kind == "untraceable" and bool(job.batches)
    if step_gets_somewhere and not options.batch_is_adjustable:
        attempt_options = AttemptOptions("static terms and a step")
    else:
        attempt_options = AttemptOptions("static terms")
    # This attempt is short, and all that will be known of a run whose planning has run out of time.
    deadline: AbstractContextManager[object] = nullcontext()
    if failure.kind == "out_of_time":
        deadline = deadline_at(math.inf)
    with suppress(Exception), deadline:
        trace = _attempt(job, options, attempt_options).trace
        if trace.failure is None:
            return replace(trace, failure=failure)
    return replace(weights_only(job), failure=failure)


def _attempt(job: Job, options: RehearsalOptions, attempt_options: AttemptOptions) -> AttemptResult:
    if flags.rehearsing:
        raise Untraceable("it asks for an estimate itself")
    assert (job.script_loop is None) == (options.script is None), "only its script can run a script's own loop"
    preload()
    try:
        if options.script is not None:
            return options.script.attempt(job, attempt_options)
        return run_sealed(partial(_attempt_here, job, attempt_options))
    except ChildFailed as error:
        return AttemptResult(Trace(failure=error.failure))


def _attempt_here(job: Job, attempt_options: AttemptOptions) -> AttemptResult:
    # Imported here, so that a torch without some private name costs the estimate and not the import.
    from lightning_memsize.rehearsal import attempt

    return attempt.attempt(job, attempt_options)


def _describe_module(trace: Trace, job: Job) -> None:
    """Add what the strategies need to know of the user's module."""
    module = job.module
    trace.sparse_modules = frozenset(
        name for name, part in module.named_modules() if getattr(part, "sparse", False) is True
    )
    trace.manual_optimization |= not getattr(module, "automatic_optimization", True)
    trace.meta_weights = any(weight.is_meta for weight in module.parameters())
    if job.target.segments:
        sizes_by_address = _storages_on_the_gpu(module)
        trace.counted_addresses |= sizes_by_address.keys()
        trace.counted_bytes = sum(sizes_by_address.values())
    if job.parallelism.zero:
        _describe_for_deepspeed(trace, module)
    if trace.units is None and is_sharded_in_units(job):
        try:
            trace.units = units_of(module, job)
        except Exception as error:
            # A wrap policy is the user's code, and may well be what stopped the rehearsal.
            trace.note(Omission("fsdp_units", describe(error)))


def _storages_on_the_gpu(module: torch.nn.Module) -> dict[int, int]:
    sizes_by_address = {}
    for tensor in (*module.parameters(), *module.buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            continue
        for part in inner_tensors(tensor):
            place = location_of(part.untyped_storage())
            if place.device_type == "cuda":
                sizes_by_address[place.address] = part.untyped_storage().nbytes()
    return sizes_by_address


def _describe_for_deepspeed(trace: Trace, module: torch.nn.Module) -> None:
    trace.early_weights = frozenset(
        name for name, weight in module.named_parameters() if not weight.is_meta and not deepspeed.whole_shape(weight)
    )
    trace.counted_addresses |= deepspeed.shard_addresses(module)
    if deepspeed.has_stage_3_hooks(module):
        trace.note(Omission("deepspeed_partitioned"))
