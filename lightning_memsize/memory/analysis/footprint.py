"""What a trace costs on a device: its peak, what the allocator holds, and what must be free."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from lightning_memsize.calibration import HEAP_SLACK, LARGE_CONTEXT_BYTES, MARGIN, NCCL_BYTES, SMALL_CONTEXT_BYTES
from lightning_memsize.memory.allocator.allocation_order import AllocationOrder
from lightning_memsize.memory.allocator.capacity import needs_of
from lightning_memsize.memory.allocator.held import HELD, held_pieces, layout_of
from lightning_memsize.memory.allocator.replay import Replayer
from lightning_memsize.memory.allocator.settings import parse_settings
from lightning_memsize.records.figures import LiveTensor, Moment
from lightning_memsize.records.schedule import RunSchedule
from lightning_memsize.records.target import GpuSpec, Target
from lightning_memsize.records.trace import CATEGORIES, HOOKS, NOTABLE_HOOK_BYTES, PHASES, Alloc, Block, Trace
from lightning_memsize.units import MIB, format_bytes

# glibc maps requests from this size up on their own and gives them straight back (DEFAULT_MMAP_THRESHOLD_MAX in
# malloc/malloc.c). Smaller ones leave holes in the heap when they are freed.
HEAP_REQUEST_BYTES = 32 * MIB
_ANY_SCHEDULE = RunSchedule()
_TIMELINE_MOMENTS = 300
_LARGEST_TENSORS = 10


@dataclass(frozen=True)
class Footprint:
    """The fields mean what those of `Estimate` do."""

    peak_bytes: int
    reserved_bytes: int
    required_bytes: int
    phases: dict[str, int]
    breakdown: dict[str, int]
    overhead: dict[str, int]
    largest_tensors: tuple[LiveTensor, ...]
    timeline: tuple[Moment, ...]
    notes: tuple[str, ...]


class Usage:
    """What a schedule holds over time, given the bytes that each block really takes."""

    def __init__(self, schedule: AllocationOrder, sizes: Sequence[int]) -> None:
        self._schedule = schedule
        self._sizes = sizes
        self._levels = schedule.levels(sizes)
        self.peak_bytes, self.last_bytes = max(self._levels), self._levels[-1]
        changes = [change for change in schedule.changes[: self._levels.index(self.peak_bytes)] if change is not None]
        freed = {~change for change in changes if change < 0}
        self._at_peak = [change for change in changes if change >= 0 and change not in freed and sizes[change]]

    def _spans(self) -> Iterator[tuple[str, int, int]]:
        """Without hooks that take next to nothing."""
        for name, start, end in self._schedule.spans():
            top_bytes = max(self._levels[start : end + 1]) if name == HOOKS else 0
            if name != HOOKS or top_bytes - self._levels[start] > NOTABLE_HOOK_BYTES:
                yield name, start, end

    def phases(self) -> dict[str, int]:
        peaks: dict[str, int] = {}
        for name, start, end in self._spans():
            peaks[name] = max(peaks.get(name, 0), max(self._levels[start : end + 1]))
        return {name: peaks[name] for name in (*PHASES, HOOKS) if name in peaks}

    def breakdown(self) -> dict[str, int]:
        totals: dict[str, int] = dict.fromkeys(CATEGORIES, 0)
        for index in self._at_peak:
            totals[self._schedule.blocks[index].category] += self._sizes[index]
        return totals

    def largest_tensors(self) -> tuple[LiveTensor, ...]:
        alive = (self._schedule.blocks[index] for index in self._at_peak)
        return tuple(
            LiveTensor(
                block.size_bytes, block.category, block.name, block.module, block.shape, block.dtype, block.source
            )
            for block in heapq.nlargest(_LARGEST_TENSORS, alive, key=lambda block: block.size_bytes)
        )

    def timeline(self) -> tuple[Moment, ...]:
        blocks, changes = self._schedule.blocks, self._schedule.changes
        totals: dict[str, int] = dict.fromkeys(CATEGORIES, 0)
        moments = []
        done = 0
        for name, position in self._samples():
            for change in changes[done:position]:
                if change is None:
                    continue
                if change >= 0:
                    totals[blocks[change].category] += self._sizes[change]
                else:
                    totals[blocks[~change].category] -= self._sizes[~change]
            done = position
            moments.append(Moment(name, dict(totals)))
        return tuple(moments)

    def _samples(self) -> Iterator[tuple[str, int]]:
        """Both ends of each steady span, and the highest point of each of its equal slices."""
        first = self._schedule.steady_start
        if first is None:
            return
        spans = [(name, max(start, first), end) for name, start, end in self._spans() if end > first or start >= first]
        slices = max(_TIMELINE_MOMENTS - 3 * len(spans), 1)
        stride = (len(self._levels) - first) // slices + 1
        for name, start, end in spans:
            tops = (
                max(range(left, min(left + stride, end + 1)), key=self._levels.__getitem__)
                for left in range(start, end + 1, stride)
            )
            for position in sorted({start, *tops, end}):
                yield name, position


def measure(
    trace: Trace,
    target: Target,
    ranks: int = 1,
    schedule: RunSchedule = _ANY_SCHEDULE,
    host: dict[str, int] | None = None,
) -> Footprint:
    """The memory of one device of `ranks`, over a run that takes this `schedule`. A CPU also has the `host` to hold."""
    if target.gpu is None:
        return _on_host(AllocationOrder(trace), target, dict(host or {}) if target.kind == "cpu" else {})
    return _on_gpu(trace, target, target.gpu, ranks, schedule)


def context_bytes(gpu: GpuSpec) -> int:
    """Return the size of the CUDA context, which is outside the allocator."""
    is_large = gpu.capability == (8, 0) or gpu.capability >= (9, 0)
    return LARGE_CONTEXT_BYTES if is_large else SMALL_CONTEXT_BYTES


def _on_gpu(trace: Trace, target: Target, gpu: GpuSpec, ranks: int, schedule: RunSchedule) -> Footprint:
    settings = parse_settings(target.allocator_config)
    nccl_bytes = NCCL_BYTES if ranks > 1 else 0
    # What a live card's process has set up is already missing from its free memory.
    outside = {"context": 0 if target.live else context_bytes(gpu), "nccl": 0 if target.has_nccl else nccl_bytes}
    room_bytes = target.free_bytes - sum(outside.values())
    held = held_pieces(target.segments, trace)
    held_bytes = sum(piece.size_bytes for piece in held)

    # The peak is that on an otherwise empty card, so that it does not move with what other processes hold.
    steps = replace(trace, events=[Alloc(Block(held_bytes, "buffers", name=HELD)), *trace.events])
    replayer = Replayer(AllocationOrder(steps, until_reusable=True), settings, target.torch_version)
    alone = replayer.within(gpu.total_bytes - context_bytes(gpu) - nccl_bytes) or replayer.roomy
    order = AllocationOrder(steps)
    usage = Usage(order, alone.granted_bytes)

    floor_bytes = max(order.levels([0 if block.optional else block.size_bytes for block in order.blocks]))
    reserved_bytes, capacity_bytes = needs_of(
        trace,
        schedule,
        list(layout_of(target.segments, held)),
        partial(Replayer, settings=settings, torch_version=target.torch_version),
        floor_bytes,
        room_bytes,
    )
    notes = settings.notes
    if held_bytes > gpu.total_bytes // 100:
        notes += (f"The {format_bytes(held_bytes)} that this process already holds on the GPU is counted as buffers.",)
    return _footprint(usage, max(reserved_bytes, usage.peak_bytes), capacity_bytes, outside, notes)


def _on_host(schedule: AllocationOrder, target: Target, outside: dict[str, int]) -> Footprint:
    usage = Usage(schedule, [block.size_bytes for block in schedule.blocks])
    notes = ("The MPS allocator is not modelled: sizes and overhead follow the CPU's rules.",)
    churned = [0] * len(schedule.blocks)
    for change in schedule.changes:
        if change is not None and change < 0 and schedule.blocks[~change].size_bytes < HEAP_REQUEST_BYTES:
            churned[~change] = schedule.blocks[~change].size_bytes
    held_bytes = usage.peak_bytes + math.ceil(HEAP_SLACK * max(schedule.levels(churned)))
    # A checkpoint is saved between two steps, and its buffer is too large to go into the heap's holes.
    outside["checkpoint"] = max(outside.get("checkpoint", 0) + usage.last_bytes - usage.peak_bytes, 0)
    return _footprint(usage, usage.peak_bytes, held_bytes, outside, notes if target.kind == "mps" else ())


def _footprint(
    usage: Usage, reserved_bytes: int, capacity_bytes: int, outside: dict[str, int], notes: tuple[str, ...]
) -> Footprint:
    terms = {**outside, "margin": math.ceil(MARGIN * capacity_bytes)}
    required_bytes = max(capacity_bytes + sum(terms.values()), usage.peak_bytes)
    # An optional workspace can lift the peak above the capacity that is needed. The terms then overlap it.
    overhead = {"fragmentation": max(capacity_bytes - usage.peak_bytes, 0)}
    for name, size_bytes in terms.items():
        overhead[name] = min(size_bytes, required_bytes - usage.peak_bytes - sum(overhead.values()))
    return Footprint(
        peak_bytes=usage.peak_bytes,
        reserved_bytes=reserved_bytes,
        required_bytes=required_bytes,
        phases=usage.phases(),
        breakdown=usage.breakdown(),
        overhead={name: size_bytes for name, size_bytes in overhead.items() if size_bytes},
        largest_tensors=usage.largest_tensors(),
        timeline=usage.timeline(),
        notes=notes,
    )
