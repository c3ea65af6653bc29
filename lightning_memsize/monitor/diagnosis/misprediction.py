"""Noticing a prediction that the measured peaks do not bear out."""

from collections.abc import Mapping
from typing import NamedTuple

from lightning_memsize.records.figures import COMPILE
from lightning_memsize.records.trace import HOOKS
from lightning_memsize.report.measured import error_pct
from lightning_memsize.result import Estimate
from lightning_memsize.units import MIB, format_bytes

# An error is worth a warning only if it is above both this share of the measured peak and this size.
_TOLERATED_SHARE = 0.1
_TOLERATED_BYTES = 4 * MIB


class Comparison(NamedTuple):
    """The highest predicted and the highest measured peak."""

    predicted_bytes: int
    measured_bytes: int


def compare_peaks(estimate: Estimate, measured: Mapping[str, int]) -> Comparison | None:
    """Return the highest peaks over the phases that were both predicted and measured, or None if there are none."""
    phases = [phase for phase in estimate.phases if measured.get(phase)]
    if not phases:
        return None
    predicted_bytes = max(estimate.phases[phase] for phase in phases)
    # The hooks of a callback that is listed before ours run within the measured step.
    if HOOKS in estimate.phases:
        predicted_bytes = max(predicted_bytes, estimate.phases[HOOKS])
    return Comparison(predicted_bytes, max(measured[phase] for phase in phases))


def misprediction_warning(estimate: Estimate, comparison: Comparison, *, for_worst_case: bool) -> str | None:
    """Return the warning that the prediction was off, if it was.

    With `for_worst_case`, the estimate is for the largest of batches that vary, and may well be too high for the first.
    """
    # The eager figures of a compiled step are not meant to match its peaks.
    if COMPILE in estimate.overhead:
        return None

    predicted_bytes, measured_bytes = comparison
    tolerated_bytes = max(_TOLERATED_BYTES, _TOLERATED_SHARE * measured_bytes)
    is_too_high = predicted_bytes - measured_bytes > tolerated_bytes
    is_too_low = measured_bytes - predicted_bytes - _late_bucket_bytes(estimate) > tolerated_bytes
    if is_too_high and not for_worst_case:
        advice = "The run needs less than planned, so a larger batch may fit."
    elif is_too_low:
        advice = (
            "The run needs more than planned, so do not rely on the verdict. If batches vary in size, pass the "
            "largest as example_batch=."
        )
    else:
        return None
    return (
        f"The memory prediction was off by {error_pct(predicted_bytes, measured_bytes):+.0f}%: "
        f"{format_bytes(predicted_bytes)} predicted, {format_bytes(measured_bytes)} measured. {advice}"
    )


def _late_bucket_bytes(estimate: Estimate) -> int:
    """Return how far a measured peak may exceed the prediction by timing alone, which the verdict already covers.

    When steps are fast, NCCL still holds DDP's first buckets after DDP has made their replacements.
    """
    is_ddp_on_a_gpu = estimate.device != "cpu" and estimate.strategy.startswith("DDP")
    if is_ddp_on_a_gpu:
        return estimate.breakdown["communication"]
    return 0
