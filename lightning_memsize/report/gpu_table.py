"""The report that compares one run on several devices."""

from collections.abc import Sequence

from rich.text import Text

from lightning_memsize.records.figures import Figures, Limits
from lightning_memsize.report import details, summary
from lightning_memsize.report.lines import Cell, bold_row, bullet, join_sections, literal, paragraph, print_lines, table
from lightning_memsize.report.wording import VERDICT_STYLES, VERDICTS, heading_subject, run_settings, verdict_of
from lightning_memsize.units import format_bytes


def show_verdict_before_comparison(estimate: Figures) -> None:
    """Print one device's verdict. The table follows once the limits of all devices have been searched for."""
    print_lines(summary.verdict_with_grounds(estimate))


def show_comparison(
    estimates: Sequence[Figures], limits: Sequence[Limits], layers: int = 0, formulas: bool = False
) -> None:
    """Print a table with a row for each device, then the advice for each device, and the notes.

    `estimates` and `limits` have an entry for each device. The per-layer table down to depth `layers` and the rules of
    thumb are shown for the first device only.
    """
    sections = [_heading(estimates), _comparison_table(estimates, limits), _legend(limits)]
    for estimate in estimates:
        sections.append(_under_device_name(estimate, summary.advice(estimate)))
    first = estimates[0]
    if layers:
        sections.append(_under_device_name(first, details.layer_table(first, layers)))
        sections.append(_under_device_name(first, details.largest_tensors(first)))
    if formulas:
        sections.append(_under_device_name(first, details.rules_of_thumb(first)))
    sections.append(_notes(estimates))
    print_lines(join_sections(sections))


def _heading(estimates: Sequence[Figures]) -> list[Text]:
    """Return the run's settings: once if they are the same on all devices, and otherwise for each device."""
    distinct_settings = {run_settings(estimate) for estimate in estimates}
    if len(distinct_settings) == 1:
        is_partial = any(estimate.method == "partial" for estimate in estimates)
        return paragraph(f"{heading_subject(is_partial=is_partial)} per device for {run_settings(estimates[0])}.")
    lines = []
    for estimate in estimates:
        lines += paragraph(f"On {estimate.device}: {run_settings(estimate)}.")
    return lines


def _comparison_table(estimates: Sequence[Figures], limits: Sequence[Limits]) -> list[Text]:
    limit_columns = _limit_columns(limits)
    rows = [bold_row("Device", "Verdict", "Required", "Available", *limit_columns)]
    for estimate, *limit_cells in zip(estimates, *limit_columns.values(), strict=True):
        verdict = verdict_of(estimate)
        row: list[Cell] = [
            estimate.device,
            literal(VERDICTS[verdict], VERDICT_STYLES[verdict]),
            format_bytes(estimate.required_bytes),
            format_bytes(estimate.budget_bytes),
            *limit_cells,
        ]
        rows.append(row)
    return table(rows, "<<>>" + ">" * len(limit_columns))


def _limit_columns(limits: Sequence[Limits]) -> dict[str, list[str]]:
    """Return the cells of each column of limits, by title. Length and image size appear only if known on a device."""
    columns = {"Largest batch": [_limit_cell(limit.largest_batch_size) for limit in limits]}
    if any(limit.longest_sequence is not None for limit in limits):
        columns["Max length"] = [_limit_cell(limit.longest_sequence) for limit in limits]
    if any(limit.largest_image is not None for limit in limits):
        columns["Max image"] = [_image_cell(limit.largest_image) for limit in limits]
    columns["Devices"] = [_limit_cell(limit.fewest_devices) for limit in limits]
    return columns


def _limit_cell(limit: int | None) -> str:
    """Return a field of `Limits` as text. Such a field is None where unknown, and 0 where nothing fits."""
    if limit is None:
        return "unknown"
    if limit == 0:
        return "none"
    return str(limit)


def _image_cell(image_size: tuple[int, int] | None) -> str:
    if image_size is None:
        return "unknown"
    height, width = image_size
    if height == 0:
        return "none"
    return f"{height}x{width}"


def _legend(limits: Sequence[Limits]) -> list[Text]:
    text = "Each limit holds with all else as it is. Devices are the fewest that fit this batch on each."
    strategies = [limit.fewest_devices_with for limit in limits if limit.fewest_devices_with]
    if strategies:
        distinct_strategies = dict.fromkeys(strategies)
        text += f" More than one needs {' or '.join(distinct_strategies)}."
    return paragraph(text)


def _under_device_name(estimate: Figures, section: list[Text]) -> list[Text]:
    """Return the section below a line that names the estimate's device. An empty section stays empty."""
    if not section:
        return []
    return [literal(f"On {estimate.device}:"), *section]


def _notes(estimates: Sequence[Figures]) -> list[Text]:
    """Return each note once, with the devices that it holds for unless it holds for all."""
    all_notes: list[str] = []
    for estimate in estimates:
        all_notes += estimate.notes

    lines = []
    for note in dict.fromkeys(all_notes):
        devices = [estimate.device for estimate in estimates if note in estimate.notes]
        if len(devices) == len(estimates):
            lines += bullet(note)
        else:
            lines += bullet(f"{', '.join(devices)}: {note}")
    return lines
