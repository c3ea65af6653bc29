"""This module finds the loaders of one of the Trainer's loops, and describes the batches that its step gets from them.

`loaders_of` returns the loop's `Loaders`, and `batch_source_of` scans them into a `BatchSource`.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fractions import Fraction
from importlib import import_module
from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize._compat.classes import package_of
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_loaders import (
    LIMITS,
    gets_distributed_sampler,
    is_sequential,
    loop_of,
    source_of,
)
from lightning_memsize._compat.objects import shallow_copy
from lightning_memsize._compat.patching import ignore, patch
from lightning_memsize.inputs.batches import batch_size_of
from lightning_memsize.inputs.cutting.forms import form_of
from lightning_memsize.inputs.data.building import with_parts
from lightning_memsize.inputs.data.loader_profile import LoaderProfile, profile_of_batch
from lightning_memsize.inputs.data.scan import is_map_style, profile_of
from lightning_memsize.inputs.data.scan_order import ScanLimits
from lightning_memsize.inputs.trainer_settings import queue_of
from lightning_memsize.records.batch_recipes import BatchRecipe, Combined
from lightning_memsize.records.job import LazyBatch
from lightning_memsize.records.schedule import EpochProfile


class StreamError(Exception):
    """A batch cannot be read before the run starts, usually because that would take it from the run."""


@dataclass(frozen=True)
class Loaders:
    """The loaders that a loop will be given, found without starting any of them."""

    each: list[Any]
    """The loaders, in the flat order of Lightning's CombinedLoader."""
    structure: Any
    """How one batch of each loader is put together for the step, as in `Combined`, or None if they take turns."""
    ranks: list[int]
    """The number of ranks that share each loader's samples."""
    limit: int | float
    """The Trainer's `limit_train_batches` or its like, which applies to each loader."""

    def arranged(self, parts: list[Any]) -> Any:
        """Return one thing for each loader, in the structure in which the Trainer shows its loaders."""
        if self.structure is not None:
            return with_parts(self.structure, parts).iterables
        return parts[0] if len(parts) == 1 else parts


@dataclass(frozen=True)
class BatchSource:
    """The batches of all the loaders of one loop, at any batch size.

    The loop's batch size is the largest of its loaders'. When that changes, the others change in proportion: with
    loaders of 32 and 8 samples, `batches(16)` describes batches of 16 and 4.
    """

    profiles: tuple[LoaderProfile, ...]
    """The profile of each loader."""
    structure: Any = None
    """How one batch of each loader is put together for the step, as in `Combined`, or None if they take turns."""
    most: int | None = None
    """The largest batch size that the data can fill on one device, if that is known."""

    @property
    def size(self) -> int | None:
        """The loop's batch size, or None if no loader shows one."""
        return _largest_size(self.profiles)

    @property
    def varies(self) -> bool:
        """Whether the batches of any loader were seen to differ in shape."""
        return any(profile.first is not None for profile in self.profiles)

    @property
    def is_divisible(self) -> bool:
        """Whether the batch size counts samples, unlike the first dimension of one graph, which counts nodes."""
        for profile in self.profiles:
            batch = profile.whole_batch
            is_real_batch = batch is not None and not isinstance(batch, LazyBatch)
            if is_real_batch and form_of(batch, profile.size) is None:
                return False
        return True

    def likely(self) -> "BatchSource":
        """Return the source whose worst batches are those that the run is likely to meet."""
        profiles = tuple(replace(profile, worst=profile.likely or profile.worst) for profile in self.profiles)
        return replace(self, profiles=profiles)

    def batches(self, size: int | None = None, *, first: bool = False) -> tuple[LazyBatch, ...]:
        """Return what `Job.batches` holds: the worst batches or the `first`, at this batch size or the loop's own."""
        ratio = Fraction(1)
        if size and self.size:
            ratio = Fraction(size, self.size)
        batches = [_lazy_batch(profile, profile.size_at(ratio), first=first) for profile in self.profiles]
        if self.structure is None:
            return tuple(batches)
        return (_BatchCombiner(batches, self.structure).combined(),)


def _largest_size(profiles: Sequence[LoaderProfile]) -> int | None:
    return max((profile.size for profile in profiles if profile.size), default=None)


def _lazy_batch(profile: LoaderProfile, size: int | None, *, first: bool) -> LazyBatch:
    epoch = profile.epoch(size)
    if not first:
        input_bytes = profile.input_bytes * (size or 1) // (profile.size or 1)
        return LazyBatch(profile.worst(size), epoch, size, input_bytes)
    # An estimate for the first batch is for that batch alone, and leaves out how the others differ from it.
    uniform_epoch = EpochProfile(length=epoch.length, queues=epoch.queues)
    recipe_at = profile.first or profile.worst
    return LazyBatch(recipe_at(size), uniform_epoch, size)


class _BatchCombiner:
    """Puts the batches of several loaders together, for a step that gets one of each at once."""

    def __init__(self, batches: list[LazyBatch], structure: Any) -> None:
        self._batches = batches
        self._epochs = [batch.epoch for batch in batches]
        self._structure = structure

    def combined(self) -> LazyBatch:
        """Return the step's batch, with an epoch that has the variations of all the loaders."""
        recipe = Combined(tuple(batch.recipe for batch in self._batches), self._structure)
        input_bytes = sum(batch.input_bytes for batch in self._batches)
        return LazyBatch(recipe, self._combined_epoch(), self._batches[0].size, input_bytes)

    def _combined_epoch(self) -> EpochProfile:
        epochs = self._epochs
        # The number of batches and their shares are those of the loader whose batches shrink the most.
        most_shrinking = min(epochs, key=lambda epoch: epoch.smaller_share)
        smaller = None
        if most_shrinking.smaller is not None:
            smaller = self._recipe_with([epoch.smaller for epoch in epochs])
        return replace(
            most_shrinking,
            smaller=smaller,
            length=max((epoch.length for epoch in epochs if epoch.length), default=None),
            others=self._others(),
            reloaded=self._reloaded(),
            queues=tuple(queue for epoch in epochs for queue in epoch.queues),
        )

    def _others(self) -> tuple[tuple[BatchRecipe, ...], ...]:
        """Return the `EpochProfile.others` of one loader after another, each beside the other loaders' batches."""
        recipes_by_tensor = []
        for loader_index, epoch in enumerate(self._epochs):
            for tensor_recipes in epoch.others:
                recipes_by_tensor.append(tuple(self._with_one(loader_index, recipe) for recipe in tensor_recipes))
        return tuple(recipes_by_tensor)

    def _reloaded(self) -> tuple[tuple[int, BatchRecipe], ...]:
        """Return the step's worst batch from each epoch on in which any of the loaders changes."""
        first_epochs: set[int] = set()
        for epoch in self._epochs:
            first_epochs.update(first_epoch for first_epoch, _ in epoch.reloaded)
        reloaded = []
        for first_epoch in sorted(first_epochs):
            recipe = self._recipe_with([epoch.at(first_epoch) for epoch in self._epochs])
            reloaded.append((first_epoch, recipe))
        return tuple(reloaded)

    def _with_one(self, loader_index: int, replacement: BatchRecipe) -> Combined:
        """Return the step's batch with that of one loader replaced."""
        replacements: list[BatchRecipe | None] = [None] * len(self._batches)
        replacements[loader_index] = replacement
        return self._recipe_with(replacements)

    def _recipe_with(self, replacements: list[BatchRecipe | None]) -> Combined:
        """Return the step's batch with each loader's batch replaced, except where its replacement is None."""
        pairs = zip(replacements, self._batches, strict=True)
        return Combined(tuple(replacement or batch.recipe for replacement, batch in pairs), self._structure)


def loaders_of(trainer: Trainer, role: str, *, on_a_copy: bool = False) -> Loaders:
    """Return a loop's loaders. With `on_a_copy`, what a `*_dataloader` hook assigns to its owner does not stay."""
    combined = _as_combined_loader(trainer, role, _users_loaders(trainer, role, on_a_copy=on_a_copy))
    loaders = list(combined.flattened)
    ranks = []
    for loader in loaders:
        is_shared = is_map_style(loader) and gets_distributed_sampler(trainer, loader)
        ranks.append(trainer.world_size if is_shared else 1)
    structure = None
    if not is_sequential(combined):
        structure = with_parts(combined, [None] * len(loaders))
    return Loaders(loaders, structure, ranks, limit=getattr(trainer, LIMITS[role]))


def _users_loaders(trainer: Trainer, role: str, *, on_a_copy: bool) -> Any:
    """Return the loaders that were passed to the Trainer, or else what the loop's hook returns with loggers muted."""
    source, hook_name = source_of(loop_of(trainer, role))
    if hook_name is None:
        return source
    with ExitStack() as stack:
        for logger in trainer.loggers:
            stack.enter_context(patch(Effect.MUTED_LOGGERS, logger, "log_metrics", ignore))
            stack.enter_context(patch(Effect.MUTED_LOGGERS, logger, "log_hyperparams", ignore))
        owner = shallow_copy(source) if on_a_copy else source
        return getattr(owner, hook_name)()


def _as_combined_loader(trainer: Trainer, role: str, loaders: Any) -> Any:
    """Return the loaders in a CombinedLoader of the Trainer's own package, with the mode that the loop would use."""
    combined_type = import_module(f"{package_of(trainer).__name__}.utilities").CombinedLoader
    if isinstance(loaders, combined_type):
        return loaders
    mode = "max_size_cycle" if role == "fit" else "sequential"
    return combined_type(loaders, mode)


def batch_source_of(loaders: Loaders, scan: ScanLimits, *, consume_streams: bool = False) -> BatchSource:
    """Scan a loop's loaders. A stream raises StreamError, unless `consume_streams` allows taking its first batch."""
    if not consume_streams and not all(is_map_style(loader) for loader in loaders.each):
        raise StreamError("the data is a stream")
    profiles = []
    for loader, ranks in zip(loaders.each, loaders.ranks, strict=True):
        if is_map_style(loader):
            profile = profile_of(loader, scan, ranks)
        else:
            first_batch = next(iter(loader))
            profile = profile_of_batch(first_batch, batch_size_of(first_batch))
        profiles.append(replace(profile, batch_limit=loaders.limit, queue=queue_of(loader)))
    return BatchSource(tuple(profiles), loaders.structure, most=_largest_fillable_size(profiles, loaders.ranks))


def _largest_fillable_size(profiles: list[LoaderProfile], ranks_by_loader: list[int]) -> int | None:
    """Return the largest batch size of the loop at which every loader of known length can fill a batch on each rank."""
    loop_size = _largest_size(profiles)
    if loop_size is None:
        return None
    fillable_sizes = []
    for profile, ranks in zip(profiles, ranks_by_loader, strict=True):
        if profile.samples and profile.size:
            samples_per_rank = math.ceil(profile.samples / ranks)
            fillable_sizes.append(samples_per_rank * loop_size // profile.size)
    return min(fillable_sizes, default=None)
