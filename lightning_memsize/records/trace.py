"""A `Trace` is the record of a rehearsal: every allocation and free on the target device, in order, as plain data.

`rehearsal/` writes a trace, `memory/parallel/` rewrites it for a strategy, and everything after that reads it without
torch. Between the allocations are events that say where the run is. One training batch of a single linear layer reads
roughly:

    Step(steady=True, syncs=True)
    Phase("forward"), Alloc(input), Enter("linear"), Alloc(output), Exit("linear")
    Phase("backward"), Backward("linear"), Alloc(gradient), GradientReady(weight, gradient), Free(output)
    Phase("optimizer"), Alloc(temporary), Free(temporary)
"""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple, get_args

from lightning_memsize.records.notes import Failure, Note
from lightning_memsize.records.step_plan import StepInputs

Stage = Literal["fit", "validate", "test", "predict"]
"""The name of the Trainer's method that starts a run."""
Category = Literal[
    "parameters",
    "buffers",
    "gradients",
    "optimizer_state",
    "activations",
    "inputs",
    "temporaries",
    "communication",
    "workspace",
]
"""What a block of memory is used for, as an estimate's `breakdown` names it."""
STAGES: tuple[Stage, ...] = get_args(Stage)
CATEGORIES: tuple[Category, ...] = get_args(Category)

PHASES = ("forward", "backward", "optimizer", "validation", "test", "predict")
"""The phases of the steps, each of which has its own peak in a report."""
STEPS = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
"""The name of the LightningModule's method that runs one batch, for each stage."""
MAIN_PHASES = {
    "fit": ("forward", "backward", "optimizer"),
    "validate": ("validation",),
    "test": ("test",),
    "predict": ("predict",),
}
"""The phases of each stage's own loop, in order."""
SETUP = "setup"
"""The phase in which the weights move and the optimizers are built. It counts towards the peak, but is not reported."""
HOOKS = "hooks"
"""The phase of other callbacks, and of the end of a training epoch."""
NOTABLE_HOOK_BYTES = 1 << 20
"""The phase `HOOKS` is reported only if memory rises by more than this in it."""
GRAPH_POOL = 99
"""The `Block.stream` that stands for the pool of CUDA graphs, which shares no block with another and never shrinks."""


@dataclass(slots=True, eq=False)
class Block:
    """One allocation. Blocks compare by identity."""

    size_bytes: int
    """The size that is requested, before any rounding by the allocator."""
    category: Category
    """What the block is used for. A rehearsal may change this once it learns more, as for a gradient."""
    module: str = ""
    """The qualified name of the module that was running, or that owns the tensor."""
    name: str = ""
    """The op that made the block, or for parameters, buffers, gradients and optimizer state a qualified name."""
    shape: tuple[int, ...] = ()
    """The shape of the tensor that the block was made for, if that is known."""
    dtype: str = ""
    """The name of the dtype of the block's tensor, if that is known."""
    source: str = ""
    """The ``file:line`` in the user's code that made the block, if that is known."""
    stream: int = 0
    """The CUDA stream that the block is allocated on, of which 0 is the default one, or else `GRAPH_POOL`."""
    fallback_bytes: tuple[int, ...] = ()
    """The ever smaller sizes that a library tries when the allocation fails. The last is 0 if it can do without."""
    unit_bytes: int = 0
    """The size of each of the many blocks that this one stands for, or 0 if it is just one.

    What the batches of an epoch leave behind is recorded in that way.
    """

    @property
    def least_bytes(self) -> int:
        """The size with which the run can still go on."""
        return self.fallback_bytes[-1] if self.fallback_bytes else self.size_bytes


@dataclass(frozen=True, slots=True, eq=False)
class Parameter:
    """A weight of the module. A tied weight appears once, under its first name."""

    name: str
    """The weight's qualified name."""
    owners: tuple[str, ...]
    """The qualified name of every module that holds the weight directly."""
    numel: int
    """The number of the weight's elements."""
    size_bytes: int
    """The size of the weight, before any strategy shards it."""
    dtype: str
    """The name of the weight's dtype."""
    trainable: bool
    """Whether the weight needs a gradient."""


@dataclass(frozen=True, slots=True, eq=False)
class FsdpUnit:
    """The parameters that FSDP shards, gathers and reduces together."""

    modules: tuple[str, ...]
    """The qualified names of the modules for which the unit is gathered when one of them runs."""
    shapes: dict[str, tuple[int, ...]]
    """The shapes of the unit's parameters, by name, in the order that they are flattened."""
    shards: int
    """The number of devices over which the unit is sharded."""
    stored_itemsize: int
    """The bytes of one element of a shard."""
    compute_itemsize: int
    """The bytes of one element of the gathered parameters."""
    reduce_itemsize: int
    """The bytes of one element of the gradients while they are reduced."""
    reshard_after_forward: bool | None
    """Whether the unit is freed between forward and backward. None is FSDP's default: yes, except for the outermost."""
    offload: bool
    """Whether the unit's shard is kept on the host."""


class Alloc(NamedTuple):
    """The event that a block is allocated."""

    block: Block


class Free(NamedTuple):
    """The event that a block is given back to the allocator."""

    block: Block


class Retire(NamedTuple):
    """The event that a block stops counting as allocated, although its memory can be reused only from its Free on.

    That is how the allocator treats a tensor that another stream has yet to finish with.
    """

    block: Block
    reclaimable: bool = True
    """Whether an allocator that runs out can wait for the stream and free the block early. A reference prevents it."""


class Phase(NamedTuple):
    """The event that a phase starts. The phase lasts until the next one does."""

    name: str
    """One of `PHASES`, or `SETUP` or `HOOKS`."""


class Step(NamedTuple):
    """The event that a batch is about to be fetched."""

    steady: bool
    """Whether a long run repeats the batch, as it does those of the last rehearsed optimizer step and of inference."""
    syncs: bool = False
    """Whether the batch ends in an optimizer step, so that its gradients are reduced across ranks."""


class Enter(NamedTuple):
    """The event that a module's forward starts. Activation checkpointing enters the module again during backward."""

    module: str
    """The module's qualified name."""


class Exit(NamedTuple):
    """The event that a module's forward returns."""

    module: str
    """The module's qualified name."""
    output_shapes: tuple[tuple[int, ...], ...] = ()
    """The shapes of the tensors that the module returns."""
    output_bytes: int = 0
    """The size of the tensors that the module returns."""
    flops: int = 0
    """The floating-point operations since the matching Enter, children included."""


class Backward(NamedTuple):
    """The event that autograd moves on to work which a module created during forward."""

    module: str
    """The qualified name of the module that was the innermost when the work was created."""


class GradientReady(NamedTuple):
    """The event that backward has written a parameter's `.grad`."""

    parameter: Parameter
    block: Block | None
    """The block of the gradient, or of its values if it is sparse. It is None if the gradient has no block."""


class EmptyCache(NamedTuple):
    """The event that the user's code calls `torch.cuda.empty_cache()`."""


class NeedsWorkspace(NamedTuple):
    """The event that a step first uses a workspace which exists already. Had it come first, it would allocate here."""

    block: Block


class Section(NamedTuple):
    """The event that another part of the run starts. Set-up and training come before the first such event."""

    name: Literal["inference", "inference end", "epoch end", "smaller inference", "smaller training"]
    """The part that starts.

    - "inference" has the steps of validation, or of a stage other than `fit`.
    - "inference end" has the last batch of that loop if state has grown, and the hooks at its end.
    - "epoch end" has the hooks at the end of a training epoch.
    - The two "smaller" ones come last, and have steps on `EpochProfile.smaller` batches. They only show how each tensor
      shrinks, and are no part of any figure.
    """


SMALLER_SECTIONS = ("smaller inference", "smaller training")
"""The names of the sections that only show how tensors shrink, and are no part of the run."""

Event = (
    Alloc
    | Free
    | Retire
    | Phase
    | Step
    | Enter
    | Exit
    | Backward
    | GradientReady
    | EmptyCache
    | NeedsWorkspace
    | Section
)
"""One entry of a trace. Events are tuples, so tell them apart by type, and never by equality."""


@dataclass(slots=True)
class Trace:
    """The events of a rehearsal, with what the strategies and the analysis need to know of the module and the run."""

    events: list[Event] = field(default_factory=list)
    """The allocations, frees and other events, in order."""
    parameters: list[Parameter] = field(default_factory=list)
    """The module's weights."""
    modules: dict[str, str] = field(default_factory=dict)
    """The class name of each module by its qualified name, in `named_modules()` order. The root is ``""``."""
    notes: list[Note] = field(default_factory=list)
    """What was assumed, left out or noticed, in order."""
    failure: Failure | None = None
    """The reason why the step could not be traced.

    Unless only validation failed, the events then hold no more than the weights, gradients and optimizer state.
    """
    accumulation: int | None = None
    """The gradient accumulation that the events show, if the run itself has set it. Otherwise it is the job's."""
    least_share: float = 1.0
    """The size of the run's smallest steps as a share of those in `events`, if it chooses among sizes or has stages."""
    smallest_steps_events: list[Event] = field(default_factory=list)
    """The allocations of the run's smallest steps."""
    is_compiled: bool = False
    """Whether the step calls compiled code, which the events show as if it ran eagerly."""
    paged_bytes: int = 0
    """The size of the optimizer state in unified memory, which the driver moves to the host when the GPU is full."""
    batch_size: int | None = None
    """The batch size that the first batch of the stage's own loop shows, if it shows one."""
    input_bytes: int = 0
    """The size on the device of the tensors in one batch of the stage's own loop."""
    inputs: dict[str, StepInputs] = field(default_factory=dict)
    """The largest batch that each step was given, by the phase that the step starts in."""
    units: list[FsdpUnit] | None = None
    """FSDP's units, innermost first. This is None without FSDP, and if they could not be worked out."""
    sparse_modules: frozenset[str] = frozenset()
    """The qualified names of the modules whose gradients are sparse."""
    frozen_at_first: frozenset[str] = frozenset()
    """The names of the weights that need no gradient when the strategy is set up."""
    manual_optimization: bool = False
    """Whether every batch's gradients are reduced across ranks, whatever `Step.syncs` says.

    That is so under Lightning's manual optimization, and in a script's own loop that never holds the reduction back.
    """
    counted_addresses: set[int] = field(default_factory=set)
    """The addresses of the real tensors on the GPU whose copies the events count, so that they are not added again."""
    counted_bytes: int = 0
    """The size of the module's own tensors among those, for an allocator that does not list its blocks."""
    used_addresses: set[int] = field(default_factory=set)
    """The addresses of the real tensors on the GPU that the step uses but the module does not own, such as a global."""
    early_weights: frozenset[str] = frozenset()
    """The names of the weights that exist whole before the strategy is set up. They are listed only for DeepSpeed."""
    other_ranks: set[int] = field(default_factory=set)
    """The ranks on which the step may differ from this trace, since its code has asked for the rank."""
    meta_weights: bool = False
    """Whether any weight of the user's module is on the meta device."""

    def note(self, note: Note) -> None:
        """Add a note, unless the trace has it already."""
        if note not in self.notes:
            self.notes.append(note)


def lineage_of(module: str) -> list[str]:
    """Return the qualified names from the root's child down to a module: "a" and "a.b" for "a.b", and none for ""."""
    if not module:
        return []
    return list(accumulate(module.split("."), "{}.{}".format))
