"""What a trace costs on a device: its peak, what the allocator reserves, and what must be free."""

import math
from dataclasses import dataclass, replace
from functools import partial

from lightning_memsize.calibration import (
    CONTEXT_GROWTH_BYTES,
    CONTEXT_GROWTH_SHARE,
    HEAP_SLACK,
    LARGE_CONTEXT_BYTES,
    MARGIN,
    MMAP_THRESHOLD_BYTES,
    NCCL_BYTES,
    NCCL_GROUP_BYTES,
    NCCL_GROWTH_BYTES,
    SMALL_CONTEXT_BYTES,
)
from lightning_memsize.memory.allocator.allocation_order import AllocationOrder
from lightning_memsize.memory.allocator.capacity import CapacitySearch
from lightning_memsize.memory.allocator.held import HELD_BLOCK_NAME, events_that_rebuild, held_blocks
from lightning_memsize.memory.allocator.replay import Replayer
from lightning_memsize.memory.allocator.settings import parse_settings
from lightning_memsize.memory.analysis.usage import Usage
from lightning_memsize.records.figures import LiveTensor, Moment
from lightning_memsize.records.schedule import RunSchedule
from lightning_memsize.records.target import GpuSpec, Target
from lightning_memsize.records.trace import Alloc, Block, Trace
from lightning_memsize.units import format_bytes

_UNKNOWN_SCHEDULE = RunSchedule()


@dataclass(frozen=True)
class Footprint:
    """The memory of a run on one device. Each field means what the field of that name in `Estimate` does."""

    peak_bytes: int
    reserved_bytes: int
    required_bytes: int
    phases: dict[str, int]
    breakdown: dict[str, int]
    overhead: dict[str, int]
    largest_tensors: tuple[LiveTensor, ...]
    timeline: tuple[Moment, ...]
    notes: tuple[str, ...]


def measure(
    trace: Trace,
    target: Target,
    ranks: int = 1,
    schedule: RunSchedule = _UNKNOWN_SCHEDULE,
    host: dict[str, int] | None = None,
    nccl_groups: int = 1,
    budget_bytes: int | None = None,
) -> Footprint:
    """Return the memory that a run with this schedule takes on one of its `ranks` devices.

    `host` is what the run takes from the host besides its tensors, by term. It counts if the device is the CPU, or
    uses its memory. `nccl_groups` is the number of process groups through which the ranks communicate.
    """
    if target.gpu is not None:
        nccl_bytes = 0 if ranks == 1 else NCCL_BYTES + (nccl_groups - 1) * NCCL_GROUP_BYTES
        outside_terms = _outside_the_allocator(target, target.gpu, nccl_bytes, budget_bytes or target.free_bytes)
        if host is not None and target.is_integrated:
            outside_terms.update(host)
        return _measure_on_gpu(trace, target, target.gpu, schedule, nccl_bytes, outside_terms)
    if target.kind == "cpu" and host is not None:
        return _measure_on_host(trace, target, host)
    return _measure_on_host(trace, target, {})


def context_bytes(gpu: GpuSpec) -> int:
    """Return the size of the CUDA context, which is outside the allocator."""
    is_large = gpu.capability == (8, 0) or gpu.capability >= (9, 0)
    return LARGE_CONTEXT_BYTES if is_large else SMALL_CONTEXT_BYTES


def _outside_the_allocator(target: Target, gpu: GpuSpec, nccl_bytes: int, budget_bytes: int) -> dict[str, int]:
    """Return what the context and NCCL have yet to take. What a live GPU has given them is missing from it already."""
    if not target.live:
        return {"context": context_bytes(gpu), "nccl": nccl_bytes}
    terms = {"context": min(CONTEXT_GROWTH_BYTES, int(CONTEXT_GROWTH_SHARE * gpu.total_bytes)), "nccl": nccl_bytes}
    if target.has_nccl and nccl_bytes:
        terms["nccl"] += NCCL_GROWTH_BYTES - NCCL_BYTES

    # They can grow into whatever a budget leaves free.
    unbudgeted_bytes = max(target.free_bytes - budget_bytes, 0)
    for name in ("context", "nccl") if target.has_nccl else ("context",):
        covered_bytes = min(terms[name], unbudgeted_bytes)
        terms[name] -= covered_bytes
        unbudgeted_bytes -= covered_bytes
    return terms


def _measure_on_gpu(
    trace: Trace, target: Target, gpu: GpuSpec, schedule: RunSchedule, nccl_bytes: int, outside_terms: dict[str, int]
) -> Footprint:
    settings = parse_settings(target.allocator_config)
    make_replayer = partial(Replayer, settings=settings, torch_version=target.torch_version)
    held = held_blocks(target.segments, trace)
    held_bytes = sum(block.size_bytes for block in held)

    # The peak is that of the rehearsed steps on an otherwise empty GPU, so it does not move with other processes' use.
    all_held = Block(held_bytes, "buffers", name=HELD_BLOCK_NAME)
    trace_with_held = replace(trace, events=[Alloc(all_held), *trace.events])
    replayer = make_replayer(AllocationOrder(trace_with_held, until_reusable=True))
    replay = replayer.within(gpu.total_bytes - context_bytes(gpu) - nccl_bytes)
    if replay is None:
        replay = replayer.unlimited
    order = AllocationOrder(trace_with_held)
    usage = Usage(order, replay.granted_bytes)

    # What must be free comes from a whole run in the room that there really is. A run may fail in more room where it
    # gets through in less, so the allowances for growth, which may go unused, are not taken from that room.
    certain_terms = dict(outside_terms)
    if target.live:
        del certain_terms["context"]
    if target.has_nccl:
        del certain_terms["nccl"]
    essential_sizes = [block.least_bytes for block in order.blocks]
    needs = CapacitySearch(
        trace,
        schedule,
        initial_events=events_that_rebuild(target.segments, held),
        make_replayer=make_replayer,
        tensor_bytes=max(order.levels(essential_sizes)),
        room_bytes=target.free_bytes - sum(certain_terms.values()),
    ).needs()

    notes = settings.notes
    if held_bytes > gpu.total_bytes // 100:
        notes += (f"The {format_bytes(held_bytes)} that this process already holds on the GPU is counted as buffers.",)
    reserved_bytes = max(needs.reserved_bytes, usage.peak_bytes)
    return _footprint(usage, reserved_bytes, needs.capacity_bytes, outside_terms, notes)


def _measure_on_host(trace: Trace, target: Target, host_terms: dict[str, int]) -> Footprint:
    """Return the footprint on a CPU, or on MPS, which is given the CPU's rules."""
    order = AllocationOrder(trace)
    usage = Usage(order, [block.size_bytes for block in order.blocks])
    capacity_bytes = usage.peak_bytes + math.ceil(HEAP_SLACK * _peak_of_freed_heap_blocks(order))

    # A checkpoint is saved between two steps, so only what it adds above the peak counts. Its buffer is too large to go
    # into the heap's holes.
    while_saving_bytes = usage.final_bytes + host_terms.get("checkpoint", 0)
    outside_terms = {**host_terms, "checkpoint": max(while_saving_bytes - usage.peak_bytes, 0)}

    notes: tuple[str, ...] = ()
    if target.kind == "mps":
        notes = ("The MPS allocator is not modelled: sizes and overhead follow the CPU's rules.",)
    return _footprint(usage, usage.peak_bytes, capacity_bytes, outside_terms, notes)


def _peak_of_freed_heap_blocks(order: AllocationOrder) -> int:
    """Return the peak of only those blocks that come from glibc's heap and are freed, and so leave holes in it."""
    sizes = [0] * len(order.blocks)
    for change in order.changes:
        if change is not None and change < 0:
            size_bytes = order.blocks[~change].size_bytes
            if size_bytes < MMAP_THRESHOLD_BYTES:
                sizes[~change] = size_bytes
    return max(order.levels(sizes))


def _footprint(
    usage: Usage, reserved_bytes: int, capacity_bytes: int, outside_terms: dict[str, int], notes: tuple[str, ...]
) -> Footprint:
    """Put the figures together, from the capacity that the allocator needs and the terms that lie outside it."""
    terms = {**outside_terms, "margin": math.ceil(MARGIN * capacity_bytes)}
    required_bytes = max(capacity_bytes + sum(terms.values()), usage.peak_bytes)

    # The overhead adds up to what is required above the peak. A workspace that has a fallback can lift the peak above
    # the capacity that is needed. The terms then overlap the peak, and the last of them are cut short.
    overhead = {"fragmentation": max(capacity_bytes - usage.peak_bytes, 0)}
    for name, size_bytes in terms.items():
        unexplained_bytes = required_bytes - usage.peak_bytes - sum(overhead.values())
        overhead[name] = min(size_bytes, unexplained_bytes)

    return Footprint(
        peak_bytes=usage.peak_bytes,
        reserved_bytes=reserved_bytes,
        required_bytes=required_bytes,
        phases=usage.peaks_by_phase(),
        breakdown=usage.breakdown(),
        overhead={name: size_bytes for name, size_bytes in overhead.items() if size_bytes},
        largest_tensors=usage.largest_tensors(),
        timeline=usage.timeline(),
        notes=notes,
    )
