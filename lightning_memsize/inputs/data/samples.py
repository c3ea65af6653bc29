"""This module reads single samples, and keeps the few from which a loader's worst batch can be made up."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_memsize.inputs.batches import Shapes, elements_in, map_arrays, shapes_in, tensor_bytes, tensors_in
from lightning_memsize.inputs.data.summed_sizes import SizeBands

# To make up a batch of a given total size, one sample is kept for each such factor in size.
_SIZE_BAND_RATIO = 1.3


@dataclass(frozen=True, eq=False)
class Sample:
    """A sample that was read. Samples compare by identity."""

    index: Any
    """The index at which the dataset holds the sample."""
    value: Any
    """The sample as the dataset returned it."""
    shapes: Shapes
    """The shapes of the sample's tensors as a batch of one or, failing that, the shapes in `value`."""
    size_bytes: int
    """The bytes of the sample's tensors as a batch of one, or 0 if they were not measured."""

    @property
    def elements(self) -> int:
        """The size by which samples are compared: the number of elements in `shapes`, and at least 1."""
        return max(elements_in(self.shapes), 1)


def fetch_sample(loader: DataLoader, index: Any) -> Any:
    """Return what a loader's dataset holds at an index."""
    dataset = loader.dataset
    # DataLoader prefers `__getitems__` too.
    if read_many := getattr(dataset, "__getitems__", None):
        values = read_many([index])
    else:
        values = [dataset[index]]
    if not isinstance(values, list) or len(values) != 1:
        raise ValueError("the dataset's __getitems__ returns a whole batch")
    return values[0]


def measure_sample(index: Any, value: Any, collate_fn: Any | None) -> tuple[Sample, list[torch.Tensor]]:
    """Return a sample, and its tensors as a batch of one. There are none without a `collate_fn` that makes one."""
    if collate_fn is None:
        return Sample(index, value, shapes_in(value), size_bytes=0), []
    try:
        # Text has its size only once the collate function has tokenised it.
        batch_of_one = collate_fn([map_arrays(value)])
    except Exception:
        # Mixup and its like need more than one sample.
        return measure_sample(index, value, collate_fn=None)
    tensors = tensors_in(batch_of_one)
    shapes = shapes_in(tensors) or shapes_in(value)
    return Sample(index, value, shapes, tensor_bytes(batch_of_one)), tensors


class SeenSamples:
    """The sizes of the samples that were read, and those of the samples that can set the size of a batch.

    The other samples are dropped as the scan goes on. Of several that are equally large or long, the first is kept.
    """

    largest: Sample
    """The sample with the most elements. Like `smallest`, it is there once a sample has been added."""
    smallest: Sample

    def __init__(self) -> None:
        self.shapes_vary = False
        self.bands: SizeBands[Sample] = SizeBands(_SIZE_BAND_RATIO)
        """The number of elements of every sample, and samples of all sizes for batches that are not padded."""
        self._second_largest: Sample | None = None
        """The largest sample that has fewer elements than `largest`."""
        self._longest: dict[tuple[Any, int], Sample] = {}
        """The longest sample in each dimension of each field, by the field's path and the dimension."""

    def add(self, position: int, sample: Sample) -> None:
        """Take in the sample at this position of the epoch."""
        if not self.bands.sizes:
            self.largest = sample
            self.smallest = sample
        if sample.shapes != self.largest.shapes:
            self.shapes_vary = True
        self.bands.add(position, sample.elements, sample)
        self._rank_by_elements(sample)

        for path, shape in sample.shapes.items():
            for dimension, length in enumerate(shape):
                longest = self._longest.get((path, dimension))
                if longest is None or length > longest.shapes[path][dimension]:
                    self._longest[path, dimension] = sample

    def _rank_by_elements(self, sample: Sample) -> None:
        elements = sample.elements
        if elements < self.smallest.elements:
            self.smallest = sample
        if elements > self.largest.elements:
            self._second_largest = self.largest
            self.largest = sample
        elif elements < self.largest.elements:
            second_largest = self._second_largest
            if second_largest is None or elements > second_largest.elements:
                self._second_largest = sample

    def largest_and_longest(self) -> list[Sample]:
        """Return the largest sample, and then the longest one in each dimension in which the largest is shorter."""
        samples = [self.largest]
        for (path, dimension), longest in self._longest.items():
            largest_shape = self.largest.shapes.get(path, ())
            is_longer = dimension >= len(largest_shape) or longest.shapes[path][dimension] > largest_shape[dimension]
            if is_longer and longest not in samples:
                samples.append(longest)
        return samples

    def start_of_padded_batch(self) -> list[Sample]:
        """Return the samples that the worst padded batch starts with. Copies of the largest fill the rest of it."""
        samples = self.largest_and_longest()
        # One shorter sample brings padding, without which attention may skip its mask and need less.
        if self._second_largest is not None and self._second_largest not in samples:
            samples.append(self._second_largest)
        return samples
