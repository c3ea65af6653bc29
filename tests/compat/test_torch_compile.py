import torch
from torch import nn

from lightning_memsize._compat import torch_compile
from lightning_memsize._compat.autograd_walk import gradients
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch


def asks():
    return torch_compile.is_compiled_code(caller_of="asks")


def test_what_compile_wraps():
    module = nn.Linear(2, 2)
    assert torch_compile.compiled_from(torch.compile(module)) is module
    source, compile_again = torch_compile.uncompiled(torch.compile(asks))
    assert source is asks
    assert torch_compile.is_compiler(compile_again)
    assert torch_compile.uncompiled(asks) is None
    assert torch_compile.uncompiled(torch.compiler.disable(asks)) is None


def test_a_call_of_compiled_code_is_seen_with_its_backend():
    names = []

    def enter(original, callback):
        names.append(torch_compile.backend_name(callback))

    calls = [torch.compile(asks), torch.compile(asks, backend="aot_eager"), torch.compiler.disable(asks), asks]
    with patch(Effect.LABELS, *torch_compile.compile_entry(), enter):
        assert [call() for call in calls] == [True, True, False, False]
    assert list(filter(None, names)) == ["inductor", "aot_eager"]


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, factor, x):
        return x * factor, x + 1

    @staticmethod
    def backward(context, first, second):
        return None, 2 * first + second


def test_the_walk_gives_the_gradients_of_the_engine():
    x, bias, unused = (torch.randn(shape, requires_grad=True) for shape in ((3, 4), (4,), (2,)))

    def outputs():
        hidden = (x + bias).double().sin()
        left, _ = Twice.apply(2, hidden)[0].chunk(2, dim=1)
        return (left * left).sum(), hidden.float()

    given, inputs = (torch.tensor(3.0).double(), torch.ones(3, 4)), (x, bias, unused)
    expected = torch.autograd.grad(outputs(), inputs, given, allow_unused=True)
    torch.testing.assert_close(gradients(outputs(), given, False, False, inputs), expected)
