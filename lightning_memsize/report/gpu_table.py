"""One run on several devices, side by side."""

from collections.abc import Sequence
from typing import Any

from rich.text import Text

from lightning_memsize.records.figures import Figures, Limits
from lightning_memsize.report import details, summary
from lightning_memsize.report.lines import Cell, header, join_sections, literal, paragraph, table, write
from lightning_memsize.report.wording import VERDICT_STYLES, VERDICTS, settings, verdict_of
from lightning_memsize.units import format_bytes


def show_comparison(
    estimates: Sequence[Figures], limits: Sequence[Limits], layers: int = 0, formulas: bool = False
) -> None:
    first = estimates[0]
    kind = "Partial estimate (see the notes)" if any(one.method == "partial" for one in estimates) else "Memory"
    is_alike = len({settings(each) for each in estimates}) == 1
    heading = paragraph(f"{kind} per device for {settings(first)}.") if is_alike else []
    heading += [
        line for each in estimates if not is_alike for line in paragraph(f"On {each.device}: {settings(each)}.")
    ]
    sections = [heading, _table(estimates, limits), _legend(limits)]
    sections += [_on(estimate, summary.advice(estimate)) for estimate in estimates]
    if layers:
        sections += [_on(first, details.layer_table(first, layers)), _on(first, details.largest_tensors(first))]
    if formulas:
        sections.append(_on(first, details.rules_of_thumb(first)))
    write(join_sections([*sections, _notes(estimates)]))


def _table(estimates: Sequence[Figures], limits: Sequence[Limits]) -> list[Text]:
    columns: dict[str, list[Any]] = {
        "Largest batch": [each.largest_batch_size for each in limits],
        "Max length": [each.longest_sequence for each in limits],
        "Max image": [
            each.largest_image and each.largest_image[0] and "{}x{}".format(*each.largest_image) for each in limits
        ],
        "Devices": [each.fewest_devices for each in limits],
    }
    columns = {title: cells for title, cells in columns.items() if "Max" not in title or set(cells) != {None}}
    rows: list[list[Cell]] = [[*header("Device", "Verdict", "Required", "Available", *columns)]]
    for estimate, *cells in zip(estimates, *columns.values(), strict=True):
        verdict = verdict_of(estimate)
        rows.append(
            [
                estimate.device,
                literal(VERDICTS[verdict], VERDICT_STYLES[verdict]),
                *map(format_bytes, (estimate.required_bytes, estimate.budget_bytes)),
                *("unknown" if cell is None else str(cell or "none") for cell in cells),
            ]
        )
    return table(rows, "<<>>" + ">" * len(columns))


def _legend(limits: Sequence[Limits]) -> list[Text]:
    strategies = " or ".join(dict.fromkeys(each.fewest_devices_with for each in limits if each.fewest_devices_with))
    several = f" More than one needs {strategies}." if strategies else ""
    return paragraph(
        f"Each limit holds with all else as it is. Devices are the fewest that fit this batch on each.{several}"
    )


def _on(estimate: Figures, section: list[Text]) -> list[Text]:
    return [literal(f"On {estimate.device}:"), *section] if section else []


def _notes(estimates: Sequence[Figures]) -> list[Text]:
    """Each note once, with the devices that it holds for unless that is all of them."""
    lines = []
    for note in dict.fromkeys(note for estimate in estimates for note in estimate.notes):
        devices = [estimate.device for estimate in estimates if note in estimate.notes]
        lines += paragraph(note if len(devices) == len(estimates) else f"{', '.join(devices)}: {note}", "- ", "  ")
    return lines
