"""The account of a real out-of-memory error."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from lightning_memsize._compat.gpu_state import GpuState, gpu_state, requested_bytes
from lightning_memsize._compat.out_of_memory import is_on_the_host
from lightning_memsize.inputs.devices import torch_version
from lightning_memsize.inputs.host_memory import host_memory
from lightning_memsize.memory.allocator.settings import config_from, parse_settings
from lightning_memsize.result import Estimate
from lightning_memsize.units import format_bytes

# Any full card has a little in the cache and with others, which would hold one more small tensor and no whole step.
_NOTABLE_SHARE = 0.05
_SHORTAGE_FIX = "a smaller batch with more accumulation, lower precision, or activation checkpointing"


@dataclass(frozen=True)
class OomContext:
    """Where the run was."""

    phase: str
    rank: int
    step: int
    shapes: Sequence[tuple[int, ...]]
    measured: Mapping[str, int]
    estimate: Estimate | None
    leak: str | None
    ranks: int = 1


def account(error: BaseException, scene: OomContext, device: torch.device) -> str:
    where = f"Out of memory in {scene.phase}, on rank {scene.rank} at step {scene.step}"
    if scene.shapes:
        where += ", with a batch of shape " + ", ".join(str(list(shape)) for shape in scene.shapes)
    cause, fix = _cause(error, scene, device)
    if scene.estimate is not None and scene.estimate.advice:
        fix = fix.replace(_SHORTAGE_FIX, "; or ".join(item.setting for item in scene.estimate.advice[:3]))
    lines = [f"MemSize: {where}.", _comparison(scene), f"Cause: {cause}.", scene.leak, f"Try: {fix}."]
    return "\n  ".join(filter(None, lines))


def _comparison(scene: OomContext) -> str:
    measured = format_bytes(max(scene.measured.values())) if scene.measured else "nothing"
    if scene.estimate is None:
        return f"No peak was predicted for this device; measured {measured} before the failure."
    bound = "at least " if scene.estimate.method == "partial" else ""
    return (
        f"Predicted a peak of {bound}{format_bytes(scene.estimate.peak_bytes)}; measured {measured} before the failure."
    )


def _cause(error: BaseException, scene: OomContext, device: torch.device) -> tuple[str, str]:
    text = " ".join(str(error).split())
    request_bytes = requested_bytes(text)
    asked = f"{format_bytes(request_bytes)} more was asked for" if request_bytes else "an allocation failed"
    if is_on_the_host(error):
        available = format_bytes(host_memory().available_bytes)
        return f"shortage of host memory: {asked}, with {available} available", _SHORTAGE_FIX
    state = gpu_state(text, device, scene.ranks)
    if state is None:
        return f"shortage: {asked}", _SHORTAGE_FIX
    # The run needs this much, whatever became of this request.
    need_bytes = max(state.allocated_bytes + request_bytes, scene.estimate.peak_bytes if scene.estimate else 0)
    return _on_gpu(state, request_bytes, need_bytes, asked)


def _on_gpu(state: GpuState, request_bytes: int, need_bytes: int, asked: str) -> tuple[str, str]:
    room_bytes = state.reserved_bytes + state.free_bytes
    limit_bytes = state.allowed_bytes or state.total_bytes
    is_capped = limit_bytes < room_bytes
    room_bytes = min(room_bytes, limit_bytes)
    notable_bytes = _NOTABLE_SHARE * limit_bytes
    by_others = not is_capped and state.others_at_most_bytes >= max(notable_bytes, need_bytes - room_bytes)
    by_cache = state.cached_bytes >= _NOTABLE_SHARE * room_bytes and need_bytes <= room_bytes
    if by_others and not (by_cache and state.cached_bytes > state.others_bytes):
        held = " to ".join(map(format_bytes, sorted({state.others_bytes, state.others_at_most_bytes})))
        cause = f"another process: {asked}, and {held} of this GPU is in use outside this run"
        return cause, "nvidia-smi to find it, or another GPU"
    cached = format_bytes(state.cached_bytes)
    if by_cache and request_bytes:
        return f"fragmentation: {asked}, and {cached} is reserved but free only in smaller pieces", _against_pieces()
    if by_cache:
        cause = f"torch's cache: {asked} outside torch's allocator, which keeps {cached} reserved but unused"
        return cause, "torch.cuda.set_per_process_memory_fraction(0.9), which leaves room for CUDA's libraries"
    cause = f"shortage: {asked}, with {format_bytes(max(0, room_bytes - state.reserved_bytes))} free"
    if is_capped:
        cause += f" under the memory fraction's limit of {format_bytes(limit_bytes)}"
        return cause, f"a higher memory fraction; or {_SHORTAGE_FIX}"
    if state.is_listed and state.outside_bytes >= 2 * notable_bytes:
        cause += f", and {format_bytes(state.outside_bytes)} held by this process outside torch's allocator"
    if state.others_bytes >= notable_bytes:
        cause += f"; the {format_bytes(state.others_bytes)} in use outside this run would not be enough either"
    return cause, _SHORTAGE_FIX


def _against_pieces() -> str:
    padding = "padding batches to a few fixed shapes"
    config, _ = config_from(os.environ, torch_version(), rocm=bool(torch.version.hip))
    # torch ignores the setting on Windows.
    if sys.platform == "win32" or parse_settings(config).expandable_segments:
        return f"{padding}; or {_SHORTAGE_FIX}"
    return f"PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or {padding}"
