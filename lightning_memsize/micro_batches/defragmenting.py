"""The last resort before giving up on a micro-batch of one sample: moving long-lived tensors out of the way.

A gradient, an optimizer's moment or a cuBLAS workspace that was allocated in a gap of a large segment keeps that whole
segment from going back to the driver. So the tensors move to the host and back, and the cache is emptied in between.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_memsize._compat.torch_cuda import release_blas_workspaces
from lightning_memsize.inputs.host_memory import host_memory

# The copies must not be what makes the kernel kill the process.
_MOST_OF_THE_HOST = 0.25


def state_tensors_of(optimizers: Iterable[torch.optim.Optimizer]) -> list[Tensor]:
    """Return the state that may be moved. Other packages' kernels and CUDA graphs may remember its addresses."""
    tensors: list[Tensor] = []
    for optimizer in optimizers:
        is_torchs_own = type(optimizer).__module__.startswith("torch.optim.")
        is_capturable = any(group.get("capturable") for group in optimizer.param_groups)
        if is_torchs_own and not is_capturable:
            for state in optimizer.state.values():
                tensors += [value for value in state.values() if isinstance(value, Tensor)]
    return tensors


def defragment(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Give these tensors new memory on the GPU. Each stays the same object, with the same values.

    If another process takes the room meanwhile, this raises the out-of-memory error. The tensors that are not back by
    then are whole on the host, so that a checkpoint can still be saved.
    """
    movable = [tensor for tensor in dict.fromkeys(tensors) if _has_its_own_memory_on(tensor, device)]
    if sum(tensor.nbytes for tensor in movable) > _MOST_OF_THE_HOST * host_memory().available_bytes:
        return
    for tensor in movable:
        tensor.data = tensor.data.cpu()
    release_blas_workspaces()
    torch.cuda.empty_cache()
    for tensor in sorted(movable, key=lambda tensor: tensor.nbytes, reverse=True):
        tensor.data = tensor.data.to(device)


def _has_its_own_memory_on(tensor: Tensor, device: torch.device) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.requires_grad
    return is_plain and tensor.device == device and tensor.nbytes == tensor.untyped_storage().nbytes()
