"""Building a batch from its recipe."""

import copy
import math
from itertools import cycle, islice
from typing import Any, TypeVar

from torch.utils.data import default_collate

from lightning_memsize.inputs.batches import map_arrays
from lightning_memsize.inputs.cutting.forms import rebatch
from lightning_memsize.records.batch_recipes import Collated, Combined, Resized
from lightning_memsize.records.job import LazyBatch

T = TypeVar("T")

# Beyond this many samples, repeating rows is far quicker than stacking. No layer is likely to have this width.
_MOST_STACKED = 8191


def build_batch(batch: Any) -> Any:
    """Return the batch that a recipe or a LazyBatch stands for. A real batch is returned as it is."""
    if isinstance(batch, LazyBatch):
        return build_batch(batch.recipe)
    if isinstance(batch, Collated):
        return _collate(batch)
    if isinstance(batch, Resized):
        return _resize(batch)
    if isinstance(batch, Combined):
        return _combine(batch)
    return batch


def filled_up(values: list[T], filler: list[T] | None, size: int) -> list[T]:
    """Return `size` values: these first, and then the `filler`, or else these, over and over."""
    missing = max(size - len(values), 0)
    return [*values[:size], *islice(cycle(filler or values), missing)]


def with_parts(combined_loader: Any, parts: list[Any]) -> Any:
    """Return a CombinedLoader of the same structure, with something else in the place of each loader."""
    structure = copy.copy(combined_loader)
    structure.flattened = parts
    return structure


def _collate(recipe: Collated) -> Any:
    size = recipe.size or len(recipe.samples)
    if recipe.collate_fn is default_collate and size > _MOST_STACKED:
        stacked = _collate(Collated(recipe.collate_fn, recipe.samples, recipe.filler, _MOST_STACKED))
        return rebatch(stacked, _MOST_STACKED, size)
    # Each sample gets containers of its own, since a `collate_fn` may change them.
    samples = [map_arrays(sample) for sample in filled_up(recipe.samples, recipe.filler, size)]
    return recipe.collate_fn(samples)


def _resize(recipe: Resized) -> Any:
    batch = build_batch(recipe.batch)
    if not (recipe.count and recipe.loader_size and recipe.new_loader_size):
        return batch
    return rebatch(batch, recipe.count, math.ceil(recipe.count * recipe.new_loader_size / recipe.loader_size))


def _combine(recipe: Combined) -> Any:
    parts = [build_batch(part) for part in recipe.parts]
    if recipe.structure is list:
        return parts
    return with_parts(recipe.structure, parts).iterables
