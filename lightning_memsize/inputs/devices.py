"""From what users pass as ``device=`` and ``budget=`` to a Target and a number of bytes."""

import os
import re
import sys
from dataclasses import replace
from itertools import accumulate

import torch

from lightning_memsize.gpus import GPU, find_gpu, named_gpu, spec_of
from lightning_memsize.inputs.host_memory import host_memory, shared_memory_bytes
from lightning_memsize.isolation.sealed import run_in_subprocess
from lightning_memsize.memory.allocator.settings import config_from, parse_settings
from lightning_memsize.records.target import GpuSpec, Host, Segment, SegmentBlock, Target
from lightning_memsize.units import Budget, Share, format_bytes

Device = str | torch.device | GPU

_LOCAL = re.compile(r"(cpu|cuda|mps)(?:\s*:\s*([0-9]+))?")


def check_device(device: object) -> None:
    """Refuse what names no device, without touching CUDA."""
    if not isinstance(device, Device):
        raise TypeError(
            f'device={device!r} is not a device. Use "cpu", "cuda:0", "mps", a name such as "A100-80GB", '
            "or a lightning_memsize.GPU."
        )
    if not isinstance(device, GPU) and _local(device) is None:
        named_gpu(str(device))


def resolve_target(device: Device, resident_bytes: int = 0, local_ranks: int = 1) -> Target:
    """Describe a device as it is now.

    `resident_bytes` are this run's tensors that are already in host memory. The estimate counts them, so the CPU's
    budget gets them back. `local_ranks` processes of the run share this machine's RAM.
    """
    check_device(device)
    if isinstance(device, GPU):
        return planned(spec_of(device))
    local = _local(device)
    if local is None:
        return _named(str(device))
    if local[1] == "cuda":
        target = _live(None if local[2] is None else int(local[2]))
    else:
        target = _mps() if local[1] == "mps" else _cpu(resident_bytes, local_ranks)
    # The weights leave the host, or are counted again.
    free_bytes = host_memory().available_bytes + resident_bytes * local_ranks
    return replace(target, host=Host(free_bytes, shared_memory_bytes(), local_ranks))


def resolve_budget(budget: Budget | None, target: Target) -> int:
    if budget is None:
        return target.free_bytes
    budget_bytes = int(budget.fraction * target.total_bytes) if isinstance(budget, Share) else budget
    # No budget gives a run more of a live GPU than is free.
    return min(budget_bytes, target.free_bytes) if target.live and target.gpu else budget_bytes


def _local(device: str | torch.device) -> re.Match[str] | None:
    return _LOCAL.fullmatch(str(device).strip().lower())


def gpu_index_of(device: Device, module: torch.nn.Module) -> int:
    """The number of the GPU that was asked about, or else that of the module's weights, or else the current one."""
    local = None if isinstance(device, GPU) else _local(device)
    if local and local[2]:
        return int(local[2])
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return next((weight.device.index for weight in module.parameters() if weight.is_cuda), current)


def torch_version() -> tuple[int, int]:
    major, minor = re.findall(r"\d+", torch.__version__)[:2]
    return int(major), int(minor)


def _cpu(resident_bytes: int, local_ranks: int) -> Target:
    memory = host_memory()
    free_bytes = min(memory.available_bytes // local_ranks + resident_bytes, memory.total_bytes)
    notes = (f"The {local_ranks} processes on this machine share its free memory equally.",) if local_ranks > 1 else ()
    return Target("cpu", "cpu", memory.total_bytes, free_bytes, torch_version=torch_version(), notes=notes)


def _mps() -> Target:
    if not torch.backends.mps.is_available():
        raise ValueError('device="mps" needs a Mac whose GPU torch can use, and this machine has none. Use "cpu".')
    limit_bytes = torch.mps.recommended_max_memory()
    return Target("mps", "mps", limit_bytes, limit_bytes, torch_version=torch_version())


def _named(name: str) -> Target:
    listed = named_gpu(name)
    count = torch.cuda.device_count()
    for index, gpu in enumerate(run_in_subprocess(lambda: list(map(_gpu_at, range(count))))):
        if find_gpu(gpu.name) == listed:
            return planned(gpu, f"The card's properties are those of cuda:{index}, taken as empty.")
    if listed.name == "V100-16GB" and "16" not in name:
        return planned(listed, 'V100 is taken as the 16 GB card; the other is "V100-32GB".')
    return planned(listed)


def planned(gpu: GpuSpec, *notes: str) -> Target:
    config, config_notes = config_from(os.environ, torch_version())
    return Target(
        "cuda",
        gpu.name,
        gpu.total_bytes,
        int(gpu.total_bytes * parse_settings(config).memory_fraction),
        gpu,
        live=False,
        allocator_config=config,
        torch_version=torch_version(),
        notes=(*notes, *config_notes),
    )


def _live(index: int | None) -> Target:
    if not torch.cuda.is_available():
        raise ValueError(
            'device="cuda" means a GPU of this machine, and torch finds none. '
            'To plan for one, name the GPU, as in device="A100-80GB" or device="RTX 4090".'
        )
    index = torch.cuda.current_device() if index is None else index
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f'device="cuda:{index}" does not exist: the last GPU that torch sees is "cuda:{count - 1}".')
    gpu = _gpu_at(index)
    config, notes = config_from(os.environ, torch_version(), rocm=bool(torch.version.hip))
    if sys.platform == "win32" and parse_settings(config).expandable_segments:
        # c10/cuda/CUDAAllocatorConfig.h turns it off where the driver API is not built in.
        config = config.rstrip(", ") + ",expandable_segments:False"
        notes.append("torch ignores expandable_segments on Windows, and so does this estimate.")
    if torch.version.hip:
        notes.append("This is a ROCm device, estimated by CUDA's rules: kernels and workspaces may differ.")
    free_bytes = torch.cuda.mem_get_info(index)[0] + torch.cuda.memory_reserved(index)
    allowed_bytes = int(torch.cuda.get_per_process_memory_fraction(index) * gpu.total_bytes)
    if allowed_bytes < free_bytes:
        notes.append(f"The memory fraction limits this process to {format_bytes(allowed_bytes)}.")
    return Target(
        "cuda",
        gpu.name,
        gpu.total_bytes,
        min(free_bytes, allowed_bytes),
        gpu,
        allocator_config=config,
        torch_version=torch_version(),
        notes=tuple(notes),
        segments=_segments_in_use(index) if torch.cuda.memory_allocated(index) else (),
        cache_bytes=getattr(torch.cuda.get_device_properties(index), "L2_cache_size", 0),
        has_nccl=torch.distributed.is_available() and torch.distributed.is_initialized() and _uses_nccl(),
    )


def _uses_nccl() -> bool:
    """Lightning's barriers around `setup` have made the communicator by the time that a run is planned."""
    return "nccl" in torch.distributed.get_backend()


def _segments_in_use(index: int) -> tuple[Segment, ...]:
    if torch.cuda.get_allocator_backend() != "native":
        return (Segment(0, False, (SegmentBlock(0, *[torch.cuda.memory_allocated(index)] * 2),)),)
    segments = []
    for segment in torch.cuda.memory_snapshot():
        if segment["device"] == index and segment["active_size"]:
            blocks = segment["blocks"]
            addresses = accumulate((block["size"] for block in blocks), initial=segment["address"])
            pieces = tuple(
                SegmentBlock(address, block["size"], 0 if block["state"] == "inactive" else block["requested_size"])
                for address, block in zip(addresses, blocks, strict=False)
            )
            is_fixed = segment["segment_type"] == "large" and not segment["is_expandable"]
            segments.append(Segment(segment["stream"], is_fixed, pieces))
    return tuple(segments)


def _gpu_at(index: int) -> GpuSpec:
    properties = torch.cuda.get_device_properties(index)
    capability = (properties.major, properties.minor)
    return GpuSpec(properties.name, properties.total_memory, capability, properties.multi_processor_count)
