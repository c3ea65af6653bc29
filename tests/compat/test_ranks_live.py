"""Each test fails when a private name in _compat/ranks_live.py stops meaning what we rely on."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from lightning_memsize._compat import ranks_live


def test_collectives_are_counted(one_rank):
    count_before = ranks_live.collectives_so_far()
    dist.all_reduce(torch.ones(1))
    assert ranks_live.collectives_so_far() == count_before + 1


@pytest.mark.skipif(sys.platform == "win32", reason="there, gloo leaves the other rank to its timeout")
def test_an_abort_gives_the_other_rank_an_error_at_once(monkeypatch):
    """Both ranks live in this process, and only the first is entered in torch's table of groups."""
    store = dist.FileStore("store", -1)
    with ThreadPoolExecutor(2) as pool:
        ours, theirs = pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=30)), [0, 1])
    monkeypatch.setitem(dist.distributed_c10d._world.pg_map, ours, ("gloo", store))
    waiting = theirs.allreduce([torch.ones(1)])
    ranks_live.abort_collectives()
    with pytest.raises(RuntimeError, match=r"Connection (closed|reset) by peer|Broken pipe"):
        waiting.wait()


def test_what_ddp_is_doing_can_be_read(one_rank):
    module = nn.Linear(2, 2)
    module.bias.requires_grad_(False)
    ddp = DistributedDataParallel(module, static_graph=True)
    assert ranks_live.reduced_weights(ddp) == [module.weight]
    assert ranks_live.is_first_static_graph_step(ddp)
    inner_forward = getattr(*ranks_live.inner_forward(ddp))
    assert torch.equal(inner_forward(torch.ones(2)), module(torch.ones(2)))
    ddp(torch.ones(2)).sum().backward()
    assert not ranks_live.is_first_static_graph_step(ddp)
    ranks_live.check_reduced(ddp)


def test_ddp_calls_its_module_through_the_inner_forward(one_rank, monkeypatch):
    ddp = DistributedDataParallel(nn.Linear(2, 2))
    monkeypatch.setattr(*ranks_live.inner_forward(ddp), lambda batch: "ours")
    assert ddp(torch.ones(2)) == "ours"


def test_a_reduction_that_has_not_ended_shows(one_rank):
    ddp = DistributedDataParallel(nn.Linear(2, 2))
    ddp(torch.ones(2))
    ddp.module.bias.sum().backward()
    with pytest.raises(RuntimeError, match="finished reduction"):
        ranks_live.check_reduced(ddp)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP2 cannot run on a CPU")
def test_fsdp2_knows_its_root(one_rank):
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    mesh = init_device_mesh("cpu", (1,))
    fully_shard(module[0], mesh=mesh)
    fully_shard(module, mesh=mesh)
    module(torch.ones(2))
    assert ranks_live.is_fsdp_root(module)
    assert not ranks_live.is_fsdp_root(module[0])


can_reset = pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="this torch cannot reset FSDP2")


def sharded(mesh, **options):
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    for part in (module[0], module):
        fully_shard(part, mesh=mesh, **options)
    return module


@can_reset
def test_a_reset_of_fsdp2_keeps_the_gradients_of_earlier_passes(one_rank):
    module = sharded(init_device_mesh("cpu", (1,)))
    module(torch.ones(2)).sum().backward()
    once = [weight.grad.full_tensor().clone() for weight in module.parameters()]
    with pytest.raises(RuntimeError):
        module(torch.ones(3))
    assert not ranks_live.has_unreduced_gradients(module)
    ranks_live.reset_fsdp(module)
    module(torch.ones(2)).sum().backward()
    torch.testing.assert_close([weight.grad.full_tensor() / 2 for weight in module.parameters()], once)


@can_reset
@pytest.mark.parametrize("switch", ["set_requires_gradient_sync", "set_requires_all_reduce"])
@pytest.mark.parametrize("reduce_dtype", [None, torch.float64])
def test_gradients_that_fsdp2_holds_back_are_found(one_rank, switch, reduce_dtype):
    mesh = init_device_mesh("cpu", (1, 1), mesh_dim_names=("replicas", "shards"))
    module = sharded(mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=reduce_dtype))
    for reduces in (False, True):
        getattr(module, switch)(reduces)
        module(torch.ones(2)).sum().backward()
        assert ranks_live.has_unreduced_gradients(module) != reduces


def test_the_boundary_of_an_engine_is_put_back():
    engine = SimpleNamespace(_is_gradient_accumulation_boundary=None)
    with ranks_live.before_the_boundary(engine):
        assert engine._is_gradient_accumulation_boundary is False
    assert engine._is_gradient_accumulation_boundary is None


@pytest.mark.zoo
def test_deepspeeds_engine_goes_by_that_attribute(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed import DeepSpeedEngine

    for method in (DeepSpeedEngine.__init__, DeepSpeedEngine.is_gradient_accumulation_boundary):
        assert "_is_gradient_accumulation_boundary" in method.__code__.co_names
