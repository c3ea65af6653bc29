"""The fields of an estimate, which analysis writes and the report reads."""

from dataclasses import dataclass, field
from typing import Literal

COMPILE = "compile"
"""The term of `overhead` by which an eager figure allows for a compiled run."""


@dataclass(frozen=True)
class Layer:
    """One module's share of a steady forward pass, its children included."""

    name: str
    kind: str
    depth: int
    calls: int
    output_shapes: tuple[tuple[int, ...], ...]
    parameters: int
    trainable_parameters: int
    parameter_bytes: int
    trainable_bytes: int
    activation_bytes: int
    flops: int


@dataclass(frozen=True)
class LiveTensor:
    """A tensor that is alive at the peak."""

    size_bytes: int
    category: str
    name: str
    module: str
    shape: tuple[int, ...]
    dtype: str
    source: str


@dataclass(frozen=True)
class Moment:
    """Memory by category at one point of the steady step."""

    phase: str
    breakdown: dict[str, int]


@dataclass(frozen=True)
class Fix:
    """A change that saves memory, with the figures of a new estimate that includes it."""

    title: str
    setting: str
    peak_bytes: int
    required_bytes: int
    fits: bool | None


@dataclass(frozen=True)
class Limits:
    """How far a run can go on one kind of device, one axis at a time. 0 where nothing fits, None where unknown."""

    largest_batch_size: int | None = None
    longest_sequence: int | None = None
    largest_image: tuple[int, int] | None = None
    fewest_devices: int | None = None
    fewest_devices_with: str | None = None
    """The strategy, for more than one."""


@dataclass(frozen=True, repr=False)
class Figures:
    """An `Estimate` without its methods."""

    peak_bytes: int
    reserved_bytes: int
    required_bytes: int
    budget_bytes: int
    fits: bool | None
    phases: dict[str, int]
    breakdown: dict[str, int]
    method: Literal["traced", "partial"]
    notes: tuple[str, ...]
    batch_size: int | None
    device: str = "cpu"
    stage: str = "fit"
    precision: str = "32-true"
    strategy: str = "single device"
    accumulate_grad_batches: int = 1
    overhead: dict[str, int] = field(default_factory=dict)
    layers: tuple[Layer, ...] = ()
    largest_tensors: tuple[LiveTensor, ...] = ()
    timeline: tuple[Moment, ...] = ()
    formulas: dict[str, int] = field(default_factory=dict)
    advice: tuple[Fix, ...] = ()
    host: dict[str, int] = field(default_factory=dict)
    missing: tuple[str, ...] = ()
    unmodelled: bool = False
    """Part of the strategy is left out, so the figures may be too high as well as too low."""
