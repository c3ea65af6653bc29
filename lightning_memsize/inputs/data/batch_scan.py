"""This module scans a loader batch by batch, and takes the largest batch that it sees for the worst.

That is for loaders whose batches cannot be made up of single samples: a batch sampler that fills each batch up to a
number of tokens, or a dataset that yields whole batches. At another batch size, a batch that was seen is cut or
repeated in proportion.
"""

from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lightning_memsize._compat.lightning_loaders import WITHOUT_WORKERS, copy_loader
from lightning_memsize.inputs.batches import Shapes, batch_size_of, shapes_in, tensor_bytes, tensors_in
from lightning_memsize.inputs.data.loader_profile import LoaderProfile, RecipeAtSize, SizeSpread
from lightning_memsize.inputs.data.samplers import first_batch_of, iterates_itself
from lightning_memsize.inputs.data.scan_order import stratified_sample, until
from lightning_memsize.records.batch_recipes import Resized


class _Batch(NamedTuple):
    """A batch that was read."""

    value: Any
    samples: int | None
    """The number of samples in the batch, or None if the batch does not show it."""
    shapes: Shapes
    size_bytes: int

    @classmethod
    def of(cls, value: Any, samples: int | None) -> "_Batch":
        return cls(value, samples, shapes_in(tensors_in(value)), tensor_bytes(value))

    def recipe_at_size(self, loader_size: int | None) -> RecipeAtSize:
        """Return what describes this batch once its loader's batch size has changed from `loader_size` to another."""
        return partial(Resized, self.value, self.samples, loader_size)


class _SeenBatches:
    """The sizes of the batches that were read. Only the first, the smallest and the largest batch stay in memory."""

    first: _Batch
    smallest: _Batch
    largest: _Batch

    def __init__(self) -> None:
        self.sizes_bytes: list[int] = []
        self.samples = 0
        """The number of samples in all of the batches. A batch that does not show its number counts as one."""

    def add(self, batch: _Batch) -> None:
        if not self.sizes_bytes:
            self.first = batch
            self.smallest = batch
            self.largest = batch
        self.smallest = min(batch, self.first, self.smallest, key=attrgetter("size_bytes"))
        self.largest = max(self.largest, batch, key=attrgetter("size_bytes"))
        # Sizes are divided by the largest, and a batch may hold no tensor.
        self.sizes_bytes.append(max(batch.size_bytes, 1))
        self.samples += batch.samples or 1


def profile_from_batches(loader: DataLoader, entries: list[Any], most_items: int, deadline: float) -> LoaderProfile:
    """Read some of a loader's batches, and return its profile.

    `entries` has one entry for each batch of an epoch: the batch's list of indices if the loader has a batch sampler,
    and otherwise the one index at which the dataset holds the batch.
    """
    size: int | None
    samples: int | None
    if loader.batch_sampler is None:
        seen = _read_dataset_items(loader, entries, most_items, deadline)
        size = seen.largest.samples
        samples = None if size is None else size * len(entries)
        whole_batch = seen.largest.value
    else:
        seen = _read_index_batches(loader, entries, most_items, deadline)
        size = max(len(indices) for indices in entries)
        samples = sum(len(indices) for indices in entries)
        whole_batch = None

    first = None
    if seen.first.shapes != seen.largest.shapes:
        first = seen.first.recipe_at_size(size)
    spread = None
    if min(seen.sizes_bytes) < max(seen.sizes_bytes):
        spread = SizeSpread(tuple(seen.sizes_bytes), "batches", seen.smallest.recipe_at_size(size))
    # A batch may have been read twice.
    seen_samples = min(seen.samples, samples) if samples else seen.samples
    return LoaderProfile(
        size=size,
        worst=seen.largest.recipe_at_size(size),
        first=first,
        samples=samples,
        seen=seen_samples,
        input_bytes=seen.largest.size_bytes,
        spread=spread,
        whole_batch=whole_batch,
    )


def _read_dataset_items(loader: DataLoader, indices: list[Any], most_items: int, deadline: float) -> _SeenBatches:
    """Read the first batch and some others from a dataset that yields whole batches."""
    chosen = [indices[0], *stratified_sample(indices, max(most_items - 1, 1))]
    seen = _SeenBatches()
    for _, batch in until(deadline, _load(loader, "sampler", chosen)):
        seen.add(_Batch.of(batch, batch_size_of(batch)))
    return seen


def _read_index_batches(loader: DataLoader, batches: list[Any], most_items: int, deadline: float) -> _SeenBatches:
    """Read the first batch, those with the most and the fewest samples, and others until enough samples are seen."""
    first = batches[0]
    with_most_samples = max(batches, key=len)
    # The last batch has only what was left over. Any other with few samples is likely to have the longest ones.
    with_fewest_samples = min(batches[:-1], key=len)
    chosen = [first, with_most_samples, with_fewest_samples, *stratified_sample(batches, max(most_items - 1, 1))]

    seen = _SeenBatches()
    for indices, batch in until(deadline, _load(loader, "batch_sampler", chosen)):
        seen.add(_Batch.of(batch, len(indices)))
        # Only the deadline keeps the scan from getting as far as the batch with the fewest samples.
        may_stop = indices is not first and indices is not with_most_samples
        if may_stop and seen.samples >= most_items:
            break
    return seen


def _load(loader: DataLoader, sampler_attribute: str, entries: list[Any]) -> Iterable[tuple[Any, Any]]:
    """Return each entry with its batch, read lazily by a copy of the loader that has the entries as that sampler."""
    batches: Iterable[Any]
    if iterates_itself(loader):
        # Its `__iter__` may read far ahead, so each batch gets a copy of its own.
        batches = (first_batch_of(loader, **{sampler_attribute: [entry]}) for entry in entries)
    else:
        batches = copy_loader(loader, **WITHOUT_WORKERS, **{sampler_attribute: entries})
    return zip(entries, batches, strict=False)
