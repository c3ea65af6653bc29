"""Sizes far beyond the usual get an answer without work for each rank or item, or a refusal."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_memsize import MemSizeCallback, estimate
from lightning_memsize.memory.parallel.ranks import distinct_ranks
from tests.monitor.runs import Net, trainer_with


def planned(strategy, devices):
    return estimate(nn.Linear(1024, 1024, bias=False), (8, 1024), device="H100", strategy=strategy, devices=devices)


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_stage_2"])
def test_the_most_devices_share_the_optimizers_state(strategy):
    assert 0 < planned(strategy, 131_072).breakdown["optimizer_state"] <= 4096


@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
def test_a_million_devices_are_refused_with_the_limit(strategy):
    with pytest.raises(ValueError, match=r"1,000,000 devices cannot be planned\. The most is 131,072"):
        planned(strategy, 10**6)


@given(st.lists(st.integers(0, 200), min_size=2, max_size=8), st.integers(1, 64))
def test_a_rank_that_is_passed_over_holds_what_the_one_before_does(edges, count):
    edges, length = sorted(edges), -(-200 // count)
    spans = list(pairwise(edges))
    held = [[len(range(max(a, rank * length), min(b, (rank + 1) * length))) for a, b in spans] for rank in range(count)]
    ranks = distinct_ranks([(spans, length)], count)
    assert ranks[0] == 0
    assert all(held[rank] == held[rank - 1] for rank in range(count) if rank not in ranks)


class Billion(Dataset):
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return torch.ones(32)


class Unfed(Net):
    def on_fit_start(self):
        self.trainer.limit_train_batches = 0


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.slow
def test_maximize_over_a_billion_items_stops_at_its_limit(shuffle):
    callback = MemSizeCallback(action="maximize", device="H100", verbose=False)
    trainer_with(callback).fit(Unfed(), DataLoader(Billion(), batch_size=8, shuffle=shuffle))
    assert (callback.estimate.batch_size, callback.estimate.fits) == (1 << 20, True)
    assert callback.estimate.breakdown["inputs"] == (1 << 20) * 32 * 4
