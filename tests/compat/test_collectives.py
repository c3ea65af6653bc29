"""Each test fails when torch.distributed's functions stop ending in the methods that _compat/collectives.py patches."""

import pytest
import torch
import torch.distributed as dist

from lightning_memsize._compat.collectives import silent_collectives
from lightning_memsize._compat.ranks_live import collectives_so_far
from lightning_memsize._compat.torch_distributed import fake_process_group


def test_no_collective_reaches_a_real_group(one_rank):
    tensor = torch.ones(2)
    count_before = collectives_so_far()
    with silent_collectives(pytest.fail):
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 0)
        dist.all_gather([torch.empty(2)], tensor)
        dist.barrier()
        assert dist.all_reduce(tensor, async_op=True).get_future().wait()[0] is tensor
    assert collectives_so_far() == count_before


@pytest.mark.filterwarnings("ignore:.*all_gather_into_tensor")
def test_a_gather_answers_with_copies_of_this_ranks_value():
    gathered = torch.zeros(4)
    objects = [None, None]
    with fake_process_group(2), silent_collectives(pytest.fail):
        dist.all_gather_into_tensor(gathered, torch.tensor([1.0, 2.0]))
        dist.all_gather_object(objects, "ours")
    assert gathered.tolist() == [1, 2, 1, 2]
    assert objects == ["ours", "ours"]


def test_sends_and_receives_are_reported():
    reports = []
    with fake_process_group(2), silent_collectives(lambda: reports.append("point to point")):
        dist.send(torch.ones(1), 1)
        dist.recv(torch.ones(1), 1)
    assert len(reports) == 2
