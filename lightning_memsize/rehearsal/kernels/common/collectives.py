"""Functional collectives, as DTensor uses them. They answer as if every rank held what this one holds.

Follows torch/csrc/distributed/c10d/Functional.cpp.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_memsize._compat.torch_distributed import group_size
from lightning_memsize.rehearsal.kernels.registry import written_out


def _names(*names: str) -> list[str]:
    return [f"{namespace}::{name}" for namespace in ("_c10d_functional", "_c10d_functional_autograd") for name in names]


@written_out(
    "any", *_names("wait_tensor", "_wrap_tensor_autograd", "all_reduce_", "all_reduce_coalesced_", "broadcast_")
)
def in_place(tensors: Any, *args: Any) -> Any:
    return tensors


@written_out("any", *_names("all_reduce", "broadcast"))
def all_reduce(tensor: Tensor, *args: Any) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@written_out("any", *_names("all_gather_into_tensor"))
def all_gather(tensor: Tensor, ranks: int, group: Any) -> Tensor:
    return torch.cat([torch.atleast_1d(tensor.contiguous())] * ranks)


@written_out("any", *_names("reduce_scatter_tensor"))
def reduce_scatter(tensor: Tensor, reduction: str, ranks: int, group: Any) -> Tensor:
    return tensor.contiguous()[: len(tensor) // ranks].clone()


@written_out("any", *_names("all_to_all_single"))
def all_to_all(tensor: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if sum(received) == len(tensor) else tensor.new_empty(sum(received), *tensor.shape[1:])


@written_out("any", "_dtensor::shard_dim_alltoall")
def reshard(tensor: Tensor, gathered: int, sharded: int, group: Any) -> Tensor:
    sent = tensor.movedim(sharded, 0).contiguous()
    received = sent.clone().movedim(0, sharded)
    return torch.cat(received.chunk(group_size(group), sharded), gathered).contiguous()


def _each(rule: Callable[..., Tensor], tensors: list[Tensor], *args: Any) -> list[Tensor]:
    return [rule(tensor, *args) for tensor in tensors]


for _name, _rule in (
    ("all_reduce", all_reduce),
    ("all_gather_into_tensor", all_gather),
    ("reduce_scatter_tensor", reduce_scatter),
):
    written_out("any", *_names(f"{_name}_coalesced"))(functools.partial(_each, _rule))
