"""Looking inside batches and outputs, whatever holds their tensors."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

_DEEPEST = 8


def tensors_in(value: Any, *, objects: bool = False, depth: int = 0) -> list[torch.Tensor]:
    """Tensors in nested containers and dataclasses and, with `objects`, among any object's attributes."""
    if isinstance(value, torch.Tensor):
        return [value]
    if depth > _DEEPEST or value is None or isinstance(value, str | int | float | type | torch.nn.Module):
        return []
    if isinstance(value, Mapping):
        items = list(value.values())
    elif isinstance(value, list | tuple):
        items = list(value)
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        items = list(getattr(value, "__dict__", {}).values()) if objects else []
    return [tensor for item in items for tensor in tensors_in(item, objects=objects, depth=depth + 1)]


def batch_size_of(batch: Any) -> int | None:
    """The most common leading dimension among a batch's tensors."""
    if isinstance(graphs := getattr(batch, "num_graphs", None), int):
        return graphs
    if isinstance(batch, torch.nn.utils.rnn.PackedSequence):
        return None if batch.sorted_indices is None else len(batch.sorted_indices)
    sizes = Counter(tensor.shape[0] for tensor in tensors_in(batch, objects=True) if tensor.dim())
    return sizes.most_common(1)[0][0] if sizes else None
