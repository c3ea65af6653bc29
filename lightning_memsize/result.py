"""Estimate: what users get back, and its JSON form."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from lightning_memsize.stored.plain_data import check_version, from_plain, to_plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
# These have defaults, yet every stored estimate holds them. A field that is added later needs only a default.
_ALWAYS_STORED = {
    *("device", "stage", "precision", "strategy", "accumulate_grad_batches", "overhead"),
    *("layers", "largest_tensors", "timeline", "formulas", "advice"),
}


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
        return {"format_version": FORMAT_VERSION, **to_plain(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Estimate:
        """Open what `to_dict` gave, in this or an earlier release. A damaged or newer one raises ValueError."""
        check_version(data, FORMAT_VERSION, "This estimate")
        try:
            return from_plain(cls, data, _ALWAYS_STORED, "")
        except ValueError as error:
            raise ValueError(f"This estimate is damaged: {error}. Pass all of what Estimate.to_dict() gave.") from None

    def __getstate__(self) -> dict[str, Any]:
        return self.to_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release pickled its attributes, which are those of format 1, with no version.
        vars(self).update(vars(self.from_dict(state if "format_version" in state else _as_format_1(state))))


def _as_format_1(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": 1, **to_plain(attributes)}
