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

# A modest GPU, so that a forgotten --gpu errs towards "does not fit". It has bf16 and flash attention, as larger
# GPUs do, so the tensor figures hold for those too.
ASSUMED_GPU = "L4"
ASSUMED_GPU_NOTE = f"The script asks for a GPU and there is none here, so {ASSUMED_GPU} is assumed. Use --gpu."
# The prefixes of the environment variables with which a script may choose its GPU and configure its allocator.
_GPU_VARIABLE_PREFIXES = ("PYTORCH_", "CUDA_")


class Targets:
    """The devices of one run of the script: those that the user has named, and the GPUs that the script will find.

    It must be built in the command's own process, where `torch.cuda` still describes this machine.
    """

    def __init__(self, options: Options, names: list[str]) -> None:
        self.names = names
        """The devices as the user has named them. If the list is empty, the script chooses."""
        self.real_gpu_count = torch.cuda.device_count()
        self.named = [target_for(name) for name in names]
        """The target for each of the `names`."""

        self.wants_a_gpu: bool | None = None
        """Whether the first named device is a GPU, or None if no device was named."""
        if self.named:
            self.wants_a_gpu = self.named[0].gpu is not None

        self.shown_gpu = self._gpu_to_show()
        """The GPU that `torch.cuda` describes to the script. There is one even if the script finds none available."""
        self.shown_gpu_count = self._count_to_show(options)
        """How many such GPUs the script finds at its start."""

    def _gpu_to_show(self) -> Target:
        if self.wants_a_gpu:
            return self.named[0]
        if self.real_gpu_count > 0:
            return target_for("cuda:0")
        return target_for(ASSUMED_GPU)

    def _count_to_show(self, options: Options) -> int:
        if self.wants_a_gpu is None:
            return self.real_gpu_count
        if self.wants_a_gpu:
            return options.devices or 1
        return 0


def target_for(device: Device, resident_bytes: int = 0, local_ranks: int = 1) -> Target:
    """Describe a device as `resolve_target` does, in the command's process or in the script's.

    The script's process cannot ask about a GPU. It has the command's do that, under the script's environment variables.
    """
    if device == "cpu":
        return resolve_target(device, resident_bytes, local_ranks)
    variables = {name: value for name, value in os.environ.items() if name.startswith(_GPU_VARIABLE_PREFIXES)}
    return in_users_process(_resolve_with_variables, variables, device, resident_bytes, local_ranks)


def _resolve_with_variables(variables: dict[str, str], device: Device, resident_bytes: int, local_ranks: int) -> Target:
    try:
        with mock.patch.dict(os.environ, variables):
            return run_in_subprocess(partial(resolve_target, device, resident_bytes, local_ranks))
    except ValueError as error:
        raise CommandError(str(error)) from None


def distinct_devices(names: list[str]) -> list[str]:
    """Return the first name that is given for each device. "l4" and "NVIDIA L4" are one, as are "cuda" and "cuda:0"."""
    first_names: dict[object, str] = {}
    for name in names:
        plain_name = "".join(name.lower().split()).removesuffix(":0")
        first_names.setdefault(find_gpu(name) or plain_name, name)
    return list(first_names.values())
