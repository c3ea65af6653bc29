"""The report of an estimate, as plain text or printed in colour."""

from collections.abc import Iterator

from rich.text import Text

from lightning_memsize.records.figures import Figures
from lightning_memsize.report import details, summary
from lightning_memsize.report.lines import join_sections, write


def as_text(estimate: Figures, layers: int = 0, formulas: bool = False) -> str:
    """The report, with a per-layer table down to depth `layers` and the rules of thumb on request."""
    return "\n".join(line.plain for line in join_sections(_sections(estimate, layers, formulas)))


def show(estimate: Figures, layers: int = 0, formulas: bool = False) -> None:
    """Print the report to the current stdout."""
    write(join_sections(_sections(estimate, layers, formulas)))


def _sections(estimate: Figures, layers: int, formulas: bool) -> Iterator[list[Text]]:
    if not isinstance(layers, int):
        raise TypeError(f"layers={layers!r} must be a depth, such as layers=2.")
    if layers < 0:
        raise ValueError(f"layers={layers!r} must be a depth, such as layers=2, or 0 for no table.")
    yield summary.heading(estimate)
    yield summary.figures(estimate)
    yield summary.advice(estimate)
    if layers:
        yield details.layer_table(estimate, layers)
        yield details.largest_tensors(estimate)
    if formulas:
        yield details.rules_of_thumb(estimate)
    yield summary.notes(estimate)
