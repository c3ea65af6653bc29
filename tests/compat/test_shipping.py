"""Fails when torch, Lightning, pickle or cloudpickle changes a private name that sending objects relies on."""

import io
import pickle

import cloudpickle
import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

from lightning_memsize._compat import shipping
from lightning_memsize._compat.classes import is_a


def test_the_python_pickler_writes_at_once_and_has_a_memo_in_order():
    stream = io.BytesIO()
    pickler = shipping.PythonPickler(stream, 5)
    value = [[]]
    pickler.save(value)
    pickler.write(pickle.STOP)
    assert list(pickler.memo) == [id(value), id(value[0])]
    assert pickle.loads(stream.getvalue()) == value


def test_cloudpickle_passes_a_functions_cells_last():
    pickler = cloudpickle.Pickler(io.BytesIO())
    make, args, *_ = pickler.reducer_override(closure := lambda: pickler)
    assert make(*args[:-1], closure.__closure__)() is pickler


def test_a_loader_keeps_its_persistent_workers_in_one_attribute():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert is_a(iterator, shipping.LOADER_ITERATOR) and iterator in vars(loader).values()
    assert iterator not in shipping.attributes_to_send(loader).values()


def test_what_a_modules_getstate_drops():
    module = pl.LightningModule()
    module.trainer = pl.Trainer(accelerator="cpu")
    module.compile(backend="eager")
    dropped = set()
    for state in (module.__getstate__(), nn.Module.__getstate__(module)):
        dropped |= {name for name, item in vars(module).items() if state.get(name) is not item}
    assert dropped == set(shipping.DROPPED_BY_GETSTATE)


def test_hooks_are_tables_that_can_be_assigned_with_keys_from_one_counter():
    calls = []
    weight = nn.Parameter(torch.ones(1))
    first_free = shipping.next_hook_id() + 10
    shipping.skip_hook_ids(first_free)
    assert weight.register_hook(calls.append).id == first_free
    weight.register_post_accumulate_grad_hook(calls.append)
    other = shipping.leaf_of_class(nn.Parameter, weight.data, True)
    for name, table in shipping.hook_tables(weight).items():
        setattr(other, name, table)
    other.sum().backward()
    assert len(calls) == 2 and calls[1] is other


def test_an_optimizers_class_is_wrapped_for_step_hooks():
    class Fresh(torch.optim.Optimizer):
        def step(self):
            pass

    optimizer = object.__new__(Fresh)
    assert not shipping.runs_step_hooks(optimizer)
    shipping.enable_step_hooks(optimizer)
    assert shipping.runs_step_hooks(optimizer)


def test_a_wrapper_is_flagged_as_a_parameter():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return shipping.empty_wrapper(cls, args[0].shape, {})

    wrapper = shipping.empty_wrapper(Wrapper, torch.Size([2]), {"dtype": torch.float32})
    assert not shipping.is_parameter(wrapper) and shipping.is_parameter(nn.Parameter(wrapper))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript compiler")
def test_a_script_module_is_saved_without_its_tensors_and_keeps_them():
    module = torch.jit.script(nn.Sequential(nn.Linear(256, 256)))
    archive = shipping.script_without_tensors(module)
    loaded = shipping.load_script(archive, dict(module.named_parameters()))
    assert len(archive) < 20000
    assert torch.equal(loaded(torch.ones(256)), module(torch.ones(256)))


def test_an_operator_prints_as_its_path():
    assert shipping.op_path(torch.ops.aten.mm) == "aten.mm"
    assert shipping.op_path(torch.ops.aten.mm.default) == "aten.mm.default"
    assert shipping.op_path(torch.mm) is None


def test_the_attention_order_can_be_read_and_set():
    before = shipping.attention_order()
    with sdpa_kernel([SDPBackend.MATH], set_priority=True):
        assert shipping.attention_order()[0] == SDPBackend.MATH.value
        shipping.set_attention_order(before)
        assert shipping.attention_order() == before
