"""Estimate: what users get back, and its JSON form."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_memsize.records.figures import Figures, Fix, Layer, LiveTensor, Moment
from lightning_memsize.records.plain_data import check_version, from_plain, to_plain
from lightning_memsize.report.picture import draw
from lightning_memsize.report.printing import as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Pickles of the first release look for the four records here.
__all__ = ["Estimate", "Fix", "Layer", "LiveTensor", "Moment"]

FORMAT_VERSION = 1
# These have defaults, yet every stored estimate holds them. A field that is added later needs only a default.
_ALWAYS_STORED = {
    *("device", "stage", "precision", "strategy", "accumulate_grad_batches", "overhead"),
    *("layers", "largest_tensors", "timeline", "formulas", "advice"),
}


@dataclass(frozen=True, repr=False)
class Estimate(Figures):
    """Memory that one device needs for a run. docs/api.md explains each field."""

    def report(self, *, layers: int = 0, formulas: bool = False) -> str:
        """The report as plain text, with a per-layer table down to depth `layers` and the rules of thumb on request."""
        return as_text(self, layers=layers, formulas=formulas)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw memory over one steady step, and save it if `path` is given. Needs the `plot` extra."""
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


def no_estimate(device: str, cause: str) -> Estimate:
    return Estimate(0, 0, 0, 0, None, {}, {}, "partial", (cause,), None, device)
