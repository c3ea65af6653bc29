"""The first and the worst batch of one loader, read from a private copy of it."""

import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from lightning_memsize._compat.lightning_loaders import copy_loader
from lightning_memsize.batches import (
    Shapes,
    batch_size_of,
    elements_in,
    has_dimension,
    map_arrays,
    rebatch,
    shapes_in,
    tensor_bytes,
    tensors_in,
)
from lightning_memsize.isolation.data_copy import data_copy, rewinding
from lightning_memsize.records.course import Epoch
from lightning_memsize.records.job import Deferred

T = TypeVar("T")

# Of a sampler that picks its own indices, only this many are looked at.
_MOST_INDICES = 200_000
_BATCHES_DRAWN, _MOST_DRAWN = 256, 256


@dataclass(frozen=True)
class Scan:
    """How much of a dataset is read in search of its largest sample."""

    items: int = 256
    seconds: float = 2.0


class Spread(NamedTuple):
    """How the sizes of a loader's batches vary."""

    sizes: tuple[int, ...]
    """Of each sample or batch that was seen."""
    padded: bool
    """They are samples, and a batch is as large as its largest makes it."""
    smallest: Callable[[int | None], Any]


@dataclass(frozen=True)
class Supply:
    """Builds batches like those of one loader, with any number of samples."""

    size: int | None
    """Samples in a full batch."""
    worst: Callable[[int | None], Any]
    first: Callable[[int | None], Any] | None = None
    """Set only when the shapes of samples vary."""
    samples: int | None = None
    """In an epoch, on all ranks together."""
    seen: int = 0
    input_bytes: int = 0
    """Of the worst batch at `size`, or 0 when that is not known."""
    ranks: int = 1
    drops_last: bool = False
    spread: Spread | None = None

    def epoch(self, size: int | None) -> Epoch:
        """What one rank's pass over the loader is like at this batch size."""
        if not (size and self.samples):
            return Epoch()
        full, rest = divmod(math.ceil(self.samples / self.ranks), size)
        rest = 0 if self.drops_last or not full else rest
        epoch = Epoch(max(full + bool(rest), 1), rest / size or 1.0)
        if self.spread is None:
            return replace(epoch, smaller=partial(self.worst, rest), smaller_share=rest / size) if rest else epoch
        sizes, picker = self.spread.sizes, random.Random(0)
        drawn = min(size, _MOST_DRAWN) if self.spread.padded else 1
        shares = tuple(max(picker.choices(sizes, k=drawn)) / max(sizes) for _ in range(_BATCHES_DRAWN))
        smaller = partial(self.spread.smallest, size)
        return replace(epoch, shares=shares, smaller=smaller, smaller_share=min(sizes) / max(sizes))

    def size_at(self, ratio: Fraction) -> int | None:
        return self.size and math.ceil(self.size * ratio)


class _Item(NamedTuple):
    key: Any
    value: Any
    shapes: Shapes
    size_bytes: int


def is_map_style(loader: object) -> bool:
    """Whether it is a DataLoader that can be read without taking data away from the run."""
    is_built = isinstance(loader, DataLoader) and hasattr(loader, "batch_sampler")
    return is_built and not isinstance(getattr(loader, "dataset", None), IterableDataset)


def iterates_itself(loader: DataLoader) -> bool:
    return type(loader).__iter__ is not DataLoader.__iter__


def supply_of_batch(batch: Any, size: int | None) -> Supply:
    return Supply(size, partial(resize_share, batch, size, size), input_bytes=tensor_bytes(batch))


def supply_of(original: DataLoader, scan: Scan, ranks: int = 1) -> Supply:
    """Scan a loader whose samples `ranks` processes will share."""
    with data_copy(original) as loader:
        deadline = time.monotonic() + scan.seconds
        if loader.batch_sampler is None:
            return _from_whole_batches(loader, list(islice(loader.sampler, _MOST_INDICES)), scan, deadline)
        batches = index_batches(loader)
        size = max(map(len, batches))
        if any(len(batch) != size for batch in batches[:-1]) and declared_size(loader) != size:
            return _from_whole_batches(loader, batches, scan, deadline)
        supply = _from_samples(loader, batches, size, scan, deadline)
        supply = replace(supply, ranks=ranks, drops_last=bool(getattr(loader.batch_sampler, "drop_last", False)))
        share = math.ceil((supply.samples or size) / ranks)
        return replace(supply, size=share, input_bytes=supply.input_bytes * share // size) if share < size else supply


def declared_size(loader: DataLoader) -> int | None:
    size = getattr(loader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def index_batches(loader: DataLoader) -> list[Sequence[Any]]:
    """The start of an epoch of a private loader, as lists of indices. One batch is enough of torch's own samplers."""
    # DataLoader draws its workers' seed before the sampler draws its own, so this makes the first batch the real one.
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    batches: list[Sequence[Any]] = []
    indices, most = 0, 1 if _covers_dataset(loader) else _MOST_INDICES
    # The truth of a sampler is its length, which an endless one does not have.
    for batch in () if loader.batch_sampler is None else loader.batch_sampler:
        batches.append(list(batch))
        indices += len(batches[-1])
        if indices >= most:
            break
    if not batches:
        raise ValueError("the loader has no batches")
    return batches


def draw(loader: DataLoader, **attributes: Any) -> Any:
    """The first batch of a private loader, through its own `__iter__` and with no worker."""
    alone = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False, "pin_memory": False, "timeout": 0}
    return next(iter(copy_loader(loader, **alone, **attributes)))


def _covers_dataset(loader: DataLoader) -> bool:
    sampler = getattr(loader.batch_sampler, "sampler", None)
    plain = type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
    indexed = getattr(sampler, "data_source", getattr(sampler, "dataset", ()))
    return type(loader.batch_sampler) is BatchSampler and plain and len(indexed) == len(loader.dataset)  # type: ignore[arg-type]


def _from_samples(loader: DataLoader, batches: list[Sequence[Any]], size: int, scan: Scan, deadline: float) -> Supply:
    keys: Sequence[Any] = [key for batch in batches for key in batch]
    samples = len(keys)
    if _covers_dataset(loader):
        keys, samples = range(len(loader.dataset)), len(loader.batch_sampler.sampler)  # type: ignore[arg-type,union-attr]
    elif samples >= _MOST_INDICES:
        with suppress(TypeError, NotImplementedError):  # An endless sampler has no length.
            samples = len(loader) * size

    # The first batch gets at most half of the allowance, since a large sample may come anywhere.
    halfway = (time.monotonic() + deadline) / 2
    first = [_read(loader, key) for key in _until(halfway, batches[0][: max(scan.items // 2, 1)])]
    known = {repr(item.key) for item in first}
    room = (
        0 if type(loader.dataset) is TensorDataset and loader.collate_fn is default_collate else scan.items - len(first)
    )
    others = _spread(keys, len(keys) if len(keys) <= scan.items else room) if room > 0 else []
    leaders = _Leaders()
    for item in first:
        leaders.add(item)
    for key in _until(deadline, (key for key in others if repr(key) not in known)):
        leaders.add(_read(loader, key))

    def builder(items: list[_Item], filler: _Item | None) -> Callable[[int | None], Any]:
        if not iterates_itself(loader):
            return partial(_collate, loader.collate_fn, [item.value for item in items], filler and [filler.value])
        indices = _fill([item.key for item in items], filler and [filler.key], size)
        batch = draw(loader, batch_sampler=[indices])
        if not has_dimension(batch, size):
            raise ValueError(f"{type(loader).__name__} makes its batches without its batch sampler")
        return partial(resize_share, batch, size, size)

    largest = leaders.largest
    worst = builder(leaders.batch(), largest) if leaders.vary else builder(first, None)
    first_batch = builder(first, None) if leaders.vary else None
    sizes = tuple(leaders.sizes)
    spread = Spread(sizes, True, builder([leaders.smallest], None)) if min(sizes) < max(sizes) else None
    return Supply(size, worst, first_batch, samples, len(sizes), largest.size_bytes * size, spread=spread)


def _from_whole_batches(loader: DataLoader, batches: list[Any], scan: Scan, deadline: float) -> Supply:
    """Scan by batch, for a sampler that fills each up to a number of tokens or a dataset that yields whole ones."""
    batched = loader.batch_sampler is not None
    extremes = [max(batches, key=len), min(batches[:-1], key=len)] if batched else []
    items: list[_Item] = []
    sizes: list[int] = []
    seen = 0
    for indices in _until(deadline, [batches[0], *extremes, *_spread(batches, max(scan.items - 1, 1))]):
        batch = draw(loader, **{"batch_sampler" if batched else "sampler": [indices]})
        count = len(indices) if batched else batch_size_of(batch)
        item = _Item(count, batch, shapes_in(tensors_in(batch)), tensor_bytes(batch))
        # Only the first, the smallest and the largest stay in memory.
        by_size = sorted([item, *items], key=lambda kept: kept.size_bytes)
        items = [items[0] if items else item, by_size[0], by_size[-1]]
        sizes.append(max(item.size_bytes, 1))
        seen += count or 1
        if batched and seen >= scan.items and indices is not batches[0] and indices is not extremes[0]:
            break
    first, smallest, largest = items
    size = max(map(len, batches)) if batched else largest.key
    samples = sum(map(len, batches)) if batched else size and size * len(batches)
    varies = first.shapes != largest.shapes
    spread = Spread(tuple(sizes), False, partial(resize_share, smallest.value, smallest.key, size))
    return Supply(
        size,
        partial(resize_share, largest.value, largest.key, size),
        partial(resize_share, first.value, first.key, size) if varies else None,
        samples,
        min(seen, samples or seen),
        largest.size_bytes,
        spread=spread if min(sizes) < max(sizes) else None,
    )


class _Leaders:
    """The samples that set the size of a padded batch: the largest, and the longest in each dimension of each field."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.vary = False
        self._by_size: dict[int, _Item] = {}
        self._by_dimension: dict[tuple[Any, int], tuple[int, _Item]] = {}

    @property
    def largest(self) -> _Item:
        return self._by_size[max(self._by_size)]

    def add(self, item: _Item) -> None:
        self.vary = self.vary or (bool(self.sizes) and item.shapes != self.largest.shapes)
        if not self.sizes or elements_in(item.shapes) < elements_in(self.smallest.shapes):
            self.smallest: _Item = item
        self.sizes.append(max(elements_in(item.shapes), 1))
        self._by_size.setdefault(elements_in(item.shapes), item)
        self._by_size = {size: self._by_size[size] for size in sorted(self._by_size)[-2:]}
        for path, shape in item.shapes.items():
            for dimension, length in enumerate(shape):
                if length > self._by_dimension.get((path, dimension), (-1,))[0]:
                    self._by_dimension[path, dimension] = length, item

    def batch(self) -> list[_Item]:
        largest = self.largest
        items = {id(largest): largest}
        for (path, dimension), (length, item) in self._by_dimension.items():
            shape = largest.shapes.get(path, ())
            if dimension >= len(shape) or shape[dimension] < length:
                items[id(item)] = item
        # One shorter sample brings padding, without which attention may skip its mask and need less.
        runner_up = self._by_size[min(self._by_size)]
        return list({**items, id(runner_up): runner_up}.values())


def _read(loader: DataLoader, key: Any) -> _Item:
    dataset = loader.dataset
    read_many = getattr(dataset, "__getitems__", None)
    samples = read_many([key]) if read_many else [dataset[key]]
    if not isinstance(samples, list) or len(samples) != 1:
        raise ValueError("the dataset's __getitems__ returns a whole batch")
    try:
        # Text has its size only once the collate function has tokenised it.
        alone = loader.collate_fn([map_arrays(samples[0])])
    except Exception:
        # Mixup and its like need more than one sample.
        return _Item(key, samples[0], shapes_in(samples[0]), 0)
    return _Item(key, samples[0], shapes_in(tensors_in(alone)) or shapes_in(samples[0]), tensor_bytes(alone))


def _spread(values: Sequence[T], count: int) -> list[T]:
    """The last, and one from each of `count` equal stretches, in an order that covers the whole early on."""
    picker = random.Random(0)
    count = min(count, len(values))
    edges = [len(values) * stretch // count for stretch in range(count + 1)]
    places = [picker.randrange(edges[stretch], edges[stretch + 1]) for stretch in range(count - 1)]
    picker.shuffle(places)
    return [values[place] for place in (len(values) - 1, *places)]


def _until(deadline: float, values: Iterable[T]) -> Iterator[T]:
    for value in values:
        yield value
        if time.monotonic() > deadline:
            return


def _fill(values: list[T], filler: list[T] | None, size: int) -> list[T]:
    return [*values[:size], *islice(cycle(filler or values), max(size - len(values), 0))]


def _collate(collate: Callable[[Any], Any], samples: list[Any], filler: list[Any] | None, size: int | None) -> Any:
    with rewinding(collate):
        return collate([map_arrays(sample) for sample in _fill(samples, filler, size or len(samples))])


def resize_share(batch: Any, count: int | None, size: int | None, new_size: int | None) -> Any:
    """Resize a batch of `count` samples in the proportion in which the loader's fullest batch is resized."""
    batch = batch.build() if isinstance(batch, Deferred) else batch
    return rebatch(batch, count, math.ceil(count * new_size / size)) if count and size and new_size else batch
