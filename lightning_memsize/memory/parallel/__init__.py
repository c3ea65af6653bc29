"""What a strategy changes about one device's memory, as rewrites of the trace of a single device."""

from __future__ import annotations

from dataclasses import replace

from lightning_memsize.memory.parallel import ddp, deepspeed
from lightning_memsize.memory.parallel.fsdp.v1 import Fsdp1
from lightning_memsize.memory.parallel.fsdp.v2 import Fsdp2
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.trace import Event, Trace


def distribute(trace: Trace, job: Job) -> Trace:
    """The trace of the fullest rank. `trace` is left as it is."""
    parallelism = job.parallelism
    trace = replace(trace, notes=[*trace.notes, *parallelism.notes])
    if parallelism.kind == "ddp":
        trace.events = ddp.rewrite(trace, job)
    elif parallelism.zero:
        trace.events = deepspeed.rewrite(trace, job, parallelism.zero)
    elif parallelism.kind in ("fsdp", "model_parallel"):
        trace.events = _shard(trace, job)
    return trace


def _shard(trace: Trace, job: Job) -> list[Event]:
    units = trace.units
    if not units:
        if units is not None and job.parallelism.mesh_shape[0] > 1:
            trace.note(Omission("fsdp_unused"))
        return trace.events
    options = job.parallelism.fsdp
    if options and len(units) == 1 and units[0].shards > 1:
        trace.note("FSDP has one unit, so it gathers the whole model at once. An auto_wrap_policy would split it.")
    return (Fsdp1(trace, units, job, options) if options else Fsdp2(trace, units, job)).rewrite()
