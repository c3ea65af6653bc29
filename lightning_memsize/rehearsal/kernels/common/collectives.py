"""Functional collectives, as DTensor uses them. Each answers as if every rank held what this rank holds.

Follows torch/csrc/distributed/c10d/Functional.cpp.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_memsize._compat.torch_distributed import group_size
from lightning_memsize.rehearsal.kernels.registry import SubstituteRule, substitute


def _collective(*names: str) -> Callable[[SubstituteRule], SubstituteRule]:
    """Register a substitute for these collectives, in both of the namespaces that torch has for them."""
    plain = [f"_c10d_functional::{name}" for name in names]
    differentiable = [f"_c10d_functional_autograd::{name}" for name in names]
    return substitute("any", *plain, *differentiable)


@_collective("wait_tensor", "_wrap_tensor_autograd", "all_reduce_", "all_reduce_coalesced_", "broadcast_")
def in_place(tensors: Any, *args: Any) -> Any:
    """These ops allocate nothing, and return the tensor or the list that they were given."""
    return tensors


@_collective("all_reduce", "broadcast")
def all_reduce(tensor: Tensor, *args: Any) -> Tensor:
    """The collective runs in place on a contiguous copy."""
    return tensor.clone(memory_format=torch.contiguous_format)


@_collective("all_gather_into_tensor")
def all_gather(tensor: Tensor, ranks: int, group: Any) -> Tensor:
    """Return the tensor once for each rank, joined along the first dimension."""
    shard = torch.atleast_1d(tensor.contiguous())
    return torch.cat([shard] * ranks)


@_collective("reduce_scatter_tensor")
def reduce_scatter(tensor: Tensor, reduction: str, ranks: int, group: Any) -> Tensor:
    """Return a copy of the first rank's shard."""
    shard_length = len(tensor) // ranks
    return tensor.contiguous()[:shard_length].clone()


@_collective("all_to_all_single")
def all_to_all(tensor: Tensor, received_lengths: list[int], sent_lengths: list[int], group: Any) -> Tensor:
    """Return the rows that this rank receives. They have the values of the rows sent only if there are as many."""
    tensor = tensor.contiguous()
    received_rows = sum(received_lengths)
    if received_rows == len(tensor):
        return tensor.clone()
    return tensor.new_empty(received_rows, *tensor.shape[1:])


@substitute("any", "_dtensor::shard_dim_alltoall")
def reshard(tensor: Tensor, gather_dim: int, shard_dim: int, group: Any) -> Tensor:
    """Turn a shard along `gather_dim` into a shard along `shard_dim`, through buffers to send and to receive."""
    sent = tensor.movedim(shard_dim, 0).contiguous()
    received = sent.clone().movedim(0, shard_dim)
    chunks = received.chunk(group_size(group), shard_dim)
    return torch.cat(chunks, gather_dim).contiguous()


@_collective("all_reduce_coalesced")
def all_reduce_coalesced(tensors: list[Tensor], *args: Any) -> list[Tensor]:
    return [all_reduce(tensor, *args) for tensor in tensors]


@_collective("all_gather_into_tensor_coalesced")
def all_gather_coalesced(tensors: list[Tensor], *args: Any) -> list[Tensor]:
    return [all_gather(tensor, *args) for tensor in tensors]


@_collective("reduce_scatter_tensor_coalesced")
def reduce_scatter_coalesced(tensors: list[Tensor], *args: Any) -> list[Tensor]:
    return [reduce_scatter(tensor, *args) for tensor in tensors]
