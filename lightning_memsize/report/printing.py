"""The report of an estimate, as plain text or printed in colour."""

from rich.text import Text

from lightning_memsize.records.figures import Figures
from lightning_memsize.report import details, summary
from lightning_memsize.report.lines import join_sections, print_lines


def as_text(estimate: Figures, layers: int = 0, formulas: bool = False) -> str:
    """Return the report as plain text, with a per-layer table down to depth `layers` and rules of thumb on request."""
    return "\n".join(line.plain for line in _report_lines(estimate, layers, formulas))


def show(estimate: Figures, layers: int = 0, formulas: bool = False, skipped_lines: int = 0) -> None:
    """Print the report that `as_text` gives to the current stdout, without the lines that `show_start` has printed."""
    if lines := _report_lines(estimate, layers, formulas)[skipped_lines:]:
        print_lines(lines)


def show_start(estimate: Figures, *, skipped_lines: int) -> int:
    """Print the report up to the end of its advice, without its first lines. Return how many have now been printed."""
    lines = join_sections(_first_sections(estimate))
    if len(lines) > skipped_lines:
        print_lines(lines[skipped_lines:])
    return len(lines)


def show_verdict(estimate: Figures) -> None:
    """Print one line for a run that fits."""
    print_lines([summary.verdict_line(estimate)])


def _first_sections(estimate: Figures) -> list[list[Text]]:
    return [summary.heading(estimate), summary.figures(estimate), summary.advice(estimate)]


def _report_lines(estimate: Figures, layers: int, formulas: bool) -> list[Text]:
    if not isinstance(layers, int):
        raise TypeError(f"layers={layers!r} must be a depth, such as layers=2.")
    if layers < 0:
        raise ValueError(f"layers={layers!r} must be a depth, such as layers=2, or 0 for no table.")

    sections = _first_sections(estimate)
    if layers:
        sections.append(details.layer_table(estimate, layers))
        sections.append(details.largest_tensors(estimate))
    if formulas:
        sections.append(details.rules_of_thumb(estimate))
    sections.append(summary.notes(estimate))
    return join_sections(sections)
