"""This module has `Estimate`, which users get back, and its forms as JSON data and as a pickle."""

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
# These fields have defaults, yet every stored estimate holds them, so one without them is damaged. A field that is
# added later needs only a default, and no entry here.
_ALWAYS_STORED = {
    "device",
    "stage",
    "precision",
    "strategy",
    "accumulate_grad_batches",
    "overhead",
    "layers",
    "largest_tensors",
    "timeline",
    "formulas",
    "advice",
}


@dataclass(frozen=True, repr=False)
class Estimate(Figures):
    """The memory that one device needs for a run. docs/api.md explains each field."""

    def report(self, *, layers: int = 0, formulas: bool = False) -> str:
        """Return the report as plain text.

        `layers` adds a table of the layers down to that depth, and `formulas` adds the rules of thumb.
        """
        return as_text(self, layers=layers, formulas=formulas)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw memory over one steady step, and save it if `path` is given. Needs the `plot` extra."""
        return draw(self, path)

    def __repr__(self) -> str:
        return self.report()

    def to_dict(self) -> dict[str, Any]:
        """Return the estimate as plain JSON data, which `from_dict` reads in this and every later release."""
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
        if "format_version" not in state:
            # The first release pickled its attributes, which are those of format 1, with no version.
            state = {"format_version": 1, **to_plain(state)}
        restored = self.from_dict(state)
        vars(self).update(vars(restored))  # The dataclass is frozen, so its attributes cannot be assigned.


def no_estimate(device: str, cause: str) -> Estimate:
    """Return an estimate without figures or a verdict, whose only note is the reason why nothing could be estimated."""
    return Estimate(
        peak_bytes=0,
        reserved_bytes=0,
        required_bytes=0,
        budget_bytes=0,
        fits=None,
        phases={},
        breakdown={},
        method="partial",
        notes=(cause,),
        batch_size=None,
        device=device,
    )
