"""What a strategy changes about one device's memory, as rewrites of the trace of a single device."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from lightning_memsize.parallel import ddp, deepspeed
from lightning_memsize.parallel.fsdp.v1 import Fsdp1
from lightning_memsize.parallel.fsdp.v2 import Fsdp2

if TYPE_CHECKING:
    import torch

    from lightning_memsize.records.job import Job
    from lightning_memsize.records.trace import Event, Trace


def rehearsal_job(job: Job) -> Job:
    """What to rehearse on one device, so that its activations are those of a rank under the job's strategy."""
    if zero := job.parallelism.zero:
        # DeepSpeed casts the whole model and uses no autocast.
        return replace(job, precision=zero.precision or job.precision.replace("mixed", "true"))
    if job.parallelism.kind not in ("fsdp", "model_parallel"):
        return job

    def edit(stand_in: torch.nn.Module) -> None:
        from lightning_memsize.rehearsal.ranks.fsdp_units import wrap_stand_in

        if job.edit_module:
            job.edit_module(stand_in)
        wrap_stand_in(stand_in, job)

    return replace(job, edit_module=edit)


def distribute(trace: Trace, job: Job) -> Trace:
    """The trace of the fullest rank. `trace` is left as it is."""
    parallelism = job.parallelism
    trace = replace(trace, notes=[*trace.notes, *parallelism.notes], gaps=[*trace.gaps, *parallelism.gaps])
    if parallelism.kind == "ddp":
        trace.events = ddp.rewrite(trace, job)
    elif parallelism.zero:
        trace.events = deepspeed.rewrite(trace, job, parallelism.zero)
    elif parallelism.kind in ("fsdp", "model_parallel"):
        trace.events = _shard(trace, job)
    return trace


def _shard(trace: Trace, job: Job) -> list[Event]:
    from lightning_memsize.rehearsal.ranks.fsdp_units import units_of

    units = trace.units
    if units is None:
        try:
            units = units_of(job.module, job)
        except Exception as error:
            # A wrap policy is the user's code, and may well be what stopped the rehearsal.
            trace.gaps.append(f"FSDP's units could not be worked out ({type(error).__name__}: {error}).")
            return trace.events
    if not units:
        trace.gaps.append("No call of fully_shard was seen, so the figures are those of the whole model on one device.")
        return trace.events
    if any(unit.offload for unit in units):
        trace.note("The host memory for offloaded weights, gradients and optimizer state is not checked.")
    options = job.parallelism.fsdp
    if options and job.target.kind == "cuda":
        trace.note("FSDP can reserve more than this where there is room: its buffers are reused only once sent.")
    if options and len(units) == 1 and units[0].shards > 1:
        trace.note("FSDP has one unit, so it gathers the whole model at once. An auto_wrap_policy would split it.")
    return (Fsdp1(trace, units, job, options) if options else Fsdp2(trace, units, job)).rewrite()
