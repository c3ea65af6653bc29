"""This module turns what users pass as ``device=`` into a Target, and ``budget=`` into a number of bytes.

A device is either one of this machine, such as "cpu" or "cuda:1", whose target is live and has the memory that is free
now, or a GPU that is named or described, which is taken to be empty.
"""

import gc
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lightning_memsize._compat.torch_cuda import cudnn_version
from lightning_memsize.gpus import GPU, find_gpu, named_gpu, spec_of
from lightning_memsize.inputs.host_memory import host_memory, shared_memory_bytes
from lightning_memsize.inputs.live_gpu import allocator_config, free_and_total_bytes, is_integrated
from lightning_memsize.isolation.sealed import run_in_subprocess
from lightning_memsize.memory.allocator.settings import config_from, parse_settings
from lightning_memsize.records.target import UNLISTED_ADDRESS, GpuSpec, Host, Segment, SegmentBlock, Target
from lightning_memsize.units import Budget, Share, format_bytes

Device = str | torch.device | GPU

_LOCAL_DEVICE = re.compile(r"(?P<kind>cpu|cuda|mps)(?:\s*:\s*(?P<number>[0-9]+))?")
# A collection takes a tenth of a second or more, and less memory than this is well within the safety margin.
_NOTABLE_GARBAGE_SHARE = 0.005


class _LocalDevice(NamedTuple):
    """A device of this machine, such as "cuda:1"."""

    kind: str
    number: int | None


def _parse_local(device: Device) -> _LocalDevice | None:
    """Return the device of this machine that the user has asked for, or None if they have not asked for one."""
    if isinstance(device, GPU):
        return None
    match = _LOCAL_DEVICE.fullmatch(str(device).strip().lower())
    if match is None:
        return None
    number = None if match["number"] is None else int(match["number"])
    return _LocalDevice(match["kind"], number)


def check_device(device: object) -> None:
    """Raise TypeError or ValueError if the value names no device. CUDA is not touched."""
    if not isinstance(device, Device):
        raise TypeError(
            f'device={device!r} is not a device. Use "cpu", "cuda:0", "mps", a name such as "A100-80GB", '
            "or a lightning_memsize.GPU."
        )
    if not isinstance(device, GPU) and _parse_local(device) is None:
        # This raises for a name that is not in the table of GPUs.
        named_gpu(str(device))


def resolve_target(device: Device, resident_bytes: int = 0, local_ranks: int = 1) -> Target:
    """Describe a device as it is now.

    `resident_bytes` are this run's tensors that are already in host memory. The estimate counts them, so the CPU's
    budget gets them back. `local_ranks` processes of the run share this machine's RAM.
    """
    check_device(device)
    if isinstance(device, GPU):
        return planned(spec_of(device))
    local = _parse_local(device)
    if local is None:
        return _named_gpu_target(str(device))

    if local.kind == "cuda":
        target = _live_gpu_target(local.number, resident_bytes)
    elif local.kind == "mps":
        target = _mps_target(resident_bytes)
    else:
        target = _cpu_target(resident_bytes, local_ranks)
    # The resident tensors count as free, because they either leave the host or are counted again by the estimate.
    free_bytes = host_memory().available_bytes + resident_bytes * local_ranks
    return replace(target, host=Host(free_bytes, shared_memory_bytes(), local_ranks))


def resolve_budget(budget: Budget | None, target: Target) -> int:
    """Return a budget in bytes. A share is one of the device's total memory, and None is all that is free."""
    if budget is None:
        return target.free_bytes
    if isinstance(budget, Share):
        budget_bytes = int(budget.fraction * target.total_bytes)
    else:
        budget_bytes = budget
    # No budget gives a run more of a live GPU than is free.
    if target.live and target.gpu is not None:
        return min(budget_bytes, target.free_bytes)
    return budget_bytes


def gpu_index_of(device: Device, module: torch.nn.Module) -> int:
    """Return the index of the GPU that was asked about, or else that of the module's weights, or the current one."""
    local = _parse_local(device)
    if local is not None and local.number is not None:
        return local.number
    for weight in module.parameters():
        if weight.is_cuda:
            return weight.device.index
    if torch.cuda.is_initialized():
        return torch.cuda.current_device()
    return 0


def torch_version() -> tuple[int, int]:
    """Return the major and minor version of the installed torch."""
    major, minor = re.findall(r"\d+", torch.__version__)[:2]
    return int(major), int(minor)


# The CPU and Apple's GPU.


def _cpu_target(resident_bytes: int, local_ranks: int) -> Target:
    memory = host_memory()
    free_bytes = min(memory.available_bytes // local_ranks + resident_bytes, memory.total_bytes)
    notes: tuple[str, ...] = ()
    if local_ranks > 1:
        notes = (f"The {local_ranks} processes on this machine share its free memory equally.",)
    return Target("cpu", "cpu", memory.total_bytes, free_bytes, torch_version=torch_version(), notes=notes)


def _mps_target(resident_bytes: int) -> Target:
    if not torch.backends.mps.is_available():
        raise ValueError('device="mps" needs a Mac whose GPU torch can use, and this machine has none. Use "cpu".')
    limit_bytes = torch.mps.recommended_max_memory()
    # The allocator refuses to go beyond this share of the limit. A share of zero switches that off.
    ratio = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", "0"))
    allowed_bytes = int(limit_bytes * ratio) if 0 < ratio < 1 else limit_bytes
    held_bytes = torch.mps.current_allocated_memory()
    cached_bytes = torch.mps.driver_allocated_memory() - held_bytes
    # The GPU's memory is the host's, and the weights leave the host as they move.
    free_bytes = min(allowed_bytes - held_bytes, host_memory().available_bytes + cached_bytes + resident_bytes)
    return Target("mps", "mps", limit_bytes, max(free_bytes, 0), torch_version=torch_version())


# A GPU that is named or described.


def _named_gpu_target(name: str) -> Target:
    """Return the target for a name in the table of GPUs. If this machine has such a GPU, its properties are used."""
    listed_gpu = named_gpu(name)
    count = torch.cuda.device_count()
    installed_gpus = run_in_subprocess(lambda: [_gpu_at(index) for index in range(count)])
    for index, gpu in enumerate(installed_gpus):
        if find_gpu(gpu.name) == listed_gpu:
            return planned(gpu, f"The card's properties are those of cuda:{index}, taken as empty.")
    if listed_gpu.name == "V100-16GB" and "16" not in name:
        return planned(listed_gpu, 'V100 is taken as the 16 GB card; the other is "V100-32GB".')
    return planned(listed_gpu)


def planned(gpu: GpuSpec, *notes: str) -> Target:
    """Return the target for an empty GPU of this kind, with the allocator settings of this process's environment."""
    config, config_notes = config_from(os.environ, torch_version())
    return Target(
        kind="cuda",
        name=gpu.name,
        total_bytes=gpu.total_bytes,
        free_bytes=int(gpu.total_bytes * parse_settings(config).memory_fraction),
        gpu=gpu,
        live=False,
        allocator_config=config,
        torch_version=torch_version(),
        cudnn_version=cudnn_version(),
        notes=(*notes, *config_notes),
    )


# A GPU of this machine.


def _live_gpu_target(requested_index: int | None, resident_bytes: int) -> Target:
    """Return the target for the GPU at this index, or for the current one."""
    index = _existing_gpu_index(requested_index)
    gpu = _gpu_at(index)
    config, notes = allocator_config(torch_version())
    if torch.version.hip:
        notes.append("This is a ROCm device, estimated by CUDA's rules: kernels and workspaces may differ.")

    # An earlier run's model, as of the last trial of a search, may only be waiting for the garbage collector.
    if torch.cuda.memory_allocated(index) > _NOTABLE_GARBAGE_SHARE * gpu.total_bytes:
        gc.collect()

    # What this process has reserved is the run's to use. The estimate counts the tensors in it, from `segments`.
    driver_free_bytes, driver_total_bytes = free_and_total_bytes(index)
    free_bytes = driver_free_bytes + torch.cuda.memory_reserved(index)
    if is_integrated(index):
        # The weights leave the host as they move to the GPU.
        free_bytes = min(free_bytes + resident_bytes, driver_total_bytes)
    outside_bytes = driver_total_bytes - free_bytes
    allowed_bytes = int(torch.cuda.get_per_process_memory_fraction(index) * gpu.total_bytes)
    if allowed_bytes < free_bytes:
        free_bytes = allowed_bytes
        notes.append(f"The memory fraction limits this process to {format_bytes(allowed_bytes)}.")
    return Target(
        kind="cuda",
        name=gpu.name,
        total_bytes=gpu.total_bytes,
        free_bytes=free_bytes,
        gpu=gpu,
        allocator_config=config,
        torch_version=torch_version(),
        cudnn_version=cudnn_version(),
        notes=tuple(notes),
        segments=_segments_in_use(index),
        cache_bytes=getattr(torch.cuda.get_device_properties(index), "L2_cache_size", 0),
        outside_bytes=outside_bytes,
        has_nccl=_has_nccl_communicator(),
        is_integrated=is_integrated(index),
    )


def _existing_gpu_index(index: int | None) -> int:
    """Return the index, or the current device's for None. Raise ValueError if this machine has no such GPU."""
    if not torch.cuda.is_available():
        raise ValueError(
            'device="cuda" means a GPU of this machine, and torch finds none. '
            'To plan for one, name the GPU, as in device="A100-80GB" or device="RTX 4090".'
        )
    if index is None:
        index = torch.cuda.current_device()
    count = torch.cuda.device_count()
    if index >= count:
        raise ValueError(f'device="cuda:{index}" does not exist: the last GPU that torch sees is "cuda:{count - 1}".')
    return index


def _gpu_at(index: int) -> GpuSpec:
    properties = torch.cuda.get_device_properties(index)
    capability = (properties.major, properties.minor)
    return GpuSpec(properties.name, properties.total_memory, capability, properties.multi_processor_count)


def _has_nccl_communicator() -> bool:
    """Return whether the ranks use NCCL. Lightning's barriers around `setup` make the communicator before planning."""
    has_process_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return has_process_group and "nccl" in torch.distributed.get_backend()


def _segments_in_use(index: int) -> tuple[Segment, ...]:
    """Return the allocator's segments on this GPU in which the process has tensors."""
    allocated_bytes = torch.cuda.memory_allocated(index)
    if allocated_bytes == 0:
        return ()
    if torch.cuda.get_allocator_backend() != "native":
        # Another backend has no snapshot, so one made-up block stands for all that is allocated.
        block = SegmentBlock(UNLISTED_ADDRESS, size_bytes=allocated_bytes, requested_bytes=allocated_bytes)
        return (Segment(stream=0, is_fixed=False, blocks=(block,)),)
    segments = []
    for entry in torch.cuda.memory_snapshot():
        if entry["device"] == index and entry["active_size"] > 0:
            segments.append(_segment_of(entry))
    return tuple(segments)


def _segment_of(entry: Mapping[str, Any]) -> Segment:
    """Return the record for one entry of `torch.cuda.memory_snapshot()`."""
    blocks = []
    address = entry["address"]
    for block in entry["blocks"]:
        requested_bytes = 0 if block["state"] == "inactive" else block["requested_size"]
        blocks.append(SegmentBlock(address, block["size"], requested_bytes))
        address += block["size"]
    is_fixed = entry["segment_type"] == "large" and not entry["is_expandable"]
    return Segment(entry["stream"], is_fixed, tuple(blocks))
