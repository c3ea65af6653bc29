"""This module scans one DataLoader for its first and its worst batch. The scan runs in a sealed process.

A scan reads as much of the dataset as its limits allow, and returns a `LoaderProfile` that can describe those batches
at any batch size. `samplers.py` tells which indices an epoch takes, and `scan_order.py` picks those that are read.
Then:

- If every batch has the same number of samples, `sample_scan.py` reads single samples and makes up the worst batch.
- If the numbers differ, or the dataset yields whole batches, `batch_scan.py` reads batches and keeps the largest.

If sizes vary and not all were read, `tails.py` extrapolates the largest.
"""

import math
from dataclasses import replace
from itertools import islice

from torch.utils.data import DataLoader, IterableDataset

from lightning_memsize.inputs.data.batch_scan import profile_from_batches
from lightning_memsize.inputs.data.loader_profile import LoaderProfile
from lightning_memsize.inputs.data.sample_scan import profile_from_samples
from lightning_memsize.inputs.data.samplers import MOST_INDICES, epoch_order, index_batches
from lightning_memsize.inputs.data.scan_order import ScanLimits, ScanOrder


def is_map_style(loader: object) -> bool:
    """Return whether a loader is a DataLoader that can be read without taking data away from the run."""
    # A subclass need not have called DataLoader's `__init__`.
    is_initialised = isinstance(loader, DataLoader) and hasattr(loader, "batch_sampler")
    return is_initialised and not isinstance(getattr(loader, "dataset", None), IterableDataset)


def declared_size(loader: DataLoader) -> int | None:
    """Return the `batch_size` of a loader's batch sampler, or None if it has no such number."""
    size = getattr(loader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def profile_of(loader: DataLoader, scan: ScanLimits, ranks: int = 1) -> LoaderProfile:
    """Scan a map-style loader whose samples `ranks` processes will share."""
    if loader.batch_sampler is None:
        # With `batch_size=None`, each item of the dataset is a batch.
        indices = list(islice(loader.sampler, MOST_INDICES))
        return profile_from_batches(loader, indices, ScanOrder(scan))

    batches = index_batches(loader)
    size = max(len(batch) for batch in batches)
    # The last batch of any loader may be short.
    has_short_batches = any(len(batch) != size for batch in batches[:-1])
    if has_short_batches and declared_size(loader) != size:
        return profile_from_batches(loader, batches, ScanOrder(scan))

    order = epoch_order(loader, batches, size, scan.epochs, ranks)
    profile = profile_from_samples(loader, order, size, ScanOrder(scan))
    drops_last = bool(getattr(loader.batch_sampler, "drop_last", False))
    profile = replace(profile, ranks=ranks, drops_last=drops_last)

    # A batch cannot hold more samples than its rank has.
    samples_per_rank = math.ceil((profile.samples or size) / ranks)
    if samples_per_rank < size:
        return replace(profile, size=samples_per_rank, input_bytes=profile.input_bytes * samples_per_rank // size)
    return profile
