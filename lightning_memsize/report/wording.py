"""The verdict, the phrases and the number formats that the report, the picture and the warnings share."""

from lightning_memsize.records.figures import Figures
from lightning_memsize.units import format_bytes

VERDICTS = {True: "fits", False: "does not fit", None: "cannot tell"}
VERDICT_STYLES = {True: "green", False: "red", None: "yellow"}
_COMFORTABLE_SHARE = 0.75


def justified_verdict(fits: bool | None, *, is_incomplete: bool) -> bool | None:
    """Return the verdict to show, which is None ("cannot tell") in place of a "fits" from incomplete figures.

    "Does not fit" stands, because whatever was not counted can only add memory.
    """
    if fits and is_incomplete:
        return None
    return fits


def verdict_of(estimate: Figures) -> bool | None:
    """Return the verdict to show for an estimate. A partial one never fits, even if the file it came from says so."""
    return justified_verdict(estimate.fits, is_incomplete=estimate.method == "partial")


def has_plenty_of_room(size_bytes: int, estimate: Figures) -> bool:
    """Return whether so much memory leaves enough of the budget that nobody needs the details."""
    return size_bytes <= _COMFORTABLE_SHARE * estimate.budget_bytes


def shortfall(estimate: Figures) -> str:
    """Return what the run needs, what the device has, and the difference, after the main cause if there is one."""
    if estimate.main_cause:
        return f"{estimate.main_cause} The run {needs_and_has(estimate)}."
    if estimate.batch_size is None:
        return f"The run {needs_and_has(estimate)}."
    return f"Batch size {estimate.batch_size} {needs_and_has(estimate)}."


def needs_and_has(estimate: Figures) -> str:
    """Return a clause without a subject, such as ``needs 12.0 GiB and has 22.0 GiB on L4, 10.0 GiB to spare``."""
    needs = format_bytes(estimate.required_bytes)
    has = format_bytes(estimate.budget_bytes)
    if estimate.unmodelled:
        return f"has {has} on {estimate.device}, and may need more or less than the {needs} that it would without that"

    verdict = verdict_of(estimate)
    if verdict is None:
        return f"needs {needs} for the part that is known and has {has} on {estimate.device}"

    difference = format_bytes(abs(estimate.required_bytes - estimate.budget_bytes))
    if verdict:
        return f"needs {needs} and has {has} on {estimate.device}, {difference} to spare"
    if estimate.method == "partial" or estimate.missing:
        return f"needs at least {needs} and has {has} on {estimate.device}, short by at least {difference}"
    return f"needs {needs} and has {has} on {estimate.device}, short by {difference}"


def run_settings(estimate: Figures) -> str:
    """Return the settings that an estimate is for, such as ``fit, batch size 8, accumulating 4, bf16-mixed, DDP``."""
    parts = [estimate.stage]
    if estimate.batch_size is not None:
        parts.append(f"batch size {estimate.batch_size}")
    if estimate.stage == "fit" and estimate.accumulate_grad_batches > 1:
        parts.append(f"accumulating {estimate.accumulate_grad_batches}")
    parts.append(estimate.precision)
    parts.append(estimate.strategy)
    return ", ".join(parts)


def heading_subject(*, is_partial: bool) -> str:
    """Return the words that come before "per device" in the heading of a report."""
    if is_partial:
        return "Partial estimate (see the notes)"
    return "Memory"


def label(key: str) -> str:
    """Return the printed name of a category of memory or of a term of the overhead."""
    if key == "nccl":
        return "NCCL"
    return key.replace("_", " ")


def format_count(count: int, units: str = "KMBT") -> str:
    """Return a count with three significant digits, such as ``124 M``. `units` has a letter for each power of 1000."""
    value = float(count)
    unit = ""
    # Each threshold is the value from which rounding would add a fourth digit.
    for larger_unit in units:
        if value < 999.5:
            break
        value /= 1000
        unit = larger_unit

    if not unit:
        return f"{value:.0f}"
    if value >= 99.95:
        return f"{value:.0f} {unit}"
    if value >= 9.995:
        return f"{value:.1f} {unit}"
    return f"{value:.2f} {unit}"


def format_shape(shape: tuple[int, ...]) -> str:
    """Return a tensor's shape as ``64x128x768``, or ``scalar`` if the tensor has no dimensions."""
    if not shape:
        return "scalar"
    return "x".join(map(str, shape))
