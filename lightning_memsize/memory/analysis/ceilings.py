"""How far a batch can grow before something other than the device's memory ends the run."""

import math
from typing import Literal

from lightning_memsize.calibration import USABLE_HOST_SHARE
from lightning_memsize.memory.analysis.host import HostNeeds, bytes_for_all_ranks
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import Alloc, Block, Trace

Ceiling = Literal["host", "shared_memory", "attention", "indexing", "max_batch_size"]
"""A limit on the batch size that has nothing to do with the device's memory."""

# The fused attention kernels give each row of the batch a block of a grid's third dimension, which ends here.
_MOST_ATTENTION_ROWS = 65_535
# Many of torch's kernels for images, as for upsampling, padding and pooling, index with 32 bits.
_MOST_IMAGE_ELEMENTS = 2**31 - 1
# The process holds a batch, and the samples that it is collating the next one from.
_BATCHES_IN_MAIN_PROCESS = 2


def room_to_grow(single: Trace, needs: HostNeeds, job: Job) -> dict[Ceiling, float]:
    """Return how many times as large each ceiling lets the job's batch be. `single` is the trace of one device."""
    return _room_on_the_host(single, needs, job) | _room_in_kernels(single, job)


def _room_on_the_host(single: Trace, needs: HostNeeds, job: Job) -> dict[Ceiling, float]:
    host = job.target.host
    if host is None:
        return {}
    room: dict[Ceiling, float] = {}
    if host.shared_bytes is not None and needs.shared_bytes:
        room["shared_memory"] = USABLE_HOST_SHARE * host.shared_bytes / (needs.shared_bytes * host.ranks)
    if job.target.kind == "cpu":
        # On a CPU the host is the device, and its memory is in the verdict.
        return room

    fixed_terms = dict(needs.terms)
    loader_bytes = fixed_terms.pop("loaders", 0)
    growing_bytes = (loader_bytes + _BATCHES_IN_MAIN_PROCESS * single.input_bytes) * host.ranks
    if growing_bytes:
        spare_bytes = host.free_bytes - bytes_for_all_ranks(fixed_terms, host.ranks)
        room["host"] = USABLE_HOST_SHARE * spare_bytes / growing_bytes
    return room


def _room_in_kernels(single: Trace, job: Job) -> dict[Ceiling, float]:
    if job.target.gpu is None:
        return {}
    blocks = [event.block for event in single.events if type(event) is Alloc and _may_be_image_or_heads(event.block)]
    room: dict[Ceiling, float] = {}

    attention_rows = max((block.shape[0] for block in blocks if "scaled_dot_product" in block.name), default=0)
    if attention_rows:
        room["attention"] = _MOST_ATTENTION_ROWS / attention_rows

    # A weight's gradient has four dimensions too, but does not grow.
    weight_numels = {parameter.numel for parameter in single.parameters}
    block_numels = {math.prod(block.shape) for block in blocks}
    image_elements = max(block_numels - weight_numels, default=0)
    if image_elements:
        room["indexing"] = _MOST_IMAGE_ELEMENTS / image_elements
    return room


def _may_be_image_or_heads(block: Block) -> bool:
    """Return whether a block may be a batch of images or of attention heads, which have four dimensions or more."""
    return len(block.shape) >= 4 and block.category in ("activations", "inputs", "temporaries")
