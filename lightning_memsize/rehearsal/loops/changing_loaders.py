"""Following the hooks that change a loader which the run has built already, as progressive resizing does."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning_memsize.inputs.batches import Shapes
from lightning_memsize.inputs.data.loaders import BatchSource, Loaders, batch_source_of
from lightning_memsize.inputs.data.reading import reading_data
from lightning_memsize.inputs.data.samplers import index_batches
from lightning_memsize.inputs.data.samples import fetch_sample, measure_sample
from lightning_memsize.inputs.data.scan import declared_size, is_map_style
from lightning_memsize.inputs.data.scan_order import ScanLimits
from lightning_memsize.records.job import Job, LazyBatch
from lightning_memsize.records.notes import Omission, describe
from lightning_memsize.rehearsal.tracing.context import TraceContext

# A loader that has changed is read again in every rehearsal, and so more briefly than before the first.
_SCAN = ScanLimits(items=64, seconds=0.5)


class ChangingLoaders:
    """Notices that one loop's loaders yield something else than they did, and reads them again.

    It does not watch what a hook assigns, which may be any attribute, global or shared value. It asks each loader for
    its batch size and for one and the same sample, before the first hook and at each epoch that is rehearsed.
    """

    def __init__(self, loaders: Loaders | None, planned: tuple[Any, ...], context: TraceContext) -> None:
        """`planned` has the job's batches from these loaders. With no `loaders`, nothing is ever noticed."""
        self._loaders = loaders
        self._planned = planned
        self._context = context
        self._indices: list[Any] = []
        self._first_probe: list[tuple[int | None, Shapes]] | None = None
        if loaders is not None and all(map(is_map_style, loaders.each)):
            with suppress(Exception), context.paused(), reading_data():
                self._indices = [_first_index(loader) for loader in loaders.each]
                self._first_probe = self._probe()

    def batches(self) -> tuple[LazyBatch, ...] | None:
        """Return the worst batches as the loaders are now, or None unless they are larger than the planned ones."""
        if self._loaders is None or self._first_probe is None:
            return None
        try:
            with self._context.paused(), reading_data():
                if self._probe() == self._first_probe:
                    return None
                source = batch_source_of(self._loaders, _SCAN)
        except Exception as error:
            self._context.note(Omission("later_stopped", "A loader that a hook has changed", describe(error)))
            return None
        batches = source.batches(self._size_for(source))
        pairs = zip(batches, self._planned, strict=True)
        has_grown = any(now.input_bytes > planned.input_bytes for now, planned in pairs)
        return batches if has_grown else None

    def _probe(self) -> list[tuple[int | None, Shapes]]:
        assert self._loaders is not None
        probe = []
        for loader, index in zip(self._loaders.each, self._indices, strict=True):
            sample, _ = measure_sample(index, fetch_sample(loader, index), loader.collate_fn)
            probe.append((declared_size(loader), sample.shapes))
        return probe

    def _size_for(self, source: BatchSource) -> int | None:
        """Return the loaders' batch size now, changed in the ratio in which the job has changed their first."""
        assert self._first_probe is not None
        first_size, _ = self._first_probe[0]
        planned_size = self._planned[0].size
        if not (source.size and first_size and planned_size):
            return planned_size
        return max(source.size * planned_size // first_size, 1)


def watch_loaders(job: Job, role: str, context: TraceContext, *, has_hooks: bool) -> ChangingLoaders:
    """Return the watch on a role's loaders. It costs the reading of a sample, and so is idle in a run with no hooks."""
    planned = job.batches if role == job.stage else job.validation_batches
    loaders: Mapping[str, Loaders] = job.loaders if has_hooks and planned else {}
    return ChangingLoaders(loaders.get(role), planned, context)


def _first_index(loader: Any) -> Any:
    if loader.batch_sampler is None:
        return next(iter(loader.sampler))
    return index_batches(loader)[0][0]
