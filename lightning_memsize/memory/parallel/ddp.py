"""DistributedDataParallel: the start-up broadcast and the gradient buckets."""

from collections import deque
from collections.abc import Iterable, Iterator

from lightning_memsize.memory.parallel.gradients import added_gradients
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import (
    Alloc,
    Block,
    Event,
    Free,
    GradientReady,
    Parameter,
    Phase,
    Retire,
    Section,
    Step,
    Trace,
)
from lightning_memsize.units import MIB

# torch/csrc/distributed/c10d/reducer.hpp and torch/nn/parallel/distributed.py, 2.6 to 2.14.
_FIRST_BUCKET_BYTES = 1 * MIB
_BROADCAST_BYTES = 250 * MIB
# torch/csrc/distributed/c10d/comm.cpp
_BROADCASTS_IN_FLIGHT = 2
# Lightning builds the wrapper on a new CUDA stream (strategies/ddp.py), whose freed blocks training cannot reuse.
_SETUP_STREAM = 1


def rewrite(trace: Trace, job: Job) -> list[Event]:
    start = _end_of_weights(trace.events)
    setup, rest = trace.events[:start], trace.events[start:]
    weights = [e.block for e in setup if isinstance(e, Alloc) and e.block.category in ("parameters", "buffers")]
    if job.stage != "fit":
        return [*setup, *_broadcast(weights, stream=0), *rest]
    if job.parallelism.find_unused_parameters:
        trace.note("A parameter that this batch leaves unused is taken to be unused on every rank.")
    stream = _SETUP_STREAM if job.target.kind == "cuda" and job.parallelism.has_own_stream else 0
    buffers = [block for block in weights if block.category == "buffers"]
    training = list(_train(rest, trace, buffers, job, stream))
    return [*setup, *_broadcast(weights, stream), *(_handed_over(training) if stream else training)]


def _end_of_weights(events: list[Event]) -> int:
    """Where the module is on the device and nothing has run yet."""
    end = 0
    for index, event in enumerate(events):
        if isinstance(event, Step | GradientReady) or (type(event) is Phase and index):
            break
        if isinstance(event, Alloc) and event.block.category in ("parameters", "buffers"):
            end = index + 1
    return end


def _train(events: list[Event], trace: Trace, buffers: list[Block], job: Job, stream: int) -> Iterator[Event]:
    options = job.parallelism
    # Sparse gradients are reduced as they are.
    trained = (each for each in trace.parameters if each.trainable and each.name not in trace.frozen_at_first)
    parameters = [each for each in trained if trace.sparse_modules.isdisjoint(each.owners)]
    cap = options.bucket_bytes
    limits = (_FIRST_BUCKET_BYTES if options.bucket_cap_mb is None else cap, cap)
    rebuilds = options.static_graph or not options.find_unused_parameters
    buckets = _buckets(parameters, (float("inf"),) if rebuilds else limits, stream)
    yield from map(Alloc, buckets)

    names = {parameter.name for parameter in parameters}
    # Only automatic optimization holds back the reduction while it accumulates.
    always_syncs = trace.manual_optimization
    syncs = True
    reduced: dict[str, Parameter] = {}
    in_bucket: set[Block] = set()
    # What DDP does as a batch starts belongs to that batch's phase, whose mark follows the Step.
    at_start: list[Event] = []
    for event in events:
        if not isinstance(event, Phase):
            yield from at_start
            at_start = []
        if isinstance(event, Free) and event.block in in_bucket:
            in_bucket.remove(event.block)
            continue
        yield event
        if isinstance(event, Step):
            syncs = event.syncs or always_syncs
            if rebuilds and reduced:
                rebuilds = False
                order = [*reduced.values(), *(parameter for parameter in parameters if parameter.name not in reduced)]
                release: list[Event] = [_drop(bucket, job) for bucket in buckets]
                allocate: list[Event] = list(map(Alloc, _buckets(order, limits, stream=0)))
                # Gradients that are views keep the old buckets alive until they have been copied to the new ones.
                at_start += allocate + release if in_bucket else release + allocate
            at_start += _broadcast(buffers, stream=0)
        elif isinstance(event, GradientReady) and syncs and event.parameter.name in names:
            reduced[event.parameter.name] = event.parameter
            block = event.block
            if options.gradient_as_bucket_view and block and block.category == "gradients" and block not in in_bucket:
                in_bucket.add(block)
                yield Free(block)


def _handed_over(events: list[Event]) -> Iterator[Event]:
    """Autograd writes `.grad` on the stream that DDP was built on, and records each incoming gradient on it.

    So that memory is reused only once the device has caught up, at the latest when the next batch is copied to it
    (torch/csrc/autograd/input_buffer.cpp).
    """
    handed = {*added_gradients(events).values(), *(each.block for each in events if isinstance(each, GradientReady))}
    waiting: list[Event] = []
    for event in events:
        if isinstance(event, Step | Section):
            yield from waiting
            waiting = []
        if type(event) is Free and event.block in handed:
            waiting.append(event)
            event = Retire(event.block)
        yield event
    yield from waiting


def _drop(bucket: Block, job: Job) -> Event:
    """NCCL's watchdog holds the last all-reduce, and so its bucket, until it next polls (ProcessGroupNCCL.cpp).

    That is up to 100 ms later, and nothing says how far the run has come by then, so the memory is never counted on.
    """
    return Retire(bucket, reclaimable=False) if job.target.kind == "cuda" else Free(bucket)


def _buckets(parameters: list[Parameter], limits: tuple[float, ...], stream: int) -> list[Block]:
    return [
        Block(sum(group), "communication", name="DDP bucket", stream=stream) for group in _groups(parameters, limits)
    ]


def _broadcast(tensors: list[Block], stream: int) -> Iterator[Event]:
    in_flight: deque[list[Block]] = deque()
    for group in _groups(tensors, (_BROADCAST_BYTES,)):
        if len(in_flight) == _BROADCASTS_IN_FLIGHT:
            yield from map(Free, in_flight.popleft())
        # A lone tensor is sent without being copied.
        copies = [Block(sum(group), "communication", name="DDP broadcast", stream=stream)] if len(group) > 1 else []
        in_flight.append(copies)
        yield from map(Alloc, copies)
    for copies in in_flight:
        yield from map(Free, copies)


def _groups(tensors: Iterable[Parameter | Block], limits: tuple[float, ...]) -> list[list[int]]:
    """Sizes as `compute_bucket_assignment_by_size` groups them: by dtype, closing a group once it reaches its limit."""
    by_dtype: dict[str, list[list[int]]] = {}
    filled: dict[str, int] = {}
    for tensor in tensors:
        groups = by_dtype.setdefault(tensor.dtype, [[]])
        groups[-1].append(tensor.size_bytes)
        filled[tensor.dtype] = filled.get(tensor.dtype, 0) + tensor.size_bytes
        if filled[tensor.dtype] >= limits[min(len(groups), len(limits)) - 1]:
            groups.append([])
            filled[tensor.dtype] = 0
    return [group for groups in by_dtype.values() for group in groups if sum(group)]
