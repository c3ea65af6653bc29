"""This module rules out batch sizes for the main loop because of the data, whatever memory they would take."""

import math
from collections.abc import Iterable

import torch

from lightning_memsize._compat.lightning_loaders import LIMITS
from lightning_memsize.plan.trainer.sizing import Sizer
from lightning_memsize.plan.workload import Workload


def largest_size_for_data(sizer: Sizer, roles: Iterable[str]) -> int | None:
    """Return the largest batch size that the main loop's data can fill, or None if that is not known.

    `roles` are the loops that would get this size. If one of them has a fractional limit, such as
    `limit_train_batches=0.1`, the size is also small enough for that limit to leave a whole batch.
    """
    sizes = []
    if main_samples := sizer.batch_sources[sizer.stage].most:
        sizes.append(main_samples)
    for role in roles:
        samples = sizer.batch_sources[role].most
        limit = getattr(sizer.trainer, LIMITS[role], None)
        if samples and isinstance(limit, float) and 0 < limit < 1:
            sizes.append(max(samples // _fewest_batches_under(limit), 1))
    return min(sizes, default=None)


def _fewest_batches_under(fraction: float) -> int:
    """Return the fewest batches of which a fraction is at least one batch."""
    batches = math.ceil(1 / fraction)
    # Lightning multiplies and then truncates, and in floating point the product can be just below 1.
    if batches * fraction < 1:
        return batches + 1
    return batches


def safe_for_batch_norm(sizes: list[int], workload: Workload, *, grow: bool, shrinks_by_resizing: bool) -> list[int]:
    """Return the sizes without those at which training would end each epoch on one sample, on which BatchNorm1d raises.

    The requested size and a size of 1 always stay. `grow` and `shrinks_by_resizing` say how the search would reach a
    size, which decides what the epoch's last batch is.
    """
    batch_source = workload.main
    loaders = workload.loaders.get("fit")
    if batch_source is None or loaders is None:
        return sizes
    requested = batch_source.size
    samples = batch_source.most
    if not requested or not samples:
        return sizes
    if not any(isinstance(module, torch.nn.BatchNorm1d) for module in workload.job.module.modules()):
        return sizes
    if all(getattr(loader.batch_sampler, "drop_last", False) for loader in loaders.each):
        return sizes

    def ends_on_one_sample(size: int) -> bool:
        if size < requested and not shrinks_by_resizing:
            # The loader stays as it is, and the live run avoids single samples when it cuts.
            return False
        if grow or requested % size != 0:
            # The loader forms new batches of this size.
            return samples % size == 1
        # The loader splits each requested batch, and the last one evenly where a single sample would be left over.
        last_requested_batch = samples % requested
        if last_requested_batch <= 1:
            return False
        parts = math.ceil(last_requested_batch / size)
        return last_requested_batch // parts == 1

    return [size for size in sizes if size in (1, requested) or not ends_on_one_sample(size)]
