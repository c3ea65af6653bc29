"""The device that a run is planned for, as plain data. `devices.resolve_target` builds one."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Card:
    """The properties of a GPU that memory depends on."""

    name: str
    total_bytes: int
    """As torch reports it, before the context is subtracted."""
    capability: tuple[int, int]
    multiprocessors: int


@dataclass(frozen=True)
class Target:
    kind: Literal["cpu", "cuda", "mps"]
    name: str
    """What reports call it."""
    total_bytes: int
    free_bytes: int
    """The default budget."""
    card: Card | None = None
    """Set exactly when `kind` is ``"cuda"``."""
    live: bool = True
    """It is a device of this machine, not a card that was named."""
    allocator_config: str = ""
    """The CUDA caching allocator's settings, in the syntax of ``PYTORCH_CUDA_ALLOC_CONF``."""
    torch_version: tuple[int, int] = (2, 13)
    """Kernel and allocator rules follow this release. It is the installed one, except in benchmarks."""
    notes: tuple[str, ...] = field(default=())
