"""Fails when torch or Lightning changes a private name that the strategies rely on."""

import sys

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed import new_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_memsize._compat import lightning_strategies as strategies
from lightning_memsize._compat import torch_distributed as distributed


@pytest.fixture
def mesh():
    with distributed.fake_process_group(4):
        yield init_device_mesh("cpu", (4,))


def test_the_fake_group_leaves_nothing_behind():
    excepthook = sys.excepthook
    with distributed.fake_process_group(4):
        assert (dist.get_rank(), dist.get_world_size()) == (0, 4)
        dist.barrier()
        with distributed.fake_process_group(2):
            assert dist.get_world_size() == 4
    assert not dist.is_initialized()
    assert sys.excepthook is excepthook


def test_every_collective_of_a_process_group_is_listed():
    words = ("gather", "reduce", "scatter", "broadcast", "barrier", "alltoall", "all_to_all", "send", "recv")
    methods = {name for name in vars(dist.ProcessGroup) if any(word in name for word in words) and "__" not in name}
    assert methods <= {*distributed.GATHERS, *distributed.OTHER_COLLECTIVES, *distributed.POINT_TO_POINT}


def test_new_group_is_redirected(mesh):
    with distributed.redirected_new_group(lambda *args, **kwargs: "redirected"):
        assert new_group([0, 1]) == "redirected"


def test_device_mesh_is_set():
    module = pl.LightningModule()
    distributed.set_device_mesh(module, "mesh")
    assert module.device_mesh == "mesh"


def test_fully_shard_is_redirected(mesh):
    calls = []
    module = nn.Linear(4, 4)
    with distributed.redirected_fully_shard(calls.append):
        assert fully_shard(module, mesh=mesh) is module
    assert type(module) is nn.Linear
    assert calls[0]["mesh"] is mesh
    assert isinstance(fully_shard(nn.Linear(4, 4), mesh=mesh), FSDPModule)


def test_a_mesh_for_a_gpu_that_is_not_here(mesh):
    planned = distributed.mesh_without_devices("cuda", (1, mesh.size()))
    assert planned["tensor_parallel"].device_type == "cuda"
    assert distributed.group_size(planned["tensor_parallel"].get_group().group_name) == mesh.size()


def test_the_seed_of_dtensors_is_one_global():
    from torch.distributed.tensor import _random

    before = _random._rng_tracker
    with distributed.unseeded_dtensors():
        assert not _random._rng_tracker.distribute_region_enabled
    assert _random._rng_tracker is before


def test_a_sharded_weight_is_known_whole(mesh):
    module = fully_shard(nn.Linear(4, 6, bias=False), mesh=mesh)
    (whole,) = distributed.unsharded_weights(module).values()
    assert (type(whole), whole.shape) == (torch.Tensor, (6, 4))


@pytest.mark.parametrize(("options", "reshards"), [({}, None), ({"reshard_after_forward": False}, False)])
def test_a_sharded_module_is_read_and_stripped(mesh, options, reshards):
    policy = MixedPrecisionPolicy(torch.bfloat16)
    offload = CPUOffloadPolicy(pin_memory=False)
    module = fully_shard(nn.Linear(4, 4), mesh=mesh, mp_policy=policy, offload_policy=offload, **options)
    _, arguments = distributed.fully_shard_arguments(module)
    assert arguments == {
        "ignored_params": set(),
        "mesh": mesh,
        "mp_policy": policy,
        "offload_policy": offload,
        "reshard_after_forward": reshards,
    }
    distributed.strip_fully_shard(module)
    assert type(module) is nn.Linear
    assert not module._forward_hooks
    assert not module._forward_pre_hooks


def test_zero_takes_the_fullest_partition():
    parameters = [nn.Parameter(torch.zeros(size)) for size in (10, 9, 9)]
    with distributed.fake_process_group(1), distributed.fullest_zero_rank(2, pytest.fail):
        optimizer = ZeroRedundancyOptimizer(parameters, torch.optim.Adam)
        sum(parameter.sum() for parameter in parameters).backward()
        optimizer.step()
    assert [parameter.numel() for parameter in optimizer.state] == [9, 9]


def test_strategies_are_read():
    ddp = DDPStrategy(ddp_comm_hook=print, bucket_cap_mb=5)
    assert (strategies.ddp_arguments(ddp), strategies.ddp_comm_hook(ddp)) == ({"bucket_cap_mb": 5}, print)
    assert strategies.mesh_sizes(ModelParallelStrategy(data_parallel_size=4)) == (4, "auto")
    assert issubclass(nn.BatchNorm2d, strategies.full_precision_classes(MixedPrecision()))


def test_policies_are_read():
    root = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    policy = strategies.checkpointing_policy(FSDPStrategy(activation_checkpointing_policy={nn.Linear}))
    assert strategies.policy_targets(policy, root) == {root[0]: {}}
    custom = CustomPolicy(lambda module: isinstance(module, nn.ReLU) and {"cpu_offload": None})
    assert strategies.policy_targets(custom, root) == {root[1]: {"cpu_offload": None}}
    with pytest.warns(DeprecationWarning, match="activation_checkpointing"):
        policy = strategies.checkpointing_policy(FSDPStrategy(activation_checkpointing=nn.Linear))
    assert [policy(module, recurse=False, nonwrapped_numel=0) for module in root] == [True, False]


def test_a_subgroup_is_fake_whatever_it_asks_for():
    with distributed.fake_process_group(4), distributed.fake_subgroups():
        group = torch.distributed.new_group([0, 1], backend="gloo")
        assert (torch.distributed.get_backend(group), group.size()) == ("fake", 2)
