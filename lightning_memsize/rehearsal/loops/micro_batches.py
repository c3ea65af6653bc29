"""Which micro-batches of a batch a rehearsal runs, and what it tells the live run of them."""

from itertools import pairwise
from typing import Any

from lightning_memsize.inputs.batches import tensor_bytes
from lightning_memsize.inputs.cutting.forms import form_of, sample_sizes, size_in, take
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.records.choice import BatchChoice, even_edges
from lightning_memsize.records.step_plan import SampleSizes, StepInputs

_MOST_RUN = 3


def inputs_of(batch: Any, expected: int | None) -> StepInputs:
    """Describe a batch that runs whole."""
    form = form_of(batch, expected)
    return StepInputs(form, (sample_sizes(batch, form, form and size_in(batch, form)),), tensor_bytes(batch))


class MicroBatches:
    """A batch that is cut evenly."""

    def __init__(self, batch: Any, cut: BatchChoice) -> None:
        form = form_of(batch, cut.batch_size)
        whole = form and size_in(batch, form)
        if form is None or not whole:
            raise Untraceable("not every tensor in its batch has the samples in its first dimension")
        self._batch, self._form, self.whole = batch, form, whole
        self._edges = list(pairwise(even_edges(whole, min(cut.micro_batches, whole))))
        self.sizes = [end - start for start, end in self._edges]
        samples = sample_sizes(batch, form, whole)
        each = [_part_of(samples, start, end) for start, end in self._edges]
        totals = [_totals(part) for part in each]
        heaviest = (max(range(len(each)), key=column.__getitem__) for column in zip(*totals, strict=False))
        self.heaviest = list(dict.fromkeys(heaviest))[:_MOST_RUN]
        """The positions of those with the most elements in all, in some one tensor, or with the most samples."""
        self.inputs = StepInputs(form, tuple(each[position] for position in self.heaviest), tensor_bytes(batch))

    def take(self, position: int) -> Any:
        return take(self._batch, self._form, self.whole, slice(*self._edges[position]))


def _part_of(samples: SampleSizes, start: int, end: int) -> SampleSizes:
    return ((end - start, samples[0][1]),) if len(samples) == 1 else samples[start:end]


def _totals(samples: SampleSizes) -> list[int]:
    by_tensor = zip(*([count * elements for elements in size] for count, size in samples), strict=False)
    totals = list(map(sum, by_tensor))
    return [sum(totals), *totals, sum(count for count, _ in samples)]
