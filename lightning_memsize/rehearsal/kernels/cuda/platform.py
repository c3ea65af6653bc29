"""Facts about the build of torch and the GPU that several CUDA rules share.

The rules assume the CUDA wheels for Linux, unless a function here says otherwise.
"""

import re

import torch

from lightning_memsize.rehearsal.kernels.registry import OpCall

WARP_SIZE = 32

_AMD_NAME = re.compile(r"\b(AMD|Radeon|Instinct|MI\d+)", re.IGNORECASE)


def is_rocm(call: OpCall) -> bool:
    """Return whether the target is an AMD GPU, going by this machine's build of torch or by the GPU's name.

    Such a GPU reports its architecture as a capability: gfx90a is 9.0, gfx942 is 9.4 and gfx1100 is 11.0.
    """
    if call.target.live and torch.version.hip:
        return True
    return _AMD_NAME.search(call.gpu.name) is not None


def has_flash_attention(call: OpCall) -> bool:
    """Return whether the build of torch that will run on the GPU has flash attention. The Windows wheels lack it."""
    runtime_version = torch.version.hip if is_rocm(call) else torch.version.cuda
    if not runtime_version:
        # A build that cannot run the GPU says nothing about the one that will.
        return True
    return torch.backends.cuda.is_flash_attention_available()


def must_be_deterministic() -> bool:
    """Return whether torch is set to refuse nondeterministic kernels, and not merely to warn of them."""
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
