"""Copies of a DataLoader with another batch size. The user's loader is never changed."""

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
from lightning_memsize.inputs.data.scan import declared_size, draw, index_batches, iterates_itself
from lightning_memsize.isolation.sealed import run_sealed
from lightning_memsize.records.choice import BatchChoice, even_edges

# Lightning stores what it is given back in a user's CombinedLoader, so a reload can meet one of our copies.
_ORIGINAL = "_memsize_original"
_BATCHES_TRIED = 1000


class _Wrapper:
    """A batch sampler over another, whose attributes, such as `sampler` and `set_epoch`, stay within reach."""

    def __init__(self, batches: Any, batch_size: int) -> None:
        self.batches = batches
        self.batch_size = batch_size

    def __getattr__(self, name: str) -> Any:
        if name == "batches" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.batches, name)

    def _lengths(self) -> list[tuple[int, int]]:
        """The sizes of the original batches in an epoch, each with how often it occurs."""
        batches = self.batches
        if type(batches) is BatchSampler:
            full, rest = divmod(len(batches.sampler), batches.batch_size)  # type: ignore[arg-type]
            return [(batches.batch_size, full), *([(rest, 1)] if rest and not batches.drop_last else [])]
        if "_counted" not in vars(self):
            self._counted = [(size, 1) for size in _sizes_drawn_by(batches, len(batches))]
        return self._counted


class SplitBatches(_Wrapper):
    """Cuts each of the user's batches into pieces, so that an optimizer step sees the samples that it would have."""

    def __init__(self, batches: Any, batch_size: int, parts: int, *, in_step: bool) -> None:
        """With `in_step` a short batch is cut as often as a full one, to keep pace with what comes after it."""
        super().__init__(batches, batch_size)
        self.parts = parts
        self.in_step = in_step
        self.weights: deque[float] = deque()
        """For each piece yielded and not yet used: its share of its batch, over the share that accumulation gives."""

    def __iter__(self) -> Iterator[list[Any]]:
        self.weights.clear()
        for batch in map(list, self.batches):
            for start, end in pairwise(self._edges(len(batch))):
                self.weights.append((end - start) * self.parts / max(len(batch), 1))
                yield batch[start:end]

    def __len__(self) -> int:
        return sum((len(self._edges(size)) - 1) * times for size, times in self._lengths())

    def _edges(self, size: int) -> list[int]:
        """Where to cut a batch. Pieces of one sample are avoided where possible, because BatchNorm refuses them."""
        if not self.in_step and size % self.batch_size != 1:
            return [*range(0, size, self.batch_size), size]
        count = max(math.ceil(size / self.batch_size), size // 2 if self.in_step else 1, 1)
        return even_edges(size, min(count, self.parts))


class RegroupedBatches(_Wrapper):
    """The indices of a batch sampler that has no size to set, in batches of another size."""

    def __iter__(self) -> Iterator[list[Any]]:
        indices = chain.from_iterable(self.batches)
        while batch := list(islice(indices, self.batch_size)):
            yield batch

    def __len__(self) -> int:
        return math.ceil(sum(size * times for size, times in self._lengths()) / self.batch_size)


def unresized(loader: Any) -> Any:
    return getattr(loader, "__dict__", {}).get(_ORIGINAL, loader)


def is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def resized(loader: DataLoader, choice: BatchChoice, *, alone: bool) -> DataLoader:
    """The loader with its batch size changed in the proportion of `choice`. `alone`: it is its loop's only one."""
    batches = untracked(loader.batch_sampler)
    is_plain = type(batches) is BatchSampler
    # A loader that is built anew each epoch may come with another size, and keeps the proportion.
    size = choice.batch_size if alone and not is_plain else math.ceil(_size_of(batches) * choice.ratio)
    # A stateful loader may reach into its batch sampler to save its position, so it keeps that class.
    if choice.exact and not is_stateful(loader):
        batches = SplitBatches(batches, size, choice.factor, in_step=not (alone and is_plain))
    else:
        batches = _with_size(batches, size) or RegroupedBatches(batches, size)
    attributes = {"batch_sampler": tracked_like(loader.batch_sampler, batches), _ORIGINAL: loader}
    return copy_loader(loader, batch_size=loader.batch_size and size, **attributes)


def _size_of(batches: Any) -> int:
    if isinstance(size := getattr(batches, "batch_size", None), int):
        sampler = getattr(batches, "sampler", None)
        return min(size, len(sampler)) if type(batches) is BatchSampler and isinstance(sampler, Sized) else size
    return max(_sizes_drawn_by(batches))


def _sizes_drawn_by(batches: Any, most: int = _BATCHES_TRIED) -> list[int]:
    """Return the sizes of a batch sampler's first batches. A sealed process draws them, so it does not advance."""
    return run_sealed(partial(_sizes_of_first, batches, most))


def _sizes_of_first(batches: Any, most: int) -> list[int]:
    with reading_data():
        return [len(batch) for batch in islice(batches, most)]


def _with_size(batches: Any, size: int) -> Any:
    """A copy of a batch sampler with another `batch_size`, or None if it has none or takes no notice of it."""
    if not isinstance(getattr(batches, "batch_size", None), int):
        return None
    clone = copy.copy(batches)
    vars(clone)["batch_size"] = size
    if type(batches) is BatchSampler:
        return clone
    longest = max(_sizes_drawn_by(clone))
    before = max(_sizes_drawn_by(batches))
    return clone if longest <= size and (longest > before) == (size > batches.batch_size) else None


def obstacle_in(
    loader: DataLoader, choice: BatchChoice, *, alone: bool, shapes_vary: bool, training: bool
) -> str | None:
    """Why this loader cannot be resized, as the end of a sentence. Call it in a sealed process."""
    if loader.batch_sampler is None:
        return "its DataLoader has batch_size=None, so the dataset makes the batches"
    changed = resized(loader, choice, alone=alone)
    if isinstance(changed.batch_sampler, RegroupedBatches) and (shapes_vary or is_stateful(loader)):
        return f"{type(loader.batch_sampler).__name__} has no batch_size that can be set"
    size = max(map(len, index_batches(loader)))
    if training and not alone and choice.exact and (declared_size(loader) or size) % choice.factor:
        return f"the batch size {size} of one of its loaders cannot be cut into {choice.factor} equal parts"
    if iterates_itself(loader):
        before = tensor_bytes(draw(loader))
        after = tensor_bytes(draw(changed))
        if after == before or (after > before) != (choice.ratio > 1):
            return f"{type(loader).__name__} yields the same batches whatever its batch size is"
    return None
