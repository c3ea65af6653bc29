"""The table of predicted against measured peaks that ends a run."""

from collections.abc import Mapping

from rich.text import Text

from lightning_memsize.records.figures import Figures
from lightning_memsize.records.trace import PHASES
from lightning_memsize.report.lines import bold_row, join_sections, literal, paragraph, table
from lightning_memsize.units import format_bytes


def error_pct(predicted_bytes: int, measured_bytes: int) -> float:
    """Return the prediction's error as a percentage of the measured peak. A prediction that is too high is positive."""
    return 100 * (predicted_bytes - measured_bytes) / measured_bytes


def closing_line(measured: Mapping[str, int], predicted_bytes: int) -> Text:
    """Return the one line that stands for the table, after a run that went as planned."""
    phase = max(measured, key=lambda name: measured[name])
    peak = format_bytes(measured[phase])
    return literal(f"MemSize: The peak was {peak} in {phase}, and {format_bytes(predicted_bytes)} was predicted.")


def closing_table(
    measured: Mapping[str, int], estimate: Figures | None, *, same_device: bool, exact: bool, same_steps: bool
) -> list[Text]:
    """Return each phase's predicted and measured peak, with the error or with the reasons why none is given.

    Args:
        measured: The highest peak of each phase, in bytes.
        estimate: The prediction, if there is one.
        same_device: Whether the prediction is for the device that was measured.
        exact: Whether the measured peaks are the allocator's own.
        same_steps: Whether no step was given a larger batch than the planned one.
    """
    predicted = {} if estimate is None else estimate.phases
    is_traced = estimate is not None and estimate.method == "traced"
    shows_errors = is_traced and same_device and exact and same_steps

    lines = [literal("Peak memory, predicted against measured", "bold")]
    lines += _peak_table(predicted, measured, shows_errors=shows_errors)
    if estimate is not None and not same_device:
        lines += paragraph(f"The prediction is for {estimate.device}, which is not the device that was measured.")
    elif estimate is not None and estimate.method == "partial":
        lines += paragraph("The prediction is partial: it leaves out what could not be traced.")
    if not same_steps:
        lines += paragraph("The prediction is for the planned batch, and some steps were given larger ones.")
    if not exact:
        lines += paragraph("The measurements are approximate: the allocator's own peaks were not available.")
    return join_sections([lines])


def _peak_table(predicted: Mapping[str, int], measured: Mapping[str, int], *, shows_errors: bool) -> list[Text]:
    rows = [bold_row("phase", "predicted", "measured", "error" if shows_errors else "")]
    for phase in sorted(measured, key=_position_in_table):
        measured_bytes = measured[phase]
        prediction = "-"
        error = ""
        if phase in predicted:
            prediction = format_bytes(predicted[phase])
            if shows_errors and measured_bytes:
                error = _error_cell(predicted[phase], measured_bytes)
        rows.append([phase, prediction, format_bytes(measured_bytes), error])
    return table(rows, "<>>>")


def _position_in_table(phase: str) -> int:
    """Return a key that sorts the phases of steps in their usual order, and hooks and checkpoints after them."""
    if phase in PHASES:
        return PHASES.index(phase)
    return len(PHASES)


def _error_cell(predicted_bytes: int, measured_bytes: int) -> str:
    error = f"{error_pct(predicted_bytes, measured_bytes):+.1f}%"
    return "+0.0%" if error == "-0.0%" else error
