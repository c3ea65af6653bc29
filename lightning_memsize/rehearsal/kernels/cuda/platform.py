"""What the build of torch behind a GPU has, where that is not what the CUDA wheels for Linux have."""

import re

import torch

from lightning_memsize.rehearsal.kernels.registry import OpCall

_AMD = re.compile(r"\b(AMD|Radeon|Instinct|MI\d+)", re.IGNORECASE)


def is_rocm(call: OpCall) -> bool:
    """A ROCm card reports its architecture as a capability: gfx90a is 9.0, gfx942 is 9.4 and gfx1100 is 11.0."""
    return bool((call.target.live and torch.version.hip) or _AMD.search(call.gpu.name))


def has_flash_attention(call: OpCall) -> bool:
    """The wheels for Windows lack it. A build that cannot run the card says nothing about the one that will."""
    runs_gpu = torch.version.hip if is_rocm(call) else torch.version.cuda
    return not runs_gpu or torch.backends.cuda.is_flash_attention_available()


def must_be_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
