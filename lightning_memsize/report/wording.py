"""The words and number formats that the report, the picture and the warnings share."""

from lightning_memsize.records.figures import Figures
from lightning_memsize.units import format_bytes

VERDICTS = {True: "fits", False: "does not fit", None: "cannot tell"}
VERDICT_STYLES = {True: "green", False: "red", None: "yellow"}


def verdict_of(estimate: Figures) -> bool | None:
    """`fits`, except that a partial estimate is never grounds for a yes, wherever it was loaded from."""
    return None if estimate.fits and estimate.method == "partial" else estimate.fits


def shortfall(estimate: Figures) -> str:
    """One sentence: what the run needs, what the device has, and the difference."""
    subject = "The run" if estimate.batch_size is None else f"Batch size {estimate.batch_size}"
    return f"{subject} {balance(estimate)}."


def balance(estimate: Figures) -> str:
    needs, has = format_bytes(estimate.required_bytes), format_bytes(estimate.budget_bytes)
    verdict = verdict_of(estimate)
    if estimate.unmodelled:
        return f"has {has} on {estimate.device}, and may need more or less than the {needs} that it would without that"
    if verdict is None:
        return f"needs {needs} for the part that is known and has {has} on {estimate.device}"
    difference = format_bytes(abs(estimate.required_bytes - estimate.budget_bytes))
    if verdict:
        return f"needs {needs} and has {has} on {estimate.device}, {difference} to spare"
    bound = "at least " if estimate.method == "partial" or estimate.missing else ""
    return f"needs {bound}{needs} and has {has} on {estimate.device}, short by {bound}{difference}"


def settings(estimate: Figures, *, batch: bool = True) -> str:
    """What the estimate is for: ``fit, batch size 8, 4 accumulated, bf16-mixed, DDP``."""
    parts = [estimate.stage]
    if batch and estimate.batch_size is not None:
        parts.append(f"batch size {estimate.batch_size}")
    if estimate.stage == "fit" and estimate.accumulate_grad_batches > 1:
        parts.append(f"accumulating {estimate.accumulate_grad_batches}")
    return ", ".join([*parts, estimate.precision, estimate.strategy])


def label(key: str) -> str:
    return "NCCL" if key == "nccl" else key.replace("_", " ")


def format_count(count: int, units: str = "KMBT") -> str:
    """Three significant digits in powers of 1000: ``124 M``."""
    value, unit = float(count), ""
    for larger in units:
        if value < 999.5:
            break
        value, unit = value / 1000, larger
    decimals = 0 if not unit or value >= 99.95 else 1 if value >= 9.995 else 2
    return f"{value:.{decimals}f} {unit}".rstrip()


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"
