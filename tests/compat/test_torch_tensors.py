"""Each test fails when torch changes a private name in _compat/torch_tensors.py."""

import weakref
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

from lightning_memsize._compat import torch_tensors


def test_a_storage_without_memory_keeps_attributes_and_refuses_writes():
    backing = torch.zeros(8)
    storage = torch_tensors.storage_at(backing.data_ptr(), 32)
    storage.tag = tag = nn.Identity()
    tensor = torch.empty(0).set_(storage, 0, (8,), (1,))
    alive = weakref.ref(tag)
    torch_tensors.forbid_writes(tensor)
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
    torch_tensors.swap_contents(weight, other)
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
        with torch_tensors.no_torch_function():
            torch.ones(1)
    assert [torch_tensors.is_device_parser(function) for function in seen] == [True]


def test_views_and_storages():
    base = torch.ones(4)
    assert (torch_tensors.is_view(base), torch_tensors.is_view(base[1:])) == (False, True)
    assert torch_tensors.view_base(base[1:]) is base
    assert (torch_tensors.has_storage(base), torch_tensors.has_storage(base.to_sparse())) == (True, False)


def test_class_and_hooks_of_a_parameter():
    weight = nn.Parameter(torch.ones(2))
    weight.register_hook(print)
    weight.register_post_accumulate_grad_hook(repr)
    copy = torch_tensors.as_class_of(weight, torch.zeros(2))
    assert (type(copy), copy.requires_grad, copy.is_leaf) == (nn.Parameter, True, True)
    assert torch_tensors.gradient_hooks(weight) == ([print], [repr])


def test_tensors_made_of_tensors():
    pair = TwoTensor(torch.ones(2), torch.ones(2))
    sparse = torch.eye(3).to_sparse()
    assert (torch_tensors.intercepts_dispatch(TwoTensor), torch_tensors.intercepts_dispatch(nn.Parameter)) == (
        True,
        False,
    )
    assert [part.tolist() for part in torch_tensors.inner_tensors(torch_tensors.rebuild(pair, torch.neg))] == [
        [-1, -1]
    ] * 2
    assert torch.equal(torch_tensors.rebuild(sparse, torch.clone).to_dense(), torch.eye(3))
    assert not torch_tensors.is_dtensor(pair)
    assert isinstance(torch_tensors.as_parameter(pair, False), nn.Parameter)


def test_a_state_dict_is_known_after_saving():
    torch.save(nn.Linear(1, 1).state_dict(), "weights.pt")
    state = torch.load("weights.pt")
    assert (torch_tensors.is_state_dict(state), torch_tensors.is_state_dict(type(state)(state))) == (True, False)


def test_batch_norms_share_a_base_that_other_norms_lack():
    assert all(map(torch_tensors.is_batch_norm, (nn.BatchNorm1d(1), nn.SyncBatchNorm(1), nn.LazyBatchNorm3d())))
    assert not any(map(torch_tensors.is_batch_norm, (nn.InstanceNorm1d(1), nn.LayerNorm(1))))


def test_the_names_of_a_wrappers_options():
    values = (1,), 0, None, torch.half, torch.strided, torch.device("meta"), False, True, None, False, False, None, 8
    make = getattr(*torch_tensors.wrapper_maker())
    named = make(TwoTensor, (4,), **dict(zip(torch_tensors.WRAPPER_OPTIONS, values, strict=True)))
    for wrapper in (named, make(TwoTensor, (4,), *values)):
        assert (wrapper.dtype, wrapper.device.type, wrapper.requires_grad) == (torch.half, "meta", True)


def test_versions_and_flat_copies():
    first = torch.ones(2, 2)
    second = torch.zeros(())
    version_before = torch_tensors.version_of(first)
    flat = torch_tensors.flat_copy([first, second])
    first.add_(1)
    assert torch_tensors.version_of(first) == version_before + 1
    assert flat.tolist() == [1, 1, 1, 1, 0]


def test_a_modules_internals_hold_its_weights_and_submodules_and_nothing_of_the_users():
    module = nn.BatchNorm1d(2)
    module.child = nn.Identity()
    module.cache = torch.ones(2)
    hook = module.register_forward_hook(print)
    assert {"_parameters", "_modules", "_forward_hooks"} <= torch_tensors.MODULE_INTERNALS
    assert module._parameters.keys() == {"weight", "bias"}
    assert module._modules.keys() == {"child"}
    assert module._forward_hooks.keys() == {hook.id}
    assert "running_mean" in module._buffers

    other_names = vars(module).keys() - torch_tensors.MODULE_INTERNALS
    assert "cache" in other_names
    assert [name for name in other_names if name.startswith("_")] == ["_buffers"]


@pytest.mark.parametrize("subclasses_are_on", [True, False])
def test_torch_function_is_switched_back_to_an_earlier_state(subclasses_are_on):
    with BaseTorchFunctionMode(), ExitStack() as stack:
        if not subclasses_are_on:
            stack.enter_context(torch._C.DisableTorchFunctionSubclass())
        restore = torch_tensors.torch_function_state()
        stack.enter_context(torch_tensors.no_torch_function())
        assert not torch.overrides.has_torch_function((torch.ones(1),))
        restore(stack)
        assert torch.overrides.has_torch_function((torch.ones(1),))
        assert torch_tensors.subclasses_handle_functions() == subclasses_are_on


def test_the_local_part_of_a_dtensor(one_rank):
    sharded = distribute_tensor(torch.ones(6), init_device_mesh("cpu", (1,)), [Shard(0)])
    assert torch_tensors.is_dtensor(sharded)
    local = torch_tensors.local_part(sharded)
    assert (type(local), local.data_ptr()) == (torch.Tensor, sharded.to_local().data_ptr())
    assert torch_tensors.local_part(local) is local


def test_a_wrapper_that_does_not_name_its_parts_is_rebuilt_from_its_attributes():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return NotImplemented

    wrapper = getattr(*torch_tensors.wrapper_maker())(Wrapper, (2,))
    wrapper.part = torch.ones(2)
    wrapper.scale = 3
    rebuilt = torch_tensors.rebuild(wrapper, torch.neg)
    assert (type(rebuilt), rebuilt.part.tolist(), rebuilt.scale) == (Wrapper, [-1, -1], 3)
    assert list(torch_tensors.wrapped_by(rebuilt)) == ["part"]


def test_a_modules_own_tensors_and_hooks_can_be_read():
    norm = torch.nn.BatchNorm1d(2)
    weights, buffers = torch_tensors.tensor_dicts_of(norm)
    assert weights["weight"] is norm.weight and buffers["running_mean"] is norm.running_mean
    for register in (norm.register_forward_hook, norm.register_forward_pre_hook):
        assert not torch_tensors.has_forward_hooks(norm)
        with register(print):
            assert torch_tensors.has_forward_hooks(norm)
