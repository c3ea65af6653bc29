"""The tests marked `zoo` fail when DeepSpeed changes a name in _compat/deepspeed.py. The others need no DeepSpeed."""

import importlib
import inspect
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_memsize._compat import deepspeed


class FusedAdam(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, eps=1e-8):
        raise RuntimeError("This would compile a kernel")


def moments_after_a_step(cls):
    """Build an optimizer of this class without kernels, and return the shapes of what it keeps for a weight."""
    weight = nn.Parameter(torch.ones(3))
    with deepspeed.optimizers_without_kernels():
        optimizer = cls([weight], lr=0.5)
    assert type(optimizer).__name__ == cls.__name__
    assert optimizer.param_groups[0]["lr"] == 0.5
    optimizer.step(lambda: weight.sum().backward())
    assert weight.tolist() == [1, 1, 1]
    return [moment.shape for moment in optimizer.state[weight].values()]


def test_an_optimizer_only_allocates_its_moments(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed.ops.adam", SimpleNamespace(FusedAdam=FusedAdam))
    assert moments_after_a_step(FusedAdam) == [(3,), (3,)]
    with pytest.raises(RuntimeError, match="compile a kernel"):
        FusedAdam([])


def test_a_subclass_of_an_optimizer_is_built_as_usual(monkeypatch):
    class UsersAdam(FusedAdam):
        pass

    monkeypatch.setitem(sys.modules, "deepspeed.ops.adam", SimpleNamespace(FusedAdam=FusedAdam))
    with deepspeed.optimizers_without_kernels(), pytest.raises(RuntimeError, match="compile a kernel"):
        UsersAdam([])


def test_the_attributes_of_stage_3_are_read():
    module = nn.Sequential(nn.Linear(2, 3))
    layer = module[0]
    assert deepspeed.whole_shape(layer.weight) is None
    assert not deepspeed.has_stage_3_hooks(module)

    storage = torch.ones(3).untyped_storage()
    layer.weight.ds_shape = torch.Size([3, 2])
    layer.weight.ds_tensor = SimpleNamespace(is_cuda=True, untyped_storage=lambda: storage)
    layer.bias.ds_tensor = torch.ones(2)  # A shard that is offloaded to the CPU.
    layer.ds_id = 1
    assert deepspeed.whole_shape(layer.weight) == (3, 2)
    assert deepspeed.shard_addresses(module) == {storage.data_ptr()}
    assert deepspeed.has_stage_3_hooks(module)


@pytest.mark.zoo
@pytest.mark.parametrize("module_name", deepspeed._MOMENTS_ON_DEVICE)
def test_deepspeeds_own_optimizers_are_built_without_kernels(module_name, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    module = importlib.import_module(module_name)
    for class_name, moments in deepspeed._MOMENTS_ON_DEVICE[module_name].items():
        assert moments_after_a_step(getattr(module, class_name)) == [(3,)] * moments


@pytest.mark.zoo
def test_deepspeed_sets_the_attributes_of_stage_3(monkeypatch):
    """Really partitioning a module would need a launcher, so this reads the code that does it."""
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed.runtime.zero import parameter_offload, partition_parameters

    assert ".ds_shape = " in inspect.getsource(partition_parameters)
    assert ".ds_tensor = " in inspect.getsource(partition_parameters)
    assert "module.ds_id = " in inspect.getsource(parameter_offload)
