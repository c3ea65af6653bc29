"""The account of a real out-of-memory error."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from lightning_memsize.inputs.host_memory import host_memory
from lightning_memsize.result import Estimate
from lightning_memsize.units import GIB, KIB, MIB, format_bytes

# c10/core/impl/alloc_cpu.cpp, the CUDA runtime and its libraries, and aten/src/ATen/mps/MPSAllocator.mm.
_HOST = re.compile(r"DefaultCPUAllocator: (can't allocate memory|not enough memory)")
_DEVICE = re.compile(r"(CUDA|HIP|MPS backend)( error:)? out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED")
_SIZE = r"([\d.]+) (bytes|[KMG]i?B)"
_UNITS = {"b": 1, "K": KIB, "M": MIB, "G": GIB}
# A context with NCCL's buffers stays below this, so more outside the allocator points at someone else.
_OWN_OVERHEAD_BYTES = 2 * GIB
_SHORTAGE_FIX = "a smaller batch with more accumulation, lower precision, or activation checkpointing"


@dataclass(frozen=True)
class Scene:
    """Where the run was."""

    phase: str
    rank: int
    step: int
    shapes: Sequence[tuple[int, ...]]
    measured: Mapping[str, int]
    estimate: Estimate | None
    leak: str | None


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_HOST.search(str(error)) or _DEVICE.search(str(error)))


def account(error: BaseException, scene: Scene, device: torch.device) -> str:
    where = f"Out of memory in {scene.phase}, on rank {scene.rank} at step {scene.step}"
    if scene.shapes:
        where += ", with a batch of shape " + ", ".join(str(list(shape)) for shape in scene.shapes)
    cause, fix = _cause(error, device)
    if scene.estimate is not None and scene.estimate.advice and fix == _SHORTAGE_FIX:
        fix = "; or ".join(item.setting for item in scene.estimate.advice[:3])
    lines = [f"MemSize: {where}.", _comparison(scene), f"Cause: {cause}.", scene.leak, f"Try: {fix}."]
    return "\n  ".join(filter(None, lines))


def _comparison(scene: Scene) -> str:
    measured = format_bytes(max(scene.measured.values())) if scene.measured else "nothing"
    if scene.estimate is None:
        return f"No peak was predicted for this device; measured {measured} before the failure."
    bound = "at least " if scene.estimate.method == "partial" else ""
    return (
        f"Predicted a peak of {bound}{format_bytes(scene.estimate.peak_bytes)}; measured {measured} before the failure."
    )


def _cause(error: BaseException, device: torch.device) -> tuple[str, str]:
    text = str(error)
    request_bytes = _size(rf"[Tt]ried to allocate {_SIZE}", text)
    asked = f"{format_bytes(request_bytes)} more was asked for" if request_bytes else "an allocation failed"
    if isinstance(error, MemoryError) or _HOST.search(text):
        available = format_bytes(host_memory().available_bytes)
        return f"shortage of host memory: {asked}, with {available} available", _SHORTAGE_FIX
    state = _cuda_state(text, device)
    if state is None:
        return f"shortage: {asked}", _SHORTAGE_FIX
    free_bytes, cached_bytes, others_bytes = state
    if request_bytes and cached_bytes and cached_bytes + free_bytes >= request_bytes > free_bytes:
        return (
            f"fragmentation: {asked}, and {format_bytes(cached_bytes)} is reserved but free only in smaller pieces",
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or padding batches to a few fixed shapes",
        )
    if request_bytes > free_bytes and others_bytes and others_bytes + cached_bytes + free_bytes >= request_bytes:
        return (
            f"another process: {asked}, and {format_bytes(others_bytes)} of this GPU is in use outside this run",
            "nvidia-smi to find it, or another GPU",
        )
    return f"shortage: {asked}, with {format_bytes(free_bytes)} free", _SHORTAGE_FIX


def _cuda_state(text: str, device: torch.device) -> tuple[int, int, int] | None:
    """Bytes free to this process, cached, and used by others.

    They come from the message (c10/cuda/CUDACachingAllocator.cpp), which was written before the stack unwound.
    """
    total_bytes = _size(rf"total capac[it]+y of {_SIZE}", text)
    if not total_bytes:
        if device.type != "cuda" or not torch.cuda.is_available():
            return None
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        allocated_bytes = torch.cuda.memory_allocated(device)
        cached_bytes = torch.cuda.memory_reserved(device) - allocated_bytes
    else:
        free_bytes = _size(rf"of which {_SIZE} is free", text)
        allocated_bytes = _size(rf"{_SIZE} is allocated by PyTorch", text)
        cached_bytes = _size(rf"{_SIZE} is reserved by PyTorch but unallocated", text)
    reserved_bytes = allocated_bytes + cached_bytes
    own_bytes = _size(rf"this process has {_SIZE} memory in use", text)
    others_bytes = total_bytes - free_bytes - (own_bytes or reserved_bytes)
    if others_bytes < (256 * MIB if own_bytes else _OWN_OVERHEAD_BYTES):
        others_bytes = 0
    allowed_bytes = _size(rf"{_SIZE} allowed", text)
    if allowed_bytes and allowed_bytes - reserved_bytes < free_bytes:
        return max(0, allowed_bytes - reserved_bytes), cached_bytes, 0
    return free_bytes, cached_bytes, others_bytes


def _size(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    return round(float(match[1]) * _UNITS[match[2][0]]) if match else 0
