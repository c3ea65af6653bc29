"""Each test fails when torch changes a private name in _compat/torch_dispatch.py."""

import threading

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode

from lightning_memsize._compat import torch_dispatch
from lightning_memsize._compat.torch_dispatch import default_device_type, forget_default_device

aten = torch.ops.aten


class Spy(torch_dispatch.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, torch_dispatch.running_node_number()))
        return op(*args, **(kwargs or {}))


def test_schemas():
    assert torch_dispatch.schema_of(aten.add_.Tensor) == torch_dispatch.Schema(((0, "self"),), False, 1, True, False)
    assert torch_dispatch.schema_of(aten.add.out).has_out
    assert torch_dispatch.schema_of(aten.linear.default).composite
    assert list(torch_dispatch.parameters_of(aten.add.Tensor).items()) == [
        ("self", None),
        ("other", None),
        ("alpha", 1),
    ]
    assert (torch_dispatch.aten_op("sum.dim_IntList"), torch_dispatch.aten_op("no_such_op")) == (
        aten.sum.dim_IntList,
        None,
    )
    assert torch_dispatch.has_kernel(aten.mm.default, "AutocastCUDA")


def test_a_mode_sees_the_parts_of_a_composite_and_can_be_passed():
    square = torch.ones(2, 2)
    with Spy() as spy:
        torch_dispatch.run_kernel(aten.matmul.default, "CompositeImplicitAutograd", (square, square), {})
        with torch_dispatch.real_kernels():
            square.neg()
    assert spy.seen == [(aten.mm.default, None)]


def test_the_op_behind_item():
    number = torch.ones(())
    with Spy() as spy:
        number.item()
    assert [op for op, _ in spy.seen] == [torch_dispatch.aten_op(torch_dispatch.ITEM_OP)]


def test_interception_is_above_autograd_for_this_thread_only():
    weight = torch.ones(2, requires_grad=True)
    seen = []

    def kernel(proceed, tensor, chance, train):
        seen.append(chance)
        return proceed(tensor, 0.0, train) * 3

    with torch_dispatch.intercept({aten.dropout.default: kernel}):
        F.dropout(weight, 0.5).sum().backward()
        thread = threading.Thread(target=F.dropout, args=(weight, 0.25))
        thread.start()
        thread.join()
    F.dropout(weight, 0.75)
    assert (seen, weight.grad.tolist()) == ([0.5], [3, 3])


def test_backward_has_one_entry_and_numbered_nodes(monkeypatch):
    owner, name = torch_dispatch.backward_entry()
    original = getattr(owner, name)
    calls = []
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(k["accumulate_grad"]) or original(*a, **k))
    weight = torch.ones((), requires_grad=True)
    number = torch_dispatch.next_node_number()
    loss = weight.sin()
    torch.autograd.grad(loss, weight, retain_graph=True)
    with Spy() as spy:
        loss.backward()
    assert calls == [False, True]
    assert (aten.cos.default, number) in spy.seen


def test_the_function_mode_stack():
    mode = BaseTorchFunctionMode()
    with mode:
        assert torch_dispatch.function_mode_is_active(mode)
    assert not torch_dispatch.function_mode_is_active(mode)


def test_the_check_for_cudnn_is_the_one_that_layers_call(monkeypatch):
    monkeypatch.setattr(*torch_dispatch.cudnn_check(), lambda tensor: "ours")
    assert torch.backends.cudnn.is_acceptable(torch.ones(1)) == "ours"


def test_an_op_written_in_other_ops_has_a_portable_kernel():
    assert torch_dispatch.portable_key(aten._euclidean_dist.default) == "CompositeExplicitAutograd"
    assert torch_dispatch.portable_key(aten._trilinear.default) == "CompositeExplicitAutogradNonFunctional"
    assert torch_dispatch.portable_key(aten.mm.default) is None


def test_the_priority_of_attention_backends_can_be_read():
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
        assert torch_dispatch.attention_priority()[:2] == ["math", "efficient"]
        assert {"flash", "cudnn"} < {*torch_dispatch.attention_priority()}


def test_default_device_type():
    torch.set_default_device("meta")
    try:
        assert default_device_type() == "meta"
    finally:
        forget_default_device()
    assert default_device_type() == torch.get_default_device().type == "cpu"


def test_a_custom_ops_python_kernel_is_found_and_run_for_another_device():
    @torch.library.custom_op("compat_tests::double", mutates_args=(), device_types="cuda")
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    op = torch_dispatch.op_of(double)
    assert op is torch_dispatch.op_of(torch.ops.compat_tests.double) is torch_dispatch.aten_op("compat_tests::double")
    assert torch_dispatch.op_of(print) is None
    assert torch_dispatch.has_python_kernel(op, "cuda")
    assert not torch_dispatch.has_python_kernel(aten.mm.default, "cpu")
    assert torch_dispatch.run_python_kernel(op, "cuda", torch.ones(1)).tolist() == [2]


def test_a_higher_order_op_has_an_eager_kernel_and_runs_under_interception():
    cond = torch.ops.higher_order.cond
    # Autograd's kernel of the op would trace both branches.
    with torch.inference_mode():
        arguments = (torch.tensor(True), torch.neg, torch.abs, (torch.ones(1),))
        assert torch_dispatch.dense_kernel(cond)(*arguments).tolist() == [-1]
        with torch_dispatch.intercept({}):
            assert cond(*arguments).tolist() == [-1]


def test_a_fake_mode_shows():
    with FakeTensorMode():
        assert torch_dispatch.is_inferring_shapes()
    assert not torch_dispatch.is_inferring_shapes()
