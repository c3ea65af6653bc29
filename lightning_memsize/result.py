"""Estimate: what users get back, and its JSON form."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1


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


@dataclass(frozen=True, repr=False)
class Estimate:
    """Memory that one device needs for a run. docs/api.md explains each field."""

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

    def report(self, *, layers: int = 0, formulas: bool = False) -> str:
        """The report as plain text, with a per-layer table down to depth `layers` and the rules of thumb on request."""
        from lightning_memsize.report import as_text

        return as_text(self, layers=layers, formulas=formulas)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw memory over one steady step, and save it if `path` is given. Needs the `plot` extra."""
        from lightning_memsize.report.picture import draw

        return draw(self, path)

    def __repr__(self) -> str:
        return self.report()

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, which `from_dict` reads in this and every later release."""
        return {"format_version": FORMAT_VERSION, **_convert(asdict(self), list)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Estimate:
        version = data.get("format_version")
        if version != FORMAT_VERSION:
            raise ValueError(
                f"This estimate has format_version {version!r}, and this release reads {FORMAT_VERSION}. "
                "Pass the output of Estimate.to_dict(), or upgrade lightning-memsize."
            )
        values = {item.name: _convert(data[item.name], tuple) for item in fields(cls)}
        for name, record in (("layers", Layer), ("largest_tensors", LiveTensor), ("timeline", Moment), ("advice", Fix)):
            values[name] = tuple(record(**item) for item in values[name])
        return cls(**values)


def _convert(value: Any, sequence: type) -> Any:
    """Copy nested data with every sequence as a `sequence`."""
    if isinstance(value, Mapping):
        return {key: _convert(item, sequence) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return sequence(_convert(item, sequence) for item in value)
    return value
