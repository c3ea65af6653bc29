"""What a module takes of this machine's RAM before its run starts."""

import torch

from lightning_memsize._compat.torch_tensors import inner_tensors
from lightning_memsize.rehearsal.tracing.hollow import is_hollow


def bytes_on_host(module: torch.nn.Module) -> int:
    """Return the size of the module's weights and buffers that are in this machine's RAM."""
    tensors = [*module.parameters(), *module.buffers()]
    built = [tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
    parts = [part for tensor in built for part in inner_tensors(tensor)]
    return sum(part.nbytes for part in parts if part.is_cpu and not is_hollow(part))
