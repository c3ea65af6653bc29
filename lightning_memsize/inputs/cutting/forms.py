"""Finding the samples in a batch, and taking some of them."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from lightning_memsize._compat.classes import is_a
from lightning_memsize.inputs.batches import (
    ENTER,
    are_fields,
    batch_size_of,
    has_dimension,
    is_flat,
    listed_samples,
    map_parts,
    rows_of,
    tensors_in,
)
from lightning_memsize.records.step_plan import BatchForm, SampleSizes

Rows = slice | list[int]
_LISTS = (list, tuple)
# Without the loader's size to go by, a shorter list is taken for the fields of a batch and not for its samples.
_FEWEST_SAMPLES = 5


def form_of(batch: Any, expected: int | None) -> BatchForm | None:
    """Return how the batch holds its samples, or None if it cannot be cut. `expected` is the loader's batch size."""
    order: tuple[BatchForm, ...] = ("listed",) if listed_samples(batch) else ("stacked", "listed", "samples")
    sizes = {form: size for form in order if (size := size_in(batch, form)) and can_be_cut(batch, form, size)}
    if "listed" in sizes and sizes["listed"] == sizes.get("stacked") and _lists_samples(batch, sizes["listed"]):
        del sizes["stacked"]
    if matching := [form for form, size in sizes.items() if size == expected]:
        return matching[0]
    if expected is not None and has_dimension(batch, expected):
        return None  # The samples are in a later dimension, or several loaders have different sizes.
    if sizes.get("samples", _FEWEST_SAMPLES) < _FEWEST_SAMPLES:
        del sizes["samples"]
    return next(iter(sizes), None)


def size_in(batch: Any, form: BatchForm) -> int | None:
    """Return the number of samples that the batch has if it is of this form."""
    if form == "samples":
        return len(batch) if type(batch) in _LISTS else None
    if form == "listed":
        return next((len(field) for field in _lists_in(batch)), None)
    for field in _plain_fields(batch) or (batch,):
        if type(field) is torch.Tensor and field.dim() and not field.is_nested:
            return field.shape[0]
        if _are_graphs(field):
            return field.num_graphs
    return batch_size_of(batch)


def _plain_fields(batch: Any) -> Any:
    """Return the fields of the usual batches, which come here in every step and so get the quickest path."""
    return batch.values() if type(batch) is dict else batch if type(batch) in _LISTS else ()


def plain_shapes(batch: Any) -> tuple[torch.Size, ...] | None:
    """Return the shapes of a batch that is nothing but ordinary tensors, and None for any other."""
    fields = _plain_fields(batch) or (batch,)
    shapes = [field.shape for field in fields if type(field) is torch.Tensor and not field.is_nested]
    return tuple(shapes) if len(shapes) == len(fields) else None


def _lists_in(batch: Any) -> list[Any]:
    """Return the fields of the batch that are lists. Those that hold tensors come first."""
    fields: Iterable[Any]
    if isinstance(batch, Mapping):
        fields = batch.values()
    else:
        fields = batch if isinstance(batch, _LISTS) else getattr(batch, "__dict__", {}).values()
    return sorted((field for field in fields if type(field) in _LISTS), key=is_flat)


def _lists_samples(batch: Any, size: int) -> bool:
    """Return whether a field has an item with tensors for each sample, which may then differ in size."""
    return any(
        len(each) == size and tensors_in(each) and not are_fields(each, size, False) for each in _lists_in(batch)
    )


def can_be_cut(batch: Any, form: BatchForm, size: int) -> bool:
    """Return whether `take` gets a part of everything in the batch, other than single numbers."""
    if form == "samples":
        return all(_outline(sample) == _outline(batch[0]) for sample in batch)
    reached: set[int] = set()
    obstacles: list[Any] = []

    def check(part: Any) -> Any:
        if _has_rows(part, form, size, outermost=part is batch):
            reached.update(map(id, tensors_in(part)))
        elif isinstance(part, torch.Tensor | np.ndarray):
            obstacles.extend([part] if part.ndim else [])
        else:
            return ENTER
        return part

    map_parts(batch, check)
    return not obstacles and all(id(tensor) in reached for tensor in tensors_in(batch) if tensor.dim())


def _outline(sample: Any) -> Any:
    """Return what all samples of one dataset have in common."""
    if isinstance(sample, torch.Tensor):
        return sample.dim(), sample.dtype
    if type(sample) in _LISTS and not is_flat(sample):
        return [type(part) for part in sample]
    return type(sample)


def _has_rows(part: Any, form: BatchForm, size: int, *, outermost: bool) -> bool:
    """Return whether this part of a batch has one entry for each sample."""
    if isinstance(part, torch.Tensor):
        return part.layout is torch.strided and not part.is_nested and part.shape[:1] == (size,)
    if isinstance(part, np.ndarray):
        return part.shape[:1] == (size,)
    if type(part) in _LISTS:
        return len(part) == size and not outermost and (form == "listed" or not are_fields(part, size, False))
    if _are_graphs(part):
        return part.num_graphs == size and _can_rebuild(part)
    return is_a(part, "TensorDictBase") and part.batch_size[:1] == (size,)


def take(batch: Any, form: BatchForm, size: int, rows: Rows) -> Any:
    """Return a batch of some of these `size` samples, in containers of its own. A slice gives views of the tensors."""
    if form == "samples":
        return _items(batch, rows)

    def convert(part: Any) -> Any:
        if not _has_rows(part, form, size, outermost=part is batch):
            return part if isinstance(part, torch.Tensor | np.ndarray) else ENTER
        if type(part) in _LISTS:
            return _items(part, rows)
        return _graphs(part, rows) if _are_graphs(part) else part[rows]

    return map_parts(batch, convert)


def _items(items: Any, rows: Rows) -> Any:
    taken = items[rows] if isinstance(rows, slice) else type(items)(items[row] for row in rows)
    return with_own_containers(taken)


def with_own_containers(batch: Any) -> Any:
    """Return a copy that shares the batch's tensors, so that a step may pop from one and leave the other whole."""
    if (fields := _plain_fields(batch)) and set(map(type, fields)) == {torch.Tensor}:
        return type(batch)(batch)
    return map_parts(batch, _copy_part)


def _copy_part(part: Any) -> Any:
    if isinstance(part, torch.Tensor | np.ndarray):
        return part
    return part.__copy__() if _are_graphs(part) else ENTER


def rebatch(batch: Any, size: int, new_size: int) -> Any:
    """Return a batch of `size` samples cut or repeated to `new_size`."""
    if new_size == size:
        return batch
    rows = [index % size for index in range(new_size)]
    form = form_of(batch, size)
    return take(batch, form, size, rows) if form and size_in(batch, form) == size else rows_of(batch, size, rows)


def sample_sizes(batch: Any, form: BatchForm | None, size: int | None) -> SampleSizes:
    """Return the size of each sample. A batch that cannot be cut counts as one."""
    if form is None or not size:
        return ((1, _elements(batch)),)
    if form == "stacked":
        return ((size, tuple([tensor.numel() // size for tensor in tensors_in(batch)])),)
    if form == "samples":
        return tuple([(1, _elements(sample)) for sample in batch])
    fields = [field for field in _lists_in(batch) if len(field) == size]
    return tuple([(1, sum(map(_elements, parts), ())) for parts in zip(*fields, strict=True)])


def _elements(value: Any) -> tuple[int, ...]:
    """A text counts by its length, since the step may turn it into tokens."""
    if type(value) is str:
        return (len(value),)
    return tuple([tensor.numel() for tensor in tensors_in(value)])


def holds_graphs(batch: Any) -> bool:
    fields = batch.values() if isinstance(batch, Mapping) else batch if type(batch) in _LISTS else ()
    return any(map(_are_graphs, (batch, *fields)))


def _are_graphs(part: Any) -> bool:
    module = sys.modules.get("torch_geometric.data")
    return module is not None and isinstance(part, module.Batch)


def _can_rebuild(graphs: Any) -> bool:
    """Return whether PyG knows where each graph lies in every attribute. It does not for one that was added later."""
    if not graphs.num_graphs:
        return False
    try:
        known = set(graphs.get_example(0).keys())
    except (RuntimeError, KeyError):
        return False
    return set(graphs.keys()) <= {
        "batch",
        "ptr",
        *known,
        *(f"{key}_{end}" for key in known for end in ("batch", "ptr")),
    }


def _graphs(graphs: Any, rows: Rows) -> Any:
    followed = [key.removesuffix("_batch") for key in graphs.keys() if key.endswith("_batch")]  # noqa: SIM118
    return sys.modules["torch_geometric.data"].Batch.from_data_list(graphs.index_select(rows), follow_batch=followed)
