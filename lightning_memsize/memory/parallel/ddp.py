"""DistributedDataParallel: the start-up broadcast and the gradient buckets."""

import math
from collections import deque
from collections.abc import Iterable, Iterator

from lightning_memsize.memory.parallel.gradients import added_gradients
from lightning_memsize.memory.trace_reading import spans_of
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
    Step,
    Trace,
)
from lightning_memsize.units import MIB

# torch/csrc/distributed/c10d/reducer.hpp and torch/nn/parallel/distributed.py, 2.6 to 2.14.
_FIRST_BUCKET_BYTES = 1 * MIB
_BROADCAST_BYTES = 250 * MIB
# torch/csrc/distributed/c10d/comm.cpp
_BROADCASTS_IN_FLIGHT = 2

_DEFAULT_STREAM = 0
# Lightning builds the wrapper on a new CUDA stream (strategies/ddp.py), whose freed blocks training cannot reuse.
_SETUP_STREAM = 1

_MODULE_STATE = ("parameters", "buffers")


def rewrite(trace: Trace, job: Job) -> list[Event]:
    """Return the events of one rank under DDP."""
    wrap_position = _end_of_module_state(trace.events)
    before_wrapping = trace.events[:wrap_position]
    after_wrapping = trace.events[wrap_position:]
    module_state = [event.block for event in before_wrapping if isinstance(event, Alloc) and _is_state(event.block)]
    if job.stage != "fit":
        return [*before_wrapping, *_broadcast(module_state, _DEFAULT_STREAM), *after_wrapping]

    if job.parallelism.find_unused_parameters:
        trace.note("A parameter that this batch leaves unused is taken to be unused on every rank.")
    has_setup_stream = job.target.kind == "cuda" and job.parallelism.has_own_stream
    stream = _SETUP_STREAM if has_setup_stream else _DEFAULT_STREAM
    buffers = [block for block in module_state if block.category == "buffers"]
    training = _Reducer(trace, job, buffers, stream).rewrite(after_wrapping)
    if has_setup_stream:
        training = _with_retired_gradients(training)
    return [*before_wrapping, *_broadcast(module_state, stream), *training]


def _is_state(block: Block) -> bool:
    return block.category in _MODULE_STATE


def _end_of_module_state(events: list[Event]) -> int:
    """Return the position at which the module is on the device and nothing has run yet."""
    end = 0
    for position, event in enumerate(events):
        # The very first Phase is the set-up's own.
        starts_later_phase = isinstance(event, Phase) and position > 0
        if starts_later_phase or isinstance(event, Step | GradientReady):
            break
        if isinstance(event, Alloc) and _is_state(event.block):
            end = position + 1
    return end


class _Reducer:
    """Adds to a training run what DDP's reducer allocates: the buckets in which gradients are reduced.

    DDP starts with one bucket for each dtype. After the first reduction it knows the order in which the gradients
    become ready, and replaces those buckets by smaller ones in that order. If it has to find unused parameters and the
    graph is not static, it makes the smaller ones at once and keeps them. With `gradient_as_bucket_view`, a gradient's
    own memory is freed as soon as it has been copied into its bucket. Each batch also starts by broadcasting the
    module's buffers.
    """

    def __init__(self, trace: Trace, job: Job, buffers: list[Block], stream: int) -> None:
        self._job = job
        self._options = job.parallelism
        self._buffers = buffers
        # Only automatic optimization holds back the reduction while it accumulates.
        self._always_syncs = trace.manual_optimization
        self._syncs = True

        self._parameters = [parameter for parameter in trace.parameters if _goes_into_a_bucket(parameter, trace)]
        self._parameter_names = {parameter.name for parameter in self._parameters}
        # The parameters whose gradients have been reduced so far, by name, in the order in which they became ready.
        self._reduced: dict[str, Parameter] = {}
        # The live gradients of the single device that are views of a bucket here.
        self._bucket_views: set[Block] = set()

        self._will_rebuild = self._options.static_graph or not self._options.find_unused_parameters
        if self._will_rebuild:
            self._first_buckets = _buckets(_group_sizes(self._parameters, math.inf), stream)
        else:
            self._first_buckets = self._capped_buckets(self._parameters, stream)

    def rewrite(self, events: list[Event]) -> list[Event]:
        """Return the events that follow the wrapping of the module, with those of the reducer added."""
        rewritten: list[Event] = [Alloc(bucket) for bucket in self._first_buckets]
        # What DDP does as a batch starts belongs to that batch's phase, so it waits for the Phase after the Step.
        waiting: list[Event] = []
        for event in events:
            if waiting and not isinstance(event, Phase):
                rewritten += waiting
                waiting = []
            if isinstance(event, Free) and event.block in self._bucket_views:
                self._bucket_views.remove(event.block)
                continue
            rewritten.append(event)
            if isinstance(event, Step):
                waiting = self._start_batch(event)
            elif isinstance(event, GradientReady):
                rewritten += self._reduce(event)
        return rewritten

    def _start_batch(self, step: Step) -> list[Event]:
        """Return the events with which DDP starts a batch."""
        self._syncs = step.syncs or self._always_syncs
        events = []
        if self._will_rebuild and self._reduced:
            self._will_rebuild = False
            events += self._rebuild_buckets()
        events += _broadcast(self._buffers, _DEFAULT_STREAM)
        return events

    def _reduce(self, ready: GradientReady) -> list[Event]:
        """Note that a gradient goes into its bucket. Return its Free, if a view of the bucket takes its place."""
        parameter = ready.parameter
        if not self._syncs or parameter.name not in self._parameter_names:
            return []
        self._reduced[parameter.name] = parameter

        gradient = ready.block
        if not self._options.gradient_as_bucket_view or gradient is None:
            return []
        if gradient.category != "gradients" or gradient in self._bucket_views:
            return []
        self._bucket_views.add(gradient)
        return [Free(gradient)]

    def _rebuild_buckets(self) -> list[Event]:
        """Return the events that replace the first buckets by ones in the order in which the gradients became ready."""
        unused = [parameter for parameter in self._parameters if parameter.name not in self._reduced]
        new_buckets = self._capped_buckets([*self._reduced.values(), *unused], _DEFAULT_STREAM)
        allocations = [Alloc(bucket) for bucket in new_buckets]
        releases = [self._release(bucket) for bucket in self._first_buckets]
        if self._bucket_views:
            # Gradients that are views keep the old buckets alive until they have been copied to the new ones.
            return [*allocations, *releases]
        return [*releases, *allocations]

    def _capped_buckets(self, parameters: list[Parameter], stream: int) -> list[Block]:
        """Return buckets of about `bucket_cap_mb` each. Unless the user has set that cap, the first is smaller."""
        cap_bytes = self._options.bucket_bytes
        first_cap_bytes = _FIRST_BUCKET_BYTES if self._options.bucket_cap_mb is None else cap_bytes
        return _buckets(_group_sizes(parameters, cap_bytes, first_cap_bytes), stream)

    def _release(self, bucket: Block) -> Event:
        """Return the event with which DDP lets go of one of its first buckets.

        NCCL's watchdog holds the last all-reduce, and so its bucket, until it next polls (ProcessGroupNCCL.cpp). That
        is up to 100 ms later, and nothing says how far the run has come by then, so the memory is never counted on.
        """
        if self._job.target.kind == "cuda":
            return Retire(bucket, reclaimable=False)
        return Free(bucket)


def _goes_into_a_bucket(parameter: Parameter, trace: Trace) -> bool:
    is_trained_from_the_start = parameter.trainable and parameter.name not in trace.frozen_at_first
    # Sparse gradients are reduced as they are.
    return is_trained_from_the_start and trace.sparse_modules.isdisjoint(parameter.owners)


def _with_retired_gradients(events: list[Event]) -> list[Event]:
    """Return the events with each gradient retired where it was freed, and freed only at the end of that batch.

    Autograd writes `.grad` on the stream that DDP was built on, and records each incoming gradient on that stream
    (torch/csrc/autograd/input_buffer.cpp). So the gradient's memory is reused only once the device has caught up, which
    is at the latest when the next batch is copied to the device.
    """
    gradients = {event.block for event in events if isinstance(event, GradientReady)}
    gradients.update(added_gradients(events).values())
    rewritten: list[Event] = []
    for span in spans_of(events):
        late_frees = []
        for event in events[span.start : span.end]:
            if type(event) is Free and event.block in gradients:
                rewritten.append(Retire(event.block))
                late_frees.append(event)
            else:
                rewritten.append(event)
        rewritten += late_frees
    return rewritten


def _buckets(groups: list[list[int]], stream: int) -> list[Block]:
    return [Block(sum(sizes), "communication", name="DDP bucket", stream=stream) for sizes in groups]


def _broadcast(tensors: list[Block], stream: int) -> Iterator[Event]:
    """Yield the events of broadcasting tensors from the first rank, in groups that each go through a flat copy."""
    # For each broadcast that is under way, its flat tensor or None.
    in_flight: deque[Block | None] = deque()
    for sizes in _group_sizes(tensors, _BROADCAST_BYTES):
        if len(in_flight) == _BROADCASTS_IN_FLIGHT:
            oldest = in_flight.popleft()
            if oldest is not None:
                yield Free(oldest)
        if len(sizes) == 1:
            # A lone tensor is sent without being copied.
            in_flight.append(None)
        else:
            flat_copy = Block(sum(sizes), "communication", name="DDP broadcast", stream=stream)
            in_flight.append(flat_copy)
            yield Alloc(flat_copy)
    for remaining in in_flight:
        if remaining is not None:
            yield Free(remaining)


def _group_sizes(
    tensors: Iterable[Parameter | Block], cap_bytes: float, first_cap_bytes: float | None = None
) -> list[list[int]]:
    """Return the sizes of the tensors, grouped as `compute_bucket_assignment_by_size` groups them.

    A group holds one dtype, and is closed once it reaches its cap. The first of each dtype may have a cap of its own.
    """
    if first_cap_bytes is None:
        first_cap_bytes = cap_bytes
    sizes_by_dtype: dict[str, list[int]] = {}
    for tensor in tensors:
        sizes_by_dtype.setdefault(tensor.dtype, []).append(tensor.size_bytes)

    groups = []
    for sizes in sizes_by_dtype.values():
        group: list[int] = []
        missing_bytes = first_cap_bytes
        for size_bytes in sizes:
            group.append(size_bytes)
            missing_bytes -= size_bytes
            if missing_bytes <= 0:
                groups.append(group)
                group = []
                missing_bytes = cap_bytes
        groups.append(group)
    return [group for group in groups if sum(group)]
