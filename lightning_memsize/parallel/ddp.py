"""DistributedDataParallel: gradient buckets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_memsize.trace import Alloc, Block, Event, Step, Trace

if TYPE_CHECKING:
    from lightning_memsize.job import Job


def rewrite(trace: Trace, job: Job) -> list[Event]:
    if job.stage != "fit":
        return trace.events
    buckets = Block(sum(p.size_bytes for p in trace.parameters if p.trainable), "communication", name="DDP buckets")
    start = next((i for i, event in enumerate(trace.events) if isinstance(event, Step)), len(trace.events))
    return [*trace.events[:start], Alloc(buckets), *trace.events[start:]]
