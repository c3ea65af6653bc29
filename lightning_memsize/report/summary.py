"""The default report: verdict, figures, advice and notes, on one 80 x 24 screen."""

from itertools import zip_longest

from rich.text import Text

from lightning_memsize.records.figures import Figures
from lightning_memsize.report.lines import Cell, header, literal, paragraph, table
from lightning_memsize.report.wording import VERDICT_STYLES, VERDICTS, balance, label, settings, verdict_of
from lightning_memsize.units import format_bytes

# Shorter than the verdicts, to leave the line to the setting.
_OUTCOMES = {True: "fits", False: "too big", None: "unknown"}


def heading(estimate: Figures) -> list[Text]:
    verdict = verdict_of(estimate)
    what = f"{estimate.missing[0]}. It " if verdict is None and estimate.missing else ""
    sentence = f"{VERDICTS[verdict].capitalize()}: {what}{balance(estimate)}."
    kind = "Partial estimate (see the notes)" if estimate.method == "partial" else "Memory"
    return [
        *paragraph(sentence, style=f"bold {VERDICT_STYLES[verdict]}"),
        *paragraph(f"{kind} per device for {settings(estimate)}."),
    ]


def figures(estimate: Figures) -> list[Text]:
    """Breakdown, phases and budget, side by side."""
    blocks = [block for block in (_breakdown(estimate), _phases(estimate), _budget(estimate)) if len(block) > 1]
    return table(list(zip_longest(*blocks, fillvalue="")), "<" * len(blocks), gap=3)


def _breakdown(estimate: Figures) -> list[Text]:
    rows: list[list[Cell]] = [[*header("At the peak", "", "")]]
    for category, size_bytes in sorted(estimate.breakdown.items(), key=lambda item: -item[1]):
        if size_bytes:
            share = size_bytes / estimate.peak_bytes
            percent = "<1%" if share < 0.005 else f"{share:.0%}"
            rows.append([label(category), format_bytes(size_bytes), literal(percent, "dim")])
    return table(rows, "<>>", gap=1)


def _phases(estimate: Figures) -> list[Text]:
    rows = [(phase, format_bytes(size_bytes)) for phase, size_bytes in estimate.phases.items()]
    return table([header("Phase", "peak"), *rows], "<>", gap=1)


def _budget(estimate: Figures) -> list[Text]:
    rows: list[list[Cell]] = [[*header("Budget", "")], ["tensor peak", format_bytes(estimate.peak_bytes)]]
    rows += [[f"+ {label(name)}", format_bytes(size)] for name, size in estimate.overhead.items() if size]
    rows.append([*header("= required", format_bytes(estimate.required_bytes))])
    rows.append(["available", format_bytes(estimate.budget_bytes)])
    return table(rows, "<>", gap=1)


def advice(estimate: Figures) -> list[Text]:
    if not estimate.advice:
        return []
    verdicts = [None if fix.fits and estimate.method == "partial" else fix.fits for fix in estimate.advice]
    rows: list[list[Cell]] = [[*header("Required", "Then", "")]]
    for fix, verdict in zip(estimate.advice, verdicts, strict=True):
        rows.append([format_bytes(fix.required_bytes), literal(_OUTCOMES[verdict], VERDICT_STYLES[verdict]), ""])
    title, *starts = table(rows, "><<")
    indent = " " * len(title)
    lines = [title + literal("Change", "bold")]
    for start, fix in zip(starts, estimate.advice, strict=True):
        first, *rest = paragraph(f"{fix.title}: {fix.setting}", indent, indent + "  ")
        lines += [start + first[len(indent) :], *rest]
    return lines


def notes(estimate: Figures) -> list[Text]:
    return [line for note in estimate.notes for line in paragraph(note, "- ", "  ")]
