"""The report of an estimate, as plain text or printed in colour."""

from rich.text import Text

from lightning_memsize.records.figures import Figures
from lightning_memsize.report import details, summary
from lightning_memsize.report.lines import join_sections, print_lines


def as_text(estimate: Figures, layers: int = 0, formulas: bool = False) -> str:
    """Return the report as plain text, with a per-layer table down to depth `layers` and rules of thumb on request."""
    return "\n".join(line.plain for line in _report_lines(estimate, layers, formulas))


def show(estimate: Figures, layers: int = 0, formulas: bool = False) -> None:
    """Print the report to the current stdout. The arguments are those of `as_text`."""
    print_lines(_report_lines(estimate, layers, formulas))


def show_verdict(estimate: Figures) -> None:
    """Print one line for a run that fits."""
    print_lines([summary.verdict_line(estimate)])


def _report_lines(estimate: Figures, layers: int, formulas: bool) -> list[Text]:
    if not isinstance(layers, int):
        raise TypeError(f"layers={layers!r} must be a depth, such as layers=2.")
    if layers < 0:
        raise ValueError(f"layers={layers!r} must be a depth, such as layers=2, or 0 for no table.")

    sections = [summary.heading(estimate), summary.figures(estimate), summary.advice(estimate)]
    if layers:
        sections.append(details.layer_table(estimate, layers))
        sections.append(details.largest_tensors(estimate))
    if formulas:
        sections.append(details.rules_of_thumb(estimate))
    sections.append(summary.notes(estimate))
    return join_sections(sections)
