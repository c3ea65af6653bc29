"""What all stages have in common: DeepSpeed takes each gradient from backward, and steps on flat fp32 shards."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from itertools import pairwise

from lightning_memsize.memory.parallel.holding import Holder
from lightning_memsize.records.job import Job
from lightning_memsize.records.parallelism import Zero
from lightning_memsize.records.trace import (
    Alloc,
    Block,
    Category,
    Event,
    Free,
    GradientReady,
    Parameter,
    Phase,
    Section,
    Step,
    Trace,
)
from lightning_memsize.units import FP32_BYTES

# Norms are taken of a copy in double precision (get_norm_dtype).
NORM_BYTES = 8
GATHER_STREAM = 1
REDUCE_STREAM = 2
# Moments and temporaries of the optimizers that a config can name. Any other is taken to be like torch's Adam.
_CONFIGURED = {"adam": (2, 0), "adamw": (2, 0), "lion": (1, 0)}


class Engine(Holder, ABC):
    """Replays a trace with DeepSpeed's hooks."""

    def __init__(self, trace: Trace, job: Job, zero: Zero) -> None:
        super().__init__()
        self.trace, self.job, self.zero = trace, job, zero
        self.ranks = job.parallelism.world_size
        self.trainable = [each for each in trace.parameters if each.trainable and each.numel and job.stage == "fit"]
        self.numel = sum(parameter.numel for parameter in self.trainable)
        self.itemsize = max((each.size_bytes // each.numel for each in self.trainable), default=FP32_BYTES)
        self.reduce_stream = REDUCE_STREAM if zero.overlap_comm else 0
        self.syncs = True
        """Whether this batch ends in an optimizer step."""
        self._taken: set[Block] = set()
        self._in_backward = False
        self._phase = ""
        self._moments, self._temporaries = _optimizer_of(trace, zero, self.trainable)

    @abstractmethod
    def set_up(self, weights: list[Block]) -> None:
        """Bring the weights to the device, and build the optimizer's wrapper."""

    @abstractmethod
    def gradient(self, parameter: Parameter) -> None:
        """Backward has written the "gradient" of this parameter."""

    @abstractmethod
    def end_backward(self) -> None: ...

    @abstractmethod
    def step(self) -> None: ...

    def run_batch(self, events: list[Event]) -> None:
        for event in events:
            self.play(event)

    def rewrite(self) -> list[Event]:
        events = self.trace.events
        starts = [index for index, event in enumerate(events) if isinstance(event, Step | Section)]
        setup = events[: starts[0]] if starts else events
        weights = [e.block for e in setup if isinstance(e, Alloc) and e.block.category == "parameters"]
        self._taken.update(weights)
        for event in setup:
            self.play(event)
        freed = {event.block for event in setup if isinstance(event, Free)}
        self.set_up([block for block in weights if block not in freed])
        for start, stop in pairwise([*starts, len(events)]):
            self.run_batch(events[start:stop])
            if self._in_backward:
                self.play(Phase("optimizer" if self.syncs else "backward"))
        return self.events

    def play(self, event: Event) -> None:
        if isinstance(event, Alloc | Free):
            if isinstance(event, Alloc) and (event.block.category == "optimizer_state" or self._is_update(event.block)):
                self._taken.add(event.block)
            if event.block not in self._taken:
                self.events.append(event)
            return
        if isinstance(event, Phase) and self._in_backward:
            self._in_backward = False
            self.end_backward()
            self.events.append(event)
            if self.syncs:
                self.step()
        else:
            self.events.append(event)
        if isinstance(event, Phase):
            self._phase = event.name
        elif isinstance(event, Step):
            self.syncs = event.syncs
        elif isinstance(event, GradientReady) and self.numel:
            self._in_backward = True
            self._take_gradient(event.parameter, event.block)
            self.gradient(event.parameter)

    def _is_update(self, block: Block) -> bool:
        return self._phase == "optimizer" and block.category == "temporaries"

    def _take_gradient(self, parameter: Parameter, block: Block | None) -> None:
        if block and block.category == "gradients" and block not in self._taken:
            self._taken.add(block)
            self.adopt("gradient", block, parameter)
        elif not self.holds("gradient", parameter):
            # One device adds this to the gradient that it has, and DeepSpeed has taken that away.
            self.hold("gradient", parameter.size_bytes, "gradients", parameter)

    def update(self, numel: int, group: int = 0) -> None:
        """The optimizer's own step, on one flat fp32 parameter."""
        if not self.holds("optimizer state", group):
            for _ in range(self._moments):
                self.hold("optimizer state", numel * FP32_BYTES, "optimizer_state", group)
        for _ in range(self._temporaries):
            self.hold("update", numel * FP32_BYTES, "temporaries")
        self.release("update")

    def flatten_gradients(self, numel: int) -> None:
        """Make the "fp32 gradient shard" that the optimizer takes."""
        if self.itemsize != FP32_BYTES:
            self.hold("flat gradient shard", numel * self.itemsize, "gradients")
        self.hold("fp32 gradient shard", numel * FP32_BYTES, "gradients")
        self.release("flat gradient shard")

    def hold(self, role: str, size_bytes: int, category: Category, owner: Hashable = None, stream: int = 0) -> None:
        module = owner.owners[0] if isinstance(owner, Parameter) and owner.owners else ""
        self.place(role, Block(size_bytes, category, module, f"ZeRO {role}", stream=stream), owner)

    def touch(self, role: str, size_bytes: int, category: Category = "temporaries", stream: int = 0) -> None:
        self.hold(role, size_bytes, category, stream=stream)
        self.release(role)


def _optimizer_of(trace: Trace, zero: Zero, trainable: list[Parameter]) -> tuple[int, int]:
    """How many tensors the size of a parameter the optimizer keeps, and how many more its step makes."""
    if zero.optimizer is not None:
        if zero.optimizer not in _CONFIGURED:
            trace.note("The optimizer in the DeepSpeed config is taken to use memory as torch's Adam does.")
        return _CONFIGURED.get(zero.optimizer, (2, 1))
    sizes = {parameter.name: parameter.size_bytes for parameter in trainable}
    state = dict.fromkeys(sizes, 0)
    alive: set[Block] = set()
    phase, level, peak, at_once = "", 0, 0, False
    for event in trace.events:
        if isinstance(event, Phase):
            phase = event.name
        elif isinstance(event, Alloc) and event.block.category == "optimizer_state" and event.block.name in state:
            state[event.block.name] += event.block.size_bytes
        elif isinstance(event, Alloc) and phase == "optimizer" and event.block.category == "temporaries":
            alive.add(event.block)
            level += event.block.size_bytes
            peak, at_once = max(peak, level), at_once or "foreach" in event.block.name
        elif isinstance(event, Free) and event.block in alive:
            level -= event.block.size_bytes
    if not sizes:
        return 0, 0
    # A foreach op makes a temporary for every parameter at once. A loop is at its peak on the largest.
    largest = max(sizes, key=sizes.__getitem__)
    return _copies(state[largest], sizes[largest]), _copies(peak, sum(sizes.values()) if at_once else sizes[largest])


def _copies(size_bytes: int, of_bytes: int) -> int:
    """Rounded up, but not for the few bytes of a step counter."""
    return math.ceil(round(size_bytes / of_bytes, 1))
