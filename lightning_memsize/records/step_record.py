"""A `StepRecord` says which module saved which tensor for backward, and when. The search for checkpointing reads it.

Time is counted in ticks. Each op, each start and end of a call, and each saving and unpacking of a tensor takes one.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_memsize.records.trace import Block, Event


class Instant(NamedTuple):
    """One moment of a rehearsal, by three clocks."""

    tick: int
    position: int
    """The number of events that the ledger had."""
    flops: int
    """The FLOPs of all forward passes so far. An op without a formula counts one for each element that it makes."""


@dataclass(eq=False)
class Storage:
    """The uses of one tensor's memory."""

    created: int
    """The tick of the op that made it, which is 0 if it is older than the record."""
    block: Block | None
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    undone_writes: list[int] = field(default_factory=list)
    """The ticks at which a norm updated it as one of its statistics. A recomputation does that to a copy."""


@dataclass(eq=False)
class Save:
    """One tensor that autograd kept for backward."""

    storages: list[Storage]
    saved: Instant
    unpacked: list[Instant] = field(default_factory=list)


@dataclass(eq=False)
class Call:
    """One call of a module's `forward`, with gradients on."""

    name: str
    class_name: str
    start: Instant
    end: Instant
    inputs: list[Storage]
    has_hooks: bool
    """Whether the module has forward hooks. They run outside this call, but inside its caller's."""
    outputs: list[Storage] = field(default_factory=list)
    """What the caller can reach afterwards, through the result or the arguments."""
    children: list["Call"] = field(default_factory=list)
    are_children_its_layers: bool = False
    """Whether the module is a Sequential, and `children` has one call for each of its layers."""
    can_be_repeated: bool = True
    """False if the call itself changes something other than a tensor, or may find other globals in backward."""
    communicates: bool = False


@dataclass
class StepRecord:
    """All of the above for one rehearsal. Each list is in the order of time."""

    calls: list[Call] = field(default_factory=list)
    """The outermost calls."""
    saves: list[Save] = field(default_factory=list)
    written: list[Storage] = field(default_factory=list)
    """The storages that were changed in place."""
    events: list[Event] = field(default_factory=list)
    """The ledger's events, which the positions count. Those that the trace has too are the very same objects."""
    flops: int = 0
    """The FLOPs of all forward passes."""
