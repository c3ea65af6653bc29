"""Looking inside batches and samples, and changing how many samples a batch holds."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping
from numbers import Number
from typing import Any

import numpy as np
import torch

from lightning_memsize.batches import batch_size_of, tensors_in

_DEEPEST = 8


def tensor_bytes(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch, objects=True))


def tensor_shapes(batch: Any) -> list[tuple[int, ...]]:
    return [shapes_in(tensor)[()] for tensor in tensors_in(batch, objects=True)]


def has_dimension(batch: Any, size: int) -> bool:
    return any(size in shape for shape in tensor_shapes(batch))


def shapes_in(value: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], tuple[int, ...]]:
    """The shape of everything in a sample or batch that has one, by where it is."""
    if isinstance(value, torch.Tensor) and value.is_nested:
        return {path: (value.numel(),)}
    if isinstance(value, torch.Tensor | np.ndarray):
        return {path: tuple(value.shape)}
    if isinstance(value, str | bytes) or _is_flat(value):
        return {path: (len(value),)}
    parts = _parts(value) if len(path) < _DEEPEST else ()
    return {place: shape for key, part in parts for place, shape in shapes_in(part, (*path, key)).items()}


def elements_in(shapes: Mapping[Any, tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes.values()))


def own_containers(sample: Any, own_array: Callable[[Any], Any] | None = None) -> Any:
    """A copy that may be popped from and padded in place. Without `own_array`, tensors and arrays are shared."""
    if own_array is not None and isinstance(sample, torch.Tensor | np.ndarray):
        return own_array(sample)
    if _is_flat(sample):
        return copy.copy(sample)
    return _rebuilt(sample, lambda part: own_containers(part, own_array))


def rebatch(batch: Any, size: int, new_size: int) -> Any:
    """A batch of `size` samples cut or repeated to `new_size`. What has another first dimension stays as it is."""
    if new_size == size:
        return batch
    rows = [index % size for index in range(new_size)]

    def convert(part: Any) -> Any:
        if isinstance(part, torch.Tensor | np.ndarray):
            return part[rows] if part.ndim and len(part) == size else part
        if type(part) in (list, tuple) and len(part) == size and not _are_fields(part, size, part is batch):
            return type(part)(part[row] for row in rows)
        return part if _is_flat(part) else _rebuilt(part, convert)

    return convert(batch)


def _are_fields(parts: Any, size: int, outermost: bool) -> bool:
    """Tells the `[x, y]` of a batch of two from a list of two images."""
    return not _is_flat(parts) and ((outermost and size <= 4) or all(batch_size_of(part) == size for part in parts))


def _is_flat(value: Any) -> bool:
    """A list of token ids or of file names."""
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(_is_scalar, (*value[:8], value[-1])))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Number | str)


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    # Lightning moves any object with a `to` method, such as a graph or a list of images.
    if hasattr(value, "to") and hasattr(value, "__dict__") and not isinstance(value, torch.nn.Module | type):
        return list(vars(value).items())
    return []


def _rebuilt(value: Any, convert: Callable[[Any], Any]) -> Any:
    """The same kind of container, with `convert` applied to each part."""
    if isinstance(value, list | tuple):
        parts = [convert(part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, dict | UserDict):
        mapping: MutableMapping[Any, Any] = copy.copy(value)
        for key, part in value.items():
            mapping[key] = convert(part)
        return mapping
    if isinstance(value, torch.Tensor | Mapping) or not (fields := _parts(value)):
        return value
    clone = copy.copy(value)
    for name, part in fields:
        object.__setattr__(clone, name, part if isinstance(part, Mapping) and hasattr(value, "to") else convert(part))
    return clone
