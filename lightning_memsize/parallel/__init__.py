"""What a strategy changes about one device's memory, as rewrites of the trace of a single device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_memsize.parallel import ddp
from lightning_memsize.parallel.settings import Parallelism
from lightning_memsize.parallel.strategies import parallelism_of

if TYPE_CHECKING:
    from lightning_memsize.job import Job
    from lightning_memsize.trace import Trace

__all__ = ["Parallelism", "distribute", "parallelism_of", "rehearsal_job"]


def rehearsal_job(job: Job) -> Job:
    """What to rehearse on one device, so that its activations are those of a rank under the job's strategy."""
    return job


def distribute(trace: Trace, job: Job) -> Trace:
    """The trace of the fullest rank. `trace` is left as it is."""
    from dataclasses import replace

    trace = replace(trace, notes=list(trace.notes), gaps=[*trace.gaps, *job.parallelism.gaps])
    if job.parallelism.kind == "ddp":
        trace.events = ddp.rewrite(trace, job)
    return trace
