"""The table of predicted against measured peaks that ends a run."""

from collections.abc import Mapping

from rich.text import Text

from lightning_memsize.records.figures import Figures
from lightning_memsize.records.trace import PHASES
from lightning_memsize.report.lines import header, literal, paragraph, table
from lightning_memsize.units import format_bytes


def error_pct(predicted_bytes: int, measured_bytes: int) -> float:
    """The prediction's error, which is positive when it is too high."""
    return 100 * (predicted_bytes - measured_bytes) / measured_bytes


def summary(
    measured: Mapping[str, int], estimate: Figures | None, *, same_device: bool, exact: bool, same_steps: bool = True
) -> list[Text]:
    predictions = {} if estimate is None else estimate.phases
    comparable = estimate is not None and estimate.method == "traced" and same_device and exact and same_steps
    rows = [header("phase", "predicted", "measured", "error" if comparable else "")]
    for phase in sorted(measured, key=lambda name: PHASES.index(name) if name in PHASES else len(PHASES)):
        predicted_bytes, measured_bytes = predictions.get(phase), measured[phase]
        cells = [phase, "-" if predicted_bytes is None else format_bytes(predicted_bytes), format_bytes(measured_bytes)]
        has_error = comparable and predicted_bytes is not None and measured_bytes
        cells.append(
            f"{error_pct(predicted_bytes or 0, measured_bytes):+.1f}%".replace("-0.0", "+0.0") if has_error else ""
        )
        rows.append([literal(cell) for cell in cells])
    lines = [literal("Peak memory, predicted against measured", "bold"), *table(rows, "<>>>")]
    if estimate is not None and not same_device:
        lines += paragraph(f"The prediction is for {estimate.device}, which is not the device that was measured.")
    elif estimate is not None and estimate.method == "partial":
        lines += paragraph("The prediction is partial: it leaves out what could not be traced.")
    if not same_steps:
        lines += paragraph("The prediction is for the planned batch, and some steps were given larger ones.")
    if not exact:
        lines += paragraph("The measurements are approximate: the allocator's own peaks were not available.")
    for line in lines:
        line.rstrip()
    return lines
