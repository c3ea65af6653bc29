"""DeepSpeed's ZeRO stages, as rewrites of one device's trace. The source is deepspeed/runtime/zero/ of 0.20."""

from lightning_memsize.memory.parallel.deepspeed.stage3 import Stage3
from lightning_memsize.memory.parallel.deepspeed.stages import Stage0, Stages1And2
from lightning_memsize.records.job import Job
from lightning_memsize.records.parallelism import Zero
from lightning_memsize.records.trace import Event, Trace

_ENGINES_BY_STAGE = (Stage0, Stages1And2, Stages1And2, Stage3)


def rewrite(trace: Trace, job: Job, zero: Zero) -> list[Event]:
    """Return the events of the fullest rank under DeepSpeed."""
    engine_class = _ENGINES_BY_STAGE[zero.stage]
    return engine_class(trace, job, zero).rewrite()
