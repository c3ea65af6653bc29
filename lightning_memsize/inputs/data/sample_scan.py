"""This module scans a loader sample by sample, and makes up its worst batch from the samples that it has seen.

The scan reads the samples of the first batch, and then others from all over the epoch. What the worst batch is depends
on how the samples differ:

- **They have one shape.** The first batch is as large as any. A step may still take sizes from the lengths or masks in
  it, so `lengths_and_masks.py` chooses further batches in which those are at their extremes.
- **They are padded** to the longest of their batch. One long sample then makes a batch large, so the worst batch has
  the longest sample of each field.
- **They are concatenated**, as graphs are. A batch is then as large as the sum of its samples, and one of only the
  largest is too unlikely to plan for. `summed_sizes.py` works out the total that the run can expect.

For example, take four pairs of a source and a target sentence, at a batch size of 4:

    sample   source   target   elements
    A        9        2        11
    B        3        7        10
    C        2        2        4
    D        4        4        8

The shapes vary. To learn whether `collate_fn` pads, the scan gives it the largest sample with the smallest, (A, C), and
with itself, (A, A). Both batches take the same room, so it does. The worst batch starts with A, which is the largest,
and B, which has the longest target. The second largest sample would come next, so that there is some padding, but that
is B already. Copies of A fill the rest: (A, B, A, A), whose sources are padded to 4 x 9 and targets to 4 x 7. At any
other batch size, only the number of copies changes.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_memsize._compat.objects import shallow_copy
from lightning_memsize.inputs.batches import has_dimension, tensor_bytes
from lightning_memsize.inputs.data.building import build_batch, filled_up
from lightning_memsize.inputs.data.drawn_sizes import draws_sizes, with_largest_draw
from lightning_memsize.inputs.data.lengths_and_masks import COUNTING_DTYPES, LengthsAndMasks
from lightning_memsize.inputs.data.loader_profile import LoaderProfile, RecipeAtSize, SizeSpread, Tail
from lightning_memsize.inputs.data.samplers import EpochOrder, first_batch_of, iterates_itself
from lightning_memsize.inputs.data.samples import Sample, SeenSamples, fetch_sample, measure_sample
from lightning_memsize.inputs.data.scan_order import ScanOrder, Variation, until
from lightning_memsize.inputs.data.summed_sizes import Sampling, worst_total
from lightning_memsize.inputs.data.tails import enlarged, largest_to_expect, tail_of
from lightning_memsize.records.batch_recipes import Collated, Resized

_SampleChooser = Callable[[int], list[Sample]]
"""A function that returns the samples of a batch, given how many there are to be."""


def profile_from_samples(loader: DataLoader, order: EpochOrder, size: int, scan_order: ScanOrder) -> LoaderProfile:
    """Read some or all of the samples of a loader whose batches hold `size` of them, and return its profile."""
    scan = _SampleScan(loader, order, size)
    scan.read(scan_order)
    profile = scan.profile()
    if scan.collate_draws_sizes:
        return with_largest_draw(profile, size, time.monotonic() + scan_order.seconds)
    return profile


class _SampleScan:
    """The scan of one loader: `read` collects samples, and `profile` makes batches of them."""

    def __init__(self, loader: DataLoader, order: EpochOrder, size: int) -> None:
        self._loader = loader
        self._order = order
        self._size = size
        # Batches are built later, when the loader of another epoch may have changed this one's settings.
        self._collate_fn = shallow_copy(loader.collate_fn)
        self._has_default_collate = loader.collate_fn is default_collate
        self._may_draw_sizes = not (self._has_default_collate or iterates_itself(loader))
        self.collate_draws_sizes = False
        """Whether `collate_fn` makes batches of different shapes from the same samples."""
        self._first_samples: list[Sample] = []
        """The samples of the first batch, as far as they were read."""
        self._seen = SeenSamples()
        self._lengths_and_masks: LengthsAndMasks[Sample] = LengthsAndMasks()

    # Reading samples.

    def read(self, scan_order: ScanOrder) -> None:
        """Read the first batch and then other samples, for as long as the limits allow."""
        # The first batch gets at most half of the allowance, since a large sample may come anywhere.
        halfway = (time.monotonic() + scan_order.deadline) / 2
        first_positions = self._order.first_batch[: max(scan_order.first_items // 2, 1)]
        # Two samples are fetched ahead, since it takes a batch to see whether `collate_fn` draws its size.
        values = map(self._fetch, first_positions)
        first_values = list(islice(values, 2 if self._may_draw_sizes else 0))
        if first_values:
            check_ends = time.monotonic() + scan_order.seconds / 4
            self.collate_draws_sizes = draws_sizes(self._loader.collate_fn, first_values, check_ends)
        self._first_samples = list(until(halfway, map(self._take_in, first_positions, chain(first_values, values))))

        already_read = first_positions[: len(self._first_samples)]
        positions = scan_order.positions(len(self._order.indices), already_read, self._variation)
        dataset = self._loader.dataset
        if type(dataset) is TensorDataset and self._has_default_collate:
            self._read_rows(dataset, list(positions))
        else:
            for position in positions:
                self._take_in(position, self._fetch(position))

    def _variation(self) -> Variation:
        if self._seen.shapes_vary:
            return "seen"
        # `default_collate` would refuse a sample of another shape, unless it is alone in its batch.
        stacks_samples = self._has_default_collate and self._size > 1
        has_one_shape = self._has_default_collate and type(self._loader.dataset) is TensorDataset
        return "none" if stacks_samples or has_one_shape else "possible"

    def _fetch(self, position: int) -> Any:
        return fetch_sample(self._loader, self._order.indices[position])

    def _take_in(self, position: int, value: Any) -> Sample:
        sample, tensors = self._measure(self._order.indices[position], value)
        self._seen.add(position, sample)
        self._lengths_and_masks.add([position], tensors, [sample])
        return sample

    def _measure(self, index: Any, value: Any) -> tuple[Sample, list[torch.Tensor]]:
        # A size that was drawn says nothing about the sample.
        return measure_sample(index, value, None if self.collate_draws_sizes else self._loader.collate_fn)

    def _read_rows(self, dataset: TensorDataset, positions: list[int]) -> None:
        """Read many samples of a TensorDataset at once. They all have one shape, so only their values matter."""
        rows = [self._order.indices[position] for position in positions]
        if not rows or all(tensor.is_floating_point() for tensor in dataset.tensors):
            return
        tensors = []
        for tensor in dataset.tensors:
            if tensor.dtype in COUNTING_DTYPES and tensor.is_cpu:
                tensors.append(tensor[rows])
            else:
                # An empty tensor is passed over, and keeps those after it in their places.
                tensors.append(torch.empty(0))
        samples = [Sample(row, dataset[row], shapes={}, size_bytes=0) for row in rows]
        self._lengths_and_masks.add(positions, tensors, samples)

    # Choosing the worst batch.

    def profile(self) -> LoaderProfile:
        """Return the loader's profile, from the samples that were read."""
        seen = self._seen
        sizes = tuple(seen.bands.sizes.values())
        first_batch = self._batch_of(self._first_samples)
        profile = LoaderProfile(
            size=self._size,
            worst=first_batch,
            samples=self._order.sampling.samples,
            seen=len(sizes),
            input_bytes=seen.largest.size_bytes * self._size,
        )
        if not seen.shapes_vary:
            may_vary = self._variation() == "possible"
            return replace(profile, others=self._batches_of_extreme_values(), may_vary=may_vary)

        profile = replace(profile, first=first_batch)
        # Samples of different shapes may still have equally many elements.
        if min(sizes) < max(sizes):
            smallest_batch = self._batch_of([seen.smallest])
            if not self.collate_draws_sizes and self._concatenates_samples():
                return self._with_summed_batch(profile, sizes, smallest_batch)
            profile = replace(profile, spread=SizeSpread(sizes, "padded", smallest_batch))
        # A batch may be too small to hold the longest sample of every field.
        left_out = seen.largest_and_longest()[self._size :]
        return replace(
            profile,
            worst=self._batch_of(seen.start_of_padded_batch(), filler=seen.largest),
            rivals=tuple(self._batch_of([sample]) for sample in left_out),
            tail=self._tail(),
        )

    def _tail(self) -> Tail | None:
        """Return what the unread samples may hold, or None if that is no more than the largest that was read."""
        tail = tail_of(self._seen.bands.sizes.values(), self._order.sampling.samples, self._batch_with_larger_sample)
        if tail is None:
            return None
        sample = self._larger_sample(tail.at_most.growth)
        is_truncated_by_collate = sample is not None and sample.size_bytes == self._seen.largest.size_bytes > 0
        return None if is_truncated_by_collate else tail

    def _larger_sample(self, growth: float) -> Sample | None:
        largest = self._seen.largest
        value = enlarged(largest.value, [sample.value for _, sample in self._seen.bands.kept()], growth)
        if value is None:
            return None
        sample, _ = self._measure(largest.index, value)
        return sample

    def _batch_with_larger_sample(self, growth: float) -> RecipeAtSize | None:
        sample = self._larger_sample(growth)
        # A loader that makes its own batches takes only samples of its dataset.
        if sample is None or iterates_itself(self._loader):
            return None
        return self._batch_of([sample, *self._seen.start_of_padded_batch()], filler=sample)

    def _batches_of_extreme_values(self) -> tuple[tuple[RecipeAtSize, ...], ...]:
        """Return, for each tensor of a batch, the batches in which its lengths or masks are at their extremes."""
        if iterates_itself(self._loader):
            return ()
        batches_by_tensor = []
        for choosers in self._lengths_and_masks.choosers(self._order.sampling):
            batches_by_tensor.append(tuple(self._batch_chosen_by(choose) for choose in choosers))
        return tuple(batches_by_tensor)

    def _concatenates_samples(self) -> bool:
        """Return whether a small sample beside a large one takes less room than a second large one.

        Padding would make the two batches equal, and concatenation sets them apart by the difference between the two
        samples. The line is drawn halfway, since a batch may have fields of both kinds.
        """
        largest = self._seen.largest
        smallest = self._seen.smallest
        try:
            mixed_bytes = self._bytes_of_pair(largest, smallest)
            large_bytes = self._bytes_of_pair(largest, largest)
        except Exception:
            return False
        sample_difference_bytes = largest.size_bytes - smallest.size_bytes
        return sample_difference_bytes > 0 and large_bytes - mixed_bytes > sample_difference_bytes / 2

    def _bytes_of_pair(self, first: Sample, second: Sample) -> int:
        recipe = Collated(self._loader.collate_fn, [first.value, second.value], filler=None, size=2)
        return tensor_bytes(build_batch(recipe))

    def _with_summed_batch(
        self, profile: LoaderProfile, sizes: tuple[int, ...], smallest_batch: RecipeAtSize
    ) -> LoaderProfile:
        """Return the profile with the worst batch of samples that are concatenated."""
        first_mean = sum(sample.elements for sample in self._first_samples) / self._size
        largest_expected = largest_to_expect(sizes, self._order.sampling.samples)
        batch = _WorstSummedBatch(self._seen, self._order.sampling, first_mean, largest_expected)
        largest = self._seen.largest
        return replace(
            profile,
            worst=self._batch_chosen_by(batch.samples),
            likely=self._batch_chosen_by(replace(batch, is_likely=True, largest_expected=0).samples),
            input_bytes=int(largest.size_bytes * batch.elements(self._size) / largest.elements),
            spread=SizeSpread(sizes, "summed", smallest_batch, worst_total=batch.elements),
            # Several samples can stand for a larger one, but not in a batch of one.
            tail=self._tail() if self._size == 1 else None,
        )

    # Describing a batch at any batch size.

    def _batch_of(self, samples: list[Sample], filler: Sample | None = None) -> RecipeAtSize:
        """Return the batch that starts with these samples, and is filled up with the `filler` or else with them."""
        if not iterates_itself(self._loader):
            filler_values = None if filler is None else [filler.value]
            return partial(Collated, self._collate_fn, [sample.value for sample in samples], filler_values)

        # Only the loader itself can make its batches. So it makes one now, which is cut or repeated for other sizes.
        filler_indices = None if filler is None else [filler.index]
        indices = filled_up([sample.index for sample in samples], filler_indices, self._size)
        batch = first_batch_of(self._loader, batch_sampler=[indices])
        if not has_dimension(batch, self._size):
            raise ValueError(f"{type(self._loader).__name__} makes its batches without its batch sampler")
        return partial(Resized, batch, self._size, self._size)

    def _batch_chosen_by(self, choose: _SampleChooser) -> RecipeAtSize:
        """Return the batch whose samples are chosen anew for each size, or once if only the loader can make it."""
        if iterates_itself(self._loader):
            return self._batch_of(choose(self._size))
        return partial(_recipe_of_chosen, self._collate_fn, choose)


def _recipe_of_chosen(collate_fn: Callable[[Any], Any], choose: _SampleChooser, size: int | None) -> Collated:
    samples = choose(size or 1)
    return Collated(collate_fn, [sample.value for sample in samples], filler=None, size=size)


@dataclass(frozen=True)
class _WorstSummedBatch:
    """The worst batch of samples that are concatenated, for any number of them."""

    seen: SeenSamples
    sampling: Sampling
    first_mean: float
    """The elements that were read of the first batch, over the batch size."""
    largest_expected: float
    """The elements of the dataset's largest sample, which are extrapolated if not all were read."""
    is_likely: bool = False
    """Whether this is the batch that the run's largest is as likely to exceed as not."""

    def elements(self, count: int) -> float:
        """Return the batch's total size, which is no less than that of the first batch or of the largest sample."""
        sizes = self.seen.bands.sizes
        largest = self.seen.largest.elements
        totals = [worst_total(sizes, count, self.sampling, is_likely=self.is_likely), self.first_mean * count, largest]
        if self.largest_expected > largest:
            among_others = self.largest_expected + statistics.fmean(sizes.values()) * (count - 1)
            # The batch is made up of samples that were read.
            totals.append(min(among_others, largest * count))
        return max(totals)

    def samples(self, count: int) -> list[Sample]:
        """Return the batch's samples. The longest of each field are among them, since some fields may be padded."""
        required = [(sample.elements, sample) for sample in self.seen.largest_and_longest()]
        return self.seen.bands.samples_adding_up_to(self.elements(count), count, required)
