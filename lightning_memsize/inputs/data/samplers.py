"""This module asks a DataLoader's samplers which indices an epoch takes, and in what order.

Asking advances the samplers and their random generators, so it is done only in a sealed process.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_memsize._compat.lightning_loaders import WITHOUT_WORKERS, copy_loader
from lightning_memsize.inputs.data.summed_sizes import Sampling

MOST_INDICES = 200_000
"""How many indices are taken from a sampler that picks its own, and that may never end."""
# Shuffling a longer dataset takes seconds and gigabytes, so its first samples then stand for the first batch.
_MOST_SHUFFLED = 1 << 22
# How many of an epoch's first indices are searched for one that comes twice.
_MOST_COMPARED = 2000


class EpochOrder(NamedTuple):
    """The samples that an epoch takes. A sample's position is its place in `indices`."""

    indices: Sequence[Any]
    """The dataset's index of each sample: the whole range for torch's own samplers, and otherwise as they came."""
    first_batch: Sequence[int]
    """The positions of the samples of the first batch."""
    sampling: Sampling


def iterates_itself(loader: DataLoader) -> bool:
    """Return whether a loader's class has its own `__iter__`, so that a batch may not be what `collate_fn` returns."""
    return type(loader).__iter__ is not DataLoader.__iter__


def first_batch_of(loader: DataLoader, **attributes: Any) -> Any:
    """Return the first batch of a copy of the loader that has these attributes and no workers."""
    return next(iter(copy_loader(loader, **WITHOUT_WORKERS, **attributes)))


def index_batches(loader: DataLoader) -> list[Sequence[Any]]:
    """Return the start of an epoch as lists of indices. The loader must have a batch sampler.

    What torch's own samplers do is known, so they are asked for only one batch.
    """
    batch_sampler: Any = loader.batch_sampler
    dataset: Any = loader.dataset
    has_standard_samplers = _has_standard_samplers(loader)
    if has_standard_samplers and len(dataset) > _MOST_SHUFFLED:
        size = min(batch_sampler.batch_size, len(batch_sampler.sampler))
        return [list(range(size))]

    # DataLoader draws its workers' seed before the sampler draws its own, so this makes the first batch the real one.
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    wanted_indices = 1 if has_standard_samplers else MOST_INDICES
    taken_indices = 0
    batches: list[Sequence[Any]] = []
    for batch in batch_sampler:
        indices = list(batch)
        batches.append(indices)
        taken_indices += len(indices)
        if taken_indices >= wanted_indices:
            break
    if not batches:
        raise ValueError("the loader has no batches")
    return batches


def epoch_order(loader: DataLoader, batches: list[Sequence[Any]], size: int, epochs: int, ranks: int) -> EpochOrder:
    """Return the samples of an epoch. `batches` is what `index_batches` gave, and a full one has `size` samples."""
    if _has_standard_samplers(loader):
        return _standard_order(loader, batches[0], epochs, ranks)

    indices = [index for batch in batches for index in batch]
    samples = len(indices)
    if samples >= MOST_INDICES:
        with suppress(TypeError, NotImplementedError):  # An endless sampler has no length.
            samples = len(loader) * size
    # An index may be any object, also one that cannot be hashed.
    compared = [repr(index) for index in indices[:_MOST_COMPARED]]
    has_repeats = len(set(compared)) < len(compared)
    # The positions follow the order of this epoch, and another epoch may have any other.
    sampling = Sampling(samples, epochs, in_order=True, shuffled=True, with_replacement=has_repeats)
    return EpochOrder(indices, range(len(batches[0])), sampling)


def _standard_order(loader: Any, first_batch: Sequence[int], epochs: int, ranks: int) -> EpochOrder:
    """Return the order of a loader with torch's own samplers, in which a sample's position is its index."""
    sampler = loader.batch_sampler.sampler
    in_order = type(sampler) is SequentialSampler or getattr(sampler, "shuffle", None) is False
    # A rank gets every n-th sample, so even without shuffling its batches are not runs of neighbours.
    is_distributed = ranks > 1 or type(sampler) is DistributedSampler
    sampling = Sampling(
        samples=len(sampler),
        epochs=epochs,
        in_order=in_order,
        shuffled=is_distributed or not in_order,
        with_replacement=getattr(sampler, "replacement", False),
    )
    return EpochOrder(range(len(loader.dataset)), first_batch, sampling)


def _has_standard_samplers(loader: Any) -> bool:
    """Return whether the sampler and the batch sampler are torch's own, and may take any index of the dataset."""
    if type(loader.batch_sampler) is not BatchSampler:
        return False
    sampler: Any = loader.batch_sampler.sampler
    if type(sampler) in (SequentialSampler, RandomSampler):
        return len(sampler.data_source) == len(loader.dataset)
    if type(sampler) is DistributedSampler:
        return len(sampler.dataset) == len(loader.dataset)  # type: ignore[arg-type]
    return False
