"""The devices that the command plans for, and the GPU that the script is shown meanwhile."""

import os
from functools import partial
from unittest import mock

import torch

from lightning_memsize.cli.options import CommandError, Options
from lightning_memsize.gpus import find_gpu
from lightning_memsize.inputs.devices import Device, resolve_target
from lightning_memsize.isolation.channel import in_users_process
from lightning_memsize.isolation.sealed import run_in_subprocess
from lightning_memsize.records.target import Target

# A modest card, so that a forgotten --gpu errs towards "does not fit". It has bf16 and flash attention, as larger
# cards do, so the tensor figures hold for those too.
ASSUMED_GPU = "L4"
ASSUMED = f"The script asks for a GPU and there is none here, so {ASSUMED_GPU} is assumed. Use --gpu."
# The variables with which a script may choose its GPU and configure its allocator.
_GPU_SETTINGS = ("PYTORCH_", "CUDA_")


class Targets:
    """Build it in the command's own process, where `torch.cuda` still describes this machine."""

    def __init__(self, options: Options, names: list[str]) -> None:
        self.names = names
        self.real_gpus = torch.cuda.device_count()
        self.named = [resolved(name) for name in self.names]
        self.wants_a_gpu = bool(self.named[0].gpu) if self.named else None
        """None leaves it to the script."""
        self.shown = self.named[0] if self.wants_a_gpu else resolved("cuda:0" if self.real_gpus else ASSUMED_GPU)
        self.shown_count = self.real_gpus if not self.named else (options.devices or 1) * bool(self.wants_a_gpu)


def resolved(device: Device, resident_bytes: int = 0, local_ranks: int = 1) -> Target:
    """Describe a device. The script's process cannot ask about a GPU, so it has the command's own do that."""
    if device == "cpu":
        return resolve_target(device, resident_bytes, local_ranks)
    settings = {name: value for name, value in os.environ.items() if name.startswith(_GPU_SETTINGS)}
    return in_users_process(_resolved_with, settings, device, resident_bytes, local_ranks)


def _resolved_with(settings: dict[str, str], device: Device, resident_bytes: int, local_ranks: int) -> Target:
    try:
        with mock.patch.dict(os.environ, settings):
            return run_in_subprocess(partial(resolve_target, device, resident_bytes, local_ranks))
    except ValueError as error:
        raise CommandError(str(error)) from None


def distinct(names: list[str]) -> list[str]:
    """The first spelling of each device."""
    spellings: dict[object, str] = {}
    for name in names:
        spellings.setdefault(find_gpu(name) or "".join(name.lower().split()).removesuffix(":0"), name)
    return list(spellings.values())
