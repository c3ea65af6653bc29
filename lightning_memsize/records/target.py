"""A `Target` is the device that a run is planned for, as plain data. `inputs/devices.py` builds one."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

UNLISTED_ADDRESS = -1
"""The address of the one block that stands for all of an allocator's, if that allocator does not list them."""


@dataclass(frozen=True)
class GpuSpec:
    """The properties of a GPU that memory depends on."""

    name: str
    """The GPU's name, as the driver, the table of GPUs or the user gives it."""
    total_bytes: int
    """The GPU's memory as torch reports it, before the CUDA context is subtracted."""
    capability: tuple[int, int]
    """The compute capability, such as (8, 0)."""
    multiprocessors: int
    """The number of streaming multiprocessors, by which some kernels size their scratch memory."""


class SegmentBlock(NamedTuple):
    """One block of a segment of the live allocator, which is either in use or free."""

    address: int
    """The block's address on the GPU."""
    size_bytes: int
    """The block's size, after the allocator's rounding."""
    requested_bytes: int
    """The size that was asked for, or 0 if the block is free."""


class Segment(NamedTuple):
    """One allocation that the live caching allocator has from the driver, and divides into blocks."""

    stream: int
    """The CUDA stream that the segment serves, as the allocator's snapshot identifies it."""
    is_fixed: bool
    """Whether the segment is a large one that can be neither shrunk nor released while any of its blocks is in use."""
    blocks: tuple[SegmentBlock, ...]
    """The segment's blocks, in the order of their addresses."""


class Host(NamedTuple):
    """What the machine has for all of the run's processes on it."""

    free_bytes: int
    """The memory that is available, plus that of the run's tensors which are already on the host."""
    shared_bytes: int | None
    """What is free in /dev/shm, through which loader workers pass batches, or None if there is no such folder."""
    ranks: int
    """The number of the run's ranks on this machine."""


@dataclass(frozen=True)
class Target:
    """The device that a run is planned for."""

    kind: Literal["cpu", "cuda", "mps"]
    """The type of the device, as torch names it."""
    name: str
    """What reports call the device."""
    total_bytes: int
    """All of the device's memory, which a budget such as "90%" is a share of."""
    free_bytes: int
    """The memory that one rank can use, which is the default budget."""
    gpu: GpuSpec | None = None
    """The GPU's properties. They are set exactly when `kind` is ``"cuda"``."""
    live: bool = True
    """Whether the target is a device of this machine as it is now, and not a GPU that was named or described."""
    allocator_config: str = ""
    """The CUDA caching allocator's settings, in the syntax of ``PYTORCH_CUDA_ALLOC_CONF``."""
    torch_version: tuple[int, int] = (2, 13)
    """The release of torch that kernel and allocator rules follow. It is the installed one, except in benchmarks."""
    cudnn_version: int | None = None
    """The version of the cuDNN that the run will use, such as 91900, or None if this build of torch has none."""
    notes: tuple[str, ...] = ()
    """What was assumed about the device, as sentences for the report."""
    segments: tuple[Segment, ...] = ()
    """The segments of a live GPU in which this process has tensors already."""
    cache_bytes: int = 0
    """The size of a live GPU's L2 cache, or 0 if that was not read from the GPU."""
    outside_bytes: int = 0
    """What is in use on a live GPU outside this process's allocator: its context, NCCL, and other processes."""
    has_nccl: bool = False
    """Whether the ranks have connected through NCCL, so that its memory is already missing from `free_bytes`."""
    is_integrated: bool = False
    """Whether a live GPU uses the host's memory, so that what the run takes from the host is missing from it too."""
    host: Host | None = None
    """What the machine has, which is known only for a live device."""
