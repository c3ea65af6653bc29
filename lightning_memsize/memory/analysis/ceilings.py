"""How far a batch can grow before something other than the device's memory ends the run."""

import math
from typing import Literal

from lightning_memsize.calibration import USABLE_HOST_SHARE
from lightning_memsize.memory.analysis.host import HostNeeds
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import Alloc, Trace

Ceiling = Literal["host", "shared_memory", "attention", "indexing", "max_batch_size"]
# The fused attention kernels give each row of the batch a block of a grid's third dimension, which ends here.
_MOST_ATTENTION_ROWS = 65_535
# Many of torch's kernels for images, as for upsampling, padding and pooling, index with 32 bits.
_MOST_IMAGE_ELEMENTS = 2**31 - 1
# The process holds a batch, and the samples that it is collating the next one from.
_BATCHES_IN_HAND = 2


def room_to_grow(single: Trace, needs: HostNeeds, job: Job) -> dict[Ceiling, float]:
    """Return how many times as large each ceiling lets the job's batch be."""
    return _on_the_host(single, needs, job) | _in_kernels(single, job)


def _on_the_host(single: Trace, needs: HostNeeds, job: Job) -> dict[Ceiling, float]:
    if (host := job.target.host) is None:
        return {}
    room: dict[Ceiling, float] = {}
    if host.shared_bytes is not None and needs.shared_bytes:
        room["shared_memory"] = USABLE_HOST_SHARE * host.shared_bytes / (needs.shared_bytes * host.ranks)
    # On a CPU the host is the device, and its memory is in the verdict.
    growing_bytes = (needs.terms.get("loaders", 0) + _BATCHES_IN_HAND * single.input_bytes) * host.ranks
    if job.target.kind != "cpu" and growing_bytes:
        others = {name: size for name, size in needs.terms.items() if name != "loaders"}
        fixed_bytes = sum(size * (1 if name == "checkpoint" else host.ranks) for name, size in others.items())
        room["host"] = USABLE_HOST_SHARE * (host.free_bytes - fixed_bytes) / growing_bytes
    return room


def _in_kernels(single: Trace, job: Job) -> dict[Ceiling, float]:
    if job.target.gpu is None:
        return {}
    blocks = [event.block for event in single.events if type(event) is Alloc and len(event.block.shape) >= 4]
    blocks = [block for block in blocks if block.category in ("activations", "inputs", "temporaries")]
    rows = max((block.shape[0] for block in blocks if "scaled_dot_product" in block.name), default=0)
    # A weight's gradient has four dimensions too, but does not grow.
    weights = {each.numel for each in single.parameters}
    elements = max({math.prod(block.shape) for block in blocks} - weights, default=0)
    limits: dict[Ceiling, tuple[int, int]] = {
        "attention": (_MOST_ATTENTION_ROWS, rows),
        "indexing": (_MOST_IMAGE_ELEMENTS, elements),
    }
    return {name: most / used for name, (most, used) in limits.items() if used}
