"""What FSDP1 and FSDP2 have in common: a rank keeps shards, and holds whole gradients only until they are reduced."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from math import prod

from lightning_memsize.memory.parallel.fsdp.hook_points import EndOfBackward, Hook, with_hooks
from lightning_memsize.memory.parallel.gradients import added_gradients
from lightning_memsize.memory.parallel.holding import Holder
from lightning_memsize.memory.parallel.optimizer_shares import is_static, with_local_optimizer
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import (
    Alloc,
    Block,
    Category,
    EmptyCache,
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


class Sharding(Holder, ABC):
    """Replays a trace, calling the hooks of a version of FSDP."""

    step_is_forward = False

    def __init__(self, trace: Trace, units: list[FsdpUnit], job: Job) -> None:
        super().__init__()
        self.trace = trace
        self.units = units
        self.job = job
        self.parameters = {parameter.name: parameter for parameter in trace.parameters}
        self.prefetched_by: dict[FsdpUnit, FsdpUnit] = {}
        self._unit_of = {name: unit for unit in units for name in unit.shapes}
        # The single device's `.grad` tensors: when the last of a unit's is dropped, so is the unit's shard.
        self._gradients: dict[Block, FsdpUnit] = {}
        self._gradient_counts: Counter[FsdpUnit] = Counter()
        self._written: dict[FsdpUnit, dict[str, None]] = {}
        # Blocks that another stream may still be using, oldest first, and how many have ever been.
        self._retired: deque[Block] = deque()
        self.retirements = 0
        self.syncs = True
        """Whether this batch ends in an optimizer step."""
        self._infers = False

    @abstractmethod
    def local_numel(self, unit: FsdpUnit) -> dict[str, int]:
        """How many elements of each parameter the fullest rank updates."""

    @abstractmethod
    def shard_sizes(self, unit: FsdpUnit) -> dict[str, int]:
        """The elements of each tensor that stores the unit's shard, padding included, by name."""

    @abstractmethod
    def wrap(self, unit: FsdpUnit) -> None:
        """Replace a unit's "weights to wrap" by its shard."""

    @abstractmethod
    def pre_forward(self, unit: FsdpUnit) -> None: ...

    @abstractmethod
    def post_forward(self, unit: FsdpUnit) -> None: ...

    @abstractmethod
    def recompute(self, unit: FsdpUnit) -> None: ...

    @abstractmethod
    def pre_backward(self, unit: FsdpUnit) -> None: ...

    @abstractmethod
    def post_backward(self, unit: FsdpUnit) -> None: ...

    @abstractmethod
    def end_backward(self, unfinished: list[FsdpUnit]) -> None: ...

    @abstractmethod
    def start_step(self) -> None: ...

    def rewrite(self) -> list[Event]:
        local_bytes = {
            name: 0 if self.offloads(unit) else numel * unit.stored_itemsize
            for unit in self.units
            for name, numel in self.local_numel(unit).items()
        }
        events = list(with_local_optimizer(self.trace, local_bytes))
        self._added = added_gradients(events)
        ready = (each for each in events if type(each) is GradientReady and each.parameter.name in self._unit_of)
        kept = {self._added.get(id(each)) for each in ready}
        events = [event for event in events if not (type(event) is Free and event.block in kept)]
        wrapped = False
        static = is_static(self.trace)
        step_is_forward = self.step_is_forward and not self.job.script_loop
        hooked = with_hooks(events, self.units, step_is_forward=step_is_forward, prefetched_by=self.prefetched_by)
        for event in events if static else hooked:
            if isinstance(event, Hook):
                getattr(self, event.name)(event.unit)
            elif isinstance(event, EndOfBackward):
                self.end_backward(event.unfinished)
            elif isinstance(event, Alloc | Free) and self._is_sharded(event.block, "parameters"):
                if not wrapped:
                    wrapped = True
                    self._wrap_all()
            elif static:
                self._static(event, local_bytes)
            else:
                self._step(event)
        if static:
            # Whatever the step does, it gathers each unit at some time.
            largest = max(self.units, key=lambda unit: self.shard_numel(unit) * unit.compute_itemsize)
            if largest.shards > 1:
                self.hold("gathered weights", largest, self.whole_numel(largest) * largest.compute_itemsize)
                self.release("gathered weights", largest)
        self._end_step()
        return self.events

    def _wrap_all(self) -> None:
        """Shard every unit. A GPU receives one at a time, and the host holds them all unless they are on meta."""
        at_once = self.job.target.kind == "cpu" and not self.trace.meta_weights
        for units in [self.units] if at_once else [[unit] for unit in self.units]:
            for unit in units:
                for shape in unit.shapes.values():
                    self.hold("weights to wrap", unit, prod(shape) * unit.stored_itemsize, category="parameters")
            for unit in units:
                self.wrap(unit)
        self.events.append(EmptyCache())
        self.initialise()

    def initialise(self) -> None:
        """What happens once, before the first batch of any kind."""

    def _is_sharded(self, block: Block, category: Category) -> bool:
        return block.category == category and block.name in self._unit_of

    def _static(self, event: Event, local_bytes: dict[str, int]) -> None:
        if isinstance(event, Alloc) and self._is_sharded(event.block, "gradients"):
            name = event.block.name
            self.hold("gradient shard", self._unit_of[name], local_bytes[name], category="gradients")
        elif not (isinstance(event, Free) and self._is_sharded(event.block, "gradients")):
            self.events.append(event)

    def _step(self, event: Event) -> None:
        if isinstance(event, Free) and event.block in self._gradients:
            unit = self._gradients.pop(event.block)
            self._gradient_counts[unit] -= 1
            if not self._gradient_counts[unit]:
                self.drop_gradient_shard(unit)
            return
        if isinstance(event, Step | Section):
            self._end_step()
        self.events.append(event)
        if isinstance(event, Section):
            self._infers = "inference" in event.name
        elif isinstance(event, Step):
            self.syncs = event.syncs or self.trace.manual_optimization
            self.start_step()
        elif isinstance(event, Phase) and self._infers:
            # Every batch but the first finds these gathered.
            for unit in self.units:
                if unit.reshard_after_forward is False and unit.shards > 1:
                    self.recompute(unit)
        elif isinstance(event, GradientReady) and event.parameter.name in self._unit_of:
            name, block = event.parameter.name, event.block
            unit = self._unit_of[name]
            written = self._written.setdefault(unit, {})
            if block and block.category == "gradients" and block not in self._gradients:
                self._gradients[block] = unit
                self._gradient_counts[unit] += 1
                self.adopt("whole gradients", block, unit)
            elif id(event) in self._added:
                # One device adds this to the gradient that it has. A rank has only a shard to add it to, later.
                self.adopt("whole gradients", self._added[id(event)], unit)
            elif name not in written:
                self.hold("whole gradients", unit, event.parameter.size_bytes, category="gradients")
            written[name] = None

    def _end_step(self) -> None:
        # Without a backward some units stay gathered. The next batch takes them over, so they count as its own.
        for unit in self.units if self._infers else ():
            self.release("gathered weights", unit)
        # Lightning reads a flag that the ranks share before each training batch, which waits for the device.
        self.wait()

    def take_written(self, unit: FsdpUnit) -> list[str]:
        """The unit's parameters that have been given a gradient since the last call."""
        return list(self._written.pop(unit, ()))

    def offloads(self, unit: FsdpUnit) -> bool:
        """Whether the unit's shard leaves the device, which it cannot when the device is the host."""
        return unit.offload and self.job.target.kind != "cpu"

    def shard_numel(self, unit: FsdpUnit) -> int:
        return sum(self.shard_sizes(unit).values())

    def whole_numel(self, unit: FsdpUnit) -> int:
        return self.shard_numel(unit) * unit.shards

    def keep_shard(self, unit: FsdpUnit) -> None:
        if not self.offloads(unit):
            for name, numel in self.shard_sizes(unit).items():
                self.events.append(Alloc(Block(numel * unit.stored_itemsize, "parameters", unit.modules[0], name)))

    def hold(
        self, role: str, unit: FsdpUnit, size_bytes: int, *, category: Category = "communication", stream: int = 0
    ) -> None:
        stream = stream if self.job.target.kind == "cuda" else 0
        self.place(role, Block(size_bytes, category, unit.modules[0], f"FSDP {role}", stream=stream), unit)

    def retire(self, role: str, unit: FsdpUnit) -> None:
        """Release what a second stream has used. At worst it can be reused only once the host has waited."""
        if self.job.target.kind != "cuda":
            self.release(role, unit)
        for block in self.give_up(role, unit):
            self.events.append(Retire(block))
            self._retired.append(block)
            self.retirements += 1

    def wait(self, retirements: int | None = None) -> None:
        """The host waits for the device to come to where this many blocks had been retired, or to catch up."""
        later = 0 if retirements is None else self.retirements - retirements
        while len(self._retired) > later:
            self.events.append(Free(self._retired.popleft()))

    def drop_gradient_shard(self, unit: FsdpUnit) -> None:
        self.release("gradient shard", unit)

    def collective(self, unit: FsdpUnit, whole_bytes: int) -> None:
        """Count the copy of the whole tensor that gloo works in (ProcessGroupGloo.cpp). NCCL needs none."""
        if self.job.target.kind == "cpu" and unit.shards > 1:
            self.hold("copy in gloo", unit, whole_bytes)
            self.release("copy in gloo", unit)

    def keep_gradient_shard(self, unit: FsdpUnit, numel: int) -> None:
        """The end of a reduction: cast its output to the stored dtype, then keep it or add it to the last one."""
        keep = not self.holds("gradient shard", unit)
        role = "gradient shard" if keep else "new gradient shard"
        if unit.reduce_itemsize != unit.stored_itemsize:
            self.hold("reduced gradient", unit, numel * unit.reduce_itemsize, stream=REDUCE_STREAM)
            self.collective(unit, numel * unit.shards * unit.reduce_itemsize)
        self.hold(role, unit, numel * unit.stored_itemsize, category="gradients", stream=REDUCE_STREAM)
        if unit.reduce_itemsize == unit.stored_itemsize:
            self.collective(unit, numel * unit.shards * unit.reduce_itemsize)
        self.release("reduced gradient", unit)
        self.release("new gradient shard", unit)
