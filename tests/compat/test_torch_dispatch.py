"""Each test fails when a private torch name in _compat/dispatch.py stops meaning what we rely on."""

import threading

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode

from lightning_memsize._compat import torch_dispatch as dispatch
from lightning_memsize._compat.torch_dispatch import default_device_type, forget_default_device

aten = torch.ops.aten


class Spy(dispatch.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, dispatch.running_node_number()))
        return op(*args, **(kwargs or {}))


def test_schemas():
    assert dispatch.schema_of(aten.add_.Tensor) == dispatch.Schema(((0, "self"),), False, 1, True, False)
    assert dispatch.schema_of(aten.add.out).has_out
    assert dispatch.schema_of(aten.linear.default).composite
    assert list(dispatch.parameters_of(aten.add.Tensor).items()) == [("self", None), ("other", None), ("alpha", 1)]
    assert (dispatch.aten_op("sum.dim_IntList"), dispatch.aten_op("no_such_op")) == (aten.sum.dim_IntList, None)
    assert dispatch.has_kernel(aten.mm.default, "AutocastCUDA")


def test_a_mode_sees_the_parts_of_a_composite_and_can_be_passed():
    square = torch.ones(2, 2)
    with Spy() as spy:
        dispatch.run_kernel(aten.matmul.default, "CompositeImplicitAutograd", (square, square), {})
        with dispatch.real_kernels():
            square.neg()
    assert spy.seen == [(aten.mm.default, None)]


def test_interception_is_above_autograd_for_this_thread_only():
    weight, seen = torch.ones(2, requires_grad=True), []

    def kernel(proceed, tensor, chance, train):
        seen.append(chance)
        return proceed(tensor, 0.0, train) * 3

    with dispatch.intercept({aten.dropout.default: kernel}):
        F.dropout(weight, 0.5).sum().backward()
        thread = threading.Thread(target=F.dropout, args=(weight, 0.25))
        thread.start()
        thread.join()
    F.dropout(weight, 0.75)
    assert (seen, weight.grad.tolist()) == ([0.5], [3, 3])


def test_backward_has_one_entry_and_numbered_nodes(monkeypatch):
    owner, name = dispatch.backward_entry()
    original, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(k["accumulate_grad"]) or original(*a, **k))
    weight, number = torch.ones((), requires_grad=True), dispatch.next_node_number()
    loss = weight.sin()
    torch.autograd.grad(loss, weight, retain_graph=True)
    with Spy() as spy:
        loss.backward()
    assert calls == [False, True]
    assert (aten.cos.default, number) in spy.seen


def test_the_function_mode_stack():
    mode = BaseTorchFunctionMode()
    with mode:
        assert dispatch.function_mode_is_active(mode)
    assert not dispatch.function_mode_is_active(mode)


def test_the_check_for_cudnn_is_the_one_that_layers_call(monkeypatch):
    monkeypatch.setattr(*dispatch.cudnn_check(), lambda tensor: "ours")
    assert torch.backends.cudnn.is_acceptable(torch.ones(1)) == "ours"


def test_an_op_written_in_other_ops_has_a_portable_kernel():
    assert dispatch.portable_key(aten._euclidean_dist.default) == "CompositeExplicitAutograd"
    assert dispatch.portable_key(aten._trilinear.default) == "CompositeExplicitAutogradNonFunctional"
    assert dispatch.portable_key(aten.mm.default) is None


def test_the_priority_of_attention_backends_can_be_read():
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
        assert dispatch.attention_priority()[:2] == ["math", "efficient"]
        assert {"flash", "cudnn"} < {*dispatch.attention_priority()}


def test_default_device_type():
    torch.set_default_device("meta")
    try:
        assert default_device_type() == "meta"
    finally:
        forget_default_device()
    assert default_device_type() == torch.get_default_device().type == "cpu"
