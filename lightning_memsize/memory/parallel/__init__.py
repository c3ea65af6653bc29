"""What a strategy changes about one device's memory, as rewrites of the trace of a single device.

The step is rehearsed once, without the strategy. Each rewrite walks through that trace and adds the strategy's buffers
at the points where its hooks would run.
"""

from __future__ import annotations

from dataclasses import replace

from lightning_memsize.memory.parallel import ddp, deepspeed
from lightning_memsize.memory.parallel.fsdp.v1 import Fsdp1
from lightning_memsize.memory.parallel.fsdp.v2 import Fsdp2
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.trace import Event, Trace


def distribute(trace: Trace, job: Job) -> Trace:
    """Return the trace of the rank that holds the most under the job's strategy. `trace` is left as it is."""
    parallelism = job.parallelism
    rank_trace = replace(trace, notes=[*trace.notes, *parallelism.notes])
    if parallelism.kind == "ddp":
        rank_trace.events = ddp.rewrite(rank_trace, job)
    elif parallelism.zero is not None:
        rank_trace.events = deepspeed.rewrite(rank_trace, job, parallelism.zero)
    elif parallelism.kind in ("fsdp", "model_parallel"):
        rank_trace.events = _rewrite_for_fsdp(rank_trace, job)
    return rank_trace


def _rewrite_for_fsdp(trace: Trace, job: Job) -> list[Event]:
    """Return the events under FSDP1 or FSDP2, and note in the trace if the sharding is of no use."""
    units = trace.units
    if units is None:
        return trace.events
    if not units:
        data_parallel_size, _ = job.parallelism.mesh_shape
        if data_parallel_size > 1:
            trace.note(Omission("fsdp_unused"))
        return trace.events

    fsdp1_options = job.parallelism.fsdp
    if fsdp1_options is None:
        return Fsdp2(trace, units, job).rewrite()
    if len(units) == 1 and units[0].shards > 1:
        trace.note("FSDP has one unit, so it gathers the whole model at once. An auto_wrap_policy would split it.")
    return Fsdp1(trace, units, job, fsdp1_options).rewrite()
