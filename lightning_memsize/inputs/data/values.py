"""Samples of one shape whose lengths or masks differ, for a step that takes its sizes from those."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from lightning_memsize.inputs.data.mixes import Draws, Ladder

# Images come as uint8.
COUNTING = (torch.bool, torch.int16, torch.int32, torch.int64)
Samples = Callable[[int], list[Any]]


class Extremes:
    """For each tensor of a batch, the samples in which it is fullest and emptiest."""

    def __init__(self) -> None:
        self._ladders: defaultdict[tuple[int, bool], Ladder[Any]] = defaultdict(partial(Ladder, math.inf))
        self._tensors = 0

    def add(self, positions: Sequence[int], tensors: Sequence[torch.Tensor], samples: Sequence[Any]) -> None:
        """The `tensors` hold these samples, one after the other."""
        self._tensors = len(tensors)
        for index, tensor in enumerate(tensors):
            is_plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
            if not (is_plain and tensor.dtype in COUNTING and tensor.numel()):
                continue
            rows = tensor.reshape(len(samples), -1)
            # One number is a length. Of many, those above zero are tokens or a mask, which may mean either.
            is_length = rows.shape[1] == 1
            full = rows[:, 0].long() if is_length else (rows > 0).sum(1)
            for position, count, sample in zip(positions, full.tolist(), samples, strict=True):
                self._ladders[index, True].add(position, count, sample)
                if not is_length or tensor.dtype is torch.bool:
                    self._ladders[index, False].add(position, rows.shape[1] - count, sample)

    def mixes(self, draws: Draws) -> Iterator[list[Samples]]:
        """For each tensor, what chooses the samples of its worst batches."""
        for index in range(self._tensors):
            ladders = (self._ladders.get((index, full)) for full in (True, False))
            yield [partial(ladder.mix, draws=draws) for ladder in ladders if ladder and ladder.varies]
