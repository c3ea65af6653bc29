"""A script's loaders: what `iter(loader)` gives while it is planned, and what is known of each beforehand."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from lightning_memsize._compat.lightning_loaders import copy_loader
from lightning_memsize.inputs.data.loader_profile import LoaderProfile
from lightning_memsize.inputs.data.loaders import Loaders, batch_source_of
from lightning_memsize.inputs.data.scan import ScanLimits, declared_size

PASS_BATCHES = 4
"""Of a pass without training. The third is like any later one, even if the loader works one batch ahead."""
LoaderKey = tuple[int, int | None]


def key_of(loader: DataLoader) -> LoaderKey:
    """The same for a loader that is built anew each epoch, and for the copies that Fabric and Accelerate make."""
    return id(loader.dataset), declared_size(loader)


def profile_from(loader: DataLoader) -> LoaderProfile | None:
    """Of what DataLoader's own `__iter__` yields, below that of a subclass. None if it cannot be read."""
    plain = object.__new__(DataLoader)
    vars(plain).update(vars(copy_loader(loader, pin_memory=False)))
    try:
        profile = batch_source_of(Loaders([plain], None, [1], 1.0), ScanLimits(), consume_streams=True).profiles[0]
    except Exception:
        return None
    return replace(profile, queue=profile.queue and profile.queue._replace(pinned=loader.pin_memory))


class LoaderIterator:
    """One pass over a loader. The real one starts only if its batches are wanted."""

    def __init__(
        self, loader: DataLoader, start: Callable[..., Iterator[Any]], fetch: Callable[["LoaderIterator"], Any]
    ) -> None:
        self.loader, self.key, self._start, self._fetch = loader, key_of(loader), start, fetch
        self.count = 0
        self.length: int | None = None
        """At the batch size that is rehearsed."""
        self.work_at_start = 0
        """A count of the model's work, which rises if the pass runs it."""
        self._real: Iterator[Any] | None = None

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        batch = self._fetch(self)
        self.count += 1
        return batch

    def next_real(self) -> Any:
        if self._real is None:
            self._real = self._start(copy_loader(self.loader, pin_memory=False))
        return next(self._real)
