"""The note on a real out-of-memory error: where it happened, its likely cause, and what to try."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_memsize._compat.gpu_state import GpuState, gpu_state, requested_bytes
from lightning_memsize._compat.out_of_memory import is_on_the_host
from lightning_memsize.inputs.devices import torch_version
from lightning_memsize.inputs.host_memory import host_memory
from lightning_memsize.inputs.live_gpu import allocator_config
from lightning_memsize.memory.allocator.settings import parse_settings
from lightning_memsize.result import Estimate
from lightning_memsize.units import format_bytes

# The share of the memory below which neither the allocator's cache nor another process is named as the cause. Any full
# GPU has a little in both, which would hold one more small tensor but no whole step.
_NOTABLE_SHARE = 0.05
_GENERAL_SHORTAGE_FIX = "a smaller batch with more accumulation, lower precision, or activation checkpointing"
_MOST_FIXES = 3
_MOST_SHAPES = 4


@dataclass(frozen=True)
class OomContext:
    """The state of the run when it ran out of memory."""

    phase: str
    rank: int
    step: int
    shapes: Sequence[tuple[int, ...]]
    """The shapes of the tensors of the batch."""
    measured: Mapping[str, int]
    """The highest peak of each phase so far."""
    estimate: Estimate | None
    """The estimate, if there is one for the device that ran out."""
    leak: str | None
    """The description of a leak, if memory had been growing."""
    world_size: int = 1
    oversized_batch_bytes: float | None = None
    """What the batch was predicted to need, if it is larger than planned and that is above the budget."""


class _Diagnosis(NamedTuple):
    """The two phrases that follow "Cause:" and "Try:" in the note."""

    cause: str
    fix: str


def explain_oom(error: BaseException, context: OomContext, device: torch.device) -> str:
    """Return the note to add to an out-of-memory error."""
    where = f"Out of memory in {context.phase}, on rank {context.rank} at step {context.step}"
    if context.shapes:
        shapes = ", ".join(str(list(shape)) for shape in context.shapes[:_MOST_SHAPES])
        where += f", with a batch of shape {shapes}"
    return "\n  ".join(
        [f"MemSize: {where}.", *_cause_and_fix(error, context, device), _predicted_and_measured(context)]
    )


def _cause_and_fix(error: BaseException, context: OomContext, device: torch.device) -> list[str]:
    """Return the lines on the cause and on what to try.

    What the allocator says of the last request comes only after what is known of the run: that request would look
    alike whatever has filled the device.
    """
    estimate = context.estimate
    if estimate is not None and estimate.main_cause and not is_on_the_host(error):
        return [f"Cause: {estimate.main_cause}"]
    if context.oversized_batch_bytes is not None:
        cause = f"this batch is larger than planned, and needs about {format_bytes(context.oversized_batch_bytes)}"
        lines = [f"Cause: {cause}.", 'Try: action="scale", which cuts such a batch, or a limit on the size of samples.']
    else:
        diagnosis = _diagnose(error, context, device)
        lines = [f"Cause: {diagnosis.cause}.", f"Try: {diagnosis.fix}."]
    if context.leak is not None:
        return [context.leak, *lines]
    return lines


def _predicted_and_measured(context: OomContext) -> str:
    measured = "nothing"
    if context.measured:
        measured = format_bytes(max(context.measured.values()))
    if context.estimate is None:
        return f"No peak was predicted for this device; measured {measured} before the failure."
    predicted = format_bytes(context.estimate.peak_bytes)
    if context.estimate.method == "partial":
        predicted = f"at least {predicted}"
    return f"Predicted a peak of {predicted}; measured {measured} before the failure."


def _diagnose(error: BaseException, context: OomContext, device: torch.device) -> _Diagnosis:
    message = " ".join(str(error).split())
    request_bytes = requested_bytes(message)
    shortage_fix = _shortage_fix(context.estimate)
    if is_on_the_host(error):
        available = format_bytes(host_memory().available_bytes)
        cause = f"shortage of host memory: {_request_clause(request_bytes)}, with {available} available"
        return _Diagnosis(cause, shortage_fix)

    state = gpu_state(message, device, context.world_size)
    if state is None:
        return _Diagnosis(f"shortage: {_request_clause(request_bytes)}", shortage_fix)
    # Meeting this one request would not help if the run goes on to need its predicted peak.
    needed_bytes = state.allocated_bytes + request_bytes
    if context.estimate is not None:
        needed_bytes = max(needed_bytes, context.estimate.peak_bytes)
    return _GpuFailure(state, request_bytes, needed_bytes, shortage_fix).diagnose()


def _shortage_fix(estimate: Estimate | None) -> str:
    """Return what to try when the run needs too much: the estimate's own advice, if it has any."""
    if estimate is None or not estimate.advice:
        return _GENERAL_SHORTAGE_FIX
    return "; or ".join(fix.setting for fix in estimate.advice[:_MOST_FIXES])


def _request_clause(request_bytes: int) -> str:
    """Return the words for the failed allocation. `requested_bytes` gives 0 if the error does not say its size."""
    if request_bytes:
        return f"{format_bytes(request_bytes)} more was asked for"
    return "an allocation failed"


class _GpuFailure:
    """An allocation that failed on a GPU, for which one of four causes is named.

    Another process is named if the run would have fitted without it. The allocator's cache is named if the run would
    have fitted in what it held and what was free: as fragmentation if the allocator itself failed, and as torch's cache
    if a library outside it did. Where both would have been enough, the one that holds more is named. Anything else is
    a plain shortage.
    """

    def __init__(self, state: GpuState, request_bytes: int, needed_bytes: int, shortage_fix: str) -> None:
        self._state = state
        self._request_bytes = request_bytes
        self._request = _request_clause(request_bytes)
        self._needed_bytes = needed_bytes
        self._shortage_fix = shortage_fix

        self._limit_bytes = state.allowed_bytes or state.total_bytes
        """The most that the allocator may hold, under the memory fraction if one is set."""
        reachable_bytes = state.reserved_bytes + state.free_bytes
        self._is_capped = self._limit_bytes < reachable_bytes
        """Whether the memory fraction stopped the allocator before the GPU was full."""
        self._usable_bytes = min(reachable_bytes, self._limit_bytes)
        """The most that the allocator could have held."""
        self._notable_bytes = _NOTABLE_SHARE * self._limit_bytes

    def diagnose(self) -> _Diagnosis:
        state = self._state
        lacking_bytes = self._needed_bytes - self._usable_bytes
        others_held_enough = state.others_at_most_bytes >= max(self._notable_bytes, lacking_bytes)
        could_be_others = others_held_enough and not self._is_capped
        could_be_cache = state.cached_bytes >= _NOTABLE_SHARE * self._usable_bytes and lacking_bytes <= 0
        cache_is_likelier = could_be_cache and state.cached_bytes > state.others_bytes

        if could_be_others and not cache_is_likelier:
            return self._another_process()
        if not could_be_cache:
            return self._shortage()
        # Only torch's allocator says how much was asked for.
        if self._request_bytes:
            return self._fragmentation()
        return self._unused_cache()

    def _another_process(self) -> _Diagnosis:
        # Without the driver's list of processes, only a range is known.
        bounds_bytes = sorted({self._state.others_bytes, self._state.others_at_most_bytes})
        held = " to ".join(map(format_bytes, bounds_bytes))
        cause = f"another process: {self._request}, and {held} of this GPU is in use outside this run"
        return _Diagnosis(cause, "nvidia-smi to find it, or another GPU")

    def _fragmentation(self) -> _Diagnosis:
        cached = format_bytes(self._state.cached_bytes)
        cause = f"fragmentation: {self._request}, and {cached} is reserved but free only in smaller pieces"
        padding = "padding batches to a few fixed shapes"
        if _can_turn_on_expandable_segments():
            return _Diagnosis(cause, f"PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True in a new process, or {padding}")
        return _Diagnosis(cause, f"{padding}; or {self._shortage_fix}")

    def _unused_cache(self) -> _Diagnosis:
        cached = format_bytes(self._state.cached_bytes)
        cause = f"torch's cache: {self._request} outside torch's allocator, which keeps {cached} reserved but unused"
        fix = "torch.cuda.set_per_process_memory_fraction(0.9), which leaves room for CUDA's libraries"
        return _Diagnosis(cause, fix)

    def _shortage(self) -> _Diagnosis:
        state = self._state
        free_bytes = max(0, self._usable_bytes - state.reserved_bytes)
        cause = f"shortage: {self._request}, with {format_bytes(free_bytes)} free"
        if self._is_capped:
            cause += f" under the memory fraction's limit of {format_bytes(self._limit_bytes)}"
            return _Diagnosis(cause, f"a higher memory fraction; or {self._shortage_fix}")
        if state.is_listed and state.outside_bytes >= 2 * self._notable_bytes:
            cause += f", and {format_bytes(state.outside_bytes)} held by this process outside torch's allocator"
        if state.others_bytes >= self._notable_bytes:
            cause += f"; the {format_bytes(state.others_bytes)} in use outside this run would not be enough either"
        return _Diagnosis(cause, self._shortage_fix)


def _can_turn_on_expandable_segments() -> bool:
    # torch ignores the setting on Windows.
    if sys.platform == "win32":
        return False
    config, _ = allocator_config(torch_version())
    return not parse_settings(config).expandable_segments
