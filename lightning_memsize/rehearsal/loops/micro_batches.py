"""Which micro-batches of a batch a rehearsal runs, and what it tells the live run of them."""

from itertools import pairwise
from typing import Any

from lightning_memsize.inputs.batches import tensor_bytes
from lightning_memsize.inputs.cutting.forms import form_of, sample_count_in, sample_sizes, take
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.records.choice import BatchChoice, even_edges
from lightning_memsize.records.step_plan import SampleSizes, StepInputs

_MOST_REHEARSED_MICRO_BATCHES = 3


def inputs_of(batch: Any, expected_size: int | None) -> StepInputs:
    """Describe a batch that runs whole. `expected_size` is the loader's batch size, if that is known."""
    form = form_of(batch, expected_size)
    batch_size = None if form is None else sample_count_in(batch, form)
    samples = sample_sizes(batch, form, batch_size)
    return StepInputs(form, (samples,), tensor_bytes(batch))


class MicroBatches:
    """A batch that is cut evenly, and the few of its micro-batches that may need the most memory."""

    def __init__(self, batch: Any, cut: BatchChoice) -> None:
        form = form_of(batch, cut.batch_size)
        batch_size = None if form is None else sample_count_in(batch, form)
        if form is None or not batch_size:
            raise Untraceable("not every tensor in its batch has the samples in its first dimension")
        self._batch = batch
        self._form = form
        self.batch_size = batch_size
        edges = even_edges(batch_size, min(cut.micro_batches, batch_size))
        self._sample_ranges = list(pairwise(edges))
        self.sizes = [end - start for start, end in self._sample_ranges]
        """The number of samples in each micro-batch."""

        samples = sample_sizes(batch, form, batch_size)
        samples_by_micro_batch = [_samples_between(samples, start, end) for start, end in self._sample_ranges]
        self.heaviest = _heaviest_positions(samples_by_micro_batch)[:_MOST_REHEARSED_MICRO_BATCHES]
        """The positions of the micro-batches to rehearse. The first has the most elements in all."""
        rehearsed_samples = tuple(samples_by_micro_batch[position] for position in self.heaviest)
        self.inputs = StepInputs(form, rehearsed_samples, tensor_bytes(batch))

    def take(self, position: int) -> Any:
        """Return the micro-batch at this position."""
        start, end = self._sample_ranges[position]
        return take(self._batch, self._form, self.batch_size, slice(start, end))


def _samples_between(samples: SampleSizes, start: int, end: int) -> SampleSizes:
    """Return the sizes of some of a batch's samples. The batch has one entry for all samples, or one for each."""
    if len(samples) == 1:
        _, sample_size = samples[0]
        return ((end - start, sample_size),)
    return samples[start:end]


def _heaviest_positions(micro_batches: list[SampleSizes]) -> list[int]:
    """Return the position of the largest micro-batch by each of the `_measures_of`, in that order and once each."""
    measures = [_measures_of(samples) for samples in micro_batches]
    positions = []
    for values in zip(*measures, strict=False):
        position = values.index(max(values))
        if position not in positions:
            positions.append(position)
    return positions


def _measures_of(samples: SampleSizes) -> list[int]:
    """Return a micro-batch's number of elements in all, its number in each tensor, and its number of samples."""
    elements_by_entry = []
    for count, sample_size in samples:
        elements_by_entry.append([count * elements for elements in sample_size])
    elements_by_tensor = [sum(elements) for elements in zip(*elements_by_entry, strict=False)]
    sample_count = sum(count for count, _ in samples)
    return [sum(elements_by_tensor), *elements_by_tensor, sample_count]
