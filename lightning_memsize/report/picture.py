"""The picture of an estimate: memory over one steady step, stacked by category.

The x axis runs from 0 to 1 and holds the moments of the estimate's timeline in order, grouped by phase. The y axis is
in the largest unit of bytes that suits the figures. matplotlib is optional, so it is imported only to draw a picture.
"""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_memsize.records.figures import Figures, Moment
from lightning_memsize.report.lines import printable
from lightning_memsize.report.wording import VERDICTS, label, needs_and_has, run_settings, verdict_of
from lightning_memsize.units import GIB, KIB, MIB, format_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The categories from the bottom up: what stays for the whole run, then what comes and goes. The colours are Paul Tol's
# "muted" scheme, which is made to be distinguishable with colour-blind eyes.
_CATEGORY_COLOURS = {
    "parameters": "#332288",
    "buffers": "#882255",
    "optimizer_state": "#88CCEE",
    "workspace": "#999933",
    "inputs": "#117733",
    "communication": "#AA4499",
    "gradients": "#44AA99",
    "activations": "#DDCC77",
    "temporaries": "#CC6677",
}
_VERDICT_COLOURS = {True: "#1A7F37", False: "#B42318", None: "#9A6700"}
_DARK = "#24292F"
_GREY = "#6E7781"
# A limit at more than this many times the peak would flatten the step, so it is only named in the legend.
_FARTHEST_LIMIT = 4
# A phase with less than this share of the moments is as wide as if it had that share, to leave room for its name.
_NARROWEST_PHASE = 0.16
# With more phases than this, their names are turned upright.
_MOST_HORIZONTAL_NAMES = 8
# A band below this share of the y axis, about a pixel, cannot be seen and gets no entry in the legend.
_THINNEST_BAND = 0.002
_LOGGED_DPI = 90


class _PhaseSpan(NamedTuple):
    """The part of the x axis that shows consecutive moments of one phase."""

    phase: str
    peak_bytes: int
    start: float
    width: float
    moment_ends: list[float]
    """The position on the x axis at which each of the moments ends."""


class _LoggedPicture(NamedTuple):
    """The pixels of a picture, with what they were drawn from."""

    key: tuple[Figures, str]
    pixels: np.ndarray


_latest_logged: _LoggedPicture | None = None


def draw(estimate: Figures, path: str | os.PathLike[str] | None = None) -> Figure:
    """Draw the estimate, and save it in the format that the suffix of `path` names. pyplot is never involved."""
    figure = _new_figure()
    axes = figure.add_subplot(facecolor="white")
    unit_bytes = _set_up_axes(axes, estimate)
    _draw_step(axes, estimate, unit_bytes)
    _draw_limits(axes, estimate, unit_bytes)
    _draw_titles(axes, estimate)
    _draw_legend(figure, axes)
    if path is not None:
        _save(figure, Path(path).expanduser())
    return figure


def pixels_of(estimate: Figures) -> np.ndarray:
    """Return the picture as rows of RGB values. The latest is cached, since the runs of a sweep mostly share one."""
    global _latest_logged
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    # Free memory moves by a few bytes from run to run, so the budget counts only as the title rounds it.
    key = (replace(estimate, budget_bytes=0), needs_and_has(estimate))
    latest = _latest_logged
    if latest is not None and latest.key == key:
        return latest.pixels

    # The figure is not closed. That would import pyplot, which picks a GUI backend and never knew of this figure.
    canvas = FigureCanvasAgg(draw(estimate))
    canvas.figure.set_dpi(_LOGGED_DPI)
    canvas.draw()
    pixels = np.array(canvas.buffer_rgba())[..., :3]
    _latest_logged = _LoggedPicture(key, pixels)
    return pixels


def _new_figure() -> Figure:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "The picture needs matplotlib, from the plot extra: pip install 'lightning-memsize[plot]'"
        ) from error

    figure = Figure(figsize=(10, 5.2), dpi=120, facecolor="white")
    # The margins are fixed, since a layout engine would draw everything twice, in every run that logs the picture.
    figure.set_layout_engine("none")
    figure.subplots_adjust(left=0.075, right=0.79, bottom=0.15, top=0.87)
    # Without this method, a notebook knows how to show a figure only once pyplot has been used.
    vars(figure)["_repr_png_"] = partial(_as_png, figure)
    return figure


def _as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _save(figure: Figure, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    # Without a format, matplotlib would add a suffix of its own and write to another path.
    figure.savefig(file, format=file.suffix.removeprefix(".") or "png")


def _set_up_axes(axes: Axes, estimate: Figures) -> int:
    """Set the ranges and the style of both axes, and return the number of bytes in one unit of the y axis."""
    highest_bytes = max(1, estimate.peak_bytes)
    for limit_bytes in (estimate.required_bytes, estimate.budget_bytes):
        if limit_bytes <= _FARTHEST_LIMIT * estimate.peak_bytes:
            highest_bytes = max(highest_bytes, limit_bytes)
    top_bytes = 1.1 * highest_bytes
    unit, unit_bytes = _unit_for(top_bytes)

    axes.set(xlim=(0, 1), ylim=(0, top_bytes / unit_bytes))
    axes.set_ylabel(f"{unit} per device", color=_DARK)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(colors=_DARK)
    return unit_bytes


def _unit_for(size_bytes: float) -> tuple[str, int]:
    """Return the name and the size of the largest unit that is not larger than `size_bytes`."""
    for unit, unit_bytes in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size_bytes >= unit_bytes:
            return unit, unit_bytes
    return "B", 1


def _draw_step(axes: Axes, estimate: Figures, unit_bytes: int) -> None:
    # An estimate without a timeline, such as a partial one, is drawn as a single moment.
    moments = estimate.timeline or (Moment("what is known", estimate.breakdown),)
    spans = _phase_spans(moments)
    # Moment i lies between edges[i] and edges[i + 1].
    edges = [0.0]
    for span in spans:
        edges += span.moment_ends

    _draw_phases(axes, spans)
    _draw_categories(axes, moments, edges, unit_bytes)
    _mark_peak(axes, moments, edges, estimate.peak_bytes, unit_bytes)


def _phase_spans(moments: Sequence[Moment]) -> list[_PhaseSpan]:
    """Divide the x axis among the phases, in proportion to their numbers of moments."""
    groups = [list(group) for _, group in groupby(moments, key=lambda moment: moment.phase)]
    weights = [max(len(group) / len(moments), _NARROWEST_PHASE) for group in groups]
    total_weight = sum(weights)

    spans = []
    start = 0.0
    for group, weight in zip(groups, weights, strict=True):
        width = weight / total_weight
        moment_ends = [start + width * (index + 1) / len(group) for index in range(len(group))]
        peak_bytes = max(map(_total_bytes, group))
        spans.append(_PhaseSpan(group[0].phase, peak_bytes, start, width, moment_ends))
        start = moment_ends[-1]
    return spans


def _total_bytes(moment: Moment) -> int:
    return sum(moment.breakdown.values())


def _draw_phases(axes: Axes, spans: list[_PhaseSpan]) -> None:
    """Draw a line between each two phases, and label each phase with its name and its peak."""
    for span in spans[1:]:
        axes.axvline(span.start, color=_GREY, linewidth=0.7)
    middles = [span.start + span.width / 2 for span in spans]
    names = [f"{span.phase}\n{format_bytes(span.peak_bytes)}" for span in spans]
    axes.set_xticks(middles, names)
    if len(names) > _MOST_HORIZONTAL_NAMES:
        axes.tick_params(axis="x", rotation=90)
        axes.figure.subplots_adjust(bottom=0.23)
    axes.tick_params(axis="x", length=0)
    axes.set_xlabel("allocations and frees, in order", color=_GREY)


def _draw_categories(axes: Axes, moments: Sequence[Moment], edges: list[float], unit_bytes: int) -> None:
    """Stack a band for each category that ever holds memory."""
    _, axis_top = axes.get_ylim()
    thinnest_bytes = _THINNEST_BAND * axis_top * unit_bytes
    bands = []
    labels = []
    colours = []
    for category, colour in _CATEGORY_COLOURS.items():
        sizes_bytes = [moment.breakdown.get(category, 0) for moment in moments]
        highest_bytes = max(sizes_bytes)
        if not highest_bytes:
            continue
        # A step plot needs a value at the last edge too.
        sizes_bytes.append(sizes_bytes[-1])
        bands.append([size_bytes / unit_bytes for size_bytes in sizes_bytes])
        # matplotlib leaves an empty label out of the legend.
        labels.append(label(category) if highest_bytes >= thinnest_bytes else "")
        colours.append(colour)
    if bands:
        axes.stackplot(edges, bands, labels=labels, colors=colours, step="post", linewidth=0)


def _mark_peak(axes: Axes, moments: Sequence[Moment], edges: list[float], peak_bytes: int, unit_bytes: int) -> None:
    """Put a dot on the run's peak, unless that lies outside the steady step, as it can in loading the weights."""
    totals_bytes = [_total_bytes(moment) for moment in moments]
    if max(totals_bytes) != peak_bytes:
        return
    index = totals_bytes.index(peak_bytes)
    middle = (edges[index] + edges[index + 1]) / 2
    axes.plot(middle, peak_bytes / unit_bytes, "o", color=_DARK, markersize=5, label=f"peak {format_bytes(peak_bytes)}")


def _draw_limits(axes: Axes, estimate: Figures, unit_bytes: int) -> None:
    """Draw a horizontal line at the required memory, and another at the budget."""
    limits = (
        ("required", estimate.required_bytes, _DARK, ":"),
        ("budget", estimate.budget_bytes, _VERDICT_COLOURS[verdict_of(estimate)], "--"),
    )
    _, axis_top = axes.get_ylim()
    for name, size_bytes, colour, line_style in limits:
        height = size_bytes / unit_bytes
        text = f"{name} {format_bytes(size_bytes)}"
        if height > axis_top:
            text += "\n(off the scale)"
        axes.axhline(height, color=colour, linestyle=line_style, label=text)


def _draw_titles(axes: Axes, estimate: Figures) -> None:
    verdict = verdict_of(estimate)
    title = printable(f"{VERDICTS[verdict].capitalize()}: {needs_and_has(estimate)}")
    subject = "Partial estimate" if estimate.method == "partial" else "One steady step"
    subtitle = printable(f"{subject}: {run_settings(estimate)}")
    # A device's name is the user's text, and may hold a dollar sign or an underscore.
    no_markup: dict[str, Any] = {"parse_math": False, "usetex": False}
    # Without `y`, matplotlib would measure every label to find a place for the title.
    axes.set_title(title, loc="left", y=1, pad=26, color=_VERDICT_COLOURS[verdict], weight="bold", **no_markup)
    axes.text(0, 1.025, subtitle, transform=axes.transAxes, color=_GREY, **no_markup)


def _draw_legend(figure: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    # The order is reversed to match the bands, which are stacked from the bottom up.
    figure.legend(
        handles[::-1], labels[::-1], loc="center left", bbox_to_anchor=(0.795, 0.5), frameon=False, labelcolor=_DARK
    )
