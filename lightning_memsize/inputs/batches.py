"""Looking inside batches, samples and outputs, and making changed copies of them.

A batch is a tree: containers and other objects, with tensors, arrays and texts at its leaves. `_leaves` reads such a
tree and `map_parts` rebuilds one, and the other functions build on those two. `_parts` alone decides what a container
is, so every function here sees the same tensors.
"""

import copy
import dataclasses
import math
from collections import Counter, UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from itertools import islice
from numbers import Number
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_memsize._compat.objects import attributes_of

KeyPath = tuple[Any, ...]
"""The keys, indices and attribute names that lead from the root of a batch to one of its parts."""
Shapes = dict[KeyPath, tuple[int, ...]]
"""The shape of each leaf of a batch or sample, by the path to that leaf."""

ENTER = object()
"""The value that a `convert` function returns to make `map_parts` descend into a container."""

_MAX_DEPTH = 8
# The most items of a container whose types are checked one by one.
_MOST_ITEMS_CHECKED = 32
# An outermost list of up to this length is taken for the fields of a batch, even if the batch has as many samples.
_MOST_OUTERMOST_FIELDS = 4

_ARRAYS = (torch.Tensor, np.ndarray)
_LEAVES = (*_ARRAYS, str, bytes)
_ONLY_TENSORS = {torch.Tensor}
_SEQUENCES = (list, tuple, deque)
_SCALARS = (str, int, float, bytes, type(None), Number)
# Objects of these types may refer to tensors, but such tensors are no part of a batch.
_NEVER_ENTERED = (*_ARRAYS, type, ModuleType, FunctionType, MethodType, torch.nn.Module, Dataset, DataLoader)


# Walking a batch.


def _parts(value: Any, objects: bool = True) -> Mapping[Any, Any] | list[Any] | tuple[Any, ...] | deque[Any]:
    """Return what a container or dataclass holds and, with `objects`, the attributes of any other object."""
    # isinstance would read `__class__`, which runs code on lazy proxies.
    kind = type(value)
    if issubclass(kind, _SEQUENCES) or issubclass(kind, Mapping):
        return value
    if issubclass(kind, _NEVER_ENTERED) or issubclass(kind, _SCALARS):
        return ()
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
    return attributes_of(value) if objects else ()


def _leaves(
    value: Any, objects: bool = True, path: KeyPath = (), ancestor_ids: tuple[int, ...] = ()
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each tensor, array, text and flat container, with the path to it. `ancestor_ids` ends cycles."""
    if issubclass(type(value), _LEAVES) or is_flat(value):
        yield path, value
        return
    if len(path) >= _MAX_DEPTH or id(value) in ancestor_ids:
        return
    parts = _parts(value, objects)
    ancestor_ids = (*ancestor_ids, id(value))
    keyed_parts = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
    for key, part in keyed_parts:
        if type(part) is torch.Tensor:
            yield (*path, key), part
        else:
            yield from _leaves(part, objects, (*path, key), ancestor_ids)


def is_flat(value: Any) -> bool:
    """Return whether a value holds only scalars, as a list of token ids or of file names, or a vocabulary, does.

    A long container is judged by its first items and its last. A short dict is never flat: its entries are fields.
    """
    kind = type(value)
    items: Any
    if issubclass(kind, _SEQUENCES):
        items = value
    elif kind is dict:
        items = value.values()
    else:
        return False
    if not items or not issubclass(type(next(iter(items))), _SCALARS):
        return False
    if len(items) > _MOST_ITEMS_CHECKED:
        items = (*islice(items, _MOST_ITEMS_CHECKED), next(reversed(items)))
    elif kind is dict:
        return False
    return all(issubclass(type(item), _SCALARS) for item in items)


def map_parts(value: Any, convert: Callable[[Any], Any], ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Return `convert(value)` or, if that is ENTER, a container of the same kind whose parts are mapped in turn.

    A value that cannot be rebuilt, lies too deep or contains itself is returned as it is.
    """
    converted = convert(value)
    if converted is not ENTER:
        return converted
    if is_flat(value):
        return copy.copy(value)
    if len(ancestor_ids) >= _MAX_DEPTH or id(value) in ancestor_ids:
        return value
    parts = _parts(value)
    ancestor_ids = (*ancestor_ids, id(value))

    if isinstance(value, _SEQUENCES):
        items = [map_parts(part, convert, ancestor_ids) for part in parts]
        if hasattr(value, "_fields"):  # A named tuple.
            return type(value)(*items)
        return type(value)(items)

    if not isinstance(parts, Mapping):
        return value
    is_dict = isinstance(value, dict | UserDict)
    if not (is_dict or dataclasses.is_dataclass(value) or _is_plain_data_object(value)):
        return value
    clone = copy.copy(value)
    for key, part in parts.items():
        if is_dict:
            clone[key] = map_parts(part, convert, ancestor_ids)
        else:
            object.__setattr__(clone, key, map_parts(part, convert, ancestor_ids))
    return clone


def _is_plain_data_object(value: Any) -> bool:
    """Return whether an object holds data, and can be rebuilt by assigning to the attributes of a copy.

    Mappings other than dicts, as graphs and TensorDicts have, keep sizes of their own. An object with no tensor or
    array is not data.
    """
    for part in (value, *attributes_of(value).values()):
        if isinstance(part, Mapping) and not isinstance(part, dict | UserDict):
            return False
    return any(isinstance(leaf, _ARRAYS) for _, leaf in _leaves(value))


# Tensors, shapes and sizes.


def tensors_in(value: Any, *, objects: bool = True) -> list[torch.Tensor]:
    """Return the tensors in a value, in order. Without `objects`, only containers and dataclasses are entered."""
    kind = type(value)
    if kind is torch.Tensor:
        return [value]
    # The usual batches, a dict or a list of tensors, come here in every step and so skip the general walk.
    if kind is dict or kind is list or kind is tuple:
        fields = value.values() if kind is dict else value
        if len(fields) <= _MOST_ITEMS_CHECKED and set(map(type, fields)) == _ONLY_TENSORS:
            return list(fields)
    return [leaf for _, leaf in _leaves(value, objects) if issubclass(type(leaf), torch.Tensor)]


def bytes_of(tensors: list[torch.Tensor]) -> int:
    """Return the size of the tensors' own elements, whatever storage the tensors are views of."""
    size_bytes = 0
    for tensor in tensors:
        size_bytes += tensor.numel() * tensor.element_size()
    return size_bytes


def tensor_bytes(batch: Any) -> int:
    """Return the size of the elements of all tensors in a batch."""
    return bytes_of(tensors_in(batch))


def tensor_shapes(batch: Any) -> list[tuple[int, ...]]:
    """Return the shape of each tensor in a batch, in the order of `tensors_in`."""
    return [_shape(tensor) for tensor in tensors_in(batch)]


def has_dimension(batch: Any, size: int) -> bool:
    """Return whether any dimension of any tensor in a batch has this size."""
    return any(size in shape for shape in tensor_shapes(batch))


def shapes_in(value: Any) -> Shapes:
    """Return the shape of each tensor, array, text and flat container in a sample or batch, by its path."""
    return {path: _shape(leaf) for path, leaf in _leaves(value)}


def _shape(leaf: Any) -> tuple[int, ...]:
    """Return a leaf's shape. A nested tensor, a text and a flat container count as having one dimension."""
    if isinstance(leaf, torch.Tensor) and leaf.is_nested:
        return (leaf.numel(),)
    if isinstance(leaf, _ARRAYS):
        return tuple(leaf.shape)
    return (len(leaf),)


def elements_in(shapes: Shapes) -> int:
    """Return the total number of elements in these shapes."""
    return sum(map(math.prod, shapes.values()))


# Counting samples.


def batch_size_of(batch: Any) -> int | None:
    """Return the number of samples in a batch, or None if nothing shows it.

    A batch of graphs, a PackedSequence and a batch of lists each have their own count. For any other batch the count is
    the most common first dimension among the tensors.
    """
    graph_count = getattr(batch, "num_graphs", None)
    if isinstance(graph_count, int):
        return graph_count
    if isinstance(batch, torch.nn.utils.rnn.PackedSequence):
        return None if batch.sorted_indices is None else len(batch.sorted_indices)
    listed_count = listed_sample_count(batch)
    if listed_count is not None:
        return listed_count
    first_dimensions = Counter(tensor.shape[0] for tensor in tensors_in(batch) if tensor.dim())
    if not first_dimensions:
        return None
    size, _ = first_dimensions.most_common(1)[0]
    return size


def listed_sample_count(batch: Any) -> int | None:
    """Return the number of samples in a batch that is like a detector's, and None for any other batch.

    Such a batch is not stacked. Its fields are lists of one length, among them one of tensors (the images) and one of
    dicts (the targets).
    """
    fields = list(batch.values()) if isinstance(batch, Mapping) else batch
    if not isinstance(fields, list | tuple):
        return None
    if not all(isinstance(field, list | tuple) and field for field in fields):
        return None
    has_list_of_dicts = any(_holds_only(field, Mapping) for field in fields)
    has_list_of_tensors = any(_holds_only(field, torch.Tensor) for field in fields)
    have_one_length = len(set(map(len, fields))) == 1
    if has_list_of_dicts and has_list_of_tensors and have_one_length:
        return len(fields[0])
    return None


def _holds_only(items: Iterable[Any], kind: type) -> bool:
    return all(isinstance(item, kind) for item in items)


def are_fields(items: Any, size: int, *, outermost: bool = False) -> bool:
    """Return whether a list of `size` items, in a batch of as many samples, holds fields and not samples.

    This tells the `[x, y]` of a batch of two from a list of two images. `outermost` says that the list is the batch.
    """
    if is_flat(items):
        return False
    if outermost and size <= _MOST_OUTERMOST_FIELDS:
        return True
    return all(batch_size_of(item) == size for item in items)


# Changed copies.


def map_arrays(value: Any, convert: Callable[[Any], Any] = lambda array: array) -> Any:
    """Return a copy with each tensor or array converted. The containers are new, so they may be popped or padded."""
    return map_parts(value, lambda part: convert(part) if isinstance(part, _ARRAYS) else ENTER)


def on_host(value: Any) -> Any:
    """Return a copy whose tensors take no memory on a device."""
    return map_arrays(value, lambda array: array.cpu() if isinstance(array, torch.Tensor) else array)


def detached(value: Any) -> Any:
    """Return a copy whose tensors hold no graph."""
    return map_arrays(value, lambda array: array.detach() if isinstance(array, torch.Tensor) else array)


def rows_of(batch: Any, size: int, rows: list[int] | slice) -> Any:
    """Return some of a batch's `size` samples. A slice gives views, and a part of another length stays as it is."""

    def convert(part: Any) -> Any:
        if isinstance(part, _ARRAYS):
            has_rows = part.ndim > 0 and len(part) == size
            return part[rows] if has_rows else part
        is_list_of_that_size = type(part) in (list, tuple) and len(part) == size
        if is_list_of_that_size and not are_fields(part, size, outermost=part is batch):
            return items_at(part, rows)
        return ENTER

    return map_parts(batch, convert)


def items_at(items: Any, rows: list[int] | slice) -> Any:
    """Return these rows of a list or tuple, in a container of the same type."""
    if isinstance(rows, slice):
        return items[rows]
    return type(items)(items[row] for row in rows)


def extent_of(batch: Any) -> tuple[int, ...]:
    """Return the height and width of a batch's largest images, or else the length of its longest token sequences.

    The result is empty if the batch has neither.
    """
    tensors = [tensor for tensor in tensors_in(batch) if tensor.layout is torch.strided and not tensor.is_nested]

    # Images that come in a list have no dimension for the batch.
    image_dimensions = 3 if listed_sample_count(batch) else 4
    images = [tensor for tensor in tensors if tensor.dim() >= image_dimensions and tensor.dtype is not torch.bool]
    if images:
        largest = max(images, key=torch.Tensor.numel)
        return tuple(largest.shape[-2:])

    token_ids = [tensor for tensor in tensors if tensor.dim() == 2 and tensor.dtype in (torch.int64, torch.int32)]
    length = max((tensor.shape[1] for tensor in token_ids), default=0)
    return (length,) if length > 1 else ()


def stretched(batch: Any, ratio: Fraction) -> Any:
    """Return the batch with its `extent_of` multiplied by the ratio. Masks and labels of the same extent follow."""
    if ratio == 1:
        return batch
    extent = extent_of(batch)
    if not extent:
        return batch
    is_listed = listed_sample_count(batch) is not None

    def convert(array: Any) -> Any:
        if isinstance(array, torch.Tensor):
            for dimension in _dimensions_to_stretch(array, extent, is_listed=is_listed):
                array = _resampled(array, dimension, ratio)
        return array

    return map_arrays(batch, convert)


def _dimensions_to_stretch(tensor: torch.Tensor, extent: tuple[int, ...], *, is_listed: bool) -> list[int]:
    """Return the dimensions of a tensor that go with the batch's sequence length, or with its height and width."""
    if tensor.dim() < 2:
        return []
    if len(extent) == 1:
        # An attention mask may have the length in both of the two dimensions after the batch's.
        candidates = range(1, min(tensor.dim(), 3))
        return [dimension for dimension in candidates if tensor.shape[dimension] == extent[0]]
    has_the_extent = tuple(tensor.shape[-2:]) == extent
    is_listed_image = is_listed and tensor.dim() == 3  # Each image in a list has a size of its own.
    return [-2, -1] if has_the_extent or is_listed_image else []


def _resampled(tensor: torch.Tensor, dimension: int, ratio: Fraction) -> torch.Tensor:
    """Return the tensor with one dimension multiplied by the ratio, by repeating or dropping evenly spaced entries."""
    old_length = tensor.shape[dimension]
    new_length = max(round(old_length * ratio), 1)
    indices = torch.arange(new_length, device=tensor.device) * old_length // new_length
    return tensor.index_select(dimension, indices)
