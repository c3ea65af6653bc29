"""What FSDP1 and FSDP2 have in common: a rank keeps shards, and holds whole gradients only until they are reduced."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable
from math import prod

from lightning_memsize.memory.parallel.fsdp.hook_points import EndOfBackward, HookFinder, HookKind, UnitHook
from lightning_memsize.memory.parallel.gradients import added_gradients
from lightning_memsize.memory.parallel.local_optimizer import with_local_optimizer
from lightning_memsize.memory.parallel.rewriter import TraceRewriter
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import (
    Alloc,
    Block,
    Category,
    EmptyCache,
    Enter,
    Event,
    Free,
    FsdpUnit,
    GradientReady,
    Phase,
    Retire,
    Section,
    Step,
    Trace,
)

# FSDP allocates on side streams, and the CUDA allocator keeps a pool for each.
GATHER_STREAM = 1
REDUCE_STREAM = 2
COPY_STREAM = 3

_INFERENCE_SECTIONS = ("inference", "inference end", "smaller inference")


class FsdpRewriter(TraceRewriter, ABC):
    """Rewrites a trace by walking through it and calling the hooks of a version of FSDP, which a subclass implements.

    Activations pass through unchanged. The rest of the single device's memory changes in these ways:

    - The weights are left out. Where the first of them was allocated, every unit is wrapped and keeps its shard. The
      hooks hold a unit's "gathered weights" while it runs.
    - The optimizer's state and temporaries shrink to the rank's part of each parameter.
    - Each gradient is allocated where the trace has it, and is then held among its unit's "whole gradients" until the
      hooks reduce those to a "gradient shard". That shard goes where the single device frees the unit's last `.grad`.

    A block that a second stream has used is retired, and can be reused only once the host has waited for the device.
    """

    step_is_forward = False
    """Whether Lightning runs the whole step as the root unit's forward."""

    def __init__(self, trace: Trace, units: list[FsdpUnit], job: Job) -> None:
        super().__init__()
        self.trace = trace
        self.units = units
        self.job = job
        self.parameters = {parameter.name: parameter for parameter in trace.parameters}
        self.prefetched_by: dict[FsdpUnit, FsdpUnit] = {}
        """The unit that prefetches each unit during forward, if any does."""
        self.syncs = True
        """Whether the current batch ends in an optimizer step, and so reduces its gradients."""
        self.retired_count = 0
        """The number of blocks that have been retired so far, which marks a point in the device's work."""

        self._unit_by_parameter: dict[str, FsdpUnit] = {}
        for unit in units:
            self._unit_by_parameter.update(dict.fromkeys(unit.shapes, unit))
        self._is_wrapped = False
        self._is_in_inference = False
        # The single device's live `.grad` tensors, and how many of them each unit has.
        self._unit_by_gradient: dict[Block, FsdpUnit] = {}
        self._gradient_counts: Counter[FsdpUnit] = Counter()
        self._added_gradients: dict[int, Block] = {}
        self._names_with_gradients: dict[FsdpUnit, set[str]] = {}
        # The blocks that another stream may still be using, oldest first.
        self._retired: deque[Block] = deque()

    # What a version of FSDP implements.

    @abstractmethod
    def local_numels(self, unit: FsdpUnit) -> dict[str, int]:
        """Return how many elements of each of the unit's parameters the fullest rank updates, by name."""

    @abstractmethod
    def shard_numels(self, unit: FsdpUnit) -> dict[str, int]:
        """Return the elements of each tensor that stores the unit's shard, padding included, by the tensor's name."""

    @abstractmethod
    def wrap(self, unit: FsdpUnit) -> None:
        """Replace the unit's "weights to wrap" by its shard."""

    def after_wrapping(self) -> None:
        """Do what happens once, before the first batch of any kind."""

    @abstractmethod
    def start_batch(self) -> None:
        """Forget the order in which the last batch ran the units."""

    @abstractmethod
    def pre_forward(self, unit: FsdpUnit) -> None:
        """Gather the unit's weights for its forward."""

    @abstractmethod
    def post_forward(self, unit: FsdpUnit) -> None:
        """Release the unit's gathered weights, unless it keeps them for backward."""

    @abstractmethod
    def ensure_gathered(self, unit: FsdpUnit) -> None:
        """Gather the unit's weights unless they are there already, as before its forward is recomputed."""

    @abstractmethod
    def pre_backward(self, unit: FsdpUnit) -> None:
        """Gather the unit's weights for its backward."""

    @abstractmethod
    def post_backward(self, unit: FsdpUnit) -> None:
        """Deal with the unit's gathered weights and its "whole gradients" once its backward is over."""

    @abstractmethod
    def end_backward(self, unfinished: list[FsdpUnit]) -> None:
        """Finish the units that backward worked on to the very end, given innermost first, and then clean up."""

    def drop_gradient_shard(self, unit: FsdpUnit) -> None:
        """Let go of the unit's gradient shard, as when the optimizer clears the gradients."""
        self.release("gradient shard", unit)

    # The walk through the trace.

    def rewrite(self) -> list[Event]:
        """Return the events of the fullest rank."""
        local_bytes = self._local_bytes_by_parameter()
        events = self._without_frees_of_added_gradients(with_local_optimizer(self.trace, local_bytes))
        # The trace's `failure` does not say whether it holds a step, as that may be a failure of validation only.
        if any(isinstance(event, Enter) for event in self.trace.events):
            self._rewrite_steps(events)
        else:
            self._rewrite_static_terms(events, local_bytes)
        self._end_batch()
        return self.events

    def _local_bytes_by_parameter(self) -> dict[str, int]:
        """Return how much of each sharded parameter the rank has on its device."""
        local_bytes = {}
        for unit in self.units:
            is_on_host = self.offloads(unit)
            for name, numel in self.local_numels(unit).items():
                local_bytes[name] = 0 if is_on_host else numel * unit.stored_itemsize
        return local_bytes

    def _without_frees_of_added_gradients(self, events: list[Event]) -> list[Event]:
        """Find the gradients that one device adds to a `.grad` and frees at once. A rank keeps those for longer."""
        self._added_gradients = added_gradients(events)
        kept = set()
        for event in events:
            is_sharded_gradient = type(event) is GradientReady and event.parameter.name in self._unit_by_parameter
            if is_sharded_gradient and id(event) in self._added_gradients:
                kept.add(self._added_gradients[id(event)])
        return [event for event in events if not (type(event) is Free and event.block in kept)]

    def _rewrite_steps(self, events: list[Event]) -> None:
        hooks: dict[HookKind, Callable[[FsdpUnit], None]] = {
            "pre_forward": self.pre_forward,
            "post_forward": self.post_forward,
            "recompute": self.ensure_gathered,
            "pre_backward": self.pre_backward,
            "post_backward": self.post_backward,
        }
        step_is_forward = self.step_is_forward and not self.job.script_loop
        finder = HookFinder(self.units, step_is_forward=step_is_forward, prefetched_by=self.prefetched_by)
        for event in finder.with_hooks(events):
            if isinstance(event, UnitHook):
                hooks[event.kind](event.unit)
            elif isinstance(event, EndOfBackward):
                self.end_backward(event.unfinished)
            elif isinstance(event, (Alloc, Free)) and self._is_sharded(event.block, "parameters"):
                self._wrap_all_once()
            elif isinstance(event, Free) and event.block in self._unit_by_gradient:
                self._forget_gradient(event.block)
            else:
                self._play(event)

    def _rewrite_static_terms(self, events: list[Event], local_bytes: dict[str, int]) -> None:
        """Shard a trace that holds no step, but only weights, gradients and optimizer state."""
        for event in events:
            if not isinstance(event, (Alloc, Free)):
                self.events.append(event)
            elif self._is_sharded(event.block, "parameters"):
                self._wrap_all_once()
            elif not self._is_sharded(event.block, "gradients"):
                self.events.append(event)
            elif isinstance(event, Alloc):
                name = event.block.name
                self.hold("gradient shard", self._unit_by_parameter[name], local_bytes[name], category="gradients")

        # Whatever the step does, it gathers each unit at some time.
        largest = max(self.units, key=lambda unit: self.shard_numel(unit) * unit.compute_itemsize)
        if largest.shards > 1:
            self.hold_briefly("gathered weights", largest, self.whole_numel(largest) * largest.compute_itemsize)

    def _is_sharded(self, block: Block, category: Category) -> bool:
        """Return whether a block is of this category, and belongs to a parameter of some unit."""
        return block.category == category and block.name in self._unit_by_parameter

    def _wrap_all_once(self) -> None:
        """Shard every unit. A GPU receives one at a time, and the host holds them all unless they are on meta."""
        if self._is_wrapped:
            return
        self._is_wrapped = True
        if self.job.target.kind == "cpu" and not self.trace.meta_weights:
            for unit in self.units:
                self._hold_weights_to_wrap(unit)
            for unit in self.units:
                self.wrap(unit)
        else:
            for unit in self.units:
                self._hold_weights_to_wrap(unit)
                self.wrap(unit)
        self.events.append(EmptyCache())
        self.after_wrapping()

    def _hold_weights_to_wrap(self, unit: FsdpUnit) -> None:
        for shape in unit.shapes.values():
            self.hold("weights to wrap", unit, prod(shape) * unit.stored_itemsize, category="parameters")

    def _play(self, event: Event) -> None:
        """Copy one of the trace's events, and do what FSDP does at that point."""
        if isinstance(event, (Step, Section)):
            self._end_batch()
        self.events.append(event)
        if isinstance(event, Section):
            self._is_in_inference = event.name in _INFERENCE_SECTIONS
        elif isinstance(event, Step):
            self.syncs = event.syncs or self.trace.manual_optimization
            self.start_batch()
        elif isinstance(event, Phase) and self._is_in_inference:
            # Without a backward these units stay gathered, so every batch but the first finds them so.
            for unit in self.units:
                if unit.reshard_after_forward is False and unit.shards > 1:
                    self.ensure_gathered(unit)
        elif isinstance(event, GradientReady) and event.parameter.name in self._unit_by_parameter:
            self._take_over_gradient(event)

    def _take_over_gradient(self, event: GradientReady) -> None:
        """See to it that a parameter's new gradient is held among its unit's "whole gradients"."""
        name = event.parameter.name
        unit = self._unit_by_parameter[name]
        names_with_gradients = self._names_with_gradients.setdefault(unit, set())
        block = event.block
        if block is not None and block.category == "gradients" and block not in self._unit_by_gradient:
            self._unit_by_gradient[block] = unit
            self._gradient_counts[unit] += 1
            self.adopt("whole gradients", block, unit)
        elif id(event) in self._added_gradients:
            # One device adds this to the gradient that it has. A rank has only a shard to add it to, later.
            self.adopt("whole gradients", self._added_gradients[id(event)], unit)
        elif name not in names_with_gradients:
            self.hold("whole gradients", unit, event.parameter.size_bytes, category="gradients")
        names_with_gradients.add(name)

    def _forget_gradient(self, gradient: Block) -> None:
        """Note that the single device frees a `.grad`. With the last of a unit's, the unit's gradient shard goes."""
        unit = self._unit_by_gradient.pop(gradient)
        self._gradient_counts[unit] -= 1
        if not self._gradient_counts[unit]:
            self.drop_gradient_shard(unit)

    def _end_batch(self) -> None:
        if self._is_in_inference:
            # Without a backward some units stay gathered. The next batch takes them over, so they count as its own.
            for unit in self.units:
                self.release("gathered weights", unit)
        # Lightning reads a flag that the ranks share before each training batch, which waits for the device.
        self.wait_for_device()

    # What the hooks are written with.

    def offloads(self, unit: FsdpUnit) -> bool:
        """Return whether the unit's shard leaves the device, which it cannot when the device is the host."""
        return unit.offload and self.job.target.kind != "cpu"

    def shard_numel(self, unit: FsdpUnit) -> int:
        """Return the number of elements in one rank's shard of the unit, padding included."""
        return sum(self.shard_numels(unit).values())

    def whole_numel(self, unit: FsdpUnit) -> int:
        """Return the number of elements in the gathered unit, padding included."""
        return self.shard_numel(unit) * unit.shards

    def take_names_with_gradients(self, unit: FsdpUnit) -> set[str]:
        """Return the names of the unit's parameters that have been given a gradient since the last call."""
        return self._names_with_gradients.pop(unit, set())

    def hold(
        self, label: str, unit: FsdpUnit, size_bytes: int, *, category: Category = "communication", stream: int = 0
    ) -> None:
        """Allocate a block for a unit and hold it. Reports show the label as part of the block's name."""
        if self.job.target.kind != "cuda":
            stream = 0
        self.hold_block(label, Block(size_bytes, category, unit.modules[0], f"FSDP {label}", stream=stream), unit)

    def hold_briefly(self, label: str, unit: FsdpUnit, size_bytes: int, *, stream: int = 0) -> None:
        """Allocate a block for a unit and free it at once."""
        self.hold(label, unit, size_bytes, stream=stream)
        self.release(label, unit)

    def retire(self, label: str, unit: FsdpUnit) -> None:
        """Release blocks that a second stream has used. At worst they can be reused only once the host has waited."""
        if self.job.target.kind != "cuda":
            self.release(label, unit)
            return
        for block in self.disown(label, unit):
            self.events.append(Retire(block))
            self._retired.append(block)
            self.retired_count += 1

    def wait_for_device(self, until_retired_count: int | None = None) -> None:
        """Free retired blocks, as when the host waits for the device.

        The device catches up completely, or only to the point at which `retired_count` had the given value.
        """
        still_in_use = 0
        if until_retired_count is not None:
            still_in_use = self.retired_count - until_retired_count
        while len(self._retired) > still_in_use:
            self.events.append(Free(self._retired.popleft()))

    def run_collective(self, unit: FsdpUnit, whole_bytes: int) -> None:
        """Count the copy of the whole tensor that gloo works in (ProcessGroupGloo.cpp). NCCL needs none."""
        if self.job.target.kind == "cpu" and unit.shards > 1:
            self.hold_briefly("copy in gloo", unit, whole_bytes)

    def keep_weight_shard(self, unit: FsdpUnit) -> None:
        """Allocate the rank's shard of the unit's weights for the rest of the run, unless it is offloaded."""
        if self.offloads(unit):
            return
        for name, numel in self.shard_numels(unit).items():
            self.events.append(Alloc(Block(numel * unit.stored_itemsize, "parameters", unit.modules[0], name)))

    def reduce_to_gradient_shard(self, unit: FsdpUnit, numel: int) -> None:
        """Reduce gradients to a shard of `numel` elements in the stored dtype. Keep that, or add it to the last one."""
        label = "new gradient shard" if self.holds("gradient shard", unit) else "gradient shard"
        shard_bytes = numel * unit.stored_itemsize
        whole_bytes = numel * unit.shards * unit.reduce_itemsize
        if unit.reduce_itemsize == unit.stored_itemsize:
            self.hold(label, unit, shard_bytes, category="gradients", stream=REDUCE_STREAM)
            self.run_collective(unit, whole_bytes)
        else:
            # The collective has an output of its own, which is then cast.
            self.hold("reduced gradient", unit, numel * unit.reduce_itemsize, stream=REDUCE_STREAM)
            self.run_collective(unit, whole_bytes)
            self.hold(label, unit, shard_bytes, category="gradients", stream=REDUCE_STREAM)
            self.release("reduced gradient", unit)
        self.release("new gradient shard", unit)
