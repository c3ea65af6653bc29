"""These records are the fields of an estimate, which analysis writes and the report reads.

`Figures` and the records in it are public and stored under these names. docs/api.md describes them for users.
"""

from dataclasses import dataclass, field
from typing import Literal

LARGER_BATCH = "larger batch"
"""The key in `overhead` of the room for a batch of concatenated samples that is larger than is likely."""
COMPILE = "compile"
"""The term of `overhead` by which an eager figure allows for a compiled run."""


@dataclass(frozen=True)
class Layer:
    """One module's share of the weights and of a steady forward pass, its children included."""

    name: str
    """The module's qualified name, which is "" for the root."""
    kind: str
    """The name of the module's class."""
    depth: int
    """The number of levels that the module lies below the root."""
    calls: int
    """The number of times that the module itself is called in the pass."""
    output_shapes: tuple[tuple[int, ...], ...]
    """The shapes of the tensors that the module returns, in the call with the largest output."""
    parameters: int
    """The number of elements in the module's weights."""
    trainable_parameters: int
    """The number of elements in the weights that need a gradient."""
    parameter_bytes: int
    """The size of the module's weights."""
    trainable_bytes: int
    """The size of the weights that need a gradient."""
    activation_bytes: int
    """The size of the tensors that the module's calls make, and that are still alive when backward starts."""
    flops: int
    """The floating-point operations of the module's calls."""


@dataclass(frozen=True)
class LiveTensor:
    """A tensor that is alive at the peak. Each field is that of its `Block` in the trace."""

    size_bytes: int
    """The size that was requested, before any rounding by the allocator."""
    category: str
    """The key of `Figures.breakdown` under which the tensor counts."""
    name: str
    """The op that made the tensor, or the qualified name of the weight or buffer that it is or belongs to."""
    module: str
    """The qualified name of the module that was running when the tensor was made, or that owns it."""
    shape: tuple[int, ...]
    """The tensor's shape, if it is known."""
    dtype: str
    """The name of the tensor's dtype, if it is known."""
    source: str
    """The ``file:line`` in the user's code that made the tensor, if it is known."""


@dataclass(frozen=True)
class Moment:
    """The memory that is in use at one point of the steady step."""

    phase: str
    """The phase that the point lies in, such as "backward"."""
    breakdown: dict[str, int]
    """The bytes in use, by category."""


@dataclass(frozen=True)
class Fix:
    """A change that saves memory, with the figures of a new estimate that includes it."""

    title: str
    """A short name for the change, such as "Mixed precision"."""
    setting: str
    """What the user writes or does to make the change."""
    peak_bytes: int
    """The peak with the change made."""
    required_bytes: int
    """What the device must have free with the change made."""
    fits: bool | None
    """Whether the run fits with the change made, or None if that cannot be told."""


@dataclass(frozen=True)
class Limits:
    """How far a run can go on one kind of device, along one axis at a time.

    A number is 0 where nothing along its axis fits. A field is None where that cannot be told, or does not apply.
    """

    largest_batch_size: int | None = None
    """The largest batch size that fits."""
    longest_sequence: int | None = None
    """The greatest length that fits, for a batch of token sequences."""
    largest_image: tuple[int, int] | None = None
    """The greatest height and width that fit, for a batch of images."""
    fewest_devices: int | None = None
    """The fewest devices on which the run fits, with the same batch on each."""
    fewest_devices_with: str | None = None
    """The strategy that `fewest_devices` needs if they are several, as the user would write it."""


@dataclass(frozen=True, repr=False)
class Figures:
    """An `Estimate` without its methods. Every size is for one device."""

    peak_bytes: int
    """The peak of tensor memory over the whole run, as `torch.cuda.max_memory_allocated()` would give it."""
    reserved_bytes: int
    """What `torch.cuda.max_memory_reserved()` would give. On another device than a CUDA GPU, this is the peak."""
    required_bytes: int
    """What the device must have free: the peak plus the terms of `overhead`."""
    budget_bytes: int
    """What the run may use."""
    fits: bool | None
    """Whether `required_bytes` is within the budget, or None if that cannot be told."""
    phases: dict[str, int]
    """The peak of each phase that the run has, in bytes."""
    breakdown: dict[str, int]
    """The bytes that are alive at the peak, by category. They sum to `peak_bytes`."""
    method: Literal["traced", "partial"]
    """How the figures came about: "partial" if the step could not be traced, or part of the run is not modelled."""
    notes: tuple[str, ...]
    """The assumptions and omissions, as sentences. In a partial estimate, the first is the cause."""
    batch_size: int | None
    """The batch size on each device, or None if the batch does not show one."""
    device: str = "cpu"
    """The name of the device that the estimate is for."""
    stage: str = "fit"
    """The call of the Trainer that the estimate is for."""
    precision: str = "32-true"
    """The precision that the estimate is for, as Trainer names it."""
    strategy: str = "single device"
    """The strategy and the number of devices, such as "DDP x 8"."""
    accumulate_grad_batches: int = 1
    """The number of batches whose gradients go into one optimizer step."""
    overhead: dict[str, int] = field(default_factory=dict)
    """The bytes that are required above the peak, by term, such as "fragmentation", "context" and "margin"."""
    layers: tuple[Layer, ...] = ()
    """A row for each module, in `named_modules()` order."""
    largest_tensors: tuple[LiveTensor, ...] = ()
    """The largest of the tensors that are alive at the peak."""
    timeline: tuple[Moment, ...] = ()
    """The memory in use at up to a few hundred points, from the first steady step on."""
    formulas: dict[str, int] = field(default_factory=dict)
    """The bytes that each well-known rule of thumb gives for the run, by the rule's name."""
    advice: tuple[Fix, ...] = ()
    """The changes that would save memory, best first. There are none unless they were searched for."""
    host: dict[str, int] = field(default_factory=dict)
    """The bytes that one process needs of the host besides the step's tensors, by term, such as "loaders"."""
    missing: tuple[str, ...] = ()
    """What is known not to be counted, each with what the user can do about it."""
    main_cause: str = ""
    """What keeps the run from fitting, with its remedy, if that is no matter of batch size or precision."""
    unmodelled: bool = False
    """Whether part of the strategy is left out, so that the figures may be too high as well as too low."""
