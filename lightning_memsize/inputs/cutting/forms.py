"""Finding the samples in a batch, and taking some of them.

A batch has one of the three forms that `BatchForm` describes. With two samples:

    "stacked"   {"images": Tensor[2, 3, 32, 32], "labels": Tensor[2]}
    "listed"    ([image_0, image_1], [target_0, target_1])
    "samples"   [(image_0, target_0), (image_1, target_1)]

`form_of` guesses the form, and the other functions are told it. A "field" is a direct part of a batch, such as "images"
above. A part "has rows" if it has one entry for each sample.
"""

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
    items_at,
    listed_sample_count,
    map_parts,
    rows_of,
    tensors_in,
)
from lightning_memsize.records.step_plan import BatchForm, SampleSize, SampleSizes

Rows = slice | list[int]
"""The positions of some of a batch's samples."""

_ARRAYS = (torch.Tensor, np.ndarray)
_LISTS = (list, tuple)
# Without the loader's size to go by, a shorter list is taken for the fields of a batch and not for its samples.
_FEWEST_SAMPLES = 5


# The form and the size of a batch.


def form_of(batch: Any, expected: int | None) -> BatchForm | None:
    """Return how the batch holds its samples, or None if it cannot be cut. `expected` is the loader's batch size."""
    sizes = _sizes_by_possible_form(batch)
    for form, size in sizes.items():
        if size == expected:
            return form
    if expected is not None and has_dimension(batch, expected):
        return None  # The samples are in a later dimension, or several loaders have different sizes.
    for form, size in sizes.items():
        if form != "samples" or size >= _FEWEST_SAMPLES:
            return form
    return None


def _sizes_by_possible_form(batch: Any) -> dict[BatchForm, int]:
    """Return each form in which the batch can be cut, the likeliest first, with the number of samples in that form."""
    candidates: tuple[BatchForm, ...] = ("stacked", "listed", "samples")
    if listed_sample_count(batch):
        candidates = ("listed",)
    sizes: dict[BatchForm, int] = {}
    for form in candidates:
        size = sample_count_in(batch, form)
        if size and can_be_cut(batch, form, size):
            sizes[form] = size
    # Both forms would cut such a batch, but only "listed" measures each sample on its own.
    is_listed_and_stacked = "listed" in sizes and sizes["listed"] == sizes.get("stacked")
    if is_listed_and_stacked and _has_list_of_samples(batch, sizes["listed"]):
        del sizes["stacked"]
    return sizes


def _has_list_of_samples(batch: Any, size: int) -> bool:
    """Return whether a field has an item with tensors for each sample, so that the samples may differ in size."""
    for field in _list_fields(batch):
        if len(field) == size and tensors_in(field) and not are_fields(field, size):
            return True
    return False


def sample_count_in(batch: Any, form: BatchForm) -> int | None:
    """Return the number of samples that the batch has if it is of this form."""
    if form == "samples":
        return len(batch) if type(batch) in _LISTS else None
    if form == "listed":
        lists = _list_fields(batch)
        return len(lists[0]) if lists else None
    for field in _plain_fields(batch) or (batch,):
        if type(field) is torch.Tensor and field.dim() and not field.is_nested:
            return field.shape[0]
        if _is_graph_batch(field):
            return field.num_graphs
    return batch_size_of(batch)


def plain_shapes(batch: Any) -> tuple[torch.Size, ...] | None:
    """Return the shapes of a batch that is nothing but ordinary tensors, and None for any other."""
    fields = _plain_fields(batch) or (batch,)
    shapes = [field.shape for field in fields if type(field) is torch.Tensor and not field.is_nested]
    return tuple(shapes) if len(shapes) == len(fields) else None


def _plain_fields(batch: Any) -> Any:
    """Return the fields of a plain dict, list or tuple, and none for any other batch.

    The usual batches are of these types. They come here in every step, and so get the quickest path.
    """
    kind = type(batch)
    if kind is dict:
        return batch.values()
    if kind in _LISTS:
        return batch
    return ()


def _list_fields(batch: Any) -> list[Any]:
    """Return the fields of the batch that are lists or tuples. Flat ones, such as lists of file names, come last."""
    fields: Iterable[Any]
    if isinstance(batch, Mapping):
        fields = batch.values()
    elif isinstance(batch, _LISTS):
        fields = batch
    else:
        fields = getattr(batch, "__dict__", {}).values()
    lists = [field for field in fields if type(field) in _LISTS]
    return sorted(lists, key=is_flat)


def sample_sizes(batch: Any, form: BatchForm | None, size: int | None) -> SampleSizes:
    """Return the size of each of the batch's `size` samples. A batch that cannot be cut counts as one sample."""
    if form is None or not size:
        return ((1, _element_counts(batch)),)
    if form == "stacked":
        sample_size = tuple([tensor.numel() // size for tensor in tensors_in(batch)])
        return ((size, sample_size),)
    if form == "samples":
        return tuple([(1, _element_counts(sample)) for sample in batch])
    fields = [field for field in _list_fields(batch) if len(field) == size]
    sizes = []
    for parts_of_sample in zip(*fields, strict=True):
        counts: SampleSize = ()
        for part in parts_of_sample:
            counts += _element_counts(part)
        sizes.append((1, counts))
    return tuple(sizes)


def _element_counts(value: Any) -> SampleSize:
    """Return the number of elements in each tensor of a value.

    A text counts by its length, since the step may turn it into tokens.
    """
    if type(value) is str:
        return (len(value),)
    return tuple([tensor.numel() for tensor in tensors_in(value)])


# Cutting.


def can_be_cut(batch: Any, form: BatchForm, size: int) -> bool:
    """Return whether `take` would cut every tensor and array in the batch, other than single numbers."""
    if form == "samples":
        return all(_outline(sample) == _outline(batch[0]) for sample in batch)

    cut_tensor_ids: set[int] = set()
    has_array_without_rows = False

    def check(part: Any) -> Any:
        nonlocal has_array_without_rows
        if _has_rows(part, form, size, outermost=part is batch):
            cut_tensor_ids.update(map(id, tensors_in(part)))
            return part
        if not isinstance(part, _ARRAYS):
            return ENTER
        if part.ndim:
            has_array_without_rows = True
        return part

    map_parts(batch, check)
    if has_array_without_rows:
        return False
    # A tensor may also lie in an object that `map_parts` cannot rebuild, and so has not entered.
    return all(id(tensor) in cut_tensor_ids for tensor in tensors_in(batch) if tensor.dim())


def _outline(sample: Any) -> Any:
    """Return the traits of a sample that all samples of one dataset have in common."""
    if isinstance(sample, torch.Tensor):
        return sample.dim(), sample.dtype
    if type(sample) in _LISTS and not is_flat(sample):
        return [type(part) for part in sample]
    return type(sample)


def _has_rows(part: Any, form: BatchForm, size: int, *, outermost: bool) -> bool:
    """Return whether this part of a batch has one entry for each of the `size` samples."""
    if isinstance(part, torch.Tensor):
        return part.layout is torch.strided and not part.is_nested and part.shape[:1] == (size,)
    if isinstance(part, np.ndarray):
        return part.shape[:1] == (size,)
    if type(part) in _LISTS:
        if outermost or len(part) != size:
            return False
        return form == "listed" or not are_fields(part, size)
    if _is_graph_batch(part):
        return part.num_graphs == size and _can_separate_graphs(part)
    return is_a(part, "TensorDictBase") and part.batch_size[:1] == (size,)


def take(batch: Any, form: BatchForm, size: int, rows: Rows) -> Any:
    """Return a batch of some of these `size` samples, in containers of its own. A slice gives views of the tensors."""
    if form == "samples":
        return with_own_containers(items_at(batch, rows))

    def convert(part: Any) -> Any:
        if not _has_rows(part, form, size, outermost=part is batch):
            return part if isinstance(part, _ARRAYS) else ENTER
        if type(part) in _LISTS:
            return with_own_containers(items_at(part, rows))
        if _is_graph_batch(part):
            return _take_graphs(part, rows)
        return part[rows]

    return map_parts(batch, convert)


def rebatch(batch: Any, size: int, new_size: int) -> Any:
    """Return a batch of `size` samples cut or repeated to `new_size`."""
    if new_size == size:
        return batch
    rows = [index % size for index in range(new_size)]
    form = form_of(batch, size)
    if form is not None and sample_count_in(batch, form) == size:
        return take(batch, form, size, rows)
    return rows_of(batch, size, rows)


def with_own_containers(batch: Any) -> Any:
    """Return a copy that shares the batch's tensors, so that a step may pop from one and leave the other whole."""
    fields = _plain_fields(batch)
    if set(map(type, fields)) == {torch.Tensor}:
        return type(batch)(batch)
    return map_parts(batch, _share_or_enter)


def _share_or_enter(part: Any) -> Any:
    if isinstance(part, _ARRAYS):
        return part
    if _is_graph_batch(part):
        return part.__copy__()
    return ENTER


# Batches of PyG (torch_geometric) graphs.


def holds_graphs(batch: Any) -> bool:
    """Return whether the batch, or one of its fields, is a PyG batch of graphs."""
    fields = batch.values() if isinstance(batch, Mapping) else _plain_fields(batch)
    return any(map(_is_graph_batch, (batch, *fields)))


def _is_graph_batch(part: Any) -> bool:
    pyg_data = sys.modules.get("torch_geometric.data")
    return pyg_data is not None and isinstance(part, pyg_data.Batch)


def _can_separate_graphs(graphs: Any) -> bool:
    """Return whether PyG knows where each graph lies in every attribute. It does not for one that was added later."""
    if not graphs.num_graphs:
        return False
    try:
        keys_of_a_graph = graphs.get_example(0).keys()
    except (RuntimeError, KeyError):
        return False
    # Collating adds "batch" and "ptr", and such a pair for each attribute that is named in `follow_batch`.
    explained_keys = {"batch", "ptr"}
    for key in keys_of_a_graph:
        explained_keys.update((key, f"{key}_batch", f"{key}_ptr"))
    return explained_keys.issuperset(graphs.keys())


def _take_graphs(graphs: Any, rows: Rows) -> Any:
    """Return a new PyG batch of these graphs, collated with the same `follow_batch`."""
    followed = [key.removesuffix("_batch") for key in graphs.keys() if key.endswith("_batch")]  # noqa: SIM118
    pyg_data = sys.modules["torch_geometric.data"]
    return pyg_data.Batch.from_data_list(graphs.index_select(rows), follow_batch=followed)
