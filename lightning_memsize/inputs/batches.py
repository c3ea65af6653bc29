"""Looking inside batches, samples and outputs, and changing how many samples a batch holds.

`_parts` alone decides what a container is, so every function here sees the same tensors.
"""

import copy
import dataclasses
import math
from collections import Counter, UserDict, deque
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from itertools import islice
from numbers import Number
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_memsize._compat.objects import attributes_of

Shapes = dict[tuple[Any, ...], tuple[int, ...]]

ENTER = object()
"""What a function for `map_parts` returns for a container whose parts it wants to see."""
_DEEPEST = 8
_LONGEST_READ = 32
_ARRAYS = (torch.Tensor, np.ndarray)
_ONLY_TENSORS = {torch.Tensor}
_SEQUENCES = (list, tuple, deque)
_SCALARS = (str, int, float, bytes, type(None), Number)
# They may refer to tensors, but those are no part of a batch.
_CLOSED = (*_ARRAYS, type, ModuleType, FunctionType, MethodType, torch.nn.Module, Dataset, DataLoader)


def _parts(value: Any, objects: bool = True) -> Mapping[Any, Any] | list[Any] | tuple[Any, ...] | deque[Any]:
    """What a container or dataclass holds and, with `objects`, any other object's attributes."""
    # isinstance would read `__class__`, which runs code on lazy proxies.
    kind = type(value)
    if issubclass(kind, _SEQUENCES) or issubclass(kind, Mapping):
        return value
    if issubclass(kind, _CLOSED) or issubclass(kind, _SCALARS):
        return ()
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
    return attributes_of(value) if objects else ()


def _leaves(value: Any, objects: bool, path: tuple[Any, ...], above: tuple[int, ...]) -> Iterator[tuple[Any, Any]]:
    """Each array, text and flat list, with the keys that lead to it. `above` stops cycles."""
    if issubclass(type(value), (*_ARRAYS, str, bytes)) or is_flat(value):
        yield path, value
    elif len(path) < _DEEPEST and id(value) not in above:
        parts, above = _parts(value, objects), (*above, id(value))
        for key, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
            if type(part) is torch.Tensor:
                yield (*path, key), part
            else:
                yield from _leaves(part, objects, (*path, key), above)


def is_flat(value: Any) -> bool:
    """Whether it is a list of token ids or of file names, or a vocabulary. Of a long one, only the ends are read."""
    kind = type(value)
    items: Any = value if issubclass(kind, _SEQUENCES) else value.values() if kind is dict else ()
    if not items or not issubclass(type(next(iter(items))), _SCALARS):
        return False
    if len(items) <= _LONGEST_READ:
        return kind is not dict and all(issubclass(type(item), _SCALARS) for item in items)
    return all(issubclass(type(item), _SCALARS) for item in (*islice(items, _LONGEST_READ), next(reversed(items))))


def tensors_in(value: Any, *, objects: bool = True) -> list[torch.Tensor]:
    """Its tensors, in order. Without `objects`, only containers and dataclasses are entered."""
    if type(value) is torch.Tensor:
        return [value]
    # The usual batches, which come here in every step.
    parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    if 0 < len(parts) <= _LONGEST_READ and set(map(type, parts)) == _ONLY_TENSORS:
        return list(parts)
    return [leaf for _, leaf in _leaves(value, objects, (), ()) if issubclass(type(leaf), torch.Tensor)]


def bytes_of(tensors: list[torch.Tensor]) -> int:
    """Of their own elements, whatever storage they are views of."""
    size_bytes = 0
    for tensor in tensors:
        size_bytes += tensor.numel() * tensor.element_size()
    return size_bytes


def tensor_bytes(batch: Any) -> int:
    return bytes_of(tensors_in(batch))


def tensor_shapes(batch: Any) -> list[tuple[int, ...]]:
    return [_shape(tensor) for tensor in tensors_in(batch)]


def has_dimension(batch: Any, size: int) -> bool:
    return any(size in shape for shape in tensor_shapes(batch))


def shapes_in(value: Any) -> Shapes:
    """The shape of everything in a sample or batch that has one, by where it is."""
    return {path: _shape(leaf) for path, leaf in _leaves(value, True, (), ())}


def _shape(leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, torch.Tensor) and leaf.is_nested:
        return (leaf.numel(),)
    return tuple(leaf.shape) if isinstance(leaf, _ARRAYS) else (len(leaf),)


def elements_in(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def batch_size_of(batch: Any) -> int | None:
    """The most common leading dimension among a batch's tensors."""
    if isinstance(graphs := getattr(batch, "num_graphs", None), int):
        return graphs
    if isinstance(batch, torch.nn.utils.rnn.PackedSequence):
        return None if batch.sorted_indices is None else len(batch.sorted_indices)
    if (count := listed_samples(batch)) is not None:
        return count
    sizes = Counter(tensor.shape[0] for tensor in tensors_in(batch) if tensor.dim())
    return sizes.most_common(1)[0][0] if sizes else None


def listed_samples(batch: Any) -> int | None:
    """The length of a batch that is not stacked, as a detector's list of images and list of target dicts is."""
    fields = list(batch.values()) if isinstance(batch, Mapping) else batch
    if not (isinstance(fields, list | tuple) and all(isinstance(field, list | tuple) and field for field in fields)):
        return None
    with_dicts = sum(all(isinstance(item, Mapping) for item in field) for field in fields)
    with_tensors = sum(all(isinstance(item, torch.Tensor) for item in field) for field in fields)
    return len(fields[0]) if with_dicts and with_tensors and len(set(map(len, fields))) == 1 else None


def map_arrays(value: Any, convert: Callable[[Any], Any] = lambda array: array) -> Any:
    """A copy with containers of its own, which may be popped from and padded, and each tensor or array converted."""
    return map_parts(value, lambda part: convert(part) if isinstance(part, _ARRAYS) else ENTER)


def on_host(value: Any) -> Any:
    """A copy whose tensors take no memory on a device."""
    return map_arrays(value, lambda array: array.cpu() if isinstance(array, torch.Tensor) else array)


def detached(value: Any) -> Any:
    """A copy whose tensors hold no graph."""
    return map_arrays(value, lambda array: array.detach() if isinstance(array, torch.Tensor) else array)


def extent_of(batch: Any) -> tuple[int, ...]:
    """The height and width of its images, or the length of its sequences of tokens. Nothing if it has neither."""
    tensors = [each for each in tensors_in(batch) if each.layout is torch.strided and not each.is_nested]
    fewest = 3 if listed_samples(batch) else 4
    if images := [each for each in tensors if each.dim() >= fewest and each.dtype is not torch.bool]:
        return tuple(max(images, key=torch.Tensor.numel).shape[-2:])
    tokens = [each.shape[1] for each in tensors if each.dim() == 2 and each.dtype in (torch.int64, torch.int32)]
    return (max(tokens),) if tokens and max(tokens) > 1 else ()


def stretched(batch: Any, ratio: Fraction) -> Any:
    """The batch with its extent multiplied. Masks and labels of the same extent follow."""
    if ratio == 1 or not (extent := extent_of(batch)):
        return batch

    def convert(array: Any) -> Any:
        if not isinstance(array, torch.Tensor) or array.dim() < 2:
            return array
        if len(extent) == 1:
            dimensions = [at for at in range(1, min(array.dim(), 3)) if array.shape[at] == extent[0]]
        else:
            dimensions = [-2, -1] if tuple(array.shape[-2:]) == extent or (array.dim() == 3 and is_listed) else []
        for at in dimensions:
            length = max(round(array.shape[at] * ratio), 1)
            array = array.index_select(at, torch.arange(length, device=array.device) * array.shape[at] // length)
        return array

    is_listed = listed_samples(batch) is not None
    return map_arrays(batch, convert)


def rows_of(batch: Any, size: int, rows: list[int] | slice) -> Any:
    """Some of a batch's `size` samples, and views for a slice. What has another first dimension stays as it is."""

    def convert(part: Any) -> Any:
        if isinstance(part, _ARRAYS):
            return part[rows] if part.ndim and len(part) == size else part
        if type(part) in (list, tuple) and len(part) == size and not are_fields(part, size, part is batch):
            return part[rows] if isinstance(rows, slice) else type(part)(part[row] for row in rows)
        return ENTER

    return map_parts(batch, convert)


def are_fields(parts: Any, size: int, outermost: bool) -> bool:
    """Tells the `[x, y]` of a batch of two from a list of two images."""
    return not is_flat(parts) and ((outermost and size <= 4) or all(batch_size_of(part) == size for part in parts))


def map_parts(value: Any, convert: Callable[[Any], Any], above: tuple[int, ...] = ()) -> Any:
    """What `convert` makes of the value or, if that is ENTER, the same kind of container of converted parts."""
    if (converted := convert(value)) is not ENTER:
        return converted
    if is_flat(value):
        return copy.copy(value)
    if len(above) >= _DEEPEST or id(value) in above:
        return value
    parts, above = _parts(value), (*above, id(value))
    if isinstance(value, _SEQUENCES):
        items = [map_parts(part, convert, above) for part in parts]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    is_dict = isinstance(value, dict | UserDict)
    # Other mappings, as graphs and TensorDicts have, keep sizes of their own. Objects with no array are not data.
    if not isinstance(parts, Mapping) or not (is_dict or dataclasses.is_dataclass(value) or _is_holder(value)):
        return value
    clone = copy.copy(value)
    for key, part in parts.items():
        (type(clone).__setitem__ if is_dict else object.__setattr__)(clone, key, map_parts(part, convert, above))
    return clone


def _is_holder(value: Any) -> bool:
    parts = (value, *attributes_of(value).values())
    if any(isinstance(part, Mapping) and not isinstance(part, dict | UserDict) for part in parts):
        return False
    return any(isinstance(leaf, _ARRAYS) for _, leaf in _leaves(value, True, (), ()))
