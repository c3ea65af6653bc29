"""A script's loaders: what `iter(loader)` gives while the script is planned, and what is known of each beforehand."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lightning_memsize._compat.lightning_loaders import copy_loader
from lightning_memsize.inputs.data.loader_profile import LoaderProfile
from lightning_memsize.inputs.data.loaders import Loaders, batch_source_of
from lightning_memsize.inputs.data.scan import declared_size
from lightning_memsize.inputs.data.scan_order import ScanLimits
from lightning_memsize.isolation import forking

BATCHES_PER_EVALUATION = 4
"""How many batches a pass gets that runs the model and does not train.

The third batch is like any later one, even if the loader works one batch ahead. The fourth marks where the third ends.
"""


class LoaderKey(NamedTuple):
    """What identifies a loader, in the script's process and in its forks.

    A loader that is built anew each epoch keeps its key, and so do the copies that Fabric and Accelerate make.
    """

    dataset_id: int
    batch_size: int | None


def key_of(loader: DataLoader) -> LoaderKey:
    """Return a loader's key, which is valid for as long as its dataset lives."""
    return LoaderKey(id(loader.dataset), declared_size(loader))


def scan_loader(loader: DataLoader) -> LoaderProfile | None:
    """Read some of a loader's samples, and return its profile, or None if the loader cannot be read.

    The profile is of what DataLoader's own `__iter__` yields. A subclass's `__iter__` still runs in a rehearsal, on top
    of the batches that are built from the profile.
    """
    plain_loader = object.__new__(DataLoader)
    vars(plain_loader).update(vars(copy_loader(loader, pin_memory=False)))
    try:
        # This describes one loader that is combined with no other, shared by one rank, and read to its end.
        loaders = Loaders([plain_loader], None, [1], 1.0)
        profile = batch_source_of(loaders, ScanLimits(), consume_streams=True).profiles[0]
    except Exception:
        return None
    if profile.queue is None:
        return profile
    # The copy pins nothing, but the real loader may.
    return replace(profile, queue=profile.queue._replace(pinned=loader.pin_memory))


def unpinned_and_forking(loader: DataLoader) -> DataLoader:
    """Return a copy of a loader that pins no memory, and whose workers are forks if that is possible.

    Only a fork sees the files that the script has written, and from Python 3.14 it is no longer the default.
    """
    copied = copy_loader(loader, pin_memory=False)
    if forking.IS_SUPPORTED and loader.num_workers:
        copied.multiprocessing_context = "fork"
    return copied


class LoaderIterator:
    """One pass over a loader, which asks `fetch` for each batch.

    The real iterator, with its workers, is started by `real_iter` only if a real batch is wanted.
    """

    def __init__(
        self, loader: DataLoader, real_iter: Callable[..., Iterator[Any]], fetch: Callable[["LoaderIterator"], Any]
    ) -> None:
        self.loader = loader
        self.key = key_of(loader)
        self.batch_count = 0
        """The number of batches that the script has been given."""
        self.length: int | None = None
        """The number of batches in a whole pass at the rehearsed batch size, if that is known."""
        self.work_at_start = 0
        """The count of the model's work at the first fetch. If the count has risen since, the pass runs the model.

        The set-up counts calls of hollow modules, and a rehearsal counts FLOPs.
        """
        self.was_checked = False
        """The script has been paused in this pass, to check whether its training loop begins."""
        self._real_iter = real_iter
        self._fetch = fetch
        self._real_iterator: Iterator[Any] | None = None

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        batch = self._fetch(self)
        self.batch_count += 1
        return batch

    def next_real_batch(self) -> Any:
        """Return the loader's own next batch."""
        if self._real_iterator is None:
            self._real_iterator = self._real_iter(unpinned_and_forking(self.loader))
        return next(self._real_iterator)
