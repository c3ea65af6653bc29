"""Moving long-lived tensors out of the way, when the gaps beside them make micro-batches smaller or make one fail.

A gradient, an optimizer's moment or a cuBLAS workspace that was allocated in a free block of a large segment keeps that
whole segment from going back to the driver. So the tensors move to the host and back, and the cache is emptied in
between.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_memsize._compat.torch_cuda import release_blas_workspaces
from lightning_memsize.inputs.host_memory import host_memory

# The share of the host's free memory that the copies may take. They must not make the kernel kill the process.
_MOST_HOST_SHARE = 0.25


def movable_state_of(optimizers: Iterable[torch.optim.Optimizer]) -> list[Tensor]:
    """Return the optimizers' state that may be moved. Other packages' kernels and CUDA graphs may keep addresses."""
    tensors: list[Tensor] = []
    for optimizer in optimizers:
        is_from_torch = type(optimizer).__module__.startswith("torch.optim.")
        is_capturable = any(group.get("capturable") for group in optimizer.param_groups)
        if is_from_torch and not is_capturable:
            for state in optimizer.state.values():
                tensors += [value for value in state.values() if isinstance(value, Tensor)]
    return tensors


def defragment(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Give these tensors new memory on the GPU. Each stays the same object, with the same values.

    Nothing is moved if the host has too little memory to spare, or if a CUDA graph may have recorded the addresses. If
    another process takes the GPU's memory meanwhile, this raises the out-of-memory error. The tensors that are not back
    by then are whole on the host, so that a checkpoint can still be saved.
    """
    movable = [tensor for tensor in dict.fromkeys(tensors) if _has_its_own_memory_on(tensor, device)]
    movable_bytes = sum(tensor.nbytes for tensor in movable)
    if movable_bytes > _MOST_HOST_SHARE * host_memory().available_bytes or _may_have_cuda_graphs():
        return
    for tensor in movable:
        tensor.data = tensor.data.cpu()
    release_blas_workspaces()
    torch.cuda.empty_cache()
    for tensor in sorted(movable, key=lambda tensor: tensor.nbytes, reverse=True):
        tensor.data = tensor.data.to(device)


def _may_have_cuda_graphs() -> bool:
    """Return whether the allocator has a private pool, as each captured graph does. Only the native one can tell."""
    if torch.cuda.get_allocator_backend() != "native":
        return True
    return any(tuple(segment["segment_pool_id"]) != (0, 0) for segment in torch.cuda.memory_snapshot())


def _has_its_own_memory_on(tensor: Tensor, device: torch.device) -> bool:
    """Return whether this is an ordinary tensor on the device that fills its storage, unlike a slice of a buffer."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.requires_grad
    if not is_plain or tensor.device != device:
        return False
    return tensor.nbytes == tensor.untyped_storage().nbytes()
