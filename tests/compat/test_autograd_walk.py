"""Each test fails when _compat/autograd_walk.py no longer does what torch's engine does."""

import torch

from lightning_memsize._compat.autograd_walk import gradients
from lightning_memsize._compat.torch_dispatch import DispatchMode, backward_entry


class Twice(torch.autograd.Function):
    """A function with an argument that is no tensor, and with two outputs."""

    @staticmethod
    def forward(context, factor, x):
        return x * factor, x + 1

    @staticmethod
    def backward(context, first, second):
        return None, 2 * first + second


class OpLog(DispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


def test_the_walk_gives_the_gradients_of_the_engine():
    x = torch.randn(3, 4, requires_grad=True)
    bias = torch.randn(4, requires_grad=True)
    unused = torch.randn(2, requires_grad=True)

    def outputs():
        hidden = (x + bias).double().sin()
        left, _ = Twice.apply(2, hidden)[0].chunk(2, dim=1)
        return (left * left).sum(), hidden.float()

    output_gradients = (torch.tensor(3.0).double(), torch.ones(3, 4))
    inputs = (x, bias, unused)
    expected = torch.autograd.grad(outputs(), inputs, output_gradients, allow_unused=True)
    torch.testing.assert_close(gradients(outputs(), output_gradients, False, False, inputs), expected)


def test_the_walk_can_replace_the_engine_and_runs_the_nodes_in_its_order(monkeypatch):
    x = torch.randn(3, requires_grad=True)

    def ops_of_backward():
        loss = (x.sin() * x.tanh().sigmoid()).sum()
        with OpLog() as log:
            torch.autograd.grad(loss, x)
        # The engine may detach, and may sum gradients in place. The walk finds the node of a leaf through a view.
        aten = torch.ops.aten
        bookkeeping = (aten.detach.default, aten.add.Tensor, aten.add_.Tensor, aten.view.default)
        return [op for op in log.ops if op not in bookkeeping]

    expected = ops_of_backward()
    assert torch.ops.aten.tanh_backward.default in expected
    monkeypatch.setattr(*backward_entry(), gradients)
    assert ops_of_backward() == expected
