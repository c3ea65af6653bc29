"""Private torch names for what a forked process can still do."""

import torch


def is_bad_fork() -> bool:
    """Whether the parent had started CUDA's driver or autograd's threads. No public call tells without raising."""
    if torch.cuda._is_in_bad_fork():
        return True
    try:
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device="cpu", requires_grad=True).backward()
    except RuntimeError:
        return True
    return False
