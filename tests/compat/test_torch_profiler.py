"""Each test fails when torch changes a private name in _compat/torch_profiler.py."""

import sys

import pytest
import torch

from lightning_memsize._compat import torch_profiler
from lightning_memsize._compat.torch_profiler import AllocatorEvents, profiler_is_active


def test_allocations_and_frees_arrive_in_order():
    events = AllocatorEvents()
    assert profiler_is_active()
    first = torch.empty(100, dtype=torch.uint8)
    second = torch.empty(200, dtype=torch.uint8)
    del first, second
    assert events.stop() == [100, 200, -100, -200]
    assert not profiler_is_active()


@pytest.mark.parametrize("start", [torch.profiler.profile, torch.autograd.profiler.profile])
def test_another_profiler_takes_over(start):
    events = AllocatorEvents()
    with start():
        assert events.interrupted
        events.stop()
        assert profiler_is_active()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux wheels were checked")
def test_the_cpp_log_level_is_found():
    assert torch_profiler._cpp_log_level().value >= 1
