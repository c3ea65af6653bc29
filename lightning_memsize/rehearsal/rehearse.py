"""Runs the user's step in a sealed process, on hollow tensors, and records what the real one would allocate."""

import math
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import torch

from lightning_memsize._compat import deepspeed
from lightning_memsize._compat.torch_tensors import inner_tensors
from lightning_memsize.isolation.child import ChildFailed
from lightning_memsize.isolation.device_memory import place_of
from lightning_memsize.isolation.sealed import run_sealed
from lightning_memsize.isolation.state import Untraceable, is_rehearsing
from lightning_memsize.isolation.time_limit import deadline_at, is_out_of_time
from lightning_memsize.memory.trace_reading import peak_bytes_of
from lightning_memsize.records.job import AttemptOptions, AttemptResult, Job
from lightning_memsize.records.notes import Compiled, Failure, Omission, describe
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal.ranks.fsdp_units import units_of, wrap_in_units
from lightning_memsize.rehearsal.weights_only import weights_only

_SHARDED = ("fsdp", "model_parallel")


def rehearse(job: Job) -> Trace:
    """Trace one rank's step as if it were alone. If that fails, the trace says why and holds the static terms."""
    job = _as_one_rank(job)
    if is_out_of_time():
        trace = replace(weights_only(job), failure=Failure("out_of_time"))
    elif job.batches or job.own_loop:
        trace = _traced(job)
    else:
        trace = static_trace(job, job.unread or Failure("no_batch"))
    _describe_module(trace, job)
    return trace


def rehearse_compiled(job: Job) -> Trace:
    """The same with `torch.compile` followed. If that fails, the trace holds nothing but the reason."""
    from lightning_memsize.rehearsal.compiling import obstacle_to_compiling, preload_compiler

    if obstacle := obstacle_to_compiling(job):
        return Trace(failure=Failure("machinery", obstacle))
    job = _as_one_rank(job)
    try:
        preload_compiler()
        trace = _attempt(job, AttemptOptions(compiles=True)).trace
    except Exception as error:
        return Trace(failure=Failure("machinery", f"{describe(error)}, with torch {torch.__version__}"))
    _describe_module(trace, job)
    trace.note(Compiled())
    return trace


def _as_one_rank(job: Job) -> Job:
    """The job whose activations on one device are those of a rank under this job's strategy."""
    if zero := job.parallelism.zero:
        # DeepSpeed casts the whole model and uses no autocast.
        return replace(job, precision=zero.precision or job.precision.replace("mixed", "true"))
    return job.edited(partial(wrap_in_units, job=job)) if job.parallelism.kind in _SHARDED else job


def preload() -> None:
    """Import what every rehearsal needs, once and before any fork. An error comes again in the rehearsal itself."""
    with suppress(Exception):
        import lightning.pytorch.plugins.environments  # noqa: F401

        from lightning_memsize._compat import torch_dispatch
        from lightning_memsize.rehearsal import attempt  # noqa: F401

        torch_dispatch.preload()


def _attempt(job: Job, attempt_options: AttemptOptions) -> AttemptResult:
    if is_rehearsing():
        raise Untraceable("it asks for an estimate itself")
    preload()
    try:
        if job.own_loop:
            return job.own_loop.attempt(job, attempt_options)
        return run_sealed(partial(_attempt_here, job, attempt_options))
    except ChildFailed as error:
        return AttemptResult(Trace(failure=error.failure))


def _attempt_here(job: Job, attempt_options: AttemptOptions) -> AttemptResult:
    # Imported here, so that a torch without some private name costs the estimate and not the import.
    from lightning_memsize.rehearsal import attempt

    return attempt.attempt(job, attempt_options)


def _traced(job: Job) -> Trace:
    try:
        trace, misled, branched = _attempt(job, AttemptOptions())
        if misled or (branched and not trace.failure):
            second = _attempt(job, AttemptOptions(thresholds_pass=False)).trace
            if not second.failure and (misled or peak_bytes_of(second) > peak_bytes_of(trace)):
                return second
    except Exception as error:
        return static_trace(job, Failure("machinery", describe(error), versions=f"torch {torch.__version__}"))
    if trace.failure is None or trace.failure.in_validation:
        return trace
    return replace(static_trace(job, trace.failure), batch_size=trace.batch_size)


def static_trace(job: Job, failure: Failure) -> Trace:
    """Weights, gradients, optimizer state, and the step up to where it fails.

    That is a lower bound for any step that trains every unfrozen weight.
    """
    # It is short, and all that will be known of a run whose planning has run out of time.
    with suppress(Exception), deadline_at(math.inf) if failure.kind == "out_of_time" else nullcontext():
        gets_somewhere = failure.kind == "untraceable" and job.batches and not job.may_resize
        if not (trace := _attempt(job, AttemptOptions("and the step" if gets_somewhere else "alone")).trace).failure:
            return replace(trace, failure=failure)
    return replace(weights_only(job), failure=failure)


def _describe_module(trace: Trace, job: Job) -> None:
    """Add what the strategies need to know of the user's module."""
    module = job.module
    trace.sparse_modules = frozenset(
        name for name, part in module.named_modules() if getattr(part, "sparse", False) is True
    )
    trace.manual_optimization |= not getattr(module, "automatic_optimization", True)
    if job.target.segments:
        tensors = (each for each in (*module.parameters(), *module.buffers()) if not torch.nn.parameter.is_lazy(each))
        places = (place_of(part.untyped_storage()) for tensor in tensors for part in inner_tensors(tensor))
        trace.counted_addresses |= {place.address for place in places if place.device_type == "cuda"}
    trace.meta_weights = any(weight.is_meta for weight in module.parameters())
    if job.parallelism.zero:
        whole = (
            name for name, each in module.named_parameters() if not each.is_meta and not deepspeed.whole_shape(each)
        )
        trace.early_weights = frozenset(whole)
        trace.counted_addresses |= deepspeed.shard_addresses(module)
        if deepspeed.has_stage_3_hooks(module):
            trace.note(Omission("deepspeed_partitioned"))
    if trace.units is None and job.parallelism.kind in _SHARDED:
        try:
            trace.units = units_of(module, job)
        except Exception as error:
            # A wrap policy is the user's code, and may well be what stopped the rehearsal.
            trace.note(Omission("fsdp_units", describe(error)))
