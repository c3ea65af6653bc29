"""The record of a rehearsal: every allocation and free on the target device, in order, as plain data.

`rehearsal` writes a Trace, `parallel` rewrites it, and everything after that
reads it without torch.
"""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple, get_args

from lightning_memsize.records.notes import Failure, Note
from lightning_memsize.records.step_plan import StepInputs

Stage = Literal["fit", "validate", "test", "predict"]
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
STAGES: tuple[Stage, ...] = get_args(Stage)
CATEGORIES: tuple[Category, ...] = get_args(Category)
PHASES = ("forward", "backward", "optimizer", "validation", "test", "predict")
STEPS = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
MAIN_PHASES = {"fit": PHASES[:3], "validate": ("validation",), "test": ("test",), "predict": ("predict",)}
# Moving the weights and building the optimizers. It counts towards the peak but is not a reported phase.
SETUP = "setup"
# Other callbacks, and the end of a training epoch. It is reported only if memory rises by this much in it.
HOOKS, NOTABLE_HOOK_BYTES = "hooks", 1 << 20
# In place of a stream: the pool of CUDA graphs, which shares no block with another and never shrinks.
GRAPH_POOL = 99


@dataclass(slots=True, eq=False)
class Block:
    """One allocation. Blocks compare by identity."""

    size_bytes: int
    """The request, before any rounding by the allocator."""
    category: Category
    module: str = ""
    """Qualified name of the module that was running, or that owns the tensor."""
    name: str = ""
    """The op that made it, or for parameters, buffers, gradients and optimizer state the tensor's qualified name."""
    shape: tuple[int, ...] = ()
    dtype: str = ""
    source: str = ""
    """``file:line`` in the user's code."""
    stream: int = 0
    optional: bool = False
    """A library's workspace that it does without when the allocation fails."""
    unit_bytes: int = 0
    """If it stands for many blocks, as those that an epoch's batches leave behind: the size of each."""


@dataclass(frozen=True, slots=True, eq=False)
class Parameter:
    """A weight. One that is tied appears once, under its first name."""

    name: str
    owners: tuple[str, ...]
    """Every module that holds it directly."""
    numel: int
    size_bytes: int
    dtype: str
    trainable: bool


@dataclass(frozen=True, slots=True, eq=False)
class FsdpUnit:
    """Parameters that FSDP shards, gathers and reduces together."""

    modules: tuple[str, ...]
    """It is gathered when one of these runs."""
    shapes: dict[str, tuple[int, ...]]
    """Of its parameters, by name, in the order that they are flattened."""
    shards: int
    stored_itemsize: int
    compute_itemsize: int
    reduce_itemsize: int
    reshard_after_forward: bool | None
    """None is FSDP's default: yes, unless it is the outermost unit."""
    offload: bool


class Alloc(NamedTuple):
    block: Block


class Free(NamedTuple):
    block: Block


class Retire(NamedTuple):
    """The block stops counting as allocated, but its memory can be reused only from its Free on.

    That is how the allocator treats a tensor that another stream has yet to finish with.
    """

    block: Block
    reclaimable: bool = True
    """An allocator that runs out waits for the stream and frees the block early. False if a reference holds it."""


class Phase(NamedTuple):
    """One of PHASES, SETUP or HOOKS, starts here and lasts until the next."""

    name: str


class Step(NamedTuple):
    """A batch is about to be fetched."""

    steady: bool
    """Part of the last rehearsed optimizer step, or of an inference pass: what a long run repeats."""
    syncs: bool = False
    """This training batch ends in an optimizer step, so its gradients are reduced across ranks."""


class Enter(NamedTuple):
    """A module's forward starts. Recomputation under activation checkpointing enters it again, during backward."""

    module: str


class Exit(NamedTuple):
    module: str
    output_shapes: tuple[tuple[int, ...], ...] = ()
    output_bytes: int = 0
    flops: int = 0
    """Floating-point operations since the matching Enter, children included."""


class Backward(NamedTuple):
    """Autograd moves on to work that this module, the innermost at the time, created during forward."""

    module: str


class GradientReady(NamedTuple):
    """Backward has written this parameter's `.grad`."""

    parameter: Parameter
    block: Block | None


class EmptyCache(NamedTuple):
    """The user's code called `torch.cuda.empty_cache()`."""


class NeedsWorkspace(NamedTuple):
    """A step's first use of a workspace that exists already. Had the step come first, it would be allocated here."""

    block: Block


class Section(NamedTuple):
    """The steps of one kind start here, or the end of a loop: its last batch if state has grown, and its hooks.

    Those on "smaller" batches come last. They only show how each tensor shrinks, and are no part of any figure.
    """

    name: Literal["inference", "inference end", "epoch end", "smaller inference", "smaller training"]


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


@dataclass(slots=True)
class Trace:
    """Events are tuples, so tell them apart by type, never by equality."""

    events: list[Event] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    modules: dict[str, str] = field(default_factory=dict)
    """Class name by qualified name, in `named_modules()` order. The root is ``""``."""
    notes: list[Note] = field(default_factory=list)
    failure: Failure | None = None
    """Why the step could not be traced. The events then hold only the static terms."""
    accumulation: int = 0
    """That of the events, if a schedule has changed the job's."""
    least_share: float = 1.0
    """How large the smallest steps of the run are beside these, if it chooses among sizes or has stages."""
    least_events: list[Event] = field(default_factory=list)
    """What those steps allocate."""
    is_compiled: bool = False
    """The step calls compiled code, which these events show as if it ran eagerly."""
    paged_bytes: int = 0
    """Optimizer state in unified memory, which the driver moves to the host when the card is full."""
    batch_size: int | None = None
    input_bytes: int = 0
    """Tensors in one batch of the main stage, on the device."""
    inputs: dict[str, StepInputs] = field(default_factory=dict)
    """The largest batch that each step was given, by the phase that it starts in."""
    optimizers: list[str] = field(default_factory=list)
    """Class names of what `configure_optimizers` returned."""
    units: list[FsdpUnit] | None = None
    """Under FSDP, innermost first. None if they could not be worked out."""
    sparse_modules: frozenset[str] = frozenset()
    """Those whose gradients are sparse."""
    frozen_at_first: frozenset[str] = frozenset()
    """The weights that need no gradient when the strategy is set up."""
    manual_optimization: bool = False
    counted_addresses: set[int] = field(default_factory=set)
    """Of the real tensors on the accelerator whose copies the events count."""
    used_addresses: set[int] = field(default_factory=set)
    """Of the others there that the step reaches, as through a global."""
    early_weights: frozenset[str] = frozenset()
    """Those that exist whole before the strategy is set up."""
    meta_weights: bool = False
    """The user's module was built on the meta device."""

    def note(self, note: Note) -> None:
        if note not in self.notes:
            self.notes.append(note)


def lineage_of(module: str) -> list[str]:
    """The qualified names from the root's child down to this module."""
    return list(accumulate(module.split("."), "{}.{}".format)) if module else []
