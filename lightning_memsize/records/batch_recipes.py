"""Batches that do not exist yet. `inputs/data/building.py` builds one from its recipe.

A batch is built only inside a rehearsal, where stacking or repeating real samples takes no memory. So a search can try
a batch of a million samples.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Collated:
    """A batch that the user's `collate_fn` makes of these samples."""

    collate_fn: Any
    """The loader's function from a list of samples to a batch."""
    samples: list[Any]
    """The samples that the batch starts with."""
    filler: list[Any] | None
    """The samples that are repeated to fill the rest of the batch. With None, `samples` are."""
    size: int | None
    """The number of samples in the batch, or None for as many as `samples` has."""


@dataclass(frozen=True, eq=False)
class Resized:
    """A real batch, cut or repeated in the proportion in which its loader's batch size changes."""

    batch: Any
    """The real batch, or a `LazyBatch` that stands for one."""
    count: int | None
    """The number of samples in `batch`."""
    loader_size: int | None
    """The batch size of the loader that `batch` came from."""
    new_loader_size: int | None
    """The batch size that the loader is to have. If any of the three numbers is None, the batch stays as it is."""


@dataclass(frozen=True, eq=False)
class Combined:
    """One batch of each of several loaders, in the structure that the step gets them in."""

    parts: tuple[BatchRecipe, ...]
    """The batch of each loader, in the flat order of the loaders."""
    structure: Any
    """A CombinedLoader that holds no loaders, or the class `list` for a plain list."""


BatchRecipe = Collated | Resized | Combined
