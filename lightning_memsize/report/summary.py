"""The sections of the default report, which fits one 80 x 24 screen: verdict, figures, advice and notes."""

from itertools import zip_longest

from rich.text import Text

from lightning_memsize.records.figures import Figures
from lightning_memsize.report.lines import Cell, bold_row, bullet, literal, paragraph, table
from lightning_memsize.report.wording import (
    VERDICT_STYLES,
    VERDICTS,
    heading_subject,
    justified_verdict,
    label,
    needs_and_has,
    run_settings,
    verdict_of,
)
from lightning_memsize.units import format_bytes

# The verdicts in the table of advice. They are short, to leave most of the line to the setting.
_SHORT_VERDICTS = {True: "fits", False: "too big", None: "unknown"}


def heading(estimate: Figures) -> list[Text]:
    """Return the verdict with its grounds, and the settings that the estimate is for."""
    subject = heading_subject(is_partial=estimate.method == "partial")
    return [
        *verdict_with_grounds(estimate),
        *(paragraph(estimate.main_cause, style="bold") if estimate.main_cause else []),
        *paragraph(f"{subject} per device for {run_settings(estimate)}."),
    ]


def verdict_with_grounds(estimate: Figures) -> list[Text]:
    """Return the first sentence of the report."""
    verdict = verdict_of(estimate)
    grounds = needs_and_has(estimate)
    if verdict is None and estimate.missing:
        grounds = f"{estimate.missing[0]}. It {grounds}"
    return paragraph(f"{VERDICTS[verdict].capitalize()}: {grounds}.", style=f"bold {VERDICT_STYLES[verdict]}")


def verdict_line(estimate: Figures) -> Text:
    """Return the one line that stands for the report of a run with plenty of room."""
    text = f"MemSize: Fits: {needs_and_has(estimate)}."
    if count := len(estimate.notes):
        text += f" print(callback.estimate) has {count} note{'s' if count > 1 else ''}."
    return literal(text, VERDICT_STYLES[True])


def figures(estimate: Figures) -> list[Text]:
    """Return the tables of the breakdown, the phases and the budget side by side, without any that has no rows."""
    tables = [_breakdown_table(estimate), _phase_table(estimate), _budget_table(estimate)]
    # The first line of a table is its header.
    shown = [lines for lines in tables if len(lines) > 1]
    rows: list[tuple[Cell, ...]] = list(zip_longest(*shown, fillvalue=""))
    return table(rows, "<" * len(shown), spacing=3)


def _breakdown_table(estimate: Figures) -> list[Text]:
    rows = [bold_row("At the peak", "", "")]
    largest_first = sorted(estimate.breakdown.items(), key=lambda item: item[1], reverse=True)
    for category, size_bytes in largest_first:
        if not size_bytes:
            continue
        share = size_bytes / estimate.peak_bytes
        percent = "<1%" if share < 0.005 else f"{share:.0%}"
        rows.append([label(category), format_bytes(size_bytes), literal(percent, "dim")])
    return table(rows, "<>>", spacing=1)


def _phase_table(estimate: Figures) -> list[Text]:
    rows = [bold_row("Phase", "peak")]
    for phase, peak_bytes in estimate.phases.items():
        rows.append([phase, format_bytes(peak_bytes)])
    return table(rows, "<>", spacing=1)


def _budget_table(estimate: Figures) -> list[Text]:
    rows = [bold_row("Budget", "")]
    rows.append(["tensor peak", format_bytes(estimate.peak_bytes)])
    for term, size_bytes in estimate.overhead.items():
        if size_bytes:
            rows.append([f"+ {label(term)}", format_bytes(size_bytes)])
    rows.append(bold_row("= required", format_bytes(estimate.required_bytes)))
    rows.append(["available", format_bytes(estimate.budget_bytes)])
    return table(rows, "<>", spacing=1)


def advice(estimate: Figures) -> list[Text]:
    """Return a table of the fixes: what the run would require with each, whether it would fit, and what to change."""
    if not estimate.advice:
        return []

    # The last column has to wrap, which `table` does not do. So that column is laid out empty, and filled in below.
    rows = [bold_row("Required", "Then", "")]
    for fix in estimate.advice:
        verdict = justified_verdict(fix.fits, is_incomplete=estimate.method == "partial")
        verdict_cell = literal(_SHORT_VERDICTS[verdict], VERDICT_STYLES[verdict])
        rows.append([format_bytes(fix.required_bytes), verdict_cell, ""])
    header_start, *row_starts = table(rows, "><<")

    indent = " " * len(header_start)
    lines = [header_start + literal("Change", "bold")]
    for row_start, fix in zip(row_starts, estimate.advice, strict=True):
        first_line, *later_lines = paragraph(f"{fix.title}: {fix.setting}", indent, indent + "  ")
        lines.append(row_start + first_line[len(indent) :])
        lines += later_lines
    return lines


def notes(estimate: Figures) -> list[Text]:
    """Return the estimate's notes as a list with bullets."""
    lines = []
    for note in estimate.notes:
        # The heading has the main cause already.
        if not estimate.main_cause.startswith(note):
            lines += bullet(note)
    return lines
