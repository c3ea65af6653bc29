"""Noticing a prediction that the measured peaks do not bear out."""

from collections.abc import Mapping

from lightning_memsize.records.trace import HOOKS
from lightning_memsize.report.measured import error_pct
from lightning_memsize.result import Estimate
from lightning_memsize.units import MIB, format_bytes

_TOLERANCE = 0.1
_TRIVIAL_BYTES = 4 * MIB


def peaks_to_compare(estimate: Estimate, measured: Mapping[str, int]) -> tuple[int, int] | None:
    """The highest predicted and the highest measured figure, over the phases that have both."""
    phases = [phase for phase in estimate.phases if measured.get(phase)]
    if not phases:
        return None
    # A callback that is listed before ours runs within the measured step.
    planned = [*phases, HOOKS] if HOOKS in estimate.phases else phases
    return max(estimate.phases[phase] for phase in planned), max(measured[phase] for phase in phases)


def timing_bytes(estimate: Estimate | None) -> int:
    """What fast steps add to the peak, and the verdict covers: DDP's first buckets, until NCCL lets go of them."""
    is_ddp_on_a_gpu = estimate is not None and estimate.device != "cpu" and estimate.strategy.startswith("DDP")
    return estimate.breakdown["communication"] if estimate and is_ddp_on_a_gpu else 0


def misprediction(
    predicted_bytes: int, measured_bytes: int, *, for_worst_case: bool, late_bytes: int = 0
) -> str | None:
    excess_bytes = predicted_bytes - measured_bytes
    excess_bytes += min(late_bytes, max(-excess_bytes, 0))
    if abs(excess_bytes) <= max(_TRIVIAL_BYTES, _TOLERANCE * measured_bytes) or (for_worst_case and excess_bytes > 0):
        return None
    advice = (
        "The run needs less than planned, so a larger batch may fit."
        if excess_bytes > 0
        else "The run needs more than planned, so do not rely on the verdict. If batches vary in size, pass the "
        "largest as example_batch=."
    )
    return (
        f"The memory prediction was off by {error_pct(predicted_bytes, measured_bytes):+.0f}%: "
        f"{format_bytes(predicted_bytes)} predicted, {format_bytes(measured_bytes)} measured. {advice}"
    )
