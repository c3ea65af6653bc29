"""Ops on sparse COO tensors, such as the gradients of `Embedding(sparse=True)`.

A sparse tensor here is a real one over hollow indices and values, so its memory is that of its two parts.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from lightning_memsize.rehearsal.isolation import Untraceable
from lightning_memsize.rehearsal.plans import OpInfo

if TYPE_CHECKING:
    from lightning_memsize.rehearsal.recorder import Recorder

aten = torch.ops.aten

# They read or set only the tensor's description.
_DESCRIPTIVE = {
    *("_nnz", "sparse_dim", "dense_dim", "_dimI", "_dimV", "is_coalesced", "_coalesced_"),
    "_sparse_coo_tensor_with_dims_and_tensors",
}


def run(recorder: Recorder, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if info.base_name in _DESCRIPTIVE:
        return info.op(*args, **kwargs)
    raise Untraceable("this op is not modelled for sparse tensors")
