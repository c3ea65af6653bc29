"""What the callback says on a device that it has neither rules nor a meter for, such as a TPU."""

import torch


def is_supported(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda", "mps")


def unsupported(device: torch.device, *, plans_for_another: bool = False) -> str:
    if plans_for_another:
        return f"Memory is not measured on {device.type} devices; the run goes on."
    return (
        f"Memory is neither estimated nor measured on {device.type} devices; the run goes on unchanged. "
        'To plan this run for a GPU, pass one, as in device="A100-80GB".'
    )
