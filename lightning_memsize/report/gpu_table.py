"""One run on several devices, side by side."""

from collections.abc import Sequence

from rich.text import Text

from lightning_memsize.records.figures import Figures
from lightning_memsize.report import details, summary
from lightning_memsize.report.lines import Cell, header, join_sections, literal, paragraph, table, write
from lightning_memsize.report.wording import VERDICT_STYLES, VERDICTS, settings, verdict_of
from lightning_memsize.units import format_bytes


def show_comparison(
    estimates: Sequence[Figures], largest_batches: Sequence[int | None], layers: int = 0, formulas: bool = False
) -> None:
    """Print the table. `largest_batches` holds 0 where no batch fits, and None where that is not known."""
    first = estimates[0]
    kind = "Partial estimate (see the notes)" if any(one.method == "partial" for one in estimates) else "Memory"
    sections = [paragraph(f"{kind} per device for {settings(first)}."), _table(estimates, largest_batches)]
    sections += [_on(estimate, summary.advice(estimate)) for estimate in estimates]
    if layers:
        sections += [_on(first, details.layer_table(first, layers)), _on(first, details.largest_tensors(first))]
    if formulas:
        sections.append(_on(first, details.rules_of_thumb(first)))
    write(join_sections([*sections, _notes(estimates)]))


def _table(estimates: Sequence[Figures], largest_batches: Sequence[int | None]) -> list[Text]:
    rows: list[list[Cell]] = [[*header("Device", "Verdict", "Peak", "Required", "Available", "Largest batch")]]
    for estimate, largest in zip(estimates, largest_batches, strict=True):
        verdict = verdict_of(estimate)
        rows.append(
            [
                estimate.device,
                literal(VERDICTS[verdict], VERDICT_STYLES[verdict]),
                *map(format_bytes, (estimate.peak_bytes, estimate.required_bytes, estimate.budget_bytes)),
                "unknown" if largest is None else str(largest or "none"),
            ]
        )
    return table(rows, "<<>>>>")


def _on(estimate: Figures, section: list[Text]) -> list[Text]:
    return [literal(f"On {estimate.device}:"), *section] if section else []


def _notes(estimates: Sequence[Figures]) -> list[Text]:
    """Each note once, with the devices that it holds for unless that is all of them."""
    lines = []
    for note in dict.fromkeys(note for estimate in estimates for note in estimate.notes):
        devices = [estimate.device for estimate in estimates if note in estimate.notes]
        lines += paragraph(note if len(devices) == len(estimates) else f"{', '.join(devices)}: {note}", "- ", "  ")
    return lines
