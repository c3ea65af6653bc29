"""Noticing memory that is in use when training starts and that does not belong to the run."""

import torch
from lightning.pytorch import Trainer

from lightning_memsize.monitor.census import ddp_of, take_census
from lightning_memsize.monitor.diagnosis.checkpoints import NOTABLE_BYTES, NOTABLE_SHARE, forgotten_checkpoint_warning
from lightning_memsize.units import MIB, format_bytes

# The least unexplained memory on the run's own GPU that is worth a warning. The size is above that of cuBLAS's
# workspaces, which no census sees.
_NOTABLE_UNEXPLAINED_BYTES = 128 * MIB


def leftover_warnings(trainer: Trainer, used_bytes: int) -> list[str]:
    """Return the warnings about a forgotten checkpoint, memory on other GPUs, and unexplained memory on this one.

    `used_bytes` is the size of the tensors that the step is known to use although the module does not own them.
    """
    device = trainer.strategy.root_device
    checkpoint_warning = forgotten_checkpoint_warning(trainer, device)
    warnings = [checkpoint_warning]
    if device.type == "cuda":
        for index in range(torch.cuda.device_count()):
            if index != device.index:
                warnings.append(_other_gpu_warning(trainer, device, torch.device("cuda", index)))
        # A checkpoint would be reported a second time as unexplained memory.
        if checkpoint_warning is None:
            warnings.append(_unexplained_memory_warning(trainer, device, used_bytes))
    return [warning for warning in warnings if warning is not None]


def _other_gpu_warning(trainer: Trainer, device: torch.device, other_gpu: torch.device) -> str | None:
    # Reading a counter creates no context on that GPU.
    allocated_bytes = torch.cuda.memory_allocated(other_gpu.index)
    if allocated_bytes < NOTABLE_BYTES:
        return None
    # A module may place some of its own layers on another GPU.
    unexplained_bytes = allocated_bytes - take_census(trainer, other_gpu).total_bytes
    if unexplained_bytes < max(NOTABLE_BYTES, NOTABLE_SHARE * allocated_bytes):
        return None
    return (
        f"This process trains on {device} but also holds {format_bytes(unexplained_bytes)} on {other_gpu}. "
        'torch.load puts a checkpoint on the GPU that saved it: pass map_location="cpu".'
    )


def _unexplained_memory_warning(trainer: Trainer, device: torch.device, used_bytes: int) -> str | None:
    # Any wrapper but DDP may be a sharding engine, whose own flat buffers would look unexplained.
    is_wrapped = trainer.model is not trainer.lightning_module
    if is_wrapped and ddp_of(trainer) is None:
        return None
    counted_bytes = take_census(trainer, device).total_bytes
    unexplained_bytes = torch.cuda.memory_allocated(device) - counted_bytes - used_bytes
    if unexplained_bytes < max(_NOTABLE_UNEXPLAINED_BYTES, NOTABLE_SHARE * counted_bytes):
        return None
    return (
        f"{format_bytes(unexplained_bytes)} on {device} belongs to neither the model nor its optimizers. If it is "
        "an earlier model, a checkpoint or results that you are done with, `del` them before fit()."
    )
