"""This module makes copies of a DataLoader with another batch size. The user's loader is never changed.

A copy differs in its batch sampler, which is the first of these that applies:

1. `SplitBatches`, if the new size divides the old and gradient accumulation is to make up for it.
2. A copy of the user's batch sampler with another `batch_size`, if the sampler goes by that attribute.
3. `RegroupedBatches`, which puts the same indices into batches of the new size.
"""

import copy
import math
from collections import deque
from collections.abc import Iterator, Sized
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from lightning_memsize._compat.lightning_loaders import copy_loader, tracked_like, untracked
from lightning_memsize.inputs.batches import tensor_bytes
from lightning_memsize.inputs.data.reading import reading_data
from lightning_memsize.inputs.data.samplers import first_batch_of, index_batches, iterates_itself
from lightning_memsize.inputs.data.scan import declared_size
from lightning_memsize.isolation.sealed import run_sealed
from lightning_memsize.records.choice import BatchChoice, even_edges

# The attribute in which a copy holds the user's loader. Lightning stores what it is given back in a user's
# CombinedLoader, so a reload can meet one of our copies.
_ORIGINAL = "_memsize_original"
# How many of a batch sampler's batches are looked at to learn its batch size.
_BATCHES_TRIED = 1000


class _BatchSamplerWrapper:
    """A batch sampler over the user's, whose attributes, such as `sampler` and `set_epoch`, stay within reach."""

    def __init__(self, batches: Any, batch_size: int) -> None:
        self.batches = batches
        """The user's batch sampler."""
        self.batch_size = batch_size
        self._counted_sizes: list[tuple[int, int]] | None = None

    def __getattr__(self, name: str) -> Any:
        # `copy` and `pickle` look for special methods on an object that has no `batches` yet.
        if name == "batches" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.batches, name)

    def _original_sizes(self) -> list[tuple[int, int]]:
        """Return the sizes of the user's batches in an epoch, each with a number of batches that have it."""
        if type(self.batches) is BatchSampler:
            return _sizes_of_plain(self.batches)
        # Counting takes a sealed process, so it is done once.
        if self._counted_sizes is None:
            self._counted_sizes = [(size, 1) for size in _sizes_drawn_by(self.batches, len(self.batches))]
        return self._counted_sizes


def _sizes_of_plain(batch_sampler: Any) -> list[tuple[int, int]]:
    """Return the sizes of the batches of torch's own BatchSampler, each with the number of batches that have it."""
    full_batches, leftover_samples = divmod(len(batch_sampler.sampler), batch_sampler.batch_size)
    sizes = [(batch_sampler.batch_size, full_batches)]
    if leftover_samples and not batch_sampler.drop_last:
        sizes.append((leftover_samples, 1))
    return sizes


class SplitBatches(_BatchSamplerWrapper):
    """Cuts each of the user's batches into micro-batches, so that an optimizer step sees the same samples as before.

    Take batches of 12 that become 3 `parts` with a `batch_size` of 4. A short last batch of 6 is cut into 4 and 2.
    Gradient accumulation gives each loss a third of the weight, where these two should have 4/6 and 2/6. So their
    `weights` are 2 and 1.
    """

    def __init__(self, batches: Any, batch_size: int, parts: int, *, in_step: bool) -> None:
        """With `in_step` a short batch is cut as often as a full one, to keep pace with later batches or other loaders.

        That goes only as far as it leaves two samples in each micro-batch.
        """
        super().__init__(batches, batch_size)
        self.parts = parts
        self.in_step = in_step
        self.weights: deque[float] = deque()
        """The factor for the loss of each micro-batch that has been yielded and not yet used."""

    def __iter__(self) -> Iterator[list[Any]]:
        self.weights.clear()
        for batch in self.batches:
            indices = list(batch)
            for start, end in pairwise(self._edges(len(indices))):
                # This is the micro-batch's share of its batch, over the share that accumulation gives it.
                self.weights.append((end - start) * self.parts / max(len(indices), 1))
                yield indices[start:end]

    def __len__(self) -> int:
        micro_batches = 0
        for size, batches in self._original_sizes():
            micro_batches += (len(self._edges(size)) - 1) * batches
        return micro_batches

    def _edges(self, size: int) -> list[int]:
        """Return where to cut a batch. Micro-batches of one sample are avoided, because BatchNorm refuses them."""
        fewest_micro_batches = max(math.ceil(size / self.batch_size), 1)
        if self.in_step:
            micro_batches = max(fewest_micro_batches, size // 2)
        elif size % self.batch_size == 1:
            # Full micro-batches would leave one sample over, so the batch is cut evenly.
            micro_batches = fewest_micro_batches
        else:
            return [*range(0, size, self.batch_size), size]
        return even_edges(size, min(micro_batches, self.parts))


class RegroupedBatches(_BatchSamplerWrapper):
    """Yields the indices of a batch sampler that has no size to set, in batches of another size."""

    def __iter__(self) -> Iterator[list[Any]]:
        indices = chain.from_iterable(self.batches)
        while batch := list(islice(indices, self.batch_size)):
            yield batch

    def __len__(self) -> int:
        samples = sum(size * batches for size, batches in self._original_sizes())
        return math.ceil(samples / self.batch_size)


def unresized(loader: Any) -> Any:
    """Return the user's loader that a resized copy was made from. Any other loader is returned as it is."""
    return getattr(loader, "__dict__", {}).get(_ORIGINAL, loader)


def is_stateful(loader: object) -> bool:
    """Return whether a loader can save its position in a checkpoint."""
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def resized(loader: DataLoader, choice: BatchChoice, *, alone: bool) -> DataLoader:
    """Return a copy of the loader with its batch size changed in the proportion of `choice`.

    `alone` says that the loader is the only one of its loop.
    """
    original = untracked(loader.batch_sampler)
    is_plain = type(original) is BatchSampler
    if alone and not is_plain:
        size = choice.batch_size
    else:
        # A loader may have another size than the requested one, beside others or when it is built anew each epoch.
        size = math.ceil(_batch_size_of(original) * choice.ratio)

    batch_sampler: Any
    # A stateful loader may reach into its batch sampler to save its position, so it keeps that class.
    if choice.keeps_effective_batch and not is_stateful(loader):
        # Only in a plain loader is a short batch the last one, and only if it is alone does no other go on after it.
        batch_sampler = SplitBatches(original, size, choice.factor, in_step=not (alone and is_plain))
    else:
        batch_sampler = _copy_with_size(original, size)
        if batch_sampler is None or _has_no_batches(batch_sampler):
            batch_sampler = RegroupedBatches(original, size)

    attributes = {"batch_sampler": tracked_like(loader.batch_sampler, batch_sampler), _ORIGINAL: loader}
    # A DataLoader that was given a batch sampler has no `batch_size` of its own.
    if loader.batch_size:
        attributes["batch_size"] = size
    return copy_loader(loader, **attributes)


def _has_no_batches(batch_sampler: Any) -> bool:
    """Return whether a batch sampler says that it is empty. An endless one has no length to say so with."""
    try:
        return len(batch_sampler) == 0
    except TypeError:
        return False


def _batch_size_of(batch_sampler: Any) -> int:
    """Return the size of a batch sampler's full batches."""
    size = getattr(batch_sampler, "batch_size", None)
    if not isinstance(size, int):
        return max(_sizes_drawn_by(batch_sampler))
    if type(batch_sampler) is BatchSampler and isinstance(batch_sampler.sampler, Sized):
        return min(size, len(batch_sampler.sampler))
    return size


def _sizes_drawn_by(batch_sampler: Any, most_batches: int = _BATCHES_TRIED) -> list[int]:
    """Return the sizes of a batch sampler's first batches. A sealed process draws them, so it does not advance."""
    return run_sealed(partial(_sizes_of_first, batch_sampler, most_batches))


def _sizes_of_first(batch_sampler: Any, most_batches: int) -> list[int]:
    with reading_data():
        return [len(batch) for batch in islice(batch_sampler, most_batches)]


def _copy_with_size(batch_sampler: Any, size: int) -> Any:
    """Return a copy of a batch sampler with another `batch_size`, or None if it has none or takes no notice of it."""
    if not isinstance(getattr(batch_sampler, "batch_size", None), int):
        return None
    clone = copy.copy(batch_sampler)
    vars(clone)["batch_size"] = size
    if type(batch_sampler) is BatchSampler:
        return clone

    new_largest = max(_sizes_drawn_by(clone))
    old_largest = max(_sizes_drawn_by(batch_sampler))
    has_grown = new_largest > old_largest
    should_grow = size > batch_sampler.batch_size
    if new_largest <= size and has_grown == should_grow:
        return clone
    return None


def obstacle_in(
    loader: DataLoader, choice: BatchChoice, *, alone: bool, shapes_vary: bool, training: bool
) -> str | None:
    """Return why a loader cannot be resized, as the end of a sentence, or None. Call it in a sealed process."""
    if loader.batch_sampler is None:
        return "its DataLoader has batch_size=None, so the dataset makes the batches"

    resized_loader = resized(loader, choice, alone=alone)
    # Regrouping could mix samples that the user's sampler keeps apart by shape, and hides that sampler's class.
    is_regrouped = isinstance(resized_loader.batch_sampler, RegroupedBatches)
    if is_regrouped and (shapes_vary or is_stateful(loader)):
        return f"{type(loader.batch_sampler).__name__} has no batch_size that can be set"

    size = max(len(batch) for batch in index_batches(loader))
    must_split_evenly = training and not alone and choice.keeps_effective_batch
    if must_split_evenly and (declared_size(loader) or size) % choice.factor != 0:
        return f"the batch size {size} of one of its loaders cannot be cut into {choice.factor} equal parts"

    if iterates_itself(loader) and not _follows_batch_size(loader, resized_loader, should_grow=choice.ratio > 1):
        return f"{type(loader).__name__} yields the same batches whatever its batch size is"
    return None


def _follows_batch_size(loader: DataLoader, resized_loader: DataLoader, *, should_grow: bool) -> bool:
    """Return whether the first batch of the resized loader is larger than the loader's, or smaller, as it should be."""
    old_bytes = tensor_bytes(first_batch_of(loader))
    new_bytes = tensor_bytes(first_batch_of(resized_loader))
    if should_grow:
        return new_bytes > old_bytes
    return new_bytes < old_bytes
