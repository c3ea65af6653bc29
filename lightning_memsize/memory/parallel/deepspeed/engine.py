"""What all stages have in common: DeepSpeed takes each gradient from backward, and steps on flat fp32 shards."""

from abc import ABC, abstractmethod
from collections.abc import Hashable

from lightning_memsize.memory.parallel.deepspeed.optimizer_copies import optimizer_copies
from lightning_memsize.memory.parallel.rewriter import TraceRewriter
from lightning_memsize.memory.trace_reading import lasting_blocks, spans_of
from lightning_memsize.records.job import Job
from lightning_memsize.records.parallelism import Zero
from lightning_memsize.records.trace import (
    SETUP,
    Alloc,
    Block,
    Category,
    Event,
    Free,
    GradientReady,
    Parameter,
    Phase,
    Step,
    Trace,
)
from lightning_memsize.units import FP32_BYTES

# Norms are taken of a copy in double precision (get_norm_dtype), which has this many bytes for each element.
NORM_ITEMSIZE = 8
GATHER_STREAM = 1
REDUCE_STREAM = 2


class Engine(TraceRewriter, ABC):
    """Rewrites a trace by walking through it and calling the hooks of a ZeRO stage, which a subclass implements.

    Activations and the other blocks of the step pass through unchanged. The engine takes over what DeepSpeed manages.
    It leaves out the single device's weights, optimizer state and optimizer temporaries, and the stage allocates its
    own. Each gradient is allocated where the trace has it, and is then held under the label "gradient" until the stage
    releases it. Backward ends at the first Phase after a gradient, and the optimizer steps there if the batch syncs.
    """

    def __init__(self, trace: Trace, job: Job, zero: Zero) -> None:
        super().__init__()
        self.trace = trace
        self.zero = zero
        self.world_size = job.parallelism.world_size
        self.trainable: list[Parameter] = []
        if job.stage == "fit":
            self.trainable = [parameter for parameter in trace.parameters if parameter.trainable and parameter.numel]
        self.trainable_numel = sum(parameter.numel for parameter in self.trainable)
        itemsizes = [parameter.size_bytes // parameter.numel for parameter in self.trainable]
        self.itemsize = max(itemsizes, default=FP32_BYTES)
        """The bytes for each element of the trainable weights and of their gradients."""
        self.reduce_stream = REDUCE_STREAM if zero.overlap_comm else 0
        self.syncs = True
        """Whether the current batch ends in an optimizer step."""

        self._optimizer_copies = optimizer_copies(trace, zero, self.trainable)
        # The trace's blocks whose further allocations and frees are left out, because DeepSpeed manages them.
        self._taken_over: set[Block] = set()
        self._is_in_backward = False
        self._phase = SETUP

    @abstractmethod
    def set_up(self, weights: list[Block]) -> None:
        """Bring the weights to the device, and build the optimizer's wrapper."""

    @abstractmethod
    def on_gradient(self, parameter: Parameter) -> None:
        """Handle the gradient that backward has just written, which is held as this parameter's "gradient"."""

    @abstractmethod
    def end_backward(self) -> None:
        """Finish the reduction of the gradients, as far as this batch reduces them."""

    @abstractmethod
    def step_optimizer(self) -> None:
        """Update the weights. Only a batch that syncs does so."""

    def rewrite(self) -> list[Event]:
        """Return the events of the fullest rank."""
        events = self.trace.events
        setup_span, *later_spans = spans_of(events)
        self._play_setup(events[setup_span.start : setup_span.end])
        for span in later_spans:
            self.play_batch(events[span.start : span.end])
            if self._is_in_backward:
                # No Phase has followed this batch's backward, so one is added to end it.
                self.play(Phase("optimizer" if self.syncs else "backward"))
        return self.events

    def play_batch(self, events: list[Event]) -> None:
        """Play the events of one batch, or those with which a section opens."""
        for event in events:
            self.play(event)

    def play(self, event: Event) -> None:
        """Copy one of the trace's events unless DeepSpeed has taken its block over, and call the hooks that are due."""
        if isinstance(event, Alloc) and self._belongs_to_optimizer(event.block):
            self._taken_over.add(event.block)
        elif isinstance(event, (Alloc, Free)):
            if event.block not in self._taken_over:
                self.events.append(event)
        elif isinstance(event, Phase):
            self._start_phase(event)
        else:
            self.events.append(event)
            if isinstance(event, Step):
                self.syncs = event.syncs
            elif isinstance(event, GradientReady) and self.trainable:
                self._is_in_backward = True
                self._take_over_gradient(event.parameter, event.block)
                self.on_gradient(event.parameter)

    def hold(self, label: str, size_bytes: int, category: Category, owner: Hashable = None, stream: int = 0) -> None:
        """Allocate a block and hold it. Reports show the label as part of the block's name."""
        module = ""
        if isinstance(owner, Parameter) and owner.owners:
            module = owner.owners[0]
        self.hold_block(label, Block(size_bytes, category, module, f"ZeRO {label}", stream=stream), owner)

    def hold_briefly(self, label: str, size_bytes: int, category: Category = "temporaries", stream: int = 0) -> None:
        """Allocate a block and free it at once."""
        self.hold(label, size_bytes, category, stream=stream)
        self.release(label)

    def flatten_gradients(self, numel: int) -> None:
        """Make the "fp32 gradient shard" that the optimizer takes, by way of a flat copy for 16-bit gradients."""
        if self.itemsize != FP32_BYTES:
            self.hold("flat gradient shard", numel * self.itemsize, "gradients")
        self.hold("fp32 gradient shard", numel * FP32_BYTES, "gradients")
        self.release("flat gradient shard")

    def update_flat_parameter(self, numel: int, group: int = 0) -> None:
        """Run the optimizer's own step on the flat fp32 parameter of a group. The first step creates its state."""
        if not self.holds("optimizer state", group):
            for _ in range(self._optimizer_copies.moments):
                self.hold("optimizer state", numel * FP32_BYTES, "optimizer_state", group)
        for _ in range(self._optimizer_copies.temporaries):
            self.hold("update", numel * FP32_BYTES, "temporaries")
        self.release("update")

    def _play_setup(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Alloc) and event.block.category == "parameters":
                self._taken_over.add(event.block)
            self.play(event)
        self.set_up([block for block in lasting_blocks(events) if block.category == "parameters"])

    def _start_phase(self, phase: Phase) -> None:
        """Copy a Phase. If it ends backward, the last reductions come before it, and the optimizer's step after it."""
        ends_backward = self._is_in_backward
        self._is_in_backward = False
        if ends_backward:
            self.end_backward()
        self.events.append(phase)
        self._phase = phase.name
        if ends_backward and self.syncs:
            self.step_optimizer()

    def _belongs_to_optimizer(self, block: Block) -> bool:
        if block.category == "optimizer_state":
            return True
        return block.category == "temporaries" and self._phase == "optimizer"

    def _take_over_gradient(self, parameter: Parameter, block: Block | None) -> None:
        """See to it that the parameter's new gradient is held under the label "gradient"."""
        if block is not None and block.category == "gradients" and block not in self._taken_over:
            self._taken_over.add(block)
            self.adopt("gradient", block, parameter)
        elif not self.holds("gradient", parameter):
            # One device adds the new gradient to the one that it has, but DeepSpeed has taken that one away.
            self.hold("gradient", parameter.size_bytes, "gradients", parameter)
