"""Memory over one steady step, stacked by category."""

from __future__ import annotations

import io
import os
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_memsize.records.figures import Figures, Moment
from lightning_memsize.report.lines import printable
from lightning_memsize.report.wording import VERDICTS, balance, label, settings, verdict_of
from lightning_memsize.units import GIB, KIB, MIB, format_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# From the bottom up: what stays for the whole run, then what comes and goes. The colours are Paul Tol's "muted"
# scheme, which is made to be told apart with colour-blind eyes.
_COLOURS = {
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
_INK, _FAINT = "#24292F", "#6E7781"
# A limit at more than this many times the peak would flatten the step, so it is named instead of drawn.
_FARTHEST_LIMIT = 4
# A phase with few allocations still needs room for its name.
_NARROWEST_PHASE = 0.16
_MOST_LEVEL_NAMES = 8
# About a pixel. A band that cannot be seen gets no entry in the legend.
_THINNEST_BAND = 0.002
_LOGGED_DPI = 90


def draw(estimate: Figures, path: str | os.PathLike[str] | None = None) -> Figure:
    """Draw the estimate, and save it in the format that the suffix of `path` names. pyplot is never involved."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "The picture needs matplotlib, from the plot extra: pip install 'lightning-memsize[plot]'"
        ) from error

    # The margins are fixed, since a layout engine would draw everything twice, in every run that logs the picture.
    figure = Figure(figsize=(10, 5.2), dpi=120, facecolor="white")
    figure.set_layout_engine("none")
    figure.subplots_adjust(left=0.075, right=0.79, bottom=0.15, top=0.87)
    # A notebook knows how to show a figure only once pyplot has been used.
    vars(figure)["_repr_png_"] = partial(_as_png, figure)
    axes = figure.add_subplot(facecolor="white")
    levels = (estimate.peak_bytes, estimate.required_bytes, estimate.budget_bytes)
    top_bytes = 1.1 * max(1, *(level for level in levels if level <= _FARTHEST_LIMIT * estimate.peak_bytes))
    unit, scale = next(item for item in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB), ("B", 1)) if top_bytes >= item[1])
    axes.set(xlim=(0, 1), ylim=(0, top_bytes / scale))
    axes.set_ylabel(f"{unit} per device", color=_INK)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(colors=_INK)
    _draw_step(axes, estimate, scale)
    _draw_limits(axes, estimate, scale)
    _draw_titles(axes, estimate)
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(
        handles[::-1], labels[::-1], loc="center left", bbox_to_anchor=(0.795, 0.5), frameon=False, labelcolor=_INK
    )
    if path is not None:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        # Without a format, matplotlib would add a suffix of its own and write to another path.
        figure.savefig(file, format=file.suffix[1:] or "png")
    return figure


_latest: list[tuple[object, np.ndarray]] = []


def pixels_of(estimate: Figures) -> np.ndarray:
    """The picture as rows of RGB values. The runs of a sweep mostly have the same one, so the latest is kept."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    # What is free moves by a few bytes from run to run.
    shown = replace(estimate, budget_bytes=0), balance(estimate)
    if (pixels := next((pixels for known, pixels in _latest if known == shown), None)) is None:
        # Closing a figure imports pyplot, which picks a GUI backend. This one was never registered with it.
        canvas = FigureCanvasAgg(draw(estimate))
        canvas.figure.set_dpi(_LOGGED_DPI)
        canvas.draw()
        pixels = np.array(canvas.buffer_rgba())[..., :3]
        _latest[:] = [(shown, pixels)]
    return pixels


def _as_png(figure: Figure) -> bytes:
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()


def _draw_step(axes: Axes, estimate: Figures, scale: int) -> None:
    moments = estimate.timeline or (Moment("what is known", estimate.breakdown),)
    phases = [(phase, len(list(run))) for phase, run in groupby(moment.phase for moment in moments)]
    weights = [max(count / len(moments), _NARROWEST_PHASE) for _, count in phases]
    edges, middles, names = [0.0], [], []
    first = 0
    for (phase, count), weight in zip(phases, weights, strict=True):
        start, width = edges[-1], weight / sum(weights)
        edges += [start + width * (index + 1) / count for index in range(count)]
        highest = max(sum(moment.breakdown.values()) for moment in moments[first : first + count])
        middles.append(start + width / 2)
        names.append(f"{phase}\n{format_bytes(highest)}")
        first += count
        if start:
            axes.axvline(start, color=_FAINT, linewidth=0.7)
    axes.set_xticks(middles, names)
    if len(names) > _MOST_LEVEL_NAMES:
        axes.tick_params(axis="x", rotation=90)
        axes.figure.subplots_adjust(bottom=0.23)
    axes.tick_params(axis="x", length=0)
    axes.set_xlabel("allocations and frees, in order", color=_FAINT)

    highest_of = {name: max(moment.breakdown.get(name, 0) for moment in moments) for name in _COLOURS}
    categories = [name for name, size_bytes in highest_of.items() if size_bytes]
    thinnest_bytes = _THINNEST_BAND * axes.get_ylim()[1] * scale
    if categories:
        axes.stackplot(
            edges,
            [[moment.breakdown.get(name, 0) / scale for moment in (*moments, moments[-1])] for name in categories],
            labels=[label(name) if highest_of[name] >= thinnest_bytes else "" for name in categories],
            colors=[_COLOURS[name] for name in categories],
            step="post",
            linewidth=0,
        )
    totals = [sum(moment.breakdown.values()) for moment in moments]
    at = totals.index(max(totals))
    # The run's peak can lie outside the steady step, as in loading the weights.
    if totals[at] == estimate.peak_bytes:
        middle = (edges[at] + edges[at + 1]) / 2
        axes.plot(middle, totals[at] / scale, "o", color=_INK, markersize=5, label=f"peak {format_bytes(totals[at])}")


def _draw_limits(axes: Axes, estimate: Figures, scale: int) -> None:
    for name, size_bytes, colour, style in (
        ("required", estimate.required_bytes, _INK, ":"),
        ("budget", estimate.budget_bytes, _VERDICT_COLOURS[verdict_of(estimate)], "--"),
    ):
        remark = "\n(off the scale)" if size_bytes / scale > axes.get_ylim()[1] else ""
        axes.axhline(
            size_bytes / scale, color=colour, linestyle=style, label=f"{name} {format_bytes(size_bytes)}{remark}"
        )


def _draw_titles(axes: Axes, estimate: Figures) -> None:
    verdict = verdict_of(estimate)
    title = printable(f"{VERDICTS[verdict].capitalize()}: {balance(estimate)}")
    kind = "Partial estimate" if estimate.method == "partial" else "One steady step"
    subtitle = printable(f"{kind}: {settings(estimate)}")
    # A device's name is the user's text, and may hold a dollar sign or an underscore.
    as_text: dict[str, Any] = {"parse_math": False, "usetex": False}
    # Without `y`, matplotlib would measure every label to find a place for the title.
    axes.set_title(title, loc="left", y=1, pad=26, color=_VERDICT_COLOURS[verdict], weight="bold", **as_text)
    axes.text(0, 1.025, subtitle, transform=axes.transAxes, color=_FAINT, **as_text)
