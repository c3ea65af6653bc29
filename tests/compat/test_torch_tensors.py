"""Each test fails when a private torch name in _compat/tensors.py stops meaning what we rely on."""

import weakref

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

from lightning_memsize._compat import torch_tensors as tensors


def test_a_storage_without_memory_keeps_attributes_and_refuses_writes():
    backing = torch.zeros(8)
    storage = tensors.storage_at(backing.data_ptr(), 32)
    storage.tag = tag = nn.Identity()
    tensor, alive = torch.empty(0).set_(storage, 0, (8,), (1,)), weakref.ref(tag)
    tensors.forbid_writes(tensor)
    del storage, tag
    assert tensor[2:].untyped_storage().tag is alive()
    with pytest.raises(RuntimeError, match="data pointer"):
        tensor.fill_(1)
    del tensor
    assert alive() is None


def test_contents_are_swapped_under_a_view_and_a_weak_reference():
    weight = nn.Parameter(torch.ones(2))
    weight.tag = "kept"
    view = weight[1:]
    alive = weakref.ref(weight)
    other = torch.zeros(3, dtype=torch.half)
    with pytest.raises(RuntimeError):
        torch.utils.swap_tensors(weight, other)
    tensors.swap_contents(weight, other)
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((3,), torch.half, False)
    assert (type(weight), weight.tag) == (nn.Parameter, "kept")
    assert alive() is weight
    assert (other.tolist(), view.tolist()) == ([1, 1], [1])


def test_function_modes_see_the_device_parser_and_can_be_switched_off():
    seen = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    with Spy():
        nn.Identity().to(device="cpu")
        with tensors.no_torch_function():
            torch.ones(1)
    assert [tensors.is_device_parser(function) for function in seen] == [True]


def test_views_and_storages():
    base = torch.ones(4)
    assert (tensors.is_view(base), tensors.is_view(base[1:])) == (False, True)
    assert tensors.view_base(base[1:]) is base
    assert (tensors.has_storage(base), tensors.has_storage(base.to_sparse())) == (True, False)


def test_class_and_hooks_of_a_parameter():
    weight = nn.Parameter(torch.ones(2))
    weight.register_hook(print)
    weight.register_post_accumulate_grad_hook(repr)
    copy = tensors.as_class_of(weight, torch.zeros(2))
    assert (type(copy), copy.requires_grad, copy.is_leaf) == (nn.Parameter, True, True)
    assert tensors.gradient_hooks(weight) == ([print], [repr])


def test_tensors_made_of_tensors():
    pair, sparse = TwoTensor(torch.ones(2), torch.ones(2)), torch.eye(3).to_sparse()
    assert (tensors.intercepts_dispatch(TwoTensor), tensors.intercepts_dispatch(nn.Parameter)) == (True, False)
    assert [part.tolist() for part in tensors.inner_tensors(tensors.rebuild(pair, torch.neg))] == [[-1, -1]] * 2
    assert torch.equal(tensors.rebuild(sparse, torch.clone).to_dense(), torch.eye(3))
    assert not tensors.is_dtensor(pair)
    assert isinstance(tensors.as_parameter(pair, False), nn.Parameter)


def test_a_state_dict_is_known_after_saving():
    torch.save(nn.Linear(1, 1).state_dict(), "weights.pt")
    state = torch.load("weights.pt")
    assert (tensors.is_state_dict(state), tensors.is_state_dict(type(state)(state))) == (True, False)


def test_batch_norms_share_a_base_that_other_norms_lack():
    assert all(map(tensors.is_batch_norm, (nn.BatchNorm1d(1), nn.SyncBatchNorm(1), nn.LazyBatchNorm3d())))
    assert not any(map(tensors.is_batch_norm, (nn.InstanceNorm1d(1), nn.LayerNorm(1))))


def test_the_names_of_a_wrappers_options():
    values = (1,), 0, None, torch.half, torch.strided, torch.device("meta"), False, True, None, False, False, None, 8
    make = getattr(*tensors.wrapper_maker())
    named = make(TwoTensor, (4,), **dict(zip(tensors.WRAPPER_OPTIONS, values, strict=True)))
    for each in (named, make(TwoTensor, (4,), *values)):
        assert (each.dtype, each.device.type, each.requires_grad) == (torch.half, "meta", True)
