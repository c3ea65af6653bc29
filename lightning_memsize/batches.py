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
    if (count := _listed_samples(batch)) is not None:
        return count
    sizes = Counter(tensor.shape[0] for tensor in tensors_in(batch, objects=True) if tensor.dim())
    return sizes.most_common(1)[0][0] if sizes else None


def _listed_samples(batch: Any) -> int | None:
    """The length of a batch that is not stacked, as a detector's list of images and list of target dicts is."""
    fields = list(batch.values()) if isinstance(batch, Mapping) else batch
    if not (isinstance(fields, list | tuple) and all(isinstance(field, list | tuple) and field for field in fields)):
        return None
    with_dicts = sum(all(isinstance(item, Mapping) for item in field) for field in fields)
    with_tensors = sum(all(isinstance(item, torch.Tensor) for item in field) for field in fields)
    return len(fields[0]) if with_dicts and with_tensors and len(set(map(len, fields))) == 1 else None
