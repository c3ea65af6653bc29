"""Copies of a loader at another batch size."""

import itertools

import torch
from torch.utils.data import DataLoader, Sampler

from lightning_memsize.inputs.data.resizing import resized
from lightning_memsize.records.choice import BatchChoice


class Endless(Sampler):
    def __iter__(self):
        return itertools.cycle(range(10))


def test_a_loader_with_an_endless_sampler_can_grow():
    loader = DataLoader(torch.arange(10), 2, sampler=Endless())
    assert next(iter(resized(loader, BatchChoice(2, 5), alone=True))).tolist() == [0, 1, 2, 3, 4]
