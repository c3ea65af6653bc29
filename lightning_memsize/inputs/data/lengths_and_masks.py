"""This module finds the worst batches among samples of one shape whose lengths or masks differ.

A step may take sizes from the values in its batch, as when it packs sequences by their lengths or selects tokens by a
mask. Which tensors it reads is known only once it is rehearsed, so batches are chosen for every tensor that could hold
lengths or a mask.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

import torch

from lightning_memsize.inputs.data.summed_sizes import Sampling, SizeBands, worst_total

T = TypeVar("T")

COUNTING_DTYPES = (torch.bool, torch.int16, torch.int32, torch.int64)
"""The dtypes of lengths, token ids and masks. uint8 is left out, since images come in it."""


class LengthsAndMasks(Generic[T]):
    """The samples in which each tensor of a batch is fullest and emptiest.

    A tensor with one number for each sample is taken for a length, and that number is how full the sample is. In a
    tensor with several, the entries above zero are tokens or the set part of a mask. A mask may mark either what the
    step keeps or what it drops, so a sample is also measured by its other entries: how empty it is.
    """

    def __init__(self) -> None:
        # Both are keyed by the tensor's place in the batch. They keep only the samples at the two extremes.
        self._by_fullness: defaultdict[int, SizeBands[T]] = defaultdict(partial(SizeBands, math.inf))
        self._by_emptiness: defaultdict[int, SizeBands[T]] = defaultdict(partial(SizeBands, math.inf))
        self._tensor_count = 0

    def add(self, positions: Sequence[int], tensors: Sequence[torch.Tensor], samples: Sequence[T]) -> None:
        """Take in the samples at these positions of the epoch. `tensors` are those of a batch of these samples."""
        self._tensor_count = len(tensors)
        for tensor_index, tensor in enumerate(tensors):
            if not _may_hold_counts(tensor):
                continue
            rows = tensor.reshape(len(samples), -1)
            width = rows.shape[1]
            if width == 1:
                counts = rows[:, 0].long().tolist()
            else:
                counts = (rows > 0).sum(1).tolist()
            may_be_mask = width > 1 or tensor.dtype is torch.bool
            for position, count, sample in zip(positions, counts, samples, strict=True):
                self._by_fullness[tensor_index].add(position, count, sample)
                if may_be_mask:
                    self._by_emptiness[tensor_index].add(position, width - count, sample)

    def choosers(self, sampling: Sampling) -> list[list[Callable[[int], list[T]]]]:
        """Return a list for each tensor, of functions from a batch size to the samples of one of its worst batches.

        The fullest batch comes before the emptiest. A measure in which the samples do not differ gives no batch.
        """
        choosers_by_tensor = []
        for tensor_index in range(self._tensor_count):
            choosers: list[Callable[[int], list[T]]] = []
            for bands in (self._by_fullness.get(tensor_index), self._by_emptiness.get(tensor_index)):
                if bands is not None and bands.varies:
                    choosers.append(partial(_worst_samples, bands, sampling))
            choosers_by_tensor.append(choosers)
        return choosers_by_tensor


def _may_hold_counts(tensor: torch.Tensor) -> bool:
    is_readable = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    return is_readable and tensor.dtype in COUNTING_DTYPES and tensor.numel() > 0


def _worst_samples(bands: SizeBands[T], sampling: Sampling, count: int) -> list[T]:
    # What was taken for a length may be a label, and negative.
    total = max(worst_total(bands.sizes, count, sampling), 0)
    return bands.samples_adding_up_to(total, count)
