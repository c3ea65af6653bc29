"""This module scans a loader batch by batch, and keeps those batches that may need the most memory.

That is for loaders whose batches cannot be made up of single samples: a batch sampler that fills each batch up to a
number of tokens, or a dataset that yields whole batches. At another batch size, a batch that was seen is cut or
repeated in proportion.
"""

import math
from collections.abc import Iterable
from functools import partial
from itertools import chain, tee
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lightning_memsize._compat.lightning_loaders import WITHOUT_WORKERS, copy_loader
from lightning_memsize.inputs.batches import Shapes, batch_size_of, shapes_in, tensor_bytes, tensors_in
from lightning_memsize.inputs.data.loader_profile import LoaderProfile, RecipeAtSize, SizeSpread
from lightning_memsize.inputs.data.samplers import first_batch_of, iterates_itself
from lightning_memsize.inputs.data.scan_order import ScanOrder, Variation
from lightning_memsize.inputs.data.tails import enlarged, tail_of
from lightning_memsize.records.batch_recipes import Resized

# Each rival costs a rehearsal.
_MOST_RIVALS = 4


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

    def measures(self) -> dict[object, int]:
        """Return what a step's memory may grow with, besides the bytes: each length, and attention's pairs of rows."""
        measures: dict[object, int] = {}
        pairs = 0
        for path, shape in self.shapes.items():
            for dimension, length in enumerate(shape):
                measures[path, dimension] = length
            pairs += math.prod(shape) * max(shape[1:], default=1)
        return {**measures, "pairs": pairs}

    def recipe_at_size(self, loader_size: int | None) -> RecipeAtSize:
        """Return what describes this batch once its loader's batch size has changed from `loader_size` to another."""
        return partial(Resized, self.value, self.samples, loader_size)


class _SeenBatches:
    """The sizes of the batches that were read. Only those that may be the first, smallest or worst stay in memory."""

    first: _Batch
    smallest: _Batch
    largest: _Batch

    def __init__(self) -> None:
        self.sizes_bytes: list[int] = []
        self.samples = 0
        """The number of samples in all of the batches. A batch that does not show its number counts as one."""
        self.shapes_vary = False
        self._leaders: dict[object, tuple[tuple[int, int], _Batch]] = {}
        """By each of `_Batch.measures`, the batch that has the most of it, after that amount and its size."""

    def add(self, batch: _Batch) -> None:
        if not self.sizes_bytes:
            self.first = batch
            self.smallest = batch
            self.largest = batch
        self.smallest = min(batch, self.first, self.smallest, key=attrgetter("size_bytes"))
        self.largest = max(self.largest, batch, key=attrgetter("size_bytes"))
        self.shapes_vary |= batch.shapes != self.first.shapes
        # Sizes are divided by the largest, and a batch may hold no tensor.
        self.sizes_bytes.append(max(batch.size_bytes, 1))
        self.samples += batch.samples or 1
        for measure, amount in batch.measures().items():
            score = (amount, batch.size_bytes)
            if measure not in self._leaders or score > self._leaders[measure][0]:
                self._leaders[measure] = (score, batch)

    def variation(self) -> Variation:
        return "seen" if self.shapes_vary else "possible"

    def rivals(self) -> list[_Batch]:
        """Return the batches that have more than the largest by some measure, with those furthest ahead first."""
        amounts_of_largest = self.largest.measures()
        leads = []
        for measure, ((amount, _), batch) in self._leaders.items():
            leads.append((amount / max(amounts_of_largest.get(measure, 0), 1), batch))
        leads.sort(key=itemgetter(0), reverse=True)
        batches_by_id = {id(batch): batch for lead, batch in leads if lead > 1}
        return list(batches_by_id.values())[:_MOST_RIVALS]


def profile_from_batches(loader: DataLoader, entries: list[Any], scan_order: ScanOrder) -> LoaderProfile:
    """Read some or all of a loader's batches, and return its profile.

    `entries` has one entry for each batch of an epoch: the batch's list of indices if the loader has a batch sampler,
    and otherwise the one index at which the dataset holds the batch.
    """
    size: int | None
    samples: int | None
    if loader.batch_sampler is None:
        seen = _read_dataset_items(loader, entries, scan_order)
        size = seen.largest.samples
        samples = None if size is None else size * len(entries)
        whole_batch = seen.largest.value
        tail = tail_of(seen.sizes_bytes, len(entries), partial(_larger_batch, seen))
    else:
        seen = _read_index_batches(loader, entries, scan_order)
        size = max(len(indices) for indices in entries)
        samples = sum(len(indices) for indices in entries)
        whole_batch = None
        # A sampler that varies the number of samples does so to bound the size, and its longest ones were read.
        tail = None

    rivals = seen.rivals()
    first = None
    if seen.first.shapes != seen.largest.shapes or rivals:
        first = seen.first.recipe_at_size(size)
    spread = None
    if min(seen.sizes_bytes) < max(seen.sizes_bytes):
        spread = SizeSpread(tuple(seen.sizes_bytes), "batches", seen.smallest.recipe_at_size(size))
    has_read_all = len(seen.sizes_bytes) == len(entries)
    return LoaderProfile(
        size=size,
        worst=seen.largest.recipe_at_size(size),
        first=first,
        rivals=tuple(batch.recipe_at_size(size) for batch in rivals),
        tail=tail,
        samples=samples,
        seen=samples if samples and has_read_all else seen.samples,
        input_bytes=seen.largest.size_bytes,
        spread=spread,
        whole_batch=whole_batch,
    )


def _larger_batch(seen: _SeenBatches, growth: float) -> RecipeAtSize | None:
    """Return the largest batch that was seen, made so many times as large, or None if nothing shows how."""
    largest = seen.largest
    # A short last batch does not show that batches can have more samples.
    others = [batch.value for batch in (seen.first, seen.smallest) if batch.samples == largest.samples]
    value = enlarged(largest.value, others, growth)
    if value is None:
        return None
    return _Batch.of(value, largest.samples).recipe_at_size(largest.samples)


def _read_dataset_items(loader: DataLoader, indices: list[Any], scan_order: ScanOrder) -> _SeenBatches:
    """Read the first batch and others from a dataset that yields whole batches."""
    seen = _SeenBatches()
    positions = chain([0], scan_order.positions(len(indices), [0], seen.variation))
    for _, batch in _load(loader, "sampler", (indices[position] for position in positions)):
        seen.add(_Batch.of(batch, batch_size_of(batch)))
    return seen


def _read_index_batches(loader: DataLoader, batches: list[Any], scan_order: ScanOrder) -> _SeenBatches:
    """Read the first batch, those with the most and the fewest samples, and then others."""
    counts = [len(indices) for indices in batches]
    # The last batch has only what was left over. Any other with few samples is likely to have the longest ones.
    extremes = dict.fromkeys([0, counts.index(min(counts[:-1])), counts.index(max(counts))])
    seen = _SeenBatches()
    others = scan_order.positions(len(batches), extremes, seen.variation, items_each=sum(counts) // len(counts) or 1)
    for indices, batch in _load(loader, "batch_sampler", (batches[position] for position in chain(extremes, others))):
        seen.add(_Batch.of(batch, len(indices)))
    return seen


def _load(loader: DataLoader, sampler_attribute: str, entries: Iterable[Any]) -> Iterable[tuple[Any, Any]]:
    """Return each entry with its batch, read lazily by a copy of the loader that has the entries as that sampler."""
    entries, entries_to_read = tee(entries)
    batches: Iterable[Any]
    if iterates_itself(loader):
        # Its `__iter__` may read far ahead, so each batch gets a copy of its own.
        batches = (first_batch_of(loader, **{sampler_attribute: [entry]}) for entry in entries_to_read)
    else:
        batches = copy_loader(loader, **WITHOUT_WORKERS, **{sampler_attribute: entries_to_read})
    return zip(entries, batches, strict=False)
