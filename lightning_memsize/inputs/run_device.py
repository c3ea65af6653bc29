"""Where a module is likely to run after `estimate()`, which has no Trainer to ask."""

import torch

from lightning_memsize.inputs.devices import Device
from lightning_memsize.records.target import Target


def likely_device(device: Device, target: Target, module: torch.nn.Module) -> str:
    """The device that was asked about or, for a named card, the module's or the one that a Trainer would pick."""
    if target.live:
        return "".join(str(device).lower().split()) if target.kind == "cuda" else target.kind
    for weight in module.parameters():
        if weight.device.type in ("cuda", "mps"):
            return str(weight.device)
    return "mps" if torch.backends.mps.is_available() else "cuda" if torch.cuda.device_count() else "cpu"
