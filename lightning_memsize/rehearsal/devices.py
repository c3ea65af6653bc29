"""The device that a rehearsal shows to the step, and the one that the real run takes."""

import torch

from lightning_memsize.isolation.forking import is_apart
from lightning_memsize.records.job import Job
from lightning_memsize.tracing.device_mode import STAND_IN


def run_device(job: Job) -> torch.device:
    """Where tensors that the step leaves in caches must go."""
    device = torch.device(job.run_device)
    # The others cannot take the place of a CPU tensor's data.
    return device if device.type in ("cuda", "mps", "xpu") and not is_apart() else torch.device("cpu")


def visible_device(job: Job) -> torch.device:
    """The device that hollow tensors claim to be on."""
    real = run_device(job)
    if not job.target.card:
        return torch.device("cpu") if real.type == "cpu" else STAND_IN
    if real.type == "cuda" and real.index is not None:
        return real
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
