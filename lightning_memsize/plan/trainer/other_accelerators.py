"""This module has what the callback says on a device for which it has neither rules nor a meter, such as a TPU."""

import torch


def is_supported(device: torch.device) -> bool:
    """Return whether memory can be estimated and measured on this kind of device."""
    return device.type in ("cpu", "cuda", "mps")


def not_measured(device: torch.device) -> str:
    """Return the warning for a run on an unsupported device that is planned for another, which the user has named."""
    return f"Memory is not measured on {device.type} devices; the run goes on."


def neither_estimated_nor_measured(device: torch.device) -> str:
    """Return the warning for a run on an unsupported device when the user has named no other to plan for."""
    return (
        f"Memory is neither estimated nor measured on {device.type} devices; the run goes on unchanged. "
        'To plan this run for a GPU, pass one, as in device="A100-80GB".'
    )
