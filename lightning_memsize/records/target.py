"""The device that a run is planned for, as plain data. `devices.resolve_target` builds one."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class GpuSpec:
    """The properties of a GPU that memory depends on."""

    name: str
    total_bytes: int
    """As torch reports it, before the context is subtracted."""
    capability: tuple[int, int]
    multiprocessors: int


class SegmentBlock(NamedTuple):
    """A stretch of a segment of the live allocator."""

    address: int
    size_bytes: int
    requested_bytes: int
    """Zero if it is free."""


class Segment(NamedTuple):
    stream: int
    is_fixed: bool
    """It is a large one that can be neither shrunk nor released while any piece is in use."""
    pieces: tuple[SegmentBlock, ...]


class Host(NamedTuple):
    """What the machine has for all of the run's processes on it."""

    free_bytes: int
    shared_bytes: int | None
    """Free in /dev/shm, through which loader workers pass batches."""
    ranks: int


@dataclass(frozen=True)
class Target:
    kind: Literal["cpu", "cuda", "mps"]
    name: str
    """What reports call it."""
    total_bytes: int
    free_bytes: int
    """The default budget."""
    gpu: GpuSpec | None = None
    """Set exactly when `kind` is ``"cuda"``."""
    live: bool = True
    """It is a device of this machine, not a card that was named."""
    allocator_config: str = ""
    """The CUDA caching allocator's settings, in the syntax of ``PYTORCH_CUDA_ALLOC_CONF``."""
    torch_version: tuple[int, int] = (2, 13)
    """Kernel and allocator rules follow this release. It is the installed one, except in benchmarks."""
    notes: tuple[str, ...] = field(default=())
    segments: tuple[Segment, ...] = ()
    """Those of a live card in which this process has tensors already."""
    cache_bytes: int = 0
    """The size of a live card's L2 cache."""
    has_nccl: bool = False
    """The ranks have connected, so NCCL's memory is already missing from `free_bytes`."""
    host: Host | None = None
    """Known for a live device."""
