"""The exchange of windows through the store, with more ranks than a test can start."""

from collections import Counter

import pytest
import torch.distributed as dist

from lightning_memsize.monitor import window
from lightning_memsize.monitor.window import RankExchange, Window


@pytest.fixture
def store(monkeypatch):
    class Counting:
        calls, real = Counter(), dist.FileStore("store", -1)

        def __getattr__(self, name):
            self.calls[name] += 1
            return getattr(self.real, name)

    monkeypatch.setattr(window, "default_store", Counting)
    monkeypatch.setattr(window, "_run_numbers", iter(lambda: 0, None))
    monkeypatch.setattr(window, "_WAIT_SECONDS", 0)
    return Counting


def test_rank_zero_makes_as_many_requests_for_any_number_of_ranks(store):
    first, *others = (RankExchange(rank, 200) for rank in range(200))
    for step in range(4):
        for rank, exchange in enumerate(others, 1):
            exchange.gather(Window({"forward": 1000 * step + rank}), is_last=False)
        store.calls.clear()
        first.gather(merged := Window(), is_last=False)
        assert merged.peaks == {"forward": 1000 * step + 199} and store.calls.total() == 3
    assert store.real.num_keys() <= 201  # A FileStore has one key of its own.


def test_a_rank_that_is_late_goes_into_the_next_write(store):
    first, punctual, late = (RankExchange(rank, 3) for rank in range(3))
    punctual.gather(Window({"forward": 1}), is_last=False)
    first.gather(merged := Window(), is_last=False)
    assert merged.peaks == {"forward": 1}
    late.gather(Window({"forward": 9}), is_last=False)
    late.gather(Window({"forward": 3}), is_last=True)
    punctual.gather(Window({"forward": 2}), is_last=True)
    first.gather(merged := Window(), is_last=True)
    assert merged.peaks == {"forward": 9}
