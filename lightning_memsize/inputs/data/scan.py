"""The first and the worst batch of one loader, read in a sealed process."""

import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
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

from lightning_memsize._compat.lightning_loaders import WITHOUT_WORKERS, copy_loader
from lightning_memsize._compat.objects import shallow_copy
from lightning_memsize.inputs.batches import (
    Shapes,
    batch_size_of,
    elements_in,
    has_dimension,
    map_arrays,
    shapes_in,
    tensor_bytes,
    tensors_in,
)
from lightning_memsize.inputs.data.building import build_batch, filled_up
from lightning_memsize.inputs.data.loader_profile import LoaderProfile, Sized, SizeSpread
from lightning_memsize.inputs.data.mixes import Draws, Ladder, worst_total
from lightning_memsize.inputs.data.values import COUNTING, Extremes
from lightning_memsize.records.batch_recipes import Collated, Resized

T = TypeVar("T")

# Of a sampler that picks its own indices, only this many are looked at.
_MOST_INDICES = 200_000
# Shuffling more takes seconds and gigabytes, so the first samples then stand for the first batch.
_MOST_SHUFFLED = 1 << 22
_MOST_COMPARED = 2000
_LADDER_STEP = 1.3


@dataclass(frozen=True)
class ScanLimits:
    """How much of a dataset is read in search of its largest sample."""

    items: int = 256
    seconds: float = 2.0
    epochs: int = 1
    """How often the run will go through it, which gives a rare batch as many chances."""


class _Item(NamedTuple):
    key: Any
    value: Any
    shapes: Shapes
    size_bytes: int

    @property
    def elements(self) -> int:
        return max(elements_in(self.shapes), 1)


def is_map_style(loader: object) -> bool:
    """Whether it is a DataLoader that can be read without taking data away from the run."""
    is_built = isinstance(loader, DataLoader) and hasattr(loader, "batch_sampler")
    return is_built and not isinstance(getattr(loader, "dataset", None), IterableDataset)


def iterates_itself(loader: DataLoader) -> bool:
    return type(loader).__iter__ is not DataLoader.__iter__


def profile_of(loader: DataLoader, scan: ScanLimits, ranks: int = 1) -> LoaderProfile:
    """Scan a loader whose samples `ranks` processes will share."""
    deadline = time.monotonic() + scan.seconds
    if loader.batch_sampler is None:
        return _from_whole_batches(loader, list(islice(loader.sampler, _MOST_INDICES)), scan, deadline)
    batches = index_batches(loader)
    size = max(map(len, batches))
    if any(len(batch) != size for batch in batches[:-1]) and declared_size(loader) != size:
        return _from_whole_batches(loader, batches, scan, deadline)
    profile = _from_samples(loader, batches, size, scan, deadline, ranks)
    profile = replace(profile, ranks=ranks, drops_last=bool(getattr(loader.batch_sampler, "drop_last", False)))
    share = math.ceil((profile.samples or size) / ranks)
    return replace(profile, size=share, input_bytes=profile.input_bytes * share // size) if share < size else profile


def declared_size(loader: DataLoader) -> int | None:
    size = getattr(loader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def index_batches(loader: DataLoader) -> list[Sequence[Any]]:
    """The start of an epoch of a loader, as lists of indices. One batch is enough of torch's own samplers."""
    if _covers_dataset(loader) and len(loader.dataset) > _MOST_SHUFFLED:  # type: ignore[arg-type]
        return [list(range(min(declared_size(loader) or 1, len(loader.batch_sampler.sampler))))]  # type: ignore[union-attr]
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
    """The first batch of a loader, through its own `__iter__` and with no worker."""
    return next(iter(copy_loader(loader, **WITHOUT_WORKERS, **attributes)))


def _covers_dataset(loader: DataLoader) -> bool:
    sampler = getattr(loader.batch_sampler, "sampler", None)
    plain = type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
    indexed = getattr(sampler, "data_source", getattr(sampler, "dataset", ()))
    return type(loader.batch_sampler) is BatchSampler and plain and len(indexed) == len(loader.dataset)  # type: ignore[arg-type]


def _from_samples(
    loader: DataLoader, batches: list[Sequence[Any]], size: int, scan: ScanLimits, deadline: float, ranks: int
) -> LoaderProfile:
    keys, draws = _order_of(loader, batches, size, scan.epochs, ranks)
    places = batches[0] if isinstance(keys, range) else range(len(batches[0]))
    leaders, extremes = _Leaders(), Extremes()
    # Batches are built later, when the loader of another epoch may have changed this one's settings.
    collate = shallow_copy(loader.collate_fn)

    def read(place: int) -> _Item:
        item, tensors = _read(loader, keys[place])
        leaders.add(place, item)
        extremes.add([place], tensors, [item])
        return item

    # The first batch gets at most half of the allowance, since a large sample may come anywhere.
    first = list(map(read, _until((time.monotonic() + deadline) / 2, places[: max(scan.items // 2, 1)])))
    room, known = scan.items - len(first), set(places[: len(first)])
    others = _spread(range(len(keys)), len(keys) if len(keys) <= scan.items else room) if room > 0 else []
    others = [place for place in others if place not in known]
    is_stacked = loader.collate_fn is default_collate
    if type(loader.dataset) is TensorDataset and is_stacked:
        _add_rows(extremes, loader.dataset, keys, others)
    else:
        for place in _until(deadline, others):
            read(place)

    def builder(items: list[_Item], filler: _Item | None) -> Sized:
        if not iterates_itself(loader):
            return partial(Collated, collate, [item.value for item in items], filler and [filler.value])
        indices = filled_up([item.key for item in items], filler and [filler.key], size)
        batch = draw(loader, batch_sampler=[indices])
        if not has_dimension(batch, size):
            raise ValueError(f"{type(loader).__name__} makes its batches without its batch sampler")
        return partial(Resized, batch, size, size)

    def mixed(choose: Callable[[int], list[_Item]]) -> Sized:
        return builder(choose(size), None) if iterates_itself(loader) else partial(_mixed, collate, choose)

    largest, sizes = leaders.largest, tuple(map(int, leaders.ladder.sizes.values()))
    profile = LoaderProfile(size, builder(first, None), None, draws.samples, len(sizes), largest.size_bytes * size)
    if not leaders.vary:
        mixes = () if iterates_itself(loader) else tuple(tuple(map(mixed, each)) for each in extremes.mixes(draws))
        return replace(profile, others=mixes, may_vary=not is_stacked or size == 1)
    spread = SizeSpread(sizes, "padded", builder([leaders.smallest], None)) if min(sizes) < max(sizes) else None
    profile = replace(profile, first=profile.worst, spread=spread)
    if spread is None or not _sums(loader, largest, leaders.smallest):
        return replace(profile, worst=builder(leaders.batch(), largest))
    # A batch that was seen is the least that the worst can be.
    seen_mean = sum(item.elements for item in first) / size
    heads = [(float(item.elements), item) for item in leaders.longest()]

    def total(count: int) -> float:
        return max(worst_total(leaders.ladder.sizes, count, draws), seen_mean * count, largest.elements)

    return replace(
        profile,
        worst=mixed(lambda count: leaders.ladder.mix(count, draws, total(count), heads)),
        input_bytes=int(largest.size_bytes * total(size) / largest.elements),
        spread=spread._replace(kind="summed", worst_total=total),
    )


def _order_of(
    loader: DataLoader, batches: list[Sequence[Any]], size: int, epochs: int, ranks: int
) -> tuple[Sequence[Any], Draws]:
    """The keys of an epoch's samples, and how they are drawn."""
    if _covers_dataset(loader):
        sampler = loader.batch_sampler.sampler  # type: ignore[union-attr]
        in_order = type(sampler) is SequentialSampler or getattr(sampler, "shuffle", None) is False
        shuffled = not in_order or ranks > 1 or type(sampler) is DistributedSampler
        draws = Draws(len(sampler), epochs, in_order, shuffled, getattr(sampler, "replacement", False))
        return range(len(loader.dataset)), draws  # type: ignore[arg-type]
    keys = [key for batch in batches for key in batch]
    samples = len(keys)
    if samples >= _MOST_INDICES:
        with suppress(TypeError, NotImplementedError):  # An endless sampler has no length.
            samples = len(loader) * size
    some = keys[:_MOST_COMPARED]
    return keys, Draws(samples, epochs, in_order=True, shuffled=True, repeats=len(set(map(repr, some))) < len(some))


def _add_rows(extremes: Extremes, dataset: TensorDataset, keys: Sequence[Any], places: list[int]) -> None:
    """The samples of tensors are views that are all of one shape, so only their values are of interest."""
    rows = [keys[place] for place in places]
    if rows and any(not tensor.is_floating_point() for tensor in dataset.tensors):
        taken = [each[rows] if each.dtype in COUNTING and each.is_cpu else torch.empty(0) for each in dataset.tensors]
        extremes.add(places, taken, [_Item(row, dataset[row], {}, 0) for row in rows])


def _sums(loader: DataLoader, largest: _Item, smallest: _Item) -> bool:
    """Whether a small sample beside a large one takes less room than a second large one."""
    try:
        mixed, large = (
            tensor_bytes(build_batch(Collated(loader.collate_fn, [largest.value, other.value], None, 2)))
            for other in (smallest, largest)
        )
    except Exception:
        return False
    return large - mixed > (largest.size_bytes - smallest.size_bytes) / 2 > 0


def _from_whole_batches(loader: DataLoader, batches: list[Any], scan: ScanLimits, deadline: float) -> LoaderProfile:
    """Scan by batch, for a sampler that fills each up to a number of tokens or a dataset that yields whole ones."""
    batched = loader.batch_sampler is not None
    extremes = [max(batches, key=len), min(batches[:-1], key=len)] if batched else []
    items: list[_Item] = []
    sizes: list[int] = []
    seen = 0
    chosen = [batches[0], *extremes, *_spread(batches, max(scan.items - 1, 1))]
    sampler = "batch_sampler" if batched else "sampler"
    drawn: Iterable[Any] = copy_loader(loader, **WITHOUT_WORKERS, **{sampler: chosen})
    if iterates_itself(loader):  # It may read far ahead.
        drawn = (draw(loader, **{sampler: [indices]}) for indices in chosen)
    for indices, batch in _until(deadline, zip(chosen, drawn, strict=False)):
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
    spread = SizeSpread(tuple(sizes), "batches", partial(Resized, smallest.value, smallest.key, size))
    return LoaderProfile(
        size,
        partial(Resized, largest.value, largest.key, size),
        partial(Resized, first.value, first.key, size) if varies else None,
        samples,
        min(seen, samples or seen),
        largest.size_bytes,
        spread=spread if min(sizes) < max(sizes) else None,
        whole=None if batched else largest.value,
    )


class _Leaders:
    """The samples that set the size of a padded batch: the largest, and the longest in each dimension of each field."""

    def __init__(self) -> None:
        self.ladder: Ladder[_Item] = Ladder(_LADDER_STEP)
        self.vary = False
        self._by_size: dict[int, _Item] = {}
        self._by_dimension: dict[tuple[Any, int], tuple[int, _Item]] = {}

    @property
    def largest(self) -> _Item:
        return self._by_size[max(self._by_size)]

    def add(self, position: int, item: _Item) -> None:
        self.vary = self.vary or (bool(self._by_size) and item.shapes != self.largest.shapes)
        if not self._by_size or item.elements < self.smallest.elements:
            self.smallest: _Item = item
        self.ladder.add(position, item.elements, item)
        self._by_size.setdefault(item.elements, item)
        self._by_size = {size: self._by_size[size] for size in sorted(self._by_size)[-2:]}
        for path, shape in item.shapes.items():
            for dimension, length in enumerate(shape):
                if length > self._by_dimension.get((path, dimension), (-1,))[0]:
                    self._by_dimension[path, dimension] = length, item

    def longest(self) -> list[_Item]:
        largest = self.largest
        items = {id(largest): largest}
        for (path, dimension), (length, item) in self._by_dimension.items():
            shape = largest.shapes.get(path, ())
            if dimension >= len(shape) or shape[dimension] < length:
                items[id(item)] = item
        return list(items.values())

    def batch(self) -> list[_Item]:
        # One shorter sample brings padding, without which attention may skip its mask and need less.
        return list({id(item): item for item in (*self.longest(), self._by_size[min(self._by_size)])}.values())


def _read(loader: DataLoader, key: Any) -> tuple[_Item, list[torch.Tensor]]:
    """A sample, and its tensors as a batch of one."""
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
        return _Item(key, samples[0], shapes_in(samples[0]), 0), []
    tensors = tensors_in(alone)
    return _Item(key, samples[0], shapes_in(tensors) or shapes_in(samples[0]), tensor_bytes(alone)), tensors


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


def _mixed(collate: Callable[[Any], Any], choose: Callable[[int], list[_Item]], size: int | None) -> Collated:
    return Collated(collate, [item.value for item in choose(size or 1)], None, size)
