"""Feed: the batches of all the loaders of one loop."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fractions import Fraction
from importlib import import_module
from itertools import product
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
from lightning_memsize.inputs.data.scan import ScanLimits, is_map_style, profile_of
from lightning_memsize.inputs.trainer_settings import queue_of
from lightning_memsize.records.batch_recipes import BatchRecipe, Combined
from lightning_memsize.records.job import LazyBatch
from lightning_memsize.records.schedule import EpochProfile


class StreamError(Exception):
    """A batch cannot be read without taking it from the run."""


@dataclass(frozen=True)
class BatchSource:
    profiles: tuple[LoaderProfile, ...]
    structure: Any = None
    """How one batch of each loader is put together for the step, as `Combined` has it. None if they take turns."""
    most: int | None = None
    """The largest batch size that the data can fill on one device."""

    @property
    def size(self) -> int | None:
        """The batch size, which for several loaders is the largest."""
        return max((profile.size for profile in self.profiles if profile.size), default=None)

    @property
    def varies(self) -> bool:
        return any(profile.first for profile in self.profiles)

    @property
    def is_divisible(self) -> bool:
        """Whether its size counts samples, unlike the first dimension of one graph, which counts nodes."""
        wholes = [each for each in self.profiles if each.whole is not None and not isinstance(each.whole, LazyBatch)]
        return all(form_of(each.whole, each.size) for each in wholes)

    def batches(self, size: int | None = None, *, first: bool = False) -> tuple[LazyBatch, ...]:
        """What `Job.batches` holds at this batch size: the worst batches, or the first."""
        batches = [_lazy_batch(profile, profile.size_at(self.ratio(size)), first=first) for profile in self.profiles]
        if self.structure is None:
            return tuple(batches)
        return (_combined(batches, self.structure),)

    def ratio(self, size: int | None) -> Fraction:
        return Fraction(size, self.size) if size and self.size else Fraction(1)


def _lazy_batch(profile: LoaderProfile, size: int | None, *, first: bool) -> LazyBatch:
    epoch = profile.epoch(size)
    if not first:
        return LazyBatch(profile.worst(size), epoch, size)
    recipe_at = profile.first or profile.worst
    return LazyBatch(recipe_at(size), EpochProfile(length=epoch.length, queues=epoch.queues), size)


def _combined(batches: list[LazyBatch], structure: Any) -> LazyBatch:
    """Return the batch that a step gets from several loaders at once, with an epoch that has all their variations."""

    def together(replacements: list[BatchRecipe | None]) -> Combined:
        pairs = zip(replacements, batches, strict=True)
        return Combined(tuple(replacement or batch.recipe for replacement, batch in pairs), structure)

    def with_one(loader_index: int, replacement: BatchRecipe) -> Combined:
        return together([replacement if index == loader_index else None for index in range(len(batches))])

    epochs = [batch.epoch for batch in batches]
    others = []
    for loader_index, epoch in enumerate(epochs):
        for recipes in epoch.others:
            others.append(tuple(with_one(loader_index, recipe) for recipe in recipes))
    reloads = sorted({first for epoch in epochs for first, _ in epoch.reloaded})
    least = min(epochs, key=lambda epoch: epoch.smaller_share)
    combined_epoch = replace(
        least,
        smaller=together([epoch.smaller for epoch in epochs]) if least.smaller else None,
        length=max((epoch.length for epoch in epochs if epoch.length), default=None),
        others=tuple(others),
        reloaded=tuple((first, together([epoch.at(first) for epoch in epochs])) for first in reloads),
        queues=tuple(queue for epoch in epochs for queue in epoch.queues),
    )
    return LazyBatch(together([None] * len(batches)), combined_epoch, batches[0].size)


@dataclass(frozen=True)
class Loaders:
    """What a loop will be given, found without starting any of it."""

    each: list[Any]
    structure: Any
    ranks: list[int]
    """How many ranks share each loader's samples."""
    limit: int | float
    """The Trainer's, on the batches of each."""

    def most(self, samples: list[int | None], sizes: list[int | None]) -> int | None:
        """The largest batch size, as `BatchSource.size` counts it, that every loader can fill."""
        counts = [
            math.ceil(count / ranks) * max(filter(None, sizes)) // size
            for count, size, ranks in zip(samples, sizes, self.ranks, strict=True)
            if count and size
        ]
        return min(counts, default=None)


def loaders_of(trainer: Trainer, role: str, *, on_a_copy: bool = False) -> Loaders:
    """A loop's loaders. With `on_a_copy`, what a `*_dataloader` hook assigns to its owner does not stay there."""
    source, hook = source_of(loop_of(trainer, role))
    if hook is not None:
        with ExitStack() as stack:
            for logger, name in product(trainer.loggers, ("log_metrics", "log_hyperparams")):
                stack.enter_context(patch(Effect.MUTED_LOGGERS, logger, name, ignore))
            source = getattr(shallow_copy(source) if on_a_copy else source, hook)()
    combined_type = import_module(f"{package_of(trainer).__name__}.utilities").CombinedLoader
    if not isinstance(source, combined_type):
        source = combined_type(source, "max_size_cycle" if role == "fit" else "sequential")
    each = list(source.flattened)
    shared = [is_map_style(loader) and gets_distributed_sampler(trainer, loader) for loader in each]
    ranks = [trainer.world_size if is_shared else 1 for is_shared in shared]
    structure = None if is_sequential(source) else with_parts(source, [None] * len(each))
    return Loaders(each, structure, ranks, getattr(trainer, LIMITS[role]))


def batch_source_of(loaders: Loaders, scan: ScanLimits, *, consume_streams: bool = False) -> BatchSource:
    if not (consume_streams or all(map(is_map_style, loaders.each))):
        raise StreamError("the data is a stream")
    profiles = [
        profile_of(loader, scan, ranks) if is_map_style(loader) else _taken_from(loader)
        for loader, ranks in zip(loaders.each, loaders.ranks, strict=True)
    ]
    pairs = zip(profiles, loaders.each, strict=True)
    profiles = [replace(profile, limit=loaders.limit, queue=queue_of(loader)) for profile, loader in pairs]
    most = loaders.most([profile.samples for profile in profiles], [profile.size for profile in profiles])
    return BatchSource(tuple(profiles), loaders.structure, most)


def _taken_from(stream: Any) -> LoaderProfile:
    batch = next(iter(stream))
    return profile_of_batch(batch, batch_size_of(batch))
