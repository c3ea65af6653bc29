"""Private torch names for what a forked process can still do."""

import torch

from lightning_memsize._compat.torch_cuda import has_driver


def is_bad_fork() -> bool:
    """Whether the parent had started CUDA's driver or autograd's threads. No public call tells without raising."""
    # The flag is also set where asking for a GPU found none.
    if torch.cuda._is_in_bad_fork() and has_driver():
        return True
    try:
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device="cpu", requires_grad=True).backward()
    except RuntimeError:
        return True
    return False
